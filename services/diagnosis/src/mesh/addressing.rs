//! Rails whose addresses or routes are set wrongly.

use std::hash::Hash;

use foldhash::HashMap;
use ipnet::IpNet;

use super::{
    Findings,
    graph::{Mesh, Path, State, distinct, sorted},
    locate,
    place::{MAX_SEPARATE, MIN_LOST, Place},
    quality::{add, conclude},
    sample::Sample,
};
use crate::{Conclusion, Id};

/// Two ports with one address get each other's packets, which looks like loss at their peers. One of
/// the two must probe from the address: nodes may share others on purpose, as in a failover.
pub(super) fn duplicates(mesh: &mut Mesh<'_>, found: &mut Findings) {
    let ips = |port| addresses(mesh, port).iter().filter_map(|it| Some(it.split_once('/')?.0));
    for (ip, ports) in shared(mesh, ips) {
        let next =
            "Give one of them another address, and run `ip neighbour flush all` on the peers.";
        name_duplicate(mesh, ports, (&format!("the address {ip}"), next), found);
    }
    // Ports that routers keep apart may have one MAC address. Only a subnet and loss show harm.
    let mac = |port: usize| {
        let network = network(mesh, port)?.trunc();
        Some((&*mesh.ports[port].state?.hardware_address, network)).filter(|it| !it.0.is_empty())
    };
    for ((mac, _), ports) in shared(mesh, |port| mac(port).into_iter()) {
        let lost = |port| Sample::of(mesh.paths_at(&mesh.paths_in(Place::Port(port)))).lost;
        if ports.into_iter().all(|port| lost(port) >= MIN_LOST) {
            let next =
                "Give one of them another. A cloned image or a fixed setting can cause this.";
            name_duplicate(mesh, ports, (&format!("the MAC address {mac}"), next), found);
        }
    }
}

/// Pairs of ports on different nodes, where one's first key is among the other's.
fn shared<K: Eq + Hash, I: Iterator<Item = K>>(
    mesh: &Mesh<'_>,
    keys: impl Fn(usize) -> I,
) -> Vec<(K, [usize; 2])> {
    let all = 0..mesh.ports.len();
    let owners: HashMap<_, _> =
        all.clone().rev().filter_map(|port| Some((keys(port).next()?, port))).collect();
    let with_owner = |(key, port): (K, usize)| {
        let owner = *owners.get(&key)?;
        (mesh.ports[owner].node != mesh.ports[port].node).then_some((key, sorted([owner, port])))
    };
    all.flat_map(|port| keys(port).map(move |key| (key, port))).filter_map(with_owner).collect()
}

/// Separate fabrics may use the same addresses, so some port must probe both.
fn name_duplicate(
    mesh: &mut Mesh<'_>,
    ports: [usize; 2],
    (address, next): (&str, &str),
    found: &mut Findings,
) {
    let [a, b] = ports.map(|own| {
        let paths = mesh.paths_in(Place::Port(own));
        distinct(mesh.paths_at(&paths).flat_map(|it| it.ports))
    });
    if !a.iter().any(|it| b.contains(it)) {
        return;
    }
    let (place, summary) = (Place::Link(ports), format!("Both ports have {address}."));
    let conclusion = Conclusion::observed(Id::AddressUnresolved, mesh.subject(place), summary);
    let diagnosis = with_addresses(mesh, conclusion, ports).next(next);
    found.add(diagnosis, [mesh.suspect(place, "both have one address", 0)]);
    ports.into_iter().for_each(|port| mesh.close_place(Place::Port(port)));
}

/// Peers have sent a port's packets to a MAC address that its node does not have. Its own probes are
/// lost too, since their answers go there.
pub(super) fn taken(mesh: &mut Mesh<'_>, found: &mut Findings) {
    let misled =
        mesh.open_paths().filter(|(_, it)| it.sample.lost > 0.0 && foreign_mac(mesh, it).is_some());
    let mut misled = Vec::from_iter(misled.map(|(index, path)| (path.ports[1], index)));
    misled.sort_unstable();
    for paths in misled.chunk_by(|a, b| a.0 == b.0) {
        let (port, paths) = (paths[0].0, Vec::from_iter(paths.iter().map(|it| it.1)));
        let (place, all) = (Place::Port(port), mesh.paths_in(Place::Port(port)));
        if Sample::of(mesh.paths_at(&all)).lost < MIN_LOST {
            continue;
        }
        // A few peers may have wrong entries of their own.
        let is_clean = |it: &Path<'_>| {
            it.ports[1] == port && it.state == State::Answered && it.sample.lost == 0.0
        };
        let peers = mesh.witnesses(place, mesh.paths_at(&paths)).len();
        if peers > MAX_SEPARATE || peers > 1 && !mesh.paths_at(&all).any(is_clean) {
            name_taken(mesh, place, &paths, found);
        } else {
            for &path in &paths {
                name_taken(mesh, Place::Link(sorted(mesh.paths[path].ports)), &[path], found);
            }
        }
        mesh.close_place(place);
    }
}

