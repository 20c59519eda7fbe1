//! Reads the node: sysfs, `/proc` and netlink. Every read can block.

mod counters;
pub mod filter;
pub mod interfaces;
pub mod model;
pub mod netlink;
pub mod process;
pub mod sockets;
pub mod sysfs;
