//! What this node knows of its own network, as it tells a peer.

use std::{
    collections::BTreeSet,
    io,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use ipnet::IpNet;
use nix::net::if_::{if_indextoname, if_nametoindex};
use tokio::task::spawn_blocking;
use weft::PortName;
use weft_base::{
    error::{Result, invalid},
    sampler::Sampler,
    time::{duration_to_proto, timestamp},
};
use weft_host::{
    filter, interfaces, model,
    netlink::{
        interfaces::{Interface, has_narrower_route, has_route, next_hop},
        resources,
        route::neighbour,
    },
    sysfs::{LinkLayer, Sysfs},
};
use weft_proto::v1::{self, InterfaceFacts, NeighbourFacts, NetworkFacts, PortFacts};

use super::outages::Outages;
use crate::features::messaging::Messaging;

const READ_TIMEOUT: Duration = Duration::from_secs(2);
/// These bound a node's facts, which a peer gets in one message.
///
/// Limit (Tests of a path): Ports that a node describes to a peer.
/// Past it: The rest are left out.
const MAX_PORTS: usize = 32;
/// Limit (Tests of a path): Interfaces that a node describes to a peer.
/// Past it: The rest are left out.
const MAX_INTERFACES: usize = 64;
/// Limit (Tests of a path): Addresses of each interface that a node describes to a peer.
/// Past it: The rest are left out.
const MAX_ADDRESSES: usize = 16;
/// An IPoIB address is a queue pair and flags, which may change, and then the port's GID.
const GID_BYTES: usize = 16;

/// What weftd remembers of the node's ports.
pub(crate) trait PortHistory: Send + Sync {
    fn has_worked(&self, port: &PortName) -> bool;
    /// The names of those that are expected, and whose adapters have gone. It can block.
    fn missing(&self) -> Vec<String>;
}

pub(super) struct Network(Sampler<io::Result<NetworkFacts>>);

impl Network {
    pub(super) fn start(
        messaging: &Messaging,
        log: Outages,
        sysfs: Sysfs,
        history: Arc<dyn PortHistory>,
    ) -> Self {
        let (follow, start) = (log.clone().follow(), Instant::now());
        tokio::spawn(async {
            if let Err(error) = follow.await {
                tracing::warn!("changes of links and addresses go unnoticed: {error}");
            }
        });
        let (node, probed) = (messaging.name.clone(), messaging.probe_interfaces());
        Self(Sampler::new(move || {
            let missing = history.missing();
            let (model, opened) =
                (sysfs.node(&filter::ignored())?, weft::ports().unwrap_or_default());
            let ports =
                model.ports().filter(|(device, port)| !device.is_idle() && !port.is_representor());
            let ports = ports.take(MAX_PORTS).map(|(_, port)| {
                let name = &port.link.name;
                PortFacts {
                    mtu: opened.iter().find(|it| it.name == *name).map_or(0, |it| it.mtu),
                    has_worked: history.has_worked(name),
                    management_failed: port.is_active() && has_management_failed(name),
                    ..describe(port)
                }
            });
            let missing = missing.into_iter().map(|name| PortFacts {
                name,
                has_worked: true,
                missing: true,
                ..PortFacts::default()
            });
            let ports: Vec<_> = ports.chain(missing).take(MAX_PORTS).collect();
            let (all, outages) = log.look()?;
            let is_rail = |it: &Interface| {
                probed.contains(&it.name)
                    || ports.iter().any(|port| port.interfaces.contains(&it.name))
            };
            let had_address =
                |it: &Interface| outages.iter().any(|outage| outage.interface == it.name);
            let (rails, others): (Vec<_>, Vec<_>) = all.iter().partition(|it| is_rail(it));
            let others =
                others.into_iter().filter(|it| routable(it).next().is_some() || had_address(it));
            let interfaces =
                rails.into_iter().chain(others).take(MAX_INTERFACES).map(|it| InterfaceFacts {
                    name: it.name.clone(),
                    enabled: it.is_enabled,
                    has_link: it.has_link,
                    mtu: it.mtu,
                    hardware_address: hardware_address(&it.hardware_address),
                    addresses: routable(it).map(|address| address.to_string()).collect(),
                    probed: probed.contains(&it.name),
                    ..InterfaceFacts::default()
                });
            let missing = probed.iter().filter(|&name| all.iter().all(|it| it.name != *name));
            let missing = missing.map(|name| InterfaceFacts {
                name: name.clone(),
                probed: true,
                missing: true,
                removed: log.has_seen(name),
                ..InterfaceFacts::default()
            });
            Ok(NetworkFacts {
                node: node.to_string(),
                uptime: Some(duration_to_proto(start.elapsed())),
                interfaces: interfaces.chain(missing).collect(),
                ports,
                outages,
                ..NetworkFacts::default()
            })
        }))
    }

    /// With what `neighbours` resolve to. `None` if a device does not answer.
    pub(super) async fn facts(&self, neighbours: &[NeighbourFacts]) -> Option<NetworkFacts> {
        let sample = self.0.fresh(READ_TIMEOUT).await?;
        let asked: Vec<_> = neighbours.iter().take(MAX_PORTS).cloned().collect();
        let neighbours = spawn_blocking(|| asked.into_iter().map(resolved).collect()).await.ok()?;
        let facts = sample.value.as_ref().ok()?.clone();
        Some(NetworkFacts { time: Some(timestamp(sample.time)), neighbours, ..facts })
    }
}

pub(super) async fn is_own(ip: IpAddr) -> bool {
    let look = move || interfaces::addresses().any(|(_, own)| own.addr() == ip);
    spawn_blocking(look).await.unwrap_or(false)
}

pub(super) fn check_rail(facts: &NetworkFacts, name: &str) -> Result<()> {
    let probed = facts.interfaces.iter().filter(|it| it.probed).map(|it| &*it.name);
    let rails: Vec<_> = facts.ports.iter().map(|it| &*it.name).chain(probed).collect();
    match rails.join(", ") {
        _ if rails.contains(&name) => Ok(()),
        all if all.is_empty() => {
            Err(invalid("port", "this node has no RDMA port, and no `mesh.interfaces`"))
        }
        all => Err(invalid("port", format_args!("{name:?} is none of this node's rails: {all}"))),
    }
}

/// Soft-RoCE stops that queue pair when its own host refuses one of its packets.
fn has_management_failed(port: &PortName) -> bool {
    const GSI: u32 = 1;
    /// As `enum ib_qp_state`.
    const ERROR: u8 = 6;
    let device = resources::counts().into_iter().flatten().find(|it| *it.device == *port.device);
    let read = |id| resources::Device(device.as_ref()?.index).queue_pair(port.number, id).ok()?;
    // In later kernels, the port's number is part of its id.
    let pair = read(GSI | u32::from(port.number) << 24).or_else(|| read(GSI));
    pair.is_some_and(|it| it.state == ERROR)
}

fn describe(port: &model::Port) -> PortFacts {
    let link_layer = match port.link.layer {
        LinkLayer::InfiniBand => v1::LinkLayer::Infiniband,
        LinkLayer::Ethernet => v1::LinkLayer::Ethernet,
        LinkLayer::Other => v1::LinkLayer::Unspecified,
    };
    let gids: BTreeSet<_> = port.gids.iter().map(|gid| gid.address).collect();
    // A bond's members have no addresses of their own, and the port works while one has a link.
    let members = port.bond().map_or(&[][..], |(_, members)| members);
    let interfaces =
        port.interfaces.iter().filter(|it| members.iter().all(|member| member.name != it.name));
    PortFacts {
        name: port.link.name.to_string(),
        link_layer: link_layer.into(),
        active: port.is_active(),
        has_link: port.is_active()
            || port.link.physical_state.as_deref() == Some("LinkUp")
                && link_layer == v1::LinkLayer::Infiniband,
        gids: gids.iter().take(MAX_ADDRESSES).map(ToString::to_string).collect(),
        interfaces: interfaces.take(MAX_ADDRESSES).map(|it| it.name.clone()).collect(),
        ..PortFacts::default()
    }
}

pub(crate) fn routable(interface: &Interface) -> impl Iterator<Item = IpNet> {
    let is_local = |ip| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    interface.addresses.iter().copied().filter(move |it| !is_local(it.addr())).take(MAX_ADDRESSES)
}

pub(crate) fn hardware_address(bytes: &[u8]) -> String {
    let bytes = &bytes[bytes.len().saturating_sub(GID_BYTES)..];
    bytes.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(":")
}

/// Fills in the hardware address. It blocks.
pub(super) fn resolved(entry: NeighbourFacts) -> NeighbourFacts {
    let found =
        || neighbour(if_nametoindex(&*entry.interface).ok()?, entry.address.parse().ok()?).ok();
    let found = found().map(|it| hardware_address(&it.hardware_address)).unwrap_or_default();
    NeighbourFacts { hardware_address: found, ..entry }
}

/// The interface and the address of the next hop. It blocks.
pub(super) fn route(
    to: IpAddr,
    from: Option<IpAddr>,
    by: Option<&str>,
    rails: &[String],
) -> io::Result<NeighbourFacts> {
    let can_send = |from: IpAddr| from.is_ipv4() == to.is_ipv4() && !from.is_loopback();
    // A socket that is bound to its interface gets past these routes, and needs none. Other programs fail.
    let refusal = next_hop(to, from, None).err().and_then(|error| match error.kind() {
        // The kernel gives the same error for a source that cannot send to the destination.
        io::ErrorKind::InvalidInput if from.is_none_or(can_send) => {
            Some("a blackhole route covers it")
        }
        io::ErrorKind::PermissionDenied => Some("a prohibit route covers it"),
        io::ErrorKind::HostUnreachable => Some("an unreachable route covers it"),
        _ => None,
    });
    refusal.map_or(Ok(()), |why| Err(io::Error::other(why)))?;
    let index = by.map(if_nametoindex).transpose()?;
    let first_hop = |index| -> io::Result<_> {
        let hop = next_hop(to, from, index)?;
        let interface = if_indextoname(hop.interface)?.to_string_lossy().into();
        Ok(NeighbourFacts { interface, address: hop.address.to_string(), ..Default::default() })
    };
    let problem = match by.zip(index) {
        Some((name, index)) if !has_route(to, from, index)? => format!("none by {name} covers it"),
        Some((name, index)) if has_narrower_route(to, from, index) => {
            match first_hop(None)?.interface {
                // Jobs still use the fabric.
                other if rails.contains(&other) => return first_hop(Some(index)),
                other => format!("a narrower route by {other} hides the one by {name}"),
            }
        }
        _ => return first_hop(index),
    };
    Err(io::Error::other(problem))
}
