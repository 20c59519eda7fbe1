//! Gives the worker the cluster keys that each reload brings.

use std::sync::Arc;

use tokio::sync::watch;
use weft::{Authentication, Worker};

use crate::{
    config::Settings,
    events::{Events, Severity},
};

pub(super) fn authentication(settings: &Settings) -> Authentication {
    let mut authentication = Authentication::new(settings.cluster_keys());
    authentication.allow_keyless = settings.connections_allow_keyless.value;
    authentication
}

/// `settings` are those that the worker started with.
pub(super) async fn follow(
    worker: Worker,
    mut settings: Arc<Settings>,
    mut live: watch::Receiver<Arc<Settings>>,
    events: Events,
) {
    warn_if_public(&settings, &events);
    while live.changed().await.is_ok() {
        let old = std::mem::replace(&mut settings, live.borrow_and_update().clone());
        warn_if_public(&settings, &events);
        let new = authentication(&settings);
        if new == authentication(&old) {
            continue;
        }
        let is_lenient = new.allow_keyless && !new.keys.is_empty();
        if worker.run(async |node| node.set_authentication(new)).await.is_err() {
            return;
        }
        let leniency = if is_lenient { ", or with a peer that has none" } else { "" };
        let message = format!("connections are now made {}{leniency}", settings.describe_keys());
        events.record_decision("connection.keys_changed", "", message);
    }
}

/// Only a warning, since that is how Kubernetes mounts a secret unless told otherwise.
fn warn_if_public(settings: &Settings, events: &Events) {
    if let Some(file) = settings.messaging_key_file.value.as_ref().filter(|file| file.is_public) {
        let message = format!("every user may read {}; give it mode 0600", file.path.display());
        events.record(Severity::Warning, "messaging.key_exposed", "", message);
    }
}
