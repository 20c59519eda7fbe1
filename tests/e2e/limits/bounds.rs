//! Going one past a limit. Limits that need more set-up are tested beside their features.

use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use nix::sys::signal::Signal;
use tonic::{Code, Status};
use weft_proto::v1::*;

use super::{MAX_REQUEST_BYTES, capped};
use crate::{
    harness::{bad_field, error_reason, eventually, in_time, millis},
    listeners,
    messaging::private_address,
    transfers::{Ends, announce, from},
};

const MAX_HEADER_BYTES: usize = 16 << 10;
const MAX_LISTENERS: usize = 1024;
const MAX_REGIONS: usize = 4096;
const MAX_GRANTS: usize = 262_144;
const MAX_QUEUED_RECEIVES: usize = 1024;
const MAX_PINGS: usize = 64;
const MAX_MESSAGE: usize = 64 << 20;
const PAYLOAD_BUDGET: usize = 512 << 20;

type Attempt<'a> = Box<dyn Fn(usize) -> LocalBoxFuture<'a, Result<(), Status>> + 'a>;

fn attempt<'a, T, F>(call: impl Fn(usize) -> F + 'a) -> Attempt<'a>
where
    F: Future<Output = Result<T, Status>> + 'a,
{
    Box::new(move |count| call(count).map(|outcome| outcome.map(drop)).boxed_local())
}

fn text(length: usize) -> String {
    "x".repeat(length)
}

fn listener() -> Listener {
    listeners::listener(&format!("l{}", fastrand::u64(..)), "127.0.0.1:0")
}

#[tokio::test]
async fn a_field_may_reach_its_bound_and_is_named_when_it_is_one_past() {
    let daemon = capped().args(["--simulate-subnet", "4", "--peer-listen", "127.0.0.1:0"]);
    let ends = Ends::start(daemon).await;
    let (daemon, api) = (&ends.sender, &ends.sender.api());
    let (id, nobody) = (&ends.connect().await.0, &private_address());
    let target = || listeners::target(&ends.address);
    let send =
        |first: SendRequest| async move { api.transfers().send(tokio_stream::once(first)).await };
    let resolve = |list: String| async move {
        let (destinations, port) = (vec![list], "sim0:1".into());
        let request = ResolvePathsRequest { destinations, port, ..Default::default() };
        daemon.sa().resolve_paths(request).await
    };
    let networks = |count: usize| (0..count).map(|it| format!("fd00::{it:x}")).collect();

    #[rustfmt::skip]
    let rows = [
        (63, "listener.name", attempt(|n| api.listen(Listener { name: text(n), ..listener() }))),
        (65_536, "listener.backlog", attempt(|n| api.listen(Listener { backlog: n as u32, ..listener() }))),
        (1024, "listener.allowed_networks", attempt(|n| api.listen(Listener { allowed_networks: networks(n), ..listener() }))),
        (128, "listener.reject_reason", attempt(|n| api.listen(Listener { reject_reason: text(n), ..listener() }))),
        (16, "private_data", attempt(|n| api.connect(CreateConnectionRequest { private_data: text(n).into(), ..target() }))),
        (128, "request_id", attempt(|n| api.connect(CreateConnectionRequest { request_id: text(n), ..target() }))),
        (600_000, "timeout", attempt(|n| api.connect(CreateConnectionRequest { timeout: millis(n as u64), ..target() }))),
        (3_600_000, "timeout", attempt(|n| send(SendRequest { timeout: millis(n as u64), ..announce(id, 0) }))),
        (MAX_MESSAGE, "length", attempt(|n| api.get(id, "absent", 0, Some(n as u64)))),
        (128 << 10, "data", attempt(|n| api.send_active(id, 1, text(n)))),
        (63, "region.name", attempt(|n| async move { api.create_region(&text(n), 8, "cpu").await })),
        (253, "peer.name", attempt(|n| async move { api.add_peer(&text(n), nobody).await })),
        (100_000, "destinations", attempt(|n| resolve(format!("fe80::[1-9999]:[1-10],[1-{}]", n - 99_990)))),
        (128, "destinations[0]", attempt(|n| resolve(format!("0x{:0>1$}", 2, n - 2)))),
    ];
    for (limit, field, attempt) in rows {
        let at_bound = attempt(limit).await.err();
        assert!(at_bound.as_ref().is_none_or(|it| it.code() == Code::NotFound), "{at_bound:?}");
        let past = attempt(limit + 1).await.expect_err(field);
        assert_eq!(bad_field(&past), field, "past {limit}");
    }

    let huge = text(MAX_REQUEST_BYTES);
    for refused in [api.listener(&huge).await.unwrap_err(), api.delete(&huge).await.unwrap_err()] {
        assert_eq!(refused.code(), Code::OutOfRange, "{refused:?}");
    }

    let with_header = async |length| {
        let mut request = tonic::Request::new(GetNodeRequest {});
        request.metadata_mut().insert("padding", text(length).parse().unwrap());
        daemon.node().get_node(request).await
    };
    assert!(with_header(MAX_HEADER_BYTES).await.unwrap_err().message().contains("431"));
    with_header(MAX_HEADER_BYTES - 1000).await.unwrap();
}

