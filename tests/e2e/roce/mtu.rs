//! Two hosts whose interfaces have different MTUs.

use weft_proto::v1::{grant::Grantee, *};

use super::{SecondRail, listener, target};
use crate::{
    conformance::noise,
    harness::{ALL_RIGHTS, Daemon, peer},
};

fn mtus(connection: Connection) -> [u32; 3] {
    [connection.path_mtu, connection.local_mtu, connection.peer_mtu]
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn a_connection_between_unequal_mtus_works_at_the_smaller_and_reports_both() {
    SecondRail::set_up([9000, 1500]).await;
    let (mut daemon, (_process, _, far)) = tokio::join!(Daemon::start(), peer::daemon());
    let near = daemon.api();
    // The first is sent in the stream, and the second is read through a further queue pair.
    let payloads = [noise(1, 10_000), noise(2, 100_000)];
    let mut ids = Vec::new();
    for (client, server, host, [own, other]) in
        [(&near, &far, "203.0.113.2:0", [4096, 1024]), (&far, &near, "203.0.113.1:0", [1024, 4096])]
    {
        let address = server.listen(listener("echo", host)).await.unwrap().address;
        let connection = client.connect(target(&address, Transport::Verbs)).await.unwrap();
        let (id, peer_id) = (connection.id.clone(), connection.peer_connection_id.clone());
        for payload in &payloads {
            client.send(&id, 0, payload.clone()).await.unwrap();
            assert!(client.receive(&id).await.unwrap().1 == payload);
        }
        server.create_region("r", 10_000, "").await.unwrap();
        let grantee = Some(Grantee::Listener("echo".into()));
        let grant = Grant { grantee, rights: Some(ALL_RIGHTS), public: true };
        server.set_grant("r", grant).await.unwrap();
        client.put(&id, "r", 0, payloads[0].clone()).await.unwrap();
        assert!(client.get(&id, "r", 0, None).await.unwrap() == payloads[0]);
        assert_eq!(mtus(connection), [1024, own, other]);
        assert_eq!(mtus(server.connection(&peer_id).await.unwrap()), [1024, other, own]);
        ids.push(id);
    }

    // A raw client's MTU holds for both ends, so it works only if it is the smaller.
    let raw = Protocol::Raw.into();
    let echo = Listener { protocol: raw, ..listener("raw", "203.0.113.1:0") };
    let address = near.listen(echo).await.unwrap().address;
    let request = CreateConnectionRequest { protocol: raw, ..target(&address, Transport::Verbs) };
    let connection = far.connect(request).await.unwrap();
    far.send(&connection.id, 0, payloads[0].clone()).await.unwrap();
    assert!(far.receive(&connection.id).await.unwrap().1 == payloads[0]);
    assert_eq!(mtus(connection), [1024, 1024, 0]);

    assert!(daemon.terminate().await.success());
    daemon.restart().await;
    let text = daemon.weftctl(&["connection", "get", &ids[0]]).await.succeeded();
    assert!(text.contains("1024; the two ends differ: 4096 here, 1024 at the peer"), "{text}");
}
