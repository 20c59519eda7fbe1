//! `weftctl peer` and `weftctl message`.

use std::{fs, process::Stdio};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::*;
use crate::cli::{ctl, json, table};

#[tokio::test]
async fn an_operator_adds_a_peer_and_exchanges_messages() {
    let (a, b) = tokio::join!(node("a").start(), node("b").start());
    let there = address(&b).await;
    let status = table(&b, "status").await;
    assert!(status.contains(&there) && status.contains("not authenticated"), "{status}");
    assert_eq!(table(&a, "peer list").await, "No peers.\n");
    ctl(&a, "message send b --text x").await.failed(1, "`weftctl peer add`");
    ctl(&a, "peer add b nowhere").await.failed(1, "change ADDRESS");

    table(&a, &format!("peer add b {there}")).await;
    let pong = table(&a, "peer ping b --port udp --timeout 2m").await;
    assert!(pong.starts_with("b answered over udp in "), "{pong}");
    let listed = table(&b, "peer list").await;
    assert!(listed.contains(" learned  connected "), "{listed}");

    let (file, text) = (a.folder().join("sent"), "weft ".repeat(500_000));
    fs::write(&file, &text).unwrap();
    let send = format!("message send b --channel 3 --tag 7 --timeout 2m --file {}", file.display());
    assert!(table(&a, &send).await.starts_with("Delivered 2500000 bytes to b"));
    ctl(&b, "message recv --timeout 10ms").await.failed(1, "check --channel and --tag");
    assert!(table(&b, "message recv --channel 3 --tag 7").await == text);

    for text in ["one", "two", "three"] {
        table(&a, &format!("message send b --text {text}")).await;
    }
    assert_eq!(table(&b, "message recv --follow --limit 2").await, "one\ntwo\n");
    let json = json(&b, "message recv").await;
    assert!(json["origin"] == "a" && json["data"] == "dGhyZWU=", "{json}");
    assert!(table(&a, "peer get b").await.contains("4 delivered, 0 queued"));
    assert_eq!(table(&a, "peer remove b").await, "Removed peer b.\n");
}

#[tokio::test]
async fn a_peer_that_is_connecting_shows_why_its_dials_fail() {
    let a = node("a").set("messaging.peer_timeout", "1h").start().await;
    a.api().add_peer("b", &private_address()).await.unwrap();
    a.api().peer_when("b", |peer| peer.last_error.is_some()).await;
    let listed = table(&a, "peer list").await;
    assert!(listed.contains(" connecting ") && listed.contains(" unreachable "), "{listed}");
    let shown = table(&a, "peer get b").await;
    assert!(shown.contains("connecting") && shown.contains("refused"), "{shown}");
}

#[tokio::test]
async fn a_message_that_cannot_be_written_stays_in_the_inbox() {
    let (a, b) = pair().await;
    a.api().send_message("b", 0, "precious").await.unwrap();
    let mut receive = b.weftctl_command(&["message", "recv"]);
    receive.stdout(fs::File::create("/dev/full").unwrap()).stderr(Stdio::null());
    assert_eq!(in_time("weftctl", receive.status()).await.unwrap().code(), Some(1));
    assert_eq!(b.api().receive_message().await.unwrap().data, "precious");
}

#[tokio::test]
async fn an_interrupt_cancels_a_send_and_says_how_it_ended() {
    let a = node("a").start().await;
    a.api().add_peer("b", &private_address()).await.unwrap();
    let mut send = a.weftctl_command(&["message", "send", "b", "--text", "x", "--timeout", "2m"]);
    let send = send.stderr(Stdio::piped()).spawn().unwrap();
    a.api().peer_when("b", |peer| peer.counters.unwrap().messages_queued == 1).await;
    kill(Pid::from_raw(send.id().unwrap().cast_signed()), Signal::SIGINT).unwrap();
    let output = in_time("weftctl", send.wait_with_output()).await.unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && said.contains("it will never arrive"), "{said}");
}
