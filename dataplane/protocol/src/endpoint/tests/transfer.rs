use super::{
    super::credit::{MESSAGE_COST, WINDOW},
    *,
};

#[test]
fn messages_arrive_whole_and_in_order_whatever_the_budget() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let budget = ReceiveBudget::new(random.u64(..2 << 20), random.u64(..2 << 20));
        let echo = random.bool();
        let mut pair = Pair::established(Protocol::Weft, echo, budget.clone());
        let source = pattern(3 * WINDOW as usize);
        let around_window = WINDOW as usize - MESSAGE_COST as usize - 1 + random.usize(..3);
        let payloads: Vec<_> = (0..12)
            .map(|_| [0, 1, around_window, random.usize(..source.len())][random.usize(..4)])
            .map(|len| source.slice(source.len() - len..))
            .collect();
        for (tag, payload) in payloads.iter().enumerate() {
            pair.send(tag as u64, payload.clone());
        }
        for (tag, payload) in payloads.into_iter().enumerate() {
            if random.bool() {
                pair.run();
            }
            let receiver: fn(&mut Pair) -> &mut Side =
                if echo { |pair| &mut pair.client } else { |pair| &mut pair.server };
            let id = receiver(&mut pair).endpoint.receive(TagFilter::ANY).unwrap();
            pair.run();
            let expected = Completion::Claimed(Message { tag: tag as u64, payload });
            assert!(
                receiver(&mut pair).completion(id) == Some(expected),
                "seed {seed}, message {tag}"
            );
            receiver(&mut pair).endpoint.consume(id);
        }
        assert_eq!(budget.used(), 0, "seed {seed}");
    }
}

#[test]
fn receives_match_on_tag_and_mask_in_order() {
    let mut pair = Pair::weft();
    let odd = TagFilter { tag: 1, mask: 1 };
    let posted =
        [pair.server.endpoint.receive(odd).unwrap(), pair.server.endpoint.receive(odd).unwrap()];
    for tag in [2, 3, 4, 5, 7, 4] {
        pair.send(tag, Bytes::new());
    }
    pair.run();
    for (id, tag) in posted.into_iter().zip([3, 5]) {
        assert_eq!(
            pair.server.completion(id),
            Some(Completion::Claimed(Message { tag, payload: Bytes::new() }))
        );
    }
    let taken = [4.into(), 9.into(), TagFilter::ANY, TagFilter::ANY]
        .map(|filter| Some(pair.server.take(filter)?.tag));
    assert_eq!(taken, [Some(4), None, Some(2), Some(7)]);
}

#[test]
fn a_cancelled_receive_puts_its_message_back_in_its_place() {
    let mut pair = Pair::weft();
    pair.send(1, "first".into());
    pair.send_and_run(2, "second".into());
    let cancelled = pair.server.endpoint.receive(TagFilter::ANY).unwrap();
    let next = pair.server.endpoint.receive(1.into()).unwrap();
    assert_eq!(pair.server.completion(next), None);
    pair.server.endpoint.cancel_receive(cancelled);
    assert!(matches!(
        pair.server.completion(next),
        Some(Completion::Claimed(Message { tag: 1, .. }))
    ));
    pair.server.endpoint.cancel_receive(next);
    assert_eq!(pair.server.take(TagFilter::ANY).unwrap().payload, "first");
}

#[test]
fn a_slow_receiver_stops_the_sender_and_both_queues_stay_bounded() {
    let budget = ReceiveBudget::new(1 << 30, WINDOW);
    let mut pair = Pair::established(Protocol::Weft, false, budget.clone());
    let mut posted = 0;
    while pair.client.endpoint.send(0, pattern(KIB)).is_ok() {
        posted += 1;
        pair.run();
    }
    assert_eq!(pair.client.endpoint.send(0, Bytes::new()), Err(TransferError::QueueFull));
    let (sender, receiver) = (pair.client.endpoint.counters(), pair.server.endpoint.counters());
    assert_eq!(receiver.messages_unread, 2 * WINDOW / (KIB as u64 + MESSAGE_COST));
    assert_eq!(
        (sender.messages_queued, sender.credit_stalls, budget.used()),
        (MAX_PENDING as u64, 1, WINDOW)
    );

    for _ in 0..posted {
        assert_eq!(pair.server.take(TagFilter::ANY).unwrap().payload.len(), KIB);
        pair.run();
    }
    assert_eq!(pair.client.endpoint.counters().messages_sent, posted);
}

