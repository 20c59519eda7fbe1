use super::{remote::put, *};
use crate::endpoint::memory::Rights;

const KEEPALIVE: Duration = Duration::from_secs(30);

fn with_keepalive(protocol: Protocol, transport: Transport) -> Pair {
    let client = Config { keepalive: Some(KEEPALIVE), ..large_budget().into() };
    let mut pair = Pair::new(protocol, transport, false, [client, large_budget().into()]);
    pair.establish();
    pair.run();
    pair
}

/// Advances the client's clock from deadline to deadline, while the server is stopped.
fn time_until_end(pair: &mut Pair) -> Duration {
    let start = pair.now;
    while let Some(deadline) = pair.client.endpoint.poll_timeout() {
        pair.now = deadline;
        pair.client.endpoint.handle_timeout(deadline);
        while pair.client.endpoint.poll_frame(deadline).is_some() {}
    }
    pair.now - start
}

#[test]
fn a_silent_peer_is_lost_in_the_stated_time_and_every_buffer_comes_back() {
    for transport in Transport::ALL {
        let mut pair = with_keepalive(Protocol::Weft, transport);
        pair.grant(KIB, Rights::ALL);
        for _ in 0..100 {
            pair.advance(KEEPALIVE / 3);
        }
        assert_eq!(pair.causes(), (None, None), "an idle peer that answers stays");

        let payload = pattern(KIB);
        let ids = [
            pair.post(put(0, payload.clone())),
            pair.send(1, payload.clone()),
            pair.post(Operation::Check),
        ];
        assert_eq!(time_until_end(&mut pair), KEEPALIVE);
        let end = pair.client.endpoint.end().unwrap().clone();
        assert!(end.cause() == EndCause::PeerLost && end.to_string().contains("keepalive"));
        for id in ids {
            assert_eq!(pair.client.completion(id), failed(ended(end.clone())));
        }
        assert!(payload.is_unique());
    }
}

#[test]
fn a_stall_of_this_side_is_not_blamed_on_the_peer() {
    let mut pair = with_keepalive(Protocol::Weft, Transport::Sockets);
    pair.advance(10 * KEEPALIVE);
    assert_eq!(pair.causes(), (None, None));
}

#[test]
fn a_raw_peer_is_probed_by_the_transport() {
    let mut pair = with_keepalive(Protocol::Raw, Transport::Verbs);
    for idle in 1..5 {
        let now = pair.now + idle * KEEPALIVE / 3;
        pair.client.endpoint.handle_timeout(now);
        assert_eq!(commands(&mut pair.client.endpoint), [Command::Probe { timeout: KEEPALIVE }]);
        assert!(pair.client.endpoint.poll_frame(now).is_none());
    }
}

#[test]
fn pings_do_not_let_a_peer_hold_borrowed_room_for_ever() {
    let mut pair = Pair::weft();
    let server = &mut pair.server.endpoint;
    let first = Header::First { segment: 0, total: 1 << 20, label: inbox::Label::Tag(0) };
    for (third, header) in (0..).zip([first].into_iter().chain([Header::Ping { number: 1 }; 3])) {
        let now = pair.now + third * STALL_TIMEOUT / 3;
        server.handle_bytes(now, Frame::from(header).chunk());
        server.handle_timeout(now);
        while server.poll_frame(now).is_some() {}
    }
    assert_eq!(cause(server), Some(EndCause::TimedOut));
}
