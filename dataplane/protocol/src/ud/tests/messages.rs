use std::{cell::Cell, rc::Rc};

use super::*;

/// Two hosts, of which the second has the smallest inbox: 128 KiB for small messages.
fn cramped(hosts: usize) -> Network {
    let mut network = stopped(hosts, 0);
    network.hosts[1].config.inbox = 1 << 20;
    network.started()
}

/// Sends from host 0 to host 1.
fn send_parts(network: &mut Network, header: MessageHeader, parts: Vec<Bytes>) -> SendId {
    network.call(0, |engine, now| engine.send(now, &name(1), header, parts, MINUTE)).unwrap()
}

/// Two hosts that have a session.
fn met() -> Network {
    let mut network = running(2, 0);
    network.deliver(0, 1, 0);
    network
}

#[test]
fn a_message_has_its_envelope_and_a_gather_list_is_one_message() {
    let mut network = met();
    let whole = data(5, 100_000);
    let parts =
        [0, 0, 1, 300, 40_000, 100_000].windows(2).map(|cut| whole.slice(cut[0]..cut[1])).collect();
    let id = send_parts(&mut network, MessageHeader::new(9, 5), parts);
    assert_eq!(network.outcome(0, id), Ok(Delivery { route: Route::Udp }));
    assert_eq!(network.take(1), None, "it is on another channel");
    let message = network.call(1, |engine, _| engine.claim(9, Some(5))).unwrap();
    assert_eq!(
        message,
        Message {
            id: MessageId { epoch: 1, position: 1 },
            origin: name(0).into(),
            channel: 9,
            tag: 5,
            sequence: 1,
            trace: None,
            data: whole
        }
    );
}

#[test]
fn an_inquiry_arrives_and_is_in_no_count_of_messages() {
    let mut network = met();
    let (channel, tag) = crate::ud::INQUIRY;
    for tag in [tag, tag + 1] {
        let id = send_parts(&mut network, MessageHeader::new(channel, tag), vec![data(0, 10)]);
        network.outcome(0, id).unwrap();
    }
    let [_, next] = [tag, tag + 1]
        .map(|tag| network.call(1, |engine, _| engine.claim(channel, Some(tag))).unwrap());
    let [sender, receiver] =
        [0, 1].map(|it| network.call(it, |engine, _| engine.status().counters));
    assert_eq!((sender.messages_delivered, receiver.messages_received, next.sequence), (2, 2, 1));
    assert_eq!((sender.bytes_delivered, receiver.bytes_received), (10, 10));
}

#[test]
fn a_trace_goes_with_its_own_message_only() {
    let mut network = running(2, 0);
    network.add(0, 1);
    let messages = [(Some(TRACE), 10), (None, 10), (Some(TRACE), 100_000), (None, 0)];
    let ids = messages.map(|(trace, length)| {
        send_parts(&mut network, MessageHeader { channel: 0, tag: 0, trace }, vec![data(0, length)])
    });
    for (id, expected) in ids.into_iter().zip(messages) {
        network.outcome(0, id).unwrap();
        let message = network.take(1).unwrap();
        assert_eq!((message.trace, message.data.len()), expected);
    }
}

#[test]
fn a_message_that_fits_a_packet_takes_one_round_trip_and_a_longer_one_two() {
    let mut network = met();
    network.link.delay = 10 * MILLI;
    // Lets the timers learn the longer round trip.
    (0..30).for_each(|_| _ = network.deliver(0, 1, 0));
    let eager = 1472 - packet::DATA_HEADER_LEN - frame::REQUEST_LEN;
    for (length, round_trips) in [(eager, 1), (eager + 1, 2)] {
        let began = network.now;
        network.deliver(0, 1, length);
        assert_eq!((network.now - began).as_millis() / 20, round_trips);
    }
    let round_trip = network.session(0, 1).round_trip;
    assert!(round_trip.abs_diff(20 * MILLI) < 2 * MILLI, "{round_trip:?}");
}

#[test]
fn only_the_lost_packets_are_sent_again() {
    let mut network = met();
    let mut count = 0;
    network.filter = Box::new(move |datagram| {
        count += usize::from(datagram.from == 0);
        datagram.from != 0 || ![20, 21, 300].contains(&count)
    });
    network.deliver(0, 1, 1 << 20);
    assert_eq!((network.peer(0, 1).retransmits, network.counters(0).timeouts), (3, 0));
}

#[test]
fn soon_after_one_loss_that_of_any_other_packet_costs_no_timeout() {
    for (length, packets) in [(8, 1), (30_000, 30)] {
        for lost in 1..=packets {
            let mut network = running(2, 0);
            network.deliver(0, 1, length);
            for (from, to) in [(0, 1), (1, 0)] {
                network.run(100 * MILLI);
                let mut first = true;
                network.filter = Box::new(move |_| !std::mem::take(&mut first));
                network.deliver(from, to, 8);
            }
            network.run(100 * MILLI);
            let resent = |network: &Network| [0, 1].map(|host| network.counters(host).retransmits);
            assert_eq!(resent(&network), [1, 1]);
            let (began, mut count) = (network.now, 0);
            network.filter = Box::new(move |_| {
                count += 1;
                count != lost
            });
            network.deliver(0, 1, length);
            assert!(network.now - began < MILLI, "{length}, {lost}: {:?}", network.now - began);
            assert!(resent(&network).iter().sum::<u64>() <= 3);
        }
    }
}

