use std::time::{Duration, UNIX_EPOCH};

use weft_client::time::timestamp;
use weft_proto::v1::*;

use super::{Target, diagnose, plan, steps};

/// Host 1 is `a` and host 2 is `b`. Each has RoCE on 10.0.N.0/24 for two rails N, and a management interface.
fn node(host: u8) -> NetworkFacts {
    let interface = |name: &str, rail: u8| InterfaceFacts {
        name: name.into(),
        enabled: true,
        has_link: true,
        mtu: 9000,
        hardware_address: format!("02:00:00:00:0{rail}:0{host}"),
        addresses: vec![format!("10.0.{rail}.{host}/24")],
        ..InterfaceFacts::default()
    };
    let port = |rail: u8| PortFacts {
        name: format!("mlx5_{rail}:1"),
        link_layer: LinkLayer::Ethernet.into(),
        active: true,
        has_link: true,
        has_worked: true,
        mtu: 4096,
        gids: vec![format!("::ffff:10.0.{rail}.{host}")],
        interfaces: vec![format!("eth{rail}")],
        ..PortFacts::default()
    };
    NetworkFacts {
        node: if host == 1 { "a" } else { "b" }.into(),
        time: Some(timestamp(UNIX_EPOCH + Duration::from_secs(103))),
        uptime: Some(Duration::from_secs(1000).into()),
        ports: vec![port(0), port(1)],
        interfaces: vec![interface("eth0", 0), interface("eth1", 1), interface("mgmt", 9)],
        ..NetworkFacts::default()
    }
}

fn target(address: &str, every_rail: bool) -> Target<'static> {
    Target { address: address.parse().unwrap(), routed_by: Some("mgmt"), every_rail, port: "" }
}

fn datagrams(counts: &[(u32, u32, u32)]) -> Option<DatagramTest> {
    let count =
        |&(size, sent_count, answered_count)| SizeCount { size, sent_count, answered_count };
    let round_trip = Some(Duration::from_micros(50).into());
    Some(DatagramTest { sizes: counts.iter().map(count).collect(), round_trip })
}

fn reliable(progress: ReliableProgress) -> Option<ReliableTest> {
    Some(ReliableTest { progress: progress.into(), problem: "timed out".into() })
}

fn tested(local: NetworkFacts, remote: NetworkFacts, target: Target<'_>) -> PathReport {
    let mut rails = plan(&local, Some(&remote), target);
    for rail in rails.iter_mut().filter(|rail| rail.unused.is_empty()) {
        let (near, far) = (rail.local.clone().unwrap(), rail.remote.clone().unwrap());
        let Some(theirs) = remote.interfaces.iter().find(|it| it.name == far.interface) else {
            continue;
        };
        let (interface, hardware_address) = (near.interface, theirs.hardware_address.clone());
        rail.neighbour = Some(NeighbourFacts { interface, address: far.address, hardware_address });
        rail.set_tcp(TcpOutcome::Refused);
        rail.udp = datagrams(&[(64, 300, 300), (1472, 20, 20), (8972, 100, 100)]);
        rail.datagrams = datagrams(&[(64, 300, 300), (1024, 20, 20), (4096, 100, 100)]);
        rail.reliable = reliable(ReliableProgress::LargeEchoed);
    }
    PathReport {
        start_time: Some(timestamp(UNIX_EPOCH + Duration::from_secs(100))),
        peer: "b".into(),
        address: if target.every_rail { String::new() } else { target.address.to_string() },
        contact: Some(PeerContact { known: true, answered_throughout: true, ..Default::default() }),
        local: Some(local),
        remote: Some(remote),
        rails,
    }
}

pub(crate) fn healthy() -> PathReport {
    tested(node(1), node(2), target("10.0.0.2", false))
}

fn with(change: impl FnOnce(&mut RailTest)) -> PathReport {
    let mut report = healthy();
    change(&mut report.rails[0]);
    report
}

pub(crate) fn black_hole() -> PathReport {
    with(|rail| {
        rail.udp = datagrams(&[(64, 90, 90), (1472, 4, 4), (8972, 30, 0)]);
        rail.datagrams = datagrams(&[(64, 90, 90), (1024, 4, 4), (2048, 4, 0), (4096, 30, 0)]);
        rail.reliable = reliable(ReliableProgress::SmallEchoed);
    })
}

pub(crate) fn roce_blocked() -> PathReport {
    with(|rail| {
        rail.datagrams = datagrams(&[(64, 30, 0), (4096, 10, 0)]);
        rail.reliable = reliable(ReliableProgress::Unanswered);
    })
}

/// Of `eth0`, in seconds.
pub(crate) fn outage(address: &str, age: u64, duration: Option<u64>) -> Outage {
    let seconds = |count| Duration::from_secs(count).into();
    let (age, duration) = (Some(seconds(age)), duration.map(seconds));
    Outage { interface: "eth0".into(), address: address.into(), age, duration, start_time: None }
}

