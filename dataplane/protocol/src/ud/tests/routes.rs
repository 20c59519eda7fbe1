use super::*;

const FIRST: RailId = RailId(1);
const SECOND_RAIL: RailId = RailId(2);

fn sizes_around_each_boundary_arrive(network: &mut Network) {
    let overheads = [0, packet::DATA_HEADER_LEN, packet::DATA_HEADER_LEN + frame::REQUEST_LEN];
    for boundary in [1024, 2048, 4096, 32 << 10] {
        for length in overheads.iter().flat_map(|less| boundary - less - 1..=boundary - less + 1) {
            assert_eq!(network.deliver(0, 1, length), verbs(FIRST));
            assert_eq!(network.deliver(1, 0, length), verbs(FIRST));
        }
    }
}

#[test]
fn both_sides_use_the_smaller_mtu() {
    let mut network = stopped(2, 1);
    network.hosts[0].rails[0].mtu = 1024;
    let mut network = network.started();
    network.filter = Box::new(|datagram| {
        assert!(datagram.bytes.len() <= 1024);
        true
    });
    sizes_around_each_boundary_arrive(&mut network);
    assert_eq!(network.session(1, 0).paths[0].negotiated_mtu, 1024);
}

#[test]
fn a_link_that_drops_large_packets_is_named_and_used_for_smaller_ones() {
    for (limit, mtu, from_the_start) in [(3000, 2048, true), (1100, 1024, false), (700, 512, true)]
    {
        let mut network = running(2, 1);
        if !from_the_start {
            network.deliver(0, 1, 100_000);
            assert_eq!(network.session(0, 1).paths[0].mtu, 4096);
        }
        network.filter = Box::new(move |datagram| datagram.bytes.len() <= limit);
        sizes_around_each_boundary_arrive(&mut network);
        network.run(8 * SECOND);
        let path = network.session(0, 1).paths.remove(0);
        assert_eq!((path.black_hole, path.mtu, path.negotiated_mtu), (true, mtu, 4096));
        let named = PeerChange::BlackHole(path);
        assert_eq!(network.changes(0).into_iter().filter(|change| *change == named).count(), 1);

        network.filter = Box::new(|_| true);
        network.deliver(0, 1, 0);
        network.run(3 * SECOND);
        let path = network.session(0, 1).paths.remove(0);
        assert_eq!((path.black_hole, path.mtu), (false, 4096));
    }
}

#[test]
fn a_transfer_moves_down_the_rails_to_the_stream_and_back() {
    let mut network = running(2, 2);
    network.link.service = MILLI / 10;
    let ids: Vec<_> = (0..40).map(|tag| network.send(0, 1, tag, 500_000)).collect();
    let routes = [verbs(FIRST), verbs(SECOND_RAIL), Route::Udp, Route::Stream];
    let mut blocked = Vec::new();
    for (step, rail) in [FIRST, SECOND_RAIL, UDP].into_iter().enumerate() {
        assert_eq!(network.outcome(0, ids[10 * step + 5]).unwrap().route, routes[step]);
        blocked.push(rail);
        let blocked = blocked.clone();
        network.filter = Box::new(move |datagram| !blocked.contains(&datagram.rail));
    }
    assert_eq!(network.outcome(0, ids[39]), Ok(Delivery { route: Route::Stream }));
    assert_eq!(network.take_tags(1), (0..40).collect::<Vec<_>>());
    assert!(network.session(0, 1).is_fallback);
    let is_silence = |event: &Event| matches!(event, Event::Silent { rail: FIRST, .. });
    assert!(network.hosts[0].events.iter().any(is_silence));

    network.filter = Box::new(|_| true);
    network.run(3 * SECOND);
    assert_eq!(network.deliver(0, 1, 100_000), verbs(FIRST));
    assert!(!network.session(0, 1).is_fallback);
    network.assert_comes_to_rest();
}

#[test]
fn a_stream_that_is_cut_is_dialled_again_and_loses_nothing() {
    let mut network = running(2, 0);
    network.filter = Box::new(|_| false);
    let ids: Vec<_> = (0..20).map(|tag| network.send(0, 1, tag, 3 << 20)).collect();
    for id in ids {
        assert_eq!(network.outcome(0, id), Ok(Delivery { route: Route::Stream }));
        network.cut_streams();
    }
    assert_eq!(network.take_tags(1), (0..20).collect::<Vec<_>>());
    network.assert_comes_to_rest();
}

#[test]
fn nodes_that_all_dial_each_other_at_once_keep_one_link_for_each_pair() {
    const HOSTS: usize = 8;
    let mut network = running(HOSTS, 0);
    network.filter = Box::new(|_| false);
    let pairs = (0..HOSTS).flat_map(|from| (0..HOSTS).map(move |to| (from, to)));
    for (from, to) in pairs.filter(|(from, to)| from != to) {
        (0..3).for_each(|tag| _ = network.send(from, to, 10 * from as u64 + tag, 3000));
    }
    network.run(5 * SECOND);
    for host in 0..HOSTS {
        let status = network.engine(host).status();
        assert_eq!((status.persistent_streams, status.temporary_streams), (HOSTS - 1, 0));
        assert_eq!(status.counters.messages_delivered, 3 * (HOSTS as u64 - 1));
        assert_eq!(status.counters.dials, 2 * (HOSTS as u64 - 1), "each dials both protocols once");
        let mut tags = network.take_tags(host);
        tags.sort_by_key(|tag| tag / 10);
        assert!(tags.len() == 3 * (HOSTS - 1) && tags.is_sorted_by(|a, b| a < b), "{tags:?}");
    }
}

