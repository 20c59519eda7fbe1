//! What clients can take of the daemon.

use tokio::{io::AsyncReadExt, net::TcpStream};
use tonic::{Code, transport::Channel};
use weft_proto::v1::{listener_service_client::ListenerServiceClient, *};

use super::{Secured, get_node};
use crate::{
    harness::{Daemon, error_reason, eventually, http, in_time},
    sa::client::Port,
};

#[tokio::test]
async fn callers_without_a_permission_share_a_few_connections_and_displace_no_others() {
    let site = Secured::start(Daemon::builder().set("access.view", "cert:ops")).await;
    let mut ops = node_service_client::NodeServiceClient::new(site.client("ops"));
    let mut watch = ops.watch_events(WatchEventsRequest::default()).await.unwrap().into_inner();
    let open = async || site.daemon.metrics().await.value("weft_process_open_fds", &[]).unwrap();
    let (before, guest) = (open().await, site.authority.issue("guest"));
    let mut crowd = Vec::new();
    for _ in 0..128 {
        let channel = guest.channel(&site.address);
        assert_eq!(get_node(&channel).await.unwrap_err().code(), Code::PermissionDenied);
        crowd.push(channel);
    }
    eventually("the oldest to be closed", async || (open().await < before + 96.0).then_some(()))
        .await;
    site.daemon.weftctl(&["listener", "create", "a", "127.0.0.1:0"]).await.succeeded();
    assert!(in_time("an event", watch.message()).await.unwrap().is_some());
}

#[tokio::test]
async fn a_caller_without_a_permission_is_heard_only_so_long_unless_it_gets_one() {
    let site = Secured::start(Daemon::builder().config("")).await;
    let ask = async |channel: &Channel| {
        let request = GetListenerRequest { name: "x".repeat(1000) };
        let answer = ListenerServiceClient::new(channel.clone()).get_listener(request).await;
        answer.unwrap_err().code()
    };
    let (guest, late) = (site.client("guest"), site.client("late"));
    let mut refusals = 0;
    while ask(&guest).await == Code::PermissionDenied {
        refusals += 1;
        assert!(refusals < 1000);
    }
    assert!(refusals >= 10, "{refusals}");

    assert_eq!(ask(&late).await, Code::PermissionDenied);
    site.daemon.reload("access.view = ['cert:late']").await;
    for _ in 0..50 {
        let code = ask(&late).await;
        assert!(matches!(code, Code::NotFound | Code::InvalidArgument), "{code}");
    }
}

#[tokio::test]
async fn a_certificate_has_only_its_share_of_the_connections_and_is_told_so() {
    let daemon = Daemon::builder().prefix(["prlimit", "--nofile=200"]);
    let site = Secured::start(daemon.set("access.view", "cert:ops,cert:other")).await;
    let ops = site.authority.issue("ops");
    let mut held = Vec::new();
    for _ in 0..200 / 4 {
        held.push(ops.channel(&site.address));
        get_node(held.last().unwrap()).await.unwrap();
    }
    let one_more = async || get_node(&ops.channel(&site.address)).await;
    assert_eq!(error_reason(&one_more().await.unwrap_err()), "TOO_MANY_CLIENTS");
    get_node(&site.client("other")).await.unwrap();
    get_node(&held.pop().unwrap()).await.unwrap();
    eventually("room", async || one_more().await.ok()).await;
}

#[tokio::test]
async fn each_certificate_takes_its_own_turns_at_the_sa() {
    let daemon = Daemon::builder().args(["--simulate-subnet", "64"]);
    let site = Secured::start(daemon.set("access.resolve", "cert:a,cert:b")).await;
    for (name, hosts) in [("a", "[1-10]"), ("b", "[11-15]"), ("a", "[16-20]")] {
        let (destinations, port) = (vec![hosts.into()], "sim0:1".into());
        let request = ResolvePathsRequest { destinations, port, ..Default::default() };
        let mut sa = sa_service_client::SaServiceClient::new(site.client(name));
        let mut results = sa.resolve_paths(request).await.unwrap().into_inner();
        while in_time("paths", results.message()).await.unwrap().is_some() {}
    }
    let rows = Port(&site.daemon, "sim0:1").status().await.requesters;
    let rows: Vec<_> = rows.iter().map(|row| (&*row.user, row.queries)).collect();
    assert_eq!(rows, [("cert:a", 15), ("cert:b", 5)]);
}

#[tokio::test]
async fn silent_http_clients_are_bounded_and_keep_no_probe_out() {
    let daemon = Daemon::start().await;
    let address = daemon.describe().await.http_address;
    let mut silent = Vec::new();
    for _ in 0..140 {
        silent.push(TcpStream::connect(&address).await.unwrap());
    }
    assert_eq!(daemon.get("/healthz").await.0, 200);
    assert_eq!(in_time("the oldest to be closed", silent[0].read(&mut [0])).await.unwrap(), 0);
    // A timeout would have closed this one too.
    let (_, answer) = http::ask(silent.swap_remove(20), "/healthz", "").await.unwrap();
    assert!(answer.ends_with("ok\n"), "{answer}");
}
