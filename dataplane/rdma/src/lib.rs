//! Safe owners of verbs, rdma_cm and umad objects: the only unsafe code in weft.
//!
//! This crate is internal. The stable Rust API is the `weft` crate.

#![allow(unsafe_code)]

pub mod cm;
mod error;
#[cfg(test)]
mod header_check;
pub mod heap;
#[cfg(test)]
mod memcheck;
#[cfg(test)]
mod roce;
pub mod umad;
pub mod verbs;

pub use error::Error;
