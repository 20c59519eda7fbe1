//! Says whose an object or an event is. It reads `/proc` and sysfs, so it can block.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv6Addr},
    sync::Arc,
    time::{Duration, Instant},
};

use weft::PortName;
use weft_host::{
    filter,
    netlink::resources::Owner,
    owner::{Process, Processes},
    sysfs::{GidEntry, LinkLayer, Sysfs},
};
use weft_proto::v1::{JobGid, TraceEvent, TracePath, TraceProcess, trace_event::Detail};

use super::tracker::{Traced, Who};

/// Shorter than the kernel takes to use a thread's id again.
const REMEMBERED: Duration = Duration::from_secs(10);
/// The modules whose queue pairs serve the device or the subnet, and no job.
const MANAGEMENT: &[&str] = &["ib_core", "ib_ipoib", "mlx4_ib", "mlx5_ib", "rdma_cm"];

pub(super) struct Owners {
    processes: Processes,
    sysfs: Sysfs,
    /// By a thread's id, or by a traced process's id and start.
    known: HashMap<(u32, Option<u64>), Option<Arc<Process>>>,
    ports: HashMap<PortName, Addresses>,
    cleared: Instant,
}

enum Addresses {
    Lid(Option<u16>),
    Gids(Vec<GidEntry>),
}

impl Owners {
    pub(super) fn new(sysfs: Sysfs) -> Self {
        let (processes, known, ports) = Default::default();
        Self { processes, sysfs, known, ports, cleared: Instant::now() }
    }

    pub(super) fn expire(&mut self) {
        if self.cleared.elapsed() > REMEMBERED {
            *self = Self::new(self.sysfs.clone());
        }
    }

    /// `None` if it is no job's, or its thread has gone.
    pub(super) fn of(&mut self, owner: &Owner) -> Option<Who> {
        match *owner {
            Owner::Thread(thread) => {
                let read = || self.processes.of_thread(thread).map(Arc::new);
                self.known.entry((thread, None)).or_insert_with(read).clone().and_then(job)
            }
            Owner::Module(ref name) => module(name),
            Owner::Hidden => None,
        }
    }

    /// `None` if it is no job's, or is on a port that is left alone.
    pub(super) fn of_event(&mut self, event: TraceEvent) -> Option<Traced> {
        let (port, call) = match event.detail.as_ref()? {
            Detail::QpModified(call) => (call.port, Some(call)),
            Detail::CmStep(step) => (step.port, None),
            _ => (0, None),
        };
        let port = PortName { device: event.device.clone(), number: port.try_into().ok()? };
        filter::last().allows_port(&port).then_some(())?;
        let who = match (&event.process, &event.detail) {
            (Some(process), _) => job(self.traced(process)?)?,
            (None, Some(Detail::CmStep(step))) => module(&step.kernel_owner)?,
            _ => return None,
        };
        let (mut gid, mut lid) = (None, None);
        if let Some((call, path)) = call.and_then(|call| Some((call, call.path.as_ref()?))) {
            // A failure is often the first news of a change to the table.
            if call.error != 0 {
                self.ports.remove(&port);
            }
            match self.addresses(port) {
                Addresses::Lid(own) => lid = *own,
                Addresses::Gids(table) => gid = chosen(table, path),
            }
        }
        Some(Traced { event, who, gid, lid })
    }

    fn traced(&mut self, traced: &TraceProcess) -> Option<Arc<Process>> {
        let TraceProcess { pid, start_ticks, uid, .. } = *traced;
        // The event has only the path of cgroup v2, so a process that is still there says more.
        let read = || {
            let live = self.processes.of_thread(pid).filter(|it| it.start_ticks == start_ticks);
            Some(Arc::new(live.unwrap_or_else(|| {
                let command = traced.name.clone();
                Process {
                    start_ticks,
                    command,
                    uid,
                    ..self.processes.in_cgroup(pid, &traced.cgroup)
                }
            })))
        };
        self.known.entry((pid, Some(start_ticks))).or_insert_with(read).clone()
    }