fn silence(rail: &mut RailTest) {
    rail.set_tcp(TcpOutcome::Silent);
    (rail.udp, rail.datagrams) = (datagrams(&[(64, 40, 0)]), datagrams(&[(64, 40, 0)]));
    rail.reliable = reliable(ReliableProgress::Unanswered);
}

fn cut(node: &mut NetworkFacts, rail: usize) {
    (node.ports[rail].active, node.ports[rail].has_link) = (false, false);
    node.interfaces[rail].has_link = false;
}

/// The id, and the node and port of the subject.
fn verdict(report: &PathReport) -> String {
    assert!(!steps(report).is_empty());
    let Diagnosis { id, subject, next_step, .. } = diagnose(report);
    assert_eq!(next_step.is_empty(), id == "healthy");
    match subject.unwrap() {
        it if it.kind() == SubjectKind::Path => id,
        it => format!("{id} {} {}", it.node, it.port).trim().into(),
    }
}

#[test]
fn another_host_that_has_the_address_is_named_although_it_refuses_tcp() {
    let resolve_elsewhere = |rail: &mut RailTest| {
        rail.neighbour.as_mut().unwrap().hardware_address = "02:00:00:00:00:99".into();
    };
    let taken = with(|rail| {
        silence(rail);
        resolve_elsewhere(rail);
        rail.set_tcp(TcpOutcome::Refused);
    });
    assert_eq!(verdict(&taken), "address.unresolved");
    assert_eq!(verdict(&with(resolve_elsewhere)), "healthy", "a router may answer ARP for a host");
}

#[test]
fn each_fault_of_the_path_is_named() {
    assert_eq!(verdict(&healthy()), "healthy");
    assert_eq!(verdict(&roce_blocked()), "path.roce_blocked");
    assert_eq!(verdict(&with(silence)), "path.loss");
    let hole = diagnose(&black_hole());
    assert!(hole.id == "path.mtu" && hole.summary.contains("of 1024 bytes pass"), "{hole:?}");
    let lossy = with(|rail| rail.datagrams = datagrams(&[(64, 300, 285), (4096, 100, 95)]));
    assert!(diagnose(&lossy).summary.starts_with("5% of datagrams are lost"));
    let mut differing = healthy();
    differing.remote.as_mut().unwrap().ports[0].mtu = 1024;
    assert_eq!(verdict(&differing), "path.mtu");
}

#[test]
fn a_black_hole_on_the_way_back_is_found_and_one_that_spares_roce_is_no_fault() {
    let mut report = black_hole();
    report.rails[0].datagrams = healthy().rails[0].datagrams.clone();
    assert_eq!(verdict(&report), "path.mtu");
    report.rails[0].reliable = reliable(ReliableProgress::LargeEchoed);
    assert_eq!(verdict(&report), "healthy");
}

#[test]
fn heavy_loss_is_not_taken_for_a_black_hole_nor_a_stray_loss_for_a_fault() {
    let heavy = with(|rail| rail.datagrams = datagrams(&[(64, 40, 6), (4096, 12, 0)]));
    assert_eq!(verdict(&heavy), "path.loss");
    let stray = with(|rail| rail.datagrams = datagrams(&[(64, 300, 298), (4096, 100, 100)]));
    assert_eq!(verdict(&stray), "healthy");
}

#[test]
fn a_peer_that_stalls_or_dies_during_the_test_does_not_look_like_a_firewall() {
    let mut died = roce_blocked();
    died.contact.as_mut().unwrap().answered_throughout = false;
    assert_eq!(verdict(&died), "unknown");
    let mut stalled = roce_blocked();
    (stalled.rails[0].udp, stalled.rails[0].reliable) = (None, None);
    assert_eq!(verdict(&stalled), "unknown");
    let mut flapped = roce_blocked();
    flapped.remote.as_mut().unwrap().outages.push(outage("", 3, Some(2)));
    assert_eq!(verdict(&flapped), "link.down b mlx5_0:1");
}

#[test]
fn a_link_that_is_down_is_blamed_on_its_own_node_whatever_the_default_route() {
    let (mut a, mut b) = (node(1), node(2));
    cut(&mut a, 0);
    assert_eq!(
        verdict(&tested(a.clone(), b.clone(), target("10.0.0.2", false))),
        "link.down a mlx5_0:1"
    );
    cut(&mut b, 0);
    assert_eq!(
        verdict(&tested(node(1), b.clone(), target("10.0.9.2", true))),
        "link.down b mlx5_0:1"
    );
    assert_eq!(verdict(&tested(a.clone(), b.clone(), target("10.0.9.2", true))), "link.down");
    b.interfaces[0].enabled = false;
    assert_eq!(verdict(&tested(a, b, target("10.0.9.2", true))), "link.down b mlx5_0:1");
}

