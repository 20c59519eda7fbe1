//! What every weft service needs. It knows no feature, and no dataplane.

pub mod access;
pub mod audit;
mod body;
mod connection_limit;
pub mod error;
pub mod events;
pub mod feature;
pub mod findings;
pub mod grpc;
pub mod health;
pub mod http;
pub mod lookups;
pub mod page;
pub mod process;
pub mod reference;
pub mod sampler;
pub mod serving;
pub mod settings;
pub mod store;
pub mod systemd;
pub mod telemetry;
pub mod text;
pub mod time;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The service's name in messages, if it is not weftd. Set it first.
pub static PROGRAM: std::sync::OnceLock<&str> = std::sync::OnceLock::new();

fn program() -> &'static str {
    PROGRAM.get().unwrap_or(&"weftd")
}
