//! Reads the files again on SIGHUP.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, thread, time::Duration};

use tokio::{signal::unix::Signal, sync::watch, task::spawn_blocking};
use weft_client::text_file;

use super::{AcmFiles, ConfigError, Settings, Sources, settings::Applies};
use crate::{
    acm::Directory,
    declared::Progress,
    events::{Events, Severity},
    systemd,
};

/// `cp` and editors write a file in place, so it is read only once it has been still this long.
const SETTLE_TIME: Duration = Duration::from_millis(100);
const MAX_READINGS: usize = 50;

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
    let filled = running.filled_acm_files.clone();
    let loaded = spawn_blocking(move || load_settled(&sources, filled)).await;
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
    running.refuse_unusable_peers()?;
    Ok(Reloaded { settings: running, files, severity, message })
}

/// `filled` are ibacm's files that held something. One that was always empty may stay so.
fn load_settled(
    sources: &Sources,
    mut filled: Vec<PathBuf>,
) -> Result<(Settings, AcmFiles), ConfigError> {
    filled.extend(sources.file.clone());
    once_settled(&filled, |paths| {
        let loaded = sources.load();
        if let Ok((settings, _)) = &loaded {
            *paths = settings.loaded_acm_files().chain(sources.file.clone()).collect();
        }
        loaded
    })?
}

/// Gives what `load` made of files while they did not change. They are `filled`, none of which
/// may be empty, until `load` names the ones that it read.
fn once_settled<T>(
    filled: &[PathBuf],
    mut load: impl FnMut(&mut Vec<PathBuf>) -> T,
) -> Result<T, ConfigError> {
    let read = |paths: &[PathBuf]| {
        let state = |path: &PathBuf| {
            let modified = path.metadata().and_then(|file| file.modified()).ok();
            (path.clone(), (modified, text_file::read(path).ok()))
        };
        paths.iter().map(state).collect::<BTreeMap<_, _>>()
    };
    let (mut paths, mut changing) = (filled.to_vec(), PathBuf::new());
    let mut before = read(&paths);
    for _ in 0..MAX_READINGS {
        if !before.is_empty() {
            thread::sleep(SETTLE_TIME);
        }
        let loaded = load(&mut paths);
        let after = read(&paths);
        let is_empty = |path: &&PathBuf| {
            after
                .get(*path)
                .and_then(|(_, text)| text.as_deref())
                .is_some_and(|text| text.trim().is_empty())
        };
        if let Some(path) = after.keys().find(|&path| before.get(path) != after.get(path)) {
            changing.clone_from(path);
        } else if let Some(path) = filled.iter().find(is_empty) {
            return Err(ConfigError::new(
                path.display(),
                "the file is empty, as it is while it is being written; to return to the \
                 defaults, leave a comment in it",
            ));
        } else {
            return Ok(loaded);
        }
        before = after;
    }
    Err(ConfigError::new(changing.display(), "the file keeps changing"))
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
    fn a_file_that_is_written_during_a_reload_is_read_again() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut versions = ["half", "half and whole"].into_iter();
        let load = |paths: &mut Vec<PathBuf>| {
            *paths = vec![file.path().into()];
            let seen = fs::read_to_string(&file).unwrap();
            versions.next().inspect(|next| fs::write(&file, next).unwrap());
            seen
        };
        assert_eq!(once_settled(&[], load).unwrap(), "half and whole");
    }

    #[test]
    fn a_file_with_only_a_byte_order_mark_is_empty() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "\u{feff}\r\n").unwrap();
        let sources = Sources { file: Some(file.path().into()), ..Sources::default() };
        let error = load_settled(&sources, Vec::new()).unwrap_err();
        assert!(error.problem.starts_with("the file is empty"), "{error}");
    }
}
