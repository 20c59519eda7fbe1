//! Rails whose addresses or routes are set wrongly.

use std::hash::Hash;

use foldhash::HashMap;
use ipnet::IpNet;

use super::{
    Findings,
    graph::{Mesh, Path, State, distinct, sorted},
    locate,
    place::{MIN_LOST, Place},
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
        let network = addresses(mesh, port).first()?.parse::<IpNet>().ok()?.trunc();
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
        let summary = "Probes pass, but the routes do not join these rails, so a program that relies on them fails.";
        let ports = mesh.paths_at(&site.paths).take(1).flat_map(|it| it.ports);
        let conclusion = conclude(mesh, &site, Id::AddressUnresolved, summary);
        let conclusion = with_addresses(mesh, conclusion, ports);
        let next =
            "Compare the rails' addresses, netmasks and routes: `ip address` and `ip route`.";
        add(mesh, &site, conclusion, (problem, next), found);
    }
}

fn addresses<'a>(mesh: &Mesh<'a>, port: usize) -> &'a [String] {
    mesh.ports[port].state.map_or(&[], |it| &it.addresses)
}

fn with_addresses(
    mesh: &Mesh<'_>,
    conclusion: Conclusion,
    ports: impl IntoIterator<Item = usize>,
) -> Conclusion {
    ports.into_iter().fold(conclusion, |conclusion, port| {
        let (node, rail) = mesh.names(port);
        conclusion.because(node, format!("{rail} has {}", addresses(mesh, port).join(", ")))
    })
}
