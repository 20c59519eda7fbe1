//! Lets a connection's handles schedule it without borrowing the engine.

use std::{
    cell::{Cell, Ref, RefCell, RefMut},
    collections::VecDeque,
    rc::{Rc, Weak},
    time::Instant,
};

use tokio::sync::Notify;
use weft_protocol::endpoint::{Endpoint, Signal};

use super::entry::Entry;
use crate::{Id, handler::Handlers};

/// The connections that have something to do. Each is queued at most once.
#[derive(Default)]
pub(crate) struct Scheduler {
    queue: RefCell<VecDeque<Rc<SharedConnection>>>,
    wakeup: Notify,
    pub(super) handlers: Handlers,
}

impl Scheduler {
    pub(crate) fn wake(&self) {
        self.wakeup.notify_one();
    }

    pub(crate) async fn woken(&self) {
        self.wakeup.notified().await;
    }

    pub(super) fn waiting(&self) -> usize {
        self.queue.borrow().len()
    }

    pub(super) fn next(&self) -> Option<Rc<SharedConnection>> {
        let connection = self.queue.borrow_mut().pop_front()?;
        connection.queued.set(false);
        connection.expects_answer.set(None);
        Some(connection)
    }
}

/// A connection, as the engine and its handles share it.
pub(crate) struct SharedConnection {
    pub(crate) id: Id,
    entry: RefCell<Entry>,
    scheduler: Weak<Scheduler>,
    queued: Cell<bool>,
    /// Whether its transport has reported something since it was last served.
    pub(super) notified: Cell<bool>,
    /// When the fast path delivered a single completion, if nothing has been written since.
    pub(super) expects_answer: Cell<Option<Instant>>,
    /// Signalled when it is established, and when it ends.
    pub(super) changed: Notify,
}

impl SharedConnection {
    pub(super) fn new(id: Id, entry: Entry, scheduler: &Rc<Scheduler>) -> Rc<Self> {
        let (queued, notified, expects_answer, changed) = Default::default();
        Rc::new(Self {
            id,
            entry: RefCell::new(entry),
            scheduler: Rc::downgrade(scheduler),
            queued,
            notified,
            expects_answer,
            changed,
        })
    }

    pub(crate) fn entry(&self) -> Ref<'_, Entry> {
        self.entry.borrow()
    }

    #[inline]
    pub(crate) fn entry_mut(&self) -> RefMut<'_, Entry> {
        self.entry.borrow_mut()
    }

    /// Changes the endpoint. Its I/O follows on the engine's next turn, which batches what is posted until then.
    pub(crate) fn update<T>(self: &Rc<Self>, change: impl FnOnce(&mut Endpoint) -> T) -> T {
        let mut entry = self.entry_mut();
        let result = change(&mut entry.endpoint);
        self.report(&mut entry);
        self.schedule();
        result
    }

    /// Sends an awaited operation now if it answers a message from the fast path, since there is
    /// nothing to batch it with.
    pub(crate) fn send_answer_now(self: &Rc<Self>) {
        let Some(now) = self.expects_answer.take() else { return };
        let entry = &mut *self.entry_mut();
        if let Some(link) = entry.link.as_mut().filter(|link| link.can_read_ahead(&entry.endpoint))
            && let Err(end) = link.pump(now, false, &mut entry.endpoint)
        {
            entry.endpoint.handle_signal(now, Signal::Failed(end));
        }
        self.report(entry);
    }

    /// Wakes the waiters for what the endpoint has finished or received, and returns the number of
    /// completions.
    pub(super) fn report(self: &Rc<Self>, entry: &mut Entry) -> usize {
        let mut completions = 0;
        while let Some((id, completion)) = entry.endpoint.poll_completion() {
            entry.waiters.report(id, completion);
            completions += 1;
        }
        while let Some((id, scheduler)) =
            entry.endpoint.poll_ready_handler().zip(self.scheduler.upgrade())
        {
            scheduler.handlers.wake(id, self);
        }
        completions
    }

    pub(crate) async fn wait_for<T>(&self, condition: impl Fn(&Entry) -> Option<T>) -> T {
        loop {
            // Nothing runs between the test and the wait, so no change can be missed.
            if let Some(value) = condition(&self.entry()) {
                return value;
            }
            self.changed.notified().await;
        }
    }

    pub(super) fn notify(self: &Rc<Self>) {
        self.notified.set(true);
        self.schedule();
    }

    pub(super) fn schedule(self: &Rc<Self>) {
        if let Some(scheduler) = self.scheduler.upgrade().filter(|_| !self.queued.replace(true)) {
            scheduler.queue.borrow_mut().push_back(self.clone());
            scheduler.wake();
        }
    }
}
