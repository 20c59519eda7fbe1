//! A client with RDMA, and a listener's node without it.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::*;
use crate::harness::in_time;

#[tokio::test]
async fn the_question_about_a_device_is_answered_and_is_no_request() {
    let daemon = Daemon::start().await;
    let address = daemon.api().listen(on_loopback(NAME)).await.unwrap().address;
    let (mut stream, mut answer) = (TcpStream::connect(address).await.unwrap(), Vec::new());
    stream.write_all(b"WFTV").await.unwrap();
    in_time("the answer", stream.read_to_end(&mut answer)).await.unwrap();
    assert_eq!(answer, b"WFTN");
    assert_eq!(daemon.api().listener(NAME).await.unwrap().counters.unwrap().received, 0);
}

mod roce {
    use std::time::Duration;

    use super::*;
    use crate::roce::{SecondRail, here};

    #[tokio::test]
    #[ignore = "needs the Soft-RoCE lab"]
    async fn a_listener_without_rdma_is_reached_over_tcp_and_admits_the_client_once() {
        let _rail = SecondRail::set_up([1500; 2]).await;
        here("timeout 60 rdma link del rxe1").await;
        // One has no device at all, and the other has one on another interface.
        let hide = "mount -t tmpfs none /dev/infiniband; \
                    mount -t tmpfs none /sys/class/infiniband_verbs; exec \"$@\"";
        let bare = Daemon::builder().prefix(["unshare", "--mount", "sh", "-ec", hide, "sh"]);
        let (bare, pair) = tokio::join!(bare.start(), Pair::start(Transport::Verbs));

        for server in [&bare.api(), &pair.server] {
            let listener =
                Listener { address: "0.0.0.0:0".into(), ..pair.listener(Policy::Accept) };
            let bound = server.listen(listener).await.unwrap().address;
            let made = pair.client.dial(&bound.replace("0.0.0.0", "203.0.113.1")).await.unwrap();
            assert_eq!(made.transport(), Transport::Sockets);
            let remarks = pair.client.explain(&made.id).await.unwrap().remarks;
            assert!(
                remarks[0].detail.contains("the peer's weft has no RDMA device"),
                "{remarks:?}"
            );
            server.established(&made.peer_connection_id).await;
            let counters = server.listener(NAME).await.unwrap().counters.unwrap();
            assert_eq!((counters.received, counters.accepted), (1, 1));
            println!("{}", remarks[0].detail);
        }
    }

    #[tokio::test]
    #[ignore = "needs the Soft-RoCE lab"]
    async fn a_slow_decision_stays_on_verbs_and_is_asked_for_once() {
        let pair = Pair::start(Transport::Verbs).await;
        let target = pair.listen(pair.listener(Policy::Manual)).await;
        let near =
            pair.client.begin(CreateConnectionRequest { transports: vec![], ..target }).await;
        let request = pair.server.requests(1).await.remove(0);
        // The slow decision, during which the client inquires.
        tokio::time::sleep(Duration::from_secs(2)).await;
        pair.server.accept(&request.id).await.unwrap();
        let made = pair.client.established(&near).await;
        assert_eq!((made.transport(), made.fallbacks.len()), (Transport::Verbs, 0));
        assert_eq!(pair.server.listener(NAME).await.unwrap().counters.unwrap().received, 1);
    }
}
