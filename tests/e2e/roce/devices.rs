//! What other devices do differently, which a preload simulates.

use weft_proto::v1::*;

use super::here;
use crate::{
    conformance::{Pair, noise},
    harness::{
        Daemon, compile, eventually,
        peer::{self, HERE, THERE},
    },
};

const OPEN: &str = "messaging.allow_unauthenticated=true";

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn weft_does_without_shared_receives_inline_data_and_ud_and_falls_back_from_iwarp() {
    peer::require_host("host1");
    let folder = tempfile::tempdir().unwrap();
    let preload = folder.path().join("other_devices.so");
    compile("other_devices.c", &preload, &[]).await;
    let simulating = || Daemon::builder().env("LD_PRELOAD", &preload);
    let pair = Pair::start_with(Transport::Verbs, simulating()).await;

    let echo = Listener { echo: true, ..pair.listener(Policy::Accept) };
    let raw = Listener { name: "raw".into(), protocol: Protocol::Raw.into(), ..echo.clone() };
    let echo = pair.listen(echo).await;
    for (target, lengths) in [(echo.clone(), [4, 200_000]), (pair.listen(raw).await, [4, 0])] {
        let id = pair.client.connect(target).await.unwrap().id;
        for sent in lengths.map(|length| noise(1, length)) {
            pair.client.send(&id, 0, sent.clone()).await.unwrap();
            assert!(pair.client.receive(&id).await.unwrap().1 == sent);
        }
    }
    let queues = here("rdma resource show srq").await;
    assert!(!queues.contains(&format!("pid {} ", pair.daemon.pid())), "{queues}");

    let iwarp = simulating().env("AS_IWARP", "1").start().await;
    let any_transport = CreateConnectionRequest { transports: Vec::new(), ..echo };
    let connection = iwarp.api().connect(any_transport).await.unwrap();
    let fallback = &connection.fallbacks[0];
    assert_eq!(
        (connection.transport(), fallback.cause()),
        (Transport::Sockets, EndCause::NoDevice)
    );
    assert!(format!("{fallback:?}").contains("iWARP"), "{fallback:?}");

    let flags = ["--name", "a", "--peer-listen", &format!("{HERE}:0"), "--set", OPEN];
    let without_ud = simulating().env("WITHOUT_UD", "1").args(flags).start().await;
    let api = without_ud.api();
    let says_so = |rail: &Rail| rail.problem.starts_with("the device has no UD queue pairs");
    let messaging = eventually("the port's problem", async || {
        Some(api.messaging_status().await).filter(|it| it.rails.iter().any(says_so))
    });
    let address = messaging.await.address;
    let flags = format!("--name b --peer-listen {THERE}:0 --set {OPEN}");
    let (_process, _, far) = peer::daemon_with(&flags).await;
    far.add_peer("a", &address).await.unwrap();
    far.send_message("a", 7, "over UDP").await.unwrap();
    assert_eq!(api.receive_message().await.unwrap().tag, 7);
}
