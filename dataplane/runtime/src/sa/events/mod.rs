//! Watches the verbs events of the devices that have InfiniBand ports.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
};

use tokio::{
    io::{Interest, unix::AsyncFd},
    task::JoinHandle,
};
use weft_rdma::verbs::{AsyncEvent, PortEvent, PortEvents};

use super::{Port, registry::Registry};
use crate::PortName;

/// A task for each device.
#[derive(Default)]
pub(super) struct Watchers(BTreeMap<String, JoinHandle<()>>);

impl Watchers {
    /// Watches those of `devices` that verbs can open, and stops watching any others.
    pub(super) fn watch_only(&mut self, registry: &Arc<Registry>, devices: BTreeSet<&str>) {
        self.0.retain(|device, task| {
            if !devices.contains(&**device) {
                task.abort();
                return false;
            }
            !task.is_finished()
        });
        for device in devices {
            if !self.is_watching(device)
                && let Ok(events) = PortEvents::open(device)
            {
                let task = registry.runtime.spawn(watch(registry.clone(), device.into(), events));
                self.0.insert(device.into(), task);
            }
        }
    }

    pub(super) fn is_watching(&self, device: &str) -> bool {
        self.0.get(device).is_some_and(|task| !task.is_finished())
    }
}

async fn watch(registry: Arc<Registry>, device: String, events: PortEvents) {
    // Scan again, because a change between the last scan and the opening of the device raised no
    // event.
    registry.rescan.notify_one();
    // However this ends, the next scan finds the device gone or opens it again.
    let _ = relay(&registry, &device, events).await;
    registry.rescan.notify_one();
}

/// Runs until the device fails or is removed.
async fn relay(registry: &Registry, device: &str, events: PortEvents) -> io::Result<()> {
    #[allow(deprecated, reason = "it is unsound only for a descriptor that it does not own")]
    let events = AsyncFd::with_interest(events, Interest::READABLE)?;
    loop {
        let mut ready = events.readable().await?;
        match events.get_ref().poll() {
            Some(AsyncEvent::Port(number, event)) => {
                if let Some(port) = registry.port(&PortName { device: device.into(), number }) {
                    port.handle_event(event);
                }
            }
            Some(AsyncEvent::Fatal) => return Ok(()),
            Some(_) => {}
            None if ready.ready().is_read_closed() => return Ok(()),
            None => ready.clear_ready(),
        }
    }
}

impl Port {
    fn handle_event(&self, event: PortEvent) {
        self.update(|state| {
            state.locator.handle_event();
            // A scan cannot show that a subnet manager has restarted at the same LID, or what
            // happened while the link was down.
            if matches!(event, PortEvent::SmChange | PortEvent::Reregister | PortEvent::Active) {
                state.handle_sm_restart();
            }
        });
        self.0.wake.notify_one();
    }
}

#[cfg(test)]
mod tests;
