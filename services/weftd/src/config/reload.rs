//! Reads the files again on SIGHUP.

use std::sync::Arc;

use tokio::{signal::unix::Signal, sync::watch, task::spawn_blocking};

use super::{AcmFiles, ConfigError, Settings, Sources, settings::Applies};
use crate::{
    acm::Directory,
    declared::Progress,
    events::{Events, Severity},
    systemd,
};

/// Publishes the settings that can change live, and records how each reload went.
pub(crate) async fn reload_on(
    mut hangups: Signal,
    sources: Sources,
    publisher: watch::Sender<Arc<Settings>>,
    mut directory: Directory,
    mut declared: Progress,
    events: Events,
) {
    while hangups.recv().await.is_some() {
        systemd::reloading().await;
        let running = Settings::clone(&publisher.borrow());
        match reload(sources.clone(), running).await {
            Ok(Reloaded { settings, files, severity, message }) => {
                directory.replace(files);
                let settings = Arc::new(settings);
                publisher.send_replace(settings.clone());
                declared.reach(&settings).await;
                systemd::ready(&message).await;
                events.record(severity, "settings.reloaded", "", message);
            }
            Err(error) => {
                let message = format!("the running settings stay as they are: {error}");
                systemd::ready(&message).await;
                events.record(Severity::Warning, "settings.reload_failed", "", message);
            }
        }
    }
}

/// What to run with, and what to say of the change.
struct Reloaded {
    settings: Settings,
    files: AcmFiles,
    severity: Severity,
    message: String,
}

async fn reload(sources: Sources, mut running: Settings) -> Result<Reloaded, ConfigError> {
    let has_file = sources.file.is_some();
    let loaded = spawn_blocking(move || sources.load()).await;
    let (new, files) = loaded.map_err(|error| ConfigError::new("SIGHUP", error))??;
    if !has_file
        && !new.names_acm_files()
        && new.messaging_key_file.value.is_none()
        && !new.has_tls()
    {
        return Err(ConfigError::new("SIGHUP", "weftd was started without --config"));
    }
    new.refuse_tls_change(&running)?;
    let read = if new.names_acm_files() { " and ibacm's files," } else { "" };
    let (severity, message) = describe(read, &running.adopt(new));
    // The keys would go at once, while a new address or consent waits for a restart.
    running.refuse_exposed_messaging()?;
    running.refuse_mesh_without_messaging()?;
    running.refuse_peers_without_messaging()?;
    Ok(Reloaded { settings: running, files, severity, message })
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
