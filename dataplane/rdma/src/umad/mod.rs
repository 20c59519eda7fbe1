//! Management datagrams (MADs) through libibumad.

mod agent;
mod ports;
mod sys;

pub use agent::{Address, Agent, GlobalAddress, MAD_SIZE, OpenError, Received};
pub use ports::{PortInfo, PortState, devices, ports};
