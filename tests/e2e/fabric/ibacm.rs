//! The stock `ib_acme`, against weftd and against the stock ibacm, under a real OpenSM.

use std::{os::unix::net::UnixStream, path::Path, time::Duration};

use futures_util::future::join_all;
use tokio::{
    process::Child,
    time::{Instant, sleep_until},
};

use super::{
    PORT,
    lab::{Fabric, gid},
};
use crate::{
    acm::{Site, client::by_address, mads_sent, metric, until_metric},
    harness::{command, eventually, run},
    sa::client::{Port, outcome},
};

const IBACM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/lab/ibacm");
const MINUTE: Duration = Duration::from_secs(60);
const ADDRESSES: &str = "h5 ibsim0 1 default\n192.0.2.5 ibsim0 1 default\n\
    2001:db8::5 ibsim0 1 default\nh5-jobs ibsim0 1 0x8123\n";

fn hosts(count: u32) -> String {
    let lines = |n| format!("h{n} {0}\n{1} {0}\n2001:db8::{n} {0}\n", gid(n), ipv4(n));
    (0..count).map(lines).collect()
}

fn ipv4(host: u32) -> String {
    format!("198.18.{}.{}", host / 256, host % 256)
}

/// What `ib_acme` prints, less the name of the socket.
async fn acme(site: &Site, args: &str) -> String {
    let mut acme = command("ib_acme");
    let finished = run(acme.arg("-S").arg(site.socket()).args(args.split(' '))).await;
    finished.stdout.replace(site.socket().to_str().unwrap(), "SOCKET")
}

/// The stock ibacm on `h5`, with the files of `files` and its socket in `site`.
async fn ibacm(fabric: &Path, site: &Site, files: &Site) -> Child {
    let mut script = command(IBACM);
    script.arg(fabric).arg("h5").arg(site.path(""));
    let child =
        script.args(["ibacm_opts.cfg", "ibacm_addr.cfg"].map(|name| files.path(name))).spawn();
    let mut child = child.unwrap();
    eventually("ibacm to start", async || {
        assert_eq!(child.try_wait().unwrap(), None, "ibacm exited");
        UnixStream::connect(site.socket()).ok()
    })
    .await;
    child
}

#[tokio::test]
#[ignore = "needs ibacm and the InfiniBand fabric lab"]
async fn with_the_same_files_ib_acme_prints_the_same_for_1000_destinations_as_from_ibacm() {
    let (fabric, ours, theirs) = (Fabric::up(16, 32, 32).await, Site::new(), Site::new());
    let builder = ours.name(ours.serve(fabric.builder()), ADDRESSES, &hosts(1024));
    let daemon = builder.set("acm.timeout", "10m").start().await;
    let _ibacm = ibacm(fabric.folder(), &theirs, &ours).await;
    let lid = Port(&daemon, "ibsim0:1").status().await.lid;

    // ib_acme's lists are of decimal numbers, so GIDs go one by one.
    for runs in [
        vec![format!("-f l -s {lid} -d [51-1050] -v")],
        (24..1024).map(|host| format!("-f g -s {} -d {}", gid(5), gid(host))).collect(),
        vec!["-f n -s h5 -d h[24-1023]".into()],
        vec!["-f n -s h5-jobs -d h[24-1023]".into()],
        (0..4).map(|net| format!("-f i -s 192.0.2.5 -d 198.18.{net}.[6-255]")).collect(),
        vec!["-f i -s 2001:db8::5 -d 2001:db8::[24-1023]".into()],
    ] {
        let mut paths = 0;
        for args in &runs {
            let (found, expected) = tokio::join!(acme(&ours, args), acme(&theirs, args));
            for (found, expected) in found.split("\n\n").zip(expected.split("\n\n")) {
                assert_eq!(found, expected, "{args}");
            }
            assert_eq!(found.len(), expected.len(), "{args}");
            paths += found.matches("Path information").count();
        }
        assert_eq!(paths, 1000, "{}", runs[0]);
    }
    let beside_ibacm = theirs.serve(fabric.builder()).run().await;
    beside_ibacm.failed(1, "stop ibacm.socket and ibacm.service first");
}

#[tokio::test]
#[ignore = "needs ibacm and the InfiniBand fabric lab"]
async fn ib_acme_verifies_reads_counters_and_lists_endpoints() {
    let (fabric, site) = (Fabric::up(2, 4, 4).await, Site::new());
    let daemon = site.name(site.serve(fabric.builder()), ADDRESSES, &hosts(16)).start().await;
    let verified = acme(&site, "-f n -d h9 -v").await;
    for line in ["Source: h5", &format!("  dgid: {}", gid(9)), "SA verification: success"] {
        assert!(verified.lines().any(|found| found == line), "{line} in {verified}");
    }
    assert!(acme(&site, "-f n -s h5 -d h9 -c").await.contains("Path information"));
    assert!(acme(&site, "-f n -s h5-jobs -d h9").await.contains("pkey: 0x8123"));
    assert!(acme(&site, "-f l -d 999").await.contains("failed: No data available"));
    assert_eq!(mads_sent(&daemon).await, 4);

    // Errors, resolves, no data, address queries and hits, and route queries and hits.
    let rows = async |args| {
        let output = acme(&site, args).await;
        output.lines().filter(|line| line.starts_with("SOCKET")).collect::<Vec<_>>().join("\n")
    };
    assert_eq!(rows("-P").await, "SOCKET,0,5,1,0,3,4,1");
    assert_eq!(rows("-P all").await, "SOCKET,0,3,0,0,2,2,1\nSOCKET,0,2,1,0,1,2,0");
    assert_eq!(rows("-P s -f n -s h5-jobs").await, "SOCKET,0,2,1,0,1,2,0");
    // As in ibacm, the GUID is the device's. ibsim gives its port the next one.
    assert_eq!(
        rows("-e").await,
        "SOCKET,0x000000000010000a,1,0xffff,1,weft,h5,192.0.2.5,2001:db8::5\n\
         SOCKET,0x000000000010000a,1,0x8123,2,weft,h5-jobs"
    );
}

