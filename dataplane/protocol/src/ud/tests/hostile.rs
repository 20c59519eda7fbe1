//! Host 0 misbehaves towards host 1, while host 2 is honest.

use std::{cell::RefCell, rc::Rc};

use super::{
    frame::{Envelope, Frame},
    packet::FIRST_NUMBER,
    simulation::Datagram,
    *,
};

fn met(keys: Keyring) -> Network {
    let mut network = stopped(3, 0);
    network.hosts.iter_mut().for_each(|host| host.keys = keys.clone());
    let mut network = network.started();
    network.add(0, 1);
    network.ping(0, 1, None, false).unwrap();
    network
}

fn request(index: u32, length: u32, eager: bool) -> Frame {
    Frame::Request {
        number: FIRST_NUMBER.wrapping_add(index),
        envelope: Envelope { channel: 0, tag: 0, length },
        eager,
    }
}

impl Network {
    fn inject(&mut self, frames: &[Frame]) {
        self.call(0, |engine, now| {
            engine
                .inject(now, &name(1), |out| frames.iter().for_each(|&frame| out.push_frame(frame)))
        });
    }

    /// Every datagram that is sent to host 1 during `act`.
    fn overhear(&mut self, act: impl FnOnce(&mut Self)) -> Vec<Datagram> {
        let heard = Rc::new(RefCell::new(Vec::new()));
        let record = heard.clone();
        self.filter = Box::new(move |datagram| {
            record.borrow_mut().extend((datagram.to == 1).then(|| datagram.clone()));
            true
        });
        act(self);
        self.filter = Box::new(|_| true);
        heard.take()
    }

    fn replay(&mut self, bytes: &[u8]) {
        self.call(1, |engine, now| engine.handle_datagram(now, UDP, bytes));
    }
}

#[test]
fn a_peer_that_announces_four_gibibytes_gets_no_room() {
    for eager in [false, true] {
        let mut network = met(Keyring::default());
        network.filter = Box::new(|datagram| datagram.to != 0);
        network.inject(&[request(0, u32::MAX, eager)]);
        network.run(MILLI);
        assert_eq!(network.engine(1).status().inbox_bytes, 0);
        network.deliver(2, 1, 100_000);
    }
}

#[test]
fn a_peer_that_stalls_in_mid_message_holds_only_its_share_and_not_for_ever() {
    let mut network = met(Keyring::default());
    // The engine of host 0 would object to answers that it did not ask for, so it hears none.
    network.filter = Box::new(|datagram| datagram.to != 0);
    network.inject(
        &(0..10).map(|index| request(index, MAX_MESSAGE as u32, false)).collect::<Vec<_>>(),
    );
    network.inject(&[Frame::Fragment { number: FIRST_NUMBER, length: 1000 }]);
    network.run(MILLI);
    assert_eq!(network.engine(1).status().inbox_bytes, MAX_MESSAGE as u64 + MESSAGE_OVERHEAD);
    network.deliver(2, 1, 4 << 20);
    network.assert_comes_to_rest();
}

#[test]
fn a_peer_that_stalls_in_mid_frame_and_goes_on_answering_loses_its_room() {
    let mut network = met(Keyring::default());
    network.inject(&[request(0, 50_000, true)]);
    network.run(29 * SECOND);
    assert_eq!(network.engine(1).status().inbox_bytes, 50_000 + MESSAGE_OVERHEAD);
    network.run(2 * SECOND);
    let cause = Failure::Violation("it stopped in the middle of a message");
    assert_eq!(network.peer(1, 0).last_error.unwrap().1, cause);
    network.assert_comes_to_rest();
}

#[test]
fn frames_out_of_turn_end_that_session_alone() {
    let number = FIRST_NUMBER;
    for frames in [
        &[request(1, 10, false)][..],
        &[Frame::Fragment { number, length: 1 }],
        &[request(0, 10, false), Frame::Fragment { number, length: 11 }],
        &[request(0, 10, false), Frame::Complete { number }],
        &[Frame::Reply { number }],
        &[Frame::DataOk { number }],
        &[Frame::Dropped { number }],
        &[Frame::NoRoom { number }],
    ] {
        let mut network = met(Keyring::default());
        let honest = network.send(2, 1, 1, 1 << 20);
        network.inject(frames);
        network.outcome(2, honest).unwrap();
        let error = network.peer(1, 0).last_error;
        assert!(matches!(error, Some((_, Failure::Violation(_)))), "{frames:?}");
        assert_eq!(network.take_tags(1), [1]);
        network.assert_comes_to_rest();
    }
}

#[test]
fn a_peer_may_have_only_so_many_messages_waiting() {
    let mut network = met(Keyring::default());
    // Host 0 must get no answer, because its engine would treat one as a violation.
    network.call(1, Engine::close_inbox);
    let most = intake::MAX_OPEN as u32;
    network.inject(&(0..most).map(|index| request(index, 100_000, false)).collect::<Vec<_>>());
    network.run(SECOND);
    assert_eq!(network.peer(1, 0).last_error, None);
    network.inject(&[request(most, 100_000, false)]);
    network.run(SECOND);
    assert!(matches!(network.peer(1, 0).last_error, Some((_, Failure::Violation(_)))));
    network.assert_comes_to_rest();
}

