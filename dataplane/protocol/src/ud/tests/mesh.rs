//! The probe mesh, between real engines.

use super::{simulation::Datagram, *};
use crate::ud::probe::{Link, ProbeTransport};

const PROBE: u8 = 8;
const PROBE_REPLY: u8 = 9;

pub(super) fn mesh(mut network: Network) -> Network {
    network = network.started();
    (0..network.hosts.len()).for_each(|host| network.join_mesh(host));
    network
}

impl Network {
    pub(super) fn join_mesh(&mut self, host: usize) {
        let target = |index| Target::new(&address(index).ip().to_string(), address(index).port());
        let config = MeshConfig::new((0..self.hosts.len()).map(target).collect());
        self.call(host, |engine, now| engine.set_mesh(now, Some(config)));
    }

    pub(super) fn report(&self, host: usize) -> MeshReport {
        self.engine(host).mesh(self.now).unwrap()
    }

    /// The only path of `host`.
    pub(super) fn tally(&self, host: usize) -> Tally {
        let [path] = &self.report(host).paths[..] else { panic!("{:?}", self.report(host)) };
        path.tally
    }

    /// Of the small ones.
    fn drop_every_tenth(&mut self, matches: impl Fn(&Datagram) -> bool + 'static) {
        let matches = move |datagram: &Datagram| matches(datagram) && datagram.bytes.len() < 100;
        let mut count = 0;
        self.filter = Box::new(move |datagram| {
            count += usize::from(matches(datagram));
            !matches(datagram) || count % 10 != 0
        });
    }
}

#[test]
fn nodes_listed_by_address_find_each_others_names_and_lose_nothing() {
    let mut network = stopped(4, 2);
    network.hosts.iter_mut().for_each(|host| host.keys = keyring(&[1]));
    (network.link.duplication, network.link.jitter) = (0.1, 300 * MILLI);
    let mut network = mesh(network);
    network.run(70 * SECOND);
    let report = network.report(0);
    assert_eq!((report.listed_peers, report.probed_peers, report.unreachable.len()), (3, 3, 0));
    assert!(
        report.paths.iter().all(|path| path.peer.starts_with("node") && path.tally.lost() == 0)
    );
    let rails: Vec<_> = report.rails.iter().map(|rail| rail.name.to_string()).collect();
    assert_eq!(rails, ["sim1:1", "sim2:1"]);
    for rail in &report.rails {
        assert!(rail.tally.answered > 850 && rail.tally.answered <= rail.sent, "{rail:?}");
        assert!(rail.is_hearing && rail.is_answered);
    }
}

#[test]
fn no_probe_is_sent_before_the_peer_has_its_half_of_the_session() {
    let mut network = running(2, 0);
    network.link.delay = 20 * MILLI;
    network.add(1, 0);
    network.call(1, |engine, now| engine.contact(now, &name(0))).unwrap();
    assert!(network.run_until(SECOND, |network| network.engine(0).peer(&name(1)).is_some()));
    assert!(matches!(network.engine(0).link(&name(1)), Link::Down(None)));
    network.run(SECOND);
    assert!(matches!(network.engine(0).link(&name(1)), Link::Up { .. }));
}

#[test]
fn each_loss_is_put_down_to_its_direction() {
    let mut network = mesh(stopped(2, 0));
    network.drop_every_tenth(|datagram| datagram.from == 0 && datagram.bytes[1] == PROBE);
    network.run(30 * SECOND);
    let (from_0, from_1) = (network.tally(0), network.tally(1));
    assert!(from_0.lost_outbound >= 10 && from_0.lost() == from_0.lost_outbound, "{from_0:?}");
    assert_eq!(from_1.lost(), 0);

    network.drop_every_tenth(|datagram| datagram.from == 0 && datagram.bytes[1] == PROBE_REPLY);
    network.run(70 * SECOND);
    let (from_0, from_1) = (network.tally(0), network.tally(1));
    assert!(from_1.lost_returning >= 22 && from_1.lost() == from_1.lost_returning, "{from_1:?}");
    assert_eq!(from_0.lost(), 0);
}

#[test]
fn a_round_trip_leaves_out_the_responders_delay() {
    let mut network = mesh(stopped(2, 0));
    network.call(1, |engine, now| engine.set_mesh(now, None));
    network.run(SECOND);
    // The next probe is caught, and answered by hand 50 ms after it arrives.
    let (sender, probes) = std::sync::mpsc::channel();
    network.filter = Box::new(move |datagram| sender.send(datagram.bytes.clone()).is_err());
    let mut probe = None;
    network.run_until(SECOND, |_| probes.try_recv().map(|bytes| probe = Some(bytes)).is_ok());
    let (mut responder, mut answer) = (network.kill(1).unwrap(), [0; 1500]);
    responder.handle_datagram(network.now + MILLI, UDP, &probe.unwrap());
    let length =
        responder.poll_transmit(network.now + 51 * MILLI, UDP, &mut answer, 1).unwrap().length;
    network.call(0, |engine, now| engine.handle_datagram(now + 52 * MILLI, UDP, &answer[..length]));
    let expected = Event::Probed { rail: RailName::Udp.label(), round_trip: 2 * MILLI };
    assert_eq!(network.hosts[0].events.last(), Some(&expected));
}

#[test]
fn a_dead_peer_is_unreachable_and_one_that_restarts_at_once_loses_nothing() {
    let mut network = mesh(stopped(2, 1));
    network.run(10 * SECOND);
    network.start(1);
    network.run(10 * SECOND);
    let before = network.tally(0);
    assert!(before.lost() == 0 && before.answered > 70, "{before:?}");

    network.kill(1);
    network.run(10 * SECOND);
    let [dead] = &network.report(0).unreachable[..] else { panic!("{:?}", network.report(0)) };
    assert!(dead.name.as_deref() == Some(&name(1)) && dead.problem.contains("refused"), "{dead:?}");
    assert!(network.tally(0).lost_unexplained >= 20);

    network.start(1);
    network.run(6 * SECOND);
    assert_eq!(network.report(0).unreachable, []);
    network.run(MINUTE);
    assert_eq!(network.tally(0).lost(), 0);
}

#[test]
fn a_peer_with_another_key_is_unreachable() {
    let mut network = stopped(2, 0);
    (network.hosts[0].keys, network.hosts[1].keys) = (keyring(&[1]), keyring(&[2]));
    let mut network = mesh(network);
    network.run(2 * SECOND);
    assert!(network.report(0).unreachable[0].problem.contains("no cluster key id in common"));
}

#[test]
fn probes_never_fall_back_to_udp_from_ports_that_are_silent_or_down() {
    let mut network = mesh(stopped(2, 1));
    network.filter = Box::new(|datagram| datagram.rail == UDP);
    network.run(15 * SECOND);
    assert!(network.tally(0).answered == 0 && network.tally(0).lost() > 10);
    assert_eq!(network.deliver(0, 1, 10), Route::Udp);

    let port = RailName::Verbs(network.hosts[0].rails.remove(0).port.unwrap());
    network.apply_rails(0);
    network.call(0, |engine, _| engine.set_unusable_rails(vec![(port, "it is down".into())]));
    network.run(70 * SECOND);
    let report = network.report(0);
    assert!(report.paths.is_empty() && report.rails[0].problem.is_some(), "{report:?}");
    assert!(network.report(1).unreachable[0].problem.contains("no usable rail in common"));
}
