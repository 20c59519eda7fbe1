//! Gives the messenger the cluster keys that each reload brings.

use super::Messaging;
use crate::events::Severity;

pub(super) async fn follow(messaging: Messaging) {
    let (mut live, events) = (messaging.daemon.settings.clone(), &messaging.daemon.events);
    let mut settings = live.borrow_and_update().clone();
    while live.changed().await.is_ok() {
        let old = std::mem::replace(&mut settings, live.borrow_and_update().clone());
        let keys = settings.cluster_keys();
        if keys == old.cluster_keys() {
            continue;
        }
        match messaging.call(|messenger| messenger.set_keys(keys)).await {
            Ok(Ok(())) => {
                let message = format!("messaging goes on {}", settings.describe_keys());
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
