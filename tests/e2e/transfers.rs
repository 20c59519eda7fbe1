//! TransferService, where the transport makes no difference.

use bytes::Bytes;
use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    io::AsyncReadExt,
    net::{TcpListener, TcpStream},
    task::JoinHandle,
};
use tonic::{Code, Status};
use weft_proto::v1::*;

use crate::{
    conformance::noise,
    harness::{
        Builder, Daemon, Lease, TIMEOUT, bad_field, error_reason, eventually, in_time, millis,
    },
    listeners::{listener, target},
    messaging::assert_fails,
};

pub(crate) const MIB: usize = 1 << 20;
const LARGEST: usize = 64 * MIB;

/// Two daemons. The receiver holds about half a MiB of messages that nobody has asked for.
pub(crate) struct Ends {
    pub(crate) sender: Daemon,
    pub(crate) receiver: Daemon,
    pub(crate) address: String,
}

impl Ends {
    pub(crate) async fn start(sender: Builder) -> Self {
        let receiver = Daemon::builder().set("connections.receive_budget", "256KiB");
        let (sender, receiver) = tokio::join!(sender.start(), receiver.start());
        let address = receiver.api().listen(listener("in", "127.0.0.1:0")).await.unwrap().address;
        Self { sender, receiver, address }
    }

    /// Gives the sender's id and the receiver's.
    pub(crate) async fn connect(&self) -> (String, String) {
        let Connection { id, peer_connection_id, .. } =
            self.sender.api().connect(target(&self.address)).await.unwrap();
        self.receiver.api().established(&peer_connection_id).await;
        (id, peer_connection_id)
    }

    /// Starts a call that sends zeros, and returns once it waits for room with part of them gone.
    pub(crate) async fn stick(&self, first: SendRequest) -> JoinHandle<Result<(), Status>> {
        let id = first.connection_id.clone();
        let call = self.send_zeros(first);
        let has_stalled = |connection: &Connection| connection.counters.unwrap().credit_stalls > 0;
        self.sender.api().until(&id, has_stalled).await;
        call
    }

    fn send_zeros(&self, first: SendRequest) -> JoinHandle<Result<(), Status>> {
        let chunk = SendRequest { data: vec![0; MIB].into(), ..Default::default() };
        let chunks = std::iter::repeat_n(chunk, first.length() as usize / MIB);
        let (mut client, items) =
            (self.sender.api().transfers(), [first].into_iter().chain(chunks));
        tokio::spawn(async move { client.send(tokio_stream::iter(items)).await.map(drop) })
    }
}

/// The first item of a Send call.
pub(crate) fn announce(id: &str, length: usize) -> SendRequest {
    SendRequest {
        connection_id: id.into(),
        length: Some(length as u64),
        timeout: Some(TIMEOUT.into()),
        ..Default::default()
    }
}

pub(crate) fn from(id: &str) -> ReceiveRequest {
    ReceiveRequest { connection_id: id.into(), ..Default::default() }
}

/// A Send call that never gets past its first item.
async fn stall(daemon: &Daemon, first: SendRequest) -> Status {
    let items = tokio_stream::once(first).chain(tokio_stream::pending());
    daemon.api().transfers().send(items).await.unwrap_err()
}

#[tokio::test]
async fn a_send_that_is_cut_short_or_too_large_sends_nothing() {
    let ends = Ends::start(Daemon::builder()).await;
    let (api, (near, far)) = (ends.sender.api(), ends.connect().await);
    let half = |length| SendRequest { data: "half".into(), ..announce(&near, length) };
    for (field, words, item) in [
        ("length", "is required", SendRequest { length: None, ..half(4) }),
        ("length", "have 4 bytes", half(8)),
        ("length", "have more", half(3)),
        ("length", "at most 67108864", half(LARGEST + 1)),
        ("data", "at most 4194304", SendRequest { data: noise(0, 4 * MIB), ..half(4 * MIB) }),
    ] {
        let refused = api.transfers().send(tokio_stream::once(item)).await.unwrap_err();
        assert!(bad_field(&refused) == field && refused.message().contains(words), "{refused:?}");
    }
    let stalled = stall(&ends.sender, SendRequest { timeout: millis(1), ..half(8) }).await;
    assert_fails(&stalled, Code::DeadlineExceeded, "SEND_TIMED_OUT");

    let (largest, receiver) = (noise(1, LARGEST), ends.receiver.api());
    let (sent, received) =
        tokio::join!(api.send(&near, 1, largest.clone()), receiver.receive(&far));
    sent.unwrap();
    assert!(received.unwrap() == (1, largest));
}

