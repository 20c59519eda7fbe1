//! What the addresses of silent peers resolve to. Two hosts with one address take turns in the ARP
//! cache, so each sighting is kept for the window.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Instant};

use weft::messaging::{MeshReport, PathReport};
use weft_host::netlink::{
    interfaces::{self, next_hop},
    route::neighbour,
};

use super::routes::{Ends, ends};
use crate::features::diagnose::hardware_address;

/// A path that works has fewer probes than this in flight or lost in a row.
const SILENT_AFTER: u32 = 4;
/// Limit (The mesh): MAC addresses that are kept for one silent path.
/// Past it: Later ones are left out.
const MAX_SIGHTINGS: usize = 4;

/// A path's rail, its peer and the peer's rail.
type Key = (u32, Arc<str>, u32);

#[derive(Default)]
pub(super) struct Neighbours(BTreeMap<Key, BTreeMap<String, Instant>>);

impl Neighbours {
    /// `None` if no path is silent. It asks the kernel when it is called, which can block.
    pub(super) fn reader(
        report: &MeshReport,
    ) -> Option<impl FnOnce() -> Vec<(Key, String)> + use<>> {
        let is_silent =
            |it: &&PathReport| it.probing.is_some_and(|it| it.unanswered >= SILENT_AFTER);
        let silent = report.paths.iter().filter(is_silent);
        let silent = Vec::from_iter(silent.filter_map(|it| Some((key(it), ends(it, report)?))));
        let all = Vec::from_iter(report.paths.iter().filter_map(|it| ends(it, report)));
        (!silent.is_empty()).then_some(move || of_one_host(silent, &resolve(all)))
    }

    pub(super) fn update(&mut self, report: &MeshReport, sightings: Vec<(Key, String)>) {
        self.0.retain(|_, seen| {
            seen.retain(|_, time| report.time - *time < report.window);
            !seen.is_empty()
        });
        for (key, address) in sightings {
            let seen = self.0.entry(key).or_default();
            if seen.len() < MAX_SIGHTINGS || seen.contains_key(&address) {
                seen.insert(address, report.time);
            }
        }
    }

    pub(super) fn of(&self, path: &PathReport) -> Vec<String> {
        self.0.get(&key(path)).into_iter().flat_map(BTreeMap::keys).cloned().collect()
    }
}

fn key(path: &PathReport) -> Key {
    (path.rail, path.peer.clone(), path.peer_rail)
}

/// It leaves out the peers that are behind a router.
fn resolve(all: Vec<Ends>) -> BTreeMap<Ends, String> {
    let links = interfaces::all().unwrap_or_default();
    let look = |[from, to]: Ends| {
        let mut linked = links.iter().filter(|it| it.has_link);
        let link = linked.find(|it| it.addresses.iter().any(|it| it.addr() == from))?;
        next_hop(to, Some(from), Some(link.index)).ok().filter(|hop| hop.address == to)?;
        let found = neighbour(link.index, to).ok()?.hardware_address;
        (!found.is_empty()).then(|| ([from, to], hardware_address(&found)))
    };
    all.into_iter().filter_map(look).collect()
}

/// A MAC address that stands for several peers is that of a proxy, as in most clouds.
fn of_one_host(silent: Vec<(Key, Ends)>, resolved: &BTreeMap<Ends, String>) -> Vec<(Key, String)> {
    let mut counts = BTreeMap::<(IpAddr, &str), usize>::new();
    resolved.iter().for_each(|(&[from, _], mac)| *counts.entry((from, mac)).or_default() += 1);
    let own = |(key, ends): (Key, Ends)| {
        let mac = resolved.get(&ends)?;
        (counts[&(ends[0], &**mac)] == 1).then(|| (key, mac.clone()))
    };
    silent.into_iter().filter_map(own).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_is_not_taken_for_a_second_host() {
        let ends = |host| [1, host].map(|host| IpAddr::from([10, 0, 0, host]));
        let silent = |host: u8| ((0, host.to_string().into(), 0), ends(host));
        let resolved = [(2, "proxy"), (3, "proxy"), (4, "own")];
        let resolved = resolved.map(|(host, mac)| (ends(host), mac.to_owned())).into();
        let found = of_one_host([2, 4, 5].map(silent).into(), &resolved);
        assert_eq!(found, [(silent(4).0, "own".to_owned())]);
    }
}
