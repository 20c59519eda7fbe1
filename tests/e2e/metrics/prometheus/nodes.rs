//! The ports' alerts on made-up nodes. promtool evaluates weftd's own scrapes, a minute apart.

use std::{collections::BTreeMap, fs};

use serde_json::{Value, json};

use super::{file, look, whole_scrape};
use crate::harness::{Daemon, Metrics, Sysfs, command, eventually, run};

/// Each phase is longer than any alert waits.
const MINUTES: usize = 20;

/// The healthy node must raise nothing. Then `change` is called each minute, and the node must
/// raise exactly the `expected` alerts, each for its device.
async fn check(sysfs: Sysfs, change: impl Fn(&Sysfs, usize), expected: &[(&str, &str)]) {
    let daemon = sysfs.serve(Daemon::builder()).start().await;
    look(&daemon).await;
    let mut scrapes = vec![fresh_scrape(&daemon).await; MINUTES];
    for minute in 1..=MINUTES {
        change(&sysfs, minute);
        if minute == 1 {
            look(&daemon).await;
        }
        scrapes.push(fresh_scrape(&daemon).await);
    }

    let raised = |minute: usize, alerts: &[(&str, &str)]| {
        let sample = |(alert, device): &(&str, &str)| json!({"labels": format!("{{alertname={alert:?}, device={device:?}}}"), "value": 1});
        json!({
            "expr": r#"count by (alertname, device) (count_over_time(ALERTS{alertstate="firing"}[1h]))"#,
            "eval_time": format!("{minute}m"),
            "exp_samples": Vec::from_iter(alerts.iter().map(sample)),
        })
    };
    let test = json!({
        "rule_files": [file("prometheus/rules.yml")],
        "group_eval_order": ["weft-records"],
        "tests": [{
            "interval": "1m",
            "input_series": input_series(&scrapes),
            "promql_expr_test": [raised(MINUTES - 1, &[]), raised(2 * MINUTES - 1, expected)],
        }],
    });
    let path = daemon.folder().join("alerts.yml");
    fs::write(&path, test.to_string()).unwrap();
    run(command("promtool").args(["test", "rules"]).arg(path)).await.succeeded();
}

/// On a busy machine, a scrape can show a device's last reading again.
async fn fresh_scrape(daemon: &Daemon) -> Metrics {
    let start = std::time::Instant::now();
    eventually("a new reading of each device", async || {
        let passed = start.elapsed().as_secs_f64();
        let metrics = whole_scrape(daemon).await;
        let is_old = |(name, age): (&str, f64)| name.contains("reading_age") && age > passed;
        let has_old = metrics.series().any(is_old);
        (!has_old).then_some(metrics)
    })
    .await
}

/// Without the daemon's own series, which depend on the machine that runs the test.
fn input_series(scrapes: &[Metrics]) -> Vec<Value> {
    let mut all: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for (minute, scrape) in scrapes.iter().enumerate() {
        for (series, value) in scrape.series() {
            if series.starts_with("weft_port_") || series.starts_with("weft_device_") {
                let values = all.entry(series).or_insert(vec!["stale".into(); scrapes.len()]);
                values[minute] = value.to_string();
            }
        }
    }
    all.iter()
        .map(|(series, values)| json!({"series": series, "values": values.join(" ")}))
        .collect()
}

#[tokio::test]
#[ignore = "needs Prometheus"]
async fn an_h100_node_raises_one_alert_for_each_fault_and_none_without() {
    let sysfs = Sysfs::h100();
    // Congestion and discarded management packets fill these on healthy ports.
    sysfs.write("mlx5_9", "counters/port_xmit_wait", &u32::MAX.to_string());
    sysfs.write("mlx5_9", "counters/VL15_dropped", "65535");
    // This port has no cable.
    sysfs.write("mlx5_2", "counters/link_error_recovery", "255");
    let change = |sysfs: &Sysfs, minute: usize| {
        sysfs.set_link("mlx5_0", false);
        sysfs.write("mlx5_3", "rate", "200 Gb/sec (2X NDR)");
        for device in ["mlx5_4", "mlx5_2"] {
            sysfs.write(device, "counters/symbol_error", &(minute * 100).to_string());
            sysfs.write(device, "counters/link_downed", "1");
        }
        sysfs.write("mlx5_5", "counters/link_downed", &(minute / 5).to_string());
        sysfs.write("mlx5_6", "counters/local_link_integrity_errors", "15");
        sysfs.write_pci("mlx5_11", "current_link_width", "4");
        if minute == 1 {
            sysfs.remove("mlx5_10");
        }
    };
    let expected = [
        ("WeftPortDown", "mlx5_0"),
        ("WeftPortSlow", "mlx5_3"),
        ("WeftLinkErrors", "mlx5_4"),
        ("WeftPortFlapping", "mlx5_5"),
        ("WeftCounterSaturated", "mlx5_6"),
        ("WeftPortMissing", "mlx5_10"),
        ("WeftPcieSlow", "mlx5_11"),
    ];
    check(sysfs, change, &expected).await;
}

#[tokio::test]
#[ignore = "needs Prometheus"]
async fn a_b200_node_raises_alerts_for_its_adapters_and_not_for_bridges_or_planes() {
    let change = |sysfs: &Sysfs, _| {
        ["mlx5_0", "mlx5_4", "smi0"].iter().for_each(|device| sysfs.set_link(device, false));
    };
    check(Sysfs::b200(), change, &[("WeftPortDown", "mlx5_4")]).await;
}

#[tokio::test]
#[ignore = "needs Prometheus"]
async fn a_roce_node_raises_alerts_from_its_interfaces() {
    let sysfs = Sysfs::roce();
    sysfs.write_net("bond0", "speed", "400000");
    let change = |sysfs: &Sysfs, minute: usize| {
        sysfs.write_net("eth1", "carrier", "0");
        sysfs.write_net("bond0", "speed", "200000");
        sysfs.write_net("rail0", "carrier_down_count", &(1 + minute / 5).to_string());
        sysfs.write_net("rail1", "statistics/rx_crc_errors", &(minute * 100).to_string());
        sysfs.write_net("rail2", "carrier", "0");
        sysfs.set_link("mlx5_4", false);
    };
    let expected = [
        ("WeftBondMemberDown", "mlx5_bond_0"),
        ("WeftPortFlapping", "mlx5_2"),
        ("WeftLinkErrors", "mlx5_3"),
        ("WeftPortDown", "mlx5_4"),
    ];
    check(sysfs, change, &expected).await;
}

#[tokio::test]
#[ignore = "needs Prometheus"]
async fn an_sriov_node_raises_nothing_for_functions_that_come_and_go() {
    let change = |sysfs: &Sysfs, minute: usize| {
        sysfs.set_link("mlx5_2", minute < 10);
        sysfs.write_net("ens0v1", "carrier_down_count", &minute.to_string());
        sysfs.set_link("mlx5_1", false);
    };
    let sysfs = Sysfs::sriov();
    sysfs.add_address("mlx5_2", "ens0v1", "198.18.0.2");
    check(sysfs, change, &[("WeftPortDown", "mlx5_1")]).await;
}

#[tokio::test]
#[ignore = "needs Prometheus"]
async fn an_efa_node_raises_an_alert_only_for_a_port_that_goes_down() {
    let change = |sysfs: &Sysfs, _| sysfs.set_link("rdmap32s0", false);
    check(Sysfs::efa(), change, &[("WeftPortDown", "rdmap32s0")]).await;
}
