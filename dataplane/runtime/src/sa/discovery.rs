//! Finds the node's InfiniBand ports, and notices when they change.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};
use weft_host::filter;
use weft_protocol::sa::{self, Gid, Lid, Location, PKey};
use weft_rdma::umad::{self, PortInfo, PortState};

use super::{
    attach::ScanResult,
    events::Watchers,
    link::{self, Attachment},
    registry::Registry,
};
use crate::{Helper, PortName, helpers::Pulse};

/// A scan reads a sysfs file for each P_Key of each port, so an idle node scans rarely.
const IDLE_INTERVAL: Duration = Duration::from_secs(15);
/// The shortest time between scans, however many events come and however many queries fail.
const MIN_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct Scanner {
    registry: Arc<Registry>,
    watchers: Watchers,
}

impl Scanner {
    pub(super) fn new(registry: Arc<Registry>) -> Self {
        Self { registry, watchers: Watchers::default() }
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
        let mut found = umad::ports(|device| {
            filter.allows(device) && (is_known(device) || !filter.is_idle(device))
        });
        found.retain(|info| {
            filter.allows_port(&PortName { device: info.device.clone(), number: info.number })
        });
        self.reconcile(began, &found);
    }

    fn reconcile(&mut self, began: Instant, found: &[PortInfo]) {
        let found = || found.iter().filter(|info| info.infiniband);
        self.watchers.watch_only(&self.registry, found().map(|info| &*info.device).collect());
        let mut missing = self.registry.ports();
        for info in found() {
            let name = PortName { device: info.device.clone(), number: info.number };
            missing.retain(|port| *port.name() != name);
            let port = self.registry.port_or_add(name, false);
            if !port.is_simulated() {
                let needs_probes = !self.watchers.is_watching(&info.device);
                let scan = ScanResult { attachment: attachment(info), began, needs_probes };
                port.attach(scan, |sink| link::umad::open(port.name(), sink));
            }
        }
        for port in missing.iter().filter(|port| !port.is_simulated()) {
            port.detach("the port has gone, is ignored, or is no longer an InfiniBand port");
        }
    }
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
