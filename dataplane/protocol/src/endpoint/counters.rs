use super::{OperationKind, TransferError, effects::Finished};

/// What a connection has carried. Bytes are payload bytes, and messages include active ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransferCounters {
    /// Messages handed whole to the transport.
    pub messages_sent: u64,
    /// Their bytes.
    pub bytes_sent: u64,
    /// Messages that arrived whole.
    pub messages_received: u64,
    /// Their bytes.
    pub bytes_received: u64,
    /// Received messages that this side's device read from the peer's memory, in a rendezvous.
    pub messages_fetched: u64,
    /// Messages waiting to be sent.
    pub messages_queued: u64,
    /// Messages that were still waiting when the connection ended, or the peer closed it.
    pub messages_unsent: u64,
    /// Messages waiting to be received.
    pub messages_unread: u64,
    /// How often sending stopped for lack of credit from the peer.
    pub credit_stalls: u64,
    /// This side's puts that succeeded.
    pub puts: u64,
    /// Their bytes.
    pub bytes_put: u64,
    /// This side's gets that succeeded.
    pub gets: u64,
    /// Their bytes.
    pub bytes_got: u64,
    /// This side's atomics that succeeded.
    pub atomics: u64,
    /// This side's accesses that the peer refused.
    pub accesses_denied: u64,
}

impl TransferCounters {
    pub(super) fn count(&mut self, finished: &Finished) {
        use OperationKind::*;
        let (count, bytes) = match (finished.error(), finished.kind) {
            (None, Send | SendActive) => (&mut self.messages_sent, Some(&mut self.bytes_sent)),
            (None, Put) => (&mut self.puts, Some(&mut self.bytes_put)),
            (None, Get) => (&mut self.gets, Some(&mut self.bytes_got)),
            (None, Atomic) => (&mut self.atomics, None),
            (Some(TransferError::Denied(_)), _) => (&mut self.accesses_denied, None),
            (Some(TransferError::Ended(_)), Send | SendActive) => (&mut self.messages_unsent, None),
            _ => return,
        };
        *count += 1;
        if let Some(bytes) = bytes {
            *bytes += finished.size as u64;
        }
    }
}