    fn addresses(&mut self, port: PortName) -> &Addresses {
        let sysfs = &self.sysfs;
        self.ports.entry(port).or_insert_with_key(|port| {
            // The name has come from outside, so it is looked for before it is joined to a path.
            let is_there = sysfs.devices().is_ok_and(|all| all.contains(&port.device));
            match is_there.then(|| sysfs.link(port.clone())) {
                Some(link) if link.layer == LinkLayer::Ethernet => {
                    Addresses::Gids(sysfs.gids(port))
                }
                link => Addresses::Lid(link.and_then(|link| link.lid)),
            }
        })
    }
}

/// An earlier run of weftd is no job either, and its events can still be on their way.
fn job(process: Arc<Process>) -> Option<Who> {
    (process.pid != std::process::id() && process.command != "weftd")
        .then_some(Who::Process(process))
}

fn module(name: &str) -> Option<Who> {
    (!name.is_empty() && !MANAGEMENT.contains(&name)).then(|| Who::Module(name.into()))
}

/// The GID that a path names, with a better one if it is not routable, or not of the peer's family or subnet.
fn chosen(table: &[GidEntry], path: &TracePath) -> Option<JobGid> {
    let index = path.gid_index?;
    let parse = |text: &str| text.parse::<Ipv6Addr>().ok().filter(|it| !it.is_unspecified());
    let peer = parse(&path.peer_gid).filter(|it| !it.is_unicast_link_local());
    let is_v4 = |address: Ipv6Addr| matches!(address.to_canonical(), IpAddr::V4(_));
    let suits = |it: &&GidEntry| {
        it.is_roce_v2
            && !it.is_link_local()
            && peer.is_none_or(|peer| is_v4(peer) == is_v4(it.address))
    };
    let entry = table.iter().find(|it| it.index == index);
    // A table that hides every entry, as a pod's does, or that has changed since, says nothing.
    let used = parse(&path.local_gid);
    if table.is_empty() || used.is_some() && used != entry.map(|it| it.address) {
        return None;
    }
    let shared_bits = |it: &&GidEntry| {
        peer.map_or(is_v4(it.address).into(), |peer| {
            (peer.to_bits() ^ it.address.to_bits()).leading_zeros()
        })
    };
    let best = table.iter().rev().filter(suits).max_by_key(shared_bits);
    // The port has an address in the peer's /24, and the chosen one is not even in its /16.
    let is_far = |it: &&GidEntry| {
        best.is_some_and(|best| shared_bits(&best) >= 120) && shared_bits(it) < 112
    };
    let is_sound = entry.filter(suits).is_some_and(|it| !is_far(&it));
    Some(JobGid {
        index,
        address: entry.map(|it| it.address.to_canonical().to_string()).unwrap_or_default(),
        roce_v1: entry.is_some_and(|it| !it.is_roce_v2),
        better_index: best.filter(|_| !is_sound).map(|it| it.index),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_gid_that_cannot_lead_to_the_peer_has_a_better_one() {
        let table = ["fe80::1", "::ffff:10.0.0.1", "::ffff:10.0.0.1", "::ffff:10.1.0.1", "fd00::1"];
        let entry = |(index, address): (u32, &str)| GidEntry {
            index,
            address: address.parse().unwrap(),
            is_roce_v2: index != 1,
            interface: None,
        };
        let table: Vec<_> = (0..).zip(table).map(entry).collect();
        let better = |index, peer: &str| {
            let path =
                TracePath { gid_index: Some(index), peer_gid: peer.into(), ..Default::default() };
            chosen(&table, &path).unwrap().better_index
        };
        let to_v4 = [0, 1, 2, 3, 4, 9].map(|index| better(index, "::ffff:10.1.0.2"));
        assert_eq!(to_v4, [Some(3), Some(3), Some(3), None, Some(3), Some(3)]);
        assert_eq!([2, 3].map(|index| better(index, "::ffff:10.9.0.2")), [None, None]);
        assert_eq!([0, 2].map(|index| better(index, "fe80::2")), [Some(2), None]);
    }
}
