//! Examines the node, for `weftctl doctor` and for `weftd --check`.
//!
//! The checks run side by side, and one that has not finished at the deadline is itself a finding.

mod access;
mod addresses;
mod devices;
mod expect;
mod files;
mod findings;
mod gpus;
mod history;
mod host;
mod inventory;
mod limits;
mod links;
mod metrics;
pub(crate) mod offline;
pub(crate) mod page;
mod qos;
mod rates;
#[cfg(test)]
mod samples;
mod subnet;

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};
use weft::sa::{Port, Sa};
use weft_base::{
    feature::Hook,
    findings::{FindingKind, Report},
    health::Health,
    reference::Reference,
    sampler::Sampler,
    settings::Live,
    store::Store,
};
use weft_host::sysfs::Sysfs;
use weft_proto::v1::{DiagnoseResponse, Severity};

use self::{expect::Expected, findings::Kind, host::Host, inventory::Inventory};

pub(crate) use self::{expect::Settings, history::History, subnet::Partition};

pub(crate) const LINKS_REFERENCE: Reference = Reference {
    title: "Links",
    findings: &[links::LinkFinding::ALL],
    metrics: &[metrics::METRICS],
    ..Reference::EMPTY
};

pub(crate) const REFERENCE: Reference = Reference {
    title: "The node",
    findings: &[
        Kind::ALL,
        addresses::AddressFinding::ALL,
        qos::QosFinding::ALL,
        host::IpoibFinding::ALL,
        gpus::GpuFinding::ALL,
        &[DIFFERS],
    ],
    ..Reference::EMPTY
};

/// For the reference alone. It is found where the nodes' answers are compared.
const DIFFERS: FindingKind = FindingKind {
    id: "fleet.differs",
    severity: Severity::Warning,
    is_undecided: false,
    fix: "",
    meaning: " Only with `--nodes`: a port is [set up unlike the same port of most other nodes](../doctor.md#comparing-nodes).",
};

/// Leaves an SA time for two retries, and suits a scheduler's health check.
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);

/// How weftd is set up, as far as the checks depend on that.
#[derive(Clone)]
pub(crate) struct Setup {
    pub(crate) expected: Live<Settings>,
    pub(crate) access: Live<weft_base::access::Settings>,
    pub(crate) sysfs: Sysfs,
    pub(crate) history: History,
    pub(crate) state_dir: PathBuf,
    pub(crate) acm_socket: Option<PathBuf>,
    pub(crate) has_messaging: bool,
    pub(crate) partition: Partition,
    pub(crate) max_connections: usize,
}

/// Examines the node, whether or not a daemon runs on it.
struct Examiner {
    setup: Arc<Setup>,
    inventory: Sampler<io::Result<(Inventory, Host)>>,
    files: Sampler<Report>,
}

/// Examines the node, and the daemon that runs on it.
pub(crate) struct Doctor {
    node: Examiner,
    sa: Sa,
    store: Store,
    health: Health,
    /// Those of other features.
    checks: Vec<Hook<Report>>,
}

impl Doctor {
    pub(crate) fn new(
        setup: Setup,
        sa: Sa,
        store: Store,
        health: Health,
        checks: Vec<Hook<Report>>,
    ) -> Self {
        Self { node: Examiner::new(setup), sa, store, health, checks }
    }

    pub(crate) async fn diagnose(&self, timeout: Duration) -> DiagnoseResponse {
        let deadline = Instant::now() + timeout;
        let (mut report, alive, others) = tokio::join!(
            self.node.examine(Ok(self.sa.ports()), deadline),
            timeout_at(deadline, self.health.alive()),
            join_all(self.checks.iter().map(|check| timeout_at(deadline, check()))),
        );
        // A check is late only if a thread does not answer, which is a finding of its own.
        others.iter().flatten().for_each(|other| report.add(other));
        match alive.unwrap_or_else(|_| Err("a thread of weftd does not answer".into())) {
            Ok(()) => report.pass("weftd", "its threads answer"),
            Err(fault) => report.find(Kind::DaemonStuck, "", fault),
        }
        if let Some(damage) = self.store.damage() {
            report.find(Kind::StateDatabase, self.store.folder().display(), damage);
        }
        if let Some(stall) = self.store.stall() {
            report.find(Kind::StateStalled, self.store.folder().display(), stall);
        }
        for stall in crate::dataplane::stalls().warnings {
            report.find(Kind::DeviceStalled, "", stall);
        }
        report.finish()
    }
}

impl Examiner {
    fn new(setup: Setup) -> Self {
        let (sysfs, history, setup) = (setup.sysfs.clone(), setup.history.clone(), Arc::new(setup));
        Self {
            setup: setup.clone(),
            inventory: Sampler::new(move || {
                let inventory = Inventory::take(&sysfs, &history)?;
                let host = Host::read(&sysfs, &inventory.node);
                Ok((inventory, host))
            }),
            files: Sampler::new(move || files::check(&setup)),
        }
    }

    async fn examine(&self, sa_ports: Result<Vec<Port>, String>, deadline: Instant) -> Report {
        let probes = async {
            let probes = sa_ports?.into_iter().map(|port| subnet::probe(port, deadline));
            Ok::<_, String>(join_all(probes).await)
        };
        let left = deadline.saturating_duration_since(Instant::now());
        let (inventory, files, probes) =
            tokio::join!(self.inventory.fresh(left), self.files.fresh(left), probes);

        let mut report = Report::default();
        let inventory = match inventory.as_deref().map(|sample| &sample.value) {
            Some(Ok(inventory)) => Ok(inventory),
            Some(Err(error)) => Err(format!("they cannot be listed: {error}")),
            None => Err("one of them does not answer".into()),
        };
        let inventory =
            inventory.inspect_err(|why| report.find(Kind::Unfinished, "devices", why)).ok();
        let expected = Expected::new(&self.setup.expected.get());
        let mut standings =
            inventory.map(|(it, _)| devices::check(&mut report, it, &expected)).unwrap_or_default();
        match probes {
            Ok(probes) => probes
                .into_iter()
                .for_each(|it| it.check(&mut report, &mut standings, &self.setup.partition)),
            Err(why) => report.find(Kind::Unfinished, "SA", why),
        }
        if let Some((inventory, host)) = inventory {
            expected.check(&mut report, &standings);
            if inventory.past.is_starting {
                links::allow_for_start(&mut report);
            }
            host.check(&mut report, &inventory.node);
            // A virtual function's settings are its pod's.
            let active = inventory.node.ports().filter(|(device, port)| {
                port.is_active() && !port.is_representor() && !inventory.is_for_guests(device)
            });
            report.0.profiles.extend(active.map(|(device, port)| {
                host.profile(device, port, inventory.mtus.get(&port.link.name).copied())
            }));
            if inventory.open_devices().next().is_some() {
                limits::check_locked_memory(&mut report, self.setup.has_messaging);
            }
        }
        limits::check_files(&mut report, self.setup.max_connections as u64);
        access::check(&mut report, &self.setup.access.get());
        match files {
            Some(files) => report.add(&files.value),
            None => report.find(Kind::Unfinished, "files", "a disk does not answer"),
        }
        report
    }
}
