//! Reloads keys and certificates when their files change. Kubernetes renews a Secret by swapping a symlink,
//! and sends no signal.

use std::{path::PathBuf, sync::Arc, time::Duration};

use sha2::{Digest, Sha256};
use tokio::{task::spawn_blocking, time::sleep};
use weft_base::{
    events::Events,
    settings::{self, ConfigError, Entry, Group, Publisher, Row},
};
use weft_client::text_file;

use super::{DaemonEvent, settings::Settings};

/// Files are loaded once two reads this far apart agree, so never while half written.
const INTERVAL: Duration = Duration::from_secs(1);

/// Files that change together.
#[derive(Clone, Copy)]
struct FileSet {
    name: &'static str,
    keys: &'static [&'static str],
    paths: fn(&Settings) -> Vec<PathBuf>,
}

const FILE_SETS: [FileSet; 2] = [
    FileSet {
        name: "TLS files",
        keys: &["grpc.tls.cert_file", "grpc.tls.key_file", "grpc.tls.client_ca_file"],
        paths: |it| {
            it.access.tls_files().into_iter().flatten().map(|file| file.path.clone()).collect()
        },
    },
    FileSet {
        name: "cluster keys",
        keys: &["messaging.key_file"],
        paths: |it| {
            it.dataplane.messaging_key_file.value.iter().map(|file| file.path.clone()).collect()
        },
    },
];

/// Follows the files until the process exits.
pub(super) fn follow_files(publisher: &Publisher<Settings>, events: &Events) {
    for files in FILE_SETS {
        tokio::spawn(follow(files, publisher.clone(), events.clone()));
    }
}

async fn follow(files: FileSet, publisher: Publisher<Settings>, events: Events) {
    let mut live = publisher.live();
    loop {
        let running = live.latest();
        tokio::select! {
            _ = live.reloaded() => {}
            new = files.renewed(&running, &events) => {
                // A concurrent SIGHUP wins.
                if publisher.replace(&running, new) {
                    let message = format!("the {} changed, and the new ones are in use", files.name);
                    events.record(DaemonEvent::CredentialsReloaded, "", message);
                }
            }
        }
    }
}

impl FileSet {
    /// Waits until the files are valid, and differ from those of `running`.
    async fn renewed(self, running: &Arc<Settings>, events: &Events) -> Settings {
        let paths: Arc<[PathBuf]> = (self.paths)(running).into();
        if paths.is_empty() {
            return std::future::pending().await;
        }
        let (mut previous, mut tried) = (None, None);
        loop {
            sleep(INTERVAL).await;
            let paths = paths.clone();
            let found = spawn_blocking(move || digest(&paths)).await.ok();
            if std::mem::replace(&mut previous, found) != found || tried == found {
                continue;
            }
            tried = found;
            let running = running.clone();
            match spawn_blocking(move || self.read_again(&running)).await {
                Ok(Ok(Some(new))) => return new,
                Ok(Err(error)) => {
                    let message = format!("the running {} stay as they are: {error}", self.name);
                    events.record(DaemonEvent::CredentialsReloadFailed, "", message);
                }
                Ok(Ok(None)) | Err(_) => {}
            }
        }
    }

    fn read_again(self, running: &Settings) -> Result<Option<Settings>, ConfigError> {
        let mut new = running.clone();
        for Row { key, input, source } in
            running.rows().into_iter().filter(|row| self.keys.contains(&row.key))
        {
            let (place, key, input) = ("a file changed".into(), key.into(), input.clone());
            settings::apply(&mut new, &Entry { place, key, input, source })?;
        }
        new.access.refuse_tls_change(&running.access)?;
        Ok((new != *running).then_some(new))
    }
}

fn digest(paths: &[PathBuf]) -> [u8; 32] {
    let mut all = Sha256::new();
    for path in paths {
        let text = text_file::read(path).unwrap_or_else(|error| error.to_string());
        all.update(Sha256::digest(text));
    }
    all.finalize().into()
}
