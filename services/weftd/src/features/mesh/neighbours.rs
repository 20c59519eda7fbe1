//! What a peer's address resolved to when its path fell silent. Two hosts with one address take turns
//! in the ARP cache, so each sighting is kept for the window.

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

/// It stands until the path is answered again. Later ARP answers may be a proxy's, for a dead port.
struct Onset {
    address: Option<String>,
    answered: u64,
}

#[derive(Default)]
pub(super) struct Neighbours {
    onsets: BTreeMap<Key, Onset>,
    seen: BTreeMap<Key, BTreeMap<String, Instant>>,
}

impl Neighbours {
    /// `None` if no path has fallen silent. It asks the kernel when it is called, which can block.
    pub(super) fn reader(
        &self,
        report: &MeshReport,
    ) -> Option<impl FnOnce() -> BTreeMap<Key, Option<String>> + use<>> {
        let is_new = |path: &&PathReport| {
            path.probing.is_some_and(|it| it.unanswered >= SILENT_AFTER)
                && self.onsets.get(&key(path)).is_none_or(|it| path.tally.answered > it.answered)
        };
        let silent = report.paths.iter().filter(is_new);
        let silent = Vec::from_iter(silent.filter_map(|it| Some((key(it), ends(it, report)?))));
        (!silent.is_empty()).then(|| {
            let all = Vec::from_iter(report.paths.iter().filter_map(|it| ends(it, report)));
            move || of_one_host(silent, &resolve(all))
        })
    }

    pub(super) fn update(&mut self, report: &MeshReport, mut new: BTreeMap<Key, Option<String>>) {
        let mut old = std::mem::take(&mut self.onsets);
        for path in &report.paths {
            let (key, answered) = (key(path), path.tally.answered);
            let lasting = old.remove(&key).filter(|it| answered <= it.answered);
            if let Some(address) = new.remove(&key).or(lasting.map(|it| it.address)) {
                self.onsets.insert(key, Onset { address, answered });
            }
        }
        self.seen.retain(|_, seen| {
            seen.retain(|_, time| report.time - *time < report.window);
            !seen.is_empty()
        });
        for (key, address) in
            self.onsets.iter().filter_map(|(key, it)| Some((key, it.address.clone()?)))
        {
            let seen = self.seen.entry(key.clone()).or_default();
            if seen.len() < MAX_SIGHTINGS || seen.contains_key(&address) {
                seen.insert(address, report.time);
            }
        }
    }

    pub(super) fn of(&self, path: &PathReport) -> Vec<String> {
        self.seen.get(&key(path)).into_iter().flat_map(BTreeMap::keys).cloned().collect()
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
fn of_one_host(
    silent: Vec<(Key, Ends)>,
    resolved: &BTreeMap<Ends, String>,
) -> BTreeMap<Key, Option<String>> {
    let mut counts = BTreeMap::<(IpAddr, &str), usize>::new();
    resolved.iter().for_each(|(&[from, _], mac)| *counts.entry((from, mac)).or_default() += 1);
    let own =
        |ends: Ends| resolved.get(&ends).filter(|mac| counts[&(ends[0], &***mac)] == 1).cloned();
    silent.into_iter().map(|(key, ends)| (key, own(ends))).collect()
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
        let found = Vec::from_iter(found.values().map(Option::as_deref));
        assert_eq!(found, [None, Some("own"), None]);
    }
}
