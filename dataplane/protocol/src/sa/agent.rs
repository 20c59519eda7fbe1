//! A model of the kernel's management agent, which stands between an engine and the subnet.
//!
//! It follows `drivers/infiniband/core/mad.c` of NVIDIA's OFED 25.10: a request holds a slot until
//! its reply arrives or its reply window ends, and the window starts when the request gets a slot.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{KERNEL_CAP, MAD_SIZE, Transmit};

/// OFED's limit on the requests that wait for a slot.
const MAX_BACKLOG: usize = 65_536;
/// The common header, which is all that the kernel returns of an unanswered request.
type Header = [u8; 24];

/// Lets [`KERNEL_CAP`] requests be outstanding, and queues the rest. After any input, drain
/// `poll_unanswered` and then `poll_transmit`, and come back at `poll_timeout`.
#[derive(Debug, Default)]
pub struct SimulatedAgent {
    generation: u64,
    /// Each outstanding request, and the end of its reply window.
    slots: Vec<(Header, Instant)>,
    backlog: VecDeque<([u8; MAD_SIZE], Duration)>,
}

impl SimulatedAgent {
    pub fn send(&mut self, transmit: &Transmit) {
        if transmit.generation > self.generation {
            *self = Self { generation: transmit.generation, ..Self::default() };
        }
        if transmit.generation == self.generation && self.backlog.len() < MAX_BACKLOG {
            self.backlog.push_back((transmit.mad, transmit.reply_window));
        }
    }

    /// The next request that goes onto the wire.
    pub fn poll_transmit(&mut self, now: Instant) -> Option<[u8; MAD_SIZE]> {
        let (mad, reply_window) = self.backlog.pop_front_if(|_| self.slots.len() < KERNEL_CAP)?;
        self.slots.push((*mad.first_chunk()?, now + reply_window));
        Some(mad)
    }

    /// Whether the reply is passed on. One whose request is no longer outstanding is dropped.
    pub fn handle_reply(&mut self, reply: &[u8; MAD_SIZE]) -> bool {
        // The lower half of the transaction id. The upper half names the agent.
        let slot = self.slots.iter().position(|(request, _)| request[12..16] == reply[12..16]);
        slot.map(|slot| self.slots.remove(slot)).is_some()
    }

    /// The start of a request whose reply window has ended.
    pub fn poll_unanswered(&mut self, now: Instant) -> Option<Header> {
        let slot = self.slots.iter().position(|&(_, end)| end <= now)?;
        Some(self.slots.remove(slot).0)
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.slots.iter().map(|&(_, end)| end).min()
    }

    /// How many requests wait for a slot.
    #[cfg(test)]
    pub(super) fn backlog(&self) -> usize {
        self.backlog.len()
    }
}
