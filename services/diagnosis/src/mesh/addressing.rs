//! Rails whose addresses or routes are set wrongly.

use foldhash::HashMap;

use super::{
    Findings,
    graph::{Mesh, Path, State, distinct, sorted},
    locate,
    place::Place,
    quality::{add, conclude},
};
use crate::{Conclusion, Id};

/// Two ports with one address get each other's packets, which looks like loss at their peers.
/// Separate fabrics may use the same addresses, so some port must probe both. One of the two must
/// probe from the address: nodes may share others on purpose, as in a failover.
pub(super) fn duplicates(mesh: &mut Mesh<'_>, found: &mut Findings) {
    let own = |port| addresses(mesh, port).iter().filter_map(|it| Some(it.split_once('/')?.0));
    let all = 0..mesh.ports.len();
    let probers: HashMap<_, _> =
        all.clone().rev().filter_map(|port| Some((own(port).next()?, port))).collect();
    let holders = all.flat_map(|port| own(port).map(move |ip| (ip, port)));
    let pairs = holders.filter_map(|(ip, port)| Some((ip, sorted([*probers.get(ip)?, port]))));
    let is_apart = |&(_, [a, b]): &(_, [usize; 2])| mesh.ports[a].node != mesh.ports[b].node;
    for (ip, ports) in Vec::from_iter(pairs.filter(is_apart)) {
        let [a, b] = ports.map(|own| {
            let paths = mesh.paths_in(Place::Port(own));
            distinct(mesh.paths_at(&paths).flat_map(|it| it.ports))
        });
        if !a.iter().any(|it| b.contains(it)) {
            continue;
        }
        let (place, summary) = (Place::Link(ports), format!("Both ports have the address {ip}."));
        let conclusion = Conclusion::observed(Id::AddressUnresolved, mesh.subject(place), summary);
        let diagnosis = with_addresses(mesh, conclusion, ports).next(
            "Give one of them another address, and run `ip neighbour flush all` on the peers.",
        );
        found.add(diagnosis, [mesh.suspect(place, "both have one address", 0)]);
        ports.into_iter().for_each(|port| mesh.close_place(Place::Port(port)));
    }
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
        let summary = "Probes pass, but no route joins these rails, so a program that relies on routes fails.";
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
