//! The Helm chart, against a real API server, controllers and scheduler.

mod cluster;
mod drivers;
mod kubelet;
mod modes;
mod values;
