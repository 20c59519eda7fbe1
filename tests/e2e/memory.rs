//! Regions and the operations of a connection, where the transport makes no difference.

use nix::sys::signal::Signal;
use tonic::Code;
use weft_proto::v1::{grant::Grantee, *};

use crate::{
    cli::{ctl, json, table},
    harness::{ALL_RIGHTS, Daemon, bad_field, error_reason, eventually, millis},
    listeners::target,
    transfers::{Ends, MIB, announce},
};

#[tokio::test]
async fn weftctl_shares_a_region_and_the_node_keeps_a_record() {
    let ends = Ends::start(Daemon::builder()).await;
    let (id, _) = ends.connect().await;
    let owner = async |line: &str| ctl(&ends.receiver, line).await;
    let user = async |line: &str| ctl(&ends.sender, &line.replace("ID", &id)).await;

    owner("region create r 1KiB --atomics cpu").await.succeeded();
    owner("region write r --offset 16 --text hello").await.succeeded();
    user("get ID r").await.failed(1, "hint: on the peer, `weftctl region get`");
    owner("region grant r --listener in --rights read").await.failed(1, "or add --public");
    let granted = owner("region grant r --listener in --rights read,write,atomic --public").await;
    let granted = granted.succeeded();
    assert!(granted.contains("listener in (public)  read,write,atomic\n"), "{granted}");
    assert!(user("region describe ID r").await.succeeded().contains("1KiB (1024 bytes)"));
    assert_eq!(user("get ID r --offset 16 --length 5").await.succeeded(), "hello");
    assert_eq!(user("put ID r --offset 1020 --text last").await.succeeded(), "Wrote 4 bytes.\n");
    assert_eq!(owner("region read r --offset 1020").await.succeeded(), "last");
    assert_eq!(user("atomic ID r add 5 --no-wait").await.succeeded(), "");
    assert_eq!(user("atomic ID r compare-swap 7 --expected 5").await.succeeded(), "5\n");
    user("atomic ID r add 0x100000000 --width 32").await.failed(1, "hint: change OPERAND");
    user("atomic ID r add 1 --expected 1").await.failed(1, "hint: change --expected");
    owner("region write r --offset 1021 --text late").await.failed(1, "hint: change --offset");

    user("put ID r --offset 1021 --text late --no-wait").await.succeeded();
    user("connection fence ID").await.succeeded();
    user("connection flush ID").await.failed(1, "which has 1024 bytes");
    user("connection flush ID").await.succeeded();
    assert!(user("connection check ID").await.succeeded().starts_with("The peer answered in "));

    let (owners, users) = (ends.receiver.metrics().await, ends.sender.metrics().await);
    assert_eq!(owners.value("weft_region_memory_used_bytes", &[]), Some(1024.0));
    let of = |name, operation| users.value(name, &[("operation", operation)]);
    assert_eq!(of("weft_connection_accesses_total", "atomic"), Some(2.0));
    assert_eq!(of("weft_connection_accessed_bytes_total", "get"), Some(5.0));
    assert_eq!(users.value("weft_connection_accesses_denied_total", &[]), Some(2.0));

    // The second changes nothing, and so is no event.
    for _ in 0..2 {
        assert!(owner("region revoke r --listener in").await.succeeded().contains("No grants."));
    }
    owner("region release r").await.succeeded();
    assert_eq!(owner("region list").await.succeeded(), "No regions.\n");
    ends.receiver.event(|event| event.kind == "region.released").await;
    let events = ends.receiver.events().await.into_iter().filter(|event| event.subject == "r");
    let kinds: Vec<_> = events.map(|event| event.kind).collect();
    assert_eq!(kinds, ["region.created", "region.granted", "region.revoked", "region.released"]);
}

