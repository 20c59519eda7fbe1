//! Notes when an interface loses its link or an address, and when it has it again.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    io,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use weft_base::time::{duration_to_proto, timestamp};
use weft_host::netlink::interfaces::{self, Interface};
use weft_proto::v1;

use super::network::routable;
use crate::dataplane::interface_changes::InterfaceChanges;

/// Limit (Tests of a path): Outages of links and addresses that are remembered until weftd stops.
/// Past it: The oldest that has ended is forgotten.
const MAX_OUTAGES: usize = 64;
const MIN_INTERVAL: Duration = Duration::from_millis(100);

/// Cheap to clone.
#[derive(Clone)]
pub(super) struct Outages(Arc<Mutex<Log>>);

#[derive(Default)]
struct Log {
    /// Each interface's link as `None`, and its addresses, while it has them.
    present: BTreeSet<(String, Option<IpNet>)>,
    /// The oldest first.
    outages: VecDeque<Outage>,
    /// Those of `mesh.interfaces` that have never been there.
    unseen: Vec<String>,
}

struct Outage {
    of: (String, Option<IpNet>),
    start: (Instant, SystemTime),
    duration: Option<Duration>,
}

#[derive(Default)]
pub(crate) struct Losses {
    /// When each was last lost.
    pub addresses: BTreeMap<IpAddr, SystemTime>,
    /// How often each interface has lost its link.
    pub links: BTreeMap<String, u32>,
}

impl Outages {
    pub(super) fn new(probed: Vec<String>) -> Self {
        Self(Arc::new(Mutex::new(Log { unseen: probed, ..Log::default() })))
    }

    pub(super) fn has_seen(&self, probed: &String) -> bool {
        !self.0.lock().unseen.contains(probed)
    }

    /// What has been lost `within` this time. It can block.
    pub(super) fn losses(&self, within: Duration) -> Losses {
        let mut losses = Losses::default();
        for outage in self.0.lock().outages.iter().filter(|it| it.start.0.elapsed() < within) {
            match &outage.of {
                (_, Some(address)) => _ = losses.addresses.insert(address.addr(), outage.start.1),
                (interface, None) => *losses.links.entry(interface.clone()).or_default() += 1,
            }
        }
        losses
    }

    pub(super) async fn follow(self) -> io::Result<()> {
        let changes = InterfaceChanges::open()?;
        loop {
            let this = self.clone();
            // A dump can fail while interfaces change, and another notification follows then.
            let _ = spawn_blocking(move || this.look()).await;
            changes.next(MIN_INTERVAL).await?;
        }
    }

    /// Reads the interfaces, and notes how they have changed. It blocks.
    pub(super) fn look(&self) -> io::Result<(Vec<Interface>, Vec<v1::Outage>)> {
        // Held meanwhile, so that readings are noted in their order.
        let mut log = self.0.lock();
        let (all, now) = (interfaces::all()?, Instant::now());
        log.note((now, SystemTime::now()), &all);
        let convert = |Outage { of: (interface, address), start, duration }: &Outage| v1::Outage {
            interface: interface.clone(),
            address: address.map(|it| it.to_string()).unwrap_or_default(),
            start_time: Some(timestamp(start.1)),
            age: Some(duration_to_proto(now - start.0)),
            duration: duration.map(duration_to_proto),
        };
        Ok((all, log.outages.iter().map(convert).collect()))
    }
}

impl Log {
    fn note(&mut self, now: (Instant, SystemTime), all: &[Interface]) {
        let by_name: BTreeMap<_, _> = all.iter().map(|it| (&it.name, it)).collect();
        self.unseen.retain(|name| !by_name.contains_key(name));
        let mut present = BTreeSet::new();
        for interface in all {
            let own = |address| (interface.name.clone(), address);
            present.extend(routable(interface).map(|address| own(Some(address))));
            present.extend(interface.has_link.then(|| own(None)));
        }
        // An interface without an address carries no connection. A node has hundreds, for its pods.
        let had_address = |name: &String| {
            let mut own = self.present.range((name.clone(), None)..).take_while(|it| it.0 == *name);
            own.any(|it| it.1.is_some())
        };
        // An address that has only been given another prefix is still there.
        let addresses: BTreeSet<_> = present.iter().map(bare).collect();
        let lost = self.present.iter().filter(|it| !addresses.contains(&bare(it)));
        let lost = lost.filter(|(name, _)| had_address(name) && by_name.contains_key(name));
        self.outages.extend(lost.map(|of| Outage { of: of.clone(), start: now, duration: None }));
        for outage in self.outages.iter_mut().filter(|it| addresses.contains(&bare(&it.of))) {
            outage.duration.get_or_insert(now.0 - outage.start.0);
        }
        // Those that last matter most.
        while self.outages.len() > MAX_OUTAGES {
            let ended = self.outages.iter().position(|it| it.duration.is_some());
            self.outages.remove(ended.unwrap_or(0));
        }
        self.present = present;
    }
}

fn bare((interface, network): &(String, Option<IpNet>)) -> (String, Option<IpAddr>) {
    (interface.clone(), network.map(|it| it.addr()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn interface(name: &str, has_link: bool, addresses: &[&str]) -> Interface {
        let addresses = addresses.iter().map(|it| it.parse().unwrap()).collect();
        let (name, hardware_address) = (name.into(), Vec::new());
        Interface {
            index: 1,
            name,
            is_enabled: true,
            has_link,
            mtu: 0,
            hardware_address,
            addresses,
        }
    }

    #[test]
    fn an_address_that_gets_another_prefix_is_not_lost() {
        let (mut log, now) = (Log::default(), (Instant::now(), SystemTime::UNIX_EPOCH));
        for address in ["10.0.0.1/24", "10.0.0.1/25"] {
            log.note(now, &[interface("eth0", true, &[address])]);
        }
        assert_eq!(log.outages.len(), 0);
    }

    #[test]
    fn a_lasting_outage_outlives_another_interfaces_flaps_and_a_pods_leave_no_trace() {
        let (mut log, start) = (Log::default(), Instant::now());
        for second in 0..=4 * MAX_OUTAGES as u64 {
            let all = [
                interface("eth0", true, if second == 0 { &["10.0.0.1/24"] } else { &[] }),
                interface("eth1", second % 2 == 0, &["10.0.1.1/24"]),
                interface("veth7", second % 2 == 0, &["fe80::1/64"]),
            ];
            log.note((start + Duration::from_secs(second), SystemTime::UNIX_EPOCH), &all);
        }
        let first = log.outages.pop_front().unwrap();
        assert_eq!((first.of.1, first.duration), ("10.0.0.1/24".parse().ok(), None));
        assert_eq!(log.outages.len(), MAX_OUTAGES - 1);
        let is_flap =
            |it: &Outage| it.of.0 == "eth1" && it.duration == Some(Duration::from_secs(1));
        assert!(log.outages.iter().all(is_flap));
    }
}
