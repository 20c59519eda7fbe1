//! What nodes say of their own ports.
//!
//! Links that more than three nodes lost within 5 s of each other are one fault of the fabric. A
//! port that has never worked is no fault if it is down on most nodes, or in weftd's first minute.

use std::time::Duration;

use weft_client::text::counted;
use weft_proto::v1::ProbeRail;

use super::{
    Findings,
    graph::{Mesh, State, distinct},
    place::{MAX_SEPARATE, Place, word},
};
use crate::{Conclusion, Id};

/// After a boot, a port may take this long to come up.
const LINK_TRAINING: Duration = Duration::from_mins(1);
/// Links that are lost this close in time, by their nodes' clocks, are lost together.
const TOGETHER_SECONDS: u64 = 5;

pub(super) fn unusable(mesh: &mut Mesh<'_>, flapping: &[usize], found: &mut Findings) {
    let mut rails = vec![(0_usize, Vec::new()); mesh.rails.len()];
    for (id, port) in mesh.ports.iter().enumerate() {
        match port.state {
            Some(state) if state.problem.is_empty() => rails[port.rail].0 += 1,
            Some(state) if flapping.binary_search(&id).is_err() => {
                rails[port.rail].1.push((id, state))
            }
            _ => {}
        }
    }
    let mut separate = Vec::<(usize, &ProbeRail)>::new();
    for (rail, (usable, mut unusable)) in rails.into_iter().enumerate() {
        // A port that has never worked, and is down on most nodes, has no cable.
        let is_usual = unusable.len() > usable;
        unusable.retain(|&(port, state)| {
            let node = mesh.ports[port].node;
            !is_usual
                || state.missing
                || state.problem_time.is_some()
                || has_lost_every_rail(mesh, node)
        });
        let is_starting = |(port, state): &mut (usize, &ProbeRail)| {
            let uptime = mesh.nodes[mesh.ports[*port].node].uptime();
            state.problem_time.is_none() && uptime.is_some_and(|it| it < LINK_TRAINING)
        };
        let starting = Vec::from_iter(unusable.extract_if(.., is_starting));
        let nodes = Vec::from_iter(starting.iter().map(|&(port, _)| mesh.ports[port].node));
        found.note(
            mesh,
            &format!("weftd has just started, and {} is not up yet", mesh.rails[rail]),
            &nodes,
        );
        if unusable.len() > usable.max(MAX_SEPARATE - 1) {
            whole_rail(mesh, rail, &unusable, found);
        } else {
            separate.extend(&unusable);
        }
        let suspect = |&(port, state): &(usize, &ProbeRail)| {
            mesh.suspect(Place::Port(port), &state.problem, 0)
        };
        found.suspects.extend(unusable.iter().map(suspect));
        for (port, _) in unusable.into_iter().chain(starting) {
            let node = mesh.ports[port].node;
            mesh.close_place(Place::Port(port));
            if has_lost_every_rail(mesh, node) {
                mesh.close_node(node);
            }
        }
    }
    let lost_link_at =
        |state: &ProbeRail| state.problem_time.filter(|_| state.link_down).map(|it| it.seconds);
    separate.sort_by_key(|(_, state)| lost_link_at(state));
    let mut rest = &separate[..];
    while let Some(&(port, state)) = rest.first() {
        let is_together = |other: &&(_, &ProbeRail)| {
            lost_link_at(state)
                .zip(lost_link_at(other.1))
                .is_some_and(|(a, b)| a.abs_diff(b) <= TOGETHER_SECONDS)
        };
        let together = &rest[..rest.iter().take_while(is_together).count()];
        let nodes = distinct(together.iter().map(|&(port, _)| mesh.ports[port].node));
        if nodes.len() > MAX_SEPARATE {
            one_switch(mesh, nodes, together, found);
            rest = &rest[together.len()..];
        } else {
            one_port(mesh, port, state, found);
            rest = &rest[1..];
        }
    }
}

