//! The Helm chart, against a real API server, controllers and scheduler.

mod cluster;
mod kubelet;
mod modes;
mod values;