#[test]
fn with_a_key_changed_packets_are_dropped_and_counted_and_replays_do_nothing() {
    let mut network = met(keyring(&[1]));
    let heard =
        network.overhear(|network| _ = [10, 5000].map(|length| network.deliver(0, 1, length)));
    let mut changed = 0;
    for Datagram { bytes, .. } in &heard {
        network.replay(bytes);
        for index in 12..bytes.len().min(100) {
            let mut bytes = bytes.clone();
            bytes[index] ^= 0x10;
            network.replay(&bytes);
            changed += 1;
        }
    }
    assert_eq!((network.counters(1).packets_unauthenticated, network.take(1)), (changed, None));

    network.start(1);
    network.ping(0, 1, None, false).unwrap();
    heard.iter().for_each(|datagram| network.replay(&datagram.bytes));
    assert_eq!(network.take(1), None);
}

#[test]
fn without_a_key_mangled_packets_cause_no_panic_and_harm_no_other_peer() {
    for seed in 0..300 {
        let mut network = met(Keyring::default());
        network.rng.seed(seed);
        network.link.loss = 0.1;
        network.send(1, 0, 1, 30_000);
        network.send(0, 1, 2, 30_000);
        let honest = network.send(2, 1, 3, 30_000);
        for _ in 0..20 {
            let heard = network.overhear(|network| network.run(MILLI / 40));
            for Datagram { mut bytes, .. } in
                heard.into_iter().filter(|datagram| datagram.from == 0)
            {
                let rng = &mut network.rng;
                let places =
                    [1, rng.usize(12..bytes.len().min(70)), rng.usize(12..bytes.len().min(70))];
                places[rng.usize(..3)..]
                    .iter()
                    .for_each(|&place| bytes[place] = [0, 3, 255, rng.u8(..8)][rng.usize(..4)]);
                if rng.u8(..4) == 0 {
                    bytes.truncate(rng.usize(..bytes.len()));
                }
                network.replay(&bytes);
            }
        }
        assert!(network.outcome(2, honest).is_ok(), "seed {seed}");
    }
}

#[test]
fn streams_that_send_garbage_or_stall_are_closed() {
    let mut network = met(keyring(&[1]));
    let mut rng = fastrand::Rng::with_seed(1);
    for count in 0..2000 {
        let mut bytes = [*b"WFTB", *b"WFTD"][count % 2].to_vec();
        let length = rng.u8(..);
        bytes.extend([1, 0, 0, length, rng.u8(..4)]);
        bytes.extend(std::iter::repeat_with(|| rng.u8(..3)).take(length.into()));
        bytes.truncate(rng.usize(..2 * bytes.len()));
        network.call(1, |engine, now| {
            let stream = engine.handle_accept(now, address(0));
            engine.handle_stream_bytes(now, stream, &bytes);
        });
    }
    network.deliver(2, 1, 100_000);
    network.assert_comes_to_rest();
    let counters = network.counters(1);
    assert!(counters.streams_dropped + counters.callers_refused >= 2000, "{counters:?}");
}

#[test]
fn without_a_key_packets_from_a_session_that_only_its_answerer_began_are_stale() {
    let mut network = running(2, 0);
    network.add(1, 0);
    network.call(1, |engine, now| engine.contact(now, &name(0))).unwrap();
    assert!(network.run_until(SECOND, |network| network.engine(0).peer(&name(1)).is_some()));
    // Host 1 never hears the answer, so it offers the same nonce again after host 0 restarts.
    network.cut_streams();
    let late = network.overhear(|network| _ = network.send(0, 1, 1, 10));
    network.start(0);
    network.run(SECOND);
    assert_eq!(network.peer(1, 0).state, PeerState::Connected);
    late.iter().for_each(|datagram| network.replay(&datagram.bytes));
    network.deliver(0, 1, 10);
}

#[test]
fn a_peer_that_leaves_a_gap_unfilled_loses_the_room_for_what_came_after_it() {
    for dies in [true, false] {
        let mut network = met(Keyring::default());
        let mut early = network.overhear(|network| _ = network.deliver(0, 1, 10)).remove(0).bytes;
        early[packet::DATA_HEADER_LEN - 2] = 1;
        network.run(SECOND);
        network.replay(&early);
        if dies {
            network.kill(0);
        }
        network.run(MINUTE);
        network.engine(1).assert_holds_nothing();
    }
}

#[test]
fn a_packet_of_an_unknown_kind_leaves_a_direct_stream_open() {
    let mut network = met(Keyring::default());
    let heard = network.overhear(|network| _ = network.deliver(0, 1, 10)).remove(0).bytes;
    let frame =
        |kind| [b"WFTD\x01\0\0\x10\x01", &[kind, 31][..], &heard[3..12], &[0, 0, 0, 1]].concat();
    network.call(1, |engine, now| {
        let stream = engine.handle_accept(now, address(0));
        engine.handle_stream_bytes(now, stream, &[frame(7), frame(200)].concat());
    });
    assert!(network.session(1, 0).stream_is_open);
    assert_eq!(network.counters(1).packets_malformed, 1);
}

#[test]
fn a_packet_that_is_replayed_on_another_kind_of_rail_is_not_answered_there() {
    let mut network = running(2, 1);
    let heard = network.overhear(|network| _ = network.deliver(0, 1, 10));
    network.run(SECOND);
    network.call(1, |engine, now| {
        heard.iter().for_each(|datagram| engine.handle_datagram(now, UDP, &datagram.bytes));
        assert_eq!(engine.poll_transmit(now, UDP, &mut [0; 4096], 1), None);
    });
}
