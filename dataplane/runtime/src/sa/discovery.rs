//! Finds the node's InfiniBand ports, and notices when they change.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};
use weft_host::{filter, model::Fabric};
use weft_protocol::sa::{self, Gid, Lid, Location, PKey};
use weft_rdma::umad::{self, PortInfo, PortState};

use super::{
    attach::ScanResult,
    events::Watchers,
    link::{self, Attachment},
    readings::{Device, Readings, in_parallel},
    registry::Registry,
};
use crate::{Helper, PortName, helpers::Pulse};

/// How soon an idle node notices a new device, or a change on one that raises no events.
const IDLE_INTERVAL: Duration = Duration::from_secs(15);
/// The shortest time between scans, however many events come and however many queries fail.
const MIN_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct Scanner {
    registry: Arc<Registry>,
    watchers: Watchers,
    readings: Readings,
}

impl Scanner {
    pub(super) fn new(registry: Arc<Registry>) -> Self {
        Self { registry, watchers: Watchers::default(), readings: Readings::default() }
    }

    pub(super) async fn keep_scanning(mut self) {
        let pulse = Pulse::new(Helper::PortScan);
        loop {
            pulse.rest();
            sleep(MIN_INTERVAL).await;
            let _ = timeout(IDLE_INTERVAL - MIN_INTERVAL, self.registry.rescan.notified()).await;
            pulse.beat();
            // Some sysfs files query the device's firmware, which must not block the SA's thread.
            let scan = spawn_blocking(move || {
                self.scan();
                self
            });
            let Ok(scanner) = scan.await else { return };
            self = scanner;
        }
    }

    pub(super) fn scan(&mut self) {
        let began = Instant::now();
        let (filter, known) = (filter::current(), self.registry.ports());
        let is_known = |device: &str| known.iter().any(|port| port.name().device == device);
        let is_wanted = |device: &String| {
            filter.allows(device) && (is_known(device) || !filter.is_idle(device))
        };
        let suspects = known.iter().filter(|port| port.0.is_suspect.swap(false, Ordering::Acquire));
        let suspects: BTreeSet<_> = suspects.map(|port| &port.name().device).collect();
        let describe = |name: String| Device {
            is_watched: self.watchers.is_watching(&name),
            is_suspect: suspects.contains(&name),
            name,
        };
        let devices: Vec<_> = umad::devices().into_iter().filter(is_wanted).map(describe).collect();
        let mut found = self.readings.update(began, &devices, umad::ports);
        found.retain(|info| {
            filter.allows_port(&PortName { device: info.device.clone(), number: info.number })
        });
        self.reconcile(began, &found);
    }

    fn reconcile(&mut self, began: Instant, found: &[PortInfo]) {
        let found = || found.iter().filter(|info| info.infiniband);
        self.watchers.watch_only(&self.registry, found().map(|info| &*info.device).collect());
        let (mut missing, mut present) = (self.registry.ports(), Vec::new());
        for info in found() {
            let name = PortName { device: info.device.clone(), number: info.number };
            missing.retain(|port| *port.name() != name);
            let port = self.registry.port_or_add(name, false);
            if !port.is_simulated() {
                present.push((port, info, !self.watchers.is_watching(&info.device)));
            }
        }
        let is_configured = |info: &&PortInfo| info.state == PortState::Active && info.sm_lid != 0;
        let working: Vec<_> = found().filter(is_configured).map(place).collect();
        let filter = filter::last();
        for (port, info, _) in &present {
            port.0.rank.store(filter.rank(place(info), &working), Ordering::Relaxed);
        }
        // libibumad reads the P_Keys again when it opens a port.
        in_parallel(&present, |&(ref port, info, needs_probes)| {
            let scan = ScanResult { attachment: attachment(info), began, needs_probes };
            port.attach(scan, |sink| link::umad::open(port.name(), sink));
        });
        for port in missing.iter().filter(|port| !port.is_simulated()) {
            port.detach("the port has gone, is ignored, or is no longer an InfiniBand port");
        }
    }
}

fn place(info: &PortInfo) -> (&str, Fabric) {
    let prefix = (u128::from_be_bytes(info.gid) >> 64) as u64;
    (&info.device, Fabric::InfiniBand { prefix: Some(prefix), sm_lid: Some(info.sm_lid) })
}

fn attachment(info: &PortInfo) -> Attachment {
    let location = Location {
        state: match info.state {
            PortState::Down => sa::PortState::Down,
            PortState::Initializing => sa::PortState::Initializing,
            PortState::Active => sa::PortState::Active,
        },
        lid: Lid(info.lid),
        lmc: info.lmc,
        sm_lid: Lid(info.sm_lid),
        sm_sl: info.sm_sl,
    };
    let pkeys = info.pkeys.iter().copied().map(PKey).collect();
    Attachment { location, gid: Gid(info.gid), pkeys }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sa::{Config, PathError, PathQuery, Sa};

    fn reconcile(registry: &Arc<Registry>, found: &[PortInfo]) {
        Scanner::new(registry.clone()).reconcile(Instant::now(), found);
    }

    fn info(number: u8, infiniband: bool, state: PortState) -> PortInfo {
        let (device, pkeys) = ("absent0".into(), vec![0xffff]);
        PortInfo {
            device,
            number,
            infiniband,
            state,
            lid: 7,
            lmc: 0,
            gid: [1; 16],
            sm_lid: 3,
            sm_sl: 0,
            pkeys,
        }
    }

    #[test]
    fn an_unusable_port_is_listed_with_its_problem_and_roce_is_not_listed() {
        let (registry, _runtime) = Registry::start(&Config::default()).unwrap();
        let problem = |number| {
            registry
                .port(&PortName { device: "absent0".into(), number })
                .map(|port| port.problem().unwrap())
        };
        reconcile(&registry, &[info(1, true, PortState::Down), info(2, false, PortState::Active)]);
        assert!(problem(1).unwrap().contains("link is down"));
        assert_eq!(problem(2), None);

        reconcile(&registry, &[info(1, true, PortState::Initializing)]);
        assert!(problem(1).unwrap().contains("no subnet manager"));
        reconcile(&registry, &[info(1, true, PortState::Active)]);
        assert!(problem(1).unwrap().contains("ib_umad"));
        reconcile(&registry, &[]);
        assert!(problem(1).unwrap().contains("has gone"));
    }

    #[tokio::test]
    async fn the_simulated_port_does_not_stand_in_for_a_real_one_that_is_down() {
        let sa = Sa::start(Config { simulated_hosts: Some(4), ..Config::default() }).unwrap();
        reconcile(&sa.registry, &[info(1, true, PortState::Down)]);
        assert!(!sa.default_port().unwrap().is_simulated());

        let port = sa.port(&"absent0:1".parse().unwrap()).unwrap();
        let resolution = port.resolve(PathQuery::new("2".parse().unwrap())).await;
        assert!(matches!(resolution.result, Err(PathError::SendFailed(_))), "{resolution:?}");
    }
}
