//! ibacm's files, at the start and on SIGHUP.

use std::{
    fs::File,
    time::{Duration, SystemTime},
};

use super::{Site, client::*, gid, mads_sent};
use crate::{harness::eventually, sa::client::Port};

const ROUTES: &str = "\
Channel Adapter 0x0200000000000001, base LID 1, LMC 0, port 1\r
# LID  : SL : MTU : RATE\r
0x0002 : 5  : 4   : 3\r
0x0003 : UNREACHABLE\r
Channel Adapter 0x0200000000000002, base LID 2, LMC 0, port 1\r
0x0001 : 6  : 4   : 3";

#[tokio::test]
async fn an_address_that_moves_gives_its_new_gid_and_lid_and_a_bad_file_changes_nothing() {
    let site = Site::new();
    let hosts = |lid| format!("\t192.0.2.8\t{}  # storage\r\nNAS {0}", gid(lid).to_uppercase());
    let addresses = "192.0.2.1 SIM0 1 Default\r\nme sim0 1 ffff";
    let daemon = site.name(site.daemon(), addresses, &hosts(8)).start().await;
    let mut client = site.connect();
    let mut assert_at = async |lid| {
        for address in ["192.0.2.8", "nas"] {
            let reply = client.ask(&by_address(None, address)).await;
            assert_eq!((reply.lid(), reply.gid()), (Ok(lid), gid(lid)));
        }
    };
    assert_at(8).await;
    site.write("ibacm_hosts.data", &hosts(9));
    assert_eq!(daemon.reload("").await.kind, "settings.reloaded");
    assert_at(9).await;

    let path = site.write("ibacm_hosts.data", &format!("{}\ngpu1 fe80:::1", hosts(10)));
    let event = daemon.reload("").await;
    assert_eq!(event.kind, "settings.reload_failed");
    assert!(event.message.contains(&format!("{path}:3: a GID is written")), "{event:?}");
    assert_at(9).await;
}

#[tokio::test]
async fn a_file_that_has_become_empty_is_refused_on_a_reload() {
    let site = Site::new();
    let hosts = format!("nas {}", gid(8));
    let daemon = site.name(site.daemon(), "me sim0 1 default", &hosts).start().await;
    for name in ["ibacm_hosts.data", "ibacm_addr.cfg", "ibacm_opts.cfg"] {
        let whole = std::fs::read_to_string(site.path(name)).unwrap();
        let path = site.write(name, "");
        let event = daemon.reload("").await;
        assert!(event.message.contains(&format!("{path}: the file is empty")), "{event:?}");
        assert_eq!(site.connect().ask(&by_address(None, "nas")).await.lid(), Ok(8));
        site.write(name, &whole);
    }
    site.write("ibacm_hosts.data", "# none");
    assert_eq!(daemon.reload("").await.kind, "settings.reloaded");
}

#[tokio::test]
async fn options_are_settings_and_one_without_meaning_is_noticed_once() {
    let site = Site::new();
    let options =
        site.write("options", "  # site\r\nSA_DEPTH\t8 # tuned\r\nmin_mtu 1\r\nmin_mtu 2");
    let notice = format!("{options}:4: min_mtu has no effect");
    let builder = || site.daemon().args(["--acm-options", &options]);
    let checked = builder().args(["--check"]).run().await.succeeded();
    let depth = checked.lines().find(|line| line.starts_with("sa.depth = 8 ")).unwrap();
    assert!(depth.ends_with("# acm.options") && checked.contains(&notice), "{checked}");
    assert_eq!(site.files(), ["options"]);

    let daemon = builder().start().await;
    super::until_metric(&daemon, "weft_sa_depth", &[], 8).await;
    site.write("options", "\nsa_depth 3\n\nmin_mtu 2");
    daemon.reload("").await;
    super::until_metric(&daemon, "weft_sa_depth", &[], 3).await;
    assert_eq!(daemon.logged("settings.reloaded").await.matches(&notice).count(), 1);
}

#[tokio::test]
async fn a_bad_value_in_any_file_gets_the_file_the_line_and_the_cause() {
    for (key, line, cause) in [
        ("acm.options", "retries two", "retries: expected a number"),
        ("acm.addresses", "me sim0 one default", "expected a device and a port"),
        ("acm.hosts", "gpu1", "expected `ADDRESS GID`"),
        ("acm.routes", "0x0001 : 0 : 4 : 3", "a row comes before"),
    ] {
        let site = Site::new();
        let path = site.write("file", &format!("# first\n{line}\n"));
        let checked = site.daemon().set(key, &path).args(["--check"]).run().await;
        checked.failed(2, &format!("{path}:2: {cause}"));
    }
}

