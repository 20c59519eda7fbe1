//! Moving data.

use futures_util::future::join_all;

use super::*;
use crate::harness::bad_field;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

pub(super) async fn messages_of_up_to_16_mib_arrive_intact_both_ways(transport: Transport) {
    let pair = Pair::start(transport).await;
    let (near, far) = pair.connect().await;
    // Around a verbs buffer less a header, the first credit less a message's cost, and a segment.
    let edges = [16 * KIB - 16, 256 * KIB - 128, 256 * KIB]
        .into_iter()
        .flat_map(|edge| [edge - 1, edge, edge + 1]);
    let sizes: Vec<_> = [0, 1].into_iter().chain(edges).chain([MIB + 7, 16 * MIB]).collect();
    for (tag, &size) in (0..).zip(&sizes) {
        for (sender, from, receiver, to) in
            [(&pair.client, &near, &pair.server, &far), (&pair.server, &far, &pair.client, &near)]
        {
            let payload = noise(tag, size);
            sender.send(from, tag, payload.clone()).await.unwrap();
            let received = receiver.receive(to).await.unwrap();
            assert!(received == (tag, payload), "{size} bytes were damaged");
        }
    }

    let (messages, bytes) = (sizes.len() as u64, sizes.iter().sum::<usize>() as u64);
    for counters in [
        pair.client.established(&near).await.counters.unwrap(),
        pair.server.established(&far).await.counters.unwrap(),
    ] {
        assert_eq!((counters.messages_sent, counters.bytes_sent), (messages, bytes));
        assert_eq!(
            (counters.messages_received, counters.bytes_received, counters.messages_unread),
            (messages, bytes, 0)
        );
    }
    let metrics = pair.daemon.metrics().await;
    let labels = [("transport", if pair.is_verbs() { "verbs" } else { "sockets" })];
    assert_eq!(metrics.value("weft_connection_received_bytes_total", &labels), Some(bytes as f64));
    assert_eq!(metrics.value("weft_connections", &labels), Some(1.0));
    assert_eq!(metrics.value("weft_connection_setup_seconds_count", &labels), Some(1.0));
}

pub(super) async fn receives_match_on_tag_and_mask(transport: Transport) {
    let pair = Pair::start(transport).await;
    let (near, far) = pair.connect().await;
    for (tag, text) in [(0x10, "a"), (0x21, "b"), (0x22, "c"), (0x10, "d"), (u64::MAX, "e")] {
        pair.client.send(&near, tag, text).await.unwrap();
    }
    for (tag, mask, text) in
        [(u64::MAX, None, "e"), (0x20, Some(0xf0), "b"), (0x10, None, "a"), (7, Some(0), "c")]
    {
        assert_eq!(pair.server.receive_with(matching(&far, tag, mask)).await.unwrap().1, text);
    }
    let hasty = ReceiveRequest { timeout: millis(1), ..matching(&far, 0x11, None) };
    let none = pair.server.receive_with(hasty).await;
    assert_eq!(none.unwrap_err().code(), Code::DeadlineExceeded);
    assert_eq!(pair.server.receive(&far).await.unwrap(), (0x10, "d".into()));
}

pub(super) async fn a_cancelled_receive_consumes_nothing(transport: Transport) {
    let pair = Pair::start(transport).await;
    let (near, far) = pair.connect().await;
    // The first fits in HTTP/2's window, and leaves the daemon whether or not the client reads.
    for payload in [noise(1, 100), noise(2, 8 * MIB)] {
        pair.client.send(&near, 5, payload.clone()).await.unwrap();
        drop(pair.server.begin_receive(matching(&far, 5, None)).await.unwrap());
        let mut loan = pair.server.begin_receive(matching(&far, 5, None)).await.unwrap();
        assert!(loan.read().await.unwrap() == (5, payload.clone()));
        drop(loan);
        assert!(pair.server.receive(&far).await.unwrap() == (5, payload));
        assert_eq!(pair.server.established(&far).await.counters.unwrap().messages_unread, 0);
    }
}

