use super::*;
use crate::handshake::{RejectCause, Rejection};

const SECOND: Duration = Duration::from_secs(1);

/// A client that tries verbs, and then `others`.
fn dial(now: Instant, protocol: Protocol, others: &[Transport]) -> Endpoint {
    Endpoint::connect(now, protocol, (Transport::Verbs, others), TIMEOUT, large_budget())
}

fn dial_both(now: Instant) -> Endpoint {
    dial(now, Protocol::Weft, &[Transport::Sockets])
}

fn accept(now: Instant, protocol: Protocol, echo: bool) -> Endpoint {
    Endpoint::accept(now, protocol, Transport::Verbs, now, echo, large_budget())
}

/// A client whose request has gone out on verbs, with sockets still to try.
fn requesting(now: Instant) -> Endpoint {
    let mut client = dial_both(now);
    client.handle_signal(now, Signal::AddressResolved);
    client.handle_signal(now, Signal::Reached);
    assert_eq!(commands(&mut client).last(), Some(&Command::SendRequest));
    client
}

#[test]
fn each_step_is_timed_from_the_end_of_the_last() {
    let start = Instant::now();
    let mut client = dial_both(start);
    client.handle_signal(start + SECOND, Signal::AddressResolved);
    client.handle_signal(start + 3 * SECOND, Signal::Reached);
    client.handle_signal(start + 6 * SECOND, Signal::Answered(&accept_reply()));
    client.handle_signal(start + 10 * SECOND, Signal::Established);

    let steps: Vec<_> =
        client.setup().steps.iter().map(|step| (step.kind, step.duration.as_secs())).collect();
    use StepKind::*;
    assert_eq!(steps, [(ResolveAddress, 1), (ResolveRoute, 2), (Request, 3), (WireUp, 4)]);
    assert_eq!(
        commands(&mut client),
        [
            Command::Dial { transport: Transport::Verbs, timeout: TIMEOUT / 2 },
            Command::ResolveRoute { timeout: TIMEOUT / 2 - SECOND },
            Command::SendRequest,
            Command::Confirm,
            Command::Announce,
        ]
    );
    assert_eq!((client.state(), client.poll_timeout()), (State::Established, None));
}

#[test]
fn a_path_from_the_sa_is_timed_apart_from_the_route() {
    use StepKind::*;
    let start = Instant::now();
    let asking = || {
        let mut client = dial_both(start);
        client.handle_signal(start, Signal::AddressResolved);
        client.handle_signal(start, Signal::AskingSa);
        client
    };
    let steps = |client: &Endpoint| -> Vec<_> {
        client.setup().steps[1..].iter().map(|step| (step.kind, step.duration.as_secs())).collect()
    };
    for (heard, flight, route) in [(4, 2, 1), (2, 1, 0)] {
        let (mut client, now) = (asking(), start + heard * SECOND);
        client.handle_signal(now, Signal::AskedSa { queued: SECOND, flight: 2 * SECOND });
        client.handle_signal(now, Signal::Reached);
        assert_eq!(steps(&client), [(SaWait, 1), (SaRoundTrip, flight), (ResolveRoute, route)]);
    }

    let mut unanswered = asking();
    unanswered.handle_timeout(start + TIMEOUT / 2);
    assert_eq!(steps(&unanswered), [(SaWait, 5)]);
    let (_, end) = &unanswered.setup().fallbacks[0];
    assert_eq!(end.to_string(), "unreachable: the SA gave no path within 5.000 s");
}

