//! One client's requests that could not be answered at once.

use std::{
    mem,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, Sleep, sleep_until};
use weft_protocol::acm::{Reply, RequestToken, Session, Status};

use super::job::Job;

struct Entry {
    job: Job,
    deadline: Instant,
    /// `None` once the reply has been returned.
    token: Option<RequestToken>,
}

impl Future for Entry {
    type Output = (Option<RequestToken>, Reply);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.job.poll_unpin(context).map(|reply| (self.token.take(), reply))
    }
}

#[derive(Default)]
pub(super) struct Waiting {
    entries: FuturesUnordered<Entry>,
    /// Fires no later than any deadline. Nearly every request ends in time, so it is not moved when
    /// one does.
    timer: Option<Pin<Box<Sleep>>>,
}

impl Waiting {
    pub(super) fn push(&mut self, token: RequestToken, job: Job, request_timeout: Duration) {
        self.add(Entry { deadline: job.started + request_timeout, job, token: Some(token) });
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Gives the session the replies that are ready or have timed out. Returns `Ready` if there
    /// were any.
    pub(super) fn poll(&mut self, context: &mut Context<'_>, session: &mut Session) -> Poll<()> {
        let before = self.entries.len();
        while let Poll::Ready(Some((Some(token), reply))) = self.entries.poll_next_unpin(context) {
            session.handle_reply(token, &reply);
        }
        if !self.entries.is_empty()
            && self.timer.take_if(|timer| timer.poll_unpin(context).is_ready()).is_some()
        {
            let now = Instant::now();
            self.fail(session, Status::TimedOut, |entry| entry.deadline <= now);
            // Return ready, so that the remaining entries and their new timer are polled.
            return Poll::Ready(());
        }
        if self.entries.len() < before { Poll::Ready(()) } else { Poll::Pending }
    }

    pub(super) fn fail_all(&mut self, session: &mut Session, status: Status) {
        self.fail(session, status, |_| true);
    }

    fn fail(&mut self, session: &mut Session, status: Status, is_due: impl Fn(&Entry) -> bool) {
        for entry in mem::take(&mut self.entries) {
            if !is_due(&entry) {
                self.add(entry);
            } else if let Some(token) = entry.token {
                session.handle_reply(token, &entry.job.give_up(status));
            }
        }
    }

    fn add(&mut self, entry: Entry) {
        if self.timer.as_ref().is_none_or(|timer| entry.deadline < timer.deadline()) {
            self.timer = Some(Box::pin(sleep_until(entry.deadline)));
        }
        self.entries.push(entry);
    }
}
