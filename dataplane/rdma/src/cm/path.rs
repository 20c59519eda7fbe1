//! Gives rdma_cm a path, so that it does not ask the SA itself.

use super::{CmId, RouteResolver, abi};
use crate::error::Result;

/// The endpoints of the path that a resolved address needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathEnds {
    pub source_gid: [u8; 16],
    pub destination_gid: [u8; 16],
    /// On InfiniBand, that of the IPoIB interface.
    pub pkey: Option<u16>,
    pub service_id: u64,
}

impl CmId {
    /// Meaningful once the address is resolved.
    pub fn path_ends(&self) -> PathEnds {
        let port = self.peer_address().map_or(0, |peer| peer.port());
        let state = self.id.state();
        PathEnds {
            source_gid: state.source_gid,
            destination_gid: state.destination_gid,
            pkey: (state.pkey != 0).then_some(state.pkey),
            service_id: u64::from(abi::PORT_SPACE_TCP) << 16 | u64::from(port),
        }
    }
}

impl RouteResolver {
    /// Resolves the route to this path record, in the SA's wire form, without blocking. Does
    /// nothing if the id has been dropped.
    pub fn set_path(self, path_rec: [u8; 64]) -> Result<()> {
        let data = abi::PathData { flags: abi::PATH_FLAGS, reserved: 0, path_rec };
        self.0
            .upgrade()
            .map_or(Ok(()), |id| id.set_option(abi::OPTION_IB, abi::OPTION_IB_PATH, data))
    }
}