#[test]
fn the_retransmit_timer_follows_the_round_trip() {
    for (delay, limit) in [(MILLI / 50, 4 * MILLI), (40 * MILLI, 200 * MILLI)] {
        let mut network = running(2, 0);
        network.link.delay = delay;
        (0..30).for_each(|_| _ = network.deliver(0, 1, 8));
        network.run(SECOND);
        let (before, began, mut first) = (network.peer(0, 1).retransmits, network.now, true);
        network.filter = Box::new(move |_| !std::mem::take(&mut first));
        network.deliver(0, 1, 8);
        assert_eq!(network.peer(0, 1).retransmits, before + 1);
        assert!((4 * delay..limit).contains(&(network.now - began)), "{:?}", network.now - began);
    }
}

#[test]
fn the_receivers_window_bounds_what_is_in_flight() {
    let mut network = stopped(2, 0);
    network.hosts[1].config.receive_window = 30_000;
    let mut network = network.started();
    network.send(0, 1, 1, 8 << 20);
    network.run(2 * MILLI);
    let bytes = Rc::new(Cell::new(0));
    let seen = bytes.clone();
    network.filter = Box::new(move |datagram| {
        seen.set(seen.get() + datagram.bytes.len());
        false
    });
    network.run(MILLI);
    assert!((1..=30_000 + 1472).contains(&bytes.get()), "{}", bytes.get());
}

#[test]
fn a_sender_slows_to_a_bottleneck_that_the_receivers_window_does_not_know_of() {
    let mut network = running(2, 0);
    (network.link.service, network.link.queue, network.link.delay) = (MILLI / 50, 32, MILLI / 2);
    let (began, packets) = (network.now, 10_000);
    network.deliver(0, 1, 1400 * packets as usize);
    assert!(network.overflows < u64::from(packets) / 20, "{}", network.overflows);
    let took = network.now - began;
    assert!(took < network.link.service * packets * 5 / 4, "{took:?}");
}

#[test]
fn a_full_inbox_pushes_back_and_holds_up_nothing_else() {
    let mut network = cramped(3);
    let ids: Vec<_> = (0..200).map(|tag| network.send(0, 1, tag, 1000)).collect();
    network.run(20 * SECOND);
    let delivered = ids.iter().filter(|&&id| network.result(0, id).is_some()).count();
    assert_eq!(delivered, (64 << 10) / (1000 + MESSAGE_OVERHEAD as usize), "half of the room");
    network.deliver(1, 0, 100_000);
    let other = network.send(2, 1, 999, 1000);
    network.outcome(2, other).unwrap();

    let mut tags = Vec::new();
    assert!(network.run_until(SECOND, |network| {
        tags.extend(network.take_tags(1).into_iter().filter(|&tag| tag != 999));
        tags.len() == 200
    }));
    assert_eq!(tags, (0..200).collect::<Vec<_>>());
    network.assert_comes_to_rest();
}

#[test]
fn a_message_that_cannot_be_admitted_says_why() {
    let mut network = cramped(2);
    let [too_large, first] =
        [(1, 1 << 20), (2, 800_000)].map(|(tag, length)| network.send(0, 1, tag, length));
    let waiting = network.send_within(0, 1, 3, 800_000, SECOND);
    let behind = network.send(0, 1, 4, 10);
    assert_eq!(network.outcome(0, too_large), failed(Failure::TooLargeForPeer, false));
    assert_eq!(network.outcome(0, waiting), failed(Failure::TimedOut(Stall::InboxFull), false));
    assert!(network.outcome(0, first).is_ok() && network.outcome(0, behind).is_ok());
    assert_eq!(network.take_tags(1), [2, 4]);
    network.assert_comes_to_rest();
}

#[test]
fn a_cancel_at_any_moment_agrees_with_the_inbox() {
    for length in [10, 200_000] {
        let mut outcomes = [0, 0];
        for micros in (0..600).step_by(7) {
            let mut network = running(2, 0);
            let [id, next] = [1, 2].map(|tag| network.send(0, 1, tag, length));
            network.run(Duration::from_micros(micros));
            network.call(0, |engine, now| engine.cancel(now, id));
            let outcome = network.outcome(0, id);
            network.outcome(0, next).unwrap();
            assert!(outcome.is_ok() || outcome == failed(Failure::Cancelled, false));
            assert_eq!(network.take_tags(1), if outcome.is_ok() { &[1, 2][..] } else { &[2] });
            outcomes[usize::from(outcome.is_ok())] += 1;
            network.assert_comes_to_rest();
        }
        assert!(outcomes.iter().all(|&count| count > 0), "{outcomes:?}");
    }
}

