//! On verbs, keeps a connection's messages from using up its peer's receive buffers.
//!
//! Credit counts bytes, but the smallest send takes a whole buffer, and it completes once the peer's
//! device has it. Only a PONG shows that the peer's worker has read it, and posted the buffer again.
//! Messages that wait for one then share their sends.

use std::collections::VecDeque;

use super::{MAX_RAW_VERBS_MESSAGE, pings::Pings};

const BUFFER: u64 = MAX_RAW_VERBS_MESSAGE as u64;
/// No frame starts while this much is unconfirmed. A peer has 64 buffers, of which the longest frame
/// takes 17, and the rest are for frames that are not messages.
const LIMIT: u64 = 40 * BUFFER;
const PING_INTERVAL: u64 = 16 * BUFFER;

/// Its positions count bytes of the peer's buffers, with the unused end of each.
#[derive(Default)]
pub(super) struct SendWindow {
    sent: u64,
    confirmed: u64,
    /// The number and position of each unanswered PING.
    pings: VecDeque<(u64, u64)>,
}

impl SendWindow {
    pub(super) fn is_open(&self) -> bool {
        self.sent - self.confirmed < LIMIT
    }

    pub(super) fn note_frame(&mut self, len: usize, pings: &mut Pings) {
        self.sent += len as u64;
        let asked = self.pings.back().map_or(self.confirmed, |&(_, position)| position);
        if self.sent - asked >= PING_INTERVAL {
            self.pings.push_back((pings.request(), self.sent));
        }
    }

    /// The transport has found no further frame, so it sends its buffer as it is.
    pub(super) fn end_send(&mut self) {
        self.sent = self.sent.next_multiple_of(BUFFER);
    }

    pub(super) fn handle_pong(&mut self, number: u64) {
        while let Some((_, position)) = self.pings.pop_front_if(|(ping, _)| *ping <= number) {
            self.confirmed = position;
        }
    }
}
