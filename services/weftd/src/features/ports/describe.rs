//! The ports, as the API gives them.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use weft_base::time::timestamp;
use weft_host::sysfs::{LinkLayer, PortState, Reading};
use weft_proto::v1;

use super::Ports;

/// Opening a device takes milliseconds, and a node can have dozens.
const OPEN_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Description {
    /// Those of the devices that this process can open.
    pub(crate) opened: Vec<v1::Port>,
    pub(crate) unopened: Vec<v1::Port>,
    /// Why verbs cannot be used.
    pub(crate) problem: Option<String>,
}

impl Ports {
    pub(crate) async fn describe(&self) -> Description {
        let (opened, devices) = tokio::join!(self.opened.recent(OPEN_TIMEOUT), self.read());
        let samples = devices.iter().flatten().filter_map(|device| device.ports.as_deref());
        let mut shown = BTreeMap::new();
        // A node can have hundreds of idle virtual functions, which weftd does not open.
        let is_opened = |device: &str| {
            let ports = opened.iter().flat_map(|sample| sample.value.iter().flatten());
            ports.map(|port| &port.name).any(|name| name.device == device)
        };
        for sample in samples {
            if sample.value.device.is_idle() && !is_opened(&sample.value.device.name) {
                continue;
            }
            let describe = |port: &Reading| (port.link.name.clone(), from_sysfs(port, sample.time));
            shown.extend(sample.value.ports.iter().map(describe));
        }
        let opened = match opened.as_deref().map(|sample| &sample.value) {
            Some(Ok(ports)) => Ok(ports.as_slice()),
            Some(Err(error)) => Err(error.to_string()),
            None => Err("an RDMA device does not answer".into()),
        };
        let problem = match &opened {
            Err(error) => Some(error.clone()),
            Ok([]) if shown.is_empty() => Some("this node has no RDMA device".into()),
            Ok([]) => Some("weftd can open no RDMA device; `weftctl doctor` says why".into()),
            Ok(ports) if ports.iter().any(|port| port.active) => None,
            Ok(_) => Some("no RDMA port is active".into()),
        };
        let merge = |port: &weft::Port| {
            let link_layer = match port.link_layer {
                Some(weft::LinkLayer::InfiniBand) => v1::LinkLayer::Infiniband,
                Some(weft::LinkLayer::Ethernet) => v1::LinkLayer::Ethernet,
                _ => v1::LinkLayer::Unspecified,
            };
            v1::Port {
                name: port.name.to_string(),
                link_layer: link_layer.into(),
                active: port.active,
                mtu: port.mtu,
                ..shown.remove(&port.name).unwrap_or_default()
            }
        };
        let opened = opened.unwrap_or_default().iter().map(merge).collect();
        Description { opened, unopened: shown.into_values().collect(), problem }
    }
}

fn from_sysfs(Reading { link, counters }: &Reading, time: SystemTime) -> v1::Port {
    let link_layer = match link.layer {
        LinkLayer::InfiniBand => v1::LinkLayer::Infiniband,
        LinkLayer::Ethernet => v1::LinkLayer::Ethernet,
        LinkLayer::Other => v1::LinkLayer::Unspecified,
    };
    v1::Port {
        name: link.name.to_string(),
        link_layer: link_layer.into(),
        active: link.state == PortState::Active,
        mtu: 0,
        // The API has InfiniBand's numbers too.
        state: link.state as i32,
        physical_state: link.physical_state.clone().unwrap_or_default(),
        rate_mbps: link.rate_mbps.unwrap_or(0),
        lid: link.lid.unwrap_or(0).into(),
        sm_lid: link.sm_lid.unwrap_or(0).into(),
        counters: Some(v1::PortCounters {
            read_time: Some(timestamp(time)),
            sent_bytes: counters.sent_bytes,
            received_bytes: counters.received_bytes,
            sent_packets: counters.sent_packets,
            received_packets: counters.received_packets,
            errors: counters.errors.clone().into_iter().collect(),
        }),
    }
}
