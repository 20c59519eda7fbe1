//! The kernel's rdma_cm. Ids only resolve, listen and carry the handshake.
//!
//! It does not use librdmacm, which opens each device that an id touches and keeps it open. An id
//! here only names its device.
//!
//! librdmacm would open even a device that weft is told to ignore, once a request arrived at it. It
//! also never closes the last device, even after that is removed.

mod abi;
mod attributes;
mod channel;
mod id;
mod path;

pub use attributes::Mtus;
pub use channel::{Event, EventChannel, EventKind, Peer};
pub use id::{CmId, KeptId, RouteResolver};
pub use path::PathEnds;