#[test]
fn ports_that_are_unused_by_design_are_no_fault() {
    let mut uncabled = node(2);
    cut(&mut uncabled, 1);
    uncabled.ports[1].has_worked = false;
    let mut unaddressed = node(2);
    unaddressed.interfaces[1].addresses.clear();
    let mut smaller = node(2);
    smaller.ports.pop();
    for b in [uncabled, unaddressed, smaller] {
        let report = tested(node(1), b, target("10.0.9.2", true));
        assert_eq!(verdict(&report), "healthy");
        assert!(report.rails[0].unused.is_empty() && !report.rails[1].unused.is_empty());
    }
}

#[test]
fn an_address_that_was_removed_is_named_by_itself_or_among_every_rail() {
    let mut b = node(2);
    b.interfaces[0].addresses.clear();
    b.outages.push(outage("10.0.0.2/24", 30, None));
    for target in [target("10.0.0.2", false), target("10.0.9.2", true)] {
        assert_eq!(verdict(&tested(node(1), b.clone(), target)), "address.changed b mlx5_0:1");
    }
    // A node that has been given another address is well.
    b.interfaces[0].addresses.push("10.0.0.7/24".into());
    assert_eq!(verdict(&tested(node(1), b, target("10.0.9.2", true))), "healthy");
}

#[test]
fn rails_pair_by_subnet_where_the_names_differ() {
    let mut b = node(2);
    (b.ports[0].name, b.ports[1].name) = ("mlx5_1:1".into(), "mlx5_0:1".into());
    let rails = plan(&node(1), Some(&b), target("10.0.9.2", true));
    assert_eq!(rails[0].remote.as_ref().unwrap().address, "10.0.0.2");
}

#[test]
fn a_wrong_answer_to_arp_is_flux_only_if_it_is_from_the_peers_own_port_in_that_subnet() {
    let share_a_subnet = |node: &mut Option<NetworkFacts>| {
        node.as_mut().unwrap().interfaces[1].addresses = vec!["10.0.0.99/24".into()];
    };
    let answered_by = |address: &str| {
        with(|rail| {
            silence(rail);
            rail.neighbour.as_mut().unwrap().hardware_address = address.into();
        })
    };
    assert_eq!(verdict(&answered_by("02:ff:ff:ff:ff:ff")), "address.unresolved");
    assert_eq!(verdict(&answered_by("")), "address.unresolved");
    let mut theirs = answered_by("02:00:00:00:01:02");
    // Its cables may be swapped.
    assert_eq!(verdict(&theirs), "address.unresolved b mlx5_0:1");
    share_a_subnet(&mut theirs.remote);
    assert_eq!(verdict(&theirs), "host.arp_flux b mlx5_0:1");

    let mut own = healthy();
    share_a_subnet(&mut own.local);
    own.remote.as_mut().unwrap().neighbours.push(NeighbourFacts {
        interface: "eth0".into(),
        address: "10.0.0.1".into(),
        hardware_address: "02:00:00:00:01:01".into(),
    });
    assert_eq!(verdict(&own), "host.arp_flux a mlx5_0:1");
}

#[test]
fn a_rail_is_slow_only_beside_a_quick_one() {
    let mut report = tested(node(1), node(2), target("10.0.9.2", true));
    for (rail, expected) in [(1, "path.slow"), (0, "healthy")] {
        let test = report.rails[rail].datagrams.as_mut().unwrap();
        test.round_trip = Some(Duration::from_millis(50).into());
        assert_eq!(verdict(&report), expected);
    }
}

#[test]
fn a_peer_that_cannot_be_asked_is_judged_by_what_its_host_does() {
    let unasked = |tcp: TcpOutcome, change: fn(&mut PeerContact)| {
        let mut report = with(|rail| {
            (rail.udp, rail.datagrams, rail.reliable, rail.tcp) = (None, None, None, tcp.into());
        });
        let mut contact = PeerContact { known: true, tcp: tcp.into(), ..Default::default() };
        change(&mut contact);
        (report.remote, report.contact) = (None, Some(contact));
        verdict(&report)
    };
    assert_eq!(unasked(TcpOutcome::Refused, |_| ()), "peer.not_listening b");
    assert_eq!(unasked(TcpOutcome::Refused, |it| it.known = false), "unknown");
    assert_eq!(unasked(TcpOutcome::Connected, |_| ()), "peer.not_receiving b");
    assert_eq!(unasked(TcpOutcome::Connected, |it| it.heard = true), "unknown");
    assert_eq!(unasked(TcpOutcome::Connected, |it| it.wrong_key = true), "peer.wrong_key");
    assert_eq!(unasked(TcpOutcome::Silent, |_| ()), "peer.unreachable");
    assert_eq!(unasked(TcpOutcome::Silent, |it| it.heard = true), "unknown");
    assert_eq!(
        unasked(TcpOutcome::Silent, |it| it.answering_peers.push("c".into())),
        "peer.unreachable b"
    );
}

