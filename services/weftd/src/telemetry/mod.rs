//! Logs, metrics and traces.

pub(crate) mod context;
mod export;
pub(crate) mod logs;
pub(crate) mod metrics;
pub(crate) mod process;
mod sampling;
pub(crate) mod traces;
mod variables;

pub(crate) use metrics::Metrics;
pub(crate) use traces::{Span, Tracer};
