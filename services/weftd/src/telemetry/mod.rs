//! Logs, metrics and traces.

pub(crate) mod logs;
pub(crate) mod metrics;
pub(crate) mod process;
pub(crate) mod traces;

pub(crate) use metrics::Metrics;
pub(crate) use traces::{Span, Tracer};
