//! Passes reloaded cluster keys to the messenger.

use weft_base::events::{CommonEvent, Severity, at};

use super::{Messaging, observer::PeerEvent};

pub(super) async fn follow(messaging: Messaging) {
    let (mut live, events) = (messaging.dataplane.settings.clone(), &messaging.context.events);
    let mut settings = live.latest();
    loop {
        let old = std::mem::replace(&mut settings, live.reloaded().await);
        let keys = settings.cluster_keys();
        if keys == old.cluster_keys() {
            continue;
        }
        match messaging.call(|messenger| messenger.set_keys(keys)).await {
            Ok(Ok(())) => {
                let message = format!("messaging goes on {}", settings.describe_keys());
                events.record_decision(PeerEvent::KeysChanged, "", message);
            }
            Ok(Err(error)) => {
                let message = format!("the running keys stay as they are: {error}");
                events.record(at(Severity::Error, CommonEvent::ReloadFailed), "", message);
            }
            Err(_) => return,
        }
    }
}
