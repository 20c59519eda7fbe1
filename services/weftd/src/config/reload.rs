//! Reads the files again on SIGHUP.

use std::sync::Arc;

use tokio::{signal::unix::Signal, sync::watch, task::spawn_blocking};

use super::{AcmFiles, ConfigError, Settings, Sources, settings::Applies};
use crate::{
    acm::Directory,
    events::{Events, Severity},
};

/// Publishes the settings that can change live, and records how each reload went.
pub(crate) async fn reload_on(
    mut hangups: Signal,
    sources: Sources,
    publisher: watch::Sender<Arc<Settings>>,
    mut directory: Directory,
    events: Events,
) {
    while hangups.recv().await.is_some() {
        match load(sources.clone()).await {
            Ok((new, files)) => {
                let read = if new.names_acm_files() { " and ibacm's files," } else { "" };
                directory.replace(files);
                let mut settings = Settings::clone(&publisher.borrow());
                let (severity, message) = describe(read, &settings.adopt(new));
                publisher.send_replace(Arc::new(settings));
                events.record(severity, "settings.reloaded", "", message);
            }
            Err(error) => {
                let message = format!("the running settings stay as they are: {error}");
                events.record(Severity::Warning, "settings.reload_failed", "", message);
            }
        }
    }
}

async fn load(sources: Sources) -> Result<(Settings, AcmFiles), ConfigError> {
    let has_file = sources.file.is_some();
    let loaded = spawn_blocking(move || sources.load()).await;
    let (settings, files) = loaded.map_err(|error| ConfigError::new("SIGHUP", error))??;
    if !has_file && !settings.names_acm_files() {
        return Err(ConfigError::new("SIGHUP", "weftd was started without --config"));
    }
    Ok((settings, files))
}

fn describe(also_read: &str, changed: &[(&str, Applies)]) -> (Severity, String) {
    let keys = |when: Applies| {
        let keys = changed.iter().filter(|&&(_, applies)| applies == when).map(|&(key, _)| key);
        keys.collect::<Vec<_>>().join(", ")
    };
    let (applied, waiting) = (keys(Applies::OnReload), keys(Applies::OnRestart));
    let applied = if applied.is_empty() { "no setting" } else { &applied };
    let message = format!("reloaded the settings{also_read} and changed {applied}");
    if waiting.is_empty() {
        (Severity::Info, message)
    } else {
        (Severity::Warning, format!("{message}; restart weftd to change {waiting}"))
    }
}
