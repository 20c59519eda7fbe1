//! Reads the files again on SIGHUP, or when a call asks for that.

use std::path::PathBuf;

use futures_util::future::join_all;
use tokio::{
    signal::unix::Signal,
    sync::{mpsc, oneshot},
    task::spawn_blocking,
};
use weft_base::{
    events::{CommonEvent, Events, Severity, at},
    feature::Hook,
    settings::{Applies, ConfigError, Group, Publisher, Sources, once_settled},
    systemd,
};

use super::{
    DaemonEvent,
    settings::{self, Settings},
};
use crate::features::ibacm::{AcmFiles, Directory};

/// Gets what changed, or why nothing did.
pub(super) type Reply = oneshot::Sender<Result<(Severity, String), String>>;

pub(super) struct Reloader {
    pub(super) sources: Sources,
    pub(super) publisher: Publisher<Settings>,
    pub(super) directory: Directory,
    /// ibacm's files that were not empty when last read.
    pub(super) filled: Vec<PathBuf>,
    /// Each waits until a feature has applied the new settings.
    pub(super) applied: Vec<Hook<()>>,
    pub(super) events: Events,
}

impl Reloader {
    /// Publishes the settings that can change live, and records how each reload went.
    pub(super) async fn run(mut self, mut hangups: Signal, mut calls: mpsc::Receiver<Reply>) {
        loop {
            let reply = tokio::select! {
                Some(()) = hangups.recv() => None,
                Some(reply) = calls.recv() => Some(reply),
                else => return,
            };
            systemd::reloading().await;
            let outcome = self.reload().await;
            let outcome =
                outcome.map_err(|it| format!("the running settings stay as they are: {it}"));
            let (kind, message) = match outcome.clone() {
                Ok((severity, message)) => (at(severity, DaemonEvent::Reloaded), message),
                Err(message) => (CommonEvent::ReloadFailed.into(), message),
            };
            systemd::ready(&message).await;
            self.events.record(kind, "", message);
            if let Some(reply) = reply {
                let _ = reply.send(outcome);
            }
        }
    }

    /// Reloads, and describes what changed.
    async fn reload(&mut self) -> Result<(Severity, String), ConfigError> {
        let (sources, filled) = (self.sources.clone(), self.filled.clone());
        let loaded = spawn_blocking(move || load_settled(&sources, filled)).await;
        let (new, files) = loaded.map_err(|error| ConfigError::new("reload", error))??;
        let has_credentials =
            new.dataplane.messaging_key_file.value.is_some() || new.access.has_tls();
        if self.sources.file.is_none() && !new.ibacm.names_acm_files() && !has_credentials {
            return Err(ConfigError::new("reload", "weftd was started without --config"));
        }
        let mut running = Settings::clone(&self.publisher.get());
        new.access.refuse_tls_change(&running.access)?;
        let read = if new.ibacm.names_acm_files() { " and ibacm's files," } else { "" };
        let description = describe(read, &running.adopt(new));
        // Check again: removing the keys applies at once, but a new address or opt-in waits for a restart.
        running.check()?;

        self.filled.clone_from(&files.filled);
        self.directory.replace(files);
        self.publisher.publish(running);
        join_all(self.applied.iter().map(|applied| applied())).await;
        Ok(description)
    }
}

/// `filled` are ibacm's files that were not empty. A file that was always empty may stay so.
fn load_settled(
    sources: &Sources,
    mut filled: Vec<PathBuf>,
) -> Result<(Settings, AcmFiles), ConfigError> {
    filled.extend(sources.file.clone());
    once_settled(&filled, |paths| {
        let loaded = settings::load(sources);
        if let Ok((settings, _)) = &loaded {
            *paths = settings.ibacm.loaded_acm_files().chain(sources.file.clone()).collect();
        }
        loaded
    })?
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

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_file_with_only_a_byte_order_mark_is_empty() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "\u{feff}\r\n").unwrap();
        let sources = Sources { file: Some(file.path().into()), ..Sources::default() };
        let error = load_settled(&sources, Vec::new()).unwrap_err();
        assert!(error.to_string().contains(": the file is empty"), "{error}");
    }
}
