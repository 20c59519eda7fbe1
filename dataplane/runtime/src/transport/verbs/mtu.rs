//! Agrees on the MTU of a connection's queue pairs.
//!
//! On RoCE, rdma_cm gives both ends the client's MTU, even if the listener's interface cannot carry
//! it. So an accept in weft's protocol ends with the listener's own, and both ends take the smaller.

use weft_protocol::handshake::REPLY_LEN;
use weft_rdma::{cm::CmId, verbs::Device};

use super::signal::local;
use crate::{Mtus, Protocol, transport::Result};

/// The listener's side. A raw client cannot be told, so it keeps the MTU that it asked for.
pub(super) fn accept(id: &CmId, device: &Device, protocol: Protocol) -> Result<Mtus> {
    let found = id.mtus(device).map_err(local)?;
    let limit = found.interface.filter(|_| protocol == Protocol::Weft);
    let path = found.requested.min(limit.unwrap_or(u32::MAX));
    id.limit_mtu(path);
    let peer = found.interface.and(Some(found.requested));
    Ok(Mtus { path: Some(path), local: found.interface, peer })
}

/// The private data of an accept.
pub(super) fn append(reply: &[u8], own: Option<u32>) -> Vec<u8> {
    [reply, &(own.unwrap_or(0) as u16).to_be_bytes()].concat()
}

/// The client's side, given what [`read`] found in the accept.
pub(super) fn confirm(id: &CmId, device: &Device, peer: Option<u32>) -> Result<Mtus> {
    let found = id.mtus(device).map_err(local)?;
    let path = found.requested.min(peer.unwrap_or(u32::MAX));
    id.limit_mtu(path);
    Ok(Mtus { path: Some(path), local: found.interface, peer })
}

/// The listener's MTU, if an accept has one.
pub(super) fn read(private_data: &[u8]) -> Option<u32> {
    let mtu = u16::from_be_bytes(*private_data.get(REPLY_LEN..)?.first_chunk()?);
    (mtu.is_power_of_two() && (256..=4096).contains(&mtu)).then_some(mtu.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_size_that_verbs_has_is_read_from_an_accept() {
        let sent = |own| read(&append(&[0xff; REPLY_LEN], own));
        assert_eq!([Some(256), Some(4096)].map(sent), [Some(256), Some(4096)]);
        assert_eq!([None, Some(128), Some(1500), Some(8192)].map(sent), [None; 4]);
        assert_eq!(read(&[4; REPLY_LEN + 1]), None);
    }
}
