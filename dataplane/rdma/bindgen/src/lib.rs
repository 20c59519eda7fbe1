//! Replaces bindgen 0.59, which rdma-sys asks for and which panics under libclang 16 and later.

pub use current::*;
