//! Metrics and spans.

use super::*;
use crate::harness::{Collector, attribute};

#[tokio::test]
async fn metrics_count_exactly_and_name_no_peer() {
    let (a, b) = tokio::join!(node("secretive").start(), node("b").start());
    assert_eq!(a.metrics().await.value("weft_ud_retransmits_total", &[]), Some(0.0));
    a.api().add_peer("b", &address(&b).await).await.unwrap();
    for length in [10, 100_000] {
        a.api().send_message("b", 0, noise(length)).await.unwrap();
    }
    b.api().receive_message().await.unwrap();

    let (sender, receiver) = (a.metrics().await, b.metrics().await);
    for (metrics, name, labels, value) in [
        (&sender, "weft_messages_sent_total", &[("outcome", "delivered")][..], 2.0),
        (&sender, "weft_messages_sent_total", &[("outcome", "failed")], 0.0),
        (&sender, "weft_messages_delivered_bytes_total", &[], 100_010.0),
        (&sender, "weft_outbox_used_bytes", &[], 0.0),
        (&sender, "weft_ud_rail_up", &[("route", "udp")], 1.0),
        (&receiver, "weft_messages_received_total", &[], 2.0),
        (&receiver, "weft_inbox_used_bytes", &[], 100_256.0),
        (&receiver, "weft_peers", &[("state", "connected")], 1.0),
    ] {
        assert_eq!(metrics.value(name, labels), Some(value), "{name}");
    }
    assert!(receiver.value("weft_ud_received_bytes_total", &[]) > Some(100_010.0));
    assert!(!receiver.0.contains("secretive"));
}

#[tokio::test]
async fn sends_pings_and_first_contact_have_spans() {
    let collector = Collector::start().await;
    let a = node("a").args(["--otlp", &collector.url]);
    let (a, _b) = join(a, node("b").set("messaging.inbox", "1MiB")).await;
    a.api().ping("b").await.unwrap();
    a.api().send_message("b", 0, "hello").await.unwrap();
    a.api().send_message("b", 0, noise(1 << 20)).await.unwrap_err();

    for name in ["weft.contact", "weft.ping", "weft.send"] {
        let span = collector.span(|span| span.name == name).await;
        assert_eq!(attribute(&span.attributes, "weft.peer").unwrap(), "b");
        assert!(attribute(&span.attributes, "weft.route").is_some(), "{span:?}");
    }
    let has =
        |attributes: &[_], key, value: &str| attribute(attributes, key).as_deref() == Some(value);
    let failed =
        collector.span(|span| has(&span.attributes, "error.type", "too_large_for_peer")).await;
    assert!(has(&failed.attributes, "weft.message.may_arrive", "false"), "{failed:?}");
    let call = collector.span(|span| span.span_id == failed.parent_span_id).await;
    assert!(call.name.ends_with("SendMessage"), "{call:?}");

    a.api().ping(&"x".repeat(100_000)).await.unwrap_err();
    let unknown =
        collector.span(|span| has(&span.attributes, "error.type", "peer_not_found")).await;
    assert_eq!(attribute(&unknown.attributes, "weft.peer").unwrap().len(), 256);
}
