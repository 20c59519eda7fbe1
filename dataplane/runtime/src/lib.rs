//! RDMA listeners, connections and subnet-administrator queries, as a library.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod histogram;
pub mod sa;

pub use histogram::Histogram;
pub use weft_protocol::{InvalidPortName, PortName, TraceContext};