#[test]
fn a_peer_or_a_ping_can_be_given_a_port() {
    let mut network = stopped(2, 3);
    // The ports are paired by address, whatever their numbers and order.
    network.hosts[1].rails.reverse();
    for rail in network.hosts[1].rails.iter_mut().filter(|rail| rail.id != UDP) {
        rail.id.0 = 4 - rail.id.0;
    }
    let mut network = network.started();
    let port = Some("sim2:1".parse().unwrap());
    network.call(0, |engine, now| engine.add_peer(now, &name(1), address(1), port)).unwrap();
    assert_eq!(network.deliver(0, 1, 10), verbs(SECOND_RAIL));
    network.filter = Box::new(|datagram| (datagram.to, datagram.rail) != (1, RailId(3)));
    assert_eq!(network.ping(0, 1, Some(RailId(3)), true).unwrap().route, verbs(RailId(3)));
    assert_eq!(network.ping(0, 1, Some(FIRST), false), Err(Failure::TimedOut(Stall::NoAnswer)));
}

#[test]
fn a_rail_that_comes_back_with_another_queue_pair_is_used_again() {
    let mut network = running(2, 1);
    assert_eq!(network.deliver(0, 1, 10), verbs(FIRST));
    network.run(MINUTE);
    let RailAddress::Roce { qp, .. } = &mut network.hosts[1].rails[0].address else { panic!() };
    qp.0 += 1;
    network.apply_rails(1);
    network.deliver(0, 1, 10);
    network.run(SECOND);
    assert_eq!(network.deliver(0, 1, 10), verbs(FIRST));
    assert_eq!(network.peer(0, 1).last_error, None);
}

#[test]
fn nodes_with_no_kind_of_rail_in_common_use_the_stream() {
    let mut network = stopped(2, 1);
    network.hosts[0].rails.remove(0);
    network.hosts[1].rails.remove(1);
    let (began, mut network) = (network.now, network.started());
    assert_eq!(network.deliver(0, 1, 100_000), Route::Stream);
    assert!(network.now - began < MILLI);
    assert_eq!(network.ping(1, 0, Some(FIRST), false), Err(Failure::NoPath));
    network.cut_streams();
    assert_eq!(network.ping(1, 0, None, false).unwrap().route, Route::Stream);
}

#[test]
fn a_stream_that_dies_unnoticed_is_replaced_whichever_node_needs_it() {
    for (from, to) in [(0, 1), (1, 0)] {
        let mut network = running(2, 0);
        network.filter = Box::new(|_| false);
        network.deliver(0, 1, 10);
        network.deliver(1, 0, 10);
        network.run(MINUTE);
        network.strand_streams();
        assert_eq!(network.deliver(from, to, 10), Route::Stream);
        network.assert_comes_to_rest();
    }
}

#[test]
fn duplicated_answers_to_probes_do_not_make_a_black_hole_of_a_few_losses() {
    let mut network = running(2, 0);
    network.link.duplication = 1.0;
    let mut losses = 0..3;
    network.filter = Box::new(move |datagram| {
        datagram.from == 1 || datagram.bytes.len() < 1472 || losses.next().is_none()
    });
    network.deliver(0, 1, 10);
    network.run(5 * SECOND);
    let changes = network.changes(0);
    assert!(matches!(changes[..], [PeerChange::Met { .. }]), "{changes:?}");
}

#[test]
fn udp_rails_of_different_families_make_no_path() {
    let mut network = stopped(2, 0);
    network.hosts[1].rails[0].address = RailAddress::Udp("[2001:db8::1]:7461".parse().unwrap());
    let (began, mut network) = (network.now, network.started());
    assert_eq!(network.deliver(0, 1, 10), Route::Stream);
    assert!(network.now - began < MILLI);
}

#[test]
fn plain_loss_moves_no_route_and_names_no_black_hole() {
    for seed in 0..100 {
        let mut network = Network::new(Instant::now(), seed, 2, (seed % 2) as u8).started();
        network.link.loss = 0.1;
        network.link.duplication = 0.05;
        network.link.delay = [MILLI / 50, MILLI, 10 * MILLI][seed as usize % 3];
        network.link.jitter = network.link.delay;
        for length in [10, 200_000, 10, 5000].repeat(5) {
            network.deliver(0, 1, length);
            network.run(100 * MILLI);
        }
        let changes = [network.changes(0), network.changes(1)].concat();
        assert!(
            matches!(changes[..], [PeerChange::Met { .. }, PeerChange::Met { .. }]),
            "{changes:?}"
        );
    }
}
