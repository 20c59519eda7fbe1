//! Watches the kernel's RDMA set-up calls with eBPF, and streams them to weftd.
//!
//! `hooks` lists what to copy from which function. When a module has loaded, [`btf`] finds those
//! fields, `program` writes the instructions that copy them into a [`record`], and `probes`
//! attaches them. [`decode`] makes an event of each record, and [`stream`] serves the events.
//! Only [`kernel`] has unsafe code.

pub mod btf;
pub mod decode;
mod hooks;
pub mod kernel;
pub mod probes;
mod program;
pub mod record;
pub mod stream;
