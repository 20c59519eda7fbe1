//! The calls for the task that stores the inbox on a disk.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use tokio::{sync::Notify, time::timeout_at};
use weft_protocol::ud::Engine;

use super::{Message, Messenger, StoreFault, Write};

/// A receiver stops waiting for its message's removal once one write has taken this long.
///
/// Limit (Messaging): Time that an acknowledgement waits for the disk.
/// Past it: The message may be delivered again after a restart.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(1);

/// The state of the one task that writes.
#[derive(Default)]
pub(super) struct Writer {
    wake: Rc<Notify>,
    /// When the task wakes by itself.
    sleeps_until: Option<Instant>,
    /// The start of the write that is under way.
    began: Option<Instant>,
    finished: Rc<Notify>,
}

impl Writer {
    /// Call it after the receivers have run, so that a message which they take costs no wake-up.
    pub(super) fn wake_if_due(&mut self, engine: &Engine) {
        if let Some(due) = engine.storage().next_write_time(Instant::now)
            && self.sleeps_until.is_none_or(|time| due < time)
        {
            self.sleeps_until = Some(due);
            self.wake.notify_waiters();
        }
    }
}

impl Messenger {
    /// Puts back the messages that an earlier run stored. Call it in the job that starts the messenger.
    pub fn restore(&self, messages: impl IntoIterator<Item = Message>) {
        let mut driver = self.change();
        messages.into_iter().for_each(|message| driver.engine.restore(message));
    }

    /// With [`Config::stores_messages`](super::Config::stores_messages), waits for the next change to
    /// the stored messages. [`Messenger::finish_write`] must follow. Cancelling this loses nothing.
    pub async fn next_write(&self) -> Write {
        loop {
            let (wake, due) = {
                let (mut driver, now) = (self.driver(), Instant::now());
                if let Some(write) = driver.engine.poll_write(now) {
                    driver.writer.began = Some(now);
                    return write;
                }
                driver.writer.sleeps_until = driver.engine.storage().next_write_time(|| now);
                (driver.writer.wake.clone(), driver.writer.sleeps_until)
            };
            match due {
                Some(due) => drop(timeout_at(due.into(), wake.notified()).await),
                None => wake.notified().await,
            }
        }
    }

    /// Confirms the messages that are now on the disk, or tells their senders why they are not. A
    /// write that has failed is given again later.
    pub fn finish_write(&self, result: Result<(), StoreFault>) {
        let mut driver = self.change();
        driver.engine.finish_write(Instant::now(), result);
        driver.writer.began = None;
        driver.writer.finished.notify_waiters();
    }

    /// Waits until the messages that have left the inbox so far have left the disk. False if that
    /// fails, or takes too long.
    pub(super) async fn removals_written(&self) -> bool {
        let count = self.driver().engine.storage().removals();
        let finished = self.driver().writer.finished.clone();
        let began = self.driver().writer.began;
        let written = async {
            let is_over = |engine: &Engine| {
                engine.storage().has_removed(count) || engine.storage().removals_fail()
            };
            while !is_over(&self.driver().engine) {
                finished.notified().await;
            }
        };
        let deadline = began.unwrap_or_else(Instant::now) + REMOVAL_TIMEOUT;
        // A message that stays on the disk is only repeated, and only after a restart.
        let _ = timeout_at(deadline.into(), written).await;
        self.driver().engine.storage().has_removed(count)
    }
}