#[tokio::test]
async fn of_one_too_many_exactly_one_is_refused() {
    let listeners = MAX_LISTENERS;
    let declare = |number| format!("listeners.l{number}.address = '127.0.0.1:0'\n");
    let daemon = capped().config(&(1..listeners).map(declare).collect::<String>());
    let daemon = daemon.args(["--peer-listen", "127.0.0.1:0"]).set("messaging.max_peers", "2");
    let ends = Ends::start(daemon.set("messaging.peer_timeout", "1h")).await;
    let (api, id, nobody) = (&ends.sender.api(), &ends.connect().await.0, &private_address());
    eventually("the declared listeners", async || {
        (ends.sender.describe().await.listener_count as usize == listeners - 1).then_some(())
    })
    .await;

    #[rustfmt::skip]
    let created = [
        (1, attempt(|_| api.listen(listener()))),
        (2, attempt(|n| async move { api.add_peer(&format!("p{n}"), nobody).await })),
        (MAX_REGIONS, attempt(|n| async move { api.create_region(&format!("r{n}"), 8, "cpu").await })),
    ];
    for (room, create) in created {
        for number in 0..room {
            create(number).await.unwrap();
        }
        assert_eq!(error_reason(&create(room).await.unwrap_err()), "LIMIT_REACHED");
    }

    let waiting = [
        (MAX_QUEUED_RECEIVES, attempt(|_| api.begin_receive(from(id)))),
        (MAX_PINGS, attempt(|_| api.ping("p0"))),
    ];
    for (room, wait) in waiting {
        let mut calls: FuturesUnordered<_> = (0..=room).map(wait).collect();
        let refused = in_time("a refusal", calls.next()).await.unwrap().unwrap_err();
        assert_eq!(error_reason(&refused), "QUEUE_FULL");
        api.connection(id).await.unwrap();
        assert!(calls.next().now_or_never().is_none());
    }
}

#[tokio::test]
async fn a_get_that_has_timed_out_keeps_its_share_of_the_budget_until_it_ends() {
    let ends = Ends::start(capped()).await;
    let api = ends.sender.api();
    let mut ids = Vec::new();
    for _ in 0..PAYLOAD_BUDGET / MAX_MESSAGE {
        ids.push(ends.connect().await.0);
    }
    let get = async |id: &str| {
        let (connection_id, region, length) =
            (id.into(), "absent".into(), Some(MAX_MESSAGE as u64));
        let request = GetRequest { connection_id, region, offset: 0, length, timeout: millis(20) };
        error_reason(&api.transfers().get(request).await.unwrap_err())
    };
    ends.receiver.freeze().await;
    for id in &ids {
        eventually("a get to go", async || (get(id).await == "STILL_RUNNING").then_some(())).await;
    }
    assert_eq!(get(&ids[0]).await, "SEND_BUDGET_EXHAUSTED");
    ends.receiver.signal(Signal::SIGCONT);
    eventually("room", async || (get(&ids[0]).await == "REGION_NOT_GRANTED").then_some(())).await;
}

#[tokio::test]
async fn a_grant_past_the_last_is_refused_until_another_ends() {
    use weft::{Error, Grantee, ListenerOptions, RegionOptions, Rights, Worker, WorkerConfig};
    let (regions, grants) = (MAX_REGIONS, MAX_GRANTS);
    let worker = Worker::start(WorkerConfig::default()).unwrap();
    let job = worker.run(async move |node| {
        let grant = |number: usize, rights| {
            let listener = Grantee::Listener(format!("l{}", number / regions));
            node.grant_public(&format!("r{}", number % regions), &listener, rights).map(drop)
        };
        for name in (0..regions).map(|number| format!("r{number}")) {
            node.register(RegionOptions::new(name, 8)).unwrap();
        }
        for name in (0..=grants / regions).map(|number| format!("l{number}")) {
            node.listen(ListenerOptions::new(name, "127.0.0.1:0".parse().unwrap())).unwrap();
        }
        (0..grants).try_for_each(|number| grant(number, Rights::READ)).unwrap();
        assert!(matches!(grant(grants, Rights::READ), Err(Error::Limit { what: "grants", .. })));
        grant(0, Rights::READ).and(grant(0, Rights::WRITE)).unwrap();
        node.close_listener("l0").unwrap();
        grant(grants, Rights::READ).unwrap();
    });
    job.await.unwrap();
}
