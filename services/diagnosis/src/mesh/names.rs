//! Which node an address means, and the names that several nodes have.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use weft_proto::v1::{MeshSuspect, MeshSuspectKind};

use super::{
    Facts, Findings,
    graph::{Mesh, distinct},
};
use crate::{Conclusion, Id, subject};

/// A peer goes by its name if any node knows it, and else by its address. Nodes of different versions
/// refuse each other, which is no fault.
pub(super) fn add_reports<'a>(mesh: &mut Mesh<'a>, facts: Facts<'a>) {
    let reports =
        || facts.nodes.iter().flat_map(|by| by.unreachable_peers.iter().map(move |it| (by, it)));
    let mut names: HashMap<_, _> = reports().map(|(_, peer)| (&*peer.address, None)).collect();
    if names.is_empty() {
        return;
    }
    for (address, name) in listed_addresses(facts) {
        names.entry(address).and_modify(|known| *known = Some(name));
    }
    for (by, peer) in reports() {
        let host = Some(host(&peer.address)).filter(|host| mesh.node_ids.contains_key(*host));
        let name = names[&*peer.address].or(host).unwrap_or(&peer.address);
        let nodes = [mesh.node(&by.node), mesh.node(name)];
        let version = mesh.nodes[nodes[1]].results.map(|it| it.protocol_version);
        if nodes[0] != nodes[1] && version.is_none_or(|it| it == by.protocol_version) {
            mesh.add_report(nodes, peer);
        }
    }
}

/// Each messaging address with a name that some node has seen there. Later ones are surer.
fn listed_addresses(facts: Facts<'_>) -> impl Iterator<Item = (&str, &str)> {
    let nodes = facts.nodes.iter();
    let failed = nodes.clone().flat_map(|it| &it.unreachable_peers);
    let failed = failed.filter(|it| !it.name.is_empty()).map(|it| (&it.address, &it.name));
    let reached = nodes.clone().flat_map(|it| &it.names_by_address);
    let shared = nodes.flat_map(|it| &it.shared_names);
    let shared = shared.flat_map(|it| it.addresses.iter().map(|address| (address, &it.name)));
    failed.chain(reached).chain(shared).map(|(address, name)| (&**address, &**name))
}

/// Marks the nodes whose daemons did not answer. Their API's addresses need not be those at which
/// their peers know them.
pub(super) fn add_silent<'a>(mesh: &mut Mesh<'a>, facts: Facts<'a>) {
    if facts.silent.is_empty() {
        return;
    }
    // A host that is listed with several ports identifies no node.
    let mut hosts = HashMap::<&str, (usize, Option<&str>)>::default();
    facts.silent.iter().for_each(|address| hosts.entry(host(address)).or_default().0 += 1);
    for address in facts.addresses {
        hosts.remove(host(address));
    }
    let reported = mesh.reports.iter().map(|it| (&*it.peer.address, mesh.nodes[it.nodes[1]].name));
    for (address, name) in listed_addresses(facts).chain(reported) {
        hosts.entry(host(address)).and_modify(|known| known.1 = Some(name));
    }
    let (known, affixes) = (mesh.nodes.len(), affixes(facts));
    let mut by_short_name = HashMap::default();
    for (id, node) in mesh.nodes.iter().enumerate().filter(|(_, it)| it.results.is_none()) {
        by_short_name.insert(host(node.name), id);
    }
    for address in facts.silent {
        let by_host = hosts.get(host(address)).filter(|it| it.0 == 1).and_then(|it| it.1);
        let by_pattern =
            affixes.and_then(|(start, end)| address.strip_prefix(start)?.strip_suffix(end));
        let name = by_host.or(by_pattern).unwrap_or(address);
        let node = by_short_name.get(name).copied().unwrap_or_else(|| mesh.node(name));
        if mesh.nodes[node].results.is_none() {
            mesh.nodes[node].is_silent = true;
            mesh.nodes[node].name = name;
        }
    }
    let was_everyone_asked = mesh.answering + facts.silent.len() >= mesh.listed;
    let mut has_unmatched = false;
    for node in mesh.nodes[..known].iter_mut().filter(|it| it.results.is_none()) {
        has_unmatched |= !node.is_silent && (node.is_answered || !node.reports.is_empty());
        node.is_silent |= was_everyone_asked;
    }
    mesh.nodes[known..].iter_mut().for_each(|node| node.may_be_duplicate = has_unmatched);
}

/// What comes before and after the name in the address of every daemon that answered, as in
/// `gpu7-mgmt:7460`.
fn affixes(facts: Facts<'_>) -> Option<(&str, &str)> {
    let mut asked = facts.nodes.iter().zip(facts.addresses);
    let (node, address) = asked.next()?;
    let (start, end) = address.rsplit_once(&*node.node)?;
    let name = |address| str::strip_prefix(address, start)?.strip_suffix(end);
    asked.all(|(node, address)| name(address) == Some(&*node.node)).then_some((start, end))
}

fn host(address: &str) -> &str {
    let host = address.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    host.map_or(address, |(host, _)| host)
}

/// The addresses at which the nodes were asked show two that have yet to meet.
pub(super) fn shared(mesh: &mut Mesh<'_>, facts: Facts<'_>, found: &mut Findings) {
    let mut addresses = BTreeMap::<&str, Vec<&String>>::new();
    for shared in facts.nodes.iter().flat_map(|node| &node.shared_names) {
        addresses.entry(&shared.name).or_default().extend(&shared.addresses);
    }
    let mut seen = HashSet::default();
    let names = facts.nodes.iter().map(|it| &*it.node);
    let unmet: HashSet<_> =
        names.filter(|name| !seen.insert(*name) && !addresses.contains_key(name)).collect();
    for (node, address) in facts.nodes.iter().zip(facts.addresses) {
        if unmet.contains(&*node.node) {
            addresses.entry(&node.node).or_default().push(address);
        }
    }
    for (name, addresses) in addresses {
        let addresses = distinct(addresses.into_iter().map(String::as_str)).join(" and ");
        let problem = format!("the nodes at {addresses} have this name");
        let summary = "Several nodes have this name, so their peers refuse all but one of them.";
        let diagnosis =
            Conclusion::observed(Id::PeerNameShared, subject::program(name, ""), summary)
                .because("", &problem)
                .next("Give each of them its own host name or `--name`.");
        let kind = MeshSuspectKind::Name.into();
        found.add(
            diagnosis,
            [MeshSuspect { kind, node: name.into(), problem, ..Default::default() }],
        );
        if let Some(&node) = mesh.node_ids.get(name) {
            mesh.close_node(node);
        }
    }
}
