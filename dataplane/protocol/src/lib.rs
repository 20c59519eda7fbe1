//! weft's state machines and wire formats. Nothing here does I/O or reads a clock: `handle_*`
//! methods take input and the time, and `poll_*` methods return what to do next.
//!
//! This crate is internal. The stable Rust API is the `weft` crate.

#![forbid(unsafe_code)]

pub mod acm;
pub mod endpoint;
pub mod handshake;
mod histogram;
mod id;
pub mod key;
pub mod listener;
mod port;
pub mod sa;
pub mod stream;
mod trace;
mod transport;
pub mod ud;
#[cfg(doc)]
#[doc = include_str!("../wire-protocol.md")]
pub mod wire_protocol {}

pub use histogram::Histogram;
pub use id::{Id, InvalidId, QpNumber};
pub use port::{InvalidPortName, PortName};
pub use trace::TraceContext;
pub use transport::{Protocol, Transport};
