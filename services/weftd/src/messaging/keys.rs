//! Gives the messenger the cluster keys that each reload brings.

use super::Messaging;
use crate::{
    config::Settings,
    events::{Events, Severity},
};

pub(super) async fn follow(messaging: Messaging) {
    let (mut live, events) = (messaging.daemon.settings.clone(), &messaging.daemon.events);
    let mut settings = live.borrow_and_update().clone();
    warn_if_public(&settings, events);
    while live.changed().await.is_ok() {
        let old = std::mem::replace(&mut settings, live.borrow_and_update().clone());
        warn_if_public(&settings, events);
        let keys = settings.cluster_keys();
        if keys == old.cluster_keys() {
            continue;
        }
        match messaging.call(|messenger| messenger.set_keys(keys)).await {
            Ok(Ok(())) => {
                let message = format!("messaging goes on {}", describe(&settings));
                events.record_decision("messaging.keys_changed", "", message);
            }
            Ok(Err(error)) => {
                let message = format!("the running keys stay as they are: {error}");
                events.record(Severity::Error, "settings.reload_failed", "", message);
            }
            Err(_) => return,
        }
    }
}

pub(super) fn describe(settings: &Settings) -> String {
    match settings.cluster_keys().ids().collect::<Vec<_>>().as_slice() {
        [] => "without a cluster key".into(),
        [only] => format!("with cluster key {only}"),
        [preferred, other, ..] => format!("with cluster keys {preferred} (preferred) and {other}"),
    }
}

/// Only a warning, since that is how Kubernetes mounts a secret unless told otherwise.
fn warn_if_public(settings: &Settings, events: &Events) {
    if let Some(file) = settings.messaging_key_file.value.as_ref().filter(|file| file.is_public) {
        let message = format!("every user may read {}; give it mode 0600", file.path.display());
        events.record(Severity::Warning, "messaging.key_exposed", "", message);
    }
}
