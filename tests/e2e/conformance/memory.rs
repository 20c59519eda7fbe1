//! Remote memory, active messages and cluster keys, through the API.

use tonic::Code;
use weft_proto::v1::{grant::Grantee, *};

use super::{NAME, Pair, assert_fails, noise};
use crate::harness::{ALL_RIGHTS, Api, Daemon, attempt_id, error_reason};

pub(super) async fn a_granted_region_takes_puts_gets_and_atomics_and_refuses_the_rest(
    transport: Transport,
) {
    /// More than one chunk.
    const LENGTH: u64 = (1 << 20) + 64;
    let pair = Pair::start(transport).await;
    let (Pair { client, server, .. }, (near, _)) = (&pair, pair.connect().await);
    let (asked, atomics) = if pair.is_verbs() { ("", "rxe0") } else { ("cpu", "cpu") };
    assert_eq!(server.create_region("r", LENGTH, asked).await.unwrap().atomics, atomics);
    let grant = async |rights| server.grant("r", Grantee::Listener(NAME.into()), rights).await;
    let put = async |offset| client.put(&near, "r", offset, "no").await.unwrap_err();
    assert_eq!(error_reason(&put(0).await), "REGION_NOT_GRANTED");
    grant(ALL_RIGHTS).await.unwrap();

    let payload = noise(1, LENGTH as usize - 17);
    client.put(&near, "r", 17, payload.clone()).await.unwrap();
    assert!(client.get(&near, "r", 17, None).await.unwrap() == payload);

    use AtomicOperation::*;
    let word = |width, operation: AtomicOperation, operand| AtomicRequest {
        connection_id: near.clone(),
        region: "r".into(),
        offset: if width == 32 { 12 } else { 0 },
        width,
        operation: operation.into(),
        operand,
        expected: (operation == CompareSwap).then_some(9),
        ..Default::default()
    };
    for width in [32, 64] {
        let steps = [(Add, 12, 0), (And, 6, 12), (Or, 5, 4), (Xor, 3, 5), (CompareSwap, 1, 6)];
        for (operation, operand, old) in
            steps.into_iter().chain([(Swap, 9, 6), (CompareSwap, 2, 9)])
        {
            let found = client.atomic(word(width, operation, operand)).await.unwrap();
            assert_eq!(found, Some(old), "{operation:?} of {width} bits");
        }
        let posted = AtomicRequest { no_wait: true, ..word(width, Add, u32::MAX.into()) };
        assert_eq!(client.atomic(posted).await.unwrap(), None);
    }
    client.flush(&near).await.unwrap();
    // Only the 64-bit sum carries.
    let expected = [&[1, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0][..], &payload].concat();

    let outside = put(LENGTH - 1).await;
    assert_fails(&outside, Code::OutOfRange, "OUT_OF_BOUNDS");
    let crooked = AtomicRequest { offset: 4, ..word(64, Add, 1) };
    assert_eq!(error_reason(&client.atomic(crooked).await.unwrap_err()), "MISALIGNED");
    grant(Rights { read: true, ..Default::default() }).await.unwrap();
    assert_eq!(error_reason(&put(0).await), "NO_RIGHT");
    assert!(server.read_region("r").await.unwrap() == expected);
    server.transfers().release_region(ReleaseRegionRequest { name: "r".into() }).await.unwrap();
    let released = client.get(&near, "r", 0, Some(1)).await.unwrap_err();
    assert_eq!(error_reason(&released), "REGION_NOT_GRANTED");

    let counted = client.established(&near).await.counters.unwrap();
    assert_eq!(
        (counted.puts, counted.gets, counted.atomics, counted.accesses_denied),
        (1, 1, 16, 5)
    );
    assert_eq!((counted.bytes_put, counted.bytes_got), (LENGTH - 17, LENGTH - 17));
    let remarks = pair.client.explain(&near).await.unwrap().remarks;
    assert!(remarks.iter().any(|remark| remark.title == "Accesses refused"), "{remarks:?}");
}

