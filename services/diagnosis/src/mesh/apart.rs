//! Ports that have been apart from their IP subnets or their rails since weftd started. Most lose no
//! probe, since loss counts only between ports that have answered each other.

use foldhash::HashMap;
use ipnet::IpNet;
use weft_client::time::own_duration;
use weft_proto::v1::Diagnosis;

use super::{
    Findings,
    addressing::{addresses, network, with_addresses},
    graph::{Mesh, Path, State, distinct},
    partition::components,
    place::{MAX_SEPARATE, Place},
};
use crate::{Conclusion, Id};

/// With fewer answers than this, a port may have yet to try some of its peers.
const MIN_ANSWERS: f64 = 40.0;

pub(super) fn explain(mesh: &Mesh<'_>, found: &mut Findings) {
    let networks = Vec::from_iter((0..mesh.ports.len()).map(|port| network(mesh, port)));
    if networks.iter().all(Option::is_none) {
        return;
    }
    let summary = "has its address in one subnet, and reaches only the ports of another";
    let next = "Check whether cables are swapped, and the VLANs of their switch ports.";
    let answered = mesh.paths.iter().filter(|it| it.sample.probes > it.sample.lost);
    let component = components(networks.len(), answered.map(|it| it.ports));
    let strays = miscabled(mesh, &networks, &component);
    if strays.is_empty()
        && let Some(ports) = crossed(mesh, &networks, &component)
    {
        let summary = "A port reaches a peer's port in another subnet, and not the one in its own.";
        let place = Place::Fabric;
        let conclusion = Conclusion::inferred(Id::AddressUnresolved, mesh.subject(place), summary);
        let diagnosis = with_addresses(mesh, conclusion, ports).next(next);
        found.add(diagnosis, [mesh.suspect(place, "subnets are crossed", 0)]);
    }
    add(mesh, strays, (summary, next), found);
    let summary = "has a netmask that covers its peers' subnets, and reaches none of those";
    let next = "Compare the netmasks: `ip address`.";
    add(mesh, too_wide(mesh, &networks), (summary, next), found);
}

/// Ports that are joined to most of another subnet, and not to most of their own.
fn miscabled(
    mesh: &Mesh<'_>,
    networks: &[Option<IpNet>],
    component: &[usize],
) -> Vec<(usize, Vec<usize>)> {
    let mut members = HashMap::<(usize, IpNet), Vec<usize>>::default();
    let (mut sizes, mut subnet_sizes) = (vec![0; networks.len()], HashMap::<_, usize>::default());
    for (port, network) in networks.iter().enumerate() {
        sizes[component[port]] += 1;
        if let Some(subnet) = network.map(|it| it.trunc()) {
            members.entry((component[port], subnet)).or_default().push(port);
            *subnet_sizes.entry(subnet).or_default() += 1;
        }
    }
    // A subnet's home has most of its ports, and they are most of the ports there.
    let mut homes = HashMap::default();
    for (&(component, subnet), ports) in &members {
        if ports.len() > 1 && 2 * ports.len() > sizes[component].max(subnet_sizes[&subnet]) {
            homes.insert(subnet, ports);
        }
    }
    let hosts = HashMap::from_iter(homes.iter().map(|(&net, ports)| (component[ports[0]], net)));
    let stray = |port: usize| {
        let (own, other) = (homes.get(&networks[port]?.trunc())?, hosts.get(&component[port])?);
        let mut all = addresses(mesh, port).iter().filter_map(|it| it.parse::<IpNet>().ok());
        // Among three nodes whose rails are all joined, the probes can fall this way by chance.
        let is_sure = own.len() > 2 || !has_reached_namesake(mesh, port);
        (is_sure && !all.any(|it| other.contains(&it.addr())))
            .then(|| (port, vec![own[0], homes[other][0]]))
    };
    (0..networks.len()).filter_map(stray).collect()
}

/// The same where no majority shows whose cables are wrong: a port, the peer's port that it reaches,
/// and the one that it should.
fn crossed(mesh: &Mesh<'_>, networks: &[Option<IpNet>], component: &[usize]) -> Option<[usize; 3]> {
    let mut sizes = vec![0; networks.len()];
    component.iter().for_each(|&it| sizes[it] += 1);
    // The results of a few nodes are in pieces anyway.
    let is_whole = |port: usize| 2 * sizes[component[port]] > mesh.listed;
    let witness = |path: &Path<'_>| {
        let [near, far] = path.ports;
        let (subnet, other) = (networks[near]?, networks[far]?);
        if subnet.contains(&other.addr())
            || path.ports.iter().any(|&it| addresses(mesh, it).len() > 1)
        {
            return None;
        }
        let is_in = |port: &usize| networks[*port].is_some_and(|it| it.trunc() == subnet.trunc());
        let mut right = mesh.nodes[path.nodes[1]].ports.iter().copied().filter(is_in);
        let first = right.clone().next()?;
        (right.all(|it| component[it] != component[near] && is_whole(it))
            && is_whole(near)
            && (mesh.answering > 3 || !has_reached_namesake(mesh, near)))
        .then_some([near, far, first])
    };
    let mut all = mesh.paths.iter().filter(|it| it.state == State::Answered).filter_map(witness);
    all.next().filter(|ports| ports.iter().all(|&it| looks_sound(mesh, it)))
}

