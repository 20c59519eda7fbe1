//! The links that carry a port's MADs to its SA and back.

pub(super) mod simulated;
#[cfg(feature = "rdma")]
pub(super) mod umad;

use std::{io, sync::Arc};

use weft_protocol::sa::{Gid, LocalPort, Location, MAD_SIZE, PKey, Transmit};

/// A port's MAD transport. It delivers [`Arrival`]s from its own thread, until it is dropped.
pub(super) trait Link: Send + Sync {
    /// Sends to the SA, without waiting.
    fn send(&self, attachment: &Attachment, transmit: &Transmit) -> io::Result<()>;

    /// Sends a directed-route SMP to the port itself. The locator notices one that is lost.
    fn probe(&self, _smp: &[u8; MAD_SIZE]) {}

    /// Whether it has stopped receiving, and must be opened again.
    fn is_broken(&self) -> bool;
}

/// A port's addresses, P_Keys and subnet manager.
#[derive(Clone, Debug, Default)]
pub(super) struct Attachment {
    pub location: Location,
    pub gid: Gid,
    pub pkeys: Arc<[PKey]>,
}

impl Attachment {
    pub(super) fn local(&self) -> LocalPort {
        LocalPort::new(self.location.lid, self.location.lmc, self.gid, self.pkeys.clone())
    }
}

pub(super) struct Arrival {
    pub mad: Vec<u8>,
    /// `mad` is the start of a request that timed out, and not a reply.
    pub unanswered: bool,
}
