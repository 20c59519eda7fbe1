//! Logs, metrics and traces.

pub mod context;
mod export;
pub mod logs;
pub mod metrics;
pub mod process;
mod sampling;
mod settings;
mod tls;
pub mod traces;
mod variables;

pub use self::{
    metrics::Metrics,
    settings::Settings,
    traces::{Span, Tracer},
};
