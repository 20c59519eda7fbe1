//! What `/metrics` holds.

mod counters;
mod ports;
mod prometheus;
mod roce;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
};

use weft_proto::v1::{CreateConnectionRequest, Listener};

use crate::{
    acm::Site,
    doctor::diagnose,
    harness::{Adapter, Authority, Builder, Daemon, Metrics, Sysfs, eventually},
};

/// A metric's type and its labels.
type Shape = (String, BTreeSet<String>);

/// A daemon with every part that has metrics of its own.
fn with_everything(name: &str, site: &Site, sysfs: &Sysfs) -> Builder {
    let keys = site.write("keys", "1 a-secret-a-secret-a-secret-a-secret");
    let flags = ["--name", name, "--peer-listen", "127.0.0.1:0", "--cluster-key-file", &keys];
    if !sysfs.path("hca0", "state").exists() {
        sysfs.add("hca0");
        sysfs.write("hca0", "counters/link_error_recovery", "255");
        sysfs.install(&Adapter::roce("roce0", 2, "rail0"));
    }
    sysfs.serve(site.daemon()).args(flags).set("mesh.peers", "127.0.0.1")
}

fn documented() -> BTreeMap<String, Shape> {
    let quoted = |cell: &str| cell.split('`').skip(1).step_by(2).map(String::from).collect();
    let manual = include_str!("../../../docs/reference/metrics.md");
    let mut metrics = BTreeMap::new();
    for row in manual.lines().filter(|line| line.starts_with("| `weft_")) {
        let cells: Vec<_> = row.split('|').map(str::trim).collect();
        let names: BTreeSet<String> = quoted(cells[1]);
        for name in names {
            let earlier = metrics.insert(name, (cells[2].to_owned(), quoted(cells[3])));
            assert_eq!(earlier, None, "{row}");
        }
    }
    metrics
}

fn exported(scrape: &Metrics) -> BTreeMap<String, Shape> {
    let mut metrics = BTreeMap::new();
    for family in scrape.0.split("# TYPE ").skip(1) {
        let (name, kind) = family.lines().next().unwrap().split_once(' ').unwrap();
        let series = family.lines().filter_map(|line| line.strip_prefix(name)?.split_once('{'));
        let pairs = series.flat_map(|(_, pairs)| pairs.split("\","));
        let labels = pairs.map(|pair| pair.split_once('=').unwrap().0).filter(|&name| name != "le");
        metrics.insert(name.to_owned(), (kind.to_owned(), labels.map(String::from).collect()));
    }
    metrics
}

#[tokio::test]
async fn the_reference_lists_exactly_what_is_exported() {
    let (sites, sysfs) = ([Site::new(), Site::new()], Sysfs::new());
    let authority = Authority::new();
    let a = authority.issue("a").serve(with_everything("a", &sites[0], &sysfs)).start().await;
    let b = with_everything("b", &sites[1], &sysfs).start().await;
    let listener =
        Listener { name: "l".into(), address: "127.0.0.1:0".into(), ..Default::default() };
    a.api().listen(listener).await.unwrap();
    a.api().add_peer("b", &b.api().messaging_status().await.address).await.unwrap();
    a.api().send_message("b", 0, "x").await.unwrap();

    sysfs.install(&Adapter::infiniband("gone", 4));
    look(&a).await;
    sysfs.remove("gone");
    look(&a).await;

    let (exported, mut documented) = (exported(&whole_scrape(&a).await), documented());
    // Only a physical interface counts these.
    documented.remove("weft_port_interface_events_total").unwrap();
    // These need a job, or the tracer.
    documented.retain(|name, _| {
        !name.starts_with("weft_job_") && !name.starts_with("weft_tracer_dropped")
    });
    let names: BTreeSet<_> = exported.keys().chain(documented.keys()).collect();
    let differences: Vec<_> = names
        .into_iter()
        .map(|name| (name, exported.get(name), documented.get(name)))
        .filter(|(_, exported, documented)| exported != documented)
        .collect();
    assert!(differences.is_empty(), "exported, and in the reference: {differences:#?}");
}

/// Has weftd note which ports work. By itself it does so only each minute.
async fn look(daemon: &Daemon) {
    diagnose(daemon).await;
}

/// A scrape that no part was too slow for, as one can be on a busy machine.
pub(crate) async fn whole_scrape(daemon: &Daemon) -> Metrics {
    let is_down = |line: &str| {
        ["weft_device_up{", "weft_metrics_source_up{"].iter().any(|name| line.starts_with(name))
            && line.ends_with(" 0")
    };
    let scrape = async || Some(daemon.metrics().await).filter(|text| !text.0.lines().any(is_down));
    eventually("a whole scrape", scrape).await
}

#[tokio::test]
async fn the_process_and_the_store_report_what_the_kernel_does() {
    let limits = ["prlimit", "--nofile=500:900"];
    let daemon = Daemon::builder().prefix(limits).set("connections.max", "77").start().await;
    let listener =
        Listener { name: "l".into(), address: "127.0.0.1:0".into(), ..Default::default() };
    daemon.api().listen(listener).await.unwrap();

    let metrics = whole_scrape(&daemon).await;
    let value = |name| metrics.value(name, &[]).unwrap();
    assert_eq!((value("weft_process_max_fds"), value("weft_connections_limit")), (900.0, 77.0));
    let open = fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap().count();
    assert!((value("weft_process_open_fds") - open as f64).abs() < 8.0, "{open} in {metrics:?}");
    assert!((1e6..1e9).contains(&value("weft_process_resident_memory_bytes")));
    assert!(value("weft_process_cpu_seconds_total") > 0.0 && value("weft_store_size_bytes") > 0.0);
    assert_eq!(metrics.value("weft_store_write_seconds_count", &[("kind", "intent")]), Some(1.0));
    assert_eq!(value("weft_store_writes_failed_total"), 0.0);
}

#[tokio::test]
async fn a_history_of_0_stores_no_connection_and_the_counters_stay_exact() {
    let mut daemon = Daemon::builder().set("history.max_connections", "0").start().await;
    let listener =
        Listener { name: "l".into(), address: "127.0.0.1:0".into(), ..Default::default() };
    let address = daemon.api().listen(listener).await.unwrap().address;
    let request = CreateConnectionRequest { address, ..Default::default() };
    let id = daemon.api().connect(request).await.unwrap().id;
    daemon.api().close(&id, false).await.unwrap();
    let metrics = whole_scrape(&daemon).await;
    assert_eq!(metrics.value("weft_connections_ended_total", &[("cause", "closed")]), Some(1.0));
    assert_eq!(metrics.value("weft_history_dropped_total", &[]), Some(0.0));

    daemon.terminate().await;
    daemon.restart().await;
    assert_eq!(daemon.api().list(Default::default()).await, []);
}
