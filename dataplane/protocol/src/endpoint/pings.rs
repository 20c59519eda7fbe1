//! PING and PONG, used by flush, check and keepalive. A PONG answers every PING up to its number,
//! so at most one of each ever waits to be sent.

use std::collections::VecDeque;

use super::{
    MAX_PENDING, OperationId, Output, TransferError,
    effects::Effects,
    frame::{Frame, Header, Violation},
    operation::Posted,
    queue::Declined,
};

#[derive(Default)]
pub(super) struct Pings {
    sent: u64,
    is_wanted: bool,
    pending_pong: Option<u64>,
    /// The waiting checks, each with the number of its PING.
    checks: VecDeque<(u64, Posted)>,
}

impl Pings {
    /// Requests a PING after every frame so far, and returns its number.
    pub(super) fn request(&mut self) -> u64 {
        self.is_wanted = true;
        self.sent + 1
    }

    pub(super) fn check(&mut self, posted: Posted) -> Result<(), Declined> {
        if self.checks.len() >= MAX_PENDING {
            return Err(Declined::new(posted, TransferError::QueueFull));
        }
        let number = self.request();
        self.checks.push_back((number, posted));
        Ok(())
    }

    pub(super) fn has_checks(&self) -> bool {
        !self.checks.is_empty()
    }

    pub(super) fn withdraw(&mut self, id: OperationId) -> Option<Posted> {
        let index = self.checks.iter().position(|(_, posted)| posted.id == id)?;
        self.checks.remove(index).map(|(_, posted)| posted)
    }

    pub(super) fn take_checks(&mut self) -> impl Iterator<Item = Posted> {
        self.checks.drain(..).map(|(_, posted)| posted)
    }

    pub(super) fn handle_ping(&mut self, number: u64) {
        self.pending_pong = Some(number);
    }

    pub(super) fn handle_pong(
        &mut self,
        number: u64,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        if number > self.sent {
            return Err(Violation::Unexpected("a PONG"));
        }
        while let Some((_, check)) = self.checks.pop_front_if(|(awaited, _)| *awaited <= number) {
            effects.finish(check, Ok(Output::Nothing));
        }
        Ok(())
    }

    pub(super) fn poll_frame(&mut self) -> Option<Frame> {
        if let Some(number) = self.pending_pong.take() {
            return Some(Header::Pong { number }.into());
        }
        std::mem::take(&mut self.is_wanted).then(|| {
            self.sent += 1;
            Header::Ping { number: self.sent }.into()
        })
    }
}
