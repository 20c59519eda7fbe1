use super::*;

fn keyed(keys: [&[u8]; 2]) -> Network {
    let mut network = stopped(2, 0);
    for (host, ids) in network.hosts.iter_mut().zip(keys).filter(|(_, ids)| !ids.is_empty()) {
        host.keys = keyring(ids);
    }
    network.started()
}

#[test]
fn a_peer_that_starts_late_gets_the_queued_messages_after_dials_that_back_off() {
    let mut network = stopped(2, 0);
    network.start(0);
    let last = [1, 2, 3].map(|tag| network.send(0, 1, tag, 2000))[2];
    network.run(5 * SECOND);
    let peer = network.peer(0, 1);
    assert_eq!(peer.state, PeerState::Connecting);
    assert_eq!(peer.last_error.unwrap().1, Failure::Unreachable("Connection refused".into()));
    assert!((7..=11).contains(&network.counters(0).dials), "{:?}", network.counters(0));
    network.start(1);
    network.outcome(0, last).unwrap();
    assert_eq!(network.take_tags(1), [1, 2, 3]);
    assert!(network.peer(1, 0).learned);
    assert_eq!(network.peer(1, 0).address, address(0));
}

#[test]
fn a_peer_that_exhausts_its_retries_is_lost_and_all_its_sends_fail() {
    for had_session in [false, true] {
        let mut network = running(2, 0);
        if had_session {
            network.deliver(0, 1, 10);
        }
        network.kill(1);
        let (began, [small, large]) =
            (network.now, [10, 100_000].map(|length| network.send(0, 1, 0, length)));
        let cause = Failure::Unreachable("Connection refused".into());
        assert_eq!(network.outcome(0, small), failed(cause.clone(), had_session));
        assert_eq!(network.outcome(0, large), failed(cause, false));
        assert_eq!((network.now - began).as_secs(), 15);
        assert_eq!(network.peer(0, 1).state, PeerState::Lost);
        network.start(1);
        network.deliver(0, 1, 10);
        network.assert_comes_to_rest();
    }
}

#[test]
fn a_restarted_peers_epoch_replaces_the_old_and_only_messages_in_doubt_fail() {
    let mut network = running(2, 0);
    network.deliver(0, 1, 10);
    network.kill(1);
    let (in_doubt, never_admitted) = (network.send(0, 1, 1, 10), network.send(0, 1, 2, 100_000));
    network.run(100 * MILLI);
    network.start(1);
    network.run(100 * MILLI);
    let after_the_restart = network.send(0, 1, 3, 10);
    assert_eq!(network.outcome(0, in_doubt), failed(Failure::Restarted, true));
    network.outcome(0, never_admitted).unwrap();
    network.outcome(0, after_the_restart).unwrap();
    assert_eq!((network.take_tags(1), network.session(0, 1).epoch), (vec![2, 3], 2));
    assert!(network.counters(1).packets_stale > 0);
}

#[test]
fn a_peer_that_gave_this_node_up_unheard_is_met_again() {
    let mut network = running(2, 0);
    network.deliver(0, 1, 10);
    network.filter = Box::new(|_| false);
    network.blocks_streams = true;
    let id = network.send(1, 0, 1, 10);
    assert!(network.outcome(1, id).is_err());
    network.filter = Box::new(|_| true);
    network.blocks_streams = false;
    network.run(SECOND);
    network.deliver(0, 1, 10);
    assert!(network.changes(0).contains(&PeerChange::Ended(Failure::Reset)));
}

#[test]
fn a_goodbye_says_which_messages_arrived() {
    let mut network = running(2, 0);
    network.deliver(0, 1, 10);
    network.filter = Box::new(|datagram| datagram.from == 0);
    let unconfirmed = network.send(0, 1, 1, 10);
    network.run(MILLI);
    network.filter = Box::new(|datagram| datagram.from == 1);
    let unheard = network.send(0, 1, 2, 10);
    network.call(1, Engine::stop);
    assert!(network.outcome(0, unconfirmed).is_ok());
    assert_eq!(network.take_tags(1), [1]);
    assert_eq!(network.peer(0, 1).last_error.unwrap().1, Failure::Left);
    network.filter = Box::new(|_| true);
    network.start(1);
    assert!(network.outcome(0, unheard).is_ok());
    assert_eq!(network.take_tags(1), [2]);
}

#[test]
fn removing_a_peer_fails_its_messages_and_tells_it() {
    for datagrams in [true, false] {
        let mut network = running(2, 0);
        network.filter = Box::new(move |_| datagrams);
        network.deliver(0, 1, 10);
        let id = network.send(0, 1, 1, 100_000);
        network.call(0, |engine, now| engine.remove_peer(now, &name(1))).unwrap();
        assert_eq!(network.outcome(0, id), failed(Failure::Removed, false));
        network.run(MILLI);
        assert_eq!(network.peer(1, 0).state, PeerState::Idle);
        network.assert_comes_to_rest();
    }
}

