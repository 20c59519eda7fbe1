//! What carries a port's MADs to its SA and back.

pub(super) mod simulated;
#[cfg(feature = "rdma")]
pub(super) mod umad;

use std::{io, sync::Arc};

use weft_protocol::sa::{Gid, Lid, LocalPort, PKey, Transmit};

/// A link delivers its [`Arrival`]s to the channel with which it was opened, until it is dropped.
pub(super) trait Link: Send {
    /// Sends to the SA, without waiting.
    fn send(&self, attachment: &Attachment, transmit: &Transmit) -> io::Result<()>;

    /// Whether it has stopped receiving, and must be opened again.
    fn is_broken(&self) -> bool;
}

/// A port's place in its subnet.
#[derive(Clone, Debug, Default)]
pub(super) struct Attachment {
    pub lid: Lid,
    pub lmc: u8,
    pub gid: Gid,
    pub pkeys: Arc<[PKey]>,
    pub sm_lid: Lid,
    pub sm_sl: u8,
    /// The entry of the port's P_Key table with which to reach the SA.
    #[cfg(feature = "rdma")]
    pub pkey_index: u16,
}

impl Attachment {
    pub(super) fn local(&self) -> LocalPort {
        LocalPort::new(self.lid, self.lmc, self.gid, self.pkeys.clone())
    }
}

pub(super) struct Arrival {
    pub mad: Vec<u8>,
    /// It is the start of a request of ours that the link has given up on, and not a reply.
    pub unanswered: bool,
}