pub(super) async fn nodes_with_a_key_prove_it_and_then_exchange_active_messages(
    transport: Transport,
) {
    let pair = Pair::start_with_key(transport, Daemon::builder(), Some(7)).await;
    let (near, far) = pair.connect().await;
    for (api, id) in [(&pair.client, &near), (&pair.server, &far)] {
        let connection = api.established(id).await;
        let last = connection.setup_steps.last().unwrap().kind();
        assert_eq!((connection.key_id, last), (7, SetupStepKind::Authenticate));
        api.check(id).await.unwrap();
    }

    let largest = noise(1, 128 << 10);
    pair.client.send_active(&near, 1, "for another").await.unwrap();
    pair.client.send_active(&near, 65_535, largest.clone()).await.unwrap();
    let (_, ended) = pair.server.receive_active(65_535, false).await;
    assert_eq!(error_reason(&ended.unwrap_err()), "NOT_ACKNOWLEDGED");
    let (message, ended) = pair.server.receive_active(65_535, true).await;
    ended.unwrap();
    assert!(message.connection_id == far && message.data == largest);
    assert_eq!(pair.server.established(&far).await.counters.unwrap().messages_unread, 1);

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "7 another-secret-under-the-same-id").unwrap();
    let stranger = Daemon::builder().set("messaging.key_file", file.path().to_str().unwrap());
    let stranger = stranger.start().await;
    let pair = Pair { server: stranger.api(), ..pair };
    let target = pair.listen(pair.listener(Policy::Accept)).await;
    let near = attempt_id(&pair.client.connect(target).await.unwrap_err());
    let far = pair.client.connection(&near).await.unwrap().peer_connection_id;
    for (api, id) in [(&pair.client, &near), (&pair.server, &far)] {
        api.end(id).await;
        api.assert_explains(id, "Wrong cluster key", "authentication").await;
    }
}

pub(super) async fn only_a_public_grant_reaches_a_client_without_a_key_whatever_is_reloaded(
    transport: Transport,
) {
    const LENIENT: &str = "connections.allow_keyless = true";
    const KEYLESS: &str = "messaging.key_file = \"off\"";
    let key = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&key, "1 a-secret-a-secret-a-secret-a-secret").unwrap();
    let keyed = format!("messaging.key_file = {:?}\n", key.path());
    let pair = Pair::start_with(transport, Daemon::builder().config(KEYLESS)).await;
    let Pair { client, server, daemon, .. } = &pair;
    let reload = async |text: &str| daemon.reload_until(text, "connection.keys_changed").await;
    let grant = async |region, public| {
        let grantee = Some(Grantee::Listener(NAME.into()));
        server.set_grant(region, Grant { grantee, rights: Some(ALL_RIGHTS), public }).await
    };
    let reaches = async |api: &Api, id: &str, region| match api.get(id, region, 0, None).await {
        Ok(_) => true,
        Err(status) if error_reason(&status) == "REGION_NOT_GRANTED" => false,
        Err(status) => panic!("{status:?}"),
    };
    let target = pair.listen(pair.listener(Policy::Accept)).await;
    let (early, _) = pair.connect_to(target.clone()).await;
    for name in ["secret", "open"] {
        server.create_region(name, 8, "").await.unwrap();
    }

    let refused = grant("secret", false).await.unwrap_err();
    assert_fails(&refused, Code::FailedPrecondition, "GRANT_NEEDS_KEY");
    assert!(grant("open", true).await.unwrap().grants[0].public);
    assert!(reaches(client, &early, "open").await && !reaches(client, &early, "secret").await);

    // The server is its own client with a key.
    reload(&keyed).await;
    grant("secret", false).await.unwrap();
    let member = server.connect(target.clone()).await.unwrap().id;
    for settings in [format!("{keyed}{LENIENT}"), KEYLESS.into()] {
        reload(&settings).await;
        let (late, _) = pair.connect_to(target.clone()).await;
        for id in [&early, &late] {
            assert!(reaches(client, id, "open").await && !reaches(client, id, "secret").await);
        }
        assert!(reaches(server, &member, "open").await && reaches(server, &member, "secret").await);
    }

    reload(&keyed).await;
    grant("open", false).await.unwrap();
    assert!(!reaches(client, &early, "open").await && reaches(server, &member, "open").await);
}