#[tokio::test]
async fn preloaded_routes_are_served_by_lid_and_by_name_without_the_sa() {
    let site = Site::new();
    let routes = site.write("routes", ROUTES);
    let builder = site.name(site.daemon(), "me sim0 1 default", &format!("gpu2 {}", gid(2)));
    let daemon = builder.set("acm.routes", &routes).start().await;
    let mut client = site.connect();
    for request in [by_lid(2, NODELAY), by_address(None, "gpu2")] {
        let reply = client.ask(&request).await;
        assert_eq!((reply.lid(), reply.gid(), reply.service_level()), (Ok(2), gid(2), 5));
    }
    assert_eq!(mads_sent(&daemon).await, 0);
    daemon.event(|event| event.message.starts_with("preloaded 1 of 1 routes of sim0:1")).await;
    client.assert_served(3).await;
}

#[tokio::test]
async fn the_paths_of_an_old_route_file_are_checked_unless_the_site_has_fixed_lids() {
    let site = Site::new();
    let routes = site.write("routes", ROUTES);
    let yesterday = SystemTime::now() - Duration::from_hours(24);
    File::open(&routes).unwrap().set_modified(yesterday).unwrap();
    let fixed = site.daemon().set("acm.routes", &routes).set("path_cache.max_age", "never");
    let mut daemon = fixed.start().await;
    assert_eq!(site.connect().ask(&by_lid(2, NODELAY)).await.service_level(), 5);
    daemon.terminate().await;

    let options = site.write("options", "route_timeout -1");
    let _daemon =
        site.daemon().set("acm.routes", &routes).set("acm.options", &options).start().await;
    let mut client = site.connect();
    assert_eq!(client.ask(&by_lid(2, NODELAY)).await.lid(), Err(ENODATA));
    let checked =
        async || Some(client.ask(&by_lid(2, NODELAY)).await).filter(|it| it.lid().is_ok());
    assert_eq!(eventually("the check", checked).await.service_level(), 0);
}

#[tokio::test]
async fn a_route_file_that_cannot_be_used_is_a_warning_until_it_is_mended() {
    let site = Site::new();
    let routes = site.path("routes").display().to_string();
    let options = format!("route_preload OpenSM_full_v1\nroute_data_file {routes}");
    let options = site.write("options", &options);
    let daemon = site.daemon().args(["--acm-options", &options]).start().await;
    let event = daemon.event(|event| event.kind == "acm.preload_failed").await;
    assert!(event.message.contains("cannot read ibacm's route file"), "{event:?}");
    site.connect().assert_served(4).await;

    site.write("routes", ROUTES);
    daemon.reload("").await;
    daemon.event(|event| event.kind == "acm.preloaded").await;
    assert_eq!(site.connect().ask(&by_lid(2, 0)).await.service_level(), 5);
}

#[tokio::test]
async fn a_host_list_warms_the_cache_for_the_ranks_of_a_job() {
    let site = Site::new();
    let hosts: String = (1..=512).map(|n| format!("gpu{n:03} {}\n", gid(n + 1))).collect();
    let daemon = site.name(site.daemon(), "me sim0 1 default", &hosts).start().await;
    daemon.weftctl(&["path", "resolve", "--port", "sim0:1", "gpu[001-512]"]).await.succeeded();
    assert_eq!(mads_sent(&daemon).await, 512);

    let mut client = site.connect();
    for n in 1..=512 {
        assert_eq!(client.ask(&by_address(None, &format!("gpu{n:03}"))).await.lid(), Ok(n + 1));
        client.assert_served(n + 1).await;
    }
    assert_eq!(mads_sent(&daemon).await, 512);

    let port = Port(&daemon, "sim0:1");
    assert_eq!(port.flush(port.filter(&["gpu[001-010]"])).await, 10);
    let unknown = format!("{:?}", port.resolve(["192.0.2.99"]).await);
    assert!(unknown.contains("192.0.2.99 is not in the hosts file"), "{unknown}");
}

#[tokio::test]
async fn without_an_address_file_the_nodes_own_name_resolves_for_a_prolog_as_for_a_rank() {
    let (site, daemon) = Site::start().await;
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let name = format!("{}-1", host.trim().split('.').next().unwrap());
    daemon.weftctl(&["path", "resolve", &name]).await.succeeded();
    assert_eq!(site.connect().ask(&by_address(None, &name)).await.lid(), Ok(1));
    assert_eq!(mads_sent(&daemon).await, 1);
}

#[tokio::test]
async fn a_host_that_is_added_to_the_file_is_found_after_a_reload_that_changes_no_setting() {
    let site = Site::new();
    let daemon = site.name(site.daemon(), "", &format!("old {}", gid(2))).config("").start().await;
    let resolve = async || daemon.weftctl(&["path", "resolve", "new"]).await;
    resolve().await.failed(1, "did not resolve; new is not in the hosts file");

    site.write("ibacm_hosts.data", &format!("new {}", gid(3)));
    daemon.reload("").await;
    resolve().await.succeeded();
    let reloaded = "reloaded the settings and ibacm's files, and changed no setting";
    assert!(daemon.events().await.iter().any(|event| event.message == reloaded));
}
