//! Keepalive for a raw peer, which cannot answer a PING: its device must acknowledge an empty
//! write.

use std::time::Duration;

use weft_rdma::verbs::{QueuePair, WorkKind};

use super::signal::local;
use crate::{End, EndCause};

/// Limit (Listeners and connections): Time that a raw peer on verbs may take no data, in multiples
/// of `connections.keepalive`.
/// Past it: The peer is lost.
const MAX_STALLED_TIMEOUTS: u32 = 10;

#[derive(Default)]
pub(super) struct Probe {
    /// How often keepalive has found the probe still in flight.
    age: Option<u8>,
    /// How often it has found other sends in flight, with no completion in between.
    stalls: u32,
}

impl Probe {
    pub(super) fn handle_completion(&mut self, kind: WorkKind) {
        self.stalls = 0;
        self.age.take_if(|_| kind == WorkKind::Send);
    }

    /// Called at each third of `timeout`. Soft-RoCE retries for ever, so a probe has its own
    /// deadline. Other sends have a far longer one, because a dead peer looks the same as a slow
    /// receiver.
    pub(super) fn advance(&mut self, pair: &QueuePair, timeout: Duration) -> Result<(), End> {
        self.age = match self.age {
            None if pair.sends_in_flight() > 0 => return self.stall(timeout),
            // Other connections have filled the completion queue, which says nothing of this peer.
            None if !pair.can_send() => None,
            None => pair.probe().map(|()| Some(0)).map_err(local)?,
            Some(0) => Some(1),
            Some(_) => {
                let detail =
                    format_args!("its device acknowledged no keepalive within {timeout:?}");
                return Err(End::silence(detail));
            }
        };
        Ok(())
    }

    fn stall(&mut self, timeout: Duration) -> Result<(), End> {
        self.stalls += 1;
        if self.stalls < 3 * MAX_STALLED_TIMEOUTS {
            return Ok(());
        }
        let detail = format_args!("it took nothing for {:?}", timeout * MAX_STALLED_TIMEOUTS);
        Err(End::new(EndCause::PeerLost, detail))
    }
}
