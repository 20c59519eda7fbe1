//! Messages between daemons, over UDP and streams on loopback.

pub(crate) mod bench;
mod channels;
pub(crate) mod keys;
mod names;
mod network;
mod peers;
mod receiving;
mod restarts;
mod sending;
mod storage;
mod strangers;
mod telemetry;
mod weftctl;

use bytes::Bytes;
use tokio::task::JoinHandle;
use tonic::{Code, Status};
use weft_proto::v1::*;

use crate::harness::{
    Api, Builder, Daemon, bad_field, error_metadata, error_reason, eventually, in_time, millis,
    noise,
};

/// An address that no other test has, and that a daemon finds free again after a restart.
pub(crate) fn private_address() -> String {
    let [a, b, c] = [fastrand::u8(16..), fastrand::u8(..), fastrand::u8(1..255)];
    // The system picks the port, so that no server on a wildcard address has it.
    let socket = std::net::TcpListener::bind(format!("127.{a}.{b}.{c}:0")).unwrap();
    socket.local_addr().unwrap().to_string()
}

/// However busy the machine is, it loses no peer that is running.
pub(crate) fn node_at(name: &str, address: &str) -> Builder {
    let builder = Daemon::builder().args(["--name", name, "--peer-listen", address]);
    builder.set("messaging.peer_timeout", "2m")
}

pub(crate) fn node(name: &str) -> Builder {
    node_at(name, &private_address())
}

async fn address(daemon: &Daemon) -> String {
    daemon.api().messaging_status().await.address
}

/// Starts `a` and `b`, and adds the second to the first.
pub(crate) async fn join(a: Builder, b: Builder) -> (Daemon, Daemon) {
    let (a, b) = tokio::join!(a.start(), b.start());
    a.api().add_peer("b", &address(&b).await).await.unwrap();
    (a, b)
}

pub(crate) async fn pair() -> (Daemon, Daemon) {
    join(node("a"), node("b")).await
}

/// `b` has room for one message of this size, and holds back a second.
const FILLING: usize = 600 << 10;

async fn pair_with_full_inbox(a: Builder) -> (Daemon, Daemon) {
    let (a, b) = join(a, node("b").set("messaging.inbox", "1MiB")).await;
    a.api().send_message("b", 0, noise(FILLING)).await.unwrap();
    (a, b)
}

/// Starts a send to `b`, and returns once it is queued behind the others, none of which may end.
async fn queue(api: Api, tag: u64, payload: Bytes) -> JoinHandle<Result<Route, Status>> {
    let queued = |peer: &Peer| peer.counters.unwrap().messages_queued;
    let (before, sender) = (queued(&api.peer("b").await.unwrap()), api.clone());
    let send = tokio::spawn(async move { sender.send_message("b", tag, payload).await });
    api.peer_when("b", |peer| queued(peer) > before).await;
    send
}

pub(crate) async fn inbox(daemon: &Daemon) -> MessageQueue {
    daemon.api().messaging_status().await.inbox.unwrap()
}

/// Waits until the metric's series with these labels add up to at least `least`.
async fn metric(daemon: &Daemon, name: &str, labels: &[(&str, &str)], least: u32) -> f64 {
    let read = async || daemon.metrics().await.value(name, labels);
    eventually(name, async || read().await.filter(|&value| value >= least.into())).await
}

fn subscription() -> ReceiveMessagesRequest {
    ReceiveMessagesRequest { subscribe: true, ..Default::default() }
}

#[track_caller]
pub(crate) fn assert_fails(status: &Status, code: Code, reason: &str) {
    assert_eq!((status.code(), error_reason(status).as_str()), (code, reason), "{status:?}");
}

#[track_caller]
fn assert_never_arrives(status: &Status, code: Code, reason: &str) {
    assert_fails(status, code, reason);
    assert_eq!(error_metadata(status, "may_arrive").as_deref(), Some("false"), "{status:?}");
}
