//! What becomes of transfers and connections when their daemon is told to stop.

use nix::sys::signal::Signal;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use weft_proto::v1::*;

use crate::{
    conformance::noise,
    harness::{Daemon, error_reason, in_time, millis},
    transfers::{Ends, MIB, announce, from},
};

#[tokio::test]
async fn transfers_in_progress_finish() {
    let mut ends = Ends::start(Daemon::builder().set("shutdown.timeout", "1h")).await;
    let (api, peer) = (ends.sender.api(), ends.receiver.api());
    let ((near, far), (_, idle)) = (ends.connect().await, ends.connect().await);
    // Each is far more than HTTP/2 lets through while the other side is not reading.
    let (inbound, outbound) = (noise(1, 8 * MIB), noise(2, 9 * MIB));
    peer.send(&far, 0, inbound.clone()).await.unwrap();
    let mut lease = api.begin_receive(from(&near)).await.unwrap();

    let (items, stream) = mpsc::channel(1);
    let mut client = api.transfers();
    let call = tokio::spawn(async move { client.send(ReceiverStream::new(stream)).await });
    items.send(announce(&near, outbound.len())).await.unwrap();
    let upload = async |index: usize| {
        let data = outbound.slice(index * MIB..(index + 1) * MIB);
        let item = SendRequest { data, ..Default::default() };
        in_time("a chunk to go", items.send(item)).await.unwrap();
    };
    for index in 0..8 {
        upload(index).await;
    }

    ends.sender.signal(Signal::SIGTERM);
    assert_eq!(peer.end(&idle).await.cause(), EndCause::PeerClosed);
    assert!(lease.read().await.unwrap().1 == inbound);
    lease.acknowledge().await.unwrap();
    upload(8).await;
    drop(items);
    assert!(peer.receive(&far).await.unwrap().1 == outbound);
    call.await.unwrap().unwrap();
    assert_eq!(peer.end(&far).await.cause(), EndCause::PeerClosed);
    assert!(ends.sender.exited().await.success());
    assert!(!ends.sender.log().contains("messages_dropped"));
}

#[tokio::test]
async fn a_handler_that_waits_does_not_hold_up_the_stop() {
    let mut daemon = Daemon::builder().set("shutdown.timeout", "1h").start().await;
    let (items, stream) = mpsc::channel(1);
    let mut client = daemon.api().transfers();
    let call =
        tokio::spawn(
            async move { client.receive_active(ReceiverStream::new(stream)).await.map(drop) },
        );
    let item = ReceiveActiveRequest { timeout: millis(3_600_000), ..Default::default() };
    items.send(item).await.unwrap();
    // Once the item has been taken, a later call on the channel shows that this one has arrived.
    drop(in_time("the call to begin", items.reserve()).await);
    daemon.describe().await;

    assert!(daemon.terminate().await.success());
    assert_eq!(error_reason(&call.await.unwrap().unwrap_err()), "STOPPING");
}

#[tokio::test]
async fn a_drain_that_is_cut_short_records_each_connection_and_what_it_dropped() {
    for (limit, signals) in [("50ms", 1), ("1h", 2)] {
        let mut ends = Ends::start(Daemon::builder().set("shutdown.timeout", limit)).await;
        let ((stuck, _), (unread, far)) = (ends.connect().await, ends.connect().await);
        let peer = ends.receiver.api();
        let _call = ends.stick(announce(&stuck, MIB)).await;
        peer.send(&far, 0, "for nobody").await.unwrap();
        let arrived = |connection: &Connection| connection.counters.unwrap().messages_unread == 1;
        ends.sender.api().until(&unread, arrived).await;

        ends.sender.signal(Signal::SIGTERM);
        peer.end(&far).await;
        if signals == 2 {
            ends.sender.signal(Signal::SIGTERM);
        }
        assert!(ends.sender.exited().await.success());

        ends.sender.restart().await;
        let record = ends.sender.api().connection(&stuck).await.unwrap();
        assert_eq!(
            (record.end.unwrap().cause(), record.counters.unwrap().messages_unsent),
            (EndCause::Aborted, 1)
        );
        assert!(arrived(&ends.sender.api().connection(&unread).await.unwrap()));
        let events = ends.sender.events().await;
        for (id, words) in
            [(stuck, "1 message was never sent"), (unread, "1 message was never received")]
        {
            let tells = |event: &Event| {
                event.kind == "connection.messages_dropped"
                    && event.subject == id
                    && event.message.starts_with(words)
            };
            assert!(events.iter().any(tells), "{events:#?}");
        }
    }
}
