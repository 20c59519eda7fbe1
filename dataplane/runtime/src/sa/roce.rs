//! Connections over cached paths, in the Soft-RoCE lab. RoCE has no SA, but its rdma_cm takes a path
//! record all the same, so the test gives the device a port whose cache it fills by hand.

use std::{net::Ipv4Addr, time::Duration};

use super::{link::Attachment, *};
use crate::{
    ConnectOptions, ConnectionFilter, Direction, EndCause, ListenerOptions, Policy, StepKind,
    TagFilter, Transport, Worker, WorkerConfig,
};

const HERE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

/// A port for rxe0 that has no SA, and the path from this host to itself.
pub(crate) fn port_without_sa() -> (Sa, Port, PathRecord) {
    let mut config = Config::default();
    config.cache.max_age = None;
    let sa = Sa::start(config).unwrap();
    let port = sa.registry.port_or_add("rxe0:1".parse().unwrap(), true);
    let (lid, gid) = (Lid(1), Gid(HERE.to_ipv6_mapped().octets()));
    port.update(|state| {
        state.set_attachment(Attachment { gid, ..link::simulated::attachment() });
        state.fault = None;
    });
    let mut path = PathRecord::default();
    (path.source_lid, path.destination_lid) = (lid, lid);
    (path.source_gid, path.destination_gid) = (gid, gid);
    (path.pkey, path.mtu_code, path.rate_code) = (PKey::DEFAULT, 3, 3);
    (path.packet_lifetime, path.hop_limit, path.reversible) = (16, 64, true);
    (sa, port, path)
}

pub(crate) fn set_pkeys(port: &Port, table: &[u16]) {
    let pkeys = table.iter().copied().map(PKey).collect();
    port.update(|state| state.set_attachment(Attachment { pkeys, ..state.attachment.clone() }));
}

/// Connects to a listener on this host, and has a message echoed.
async fn connect_and_echo(
    worker: &Worker,
    policy: Policy,
    timeout: Duration,
) -> Result<(), crate::End> {
    let job = worker.run(async move |node| {
        let mut listener = ListenerOptions::new("echo", format!("{HERE}:0").parse().unwrap());
        (listener.echo, listener.rules.policy) = (true, policy);
        let mut options = ConnectOptions::new(node.listen(listener).unwrap().address);
        (options.transports, options.timeout) = (vec![Transport::Verbs], timeout);
        let connection = node.connect(options).unwrap();
        let established = connection.established().await;
        if established.is_ok() {
            connection.send(1, vec![7; 5000]).await.unwrap();
            assert_eq!(connection.receive(TagFilter::ANY).await.unwrap().payload, vec![7; 5000]);
            connection.close().await;
        }
        node.close_listener("echo").unwrap();
        established
    });
    job.await.unwrap()
}

/// The set-up steps of the newest outgoing connection.
async fn last_steps(worker: &Worker) -> Vec<StepKind> {
    let filter = ConnectionFilter { direction: Some(Direction::Outgoing), ..Default::default() };
    let newest = worker.run(async move |node| node.connections(&filter, None, 1)).await.unwrap();
    newest[0].steps.iter().map(|step| step.kind).collect()
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn a_connection_takes_its_path_from_the_cache_and_doubts_one_that_meets_silence() {
    let (sa, port, path) = port_without_sa();
    let worker = Worker::start(WorkerConfig { sa: Some(sa), ..WorkerConfig::default() }).unwrap();
    let timeout = Duration::from_secs(60);

    let end = connect_and_echo(&worker, Policy::Accept, timeout).await.unwrap_err();
    assert_eq!(end.cause(), EndCause::Unreachable);
    assert!(end.to_string().contains("rxe0:1 has no path to ::ffff:192.0.2.1"), "{end}");

    use StepKind::*;
    assert_eq!(last_steps(&worker).await, [ResolveAddress, SaWait, SaRoundTrip, ResolveRoute]);

    assert_eq!(port.preload([path]), 1);
    connect_and_echo(&worker, Policy::Accept, timeout).await.unwrap();
    assert_eq!(last_steps(&worker).await, [ResolveAddress, ResolveRoute, Request, WireUp]);
    let rejected = connect_and_echo(&worker, Policy::Reject, timeout).await.unwrap_err();
    assert_eq!(rejected.cause(), EndCause::Rejected);
    let cache = port.status().cache;
    assert_eq!((cache.counters.hits, cache.due), (2, 0));

    let unanswered =
        connect_and_echo(&worker, Policy::Manual, Duration::from_secs(5)).await.unwrap_err();
    assert_eq!((unanswered.cause(), port.status().cache.due), (EndCause::TimedOut, 1));
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn a_path_is_doubted_when_a_connection_over_it_falls_silent() {
    let (sa, port, path) = port_without_sa();
    port.preload([path]);
    let keepalive = Some(Duration::from_secs(3));
    let client = Worker::start(WorkerConfig { sa: Some(sa), keepalive, ..WorkerConfig::default() });
    let server = Worker::start(WorkerConfig::default()).unwrap();
    let listener = ListenerOptions::new("silent", format!("{HERE}:0").parse().unwrap());
    let address = server.run(async |node| node.listen(listener).unwrap().address).await.unwrap();

    let (connected, has_connected) = tokio::sync::oneshot::channel();
    let (resume, resumed) = std::sync::mpsc::channel::<()>();
    let client = client.unwrap();
    let connection = client.run(async move |node| {
        let mut options = ConnectOptions::new(address);
        options.transports = vec![Transport::Verbs];
        let connection = node.connect(options).unwrap();
        connection.established().await.unwrap();
        let _until_it_ends = resume;
        connected.send(()).unwrap();
        connection.ended().await
    });
    // Its device goes on acknowledging, so that only the keepalive can notice.
    let silence = async {
        has_connected.await.unwrap();
        server.run(async move |_| resumed.recv().unwrap_err()).await.unwrap();
    };
    let end = tokio::join!(connection, silence).0.unwrap();
    assert!(end.is_peer_silent(), "{end}");
    assert_eq!(port.status().cache.due, 1);
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn a_path_is_doubted_when_nobody_listens_at_its_end() {
    let (sa, port, path) = port_without_sa();
    port.preload([path]);
    let worker = Worker::start(WorkerConfig { sa: Some(sa), ..WorkerConfig::default() }).unwrap();
    let end = worker.run(async |node| {
        let mut options = ConnectOptions::new(format!("{HERE}:9").parse().unwrap());
        options.transports = vec![Transport::Verbs];
        node.connect(options).unwrap().established().await.unwrap_err()
    });
    assert_eq!(end.await.unwrap().cause(), EndCause::NobodyListening);
    drop(worker);
    assert_eq!(port.status().cache.due, 1);
}