#[test]
fn a_caller_without_the_key_or_with_the_wrong_name_is_refused_at_once() {
    let other_secret = format!("1 {:032}", 99).parse().unwrap();
    let mut impostor = keyed([&[1], &[1]]);
    impostor.call(0, |engine, now| engine.set_keys(now, other_secret));
    let mut misnamed = stopped(2, 0);
    misnamed.hosts[1].config.name = "other".into();
    for (mut network, refusal) in [
        (keyed([&[], &[1]]), Refusal::NoCommonKey),
        (keyed([&[1], &[]]), Refusal::NoCommonKey),
        (keyed([&[1], &[2, 3]]), Refusal::NoCommonKey),
        (impostor, Refusal::WrongKey),
        (misnamed.started(), Refusal::WrongName),
    ] {
        let (began, id) = (network.now, network.send(0, 1, 1, 10));
        assert_eq!(network.outcome(0, id), failed(Failure::Refused(refusal), false));
        assert!(network.now - began < MILLI);
        assert_eq!(network.hosts[1].events, [Event::Refused { caller: address(0), refusal }]);
        assert_eq!(network.engine(1).peers("").count(), 0);
    }
}

#[test]
fn keys_rotate_under_traffic_without_ending_the_session() {
    let mut network = keyed([&[7], &[7]]);
    let steps: [(usize, &[u8]); 4] = [(0, &[7, 2]), (1, &[7, 2]), (1, &[2]), (0, &[2])];
    for (host, ids) in steps {
        network.deliver(0, 1, 10);
        let id = network.send(0, 1, 1, 1 << 20);
        network.run(MILLI / 4);
        network.call(host, |engine, now| engine.set_keys(now, keyring(ids)));
        assert_eq!(network.outcome(0, id), Ok(Delivery { route: Route::Udp }));
        assert_eq!(network.take_tags(1), [1]);
    }
    assert_eq!([network.session(0, 1).key_id, network.session(1, 0).key_id], [Some(2); 2]);
    assert_eq!((network.peer(0, 1).last_error, network.peer(1, 0).last_error), (None, None));

    network.call(1, |engine, now| engine.set_keys(now, keyring(&[3])));
    let id = network.send(0, 1, 1, 10);
    assert_eq!(network.outcome(0, id), failed(Failure::Refused(Refusal::NoCommonKey), true));
    assert!(network.take_tags(1).is_empty(), "a key that has been removed still works");
}

#[test]
fn a_full_table_makes_way_only_by_dropping_an_idle_learned_peer() {
    let mut network = stopped(3, 0);
    network.hosts[0].config.max_peers = 1;
    let mut network = network.started();
    network.deliver(1, 0, 10);
    let id = network.send(2, 0, 1, 10);
    assert_eq!(network.outcome(2, id), failed(Failure::Refused(Refusal::TooManyPeers), false));
    network.run(MINUTE);
    network.deliver(2, 0, 10);
    let names: Vec<_> = network.engine(0).peers("").map(|peer| peer.name.to_string()).collect();
    assert_eq!(names, [name(2)]);
}

#[test]
fn news_for_a_peer_whose_streams_never_answer_is_given_up_and_the_session_goes_on() {
    let mut network = keyed([&[1], &[1]]);
    network.deliver(0, 1, 10);
    network.drops_dials = true;
    network.call(0, |engine, now| engine.set_keys(now, keyring(&[1, 2])));
    network.assert_comes_to_rest();
    assert_eq!(network.deliver(0, 1, 10), Route::Udp);
}

#[test]
fn a_peer_that_needs_its_stream_does_not_wait_behind_dials_to_thousands_of_dead_ones() {
    let mut network = running(2, 0);
    network.deliver(0, 1, 10);
    network.run(SECOND);
    // The simulated network leaves IPv6 unanswered.
    let nowhere = "[2001:db8::1]:7461".parse().unwrap();
    for dead in 2..3000 {
        network.call(0, |engine, now| engine.add_peer(now, &name(dead), nowhere, None)).unwrap();
        network.send(0, dead, 0, 0);
    }
    network.filter = Box::new(|_| false);
    assert_eq!(network.deliver(0, 1, 10), Route::Stream);
}

#[test]
fn first_contact_with_a_live_peer_does_not_wait_behind_thousands_of_silent_ones() {
    for delay in [Duration::ZERO, 3 * SECOND] {
        let mut network = running(2, 0);
        // The simulated network leaves IPv6 unanswered.
        let nowhere = "[2001:db8::1]:7461".parse().unwrap();
        let options = PingOptions { timeout: MINUTE, ..PingOptions::default() };
        for dead in 2..3002 {
            network.call(0, |engine, now| {
                engine.add_peer(now, &name(dead), nowhere, None).unwrap();
                engine.ping(now, &name(dead), options.clone()).unwrap();
            });
        }
        network.run(delay);
        let began = network.now;
        network.deliver(0, 1, 10);
        let limit = if delay.is_zero() { 1500 * MILLI } else { 260 * MILLI };
        assert!(network.now - began < limit, "{:?}", network.now - began);
        assert!(network.engine(0).status().temporary_streams <= 512);
        network.assert_comes_to_rest();
    }
}