/// Whether it has no rails but those that are unusable or lead nowhere.
fn has_lost_every_rail(mesh: &Mesh<'_>, node: usize) -> bool {
    let mut rails = mesh.nodes[node].results.iter().flat_map(|it| &it.rails);
    rails.all(|it| !it.problem.is_empty() || it.no_path)
}

fn has_lost_address(state: &ProbeRail) -> bool {
    state.no_address && state.problem_time.is_some()
}

fn one_port(mesh: &Mesh<'_>, port: usize, state: &ProbeRail, found: &mut Findings) {
    let (place, (node, rail)) = (Place::Port(port), mesh.names(port));
    let (conclusion, next) = if state.missing {
        (
            Conclusion::observed(
                Id::DeviceRemoved,
                mesh.subject(place),
                "The port's adapter has gone.",
            ),
            "Look for it with `lspci` and in `dmesg`. If it was taken out on purpose, add it to `ports.ignore`.",
        )
    } else if state.link_down {
        (
            Conclusion::observed(Id::LinkDown, mesh.subject(place), "The port has no link."),
            "Check its cable, its transceiver and its switch port.",
        )
    } else if has_lost_address(state) {
        (
            Conclusion::observed(
                Id::AddressChanged,
                mesh.subject(place),
                "The port has lost its address.",
            ),
            "Give its interface the address again, and find what removed it, such as a lease that ran out.",
        )
    } else {
        let (possible, subject) =
            ([Id::AddressChanged, Id::LinkDown, Id::DeviceMissing], mesh.blameless_subject(place));
        (
            Conclusion::unknown(&possible, subject, format!("weftd cannot use {rail}.")),
            "Run `weftctl diagnose` from there to a peer, and `weftctl doctor`.",
        )
    };
    let fact = format!("{rail} cannot be used: {}", state.problem);
    found.add(conclusion.because_at(node, state.problem_time, fact).next(next), []);
}

fn one_switch(
    mesh: &Mesh<'_>,
    nodes: Vec<usize>,
    ports: &[(usize, &ProbeRail)],
    found: &mut Findings,
) {
    let rails = distinct(ports.iter().map(|&(port, _)| mesh.names(port).1)).join(", ");
    let fact = format!("{rails} lost the link on {}", mesh.list(nodes));
    let summary = "Several nodes lost their links at one time, so a switch is probably at fault.";
    let diagnosis = Conclusion::inferred(Id::LinkDown, mesh.subject(Place::Fabric), summary)
        .because_at("", ports[0].1.problem_time, fact)
        .next("Check the switch that these ports share, and its power.");
    found.add(diagnosis, []);
}

fn whole_rail(mesh: &Mesh<'_>, rail: usize, ports: &[(usize, &ProbeRail)], found: &mut Findings) {
    let (subject, count) = (mesh.subject(Place::Rails([rail; 2])), ports.len());
    let are_missing = ports.iter().all(|(_, state)| state.missing);
    let conclusion = if are_missing {
        Conclusion::observed(Id::DeviceRemoved, subject, "Most adapters of this rail have gone.")
    } else if ports.iter().all(|(_, state)| state.link_down) {
        Conclusion::observed(Id::LinkDown, subject, "Most ports of this rail have no link.")
    } else if ports.iter().all(|(_, state)| has_lost_address(state)) {
        Conclusion::observed(
            Id::AddressChanged,
            subject,
            "Most ports of this rail have lost their addresses.",
        )
    } else {
        let possible = [Id::AddressChanged, Id::LinkDown];
        Conclusion::unknown(&possible, subject, "weftd cannot use this rail on most nodes.")
    };
    let nodes = mesh.list(ports.iter().map(|&(port, _)| mesh.ports[port].node));
    let (first, state) = ports[0];
    let diagnosis = conclusion
        .because("", format!("it is unusable on {}: {nodes}", counted(count as u64, "node")))
        .because_at(mesh.names(first).0, state.problem_time, &state.problem)
        .next(match are_missing {
            true => "Look in `dmesg` there for a driver that failed to load, as after an update.",
            false => "Check the rail's switches and its subnet manager, and run `weftctl doctor`.",
        });
    found.add(diagnosis, []);
}

