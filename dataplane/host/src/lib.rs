//! Reads the node: sysfs, `/proc` and netlink. Every read can block.

mod counters;
pub mod filter;
pub mod gpus;
pub mod interfaces;
pub mod ipv4;
pub mod model;
pub mod netlink;
pub mod owner;
pub mod process;
pub mod sockets;
pub mod sysfs;