/// Ports that take most of their rail to be on their own link, where the others use a router.
fn too_wide(mesh: &Mesh<'_>, networks: &[Option<IpNet>]) -> Vec<(usize, Vec<usize>)> {
    let mut rails = vec![Vec::new(); mesh.rails.len()];
    for (port, network) in networks.iter().enumerate() {
        rails[mesh.ports[port].rail].extend(network.map(|it| (it, port)));
    }
    let mut found = Vec::new();
    for mut rail in rails.into_iter().filter(|it| it.len() > 2) {
        rail.sort_unstable_by_key(|(network, _)| network.prefix_len());
        let usual = rail[rail.len() / 2].0.prefix_len();
        rail.sort_unstable_by_key(|(network, _)| network.addr());
        let within = |net: IpNet| {
            let start = rail.partition_point(|it| it.0.addr() < net.network());
            &rail[start..rail.partition_point(|it| it.0.addr() <= net.broadcast())]
        };
        for &(wide, port) in rail.iter().filter(|it| it.0.prefix_len() < usual) {
            let Ok(right) = IpNet::new(wide.addr(), usual) else { continue };
            let is_beyond = |port: usize| {
                networks[port]
                    .is_some_and(|it| wide.contains(&it.addr()) && !right.contains(&it.addr()))
            };
            let paths = mesh.paths_in(Place::Port(port));
            if 2 * (within(wide).len() - within(right).len()) > mesh.listed
                && !mesh.paths_at(&paths).flat_map(|it| it.ports).any(is_beyond)
            {
                let ends = [within(wide).first(), within(wide).last()].into_iter().flatten();
                found.push((
                    port,
                    ends.map(|it| it.1).filter(|&it| is_beyond(it)).take(1).collect(),
                ));
            }
        }
    }
    found
}

/// For silent paths from ports that were never answered, if the addresses may account for that.
pub(super) fn never_joined<'s, 'a: 's>(
    mesh: &Mesh<'_>,
    place: Place,
    mut silent: impl Iterator<Item = &'s Path<'a>> + Clone,
) -> Option<Diagnosis> {
    let first = silent.clone().next()?;
    let is_explained = |path: &Path<'_>| {
        let masks_differ = match path.ports.map(|port| network(mesh, port)) {
            [Some(a), Some(b)] => a.contains(&b.addr()) != b.contains(&a.addr()),
            _ => false,
        };
        mesh.ports[path.ports[0]].state.is_some_and(|it| it.reached_rails.is_empty())
            && (path.counts.no_route || masks_differ)
    };
    silent.all(is_explained).then(|| {
        let (node, rail) = mesh.names(first.ports[0]);
        let summary = format!(
            "No peer has ever answered {rail} of {node}, and its subnet does not match theirs."
        );
        let possible = [Id::AddressUnresolved, Id::Healthy];
        let unknown = Conclusion::unknown(&possible, mesh.blameless_subject(place), summary);
        with_addresses(mesh, unknown, first.ports).next(
            "Compare the addresses and netmasks. If the port is on another network by design, take \
             it out of `mesh.interfaces` or `messaging.ports`.",
        )
    })
}

/// A port that nobody has answered, although most of its rail works. Its probes count only once its
/// node has had time to learn that.
pub(super) fn still_searching(mesh: &Mesh<'_>) -> Option<usize> {
    let mut balance = vec![0_isize; mesh.rails.len()];
    for port in &mesh.ports {
        balance[port.rail] += port.state.map_or(0, |it| if it.answered { 1 } else { -1 });
    }
    mesh.ports.iter().position(|port| {
        let node = &mesh.nodes[port.node];
        let window = own_duration(node.results.and_then(|it| it.window));
        port.state.is_some_and(|it| it.reached_rails.is_empty() && it.problem.is_empty())
            && balance[port.rail] > 0
            && node.uptime().is_some_and(|uptime| uptime < window - window / 10)
    })
}

fn has_reached_namesake(mesh: &Mesh<'_>, port: usize) -> bool {
    mesh.ports[port].state.is_some_and(|it| it.reached_rails.contains(&it.name))
}

/// Whether it works with enough peers, and no other rule has a fault to put on it.
fn looks_sound(mesh: &Mesh<'_>, port: usize) -> bool {
    let all = mesh.paths_at(&mesh.nodes[mesh.ports[port].node].paths);
    let mut own = all.filter(|it| it.ports.contains(&port));
    own.clone().map(|it| it.counts.answered_count as f64).sum::<f64>() >= MIN_ANSWERS
        && own.all(|it| it.is_open && it.state != State::Silent && !it.counts.no_route)
}

/// Each port comes with others to compare it to.
fn add(
    mesh: &Mesh<'_>,
    mut ports: Vec<(usize, Vec<usize>)>,
    (summary, next): (&str, &str),
    found: &mut Findings,
) {
    ports.retain(|&(port, _)| looks_sound(mesh, port));
    let node = |(port, _): &(usize, _)| mesh.ports[*port].node;
    ports.sort_by_key(|it| (node(it), it.0));
    let nodes = distinct(ports.iter().map(node));
    let are_many = nodes.len() > MAX_SEPARATE;
    for ports in ports.chunk_by(|a, b| are_many || node(a) == node(b)) {
        let (port, others) = &ports[0];
        let place = match ports.len() {
            _ if are_many => Place::Fabric,
            1 => Place::Port(*port),
            _ => Place::Node(mesh.ports[*port].node),
        };
        let summary = match ports.len() {
            1 => format!("The port {summary}."),
            count => format!("Each of {count} ports {summary}."),
        };
        let conclusion = Conclusion::inferred(Id::AddressUnresolved, mesh.subject(place), summary);
        let mut conclusion =
            with_addresses(mesh, conclusion, [port].into_iter().chain(others).copied());
        if are_many {
            conclusion =
                conclusion.because("", format!("they are on {}", mesh.list(nodes.clone())));
        }
        found.add(conclusion.next(next), [mesh.suspect(place, "it is apart from its subnet", 0)]);
    }
}
