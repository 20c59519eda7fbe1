//! Which of this node's rails to test against which of the peer's.

use std::net::IpAddr;

use weft_proto::v1::{LinkLayer, NetworkFacts, RailEnd, RailTest};

use super::End;

/// What a test is about.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    /// The address that could not be reached, or else that of the peer's messaging.
    pub address: IpAddr,
    /// The interface by which the kernel routes to it.
    pub routed_by: Option<&'a str>,
    /// Whether to test every rail, and not only the way to `address`.
    pub every_rail: bool,
    /// The only local rail to test. Empty for any.
    pub port: &'a str,
}

/// The rails with their ends, and no results yet.
pub fn plan(
    local: &NetworkFacts,
    remote: Option<&NetworkFacts>,
    target: Target<'_>,
) -> Vec<RailTest> {
    let mut own = rails(local);
    own.retain(|ends| target.port.is_empty() || ends.iter().any(|it| is_named(it, target.port)));
    if let Some(remote) = remote.filter(|_| target.every_rail) {
        let theirs: Vec<_> = rails(remote).into_iter().flatten().collect();
        let mut tests: Vec<_> = own.iter().map(|ends| pair(ends, &theirs, target)).collect();
        excuse_missing_interfaces(&mut tests, local, remote);
        if !target.port.is_empty() || tests.iter().any(|test| test.unused.is_empty()) {
            return tests;
        }
        return tests.into_iter().chain([to_address(local, Some(remote), &[], target)]).collect();
    }
    // Without the peer's word, a named port has nothing to be tested against.
    let named = !target.port.is_empty() && !target.every_rail;
    let named = own.first().filter(|_| named).map_or(&[][..], Vec::as_slice);
    vec![to_address(local, remote, named, target)]
}

/// This node needs no interface whose far end another one reaches. One that was never there is also
/// excused if the peer lacks it too, or if each has one that the other lacks, under another name.
fn excuse_missing_interfaces(tests: &mut [RailTest], local: &NetworkFacts, remote: &NetworkFacts) {
    let near = |test: &RailTest| End::new(Some(local), test.local.as_ref());
    let far = |test: &RailTest| End::new(Some(remote), test.remote.as_ref());
    let present = tests.iter().filter(|test| !near(test).is_missing());
    let reached: Vec<_> = present.map(|test| far(test).rail()).collect();
    let lacks = |end: End<'_>| end.is_missing() && end.port.is_none();
    let never_had = |end: End<'_>| lacks(end) && end.interface.is_some_and(|it| !it.removed);
    let are_unlike = tests.iter().any(|it| never_had(near(it)) && !far(it).is_missing())
        && tests.iter().any(|it| never_had(far(it)) && !near(it).is_missing());
    for test in tests {
        let is_spare = lacks(near(test)) && reached.contains(&far(test).rail());
        if is_spare || never_had(near(test)) && (never_had(far(test)) || are_unlike) {
            test.unused = format!("{} has no such interface", local.node);
        } else if never_had(far(test)) && are_unlike && !lacks(near(test)) {
            test.unused = format!("{} has no such interface", remote.node);
        }
    }
}

/// An end of each rail that has a link and an address. IPv4 is preferred.
pub fn usable_ends(facts: &NetworkFacts) -> Vec<RailEnd> {
    let is_usable = |end: &End<'_>| {
        end.has_link() && end.network().is_some() && end.port.is_none_or(|it| it.active)
    };
    let best = |ends: Vec<End<'_>>| {
        let usable = ends.into_iter().filter(is_usable);
        Some(usable.min_by_key(|end| end.address.is_some_and(|ip| ip.is_ipv6()))?.to_proto())
    };
    rails(facts).into_iter().filter_map(best).collect()
}

fn is_named(end: &End<'_>, name: &str) -> bool {
    end.rail() == name || end.interface.is_some_and(|it| it.name == name)
}

/// Each rail, with its possible ends in the order of preference.
fn rails(facts: &NetworkFacts) -> Vec<Vec<End<'_>>> {
    let ports = facts.ports.iter().map(|port| End::of_port(facts, port).collect());
    let probed = facts.interfaces.iter().filter(|it| it.probed).filter_map(|interface| {
        let bare = Some(End::on(facts, interface, None)).filter(|end| end.port.is_none())?;
        Some(End::of_interface(facts, interface).chain([bare]).collect())
    });
    ports.chain(probed).collect()
}