#[test]
fn falls_back_only_where_no_listener_saw_the_request() {
    use EndCause::*;
    let now = Instant::now();
    for failure in [NoDevice, Unreachable, NobodyListening] {
        let mut client = requesting(now);
        client.handle_signal(now, Signal::Failed(failure.into()));
        assert_eq!(
            commands(&mut client),
            [Command::Dial { transport: Transport::Sockets, timeout: TIMEOUT }]
        );
        assert_eq!(client.setup().fallbacks, [(Transport::Verbs, failure.into())]);
        client.handle_signal(now, Signal::Failed(NobodyListening.into()));
        assert_eq!(cause(&client), Some(NobodyListening));
    }

    let rejection = Rejection::new(RejectCause::Operator, "not today");
    let reject = Reply::rejecting(Id { run: 1, sequence: 1 }, rejection.clone()).encode();
    for (signal, end) in [
        (Signal::Refused(&reject), Rejected),
        (Signal::Refused(&[0; 148]), Refused),
        (Signal::Answered(&[0; 196]), ProtocolError),
        (Signal::Failed(LocalError.into()), LocalError),
    ] {
        let mut client = requesting(now);
        client.handle_signal(now, signal);
        assert_eq!((commands(&mut client), cause(&client)), (vec![Command::Release], Some(end)));
        assert_eq!(client.end().unwrap().rejection(), (end == Rejected).then_some(&rejection));
    }
}

#[test]
fn a_silent_request_is_given_up_only_when_the_peer_says_that_it_has_no_device() {
    let now = Instant::now();
    let mut client = requesting(now);
    let due = client.poll_timeout().unwrap();
    assert!(due < now + SECOND);
    client.handle_timeout(due);
    assert_eq!(commands(&mut client), [Command::Inquire]);
    assert_eq!(client.poll_timeout(), Some(now + TIMEOUT));
    client.handle_signal(due, Signal::PeerLacksVerbs);
    let again = Command::Dial { transport: Transport::Sockets, timeout: now + TIMEOUT - due };
    assert_eq!(commands(&mut client), [again]);
    assert_eq!(client.setup().fallbacks[0].1.cause(), EndCause::NoDevice);

    let mut accepted = requesting(now);
    accepted.handle_signal(now, Signal::Answered(&accept_reply()));
    accepted.handle_timeout(due);
    accepted.handle_signal(due, Signal::PeerLacksVerbs);
    assert_eq!(commands(&mut accepted), [Command::Confirm]);

    for (protocol, others) in [(Protocol::Raw, &[Transport::Sockets][..]), (Protocol::Weft, &[])] {
        let mut client = dial(now, protocol, others);
        client.handle_signal(now, Signal::AddressResolved);
        client.handle_signal(now, Signal::Reached);
        assert_eq!(client.poll_timeout(), Some(now + TIMEOUT));
    }
}

#[test]
fn a_transport_has_its_share_to_reach_the_peer_and_all_the_rest_to_hear_back() {
    let now = Instant::now();
    let mut silent = dial_both(now);
    assert_eq!(silent.poll_timeout(), Some(now + TIMEOUT / 2));
    silent.handle_timeout(now + TIMEOUT / 2);
    assert_eq!(
        (silent.setup().transport, silent.poll_timeout()),
        (Transport::Sockets, Some(now + TIMEOUT))
    );
    silent.handle_timeout(now + TIMEOUT);
    assert_eq!(cause(&silent), Some(EndCause::Unreachable));

    let mut undecided = requesting(now);
    undecided.handle_timeout(now + TIMEOUT / 2);
    assert_eq!(undecided.state(), State::Connecting);
    undecided.handle_timeout(now + TIMEOUT);
    assert_eq!(
        (cause(&undecided), undecided.setup().transport),
        (Some(EndCause::TimedOut), Transport::Verbs)
    );
}

#[test]
fn operations_before_wire_up_are_replayed_in_order() {
    let mut pair = Pair::connecting(Protocol::Weft, false, large_budget());
    let sends: Vec<_> = (0..5).map(|tag| pair.send(tag, pattern(100))).collect();
    assert!(pair.client.endpoint.withdraw(sends[2]));
    assert!(pair.client.endpoint.poll_frame(pair.now).is_none());
    pair.establish();
    pair.run();
    let tags: Vec<_> =
        iter::from_fn(|| pair.server.take(TagFilter::ANY)).map(|message| message.tag).collect();
    assert_eq!(tags, [0, 1, 3, 4]);
    assert_eq!(pair.client.completion(sends[4]), Some(SENT));
}

