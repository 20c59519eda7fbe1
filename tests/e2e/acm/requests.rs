//! What one client can ask, and how.

use tokio::io::AsyncWriteExt;

use super::{Site, client::*, gid, mads_sent, metric};
use crate::harness::{Daemon, eventually};

#[tokio::test]
async fn requests_may_be_split_or_pipelined_and_are_answered_after_a_half_close() {
    let (site, daemon) = Site::start().await;
    let (mut client, mut other) = (site.connect(), site.connect());
    // The other's round trips give the server a turn between the pieces.
    for piece in by_lid(7, 0).chunks(5) {
        client.send(piece).await;
        other.assert_served(1).await;
    }
    let reply = client.next().await.unwrap();
    assert_eq!((reply.lid(), reply.gid()), (Ok(7), gid(7)));

    client.send(&(1..=500).flat_map(|lid| by_lid(lid, 0)).collect::<Vec<_>>()).await;
    client.0.shutdown().await.unwrap();
    let mut answered = Vec::new();
    while let Some(reply) = client.next().await {
        assert_eq!(reply.lid().map(u64::from), Ok(reply.transaction()));
        answered.push(reply.transaction());
    }
    answered.sort_unstable();
    assert!(answered.into_iter().eq(1..=500));
    assert_eq!(mads_sent(&daemon).await, 500);
}

#[tokio::test]
async fn nodelay_starts_the_query_and_query_sa_bypasses_the_cache() {
    let (site, daemon) = Site::start().await;
    let mut client = site.connect();
    assert_eq!(client.ask(&by_lid(9, NODELAY)).await.lid(), Err(ENODATA));
    eventually("the path", async || client.ask(&by_lid(9, NODELAY)).await.lid().ok()).await;
    client.assert_served(9).await;
    assert_eq!(mads_sent(&daemon).await, 1);
    assert_eq!(client.ask(&by_lid(9, QUERY_SA)).await.lid(), Ok(9));
    assert_eq!(mads_sent(&daemon).await, 2);
}

#[tokio::test]
async fn names_and_addresses_come_from_the_files_and_failures_are_told_apart() {
    let site = Site::new();
    let addresses = "me sim0 1 default\n192.0.2.1 sim0 1 ffff\nelsewhere sim0 1 8123\n";
    let hosts = format!("gpu7 {}\n192.0.2.8 {}\nabsent {}\n", gid(7), gid(8), gid(7000));
    let daemon = site.name(site.daemon(), addresses, &hosts).start().await;
    let mut client = site.connect();
    for (source, destination, expected) in [
        (Some("me"), "GPU7", Ok(7)),
        (None, "gpu7", Ok(7)),
        (Some("192.0.2.1"), "192.0.2.8", Ok(8)),
        (None, "192.0.2.8", Ok(8)),
        (None, "me", Ok(1)),
        (Some("me"), "absent", Err(ENODATA)),
        (Some("stranger"), "gpu7", Err(ESRCADDR)),
        (Some("elsewhere"), "gpu7", Err(ESRCADDR)),
    ] {
        let reply = client.ask(&by_address(source, destination)).await;
        assert_eq!(reply.lid(), expected, "from {source:?} to {destination}");
    }
    for (outcome, count) in [("resolved", 5), ("not_found", 1), ("no_source", 2), ("failed", 0)] {
        let counted = metric(&daemon, "weft_acm_resolves_total", &[("outcome", outcome)]).await;
        assert_eq!(counted, count);
    }
    assert_eq!(metric(&daemon, "weft_acm_resolve_seconds_count", &[]).await, 8);
}

#[tokio::test]
async fn a_node_without_infiniband_answers_that_it_has_no_source() {
    let site = Site::new();
    let _daemon = site.serve(Daemon::builder()).start().await;
    let request = by_address(Some("192.0.2.1"), "192.0.2.2");
    assert_eq!(site.connect().ask(&request).await.lid(), Err(ESRCADDR));
}

#[tokio::test]
async fn a_wrong_version_is_refused_and_costs_only_its_own_connection() {
    let (site, daemon) = Site::start().await;
    let (mut client, mut other) = (site.connect(), site.connect());
    let mut request = by_lid(2, 0);
    request[0] = 2;
    assert_eq!(client.ask(&request).await.lid(), Err(EINVAL));
    assert!(client.next().await.is_none());
    other.assert_served(2).await;
    assert_eq!(metric(&daemon, "weft_acm_requests_total", &[("operation", "invalid")]).await, 1);
}
