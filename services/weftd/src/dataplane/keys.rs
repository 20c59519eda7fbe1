//! Passes reloaded cluster keys to the worker.

use std::sync::Arc;

use weft::{Authentication, Worker};
use weft_base::{events::Events, settings::Live};

use super::{Settings, WorkerEvent};

pub(super) fn authentication(settings: &Settings) -> Authentication {
    let mut authentication = Authentication::new(settings.cluster_keys());
    authentication.allow_keyless = settings.connections_allow_keyless.value;
    authentication
}

/// `settings` are those that the worker started with.
pub(super) async fn follow(
    worker: Worker,
    mut settings: Arc<Settings>,
    mut live: Live<Settings>,
    events: Events,
) {
    warn_if_public(&settings, &events);
    loop {
        let old = std::mem::replace(&mut settings, live.reloaded().await);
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
        events.record_decision(WorkerEvent::KeysChanged, "", message);
    }
}

/// Only a warning, since Kubernetes mounts secrets world-readable by default.
fn warn_if_public(settings: &Settings, events: &Events) {
    if let Some(file) = settings.messaging_key_file.value.as_ref().filter(|file| file.is_public) {
        let message = format!("every user may read {}; give it mode 0600", file.path.display());
        events.record(WorkerEvent::KeyExposed, "", message);
    }
}