/// The settings alone may do no harm, so a port must also get no answers while another of its
/// node's does.
pub(super) fn arp_flux(mesh: &mut Mesh<'_>, found: &mut Findings) {
    let has_flux = |port: &usize| mesh.ports[*port].state.is_some_and(|it| it.arp_flux);
    let prone = distinct((0..mesh.ports.len()).filter(has_flux).map(|it| mesh.ports[it].node));
    let (mut faulty, mut undecided, mut unharmed) = (Vec::new(), Vec::new(), Vec::new());
    for node in prone.into_iter().filter(|&it| !mesh.nodes[it].is_closed) {
        let ports = Vec::from_iter(mesh.nodes[node].ports.iter().copied().filter(has_flux));
        // A peer's dead port silences the paths to it alone, and flux those to many peers.
        let is_harmed = |port: &usize| {
            let paths = mesh.paths_in(Place::Port(*port));
            let [silent, answered] = [State::Silent, State::Answered].map(|state| {
                let paths = mesh.paths_at(&paths).filter(|it| it.state == state);
                mesh.witnesses(Place::Port(*port), paths).len()
            });
            mesh.ports[*port].state.is_some_and(|it| it.no_path)
                || silent > answered
                || silent > 1 && 3 * silent > answered
        };
        // With flux, TCP still reaches the port's address, by the wrong port. Over a dead link it does not.
        let is_misled = |port: &usize| {
            is_harmed(port)
                && (answers_on_rail(mesh, *port)
                    || mesh.ports[*port].state.is_some_and(|it| it.no_path))
        };
        match ports.iter().copied().find(is_misled) {
            Some(port) if mesh.nodes[node].is_answered => faulty.push((node, port, ports)),
            _ if ports.iter().any(is_harmed) => undecided.push((node, ports)),
            _ => unharmed.push(node),
        }
    }
    found.note(mesh, "ports may answer ARP for each other, but no probe is affected", &unharmed);
    for (node, ports) in undecided {
        let name = mesh.nodes[node].name;
        let summary = "A port gets no answers. The node's ports may answer ARP for each other.";
        let (possible, subject) = (
            [Id::HostArpFlux, Id::PathRoceBlocked, Id::PathLoss],
            mesh.blameless_subject(Place::Node(node)),
        );
        let diagnosis = Conclusion::unknown(&possible, subject, summary)
            .because(name, "its settings let another interface answer ARP for a rail")
            .next(format!("`weftctl diagnose {}` on a peer shows which port answers.", word(name)));
        found.add(diagnosis, []);
        ports.into_iter().for_each(|port| mesh.close_place(Place::Port(port)));
    }
    for (node, port, ports) in faulty {
        let (name, rail) = mesh.names(port);
        let rails = Vec::from_iter(ports.iter().map(|&port| mesh.names(port).1)).join(" and ");
        let summary = "Its ports share a subnet and answer ARP for each other, so packets for one \
                       arrive at another.";
        let diagnosis = Conclusion::inferred(
            Id::HostArpFlux,
            mesh.subject(Place::Node(node)),
            summary,
        )
        .because(name, format!("its settings let another interface answer ARP for {rails}"))
        .because("", format!("probes through {rail} get no answer, and others do"))
        .next(
            "Run `sysctl -w net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2` \
                 there, and then `ip neigh flush all` on its peers.",
        );
        let problem = "its ports answer ARP for each other";
        found.add(diagnosis, [mesh.suspect(Place::Node(node), problem, 0)]);
        ports.into_iter().for_each(|port| mesh.close_place(Place::Port(port)));
    }
}

fn answers_on_rail(mesh: &Mesh<'_>, port: usize) -> bool {
    mesh.paths_at(&mesh.paths_in(Place::Port(port))).any(|it| it.counts.host_answers_on_rail)
}
