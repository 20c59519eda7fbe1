//! Gives rdma_cm a path, so that it does not ask the SA itself.

use std::ffi::c_int;

use rdma_sys as sys;

use super::{CmId, RouteResolver};
use crate::error::{Result, check};

const RDMA_OPTION_IB: c_int = 1;
const RDMA_OPTION_IB_PATH: c_int = 1;
/// The flags that the kernel requires: a primary, bidirectional path that also carries management
/// datagrams.
const PATH_FLAGS: u32 = 0x2b;

/// `struct ibv_path_data`, whose record is in the SA's wire form.
#[repr(C, align(8))]
struct PathData {
    flags: u32,
    reserved: u32,
    path: [u8; 64],
}

/// The endpoints of the path that a resolved address needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathEnds {
    pub source_gid: [u8; 16],
    pub destination_gid: [u8; 16],
    /// From the IPoIB interface, so unset on Ethernet.
    pub pkey: Option<u16>,
    pub service_id: u64,
}

impl CmId {
    /// Meaningful once the address is resolved.
    pub fn path_ends(&self) -> PathEnds {
        let port = self.peer_address().map_or(0, |peer| peer.port());
        // SAFETY: the id is alive, and these unions hold only bytes, zeroed until they are known.
        unsafe {
            let address = &(*self.raw()).route.addr.addr.ibaddr;
            PathEnds {
                source_gid: address.sgid.raw,
                destination_gid: address.dgid.raw,
                pkey: (address.pkey != 0).then_some(u16::from_be(address.pkey)),
                service_id: u64::from(sys::rdma_port_space::RDMA_PS_TCP) << 16 | u64::from(port),
            }
        }
    }
}

impl RouteResolver {
    /// Resolves the route to this path record, without blocking. Does nothing if the id has been dropped.
    pub fn set_path(self, path: [u8; 64]) -> Result<()> {
        let Some(id) = self.0.upgrade() else { return Ok(()) };
        let mut data = PathData { flags: PATH_FLAGS, reserved: 0, path };
        let (value, size) = ((&raw mut data).cast(), size_of::<PathData>());
        // SAFETY: the id is alive, and the value is valid for its size.
        check("rdma_set_option", unsafe {
            sys::rdma_set_option(id.raw, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, value, size)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::header_check::{HeaderCheck, c_types, layout};

    c_types!(PathData => "struct ibv_path_data");

    #[test]
    fn declarations_match_the_headers() {
        let mut check = HeaderCheck::new(&["rdma/rdma_cma.h", "infiniband/sa.h"]);
        check.value("RDMA_OPTION_IB", RDMA_OPTION_IB);
        check.value("RDMA_OPTION_IB_PATH", RDMA_OPTION_IB_PATH);
        let flags = "IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL";
        check.value(flags, PATH_FLAGS);
        layout!(check, PathData { flags, reserved, path });
        check.run();
    }
}
