//! The dashboards and the rules, against Prometheus itself.

mod nodes;

use std::{fs, path::PathBuf};

use serde_json::Value;
use tempfile::TempDir;
use tokio::process::Child;
use weft_proto::v1::{CreateConnectionRequest, ListEventsRequest, Listener, Policy};

use super::{documented, look, whole_scrape, with_everything};
use crate::{
    acm::Site,
    harness::{Daemon, Sysfs, command, eventually, http, run},
};

fn file(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../dashboards").join(name)
}

struct Prometheus {
    address: String,
    _process: Child,
    _folder: TempDir,
}

impl Prometheus {
    async fn start(targets: &[String]) -> Self {
        let folder = TempDir::new().unwrap();
        let path = |name| folder.path().join(name);
        let config = serde_json::json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [file("prometheus/rules.yml")],
            "scrape_configs": [{"job_name": "weft", "static_configs": [{"targets": targets}]}],
        });
        fs::write(path("config"), config.to_string()).unwrap();
        let mut prometheus = command("prometheus");
        prometheus.arg("--config.file").arg(path("config"));
        prometheus.arg("--storage.tsdb.path").arg(path("data"));
        prometheus.arg("--web.listen-address=127.0.0.1:0");
        let process = prometheus.stderr(fs::File::create(path("log")).unwrap()).spawn().unwrap();
        let address = eventually("Prometheus to start", async || {
            let log = fs::read_to_string(path("log")).unwrap();
            let rest = log.split_once(r#""Listening on""#)?.1.split_once("address=")?.1;
            let address = rest.split_whitespace().next()?;
            log.contains("ready to receive web requests").then(|| address.to_owned())
        });
        Self { address: address.await, _process: process, _folder: folder }
    }

    /// The values that are numbers.
    async fn query(&self, query: &str) -> Vec<f64> {
        let encoded: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let answer = self.get(&format!("query?query={encoded}")).await;
        let series = answer["result"].as_array().unwrap().iter();
        let values = series.map(|it| it["value"][1].as_str().unwrap().parse::<f64>().unwrap());
        values.filter(|value| value.is_finite()).collect()
    }

    async fn get(&self, path: &str) -> Value {
        let (status, body) = http::get(&self.address, &format!("/api/v1/{path}")).await;
        assert_eq!(status, 200, "{body}");
        serde_json::from_str::<Value>(&body).unwrap()["data"].take()
    }
}

/// Every panel's queries, as Grafana would send them.
fn panel_queries(one_node: &str) -> Vec<String> {
    let mut queries = Vec::new();
    for entry in fs::read_dir(file("grafana")).unwrap() {
        let text = fs::read(entry.unwrap().path()).unwrap();
        let dashboard: Value = serde_json::from_slice(&text).unwrap();
        let node = dashboard["templating"]["list"][1]["allValue"].as_str().unwrap_or(one_node);
        for panel in dashboard["panels"].as_array().unwrap().iter().filter(|it| it["type"] != "row")
        {
            for target in panel["targets"].as_array().unwrap() {
                let query = target["expr"].as_str().unwrap().replace("$node", node);
                // That would give data whatever came before it.
                queries.push(query.replace(" or vector(0)", "").replace("$__rate_interval", "1m"));
            }
        }
    }
    queries
}

/// A little of everything, good and bad.
async fn work(daemon: &Daemon, site: &Site, sysfs: &Sysfs, round: u16) {
    let api = daemon.api();
    let to = async |name| {
        let address = api.listener(name).await.unwrap().address;
        CreateConnectionRequest { address, ..Default::default() }
    };
    let id = api.connect(to("echo").await).await.unwrap().id;
    api.send(&id, 0, "ping").await.unwrap();
    api.receive(&id).await.unwrap();
    api.connect(to("cordoned").await).await.unwrap_err();
    // Its own API speaks another protocol, so this connection fails.
    let address = daemon.describe().await.http_address;
    api.connect(CreateConnectionRequest { address, ..Default::default() }).await.unwrap_err();
    api.send_message("b", 0, "hello").await.unwrap();
    for lid in [2, round % 1000 + 3] {
        site.connect().assert_served(lid).await;
    }
    let bad = ListEventsRequest { page_size: -1, ..Default::default() };
    daemon.node().list_events(bad).await.unwrap_err();
    for counter in ["port_xmit_data", "port_xmit_wait", "symbol_error"] {
        sysfs.write("hca0", &format!("counters/{counter}"), &(2000 + u32::from(round)).to_string());
    }
    sysfs.write_net("rail0", "statistics/rx_crc_errors", &round.to_string());
}