#[tokio::test]
async fn regions_are_bounded_paged_and_safe_to_create_twice() {
    let daemon = Daemon::builder().set("connections.region_memory", "1KiB").start().await;
    let api = daemon.api();
    let create = async |length, request_id: &str| {
        let region = Some(Region { name: "a".into(), length, ..Default::default() });
        let request = CreateRegionRequest { region, request_id: request_id.into() };
        api.transfers().create_region(request).await.map(|response| response.into_inner())
    };
    assert_eq!(create(1000, "x").await.unwrap(), create(1000, "x").await.unwrap());
    assert_eq!(bad_field(&create(8, "x").await.unwrap_err()), "request_id");
    assert_eq!(error_reason(&create(8, "y").await.unwrap_err()), "NAME_TAKEN");
    for (name, length, atomics, field) in [
        ("-", 8, "", "region.name"),
        ("b", 0, "", "region.length"),
        ("b", 8, "x", "region.atomics"),
    ] {
        assert_eq!(bad_field(&api.create_region(name, length, atomics).await.unwrap_err()), field);
    }
    for length in [25, u64::MAX] {
        let full = api.create_region("b", length, "").await.unwrap_err();
        assert_eq!(error_reason(&full), "REGION_MEMORY_EXHAUSTED");
    }
    api.create_region("b", 24, "").await.unwrap();

    let mut request = ListRegionsRequest { page_size: 1, ..Default::default() };
    for (name, is_last) in [("a", false), ("b", true)] {
        let page = api.transfers().list_regions(request.clone()).await.unwrap().into_inner();
        assert_eq!((&*page.regions[0].name, page.next_page_token.is_empty()), (name, is_last));
        request.page_token = page.next_page_token;
    }
    assert_eq!(error_reason(&api.read_region("c").await.unwrap_err()), "REGION_NOT_FOUND");
    let far = ReadRegionRequest { name: "a".into(), offset: u64::MAX, length: Some(2) };
    assert_eq!(bad_field(&api.transfers().read_region(far).await.unwrap_err()), "offset");
    let huge = ReadRegionRequest { name: "a".into(), offset: 0, length: Some(u64::MAX) };
    assert_eq!(bad_field(&api.transfers().read_region(huge).await.unwrap_err()), "length");
}

#[tokio::test]
async fn a_client_grants_to_one_connection_for_as_long_as_that_lasts() {
    let ends = Ends::start(Daemon::builder()).await;
    let (client, server) = (ends.sender.api(), ends.receiver.api());
    let ((near, far), (_, other)) = (ends.connect().await, ends.connect().await);
    for api in [&client, &server] {
        api.create_region("r", 2, "").await.unwrap();
    }
    let incoming = server.grant("r", Grantee::ConnectionId(far.clone()), ALL_RIGHTS).await;
    assert_eq!(bad_field(&incoming.unwrap_err()), "grant");
    let grant = async || client.grant("r", Grantee::ConnectionId(near.clone()), ALL_RIGHTS).await;
    assert_eq!(grant().await.unwrap().grants.len(), 1);

    server.put(&far, "r", 0, "ok").await.unwrap();
    assert_eq!(server.put(&other, "r", 0, "no").await.unwrap_err().code(), Code::NotFound);
    assert_eq!(client.read_region("r").await.unwrap(), b"ok");
    client.close(&near, false).await.unwrap();
    assert!(table(&ends.sender, "region get r").await.contains("No grants."));
    assert_eq!(error_reason(&grant().await.unwrap_err()), "CLOSED");
}

#[tokio::test]
async fn a_handlers_connections_take_turns() {
    let ends = Ends::start(Daemon::builder()).await;
    let (first, second) = (ends.connect().await, ends.connect().await);
    for (near, _) in [&first, &second] {
        for text in ["a", "b"] {
            table(&ends.sender, &format!("send {near} --handler 3 --text {text}")).await;
        }
        ends.sender.api().flush(near).await.unwrap();
    }
    for ((_, far), base64) in [(&first, "YQ=="), (&second, "YQ=="), (&first, "Yg==")] {
        let json = json(&ends.receiver, "recv --handler 3").await;
        assert!(json["connectionId"] == **far && json["data"] == base64, "{json}");
    }
    assert_eq!(table(&ends.receiver, "recv --handler 3").await, "b");
    ctl(&ends.receiver, "recv --handler 3 --timeout 1ms").await.failed(1, "no message came");

    let long = ends.sender.folder().join("long");
    std::fs::write(&long, vec![0; 5 * MIB]).unwrap();
    let line = format!("send {} --handler 3 --file {}", first.0, long.display());
    ctl(&ends.sender, &line).await.failed(2, "at most 128 KiB");
    let send = async |handler, len| {
        let refused = ends.sender.api().send_active(&first.0, handler, vec![0; len]).await;
        bad_field(&refused.unwrap_err())
    };
    assert_eq!([send(65_536, 0).await, send(0, (128 << 10) + 1).await], ["handler", "data"]);
}

