use super::*;
use EndCause::*;

#[test]
fn closing_flushes_and_the_peer_can_still_read() {
    let mut pair = Pair::weft();
    pair.send(1, pattern(2000 * KIB));
    pair.client.endpoint.close(pair.now);
    assert_eq!(pair.client.endpoint.send(2, Bytes::new()), Err(ended(Closed)));
    pair.run();
    assert_eq!(pair.causes(), (Some(Closed), Some(PeerClosed)));
    assert_eq!(pair.server.take(TagFilter::ANY).unwrap().payload, pattern(2000 * KIB));
    assert_eq!(pair.server.endpoint.receive(TagFilter::ANY), Err(ended(PeerClosed)));
}

#[test]
fn both_sides_may_close_at_once() {
    let mut pair = Pair::weft();
    pair.client.endpoint.close(pair.now);
    pair.server.endpoint.close(pair.now);
    pair.run();
    assert_eq!(pair.causes(), (Some(Closed), Some(Closed)));
}

#[test]
fn a_close_that_crosses_the_peers_is_clean_only_once_it_is_answered() {
    let mut pair = Pair::weft();
    pair.send(1, "never read".into());
    pair.server.endpoint.close(pair.now);
    pair.client.endpoint.close(pair.now);
    while pair.client.endpoint.poll_frame(pair.now).is_some() {}
    pair.server.drive(pair.now, &mut pair.client, &mut pair.random);
    while pair.client.endpoint.poll_frame(pair.now).is_some() {}
    pair.client.endpoint.handle_signal(pair.now, Signal::Drained);
    pair.client.endpoint.handle_signal(pair.now, Signal::Eof);
    assert_eq!(cause(&pair.client.endpoint), Some(PeerLost));
}

#[test]
fn a_raw_close_on_tcp_is_clean_only_once_the_peer_closes_too() {
    let closing = || {
        let Pair { now, client: Side { mut endpoint, .. }, .. } =
            Pair::established(Protocol::Raw, false, large_budget());
        endpoint.handle_bytes(now, &pattern(256 * KIB));
        assert!(!endpoint.wants_bytes());
        endpoint.close(now);
        endpoint.handle_signal(now, Signal::Drained);
        assert!(endpoint.wants_bytes());
        endpoint.handle_bytes(now, b"beyond the inbox");
        endpoint.handle_timeout(now + FLUSH_TIMEOUT / 2);
        assert_eq!((cause(&endpoint), endpoint.counters().messages_unread), (None, 1));
        (now, endpoint)
    };
    for (signal, end) in [(Signal::Eof, Closed), (Signal::Failed(PeerLost.into()), PeerLost)] {
        let (now, mut endpoint) = closing();
        endpoint.handle_signal(now, signal);
        assert_eq!(cause(&endpoint), Some(end));
    }
    let (now, mut endpoint) = closing();
    endpoint.handle_timeout(now + FLUSH_TIMEOUT);
    assert_eq!(cause(&endpoint), Some(TimedOut));
}

#[test]
fn a_peer_that_stops_in_mid_message_gives_the_budget_back() {
    let budget = large_budget();
    let mut pair = Pair::established(Protocol::Weft, false, budget.clone());
    pair.send(1, pattern(2000 * KIB));
    pair.client.drive(pair.now, &mut pair.server, &mut pair.random);
    while pair.server.endpoint.poll_frame(pair.now).is_some() {}
    assert!(budget.used() > 0);
    assert_eq!(pair.server.endpoint.poll_timeout(), Some(pair.now + STALL_TIMEOUT));
    pair.server.endpoint.handle_timeout(pair.now + STALL_TIMEOUT);
    assert_eq!((cause(&pair.server.endpoint), budget.used()), (Some(TimedOut), 0));
}

#[test]
fn closing_before_wire_up_waits_only_if_something_is_queued() {
    let mut idle = Pair::connecting(Protocol::Weft, false, large_budget());
    idle.client.endpoint.close(idle.now);
    assert_eq!(commands(&mut idle.client.endpoint), [Command::Release]);

    let mut pair = Pair::connecting(Protocol::Weft, false, large_budget());
    pair.send(1, "last words".into());
    pair.client.endpoint.close(pair.now);
    assert_eq!(pair.client.endpoint.state(), State::Closing);
    pair.establish();
    pair.run();
    assert_eq!(pair.causes(), (Some(Closed), Some(PeerClosed)));
    assert_eq!(pair.server.take(1.into()).unwrap().payload, "last words");
}

#[test]
fn a_close_that_cannot_flush_times_out_and_fails_what_is_left() {
    let mut pair = Pair::established(Protocol::Weft, false, ReceiveBudget::new(0, 0));
    let stuck = pair.send(1, pattern(600 * KIB));
    pair.client.endpoint.close(pair.now);
    pair.run();
    assert_eq!(pair.causes(), (None, None));
    pair.advance(FLUSH_TIMEOUT);
    assert_eq!(pair.causes(), (Some(TimedOut), Some(PeerLost)));
    assert!(matches!(
        pair.client.completion(stuck),
        Some(Completion::Failed(TransferError::Ended(_)))
    ));
    assert_eq!(pair.server.take(TagFilter::ANY), None);
}

#[test]
fn a_close_is_not_called_clean_if_the_peer_cut_it_short() {
    let mut pair = Pair::established(Protocol::Weft, false, ReceiveBudget::new(0, 0));
    let stuck = pair.send(1, pattern(600 * KIB));
    pair.client.endpoint.close(pair.now);
    pair.run();
    pair.server.endpoint.close(pair.now);
    pair.run();
    assert_eq!(pair.causes(), (Some(PeerClosed), Some(Closed)));
    assert_eq!(pair.client.endpoint.counters().messages_unsent, 1);
    assert_eq!(pair.client.completion(stuck), failed(ended(PeerClosed)));
}

#[test]
fn a_forced_close_looks_like_a_lost_peer() {
    let mut pair = Pair::weft();
    pair.client.endpoint.abort(pair.now, Aborted.into());
    pair.run();
    assert_eq!(pair.causes(), (Some(Aborted), Some(PeerLost)));
    assert_eq!(
        (pair.client.endpoint.state(), pair.server.endpoint.state()),
        (State::Closed, State::Failed)
    );
}

#[test]
fn a_raw_client_that_stops_writing_still_gets_its_echo() {
    let mut pair = Pair::established(Protocol::Raw, true, large_budget());
    pair.server.endpoint.handle_bytes(pair.now, b"ping");
    pair.server.endpoint.handle_signal(pair.now, Signal::Eof);
    pair.run();
    assert_eq!(pair.client.take(TagFilter::ANY).unwrap().payload, "ping");
    assert_eq!(cause(&pair.server.endpoint), Some(PeerClosed));
}

#[test]
fn the_room_that_a_burst_took_is_given_back() {
    const BURST: usize = 10_000;
    let mut pair = Pair::weft();
    for _ in 0..BURST {
        pair.send_and_run(1, Bytes::new());
    }
    assert!(pair.server.endpoint.transfer.capacity() >= BURST);
    assert_eq!(iter::from_fn(|| pair.server.take(TagFilter::ANY)).count(), BURST);
    assert!(pair.server.endpoint.transfer.capacity() < 100);

    pair.send(2, Bytes::new());
    pair.client.endpoint.close(pair.now);
    pair.run();
    pair.server.endpoint.shrink();
    assert_eq!(pair.server.take(TagFilter::ANY).unwrap().tag, 2);
    pair.server.endpoint.shrink();
    assert_eq!(pair.server.endpoint.transfer.capacity(), 0);
}
