//! The node's RDMA ports, as sysfs and libibverbs show them. No reading can hold its caller up for long.

mod counters;
mod describe;
mod metrics;
pub(crate) mod sysfs;

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

pub(crate) use describe::Description;
use futures_util::future::join_all;
use parking_lot::Mutex;
use sysfs::{Reading, Sysfs};

use crate::{
    sampler::{Sample, Sampler},
    telemetry::Metrics,
};

/// Enough for a device whose every counter is a command to its firmware, and little of a scrape's time.
const SYSFS_PATIENCE: Duration = Duration::from_millis(250);

/// Reads the ports when asked, each device apart from the others. It is cheap to clone.
#[derive(Clone)]
pub(crate) struct Ports {
    sysfs: Sysfs,
    listing: Sampler<io::Result<Vec<String>>>,
    devices: Arc<Mutex<BTreeMap<String, Sampler<Vec<Reading>>>>>,
    opened: Sampler<io::Result<Vec<weft::Port>>>,
}

struct Device {
    name: String,
    /// `None` when it has not answered for a long time.
    ports: Option<Arc<Sample<Vec<Reading>>>>,
}

impl Ports {
    pub(crate) fn new(sysfs: Sysfs) -> Self {
        let listed = sysfs.clone();
        let listing = Sampler::new(move || listed.devices());
        Self { sysfs, listing, devices: Arc::default(), opened: Sampler::new(weft::ports) }
    }

    pub(crate) fn export(&self, metrics: &Metrics) {
        let source = self.clone();
        metrics.add_source("ports", move || metrics::read(source.clone()));
    }

    /// `None` when the devices cannot be listed.
    async fn read(&self) -> Option<Vec<Device>> {
        let listing = self.listing.recent(SYSFS_PATIENCE).await?;
        let samplers = self.samplers(listing.value.as_ref().ok()?);
        let read = samplers.into_iter().map(|(name, sampler)| async move {
            Device { name, ports: sampler.recent(SYSFS_PATIENCE).await }
        });
        Some(join_all(read).await)
    }

    fn samplers(&self, present: &[String]) -> BTreeMap<String, Sampler<Vec<Reading>>> {
        let mut devices = self.devices.lock();
        devices.retain(|name, _| present.contains(name));
        for name in present {
            devices.entry(name.clone()).or_insert_with(|| {
                let (sysfs, name) = (self.sysfs.clone(), name.clone());
                Sampler::new(move || sysfs.readings(&name))
            });
        }
        devices.clone()
    }
}
