//! The protocol and the files of ibacm, rdma-core's address and route cache.
//!
//! The wire format is that of its header `infiniband/acm.h`.

mod address;
mod bypass;
pub mod files;
mod reply;
mod request;
mod session;
#[cfg(test)]
mod tests;

pub use address::{Address, ipoib_gid, ipoib_pkey};
pub use bypass::BypassLimiter;
pub use reply::{Counter, Counters, EndpointInfo, Reply, Status};
pub use request::{Mode, PathRequest, PerfScope, Request, Target};
pub use session::{RequestToken, Session};
