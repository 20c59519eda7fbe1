//! The node's RDMA ports, as sysfs and libibverbs show them. No reading can hold its caller up for long.

mod describe;
mod metrics;
mod page;
mod settings;

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use futures_util::future::join_all;
use parking_lot::Mutex;
use weft_base::{
    feature::Feature,
    page::section,
    reference::Reference,
    sampler::{Sample, Sampler},
    telemetry::Metrics,
};
use weft_host::{
    filter, model,
    sysfs::{Reading, Sysfs},
};

pub(crate) use self::{describe::Description, settings::Settings};

pub(crate) const REFERENCE: Reference =
    Reference { title: "Ports", metrics: &[metrics::METRICS], ..Reference::EMPTY };

/// Enough for a device whose every counter is a command to its firmware, and little of a scrape's time.
///
/// Limit (HTTP): Time that a scrape waits for a device.
/// Past it: The device's series are missing or stale.
const SYSFS_TIMEOUT: Duration = Duration::from_millis(250);

/// Reads the ports when asked, each device apart from the others. It is cheap to clone.
#[derive(Clone)]
pub(crate) struct Ports {
    sysfs: Sysfs,
    listing: Sampler<io::Result<Vec<String>>>,
    devices: Arc<Mutex<BTreeMap<String, Sampler<DeviceReading>>>>,
    opened: Sampler<io::Result<Vec<weft::Port>>>,
}

struct Device {
    name: String,
    /// `None` when it has not answered for a long time.
    ports: Option<Arc<Sample<DeviceReading>>>,
}

struct DeviceReading {
    device: model::Device,
    ports: Vec<Reading>,
}

impl Ports {
    pub(crate) fn start(metrics: &Metrics, sysfs: Sysfs) -> (Self, Feature) {
        let listed = sysfs.clone();
        let listing = Sampler::new(move || Ok(listed.adapters(&filter::ignored())?.0));
        let ports =
            Self { sysfs, listing, devices: Arc::default(), opened: Sampler::new(weft::ports) };
        let source = ports.clone();
        metrics.add_source("ports", move || metrics::read(source.clone()));
        (ports, Feature { section: section(page::read), ..Feature::default() })
    }

    /// `None` when the devices cannot be listed.
    async fn read(&self) -> Option<Vec<Device>> {
        let listing = self.listing.recent(SYSFS_TIMEOUT).await?;
        let samplers = self.samplers(listing.value.as_ref().ok()?);
        let read = samplers.into_iter().map(|(name, sampler)| async move {
            Device { name, ports: sampler.recent(SYSFS_TIMEOUT).await }
        });
        Some(join_all(read).await)
    }

    fn samplers(&self, present: &[String]) -> BTreeMap<String, Sampler<DeviceReading>> {
        let mut devices = self.devices.lock();
        devices.retain(|name, _| present.contains(name));
        for name in present {
            devices.entry(name.clone()).or_insert_with(|| {
                let (sysfs, name) = (self.sysfs.clone(), name.clone());
                Sampler::new(move || {
                    let device = sysfs.outline(name.clone(), &filter::ignored());
                    DeviceReading { ports: sysfs.readings(&device), device }
                })
            });
        }
        devices.clone()
    }
}
