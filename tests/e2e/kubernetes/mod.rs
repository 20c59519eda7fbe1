//! The Helm chart, on a real cluster.

mod cluster;
mod drivers;
mod modes;
mod pod;
mod values;