#[test]
fn a_node_that_cannot_read_its_own_links_blames_neither_a_route_nor_its_peer() {
    let mut report = tested(node(1), node(2), target("10.0.0.2", false));
    report.rails[0].route_problem = "Network is unreachable".into();
    (report.local, report.remote) = (Some(NetworkFacts::default()), None);
    assert_eq!(diagnose(&report).possible_causes, ["host.error"]);
}

#[test]
fn a_rail_without_a_link_and_a_management_interface_are_not_usable_ends() {
    let mut facts = node(1);
    (facts.ports[0].has_link, facts.ports[0].active, facts.interfaces[0].has_link) =
        (false, false, false);
    facts.interfaces[1].addresses.insert(0, "fd00::1/64".into());
    let ends = super::usable_ends(&facts);
    assert_eq!(Vec::from_iter(ends.iter().map(|it| &*it.address)), ["10.0.1.1"]);
}

#[test]
fn a_rail_that_has_gone_from_either_node_is_never_healthy() {
    let every = target("10.0.9.2", true);
    let without = |host| {
        let mut facts = node(host);
        let name = "mlx5_1:1".into();
        facts.ports[1] = PortFacts { name, has_worked: true, missing: true, ..Default::default() };
        facts.interfaces.remove(1);
        facts
    };
    assert_eq!(verdict(&tested(node(1), without(2), every)), "device.removed b mlx5_1:1");
    assert_eq!(verdict(&tested(without(1), node(2), every)), "device.removed a mlx5_1:1");
    assert_eq!(verdict(&tested(node(1), without(2), target("10.0.0.2", false))), "healthy");

    let mut shifted = without(2);
    shifted.ports[1].name = "port at 0000:01:00.0".into();
    assert_eq!(verdict(&tested(node(1), shifted, every)), "device.removed b port at 0000:01:00.0");

    // A software device leaves no record.
    let bare = |host| NetworkFacts { ports: Vec::new(), ..node(host) };
    assert_eq!(verdict(&tested(node(1), bare(2), every)), "unknown");
    assert_eq!(verdict(&tested(bare(1), node(2), every)), "unknown");
    assert_eq!(verdict(&tested(bare(1), bare(2), every)), "healthy");

    let (mut a, mut b) = (bare(1), bare(2));
    [&mut a, &mut b]
        .into_iter()
        .flat_map(|it| &mut it.interfaces[..2])
        .for_each(|it| it.probed = true);
    let name = "eth1".into();
    b.interfaces[1] = InterfaceFacts { name, probed: true, missing: true, ..Default::default() };
    assert_eq!(verdict(&tested(a.clone(), b.clone(), every)), "device.missing b eth1");

    // One list of interfaces serves nodes that name them differently.
    let absent = |name: &str| InterfaceFacts { name: name.into(), ..b.interfaces[1].clone() };
    let (ens1, ens2) = (absent("ens1"), absent("ens2"));
    a.interfaces.extend([ens1, ens2.clone()]);
    let renamed =
        InterfaceFacts { name: "ens1".into(), probed: true, ..node(2).interfaces.remove(1) };
    b.interfaces.extend([renamed, ens2]);
    assert_eq!(verdict(&tested(a.clone(), b.clone(), every)), "healthy");
    let routed = b.interfaces.iter_mut().find(|it| it.name == "ens1").unwrap();
    routed.addresses = vec!["10.0.7.2/24".into()];
    assert_eq!(verdict(&tested(a.clone(), b.clone(), every)), "healthy");

    // That excuses none that a node has had.
    b.interfaces[1].removed = true;
    a.interfaces.iter_mut().filter(|it| it.name == "ens1").for_each(|it| it.removed = true);
    assert_eq!(verdict(&tested(a, b, every)), "device.missing b eth1");
}

#[test]
fn silent_tcp_leaves_a_path_in_doubt_unless_a_reliable_connection_worked() {
    let mut report = with(|rail| rail.set_tcp(TcpOutcome::Silent));
    assert_eq!(verdict(&report), "healthy");
    report.rails[0].reliable = reliable(ReliableProgress::Unspecified);
    assert_eq!(verdict(&report), "unknown");
}

#[test]
fn a_failed_queue_pair_1_is_not_taken_for_a_firewall() {
    let mut report = roce_blocked();
    report.local.as_mut().unwrap().ports[0].management_failed = true;
    assert_eq!(verdict(&report), "host.error a mlx5_0:1");
}