/// Nodes are cabled alike, so the peer's rail of the same name is preferred, unless addresses
/// show another one to be on this rail's subnet and that one not.
fn pair(own: &[End<'_>], theirs: &[End<'_>], target: Target<'_>) -> RailTest {
    let has_address =
        |end: &End<'_>| theirs.iter().any(|it| it.rail() == end.rail() && it.address.is_some());
    let rank = |(near, far): &(&End<'_>, &End<'_>)| {
        let is_namesake = near.rail() == far.rail();
        let is_near = far.address.is_some_and(|ip| near.is_near(ip));
        let is_family = near.address.zip(far.address).map(|(a, b)| a.is_ipv4() == b.is_ipv4());
        let is_missing = near.is_missing() || far.is_missing();
        let is_alike = is_missing || near.layer() == far.layer() && is_family != Some(false);
        let is_live = near.network().is_some() && far.network().is_some();
        // Unlike nodes may share one list of interfaces, and each have only some of them.
        let is_absent = is_missing && near.port.or(far.port).is_none();
        let is_first = is_namesake && !is_absent && (is_near || !has_address(far));
        let is_ipv4 = near.address.is_some_and(|ip| ip.is_ipv4());
        let addresses = [near, far].iter().filter(|end| end.address.is_some()).count();
        (is_alike && (is_near || is_namesake))
            .then_some((is_first, is_near, is_live, addresses, is_ipv4))
    };
    let pairs = own.iter().flat_map(|near| theirs.iter().map(move |far| (near, far)));
    // The last of equals is the greatest, and the first is wanted.
    let best = pairs.rev().filter_map(|pair| Some((rank(&pair)?, pair))).max_by_key(|it| it.0);
    let Some((_, (near, far))) = best else {
        let unused = "the peer has no rail of its name, or on its subnet".into();
        return RailTest {
            local: own.first().map(|it| it.to_proto()),
            unused,
            ..Default::default()
        };
    };
    let is_idle = |end: &&&End<'_>| {
        let has_no_address = end.address.is_none() && end.layer() != Some(LinkLayer::Infiniband);
        !end.is_in_use() || has_no_address && end.has_link()
    };
    let unused = match [near, far].iter().find(is_idle).filter(|_| target.port.is_empty()) {
        Some(end) if end.is_in_use() => format!("{} on {} has no address", end.rail(), end.node()),
        Some(end) => format!("{} on {} has never worked", end.rail(), end.node()),
        None => String::new(),
    };
    let (local, remote) = (Some(near.to_proto()), Some(far.to_proto()));
    RailTest { local, remote, unused, ..RailTest::default() }
}

/// The way to one address. It starts at one of `named`, if there are any.
fn to_address(
    local: &NetworkFacts,
    remote: Option<&NetworkFacts>,
    named: &[End<'_>],
    Target { address, routed_by, .. }: Target<'_>,
) -> RailTest {
    let far = remote.and_then(|facts| End::at(facts, address));
    let ip = far.map_or(Some(address), |far| far.address);
    let all = local.interfaces.iter().flat_map(|interface| End::of_interface(local, interface));
    let bare = local.ports.iter().filter_map(|port| End::of_port(local, port).last());
    let own: Vec<_> = if named.is_empty() { all.chain(bare).collect() } else { named.into() };
    // The route to a subnet goes with its link, and a default route then takes its place.
    let rank = |near: &&End<'_>| {
        let is_near = ip.is_some_and(|ip| near.is_near(ip));
        let is_family = near.address.map(|it| it.is_ipv4()) == ip.map(|it| it.is_ipv4());
        let is_routed = is_family && near.interface.is_some_and(|it| Some(&*it.name) == routed_by);
        let is_namesake = near.is_rail() && far.is_some_and(|far| far.rail() == near.rail());
        (is_near || is_routed || is_namesake || !named.is_empty()).then_some((
            is_near,
            is_family,
            is_routed,
            is_namesake,
        ))
    };
    let near = own.iter().rev().filter(|it| rank(it).is_some()).max_by_key(rank);
    let unknown = RailEnd { address: address.to_string(), ..RailEnd::default() };
    RailTest {
        local: Some(near.map(|it| it.to_proto()).unwrap_or_default()),
        remote: Some(far.map_or(unknown, End::to_proto)),
        ..RailTest::default()
    }
}