#[tokio::test]
#[ignore = "needs Prometheus"]
async fn every_query_of_every_panel_returns_data_and_promtool_finds_no_fault() {
    let (sites, sysfs) = ([Site::new(), Site::new()], Sysfs::new());
    sysfs.add("failing");
    let b = with_everything("b", &sites[1], &sysfs).start().await;
    let peer = b.api().messaging_status().await.address;
    let a = with_everything("a", &sites[0], &sysfs).set("mesh.peers", &peer).start().await;
    let mut doomed = Daemon::start().await;
    a.api().add_peer("b", &peer).await.unwrap();
    for (name, policy) in [("echo", Policy::Accept), ("cordoned", Policy::Reject)] {
        let (name, address, policy) = (name.into(), "127.0.0.1:0".into(), policy.into());
        let listener = Listener { name, address, policy, echo: true, ..Default::default() };
        a.api().listen(listener).await.unwrap();
    }
    let mut targets = Vec::new();
    for daemon in [&a, &b, &doomed] {
        targets.push(daemon.describe().await.http_address);
    }

    let prometheus = Prometheus::start(&targets).await;
    let has_seen_all = async || {
        let ports = prometheus.query(r#"count(weft_port_state{device="failing"})"#).await;
        (ports == [2.0] && prometheus.query("count(weft_build_info)").await == [3.0]).then_some(())
    };
    eventually("the first scrapes", has_seen_all).await;
    look(&a).await;
    doomed.kill().await;
    sysfs.write("failing", "state", "1: DOWN");

    let (mut empty, mut round) = (panel_queries(&targets[0]), 0);
    // Only the Soft-RoCE lab has jobs, so these need only be valid.
    for query in empty.extract_if(.., |query| query.contains("weft_job_")).collect::<Vec<_>>() {
        prometheus.query(&query).await;
    }
    assert!(empty.len() > 100);
    eventually("every query to have data", async || {
        round += 1;
        work(&a, &sites[0], &sysfs, round).await;
        for query in std::mem::take(&mut empty) {
            if prometheus.query(&query).await.is_empty() {
                empty.push(query);
            }
        }
        if round % 50 == 0 {
            eprintln!("still without data: {empty:#?}");
        }
        empty.is_empty().then_some(())
    })
    .await;

    let rules = prometheus.get("rules").await.to_string();
    assert!(rules.contains(r#""health":"ok""#) && !rules.contains(r#""health":"err""#), "{rules}");
    let scrape = sites[0].write("scrape", &whole_scrape(&a).await.0);
    let mut check = command("promtool");
    run(check.args(["check", "metrics"]).stdin(fs::File::open(scrape).unwrap())).await.succeeded();
}

#[tokio::test]
#[ignore = "needs Prometheus"]
async fn each_alert_fires_stays_quiet_and_has_its_runbook_entry() {
    let promtool = async |words: [&str; 2], name| {
        run(command("promtool").args(words).arg(file(name))).await.succeeded()
    };
    promtool(["check", "config"], "prometheus/prometheus.yml").await;
    promtool(["test", "rules"], "prometheus/rules.test.yml").await;

    let read = |name| fs::read_to_string(file(name)).unwrap();
    let words_after = |text: &str, mark: &str| -> Vec<String> {
        let is_in_name = |c: &char| c.is_ascii_alphanumeric() || *c == '_';
        text.split(mark).skip(1).map(|rest| rest.chars().take_while(is_in_name).collect()).collect()
    };
    let rules = read("prometheus/rules.yml");
    let alerts = words_after(&rules, "alert: ");
    let mut tested = words_after(&read("prometheus/rules.test.yml"), "alertname=\"");
    tested.dedup();
    assert_eq!(tested, alerts);
    assert_eq!(words_after(&read("../docs/runbook.md"), "\n## "), alerts);
    let anchors: Vec<_> = alerts.iter().map(|name| name.to_lowercase()).collect();
    assert_eq!(words_after(&rules, "runbook.md#"), anchors);

    let documented = documented();
    for rest in [" weft_", "(weft_"].into_iter().flat_map(|mark| words_after(&rules, mark)) {
        let name = format!("weft_{}", rest.trim_end_matches("_bucket").trim_end_matches("_count"));
        let is_fleets = read("../docs/fleet.md").contains(&format!("| `{name}` |"));
        assert!(
            documented.contains_key(&name) || is_fleets,
            "the rules use {name}, which weft lacks"
        );
    }
}
