//! One folder for each thing that weftd does. tests/e2e/layers.rs lists which may use which.

pub(crate) mod bench;
pub(crate) mod connections;
pub(crate) mod diagnose;
pub(crate) mod doctor;
pub(crate) mod ibacm;
pub(crate) mod jobs;
pub(crate) mod listeners;
pub(crate) mod mesh;
pub(crate) mod messaging;
pub(crate) mod node;
pub(crate) mod paths;
pub(crate) mod ports;
pub(crate) mod transfers;
