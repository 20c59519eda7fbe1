use std::{net::SocketAddr, time::Duration};

use weft_protocol::ud;

use super::{Keyring, interfaces::MAX_INTERFACES, udp};
use crate::{Address, Error, PortName, TraceContext, sa::PKey};

/// How to start a [`Messenger`](super::Messenger).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// This node's name, by which its peers must add it: letters, digits, `-`, `_` and `.`.
    pub name: String,
    /// Where to listen for TCP and UDP. With port 0, the system picks one port for both.
    pub listen: Address,
    /// The cluster keys. Without one, everything must stay on loopback.
    pub keys: Keyring,
    /// Allows messaging beyond loopback without a key, so that anyone who can reach the node may
    /// send to it.
    pub allow_unauthenticated: bool,
    /// Bytes of messages that have arrived or are arriving: 256 MiB by default, and at least 1 MiB.
    pub inbox: u64,
    /// Confirms a message to its sender only once it is consumed or stored, and not on its arrival.
    /// One task must then carry out each [`Messenger::next_write`](super::Messenger::next_write).
    pub stores_messages: bool,
    /// The `sequence` of each peer's first message. A node that stores messages starts higher each time.
    pub first_sequence: u32,
    /// Bytes of messages that have yet to end: 256 MiB by default. One message is always taken.
    pub outbox: u64,
    /// The most peers, learned ones included: 65,536 by default.
    pub max_peers: usize,
    /// How long a peer may go without answering before it is lost: 15 s by default, from 1 s to 1 h.
    pub peer_timeout: Duration,
    /// The longest UDP datagram, from 256 to 65,000. By default, what the interface of `listen`
    /// carries, up to a jumbo frame; on all interfaces, what each of them and Ethernet do.
    pub udp_mtu: Option<u16>,
    /// The RDMA ports to use. By default all of them, or none if `listen` is on loopback.
    pub ports: Option<Vec<PortName>>,
    /// The traffic class of RDMA packets.
    pub traffic_class: u8,
    /// The service level of RoCE packets, from 0 to 7, which is the VLAN priority. On InfiniBand
    /// the SA picks it.
    pub service_level: u8,
    /// The partition to use on InfiniBand. By default, the first in which a port is a full member.
    pub pkey: Option<PKey>,
    /// Up to eight network interfaces that get a UDP socket each, for the probe mesh alone.
    pub probe_interfaces: Vec<String>,
    /// The traffic class of the mesh's probes and replies. By default, a port takes the class that
    /// it gives to jobs, or else `traffic_class`. UDP then follows the first port, or uses 0.
    pub probe_traffic_class: Option<u8>,
}

impl Config {
    /// The defaults.
    pub fn new(name: impl Into<String>, listen: Address) -> Self {
        let ud::Config { inbox, outbox, max_peers, peer_timeout, .. } =
            ud::Config::new("".into(), 0, SocketAddr::new(listen.ip(), listen.port()));
        let (keys, allow_unauthenticated, udp_mtu, ports, traffic_class) = Default::default();
        let name = name.into();
        Self {
            name,
            listen,
            keys,
            allow_unauthenticated,
            inbox,
            stores_messages: false,
            first_sequence: 0,
            outbox,
            max_peers,
            peer_timeout,
            udp_mtu,
            ports,
            traffic_class,
            service_level: 0,
            pkey: None,
            probe_interfaces: Vec::new(),
            probe_traffic_class: None,
        }
    }

    /// Fails if these keys would leave the node reachable beyond loopback without authentication.
    pub(super) fn check_keys(&self, keys: &Keyring) -> Result<(), Error> {
        let has_ports = self.ports.as_ref().is_some_and(|ports| !ports.is_empty());
        let is_exposed =
            has_ports || !self.probe_interfaces.is_empty() || !self.listen.ip().is_loopback();
        match keys.is_empty() && is_exposed && !self.allow_unauthenticated {
            true => {
                Err(Error::invalid("keys", "must hold a cluster key for messaging beyond loopback"))
            }
            false => Ok(()),
        }
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        if self.service_level > 7 {
            return Err(Error::invalid("service_level", "must be from 0 to 7"));
        }
        if self.pkey.is_some_and(|pkey| pkey.partition() == 0) {
            return Err(Error::invalid("pkey", "must name a partition, as 0 and 0x8000 do not"));
        }
        self.listen.validate()?;
        let allowed_timeouts = Duration::from_secs(1)..=Duration::from_secs(3600);
        let rules = [
            (
                ud::is_valid_name(&self.name),
                "name",
                "must be up to 253 letters, digits, `-`, `_` and `.`",
            ),
            (self.inbox >= 1 << 20, "inbox", "must be at least 1 MiB"),
            ((1..=1 << 24).contains(&self.max_peers), "max_peers", "must be from 1 to 16777216"),
            (
                allowed_timeouts.contains(&self.peer_timeout),
                "peer_timeout",
                "must be from 1 s to 1 h",
            ),
            (
                self.udp_mtu.is_none_or(|mtu| (ud::MIN_MTU..=udp::MAX_MTU).contains(&mtu)),
                "udp_mtu",
                "must be from 256 to 65000",
            ),
            (
                self.probe_interfaces.len() <= MAX_INTERFACES,
                "probe_interfaces",
                "must be at most 8",
            ),
        ];
        match rules.into_iter().find(|(holds, ..)| !holds) {
            Some((_, field, problem)) => Err(Error::invalid(field, problem)),
            None => self.check_keys(&self.keys),
        }
    }

    pub(super) fn for_engine(&self, epoch: u64, listen: SocketAddr) -> ud::Config {
        let Self {
            inbox, stores_messages, first_sequence, outbox, max_peers, peer_timeout, ..
        } = *self;
        ud::Config {
            inbox,
            stores_messages,
            first_sequence,
            outbox,
            max_peers,
            peer_timeout,
            ..ud::Config::new(self.name.as_str().into(), epoch, listen)
        }
    }
}

/// A message's envelope, and its deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SendOptions {
    /// Keeps one program's messages apart from another's.
    pub channel: u32,
    /// What a receiver may select by.
    pub tag: u64,
    /// How long delivery may take, first contact and waiting for room included: 30 s by default.
    pub timeout: Duration,
    /// The span that sends it, for the receiver to continue.
    pub trace: Option<TraceContext>,
}

impl Default for SendOptions {
    fn default() -> Self {
        Self { channel: 0, tag: 0, timeout: Duration::from_secs(30), trace: None }
    }
}
