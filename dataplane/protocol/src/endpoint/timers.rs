//! An endpoint's deadlines: set-up, closing, a stalled message and keepalive.

use std::time::Instant;

use super::{
    Command, End, EndCause, Endpoint, FLUSH_TIMEOUT, Phase, STALL_TIMEOUT,
    keepalive::{Keepalive, KeepaliveAction},
};

impl Endpoint {
    pub fn handle_timeout(&mut self, now: Instant) {
        self.budget_retry.take_if(|retry| *retry <= now);
        self.keep_alive(now);
        match &self.phase {
            Phase::SettingUp { .. } => {
                let progress = self.setup.handle_timeout(now);
                self.handle_progress(now, progress);
            }
            Phase::Open => {
                let stalled = self.stall_deadline.take_if(|stall| *stall <= now).is_some();
                if stalled && self.transfer.awaits_borrowed_bytes() {
                    let detail =
                        format_args!("the peer stopped in mid-message for {STALL_TIMEOUT:?}");
                    self.finish(End::new(EndCause::TimedOut, detail));
                }
            }
            Phase::Flushing { deadline, .. } | Phase::Disconnecting { deadline, .. }
                if *deadline <= now =>
            {
                let what = if self.transfer.is_flushed() {
                    "confirm the close"
                } else {
                    "take what was queued"
                };
                let detail = format_args!("the peer did not {what} within {FLUSH_TIMEOUT:?}");
                self.lose_transport(End::new(EndCause::TimedOut, detail));
            }
            _ => {}
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let deadline = match &self.phase {
            Phase::SettingUp { .. } => Some(self.setup.poll_timeout()),
            Phase::Flushing { deadline, .. } | Phase::Disconnecting { deadline, .. } => {
                Some(*deadline)
            }
            Phase::Open => self.stall_deadline,
            Phase::Ended(_) => return None,
        };
        let keepalive =
            self.keepalive.as_ref().filter(|_| self.may_send()).map(Keepalive::poll_timeout);
        [deadline, self.budget_retry, keepalive].into_iter().flatten().min()
    }

    fn keep_alive(&mut self, now: Instant) {
        let may_send = self.may_send();
        let Some(keepalive) = self.keepalive.as_mut().filter(|_| may_send) else { return };
        match keepalive.handle_timeout(now) {
            Some(KeepaliveAction::Probe) if !self.transfer.ping() => {
                // The transport probes a raw peer, and reports its own failure.
                keepalive.note_activity(now);
                self.commands.push_back(Command::Probe { timeout: keepalive.timeout });
            }
            Some(KeepaliveAction::Silent) => {
                let detail =
                    format!("it answered no keepalive, and was silent for {:?}", keepalive.timeout);
                self.finish(End::silence(detail));
            }
            _ => {}
        }
    }
}
