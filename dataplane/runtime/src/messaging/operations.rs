//! Sends and receives that are under way. Dropping any of them loses nothing.

use std::{
    ops::Deref,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
    time::Instant,
};

use tokio::sync::{Notify, oneshot};
use weft_protocol::ud::SendId;

use super::{Delivery, Message, Messenger, SendFailure};

type Outcome = Result<Delivery, SendFailure>;

/// A message on its way, which ends when its target confirms it. Dropping this cancels it.
#[derive(Debug)]
#[must_use = "dropping it cancels the message"]
pub struct Sending {
    pub(super) messenger: Messenger,
    pub(super) id: SendId,
    /// `None` once it has ended.
    pub(super) outcome: Option<oneshot::Receiver<Outcome>>,
}

impl Sending {
    /// Makes it end as cancelled, or as delivered if it is too late for that.
    pub fn cancel(&self) {
        if self.outcome.is_some() {
            self.messenger.change().engine.cancel(Instant::now(), self.id);
        }
    }
}

impl Future for Sending {
    type Output = Outcome;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Outcome> {
        let Some(outcome) = &mut self.outcome else { return Poll::Pending };
        // The driver answers every send, and lives as long as this does.
        let Poll::Ready(Ok(outcome)) = Pin::new(outcome).poll(context) else {
            self.messenger.driver().flush_reply();
            return Poll::Pending;
        };
        self.outcome = None;
        Poll::Ready(outcome)
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        self.cancel();
    }
}

/// A message that no other receiver can take. Dropping this returns it to its place in the inbox.
#[derive(Debug)]
pub struct Claim {
    messenger: Messenger,
    message: Message,
    is_consumed: bool,
}

impl Claim {
    pub(super) fn new(messenger: Messenger, message: Message) -> Self {
        Self { messenger, message, is_consumed: false }
    }

    /// Removes the message from the inbox, which frees its room.
    pub fn consume(mut self) -> Message {
        self.is_consumed = true;
        let position = self.message.id.position;
        let consumed = self.messenger.change().engine.consume(Instant::now(), position);
        consumed.unwrap_or_else(|| self.message.clone())
    }

    /// Consumes the message, and waits until its copy on the disk has gone too, if it has one.
    pub async fn acknowledge(self) -> Message {
        let messenger = self.messenger.clone();
        let before = messenger.driver().engine.storage().removals();
        let message = self.consume();
        if messenger.driver().engine.storage().removals() != before {
            messenger.removals_written().await;
        }
        message
    }
}

impl Deref for Claim {
    type Target = Message;

    fn deref(&self) -> &Message {
        &self.message
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.is_consumed {
            let mut driver = self.messenger.driver();
            driver.engine.put_back(&self.message);
            driver.wake_receivers(self.message.channel, self.message.tag);
        }
    }
}

/// Registers a receiver as waiting for one channel and tag, until it is dropped.
pub(super) struct Waiting<'a> {
    messenger: &'a Messenger,
    filter: (u32, Option<u64>),
    arrival: Rc<Notify>,
}

impl<'a> Waiting<'a> {
    pub(super) fn new(messenger: &'a Messenger, filter: (u32, Option<u64>)) -> Self {
        let arrival = messenger.driver().receivers.entry(filter).or_default().clone();
        if messenger.driver().engine.set_awaited(Instant::now, filter, true) {
            drop(messenger.change());
        }
        Self { messenger, filter, arrival }
    }

    pub(super) async fn woken(&self) {
        self.arrival.notified().await;
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let is_last = Rc::strong_count(&self.arrival) == 2;
        if is_last {
            self.messenger.driver().receivers.remove(&self.filter);
            if self.messenger.driver().engine.set_awaited(Instant::now, self.filter, false) {
                drop(self.messenger.change());
            }
        }
    }
}
