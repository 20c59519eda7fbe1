//! Messaging's settings.

use std::{net::SocketAddr, ops::RangeInclusive, time::Duration};

use weft::{PortName, sa::PKey};
use weft_base::settings::{
    ConfigError, Declared, Input,
    parse::{self, KIB, TIB},
};

use super::peers::PeerSpec;

const MESSAGE_QUEUE: RangeInclusive<u64> = 1024 * KIB..=TIB;
const PEER_TIMEOUT: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_hours(1);
/// From InfiniBand's smallest to nearly the most that an IP packet holds.
const UDP_MTU: RangeInclusive<u16> = 256..=65_000;
/// Limit (The mesh): Interfaces in `mesh.interfaces`.
/// Past it: The setting is refused.
const MAX_INTERFACES: usize = 8;

weft_base::settings! {
    pub(crate) struct Settings {
        /// The TCP and UDP address for [messages](../messaging.md), usually on port 7461.
        "messaging.listen" => messaging_listen: Option<SocketAddr> = "off", parse::or_off(parse::address), OnRestart;
        /// Allows messaging beyond loopback, and on RDMA ports, without a key.
        "messaging.allow_unauthenticated" => messaging_allow_unauthenticated: bool = "false", parse::boolean, OnRestart;
        /// The room for messages that wait to be received. One message can take seven eighths of
        /// it.
        "messaging.inbox" => messaging_inbox: u64 = "256MiB", parse::size(MESSAGE_QUEUE), OnRestart;
        /// The room for messages that wait to be delivered.
        /// Past it, a send fails with `QUEUE_FULL`.
        "messaging.outbox" => messaging_outbox: u64 = "256MiB", parse::size(MESSAGE_QUEUE), OnRestart;
        /// The most peers, learned ones included.
        /// Past it, adding one fails with `LIMIT_REACHED`, a new node that calls gets `PEER_FULL`,
        /// and a configuration file is refused.
        "messaging.max_peers" => messaging_max_peers: usize = "65536", parse::integer(1..=1_048_576), OnRestart;
        /// How long a peer may leave this node unanswered.
        "messaging.peer_timeout" => messaging_peer_timeout: Duration = "15s", parse::duration(PEER_TIMEOUT), OnRestart;
        /// The longest UDP payload. `"auto"` follows the interface up to a jumbo frame. For a
        /// wildcard address it takes the smallest MTU of any interface, up to 1500.
        "messaging.udp_mtu" => messaging_udp_mtu: Option<u16> = "auto", parse::or_auto(parse::integer(UDP_MTU)), OnRestart;
        /// The RDMA ports that carry messages: a list of `DEVICE:N`, or `"none"`. `"auto"` is every
        /// port, unless `messaging.listen` is a loopback address.
        "messaging.ports" => messaging_ports: Option<Vec<PortName>> = "auto", parse::ports, OnRestart;
        /// The traffic class of messages on RDMA ports.
        "messaging.traffic_class" => messaging_traffic_class: u8 = "0", parse::integer(0..=u8::MAX), OnRestart;
        /// Their service level on RoCE, which is the VLAN priority.
        "messaging.service_level" => messaging_service_level: u8 = "0", parse::integer(0..=7), OnRestart;
        /// Their [partition](../messaging.md#partitions) on InfiniBand, such as `0x8010`. `"auto"`
        /// is the first in which a port is a full member.
        "messaging.pkey" => messaging_pkey: Option<PKey> = "auto", parse::or_auto(pkey), OnRestart;
        /// Echoes every message on channel 4294967295, for [benchmarks](../bench.md#messaging).
        "messaging.echo" => messaging_echo: bool = "false", parse::boolean, OnReload;
        /// Network interfaces to probe over UDP, each as a rail.
        "mesh.interfaces" => mesh_interfaces: Vec<String> = "none", interfaces, OnRestart;
        /// The [traffic class](../mesh.md#traffic-class) of probes and their replies. `"auto"` is the
        /// one that each port gives to jobs.
        "mesh.traffic_class" => mesh_traffic_class: Option<u8> = "auto", parse::or_auto(parse::integer(0..=u8::MAX)), OnRestart;
    }
    parts {
        peers: Declared<PeerSpec>,
    }
}

fn pkey(input: &Input) -> Result<PKey, String> {
    input.text()?.parse().map_err(|_| input.expected("a P_Key such as 0x8010"))
}

fn interfaces(input: &Input) -> Result<Vec<String>, String> {
    let names = parse::words(input, "none").into_iter().flat_map(|word| word.split(','));
    let mut names =
        names.map(|name| parse::interface(name.trim())).collect::<Result<Vec<_>, _>>()?;
    names.sort();
    names.dedup();
    match names.len() {
        ..=MAX_INTERFACES => Ok(names),
        _ => Err(format!("expected at most {MAX_INTERFACES} interfaces")),
    }
}

impl Settings {
    /// Refuses messaging that anyone could join, and declared peers that cannot be used.
    pub(crate) fn check(&self, own_name: &str, has_keys: bool) -> Result<(), ConfigError> {
        self.refuse_exposure(has_keys)?;
        self.refuse_unusable_peers(own_name)
    }

    fn refuse_exposure(&self, has_keys: bool) -> Result<(), ConfigError> {
        let is_allowed = has_keys || self.messaging_allow_unauthenticated.value;
        let Some(address) = self.messaging_listen.value.filter(|_| !is_allowed) else {
            return Ok(());
        };
        let (key, exposed) = match self.messaging_ports.value.as_deref() {
            _ if !address.ip().to_canonical().is_loopback() => {
                ("messaging.listen", address.to_string())
            }
            Some([port, ..]) => ("messaging.ports", port.to_string()),
            _ => match self.mesh_interfaces.value.first() {
                Some(interface) => ("mesh.interfaces", interface.clone()),
                None => return Ok(()),
            },
        };
        let problem = format!(
            "anyone who can reach {exposed} could pose as any peer; give a cluster key with \
             --cluster-key-file, stay on loopback, or set messaging.allow_unauthenticated = true"
        );
        Err(ConfigError::new(key, problem))
    }

    fn refuse_unusable_peers(&self, own_name: &str) -> Result<(), ConfigError> {
        let (peers, most) = (&self.peers.items, self.messaging_max_peers.value);
        let others = peers.len() - usize::from(peers.contains_key(own_name));
        let Some(first) = peers.values().next() else { return Ok(()) };
        let problem = if self.messaging_listen.value.is_none() {
            "peers need messaging.listen".into()
        } else if others > most {
            format!("{others} peers are declared, and messaging.max_peers is {most}")
        } else {
            return Ok(());
        };
        Err(ConfigError::new(&first.place, problem + ", which takes effect when weftd starts"))
    }
}