#[test]
fn a_large_message_waits_for_budget_that_another_connection_gives_back() {
    let budget = ReceiveBudget::new(1 << 20, 1 << 20);
    let [mut first, mut second] =
        [(); 2].map(|()| Pair::established(Protocol::Weft, false, budget.clone()));
    first.send_and_run(1, pattern(1000 * KIB));
    let waiting = second.send_and_run(2, pattern(1000 * KIB));
    assert_eq!(second.client.completion(waiting), None);

    first.server.take(TagFilter::ANY).unwrap();
    assert_eq!(second.server.endpoint.poll_timeout(), Some(second.now + BUDGET_RETRY));
    second.advance(BUDGET_RETRY);
    assert_eq!(second.client.completion(waiting), Some(SENT));
    drop((first, second));
    assert_eq!(budget.used(), 0);
}

#[test]
fn a_raw_send_that_has_begun_cannot_be_withdrawn() {
    let mut pair = Pair::established(Protocol::Raw, false, large_budget());
    let (begun, queued) = (pair.send(0, pattern(600 * KIB)), pair.send(0, pattern(1)));
    let (now, client) = (pair.now, &mut pair.client.endpoint);
    let first = client.poll_frame(now).unwrap();
    assert!(!client.withdraw(begun) && client.withdraw(queued));
    let frames = iter::once(first).chain(iter::from_fn(|| client.poll_frame(now)));
    assert_eq!(frames.map(|frame| frame.payload().len()).sum::<usize>(), 600 * KIB);
}

#[test]
fn a_raw_peer_is_held_back_by_not_reading() {
    let mut pair = Pair::established(Protocol::Raw, false, large_budget());
    for _ in 0..100 {
        pair.send(0, pattern(16 * KIB));
    }
    pair.run();
    assert_eq!(
        (pair.server.endpoint.counters().messages_unread, pair.server.endpoint.wants_bytes()),
        (16, false)
    );
    pair.server.take(TagFilter::ANY).unwrap();
    assert!(pair.server.endpoint.wants_bytes());
}

#[test]
fn operations_that_cannot_work_are_refused() {
    let mut raw = Pair::established(Protocol::Raw, true, large_budget());
    assert_eq!(raw.client.endpoint.send(7, Bytes::new()), Err(TransferError::Tagged));
    assert_eq!(raw.server.endpoint.receive(TagFilter::ANY), Err(TransferError::Echoing));
    let refused = Pair::weft().client.endpoint.send(0, vec![0; MAX_MESSAGE + 1].into());
    assert_eq!(refused, Err(TransferError::TooLarge { len: MAX_MESSAGE + 1, limit: MAX_MESSAGE }));
}

#[test]
fn a_peer_that_breaks_the_protocol_ends_its_connection_and_holds_no_budget() {
    let first = |segment, total| Header::First { segment, total, label: inbox::Label::Tag(0) };
    for (headers, what) in [
        (vec![first(0, u32::MAX)], "over the limit"),
        (vec![first(WINDOW as u32, 1 << 20)], "more than its credit"),
        (vec![first(9, 8)], "do not add up"),
        (vec![first(0, 8), first(0, 8)], "do not add up"),
        (vec![Header::More { segment: 0 }], "do not add up"),
        (vec![Header::Close { answers: false }, first(0, 0)], "after closing"),
    ] {
        let budget = large_budget();
        let mut pair = Pair::established(Protocol::Weft, false, budget.clone());
        for header in headers {
            pair.server.endpoint.handle_bytes(pair.now, Frame::new(header, Bytes::new()).chunk());
        }
        let end = pair.server.endpoint.end().unwrap();
        assert!(end.cause() == EndCause::ProtocolError && end.to_string().contains(what), "{end}");
        assert_eq!(budget.used(), 0);
    }
}