#[test]
fn a_message_that_is_put_back_keeps_its_place() {
    let mut network = running(2, 0);
    let last = [1, 2, 3].map(|tag| network.send(0, 1, tag, 10))[2];
    network.outcome(0, last).unwrap();
    network.call(1, |engine, _| {
        let claimed = [Some(2), None].map(|tag| engine.claim(0, tag).unwrap());
        assert_eq!(claimed.each_ref().map(|message| message.tag), [2, 1]);
        assert!(engine.claim(0, Some(2)).is_none());
        claimed.iter().for_each(|message| engine.put_back(message));
    });
    assert_eq!(network.take_tags(1), [1, 2, 3]);
}

#[test]
fn calls_beyond_the_limits_change_nothing() {
    let mut network = stopped(3, 0);
    (network.hosts[0].config.outbox, network.hosts[0].config.max_peers) = (1000, 1);
    network.start(0);
    network.send(0, 1, 1, 5000);
    network.call(0, |engine, now| {
        let mut send = |to, parts| {
            engine.send(now, &name(to), MessageHeader::new(0, 0), parts, MINUTE).unwrap_err()
        };
        assert_eq!(send(1, vec![data(0, 1 << 20); 65]), CallError::TooLarge);
        assert_eq!(send(1, vec![]), CallError::QueueFull);
        assert_eq!(send(2, vec![]), CallError::UnknownPeer);
        let mut add = |name: &str| engine.add_peer(now, name, address(2), None).unwrap_err();
        assert_eq!(add("a b"), CallError::InvalidName);
        assert_eq!(add(&name(0)), CallError::OwnName);
        assert_eq!(add(&name(2)), CallError::TooManyPeers);
        assert_eq!((engine.unsent_messages(), engine.peers("").count()), (1, 1));
    });
}

#[test]
fn a_stuck_peer_leaves_room_in_the_outbox_for_others() {
    let mut network = stopped(3, 0);
    network.hosts[0].config.outbox = 1 << 20;
    [0, 2].into_iter().for_each(|host| network.start(host));
    network.add(0, 1);
    let send = |engine: &mut Engine, now| {
        engine.send(now, &name(1), MessageHeader::new(0, 0), vec![data(0, 100_000)], MINUTE)
    };
    assert_eq!(std::iter::from_fn(|| network.call(0, send).ok()).count(), 7);
    network.deliver(0, 2, 200_000);
}

#[test]
fn a_ping_is_sent_again_and_a_probe_is_not() {
    let mut network = met();
    network.run(SECOND);
    for probe in [false, true] {
        let mut first = true;
        network.filter = Box::new(move |_| !std::mem::take(&mut first));
        let round_trip = 2 * (network.link.delay + network.link.service);
        let answered = Ok(Pong { route: Route::Udp, round_trip, attempts: 2 });
        let unanswered = Err(Failure::TimedOut(Stall::NoAnswer));
        assert_eq!(network.ping(0, 1, None, probe), if probe { unanswered } else { answered });
        network.run(SECOND);
    }
}

#[test]
fn many_senders_share_a_receiver_without_overrunning_it() {
    let mut network = running(101, 0);
    let ids: Vec<_> = (1..=100).map(|host| network.send(host, 0, host as u64, 300_000)).collect();
    (1..).zip(ids).for_each(|(host, id)| _ = network.outcome(host, id).unwrap());
    assert_eq!(network.take_tags(0).len(), 100);
    let packets = network.engine(0).status().traffic[0].1.packets_received;
    assert!(network.overflows < packets / 100, "{} of {packets}", network.overflows);
}

#[test]
fn a_long_gather_list_is_whole_when_it_is_sent_again_from_its_start() {
    let mut network = met();
    let whole = data(5, 1 << 20);
    let parts = whole.chunks(100).flat_map(|part| [whole.slice_ref(part), Bytes::new()]).collect();
    let id = send_parts(&mut network, MessageHeader::new(0, 5), parts);
    network.run(MILLI / 2);
    assert!(network.engine(1).status().inbox_bytes > 0 && network.result(0, id).is_none());
    network.call(1, Engine::stop);
    network.start(1);
    network.outcome(0, id).unwrap();
    assert_eq!(network.take(1).unwrap().data, whole);
}

#[test]
fn dead_peers_that_fill_the_outbox_do_not_shut_out_one_that_answers() {
    let mut network = stopped(12, 0);
    network.hosts[0].config.outbox = 1 << 20;
    [0, 1].into_iter().for_each(|host| network.start(host));
    network.deliver(0, 1, 10);
    (2..12).for_each(|dead| _ = network.send(0, dead, 0, 100_000));
    network.deliver(0, 1, 100_000);
}
