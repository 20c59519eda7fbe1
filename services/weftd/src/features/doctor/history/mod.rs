//! The ports' past. weftd looks at them each minute, and whenever the doctor runs.

pub(super) mod faults;
mod records;
mod table;

use std::{
    collections::BTreeMap,
    io,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::timeout};
use weft::PortName;
use weft_base::{
    feature::Context,
    sampler::Sampler,
    store::{Store, StoreError},
};
use weft_host::{filter, model::Node, process, sysfs::Sysfs};

use self::{
    faults::{BOOT, Faults, Rise},
    table::Saved,
};
pub(super) use self::{
    faults::{LIMITS, Recent},
    records::{Record, Records},
};

const WRITES: &str = "ports";
const INTERVAL: Duration = Duration::from_mins(1);
/// How long the start waits for the first look. A hung device must not hold it up.
const FIRST_LOOK_TIMEOUT: Duration = Duration::from_secs(1);

/// It is cheap to clone.
#[derive(Clone)]
pub(crate) struct History(Arc<Shared>);

struct Shared {
    sysfs: Sysfs,
    /// The node's uptime at an instant.
    uptime: (Duration, Instant),
    boot: String,
    /// Held while counters are read, so that readings are taken in their order.
    faults: Mutex<Faults>,
    /// A copy from the last look, which a hung device does not hold.
    rises: Mutex<Vec<Rise>>,
    records: Mutex<Records>,
    worked: Mutex<Worked>,
    changed: Notify,
}

/// The ports that have worked, as of the last look.
#[derive(Clone, Default)]
pub(super) struct Worked {
    /// Without the virtual functions that this node hands out.
    pub(super) present: Vec<PortName>,
    /// Each with its PCI address.
    pub(super) missing: Vec<(PortName, String)>,
    /// The name of every port of the node, working or not.
    pub(super) names: Vec<PortName>,
    /// Each known PCI address, and whether it had an RDMA device.
    adapters: Vec<(String, bool)>,
}

/// The ports' past, as of one look.
#[derive(Default)]
pub(super) struct Past {
    pub(super) records: Records,
    pub(super) recent: BTreeMap<PortName, Recent>,
    /// The node has just started, and a port that worked before has yet to come up.
    pub(super) is_starting: bool,
}

impl History {
    pub(crate) fn new(sysfs: Sysfs) -> Self {
        let uptime = (process::uptime().unwrap_or_default(), Instant::now());
        let boot = process::boot_id().unwrap_or_default();
        let (faults, rises, records, worked, changed) = Default::default();
        Self(Arc::new(Shared { sysfs, uptime, boot, faults, rises, records, worked, changed }))
    }

    /// Loads what earlier runs have seen, and keeps looking until weftd stops.
    pub(crate) async fn start(&self, context: &Context) -> Result<(), StoreError> {
        context.store.expect_writes(WRITES);
        let saved =
            table::load(&mut *context.store.readers().acquire().await?, &self.0.boot).await?;
        self.restore(saved.clone());
        let this = self.clone();
        let look = Sampler::new(move || this.look(Sysfs::outlines).is_ok());
        look.fresh(FIRST_LOOK_TIMEOUT).await;
        let looking = async move {
            loop {
                tokio::time::sleep(INTERVAL).await;
                look.fresh(Duration::ZERO).await;
            }
        };
        tokio::spawn(context.stopping.clone().run_until_cancelled_owned(looking));
        context.tasks.spawn(self.clone().keep_saving(context.clone(), saved));
        Ok(())
    }

    /// Loads what a daemon has seen, for a check without one.
    pub(super) async fn peek(&self, state_dir: &Path, limit: Duration) {
        let saved = timeout(limit, table::peek(state_dir, &self.0.boot)).await;
        self.restore(saved.ok().flatten().unwrap_or_default());
    }

    fn restore(&self, Saved { records, rises }: Saved) {
        self.0.records.lock().missing = records;
        *self.0.faults.lock() = Faults::restore(rises.clone());
        *self.0.rises.lock() = rises;
    }

    /// A port that is ignored starts afresh when it no longer is.
    pub(crate) fn forget_ignored(&self) {
        let ignored = filter::ignored();
        self.0.records.lock().forget(|port| ignored.has_port(port));
        self.0.rises.lock().retain(|rise| !ignored.has_port(&rise.port));
        self.0.changed.notify_one();
    }

    /// Reads the node with `read`, and its counters. It can block.
    pub(super) fn look(
        &self,
        read: fn(&Sysfs, &filter::Ignored) -> io::Result<Node>,
    ) -> io::Result<(Node, Past)> {
        let Shared { sysfs, uptime: (uptime, then), boot, .. } = &*self.0;
        let mut faults = self.0.faults.lock();
        let mut node = read(sysfs, &filter::ignored())?;
        let readings: Vec<_> = node.devices.iter().flat_map(|it| sysfs.readings(it)).collect();
        let uptime = *uptime + then.elapsed();
        let recent = faults.observe(uptime, &readings);
        *self.0.rises.lock() = faults.rises();
        // A reading has a bond's whole rate.
        for (port, reading) in node.devices.iter_mut().flat_map(|it| &mut it.ports).zip(readings) {
            port.link = reading.link;
        }
        self.0.records.lock().observe(&node, boot);
        self.forget_ignored();
        let mut records = self.0.records.lock().clone();
        let addresses = records.all().into_iter().filter_map(|it| it.address);
        let adapters = addresses.map(|it| (it.clone(), sysfs.is_lent(&it))).collect();
        records.missing.retain(|it| !it.address.as_deref().is_some_and(|it| sysfs.is_lent(it)));
        let is_own =
            |port: &&PortName| node.port(port).is_some_and(|it| node.parent(it.0).is_none());
        let missing = records.missing.iter();
        *self.0.worked.lock() = Worked {
            present: records.present.keys().filter(is_own).cloned().collect(),
            missing: missing
                .filter_map(|it| Some((it.port.clone(), it.address.clone()?)))
                .collect(),
            names: node.ports().map(|(_, port)| port.link.name.clone()).collect(),
            adapters,
        };
        let is_starting = uptime < BOOT && records.has_some_from_before(boot);
        Ok((node, Past { records, recent, is_starting }))
    }

    pub(crate) fn has_worked(&self, port: &PortName) -> bool {
        self.0.worked.lock().present.contains(port)
    }

    pub(super) fn worked(&self) -> Worked {
        self.0.worked.lock().clone()
    }

    /// Looks again first if an adapter has gone or come back since the last look. It can block.
    pub(super) fn worked_until_now(&self) -> Worked {
        let has_changed = |(address, was): &(String, bool)| self.0.sysfs.is_lent(address) != *was;
        if self.worked().adapters.iter().any(has_changed) && self.look(Sysfs::outlines).is_err() {
            return Worked::default();
        }
        self.worked()
    }

    async fn keep_saving(self, context: Context, mut saved: Saved) {
        while context.stopping.run_until_cancelled(self.0.changed.notified()).await.is_some() {
            self.save(&context.store, &mut saved).await;
        }
        self.save(&context.store, &mut saved).await;
    }

    /// The store reports a failure, and the next look tries again.
    async fn save(&self, store: &Store, saved: &mut Saved) {
        let records = self.0.records.lock().all();
        let now = Saved { records, rises: self.0.rises.lock().clone() };
        let write = table::save(store, &now, &self.0.boot);
        if now != *saved && store.observe(WRITES, write).await.is_ok() {
            *saved = now;
        }
    }
}
