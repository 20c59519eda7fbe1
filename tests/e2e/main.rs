//! End-to-end tests of the real binaries.

#![allow(clippy::unwrap_used, reason = "a helper that panics fails its test, as it should")]

mod cli;
mod daemon;
mod events;
mod fabric;
mod harness;
mod reflection;
mod sa;
mod telemetry;