fn name_taken(mesh: &Mesh<'_>, place: Place, paths: &[usize], found: &mut Findings) {
    let port = mesh.paths[paths[0]].ports[1];
    let (node, rail) = mesh.names(port);
    let summary =
        format!("Packets for {rail} of {node} have gone to a MAC address that is not its own.");
    let has_worked = mesh.paths_at(paths).any(|it| it.counts.answered_count > 0);
    let conclusion = if has_worked || mesh.ports[port].state.is_some_and(|it| it.answered) {
        Conclusion::inferred(Id::AddressUnresolved, mesh.subject(place), summary)
    } else {
        let summary = format!("{summary} It may be a router's, which answers for a dead port.");
        let possible = [Id::AddressUnresolved, Id::PathLoss];
        Conclusion::unknown(&possible, mesh.blameless_subject(place), summary)
    };
    let mut conclusion = with_addresses(mesh, conclusion, [port]);
    for path in mesh.paths_at(paths).take(MAX_SEPARATE) {
        let fact = format!("it has resolved to {}", foreign_mac(mesh, path).unwrap_or_default());
        conclusion = conclusion.because(mesh.names(path.ports[0]).0, fact);
    }
    let next = "Look for a second host with that address, or a fixed entry in `ip neighbour`.";
    let witnesses = mesh.witnesses(Place::Port(port), mesh.paths_at(paths)).len();
    let suspect = mesh.suspect(place, "its address resolves to another host", witnesses);
    found.add(conclusion.next(next), [suspect]);
}

fn foreign_mac<'a>(mesh: &Mesh<'a>, path: &Path<'a>) -> Option<&'a str> {
    let is_foreign = |mac: &&String| {
        let own = mesh.ports[path.ports[1]].state;
        let mut rails = mesh.nodes[path.nodes[1]].results.iter().flat_map(|it| &it.rails);
        own.is_some_and(|it| !it.hardware_address.is_empty() && !it.arp_flux)
            && rails.all(|it| it.hardware_address != **mac)
    };
    // A port that reaches nobody cannot tell a proxy, which answers for all, from a second host.
    let is_answered = || mesh.ports[path.ports[0]].state.is_some_and(|it| it.answered);
    let found = path.counts.silent_hardware_addresses.iter().find(is_foreign);
    found.filter(|_| is_answered()).map(String::as_str)
}

pub(super) fn missing_routes(mesh: &mut Mesh<'_>, found: &mut Findings) {
    if !mesh.paths.iter().any(|it| it.counts.no_route) {
        return;
    }
    let lacks_route = |path: &Path<'_>| {
        // Where an interface has several addresses, jobs may use one that has routes.
        let rail =
            |port: usize| (addresses(mesh, port).len() == 1).then_some(mesh.ports[port].rail);
        let [near, far] = path.ports.map(rail);
        (path.state == State::Answered && near? == far?).then_some(path.counts.no_route)
    };
    let known = Vec::from_iter(mesh.paths.iter().map(lacks_route));
    // A port with a wrong netmask has no routes, although its peers have theirs to it.
    let mut has_routes = vec![None; mesh.ports.len()];
    for (path, lacks) in mesh.paths.iter().zip(&known) {
        has_routes[path.ports[0]] = has_routes[path.ports[0]].max(lacks.map(|it| !it));
    }
    let has = |_: &Mesh<'_>, path: &Path<'_>| {
        known[path.index].filter(|&lacks| lacks || has_routes[path.ports[1]] != Some(false))
    };
    for site in locate::anywhere(mesh, &has) {
        let problem = "no route leads from the rail to its peer";
        let summary = "Probes pass, but a program that follows the routes does not get from one of these rails to the other.";
        let ports = mesh.paths_at(&site.paths).take(1).flat_map(|it| it.ports);
        let conclusion = conclude(mesh, &site, Id::AddressUnresolved, summary);
        let conclusion = with_addresses(mesh, conclusion, ports);
        let next = "Compare `ip address` and `ip route`. If the subnets are apart by design, give each its own mesh.";
        add(mesh, &site, conclusion, (problem, next), found);
    }
}

/// The address that a port probes from.
pub(super) fn network(mesh: &Mesh<'_>, port: usize) -> Option<IpNet> {
    addresses(mesh, port).first()?.parse().ok()
}

pub(super) fn addresses<'a>(mesh: &Mesh<'a>, port: usize) -> &'a [String] {
    mesh.ports[port].state.map_or(&[], |it| &it.addresses)
}

pub(super) fn with_addresses(
    mesh: &Mesh<'_>,
    conclusion: Conclusion,
    ports: impl IntoIterator<Item = usize>,
) -> Conclusion {
    let known = ports.into_iter().filter(|&port| !addresses(mesh, port).is_empty());
    known.fold(conclusion, |conclusion, port| {
        let (node, rail) = mesh.names(port);
        conclusion.because(node, format!("{rail} has {}", addresses(mesh, port).join(", ")))
    })
}
