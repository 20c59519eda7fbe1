//! Rendezvous, active messages, and the operations that steer a connection's flow.

use super::{
    remote::{get, put},
    *,
};
use crate::endpoint::memory::Rights;

const CANCELLED: Option<Completion> = Some(Completion::Failed(TransferError::Cancelled));

#[test]
fn a_long_message_is_read_from_its_sender_and_exposed_only_meanwhile() {
    let mut pair = Pair::on(Transport::Verbs);
    pair.send_and_run(1, pattern(MAX_EAGER));
    assert_eq!(pair.server.device.lanes_opened, 0);

    let payload = pattern(MAX_EAGER + 1);
    let (long, after) = (pair.send(2, payload.clone()), pair.send(3, pattern(1)));
    pair.server.device.is_paused = true;
    pair.run();
    assert!(pair.client.device.exposed.is_some() && !pair.client.endpoint.withdraw(long));
    assert_eq!(pair.client.completion(after), None);
    pair.server.device.is_paused = false;
    pair.run();
    assert!(payload.is_unique() && pair.client.completion(long) == Some(SENT));
    let received = [(); 3].map(|()| pair.server.take(TagFilter::ANY).unwrap());
    assert!(received[1] == Message { tag: 2, payload } && received[2].tag == 3);
    assert_eq!(pair.server.endpoint.counters().messages_fetched, 1);
}

#[test]
fn a_message_that_cannot_be_read_comes_in_frames() {
    let faults: [fn(&mut Pair); 3] = [
        |pair| pair.client.device.is_exhausted = true,
        |pair| pair.client.device.accepts_no_lane = true,
        |pair| pair.server.device.is_exhausted = true,
    ];
    for fault in faults {
        let mut pair = Pair::on(Transport::Verbs);
        fault(&mut pair);
        pair.send_and_run(1, pattern(3 * MAX_EAGER));
        assert_eq!(pair.server.take(TagFilter::ANY).unwrap().payload, pattern(3 * MAX_EAGER));
        assert!(pair.client.device.exposed.is_none());
    }
}

#[test]
fn a_sender_that_waits_for_a_slow_reader_has_not_stalled() {
    for transport in Transport::ALL {
        let budget = ReceiveBudget::new(1 << 20, 1 << 20);
        let mut pair = Pair::configured(transport, large_budget().into(), budget.into());
        let ids = [1, 2].map(|tag| pair.send(tag, pattern(800 * KIB)));
        pair.run();
        pair.advance(2 * STALL_TIMEOUT);
        assert_eq!(pair.causes(), (None, None), "{transport}");
        assert_eq!(ids.map(|id| pair.client.completion(id)), [Some(SENT), None]);
        for tag in [1, 2] {
            assert_eq!(pair.server.take(TagFilter::ANY).unwrap().tag, tag);
            pair.run();
        }
    }
}

#[test]
fn a_rendezvous_may_wait_for_the_device_but_not_for_its_sender() {
    let mut slow = Pair::on(Transport::Verbs);
    slow.server.device.is_paused = true;
    slow.send_and_run(1, pattern(600 * KIB));
    slow.advance(2 * STALL_TIMEOUT);
    assert_eq!(slow.causes(), (None, None));

    let budget = large_budget();
    let mut pair = Pair::configured(Transport::Verbs, large_budget().into(), budget.clone().into());
    pair.send(1, pattern(600 * KIB));
    while pair.server.device.lanes_opened == 0 {
        assert!(pair.step());
    }
    assert!(budget.used() > 0);
    pair.server.endpoint.handle_timeout(pair.now + STALL_TIMEOUT);
    assert_eq!((cause(&pair.server.endpoint), budget.used()), (Some(EndCause::TimedOut), 0));
}

#[test]
fn a_close_waits_for_the_read_that_is_under_way() {
    let mut pair = Pair::on(Transport::Verbs);
    let id = pair.send(1, pattern(MAX_EAGER + 1));
    pair.server.device.is_paused = true;
    pair.run();
    pair.server.endpoint.close(pair.now);
    pair.run();
    pair.server.device.is_paused = false;
    pair.run();
    assert_eq!(pair.causes(), (Some(EndCause::PeerClosed), Some(EndCause::Closed)));
    assert!(pair.client.completion(id) == Some(SENT) && pair.server.take(1.into()).is_some());
}

