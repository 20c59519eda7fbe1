//! The mesh tells black holes, delay, stalls and departures from loss.

use std::{cell::Cell, rc::Rc};

use super::{mesh::mesh, *};

impl Network {
    fn causes(&self, host: usize) -> Vec<UnreachableCause> {
        self.report(host).unreachable.iter().map(|peer| peer.cause).collect()
    }

    fn passing_size(&self) -> Option<u16> {
        self.report(0).paths[0].passing_size
    }

    fn stop_in_order(&mut self, host: usize) {
        self.call(host, Engine::stop);
        self.kill(host);
    }

    fn assert_no_loss(&self) {
        for host in (0..self.hosts.len()).filter(|&host| self.is_running(host)) {
            let report = self.report(host);
            let lost = |rail: &RailReport| rail.tally.lost() + rail.tally.full_size_lost;
            assert!(report.rails.iter().all(|rail| lost(rail) == 0), "{host}: {report:?}");
            assert!(self.causes(host).iter().all(|cause| !cause.is_fault()), "{host}: {report:?}");
        }
    }
}

fn settled(hosts: usize, ports: u8) -> Network {
    let mut network = mesh(stopped(hosts, ports));
    network.run(10 * SECOND);
    network
}

#[test]
fn one_probe_in_eight_has_the_smaller_mtu_and_there_are_no_more_probes_for_that() {
    let mut network = stopped(2, 1);
    network.hosts.iter_mut().for_each(|host| host.keys = keyring(&[1]));
    network.hosts[1].rails[0].mtu = 2048;
    let mut network = mesh(network);
    network.run(20 * SECOND);
    let counts = Rc::new(Cell::new((0, 0)));
    let counter = counts.clone();
    network.filter = Box::new(move |it| {
        let (all, full) = counter.get();
        counter.set((all + 1, full + usize::from(it.bytes.len() == 2048)));
        true
    });
    network.run(16 * SECOND);
    // Each node's probes, and the replies.
    assert_eq!(counts.get(), (4 * 80, 4 * 10));
    let path = network.report(0).paths.remove(0);
    assert_eq!((path.full_size, path.passing_size, path.tally.full_size_lost), (2048, None, 0));
    assert!(path.tally.full_size_answered >= 20);
}

#[test]
fn a_black_hole_in_either_direction_is_measured_followed_and_no_loss() {
    for sender in [0, 1] {
        let mut network = settled(2, 1);
        for (longest, seconds) in [(1448, 12), (3000, 20), (300, 35)] {
            network.filter = Box::new(move |it| it.from != sender || it.bytes.len() <= longest);
            network.run(seconds * SECOND);
            assert_eq!(network.passing_size(), Some(longest as u16));
        }
        let tally = network.tally(0);
        assert!(tally.lost() == 0 && tally.full_size_lost > 10, "{tally:?}");
        network.filter = Box::new(|_| true);
        network.run(4 * SECOND);
        assert_eq!(network.passing_size(), None);
    }
}

#[test]
fn random_loss_and_a_dead_link_are_no_black_hole_and_hide_none() {
    for loss in [0.02, 0.1, 0.3, 1.0] {
        let mut network = settled(2, 1);
        network.link.loss = loss;
        for _ in 0..500 {
            network.run(SECOND);
            assert_eq!(network.passing_size(), None, "{loss}");
        }
    }
    let mut network = settled(2, 1);
    network.link.loss = 0.03;
    network.filter = Box::new(|it| it.bytes.len() <= 1448);
    assert!(network.run_until(MINUTE, |it| it.passing_size() == Some(1448)));
}

#[test]
fn the_recent_round_trip_follows_a_slow_link_within_seconds() {
    let mut network = settled(2, 1);
    let recent = |network: &Network| network.report(0).paths[0].recent_round_trip.unwrap();
    network.slow_host = Some((1, 25 * MILLI));
    network.run(SECOND);
    assert!(recent(&network) < MILLI);
    network.run(2 * SECOND);
    assert!((50 * MILLI..51 * MILLI).contains(&recent(&network)));
}

#[test]
fn a_node_that_is_stopped_loses_no_probe_and_nor_do_its_peers() {
    // Some of these begin as a turn ends.
    for (before, seconds) in (0..12).zip([2, 4, 5, 9, 20, 40].into_iter().cycle()) {
        let mut network = settled(11, 1);
        network.run(before * 2900 * MILLI);
        network.pause(1, seconds * SECOND, 16);
        network.run(seconds * SECOND - MILLI);
        let seen = (0..11).flat_map(|host| network.causes(host));
        assert_eq!(seen.count() > 0, seconds > 6, "{seconds}");
        network.assert_no_loss();
        network.run(15 * SECOND);
        network.assert_no_loss();
        assert!(network.report(1).stall_time >= seconds * SECOND - 200 * MILLI);
        assert_eq!(network.report(0).stall_time, Duration::ZERO);
        assert!((0..11).any(|host| network.report(host).rails[0].tally.stalled > 0));
    }
}

#[test]
fn a_starved_node_loses_no_probe_although_its_queue_overflows_and_later_loss_counts() {
    let mut network = settled(4, 1);
    for _ in 0..200 {
        network.pause(1, 399 * MILLI, 1);
        network.run(400 * MILLI);
        network.assert_no_loss();
    }
    let report = network.report(1);
    assert!(report.stall_time > 20 * SECOND, "{report:?}");
    assert!([0, 2, 3].iter().any(|&host| network.report(host).rails[0].tally.stalled > 100));
    assert!(report.paths.iter().all(|path| path.passing_size.is_none()));
    network.run(15 * SECOND);
    network.assert_no_loss();
    network.link.loss = 0.1;
    network.run(15 * SECOND);
    assert!(network.report(1).rails[0].tally.lost() > 10);
}