pub(super) async fn a_slow_receiver_stops_its_sender_and_loses_nothing(transport: Transport) {
    let pair = Pair::start_with(transport, frugal()).await;
    let target = pair.listen(pair.listener(Policy::Accept)).await;
    let (near, far) = pair.connect_to(target.clone()).await;
    let send_all = async {
        for tag in 0..30 {
            pair.client.send(&near, tag, noise(tag, 100 * KIB)).await.unwrap();
        }
        pair.client.send(&near, 30, noise(30, 2 * MIB)).await.unwrap();
    };
    let receive_late = async {
        // 512 KiB of room holds five, and part of the sixth.
        pair.server.traffic(&far, |it| it.messages_unread == 5).await;
        pair.client.traffic(&near, |it| it.messages_queued == 1 && it.messages_sent == 5).await;
        let behind = pair.client.send_within(500, &near, 99, "withdrawn".into()).await.unwrap_err();
        assert_fails(&behind, Code::DeadlineExceeded, "SEND_TIMED_OUT");
        assert_eq!(pair.server.established(&far).await.counters.unwrap().messages_received, 5);

        let (other_near, other_far) = pair.connect_to(target).await;
        pair.client.send(&other_near, 0, "not held up").await.unwrap();
        assert_eq!(pair.server.receive(&other_far).await.unwrap().1, "not held up");

        for tag in 0..=30 {
            let size = if tag < 30 { 100 * KIB } else { 2 * MIB };
            let received = pair.server.receive(&far).await.unwrap();
            assert!(received == (tag, noise(tag, size)), "message {tag}");
        }
    };
    tokio::join!(send_all, receive_late);
    assert!(pair.client.established(&near).await.counters.unwrap().credit_stalls > 0);
    let metrics = pair.daemon.metrics().await;
    assert_eq!(metrics.value("weft_connection_receive_budget_used_bytes", &[]), Some(0.0));
}

pub(super) async fn many_connections_share_their_buffers(transport: Transport) {
    let pair = Pair::start_with(transport, frugal()).await;
    let target = pair.listen(Listener { echo: true, ..pair.listener(Policy::Accept) }).await;
    let converse = async |tag| {
        let near = pair.client.connect(target.clone()).await.unwrap().id;
        let payload = noise(tag, 600 * KIB);
        pair.client.send(&near, tag, payload.clone()).await.unwrap();
        assert!(pair.client.receive(&near).await.unwrap() == (tag, payload), "connection {tag}");
        assert_eq!(pair.client.close(&near, false).await.unwrap().cause(), EndCause::Closed);
    };
    join_all((0..16).map(converse)).await;
    pair.server.delete(NAME).await.unwrap();
    pair.server_holds_nothing().await;
}

pub(super) async fn a_raw_connection_echoes_and_holds_back_a_fast_peer(transport: Transport) {
    let pair = Pair::start(transport).await;
    let near = pair.client.connect(pair.listen(raw_echo(&pair)).await).await.unwrap().id;
    assert_eq!(bad_field(&pair.client.send(&near, 1, "tagged").await.unwrap_err()), "tag");
    if pair.is_verbs() {
        let refused = pair.client.send(&near, 0, noise(0, 16 * KIB + 1)).await.unwrap_err();
        assert_eq!(bad_field(&refused), "data");
    }
    let far = pair.server.settled().await.remove(0).id;
    assert_eq!(error_reason(&pair.server.receive(&far).await.unwrap_err()), "ECHOING");

    // The client does not receive yet, so it takes only its own 256 KiB, and what its buffers hold.
    let sent = noise(1, 640 * KIB);
    for chunk in sent.chunks(16 * KIB) {
        pair.client.send(&near, 0, sent.slice_ref(chunk)).await.unwrap();
    }
    pair.server.traffic(&far, |it| it.bytes_received == sent.len() as u64).await;
    let held = pair.client.traffic(&near, |it| it.bytes_received >= 250 * KIB as u64).await;
    assert!(held.bytes_received <= 320 * KIB as u64, "{held:#?}");

    let mut echoed = Vec::new();
    while echoed.len() < sent.len() {
        echoed.extend_from_slice(&pair.client.receive(&near).await.unwrap().1);
    }
    assert!(echoed == sent);
    assert_eq!(pair.client.close(&near, false).await.unwrap().cause(), EndCause::Closed);
    assert_eq!(pair.server.end(&far).await.cause(), EndCause::PeerClosed);
}