#[test]
fn a_message_that_waits_for_room_can_be_cancelled_and_leaves_no_trace() {
    for (transport, room) in
        Transport::ALL.into_iter().flat_map(|transport| [(transport, 0), (transport, 1 << 20)])
    {
        let budget = ReceiveBudget::new(room, room);
        let mut pair = Pair::configured(transport, large_budget().into(), budget.clone().into());
        for _ in 0..3 {
            let id = pair.send(1, pattern(600 * KIB));
            pair.step();
            assert!(pair.client.endpoint.withdraw(id));
            assert_eq!(pair.client.completion(id), CANCELLED);
            pair.send_and_run(2, pattern(100 * KIB));
            assert_eq!(pair.server.take(TagFilter::ANY).unwrap().tag, 2);
            pair.run();
        }
        assert_eq!((budget.used(), pair.causes()), (0, (None, None)));
    }
}

#[test]
fn active_messages_go_to_their_handlers_and_never_to_a_receive() {
    let mut pair = Pair::weft();
    let active = |handler, len| Operation::SendActive { handler, payload: pattern(len).into() };
    pair.post(active(7, 1));
    pair.post(active(8, MAX_ACTIVE_MESSAGE));
    pair.run();
    let server = &mut pair.server.endpoint;
    assert_eq!(Vec::from_iter(iter::from_fn(|| server.poll_ready_handler())), [8, 7]);
    let (claim, message) = server.claim_active(8).unwrap();
    assert!(message.payload.len() == MAX_ACTIVE_MESSAGE && server.claim_active(8).is_none());
    server.cancel_receive(claim);
    assert!(server.poll_ready_handler() == Some(8) && server.claim_active(8).is_some());
    assert_eq!(pair.server.take(TagFilter::ANY), None);
    let too_large =
        TransferError::TooLarge { len: MAX_ACTIVE_MESSAGE + 1, limit: MAX_ACTIVE_MESSAGE };
    assert_eq!(pair.client.endpoint.post(active(7, MAX_ACTIVE_MESSAGE + 1)), Err(too_large));
}

#[test]
fn a_flush_waits_for_the_peer_and_a_check_for_nothing_else() {
    let mut pair = Pair::established(Protocol::Weft, false, ReceiveBudget::new(0, 0));
    pair.send(1, pattern(600 * KIB));
    let (flush, check) = (pair.post(Operation::Flush), pair.post(Operation::Check));
    pair.run();
    assert_eq!([flush, check].map(|id| pair.client.completion(id)), [None, Some(SENT)]);

    pair.server.endpoint.receive(TagFilter::ANY).unwrap();
    while pair.client.completion(flush).is_none() {
        assert!(pair.step());
    }
    assert_eq!(pair.server.endpoint.counters().messages_received, 1);
}

#[test]
fn a_put_overtakes_a_get_unless_a_fence_stands_between() {
    for (fence, expected) in [(None, "new"), (Some(Operation::Fence), "old")] {
        let mut pair = Pair::weft();
        pair.grant(3, Rights::ALL).write(0, b"old").unwrap();
        let id = pair.post(get(0, 3));
        fence.map(|fence| pair.post(fence));
        pair.post(put(0, "new"));
        pair.run();
        assert_eq!(
            pair.client.completion(id),
            Some(Completion::Done(Output::Bytes(expected.into())))
        );
    }
}

#[test]
fn a_purge_takes_back_what_has_not_begun() {
    let mut pair = Pair::established(Protocol::Weft, false, ReceiveBudget::new(0, 0));
    let region = pair.grant(1, Rights::ALL);
    let begun = pair.send(1, pattern(600 * KIB));
    let waiting = [pair.post(put(0, "x")), pair.send(2, pattern(1))];
    pair.run();
    assert_eq!(pair.client.endpoint.purge(), 2);
    assert_eq!(waiting.map(|id| pair.client.completion(id)), [CANCELLED; 2]);
    pair.server.endpoint.receive(TagFilter::ANY).unwrap();
    pair.run();
    assert_eq!((pair.client.completion(begun), region.read(0, 1).unwrap()[0]), (Some(SENT), 0));
}

#[test]
fn a_peer_that_reads_nothing_is_sent_fewer_buffers_than_it_has() {
    for len in [0, 8, 5000, 16 << 10, 100_000, MAX_EAGER] {
        let mut pair = Pair::on(Transport::Verbs);
        let (now, client) = (pair.now, &mut pair.client.endpoint);
        client.handle_bytes(now, Frame::from(Header::Credit { limit: u64::MAX }).chunk());
        let mut buffers = 0;
        for _ in 0..100 {
            client.send(0, pattern(len)).unwrap();
            let frames = std::iter::from_fn(|| client.poll_frame(now));
            buffers +=
                frames.map(|it| it.remaining()).sum::<usize>().div_ceil(MAX_RAW_VERBS_MESSAGE);
        }
        assert!((40..60).contains(&buffers), "{buffers} buffers for messages of {len}");
    }
}