#[test]
fn a_rolling_restart_loses_nothing_even_where_the_goodbye_has_a_bad_rail() {
    let mut network = settled(5, 1);
    network.filter = Box::new(|it| it.rail == UDP || it.bytes[1] != 6);
    for host in 0..5 {
        network.stop_in_order(host);
        network.run(8 * SECOND);
        network.assert_no_loss();
        assert_eq!(network.causes((host + 1) % 5), [UnreachableCause::Left]);
        network.restart(host);
        network.run(6 * SECOND);
    }
    network.assert_nothing_was_ever_lost();
}

#[test]
fn a_departure_excuses_twenty_minutes_and_no_later_crash() {
    let mut network = settled(2, 1);
    network.stop_in_order(1);
    network.drops_dials = true;
    network.run(19 * MINUTE);
    assert_eq!(network.causes(0), [UnreachableCause::Left]);
    assert_eq!(
        network.report(0).unreachable[0].last_heard.map(|it| (network.now - it).as_secs()),
        Some(19 * 60 - 1)
    );
    network.run(2 * MINUTE);
    assert_eq!(network.causes(0), [UnreachableCause::Silent]);

    let mut network = settled(2, 1);
    network.stop_in_order(1);
    network.run(SECOND);
    network.restart(1);
    network.run(5 * SECOND);
    network.kill(1);
    network.run(5 * SECOND);
    assert_eq!(network.causes(0), [UnreachableCause::NotListening]);
}

#[test]
fn a_goodbye_is_not_reported_of_a_later_run_however_short() {
    for life in (0..3000).step_by(100).map(|it| it * SECOND / 1000) {
        let mut network = settled(2, 1);
        let first = network.engine(1).epoch();
        network.stop_in_order(1);
        network.run(5 * SECOND);
        network.restart(1);
        network.run(life);
        network.kill(1);
        for _ in 0..10 {
            for peer in network.report(0).unreachable {
                assert_eq!(peer.cause == UnreachableCause::Left, peer.epoch == Some(first));
            }
            network.run(SECOND / 2);
        }
    }
}

#[test]
fn a_peer_that_has_left_is_known_by_its_address_at_its_first_turn() {
    let mut network = running(2, 0);
    network.call(0, |engine, now| engine.set_mesh(now, Some(MeshConfig::new(Vec::new()))));
    network.join_mesh(1);
    network.run(5 * SECOND);
    network.stop_in_order(1);
    network.run(SECOND);
    network.join_mesh(0);
    network.run(2 * SECOND);
    let peer = network.report(0).unreachable.remove(0);
    assert_eq!((peer.cause, peer.name), (UnreachableCause::Left, Some(name(1).into())));
}

#[test]
fn a_peer_that_the_mesh_cannot_reach_is_lost_until_it_is_heard() {
    let states = |network: &Network| Vec::from_iter(network.engine(0).peers("").map(|it| it.state));
    let mut network = settled(3, 1);
    network.kill(1);
    network.run(4 * SECOND);
    assert_eq!(states(&network), [PeerState::Lost, PeerState::Connected]);
    network.restart(1);
    network.run(2 * SECOND);
    assert_eq!(states(&network), [PeerState::Connected; 2]);

    // More peers than one node probes at a time.
    let mut network = settled(14, 1);
    network.run(2 * MINUTE);
    (network.drops_dials, network.link.loss) = (true, 1.0);
    network.run(10 * SECOND);
    assert_eq!(states(&network), [PeerState::Lost; 13]);
    (network.drops_dials, network.link.loss) = (false, 0.0);
    network.run(MINUTE);
    assert_eq!(states(&network), [PeerState::Connected; 13]);
}

#[test]
fn a_silent_path_says_whether_the_host_answers_and_whether_on_that_rail() {
    for (has_streams, routes_ports) in [(true, true), (true, false), (false, false)] {
        let mut network = settled(2, 1);
        let probing = |network: &Network| network.report(0).paths[0].probing.unwrap();
        assert!(!probing(&network).host_answers);
        (network.drops_dials, network.routes_ports) = (!has_streams, routes_ports);
        network.link.loss = 1.0;
        network.run(3 * SECOND);
        let Probing { unanswered, host_answers, host_answers_on_rail, .. } = probing(&network);
        assert_eq!((host_answers, host_answers_on_rail), (has_streams, routes_ports));
        assert!(unanswered >= 13, "{unanswered}");
    }
}

#[test]
fn a_peers_rail_is_known_by_its_name() {
    let mut network = stopped(2, 1);
    network.hosts[1].rails[0].port = Some("mlx5_7:2".parse().unwrap());
    let mut network = mesh(network);
    network.run(5 * SECOND);
    let report = network.report(0);
    assert_eq!(report.rail_names[&report.paths[0].peer_rail].to_string(), "mlx5_7:2");
}

#[test]
fn a_probe_that_is_still_queued_at_the_next_round_is_not_lost() {
    let mut network = settled(2, 1);
    network.call(0, |engine, now| {
        (1..=3).for_each(|round| engine.handle_timeout(now + round * 200 * MILLI));
    });
    network.run(10 * SECOND);
    network.assert_no_loss();
}
