//! End-to-end tests of the real binaries.

#![allow(clippy::unwrap_used, reason = "a helper that panics fails its test, as it should")]

mod access;
mod acm;
mod bench;
mod cli;
mod conformance;
mod connections;
mod daemon;
mod declared;
mod diagnose;
mod doc_links;
mod doctor;
mod events;
mod fabric;
mod fleet;
mod harness;
mod host;
mod image;
mod jaeger;
mod jobs;
mod keys;
mod kubernetes;
mod layers;
mod library;
mod limits;
mod listeners;
mod memory;
mod mesh;
mod messaging;
mod metrics;
mod page;
mod parsers;
mod ports;
mod python;
mod reference;
mod reflection;
mod roce;
mod sa;
mod shutdown;
mod soak;
mod store;
mod systemd;
mod telemetry;
mod traces;
mod transfers;

#[tokio::test]
#[ignore = "not a test: it runs on the Soft-RoCE lab's second host, and serves the first"]
async fn lab_peer() {
    harness::peer::serve().await;
}
