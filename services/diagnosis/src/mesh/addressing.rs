//! Rails whose addresses or routes are set wrongly.

use foldhash::HashMap;

use super::{
    Findings,
    graph::{Mesh, Path, State, distinct},
    locate,
    place::Place,
    quality::{add, conclude},
};
use crate::{Conclusion, Id};

/// Two ports with one address get each other's packets, which looks like loss at their peers.
/// Separate fabrics may use the same addresses, so some port must probe both.
pub(super) fn duplicates(mesh: &mut Mesh<'_>, found: &mut Findings) {
    let mut owners = HashMap::default();
    for port in 0..mesh.ports.len() {
        let Some((ip, _)) = only_address(mesh, port).and_then(|it| it.split_once('/')) else {
            continue;
        };
        let first = *owners.entry(ip).or_insert(port);
        if mesh.ports[first].node == mesh.ports[port].node {
            continue;
        }
        let ports = [first, port];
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
        let [near, far] =
            path.ports.map(|port| only_address(mesh, port).and(Some(mesh.ports[port].rail)));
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
        let summary =
            "Probes pass, but no route joins these rails, so a program that dials them fails.";
        let ports = mesh.paths_at(&site.paths).take(1).flat_map(|it| it.ports);
        let conclusion = conclude(mesh, &site, Id::AddressUnresolved, summary);
        let conclusion = with_addresses(mesh, conclusion, ports);
        let next =
            "Compare the rails' addresses, netmasks and routes: `ip address` and `ip route`.";
        add(mesh, &site, conclusion, (problem, next), found);
    }
}

fn only_address<'a>(mesh: &Mesh<'a>, port: usize) -> Option<&'a str> {
    let [only] = &mesh.ports[port].state?.addresses[..] else { return None };
    Some(only)
}

fn with_addresses(
    mesh: &Mesh<'_>,
    conclusion: Conclusion,
    ports: impl IntoIterator<Item = usize>,
) -> Conclusion {
    ports.into_iter().fold(conclusion, |conclusion, port| {
        let ((node, rail), address) = (mesh.names(port), only_address(mesh, port));
        conclusion.because(node, format!("{rail} has {}", address.unwrap_or_default()))
    })
}
