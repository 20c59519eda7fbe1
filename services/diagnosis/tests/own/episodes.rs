//! The events that a node records of its own paths.

use weft_protocol::ud::Engine;

use super::{simulation::name, *};

impl Cluster {
    /// A host's changes since the last call, such as `+path.loss sim1:1`.
    fn changes(&mut self, host: usize) -> Vec<String> {
        let show = |it: Change| {
            format!("{}{} {}", if it.has_ended { '-' } else { '+' }, it.id.name(), it.subject)
        };
        self.episodes[host].1.drain(..).map(show).collect()
    }

    fn settled(hosts: usize) -> Self {
        let mut network = Self::new(hosts, 1, |_, _| 0.0);
        network.run(20 * SECOND);
        network
    }
}

#[test]
fn seven_minutes_of_loss_have_one_start_and_one_end_while_the_peers_take_turns() {
    let mut network = Cluster::settled(12);
    network.cable(|_, b| if b.0 == 5 { 0.1 } else { 0.0 });
    network.run(20 * SECOND);
    assert_eq!(network.changes(5), ["+path.loss sim1:1"]);
    network.run(400 * SECOND);
    network.cable(|_, _| 0.0);
    assert_eq!(network.changes(5), [""; 0]);
    network.run(MINUTE);
    assert_eq!(network.changes(5), ["-path.loss sim1:1"]);
    network.run(3 * MINUTE);
    let (start, end) = (format!("+path.loss {}", name(5)), format!("-path.loss {}", name(5)));
    for changes in (0..12).map(|host| network.changes(host)) {
        assert!(changes.is_empty() || changes == [&*start, &*end], "{changes:?}");
    }
}

#[test]
fn a_black_hole_and_a_slow_link_are_recorded_at_both_ends() {
    let mut network = Cluster::settled(4);
    let mut assert_recorded = |id: &str, set: fn(&mut Network, bool)| {
        for (is_faulty, sign) in [(true, '+'), (false, '-')] {
            set(&mut network, is_faulty);
            network.run(20 * SECOND);
            assert_eq!(network.changes(1), [format!("{sign}{id} sim1:1")]);
            assert_eq!(network.changes(0), [format!("{sign}{id} {}", name(1))]);
        }
    };
    assert_recorded("path.mtu", |network, is_faulty| {
        network.filter = Box::new(move |it| !is_faulty || it.to != 1 || it.bytes.len() < 1500);
    });
    assert_recorded("path.slow", |network, is_faulty| {
        network.slow_host = is_faulty.then_some((1, SECOND / 40));
    });
}

#[test]
fn a_dead_peer_is_not_loss_and_a_stall_or_a_restart_is_nothing() {
    let mut network = Cluster::settled(4);
    network.pause(1, 20 * SECOND, 8);
    network.network.run(20 * SECOND);
    network.run(20 * SECOND);
    network.call(2, Engine::stop);
    network.kill(2);
    network.run(MINUTE);
    network.restart(2);
    network.run(20 * SECOND);
    assert!((0..4).all(|host| network.changes(host).is_empty()));

    network.kill(3);
    network.run(30 * SECOND);
    network.restart(3);
    network.run(2 * MINUTE);
    let expected = ['+', '-'].map(|sign| format!("{sign}peer.not_listening {}", name(3)));
    assert_eq!(network.changes(0), expected);
}

#[test]
fn a_fault_that_comes_and_goes_is_recorded_ever_more_rarely() {
    let mut network = Cluster::settled(3);
    for _ in 0..20 {
        for is_slow in [true, false] {
            network.slow_host = is_slow.then_some((1, SECOND / 40));
            network.run(30 * SECOND);
        }
    }
    assert_eq!(network.changes(1).len(), 5);
}
