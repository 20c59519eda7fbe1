//! The log, on standard error.

use std::{
    env,
    io::{self, IsTerminal},
    sync::Arc,
};

use tokio::sync::watch;
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*, reload};

use crate::config::Settings;

/// Starts logging, at a level that follows `log.level`.
pub(crate) fn start(mut settings: watch::Receiver<Arc<Settings>>) {
    let (filter, handle) = reload::Layer::new(targets(&settings.borrow_and_update()));
    let colour = io::stderr().is_terminal() && env::var_os("NO_COLOR").is_none_or(|v| v.is_empty());
    let lines = fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(colour)
        .with_target(false)
        // Reporting a closed standard error to standard error would panic.
        .log_internal_errors(false);
    tracing_subscriber::registry().with(filter).with(lines).init();

    tokio::spawn(async move {
        while settings.changed().await.is_ok() {
            let targets = targets(&settings.borrow_and_update());
            let _ = handle.reload(targets);
        }
    });
}

/// Libraries get no further than warnings, except at `trace`.
fn targets(settings: &Settings) -> Targets {
    let level = settings.log_level.value;
    let libraries = if level == Level::TRACE { Level::DEBUG } else { level.min(Level::WARN) };
    Targets::new().with_target("weft", level).with_default(libraries)
}
