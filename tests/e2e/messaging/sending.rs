//! How a message ends.

use nix::sys::signal::Signal;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::*;
use crate::harness::{command, run};

fn to_b() -> SendMessageRequest {
    SendMessageRequest { peer: "b".into(), tag: 1, ..Default::default() }
}

/// Shows that no message lies between the one that fills `b` and a later one.
async fn assert_nothing_else_arrives(a: &Daemon, b: &Daemon) {
    assert_eq!(b.api().receive_message().await.unwrap().tag, 0);
    a.api().send_message("b", 9, noise(FILLING)).await.unwrap();
    assert_eq!(b.api().receive_message().await.unwrap().tag, 9);
    assert_eq!(inbox(b).await.used_bytes, 0);
}

#[tokio::test]
async fn sizes_around_each_boundary_arrive_between_unlike_mtus() {
    let with_mtu = |name, mtu| node(name).set("messaging.udp_mtu", mtu);
    let (a, b) = join(with_mtu("a", "4096"), with_mtu("b", "1024")).await;
    // A packet's headers take up to about 80 bytes.
    let packets = [1024, 2048, 4096].into_iter().flat_map(|edge| edge - 100..=edge + 1);
    let buffers = [64 << 10, 1 << 20].into_iter().flat_map(|edge| edge - 1..=edge + 1);
    let lengths: Vec<usize> = [0, 1].into_iter().chain(packets).chain(buffers).collect();
    for (from, to, name) in [(&a, &b, "b"), (&b, &a, "a")] {
        let mut receiver = to.api().receiver(subscription()).await.unwrap();
        for (sequence, &length) in (0..).zip(&lengths) {
            from.api().send_message(name, 7, noise(length)).await.unwrap();
            let message = receiver.take().await.unwrap();
            assert_eq!((message.sequence, message.tag), (sequence, 7));
            assert!(message.data == noise(length), "{length}");
        }
        let path = from.api().peer(name).await.unwrap().session.unwrap().paths.remove(0);
        assert_eq!((path.negotiated_mtu, path.black_hole), (1024, false));
    }
}

#[tokio::test]
async fn a_malformed_send_sends_nothing() {
    let (a, b) = pair().await;
    let item = |length, data: Bytes| SendMessageRequest { length, data, ..to_b() };
    for (items, field) in [
        (vec![], "peer"),
        (vec![item(None, "x".into())], "length"),
        (vec![item(Some(4 << 30), "x".into())], "length"),
        (vec![item(Some(2), "x".into())], "length"),
        (vec![item(Some(1), "x".into()), item(None, "y".into())], "length"),
        (vec![item(Some(5 << 20), noise(5 << 20))], "data"),
        (vec![SendMessageRequest { timeout: millis(0), ..item(Some(0), Bytes::new()) }], "timeout"),
    ] {
        let failed = a.api().messaging().send_message(tokio_stream::iter(items)).await;
        assert_eq!(bad_field(&failed.unwrap_err()), field);
    }
    let unknown = a.api().send_message("c", 0, "x").await.unwrap_err();
    assert_fails(&unknown, Code::NotFound, "PEER_NOT_FOUND");
    a.api().send_message("b", 0, "first").await.unwrap();
    assert_eq!(b.api().receive_message().await.unwrap().sequence, 0);
}

#[tokio::test]
async fn a_full_inbox_holds_a_sender_back_until_it_has_room_or_times_out() {
    let (a, b) = pair_with_full_inbox(node("a")).await;
    let hasty = SendMessageRequest { timeout: millis(300), ..to_b() };
    let late = a.api().send_message_with(hasty, noise(FILLING)).await.unwrap_err();
    assert_never_arrives(&late, Code::DeadlineExceeded, "MESSAGE_TIMED_OUT");
    let huge = a.api().send_message("b", 1, noise(1 << 20)).await.unwrap_err();
    assert_never_arrives(&huge, Code::FailedPrecondition, "TOO_LARGE_FOR_PEER");

    let patient = queue(a.api(), 2, noise(FILLING)).await;
    assert_eq!(b.api().receive_message().await.unwrap().tag, 0);
    patient.await.unwrap().unwrap();
    assert_eq!(b.api().receive_message().await.unwrap().tag, 2);
}

#[tokio::test]
async fn a_full_outbox_refuses_more() {
    let a = node("a").set("messaging.outbox", "1MiB").start().await;
    a.api().add_peer("b", &private_address()).await.unwrap();
    let _waiting = queue(a.api(), 0, noise(FILLING)).await;
    let refused = a.api().send_message("b", 1, noise(FILLING)).await.unwrap_err();
    assert_fails(&refused, Code::ResourceExhausted, "QUEUE_FULL");
}

#[tokio::test]
async fn cancelling_the_call_cancels_the_message() {
    let (a, b) = pair_with_full_inbox(node("a")).await;
    queue(a.api(), 1, noise(FILLING)).await.abort();
    metric(&a, "weft_messages_sent_total", &[("outcome", "cancelled")], 1).await;
    assert_nothing_else_arrives(&a, &b).await;
}

#[tokio::test]
async fn a_further_item_cancels_a_cancellable_message_and_the_call_says_so() {
    let (a, b) = pair_with_full_inbox(node("a")).await;
    let (items, stream) = mpsc::channel(2);
    let (length, data) = (Some(FILLING as u64), noise(FILLING));
    items.send(SendMessageRequest { cancellable: true, length, data, ..to_b() }).await.unwrap();
    let cancel = async {
        metric(&b, "weft_inbox_waiting_peers", &[], 1).await;
        items.send(SendMessageRequest::default()).await.unwrap();
    };
    let mut client = a.api().messaging();
    let (ended, ()) = tokio::join!(client.send_message(ReceiverStream::new(stream)), cancel);
    assert_never_arrives(&ended.unwrap_err(), Code::Cancelled, "MESSAGE_CANCELLED");
    assert_nothing_else_arrives(&a, &b).await;
}

#[tokio::test]
async fn a_message_that_a_stopped_peer_may_have_says_so() {
    let (a, b) = pair().await;
    a.api().send_message("b", 0, "warm").await.unwrap();
    b.freeze().await;
    let hasty = SendMessageRequest { timeout: millis(1000), ..to_b() };
    let late = a.api().send_message_with(hasty, "late".into()).await.unwrap_err();
    assert_fails(&late, Code::DeadlineExceeded, "MESSAGE_TIMED_OUT");
    assert_eq!(error_metadata(&late, "may_arrive").as_deref(), Some("true"));

    let probe = PingPeerRequest { name: "b".into(), probe: true, timeout: millis(50), route: None };
    let silent = a.api().messaging().ping_peer(probe).await.unwrap_err();
    assert_fails(&silent, Code::DeadlineExceeded, "PING_TIMED_OUT");
    b.signal(Signal::SIGCONT);
    a.api().send_message("b", 2, "the session goes on").await.unwrap();
}

#[tokio::test]
async fn a_node_without_a_descriptor_for_a_dial_does_not_call_its_peer_unreachable() {
    let a = node("a").set("messaging.peer_timeout", "1s").start().await;
    a.api().add_peer("b", &private_address()).await.unwrap();
    a.api().peer_when("b", |peer| peer.state() == PeerState::Lost).await;
    run(command("prlimit").args([&format!("--pid={}", a.pid()), "--nofile=3:"])).await.succeeded();
    let failed = a.api().send_message("b", 0, "x").await.unwrap_err();
    assert_never_arrives(&failed, Code::ResourceExhausted, "OUT_OF_DESCRIPTORS");
    assert!(failed.message().contains("the process may have 3"), "{failed:?}");
}
