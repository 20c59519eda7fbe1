//! weft against rdma-core's own programs, on the other host.

use weft_proto::v1::*;

use super::{listener, target};
use crate::harness::{
    Daemon, eventually,
    peer::{HERE, Remote, THERE},
};

/// A raw listener on verbs, and its port.
async fn raw_listener(policy: Policy) -> (Daemon, String) {
    let daemon = Daemon::start().await;
    let (protocol, policy) = (Protocol::Raw.into(), policy.into());
    let raw = Listener { protocol, policy, ..listener("raw", &format!("{HERE}:0")) };
    let bound = daemon.api().listen(raw).await.unwrap();
    assert_eq!(
        (bound.bindings[0].state(), bound.bindings[0].device.as_str()),
        (BindingState::Bound, "rxe0")
    );
    (daemon, bound.address.rsplit_once(':').unwrap().1.into())
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn rdma_client_gets_its_echo() {
    let (daemon, port) = raw_listener(Policy::Accept).await;
    let (status, output) = Remote::run(&format!("exec rdma_client -s {HERE} -p {port}")).await;
    assert!(status == 0 && output.contains("end 0"), "{output}");

    let api = daemon.api();
    let id = api.settled().await.remove(0).id;
    assert_eq!(api.end(&id).await.cause(), EndCause::PeerClosed);
    let counters = api.connection(&id).await.unwrap().counters.unwrap();
    assert_eq!((counters.bytes_received, counters.bytes_sent), (16, 16));
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn cmtime_makes_200_connections() {
    let (daemon, port) = raw_listener(Policy::Accept).await;
    let (status, output) = Remote::run(&format!("exec cmtime -s {HERE} -p {port} -c 200")).await;
    assert!(status == 0 && output.contains("disconnect") && !output.contains("fail"), "{output}");

    let closed = [("transport", "verbs"), ("cause", "peer_closed")];
    eventually("every connection to close", async || {
        (daemon.metrics().await.value("weft_connections_ended_total", &closed) == Some(200.0))
            .then_some(())
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn weft_connects_to_rdma_server() {
    let daemon = Daemon::start().await;
    let server = Remote::start("exec rdma_server -p 7471").await;
    let mut raw = target(&format!("{THERE}:7471"), Transport::Verbs);
    raw.set_protocol(Protocol::Raw);
    let api = daemon.api();
    let connect = async || api.connect(raw.clone()).await.ok();
    let id = eventually("rdma_server to listen", connect).await.id;
    api.send(&id, 0, vec![7; 16]).await.unwrap();
    assert_eq!(api.receive(&id).await.unwrap().1.len(), 16);
    assert_eq!(api.end(&id).await.cause(), EndCause::PeerClosed);
    let (status, output) = server.finish().await;
    assert!(status == 0 && output.contains("end 0"), "{output}");
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn a_rejected_rping_fails_with_status_28() {
    let (daemon, port) = raw_listener(Policy::Manual).await;
    let client = Remote::start(&format!("exec rping -c -a {HERE} -p {port} -C 1")).await;
    let request = daemon.api().requests(1).await.remove(0);
    assert_eq!((request.private_data.len(), request.port.as_str()), (56, "rxe0:1"));
    daemon.api().reject(&request.id, "no").await.unwrap();
    // A request that is dropped, and not rejected, ends a minute later as UNREACHABLE.
    let (status, output) = client.finish().await;
    assert!(status != 0 && output.contains("RDMA_CM_EVENT_REJECTED, error 28"), "{output}");
}
