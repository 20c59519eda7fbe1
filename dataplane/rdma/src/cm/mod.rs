//! rdma_cm, without its queue-pair management: ids only resolve, listen and carry the handshake.

mod address;
mod channel;
mod id;
mod path;

pub use channel::{Event, EventChannel, EventKind, Peer, refresh_devices};
pub use id::{CmId, KeptId, RouteResolver};
pub use path::PathEnds;