#[tokio::test]
#[ignore = "needs ibacm and the InfiniBand fabric lab"]
async fn with_a_silent_sa_cached_paths_are_served_and_the_rest_fail_in_time() {
    let (fabric, site) = (Fabric::up(2, 4, 4).await, Site::new());
    let builder = site.name(site.serve(fabric.builder()), ADDRESSES, &hosts(16));
    let daemon = builder.config("acm.timeout = '10m'").start().await;
    let (mut client, [cached, new]) = (site.connect(), ["h8", "h9"].map(|to| by_address(None, to)));
    let lid = client.ask(&cached).await.lid().unwrap();

    fabric.stall_subnet_manager().await;
    client.send(&new).await;
    assert_eq!(client.ask(&cached).await.lid(), Ok(lid));
    daemon.reload("acm.timeout = '200ms'").await;
    assert!(acme(&site, "-f n -d h10").await.contains("failed: Connection timed out"));
    assert_eq!(metric(&daemon, "weft_acm_resolves_total", &[("outcome", "timed_out")]).await, 1);

    fabric.resume_subnet_manager();
    assert_eq!(client.next().await.unwrap().gid(), gid(9));
    until_metric(&daemon, "weft_sa_in_flight", &[], 0).await;
}

#[tokio::test]
#[ignore = "needs ibacm and the InfiniBand fabric lab"]
async fn the_sample_options_of_ib_acme_are_all_known() {
    let site = Site::new();
    run(command("ib_acme").args(["-O", "-D"]).arg(site.path(""))).await.succeeded();
    let options = ["--acm-options".into(), site.path("ibacm_opts.cfg"), "--check".into()];
    let checked = site.daemon().args(options).run().await.succeeded();
    assert!(checked.contains("min_rate has no effect"), "{checked}");
    assert!(!checked.contains("is not an option"), "{checked}");
}

/// It takes the minute that it is about. `ib_acme -O` writes ibacm's stock options.
#[tokio::test]
#[ignore = "needs ibacm and the InfiniBand fabric lab"]
async fn an_idle_node_asks_nothing_and_a_minute_after_a_swap_nobody_gets_the_old_lids() {
    let fabric = Fabric::up(2, 4, 4).await;
    let node = async |is_stock| {
        let site = Site::new();
        let mut builder = site.serve(fabric.with_defaults());
        if is_stock {
            run(command("ib_acme").args(["-O", "-D"]).arg(site.path(""))).await.succeeded();
            builder = builder.args(["--acm-options".into(), site.path("ibacm_opts.cfg")]);
        }
        (builder.start().await, site)
    };
    let nodes = [node(false).await, node(true).await];
    let hosts = [gid(9), gid(10), gid(11), gid(12)];
    let mut old = Vec::new();
    for (daemon, _) in &nodes {
        let results = Port(daemon, PORT).resolve(&hosts).await;
        old = results.iter().map(|result| outcome(result).unwrap().destination_lid).collect();
    }
    let swapped = Instant::now();
    fabric.move_lids(&[(9, old[1]), (10, old[0]), (11, old[3]), (12, old[2])]).await;
    sleep_until(swapped + MINUTE).await;

    for (daemon, site) in &nodes {
        let port = Port(daemon, PORT);
        assert_eq!(port.settled().await.queries, 4);
        let result = &port.resolve_checked(&hosts[..1]).await[0];
        assert_eq!(outcome(result).unwrap().destination_lid, old[1]);
        // The other pair, of which the daemon has had no sign, through ibacm's socket.
        let printed = eventually("an answer that is not stale", async || {
            let before = port.cache().await.1.stale;
            let printed = acme(site, &format!("-f l -d {}", old[2])).await;
            (port.cache().await.1.stale == before).then_some(printed)
        });
        let printed = printed.await;
        assert!(printed.contains(&format!("dgid: {}\n", gid(12))), "{printed}");
    }
}

#[tokio::test]
#[ignore = "needs ibacm and the InfiniBand fabric lab"]
async fn sixty_four_processes_that_want_the_same_1000_paths_cause_1000_queries() {
    let (fabric, site) = (Fabric::up(16, 32, 32).await, Site::new());
    let daemon = site.serve(fabric.with_defaults()).start().await;
    let (port, start) = (Port(&daemon, PORT), Instant::now());
    for printed in join_all((0..64).map(|_| acme(&site, "-f l -d [51-1050]"))).await {
        assert_eq!(printed.matches("Path information").count(), 1000);
    }
    // On a machine so slow that paths reach their age, their checks come on top.
    let checks = if start.elapsed() < MINUTE { 0 } else { port.cache().await.1.refreshes };
    assert_eq!(port.settled().await.queries, 1000 + checks);
}
