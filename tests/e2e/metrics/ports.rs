//! Ports' series, from a made-up sysfs.

use std::fs;

use nix::{sys::stat::Mode, unistd::mkfifo};
use weft_proto::v1::PortState;

use super::whole_scrape;
use crate::harness::{Adapter, Daemon, Sysfs, eventually};

#[tokio::test]
async fn a_port_shows_its_link_and_counters_in_metrics_and_in_the_api() {
    let sysfs = Sysfs::new();
    sysfs.add("hca0");
    let daemon = sysfs.serve(Daemon::builder()).start().await;
    let metrics = whole_scrape(&daemon).await;
    let series = metrics.0.lines().filter_map(|line| line.strip_prefix("weft_port_"));
    let series = series.map(|line| line.replace(r#"device="hca0",port="1""#, ""));
    assert_eq!(
        series.collect::<Vec<_>>(),
        [
            "counter_lifespan_seconds{} 0.012",
            r#"errors_total{,counter="link_downed"} 0"#,
            r#"errors_total{,counter="out_of_sequence"} 7"#,
            r#"errors_total{,counter="symbol_error"} 3"#,
            r#"events_total{,counter="np_cnp_sent"} 6"#,
            r#"events_total{,counter="port_xmit_wait"} 5"#,
            r#"info{,link_layer="infiniband"} 1"#,
            "lid{} 17",
            "packets_received_total{} 20",
            "packets_sent_total{} 10",
            "physical_state{} 5",
            "rate_bytes_per_second{} 25000000000",
            "received_bytes_total{} 8000",
            "sent_bytes_total{} 4000",
            "sm_lid{} 1",
            "state{} 4",
            "unreadable_counters{} 0",
        ]
    );

    let port = daemon.describe().await.unopened_ports.remove(0);
    assert_eq!((&*port.name, port.state()), ("hca0:1", PortState::Active));
    assert_eq!((port.rate_mbps, port.lid, port.sm_lid), (200_000, 17, 1));
    let counters = port.counters.unwrap();
    assert_eq!((counters.sent_bytes, counters.received_packets), (Some(4000), Some(20)));
    assert_eq!(counters.errors.values().sum::<u64>(), 10);
}

#[tokio::test]
async fn an_old_adapter_without_a_link_shows_its_firmware_and_its_64_bit_counters() {
    let sysfs = Sysfs::new();
    let old = Adapter::infiniband("mlx4_0", 2);
    sysfs.install(&Adapter { firmware: "2.42\"5000", is_up: false, ..old });
    sysfs.write("mlx4_0", "counters/port_rcv_data", &u32::MAX.to_string());
    sysfs.write("mlx4_0", "counters_ext/port_rcv_data_64", "5000000000");
    sysfs.write("mlx4_0", "counters_ext/port_unicast_rcv_packets", "9");

    let metrics = whole_scrape(&sysfs.serve(Daemon::builder()).start().await).await;
    let value = |name| metrics.value(name, &[]);
    let info =
        [("firmware_version", "2.42\"5000"), ("board_id", old.board), ("hca_type", old.model)];
    assert_eq!(metrics.value("weft_device_info", &info), Some(1.0));
    assert_eq!(value("weft_port_physical_state"), Some(2.0));
    assert_eq!(value("weft_port_rate_bytes_per_second"), Some(0.0));
    assert_eq!(value("weft_port_received_bytes_total"), Some(2e10));
    assert_eq!(value("weft_port_events_total"), Some(9.0));
    assert_eq!(value("weft_port_counter_saturated"), None);
}

#[tokio::test]
async fn an_ethernet_port_shows_the_interfaces_of_its_own_cables() {
    let sysfs = Sysfs::roce();
    sysfs.write_net("bond0", "speed", "400000");
    sysfs.write_net("eth1", "statistics/rx_crc_errors", "8");
    // These two are bonded by the kernel alone, so each keeps its device.
    sysfs.add_bond("bond1", &["rail0", "rail1"]);
    for (rail, device) in [("rail0", "mlx5_2"), ("rail1", "mlx5_3")] {
        sysfs.write_net(rail, &format!("device/infiniband/{device}/uevent"), "");
    }
    // As in a pod: the interface that the GIDs name is not the adapter's.
    fs::remove_file(sysfs.path("mlx5_5", "../../device/net/rail3")).unwrap();

    let metrics = whole_scrape(&sysfs.serve(Daemon::builder()).start().await).await;
    let carriers = metrics.series().filter(|(it, _)| it.starts_with("weft_port_interface_carrier"));
    let labels = carriers.map(|(it, _)| it.split('"').skip(1).step_by(4).collect::<Vec<_>>());
    assert_eq!(
        labels.map(|it| it.join(" ")).collect::<Vec<_>>(),
        ["mlx5_2 rail0", "mlx5_3 rail1", "mlx5_4 rail2", "mlx5_bond_0 eth0", "mlx5_bond_0 eth1"]
    );
    let damaged = [("interface", "eth1"), ("counter", "rx_crc_errors")];
    assert_eq!(metrics.value("weft_port_interface_errors_total", &damaged), Some(8.0));
    let rate = |device| metrics.value("weft_port_rate_bytes_per_second", &[("device", device)]);
    assert_eq!([rate("mlx5_bond_0"), rate("mlx5_2")], [Some(50e9); 2]);
}

#[tokio::test]
async fn bytes_are_the_counter_times_four_whatever_the_width() {
    let sysfs = Sysfs::new();
    let rates = [("1X", 2.5), ("2X", 100.0), ("4X", 200.0), ("8X", 400.0)];
    for (width, gigabits) in rates {
        sysfs.add(width);
        sysfs.write(width, "rate", &format!("{gigabits} Gb/sec ({width} HDR)"));
    }
    let metrics = whole_scrape(&sysfs.serve(Daemon::builder()).start().await).await;
    for (width, gigabits) in rates {
        let value = |name| metrics.value(name, &[("device", width)]);
        assert_eq!(value("weft_port_sent_bytes_total"), Some(4000.0));
        assert_eq!(value("weft_port_rate_bytes_per_second"), Some(gigabits * 1e9 / 8.0));
    }
}

#[tokio::test]
async fn a_counter_that_cannot_be_read_costs_only_its_own_series() {
    let sysfs = Sysfs::new();
    sysfs.add("good");
    sysfs.add("poor");
    sysfs.write("poor", "counters/port_xmit_data", "N/A (no PMA)");
    let unreadable = sysfs.path("poor", "counters/symbol_error");
    fs::remove_file(&unreadable).and_then(|()| fs::create_dir(&unreadable)).unwrap();

    let metrics = whole_scrape(&sysfs.serve(Daemon::builder()).start().await).await;
    let good = metrics.0.lines().filter(|l| l.starts_with("weft_port_") && l.contains("good"));
    let missing = good.filter(|line| !metrics.0.contains(&line.replace("good", "poor")));
    assert_eq!(
        missing.collect::<Vec<_>>(),
        [
            r#"weft_port_errors_total{device="good",port="1",counter="symbol_error"} 3"#,
            r#"weft_port_sent_bytes_total{device="good",port="1"} 4000"#,
            r#"weft_port_unreadable_counters{device="good",port="1"} 0"#,
        ]
    );
    assert_eq!(metrics.value("weft_port_sent_bytes_total", &[("device", "poor")]), None);
}

#[tokio::test]
async fn a_device_that_hangs_costs_only_its_own_series_until_it_answers() {
    let sysfs = Sysfs::new();
    sysfs.add("good");
    sysfs.add("hung");
    // Reading a pipe blocks until somebody writes to it.
    let pipe = sysfs.path("hung", "counters/slow");
    mkfifo(&pipe, Mode::S_IRWXU).unwrap();
    let daemon = sysfs.serve(Daemon::builder()).start().await;

    let has_good = async || daemon.metrics().await.value("weft_port_state", &[("device", "good")]);
    eventually("the good device", has_good).await;
    let metrics = daemon.metrics().await;
    assert_eq!(metrics.value("weft_device_up", &[("device", "hung")]), Some(0.0));
    assert_eq!(metrics.value("weft_port_state", &[("device", "hung")]), None);
    assert_eq!(daemon.describe().await.unopened_ports.len(), 1);

    let writer = fs::File::options().write(true).open(&pipe).unwrap();
    fs::remove_file(pipe).unwrap();
    drop(writer);
    let metrics = whole_scrape(&daemon).await;
    assert_eq!(metrics.value("weft_port_state", &[("device", "hung")]), Some(4.0));
}
