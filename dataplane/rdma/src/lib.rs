//! Safe owners of verbs, rdma_cm and umad objects: the only unsafe code in weft.
//!
//! This crate is internal. The stable Rust API is the `weft` crate.

#![allow(unsafe_code)]

#[cfg(test)]
mod header_check;
pub mod umad;
