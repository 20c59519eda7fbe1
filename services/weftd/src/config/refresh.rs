//! Takes up keys and certificates when their files change. Kubernetes renews a Secret by swapping a
//! link, and sends no signal.

use std::{path::PathBuf, sync::Arc, time::Duration};

use sha2::{Digest, Sha256};
use tokio::{sync::watch, task::spawn_blocking, time::sleep};
use weft_client::text_file;

use super::{ConfigError, Settings};
use crate::events::{Events, Severity};

/// Files are taken up once two readings this far apart agree, and so not while half written.
const INTERVAL: Duration = Duration::from_secs(1);

/// Files that change together.
#[derive(Clone, Copy)]
struct Group {
    name: &'static str,
    keys: &'static [&'static str],
    paths: fn(&Settings) -> Vec<PathBuf>,
}

const GROUPS: [Group; 2] = [
    Group {
        name: "TLS files",
        keys: &["grpc.tls.cert_file", "grpc.tls.key_file", "grpc.tls.client_ca_file"],
        paths: |it| it.tls_files().into_iter().flatten().map(|file| file.path.clone()).collect(),
    },
    Group {
        name: "cluster keys",
        keys: &["messaging.key_file"],
        paths: |it| it.messaging_key_file.value.iter().map(|file| file.path.clone()).collect(),
    },
];

/// Follows the files until the process exits.
pub(crate) fn refresh_credentials(publisher: &watch::Sender<Arc<Settings>>, events: &Events) {
    for group in GROUPS {
        tokio::spawn(follow(group, publisher.clone(), events.clone()));
    }
}

async fn follow(group: Group, publisher: watch::Sender<Arc<Settings>>, events: Events) {
    let mut live = publisher.subscribe();
    loop {
        let running = live.borrow_and_update().clone();
        tokio::select! {
            _ = live.changed() => {}
            new = group.renewed(&running, &events) => {
                // A SIGHUP that came between has the last word.
                let replace = |current: &mut Arc<Settings>| {
                    Arc::ptr_eq(current, &running).then(|| *current = Arc::new(new)).is_some()
                };
                if publisher.send_if_modified(replace) {
                    let message = format!("the {} changed, and the new ones are in use", group.name);
                    events.record(Severity::Info, "credentials.reloaded", "", message);
                }
            }
        }
    }
}

impl Group {
    /// Waits until the files are good, and differ from those of `running`.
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
                    events.record(Severity::Warning, "credentials.reload_failed", "", message);
                }
                Ok(Ok(None)) | Err(_) => {}
            }
        }
    }

    fn read_again(self, running: &Settings) -> Result<Option<Settings>, ConfigError> {
        let mut new = running.clone();
        for slot in running.slots().into_iter().filter(|slot| self.keys.contains(&slot.key)) {
            new.apply("a file changed", slot.key, slot.input.clone(), slot.source)?;
        }
        new.refuse_tls_change(running)?;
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
