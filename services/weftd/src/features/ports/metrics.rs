//! The series of the node's ports, read from sysfs at each scrape.

use weft_base::{metrics, telemetry::metrics::Snapshot};
use weft_host::sysfs::{LinkLayer, PortState, Reading};

use super::Ports;

const BYTES_PER_MEGABIT: f64 = 125_000.0;

metrics! {
    /// Always 1. The layer is `infiniband`, `ethernet` or `unknown`.
    PORT_INFO: gauge "weft_port_info" [device, port, link_layer];
    /// 1 down, 2 initializing, 3 armed, 4 active.
    PORT_STATE: gauge "weft_port_state" [device, port];
    /// The link's rate.
    PORT_RATE_BYTES_PER_SECOND: gauge "weft_port_rate_bytes_per_second" [device, port];
    /// The port's LID, on InfiniBand.
    PORT_LID: gauge "weft_port_lid" [device, port];
    /// The LID of the port's subnet manager, on InfiniBand.
    PORT_SM_LID: gauge "weft_port_sm_lid" [device, port];
    /// Bytes sent by every program: `port_xmit_data` times 4. Soft-RoCE counts no bytes.
    PORT_SENT_BYTES: counter "weft_port_sent_bytes_total" [device, port];
    /// Bytes received by every program: `port_rcv_data` times 4.
    PORT_RECEIVED_BYTES: counter "weft_port_received_bytes_total" [device, port];
    /// Packets sent by every program.
    PORT_PACKETS_SENT: counter "weft_port_packets_sent_total" [device, port];
    /// Packets received by every program.
    PORT_PACKETS_RECEIVED: counter "weft_port_packets_received_total" [device, port];
    /// The fault counters of InfiniBand, mlx5, bnxt_re, irdma and Soft-RoCE, such as
    /// `symbol_error`.
    PORT_ERRORS: counter "weft_port_errors_total" [device, port, counter];
    /// Every other counter in sysfs, such as `port_xmit_wait`.
    PORT_EVENTS: counter "weft_port_events_total" [device, port, counter];
    /// 0 if the device could not be read for two minutes.
    DEVICE_UP: gauge "weft_device_up" [device];
    /// How old the series of the device's ports are.
    DEVICE_READING_AGE_SECONDS: gauge "weft_device_reading_age_seconds" [device];
}

pub(super) async fn read(ports: Ports) -> Option<Snapshot> {
    let mut snapshot = Snapshot::default();
    for device in ports.read().await? {
        snapshot.add(DEVICE_UP, [&device.name], device.ports.is_some());
        let Some(sample) = device.ports else { continue };
        snapshot.add(DEVICE_READING_AGE_SECONDS, [&device.name], sample.age().as_secs_f64());
        sample.value.iter().for_each(|port| add_port(&mut snapshot, port));
    }
    Some(snapshot)
}

fn add_port(snapshot: &mut Snapshot, Reading { link, counters }: &Reading) {
    let labels @ [device, port] = [link.name.device.as_str(), &link.name.number.to_string()];
    let layer = match link.layer {
        LinkLayer::InfiniBand => "infiniband",
        LinkLayer::Ethernet => "ethernet",
        LinkLayer::Other => "unknown",
    };
    snapshot.add(PORT_INFO, [device, port, layer], true);
    snapshot.add_known(
        PORT_STATE,
        labels,
        (link.state != PortState::Unknown).then_some(link.state as u32),
    );
    snapshot.add_known(
        PORT_RATE_BYTES_PER_SECOND,
        labels,
        link.rate_mbps.map(|rate| f64::from(rate) * BYTES_PER_MEGABIT),
    );
    snapshot.add_known(PORT_LID, labels, link.lid.map(u32::from));
    snapshot.add_known(PORT_SM_LID, labels, link.sm_lid.map(u32::from));
    snapshot.add_known(PORT_SENT_BYTES, labels, counters.sent_bytes);
    snapshot.add_known(PORT_RECEIVED_BYTES, labels, counters.received_bytes);
    snapshot.add_known(PORT_PACKETS_SENT, labels, counters.sent_packets);
    snapshot.add_known(PORT_PACKETS_RECEIVED, labels, counters.received_packets);
    for (file, &value) in &counters.errors {
        snapshot.add(PORT_ERRORS, [device, port, file], value);
    }
    for (file, &value) in &counters.others {
        snapshot.add(PORT_EVENTS, [device, port, file], value);
    }
}
