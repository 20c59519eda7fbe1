//! Whom to probe, how often, and between which rails.

use std::{fmt, mem::discriminant, net::SocketAddr, sync::Arc, time::Duration};

use crate::{
    PortName,
    ud::rail::{Rail, RemoteRail, label_of},
};

/// How a node takes part in the probe mesh.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MeshConfig {
    /// Every node of the mesh. This one may be among them.
    pub targets: Vec<Target>,
    /// How many are probed at a time: 8 by default, from 1 to 64.
    pub fan_out: usize,
    /// Between the probes from one rail to one peer: 200 ms by default, from 10 ms to 1 min.
    pub interval: Duration,
    /// How long an answer may take before its probe is lost: 5 s by default, from 100 ms to 1 min.
    pub timeout: Duration,
    /// How long results are kept: 1 min by default, from 2 s to 1 h. A peer is probed for about half
    /// of that before the next takes its place.
    pub window: Duration,
    /// Which rails can reach each other. By default that is found by probing.
    pub groups: RailGroups,
}

impl MeshConfig {
    /// The defaults.
    pub fn new(targets: Vec<Target>) -> Self {
        Self {
            targets,
            fan_out: 8,
            interval: Duration::from_millis(200),
            timeout: Duration::from_secs(5),
            window: Duration::from_secs(60),
            groups: RailGroups::Auto,
        }
    }

    /// The first field that is out of its range, and the range.
    #[doc(hidden)]
    pub fn violation(&self) -> Option<(&'static str, &'static str)> {
        let is_within = |value: Duration, least, most| (least..=most).contains(&value.as_millis());
        let rules = [
            ((1..=64).contains(&self.fan_out), "fan_out", "must be from 1 to 64"),
            (is_within(self.interval, 10, 60_000), "interval", "must be from 10 ms to 1 min"),
            (is_within(self.timeout, 100, 60_000), "timeout", "must be from 100 ms to 1 min"),
            (is_within(self.window, 2000, 3_600_000), "window", "must be from 2 s to 1 h"),
        ];
        rules.into_iter().find(|(holds, ..)| !holds).map(|(_, field, range)| (field, range))
    }
}

/// The address at which a node of the mesh accepts streams.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Target {
    /// An IP address, or a host name, which is looked up at each of the node's turns.
    pub host: Arc<str>,
    /// Its peer port.
    pub port: u16,
}

impl Target {
    /// An IPv6 address has no brackets here.
    pub fn new(host: &str, port: u16) -> Self {
        Self { host: host.into(), port }
    }

    pub(super) fn literal_address(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.host.parse().ok()?, self.port))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self { host, port } => write!(f, "{host}:{port}"),
        }
    }
}

/// A rail that probes can take.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum RailName {
    /// This port's UD queue pair.
    Verbs(PortName),
    /// A UDP socket on this network interface, which carries probes alone.
    Interface(String),
    /// The UDP socket that also carries messages.
    Udp,
}

impl RailName {
    pub(in crate::ud) fn of(rail: &Rail) -> Self {
        match &rail.port {
            Some(port) if rail.is_for_probes() => Self::Interface(port.device.clone()),
            Some(port) => Self::Verbs(port.clone()),
            None => Self::Udp,
        }
    }

    /// The number by which peers know it, which is the same wherever a rail has this name.
    pub fn label(&self) -> u32 {
        match self {
            Self::Verbs(port) => label_of(port.device.bytes().chain([port.number])),
            Self::Interface(name) => label_of(name.bytes().chain([0])),
            Self::Udp => label_of([]),
        }
    }
}

impl fmt::Display for RailName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Verbs(port) => port.fmt(f),
            Self::Interface(name) => f.write_str(name),
            Self::Udp => f.write_str("udp"),
        }
    }
}

/// Which of a peer's rails each of this node's is meant to reach.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RailGroups {
    /// Every rail of the same kind.
    One,
    /// The rails in its group. A rail in no group reaches only the rail of the same name.
    Listed(Vec<Vec<RailName>>),
    /// The rails that have answered it. Silence from any other is not loss, unless the rail reaches
    /// nothing, and either it works on nodes like this one or no other rail of this node does.
    Auto,
}

impl RailGroups {
    pub(super) fn joins(&self, local: &Rail, remote: &RemoteRail) -> bool {
        let (name, shared) = (RailName::of(local), RailName::Udp.label());
        let is_grouped = match self {
            _ if name.label() == remote.label => true,
            _ if name == RailName::Udp || remote.label == shared => false,
            Self::One | Self::Auto => true,
            Self::Listed(groups) => groups.iter().any(|group| {
                group.contains(&name) && group.iter().any(|other| other.label() == remote.label)
            }),
        };
        is_grouped && discriminant(&local.address) == discriminant(&remote.address)
    }
}