#[tokio::test]
async fn a_message_keeps_its_place_until_it_is_acknowledged() {
    let ends = Ends::start(Daemon::builder()).await;
    let (api, (near, far)) = (ends.receiver.api(), ends.connect().await);
    for text in ["first", "second"] {
        ends.sender.api().send(&near, 0, text).await.unwrap();
    }
    for acknowledge_timeout in [None, millis(1)] {
        let request = ReceiveRequest { acknowledge_timeout, ..from(&far) };
        let ended = async {
            // One call ends its stream, and the other runs out of time, perhaps before its first chunk.
            let Lease { items, mut chunks } = api.begin_receive(request).await?;
            let _open = acknowledge_timeout.and(Some(items));
            while chunks.message().await?.is_some() {}
            Ok(())
        };
        let status = in_time("the status", ended).await.unwrap_err();
        assert_fails(&status, Code::Aborted, "NOT_ACKNOWLEDGED");
    }

    let mut held = api.begin_receive(from(&far)).await.unwrap();
    assert_eq!(held.read().await.unwrap().1, "first");
    let at_once = tokio_stream::once(ReceiveRequest { acknowledge: true, ..from(&far) });
    let mut chunks = api.transfers().receive(at_once).await.unwrap().into_inner();
    assert_eq!(chunks.message().await.unwrap().unwrap().data, "second");
    assert_eq!(chunks.message().await.unwrap(), None);
    held.acknowledge().await.unwrap();
    let none = api.receive_with(ReceiveRequest { timeout: millis(1), ..from(&far) }).await;
    assert_fails(&none.unwrap_err(), Code::DeadlineExceeded, "RECEIVE_TIMED_OUT");
}

/// Connects a daemon to a raw peer, to which a partly sent message cannot be cancelled.
async fn connect_to_raw_peer(daemon: &Daemon) -> (String, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let raw = CreateConnectionRequest { protocol: Protocol::Raw.into(), ..target(&address) };
    let connection = daemon.api().connect(raw).await.unwrap();
    (connection.id, listener.accept().await.unwrap().0)
}

#[tokio::test]
async fn a_send_that_times_out_half_way_is_taken_back_whole() {
    let ends = Ends::start(Daemon::builder()).await;
    let (api, (near, far)) = (ends.sender.api(), ends.connect().await);
    ends.stick(announce(&near, MIB)).await.abort();
    api.send(&near, 2, "next").await.unwrap();
    assert_eq!(ends.receiver.api().receive(&far).await.unwrap(), (2, "next".into()));
}

#[tokio::test]
async fn a_send_to_a_raw_peer_that_times_out_half_way_says_so_and_arrives_once() {
    let ends = Ends::start(Daemon::builder()).await;
    // The payload is more than the two sockets can buffer.
    let ((near, mut peer), payload) = (connect_to_raw_peer(&ends.sender).await, noise(1, 16 * MIB));
    let path = ends.sender.folder().join("payload");
    std::fs::write(&path, &payload).unwrap();
    let send = ["send", &near, "--file", path.to_str().unwrap(), "--timeout=500ms", "--linger=1h"];
    let partly = eventually("part to go", async || {
        Some(ends.sender.weftctl(&send).await)
            .filter(|sent| !sent.stderr.contains("nothing was sent"))
    });
    partly.await.failed(1, "hint: do not send it again");
    let behind = ends.sender.weftctl(&["send", &near, "--text=x", "--timeout=1ms"]).await;
    behind.failed(1, "nothing was sent\nhint: the peer is not receiving; try again");

    let read_until_close = async move {
        let mut arrived = Vec::new();
        peer.read_to_end(&mut arrived).await.unwrap();
        arrived
    };
    let command = ["connection", "close", &near];
    let (arrived, closed) =
        tokio::join!(in_time("the close", read_until_close), ends.sender.weftctl(&command));
    closed.succeeded();
    assert!(arrived == payload);
}

