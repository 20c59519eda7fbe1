//! The series of the node's ports, read from sysfs at each scrape.

use weft_proto::v1::{LinkLayer, PortState};

use super::{Ports, counters::Counters, sysfs::Link};
use crate::telemetry::metrics::{Labels, Snapshot};

const BYTES_PER_MEGABIT: f64 = 125_000.0;

pub(super) async fn read(ports: Ports) -> Option<Snapshot> {
    let mut snapshot = Snapshot::default();
    for device in ports.read().await? {
        let name = ("device", device.name.as_str());
        let help = "Whether the device's files in sysfs have answered lately.";
        snapshot.gauge("weft_device_up", help, &[name], device.ports.is_some().into());
        let Some(sample) = device.ports else { continue };
        let (help, age) = ("The age of the device's port series.", sample.age().as_secs_f64());
        snapshot.gauge("weft_device_reading_age_seconds", help, &[name], age);
        for port in &sample.value {
            let labels = [name, ("port", &port.link.name.number.to_string())];
            add_link(&mut snapshot, &labels, &port.link);
            add_counters(&mut snapshot, &labels, &port.counters);
        }
    }
    Some(snapshot)
}

fn add_link(snapshot: &mut Snapshot, labels: Labels<'_>, link: &Link) {
    let layer = match link.layer {
        LinkLayer::Infiniband => "infiniband",
        LinkLayer::Ethernet => "ethernet",
        LinkLayer::Unspecified => "unknown",
    };
    let help = "Always 1, labelled with what the port is cabled to.";
    snapshot.gauge("weft_port_info", help, &[labels, &[("link_layer", layer)]].concat(), 1.0);
    let state = (link.state != PortState::Unspecified).then(|| i32::from(link.state).into());
    let rate = link.rate_mbps.map(|rate| f64::from(rate) * BYTES_PER_MEGABIT);
    for (name, help, value) in [
        ("weft_port_state", "1 down, 2 initializing, 3 armed, 4 active.", state),
        ("weft_port_rate_bytes_per_second", "The link's rate.", rate),
        ("weft_port_lid", "The port's LID.", link.lid.map(f64::from)),
        ("weft_port_sm_lid", "The LID of the port's subnet manager.", link.sm_lid.map(f64::from)),
    ] {
        if let Some(value) = value {
            snapshot.gauge(name, help, labels, value);
        }
    }
}

fn add_counters(snapshot: &mut Snapshot, labels: Labels<'_>, port: &Counters) {
    for (name, help, value) in [
        ("weft_port_sent_bytes_total", "Bytes sent, by every program.", port.sent_bytes),
        ("weft_port_received_bytes_total", "Bytes that arrived.", port.received_bytes),
        ("weft_port_packets_sent_total", "Packets sent, by every program.", port.sent_packets),
        ("weft_port_packets_received_total", "Packets that arrived.", port.received_packets),
    ] {
        if let Some(value) = value {
            snapshot.counter(name, help, labels, value);
        }
    }
    for (name, help, files) in [
        ("weft_port_errors_total", "The port's counters of faults, by file name.", &port.errors),
        ("weft_port_events_total", "The port's other counters, by file name.", &port.others),
    ] {
        for (file, &value) in files {
            snapshot.counter(name, help, &[labels, &[("counter", file)]].concat(), value);
        }
    }
}
