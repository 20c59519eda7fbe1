//! How a transport gives an endpoint the peer's bytes.

use std::time::Instant;

use super::{End, EndCause, Endpoint, Phase, Signal};
use crate::Protocol;

impl Endpoint {
    /// Takes bytes from the transport. With the raw protocol, each call is one message.
    pub fn handle_bytes(&mut self, now: Instant, mut bytes: &[u8]) {
        // On verbs, the first message can arrive before the ESTABLISHED event.
        self.handle_signal(now, Signal::Established);
        if let Phase::SettingUp { .. } = self.phase {
            let progress = self.setup.handle_bytes(now, &mut bytes);
            self.handle_progress(now, progress);
        }
        if matches!(self.phase, Phase::SettingUp { .. } | Phase::Ended(_)) || self.discards_bytes()
        {
            return;
        }
        self.keepalive.iter_mut().for_each(|keepalive| keepalive.note_activity(now));
        let was_closed = self.transfer.peer_close().is_some();
        let received = self.transfer.inbox.window.received();
        if let Err(violation) = self.transfer.handle_bytes(bytes) {
            self.finish(End::new(EndCause::ProtocolError, violation));
        } else if !was_closed && self.transfer.peer_close().is_some() {
            self.handle_peer_close(now);
        }
        // Only message bytes reset the stall timeout. Otherwise a peer could hold budget for ever
        // by sending PINGs.
        if self.transfer.inbox.window.received() != received {
            self.stall_deadline = None;
        }
    }

    /// False while a raw peer must be stopped, by leaving its bytes unread in the transport.
    pub fn wants_bytes(&self) -> bool {
        self.protocol == Protocol::Weft
            || !self.transfer.inbox.window.is_full()
            || self.discards_bytes()
    }

    /// How many of the next bytes are a message's payload, which [`Self::fill_payload`] can take.
    pub fn awaited_payload(&self) -> usize {
        if matches!(self.phase, Phase::Open) { self.transfer.awaited_payload() } else { 0 }
    }

    /// Avoids a copy: `fill` appends up to [`Self::awaited_payload`] bytes directly to the message.
    pub fn fill_payload(&mut self, now: Instant, fill: impl FnOnce(&mut Vec<u8>)) {
        if self.awaited_payload() > 0 && self.transfer.fill_payload(fill) > 0 {
            self.keepalive.iter_mut().for_each(|keepalive| keepalive.note_activity(now));
            self.stall_deadline = None;
        }
    }

    /// Whether a CREDIT frame is waiting to be sent. Send it before reading more, since the peer
    /// may be blocked.
    pub fn owes_credit(&self) -> bool {
        matches!(self.phase, Phase::Open) && self.transfer.inbox.window.has_risen()
    }

    /// Whether to read and discard input. TCP resets a socket that is closed with unread bytes, and
    /// drops its unsent data.
    fn discards_bytes(&self) -> bool {
        matches!(self.phase, Phase::Disconnecting { needs_eof: true, .. })
            && self.transfer.inbox.window.is_full()
    }
}