#[test]
fn operations_before_wire_up_all_fail_with_its_cause() {
    let mut pair = Pair::connecting(Protocol::Weft, false, large_budget());
    let operations =
        [pair.send(1, pattern(1)), pair.client.endpoint.receive(TagFilter::ANY).unwrap()];
    pair.client.endpoint.handle_signal(pair.now, Signal::Failed(EndCause::NobodyListening.into()));
    for id in operations {
        assert_eq!(pair.client.completion(id), failed(ended(EndCause::NobodyListening)));
    }
}

#[test]
fn a_queued_raw_message_that_verbs_cannot_carry_fails_alone() {
    let now = Instant::now();
    let mut server = accept(now, Protocol::Raw, false);
    let large = server.send(0, pattern(MAX_RAW_VERBS_MESSAGE + 1)).unwrap();
    server.send(0, pattern(MAX_RAW_VERBS_MESSAGE)).unwrap();
    server.handle_signal(now, Signal::Established);
    let failure =
        TransferError::TooLarge { len: MAX_RAW_VERBS_MESSAGE + 1, limit: MAX_RAW_VERBS_MESSAGE };
    assert_eq!(server.poll_completion(), Some((large, Completion::Failed(failure))));
    assert_eq!(server.poll_frame(now).unwrap().remaining(), MAX_RAW_VERBS_MESSAGE);
}

#[test]
fn data_that_overtakes_the_established_event_is_kept() {
    let mut pair = Pair::connecting(Protocol::Raw, false, large_budget());
    pair.server.endpoint.handle_bytes(pair.now, b"early");
    pair.server.endpoint.handle_signal(pair.now, Signal::Established);
    assert_eq!(commands(&mut pair.server.endpoint), [Command::Announce]);
    assert_eq!(pair.server.take(TagFilter::ANY).unwrap().payload, "early");
}

#[test]
fn any_input_in_any_state_leads_to_one_final_command() {
    let reply = accept_reply();
    for seed in 0..3000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut now = Instant::now();
        let protocol = [Protocol::Weft, Protocol::Raw][random.usize(..2)];
        let mut endpoint = match random.bool() {
            true => dial(now, protocol, &[Transport::Sockets]),
            false => accept(now, protocol, random.bool()),
        };
        let (mut posted, mut given) = (0, Vec::new());
        for _ in 0..25 {
            match random.u8(..30) {
                0..=2 => endpoint.handle_signal(now, Signal::AddressResolved),
                3..=5 => endpoint.handle_signal(now, Signal::Reached),
                6..=8 => endpoint.handle_signal(now, Signal::Answered(&reply)),
                9..=11 => endpoint.handle_signal(now, Signal::Established),
                12..=14 => endpoint.handle_signal(now, Signal::Drained),
                15 => endpoint.handle_signal(now, Signal::Refused(&reply)),
                16 => endpoint.handle_signal(now, Signal::Eof),
                17 => endpoint.handle_signal(now, Signal::Disconnected),
                18 => endpoint.handle_signal(now, Signal::Failed(EndCause::Unreachable.into())),
                19 => endpoint.close(now),
                20..=21 => posted += usize::from(endpoint.send(0, pattern(9)).is_ok()),
                22 => posted += usize::from(endpoint.receive(TagFilter::ANY).is_ok()),
                23..=25 => drop(endpoint.poll_frame(now)),
                26..=28 => {
                    let mut frame = [0; 16];
                    (frame[0], frame[3], frame[7]) =
                        (random.u8(..6), random.u8(..2), random.u8(..2));
                    endpoint.handle_bytes(now, &frame);
                }
                _ => {
                    now += 4 * SECOND;
                    endpoint.handle_timeout(now);
                }
            }
            given.extend(commands(&mut endpoint));
        }
        assert!(
            endpoint.poll_timeout().is_some()
                || matches!(endpoint.phase, Phase::Open | Phase::Ended(_))
        );
        endpoint.abort(now, EndCause::Aborted.into());
        given.extend(commands(&mut endpoint));

        let count = |command| given.iter().filter(|&&given| given == command).count();
        assert_eq!(
            (count(Command::Release), given.last()),
            (1, Some(&Command::Release)),
            "seed {seed}"
        );
        assert!(count(Command::Announce) <= 1, "seed {seed}");
        assert_eq!(iter::from_fn(|| endpoint.poll_completion()).count(), posted, "seed {seed}");
    }
}
