//! The series of the node's ports, read at each scrape.

use weft_base::{metrics, telemetry::metrics::Snapshot};
use weft_host::sysfs::{Counters, Link, LinkLayer, PortState, Reading};

use super::{DeviceReading, Ports};

const BYTES_PER_MEGABIT: f64 = 125_000.0;

/// The kernel's words for InfiniBand's physical states, from 1.
const PHYSICAL_STATES: [&str; 7] = [
    "Sleep",
    "Polling",
    "Disabled",
    "PortConfigurationTraining",
    "LinkUp",
    "LinkErrorRecovery",
    "Phy Test",
];

metrics! {
    /// Always 1. The layer is `infiniband`, `ethernet` or `unknown`.
    PORT_INFO: gauge "weft_port_info" [device, port, link_layer];
    /// 1 down, 2 initializing, 3 armed, 4 active.
    PORT_STATE: gauge "weft_port_state" [device, port];
    /// 1 sleep, 2 polling, 3 disabled, 4 training, 5 link up, 6 error recovery, 7 test.
    PORT_PHYSICAL_STATE: gauge "weft_port_physical_state" [device, port];
    /// The link's rate, or that of a whole bond. 0 while the port is down.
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
    /// The fault counters of InfiniBand and of the driver, such as `symbol_error` and EFA's
    /// `rx_drops`.
    PORT_ERRORS: counter "weft_port_errors_total" [device, port, counter];
    /// Every other counter of the port, such as `port_xmit_wait`.
    PORT_EVENTS: counter "weft_port_events_total" [device, port, counter];
    /// 1 for a counter that has stopped at its maximum. Other counters have no series.
    PORT_SATURATED: gauge "weft_port_saturated" [device, port, counter];
    /// How many of the port's counter files and netlink requests give no value.
    PORT_UNREADABLE_COUNTERS: gauge "weft_port_unreadable_counters" [device, port];
    /// How long the kernel reuses a reading of the driver's counters.
    PORT_LIFESPAN_SECONDS: gauge "weft_port_lifespan_seconds" [device, port];
    /// 1 while an Ethernet port's interface has a link. A bond has a series for each member.
    INTERFACE_CARRIER: gauge "weft_port_interface_carrier" [device, port, interface];
    /// That interface's faults, such as `carrier_down_count`, `rx_crc_errors` and
    /// `fec_uncorrectable_blocks`.
    INTERFACE_ERRORS: counter "weft_port_interface_errors_total" [device, port, interface, counter];
    /// That interface's pause frames, and what its forward error correction has repaired.
    INTERFACE_EVENTS: counter "weft_port_interface_events_total" [device, port, interface, counter];
    /// Always 1. A label is empty if the driver does not say.
    DEVICE_INFO: gauge "weft_device_info" [device, firmware_version, board_id, hca_type];
    /// What the adapter's PCIe link carries each way, before its packets' headers.
    DEVICE_PCIE_BYTES_PER_SECOND: gauge "weft_device_pcie_bytes_per_second" [device];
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
        add_device(&mut snapshot, &sample.value);
    }
    Some(snapshot)
}

fn add_device(snapshot: &mut Snapshot, DeviceReading { device, ports }: &DeviceReading) {
    let [firmware, board, model] =
        [&device.firmware, &device.board, &device.model].map(|it| it.as_deref().unwrap_or(""));
    snapshot.add(DEVICE_INFO, [&device.name, firmware, board, model], true);
    let pcie = device.pci.as_ref().and_then(|pci| pci.link);
    let pcie = pcie.map(|link| link.megabits() as f64 * BYTES_PER_MEGABIT);
    snapshot.add_known(DEVICE_PCIE_BYTES_PER_SECOND, [&device.name], pcie);
    for Reading { link, counters } in ports {
        let labels = [device.name.as_str(), &link.name.number.to_string()];
        add_link(snapshot, labels, link);
        add_counters(snapshot, labels, counters);
    }
}

fn add_link(snapshot: &mut Snapshot, labels @ [device, port]: [&str; 2], link: &Link) {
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
    let physical =
        PHYSICAL_STATES.iter().position(|&it| link.physical_state.as_deref() == Some(it));
    snapshot.add_known(PORT_PHYSICAL_STATE, labels, physical.map(|index| index + 1));
    // A port without a link reports a made-up rate, which can be above its real one.
    let rate = if link.state == PortState::Down { Some(0) } else { link.rate_mbps };
    let rate = rate.map(|rate| f64::from(rate) * BYTES_PER_MEGABIT);
    snapshot.add_known(PORT_RATE_BYTES_PER_SECOND, labels, rate);
    snapshot.add_known(PORT_LID, labels, link.lid.map(u32::from));
    snapshot.add_known(PORT_SM_LID, labels, link.sm_lid.map(u32::from));
}

fn add_counters(snapshot: &mut Snapshot, labels @ [device, port]: [&str; 2], counters: &Counters) {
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
    for file in &counters.saturated {
        snapshot.add(PORT_SATURATED, [device, port, file], true);
    }
    snapshot.add(PORT_UNREADABLE_COUNTERS, labels, counters.unreadable);
    let lifespan = counters.lifespan.map(|it| it.as_secs_f64());
    snapshot.add_known(PORT_LIFESPAN_SECONDS, labels, lifespan);
    for interface in &counters.interfaces {
        let name = interface.name.as_str();
        snapshot.add_known(INTERFACE_CARRIER, [device, port, name], interface.has_carrier);
        for (counter, &value) in &interface.errors {
            snapshot.add(INTERFACE_ERRORS, [device, port, name, counter], value);
        }
        for (counter, &value) in &interface.others {
            snapshot.add(INTERFACE_EVENTS, [device, port, name, counter], value);
        }
    }
}
