//! Many clients, and clients that take more than their share.

use std::{
    io::{ErrorKind, Write},
    os::unix::net::UnixStream,
    time::Instant,
};

use tokio::io::{AsyncWriteExt, copy, sink};

use super::{Site, client::*, mads_sent, metric, until_metric};
use crate::harness::{eventually, in_time, raise_file_limit};

const DISMISSED: &str = "weft_acm_clients_dismissed_total";

#[tokio::test]
async fn five_thousand_clients_are_served_at_once_and_share_their_queries() {
    assert!(raise_file_limit() >= 8192, "this needs `ulimit -Hn` of 8192 or more");
    let (site, daemon) = Site::start().await;
    let mut clients: Vec<_> = (0..5000).map(|rank| (1 + rank % 1000, site.connect())).collect();
    for (lid, client) in &mut clients {
        client.send(&by_lid(*lid, 0)).await;
    }
    for (lid, client) in &mut clients {
        assert_eq!(client.next().await.unwrap().lid(), Ok(*lid));
    }
    assert_eq!(metric(&daemon, "weft_acm_clients", &[]).await, 5000);
    assert_eq!(mads_sent(&daemon).await, 1000);
    drop(clients);
    until_metric(&daemon, "weft_acm_clients", &[], 0).await;
}

#[tokio::test]
async fn a_client_that_never_reads_is_held_back_and_then_cut_off() {
    let site = Site::new();
    let daemon = site.daemon().env("WEFT_ACM_TIMEOUT", "").config("acm.timeout = '10m'");
    let daemon = daemon.start().await;
    let mut other = site.connect();
    // Gives a connection on which the server has stopped reading, though it still serves another.
    let mut clog = async || {
        let mut deaf = UnixStream::connect(site.socket()).unwrap();
        deaf.set_nonblocking(true).unwrap();
        let (requests, mut refusals) = (by_lid(2, 0).repeat(10), 0);
        for _ in 0..20_000 {
            match deaf.write(&requests).map_err(|error| error.kind()) {
                Ok(length) => (refusals, _) = (0, assert_eq!(length, requests.len())),
                Err(ErrorKind::WouldBlock) if refusals < 20 => refusals += 1,
                Err(_) => return deaf,
            }
            other.assert_served(2).await;
        }
        panic!("the server took 200,000 requests whose replies were not read");
    };
    let _patiently_held = clog().await;
    assert_eq!(metric(&daemon, DISMISSED, &[]).await, 0);

    daemon.reload("acm.timeout = '1s'").await;
    let _cut_off = clog().await;
    let event = daemon.event(|event| event.kind == "acm.client_dismissed").await;
    let who = format!("process {} of user {}", std::process::id(), nix::unistd::geteuid());
    assert!(event.message.ends_with(&format!("{who}: it does not read its replies")), "{event:?}");
    assert_eq!(metric(&daemon, DISMISSED, &[("cause", "not_reading")]).await, 1);
}

#[tokio::test]
async fn a_flood_holds_only_a_few_places_in_the_queue_and_loses_them_when_it_leaves() {
    let site = Site::new();
    let daemon = site.daemon().set("sa.depth", "1").start().await;
    let (mut replies, mut requests) = site.connect().0.into_split();
    let flood = async {
        let burst: Vec<_> = (21..=49_151).flat_map(|lid| by_lid(lid, 0)).collect();
        let write = async {
            for _ in 0..100 {
                requests.write_all(&burst).await.unwrap();
            }
        };
        let mut sink = sink();
        tokio::select! { () = write => {}, _ = copy(&mut replies, &mut sink) => {} }
    };
    let others = async {
        let waiting = async || metric(&daemon, "weft_sa_queue_length", &[]).await;
        eventually("the flood", async || (waiting().await > 0).then_some(())).await;
        for lid in 1..=20 {
            assert_eq!(site.connect().ask(&by_lid(lid, QUERY_SA)).await.lid(), Ok(lid));
            assert!(waiting().await <= 64);
        }
    };
    tokio::select! {
        () = flood => panic!("the flood ended before the others were served"),
        () = in_time("the others to be served", others) => {}
    }
    drop((replies, requests));
    until_metric(&daemon, "weft_acm_clients", &[], 0).await;
    assert_eq!(metric(&daemon, "weft_sa_queue_length", &[]).await, 0);
}

#[tokio::test]
async fn a_user_that_bypasses_the_cache_in_a_loop_is_slowed_and_counted_and_still_answered() {
    let (site, daemon) = Site::start().await;
    let start = Instant::now();
    // Each from a new connection: first one path again and again, and then new ones.
    for lid in [2; 500].into_iter().chain(3..8) {
        assert_eq!(site.connect().ask(&by_lid(lid, QUERY_SA)).await.lid(), Ok(lid));
    }
    let (queries, allowed) = (mads_sent(&daemon).await, 100 + start.elapsed().as_millis() / 100);
    assert!(queries >= 105 && u128::from(queries) <= allowed, "{queries} of {allowed}");
    assert!(metric(&daemon, "weft_acm_bypasses_limited_total", &[]).await >= 505 - queries);
}

#[tokio::test]
async fn one_user_cannot_take_every_place_and_the_limit_changes_live() {
    let site = Site::new();
    let daemon = site.daemon().config("acm.max_clients = 8").start().await;
    let mut clients: Vec<_> = (0..7).map(|_| site.connect()).collect();
    assert!(site.connect().next().await.is_none());
    until_metric(&daemon, DISMISSED, &[("cause", "too_many_clients")], 1).await;
    clients[6].assert_served(2).await;

    daemon.reload("acm.max_clients = 16").await;
    eventually("room for an eighth", async || {
        let mut client = site.connect();
        client.0.write_all(&by_lid(2, 0)).await.ok()?;
        client.next().await
    })
    .await;
}

#[tokio::test]
async fn without_descriptors_clients_are_turned_away_and_not_left_waiting() {
    let site = Site::new();
    let daemon = site.daemon().prefix(["prlimit", "--nofile=128"]).start().await;
    let mut served = site.connect();
    served.assert_served(2).await;
    // Idle gRPC connections take the descriptors that the limit on clients leaves free.
    let grpc = daemon.address().replace("unix:", "");
    let others: Vec<_> = (0..120).map(|_| UnixStream::connect(&grpc).unwrap()).collect();
    let mut admitted = Vec::new();
    eventually("a client to be turned away", async || {
        let mut client = site.connect();
        let _ = client.0.write_all(&by_lid(2, 0)).await;
        let reply = client.next().await;
        admitted.push(client);
        reply.is_none().then_some(())
    })
    .await;
    served.assert_served(3).await;
    drop((others, admitted));
    assert_eq!(metric(&daemon, DISMISSED, &[("cause", "no_descriptors")]).await, 1);
}