#[tokio::test]
async fn a_close_fails_if_the_peer_left_a_message_unsent() {
    let ends = Ends::start(Daemon::builder()).await;
    let (near, far) = ends.connect().await;
    let call = ends.stick(announce(&near, MIB)).await;
    ends.receiver.weftctl(&["connection", "close", &far]).await.succeeded();
    assert_eq!(error_reason(&call.await.unwrap().unwrap_err()), "PEER_CLOSED");

    ends.sender.weftctl(&["connection", "close", &near]).await.failed(1, "with 1 message unsent");
    let event = ends.sender.event(|event| event.kind == "connection.messages_dropped").await;
    assert!(event.subject == near && event.message.contains("never sent"), "{event:?}");
    let metrics = ends.sender.metrics().await;
    assert_eq!(metrics.value("weft_connection_messages_unsent_total", &[]), Some(1.0));
}

#[tokio::test]
async fn a_full_budget_stops_only_large_sends_and_an_abandoned_one_gives_its_share_back() {
    let ends = Ends::start(Daemon::builder()).await;
    let api = ends.sender.api();
    let ((other, _), (stuck, peer)) =
        (ends.connect().await, connect_to_raw_peer(&ends.sender).await);
    let abandoned = ends.send_zeros(SendRequest { linger: millis(1), ..announce(&stuck, LARGEST) });
    in_time("the first byte", peer.peek(&mut [0])).await.unwrap();
    // Seven of these take the rest of the budget.
    let mut uploads: FuturesUnordered<_> =
        (0..8).map(|_| stall(&ends.sender, announce(&other, LARGEST))).collect();
    assert_fails(&uploads.next().await.unwrap(), Code::ResourceExhausted, "SEND_BUDGET_EXHAUSTED");

    let (small, large) = (Bytes::from(vec![0; 64 << 10]), Bytes::from(vec![0; (64 << 10) + 1]));
    api.send(&other, 0, small).await.unwrap();
    let refused = api.send(&other, 0, large.clone()).await.unwrap_err();
    assert_fails(&refused, Code::ResourceExhausted, "SEND_BUDGET_EXHAUSTED");

    abandoned.abort();
    eventually("room", async || api.send(&other, 0, large.clone()).await.ok()).await;
    assert_eq!(api.end(&stuck).await.cause(), EndCause::Aborted);
    let event = ends.sender.event(|event| event.kind == "connection.send_expired").await;
    assert_eq!(event.subject, stuck);
}

#[tokio::test]
async fn a_full_queue_refuses_one_more_send_and_keeps_the_others() {
    const ROOM: u64 = 1024;
    let ends = Ends::start(Daemon::builder()).await;
    let (api, (near, far)) = (ends.sender.api(), ends.connect().await);
    let _first = ends.stick(announce(&near, MIB)).await;
    let mut sends: FuturesUnordered<_> = (0..ROOM).map(|tag| api.send(&near, tag, "")).collect();
    assert_fails(&sends.next().await.unwrap().unwrap_err(), Code::ResourceExhausted, "QUEUE_FULL");

    let receiver = ends.receiver.api();
    assert_eq!(receiver.receive(&far).await.unwrap().1.len(), MIB);
    while let Some(sent) = sends.next().await {
        sent.unwrap();
    }
    assert_eq!(api.close(&near, false).await.unwrap().cause(), EndCause::Closed);
    assert_eq!(receiver.connection(&far).await.unwrap().counters.unwrap().messages_received, ROOM);
}