#[tokio::test]
async fn timing_covers_only_what_is_posted_while_it_is_on() {
    let ends = Ends::start(Daemon::builder()).await;
    let (api, (id, _)) = (ends.sender.api(), ends.connect().await);
    let turn =
        async |how| ctl(&ends.sender, &format!("connection update {id} --timing {how}")).await;
    api.send(&id, 0, "before").await.unwrap();
    assert!(turn("on").await.succeeded().contains("\nTiming "));
    api.send(&id, 0, "one").await.unwrap();
    api.send(&id, 0, "two").await.unwrap();
    api.put(&id, "absent", 0, "x").await.unwrap_err();
    assert!(turn("off").await.succeeded().contains("\nOPERATION "));
    api.send(&id, 0, "after").await.unwrap();

    let Connection { timing: false, timings, .. } = api.established(&id).await else { panic!() };
    let found: Vec<_> =
        timings.iter().map(|it| (it.kind(), it.count, it.failed, it.bytes)).collect();
    assert_eq!(found, [(OperationKind::Send, 2, 0, 6), (OperationKind::Put, 0, 1, 0)]);
    ends.sender.event(|event| event.subject == id && event.message.ends_with("turned off")).await;

    let update = UpdateConnectionRequest {
        connection: Some(Connection { id: id.clone(), ..Default::default() }),
        update_mask: Some(pbjson_types::FieldMask { paths: vec!["state".into()] }),
    };
    let refused = api.connections().update_connection(update).await.unwrap_err();
    assert_eq!(bad_field(&refused), "update_mask");
    api.close(&id, false).await.unwrap();
    turn("on").await.failed(1, "has ended");
}

#[tokio::test]
async fn what_waits_behind_a_stuck_message_can_time_out_or_be_purged() {
    let ends = Ends::start(Daemon::builder()).await;
    let (api, (id, _)) = (ends.sender.api(), ends.connect().await);
    let _stuck = ends.stick(announce(&id, MIB)).await;
    api.check(&id).await.unwrap();
    let flush = FlushRequest { connection_id: id.clone(), timeout: millis(1) };
    let late = api.transfers().flush(flush).await.unwrap_err();
    assert_eq!(error_reason(&late), "OPERATION_TIMED_OUT");

    let purge = async {
        api.until(&id, |connection| connection.counters.unwrap().messages_queued == 2).await;
        table(&ends.sender, &format!("connection purge {id}")).await
    };
    let (behind, said) = tokio::join!(api.send(&id, 0, "behind"), purge);
    assert_eq!(error_reason(&behind.unwrap_err()), "PURGED");
    assert_eq!(said, "Cancelled 1 operation.\n");
}

#[tokio::test]
async fn an_atomic_that_times_out_after_it_has_gone_says_so_and_counts_once() {
    let ends = Ends::start(Daemon::builder()).await;
    let (api, (id, _)) = (ends.sender.api(), ends.connect().await);
    ends.receiver.api().create_region("r", 8, "cpu").await.unwrap();
    ends.receiver.api().grant("r", Grantee::Listener("in".into()), ALL_RIGHTS).await.unwrap();
    ends.receiver.freeze().await;
    let late = eventually("the atomic to go", async || {
        let late = ctl(&ends.sender, &format!("atomic {id} r add 1 --timeout 50ms")).await;
        (!late.stderr.contains("no effect")).then_some(late)
    });
    late.await.failed(1, "may still take effect\nhint: `weftctl connection flush`");
    ends.receiver.signal(Signal::SIGCONT);
    assert_eq!(api.get(&id, "r", 0, None).await.unwrap(), 1_u64.to_le_bytes());
}

#[tokio::test]
async fn a_flush_reports_the_failure_of_a_put_whose_call_has_timed_out() {
    let ends = Ends::start(Daemon::builder()).await;
    let (api, (id, _)) = (ends.sender.api(), ends.connect().await);
    ends.receiver.freeze().await;
    let late = eventually("the put to go", async || {
        let late = ctl(&ends.sender, &format!("put {id} absent --text x --timeout 50ms")).await;
        late.stderr.contains("may still take effect").then_some(())
    });
    late.await;
    ends.receiver.signal(Signal::SIGCONT);
    assert_eq!(error_reason(&api.flush(&id).await.unwrap_err()), "REGION_NOT_GRANTED");
    api.flush(&id).await.unwrap();
}

#[tokio::test]
async fn keepalive_finds_a_peer_that_has_stopped() {
    let ends = Ends::start(Daemon::builder().set("connections.keepalive", "1s")).await;
    let id = ends.sender.api().connect(target(&ends.address)).await.unwrap().id;
    ends.receiver.freeze().await;
    let lost = ends.sender.api().receive(&id).await.unwrap_err();
    assert!(error_reason(&lost) == "PEER_LOST" && lost.message().contains("keepalive"), "{lost:?}");
    let verdict = ends.sender.api().assert_explains(&id, "The peer fell silent", "open").await;
    assert!(verdict.next_step.contains("frozen"), "{verdict:?}");
}
