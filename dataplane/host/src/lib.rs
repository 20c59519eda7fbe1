//! Reads the node: sysfs, `/proc` and netlink. Every read can block.

mod counters;
pub mod interfaces;
pub mod process;
pub mod sockets;
pub mod sysfs;
