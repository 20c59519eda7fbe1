//! Responses as text for people. Every function here is free of I/O, and every piece of text passes
//! through `layout`, which escapes it.

pub(crate) mod bench;
pub(crate) mod connection;
pub(crate) mod diagnose;
pub(crate) mod diagnosis;
pub(crate) mod doctor;
pub(crate) mod explain;
pub(crate) mod flow;
pub(crate) mod incident;
pub(crate) mod job;
mod layout;
pub(crate) mod listener;
pub(crate) mod mesh;
pub(crate) mod node;
pub(crate) mod path;
pub(crate) mod peer;
pub(crate) mod region;
pub(crate) mod request;
pub(crate) mod sa;
pub(crate) mod survey;
pub(crate) mod value;
