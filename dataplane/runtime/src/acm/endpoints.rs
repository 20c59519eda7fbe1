//! Chooses the source port and partition of a request.

use std::sync::Arc;

use weft_protocol::{
    acm::{Address, EndpointInfo, PathRequest},
    sa::LocalPort,
};

use super::{kernel::Interface, names::Tables};
use crate::sa::{Gid, Lid, PKey, Port};

/// One partition on one port.
#[derive(Clone)]
pub(super) struct Endpoint {
    pub port: Port,
    pub local: LocalPort,
    pub pkey: PKey,
}

impl Endpoint {
    /// A `pkey` of `None` means the port's first partition.
    fn new((port, local): &(Port, LocalPort), pkey: Option<PKey>) -> Option<Self> {
        let pkey = pkey.map_or(local.first_key(), |pkey| local.member_key(pkey))?;
        Some(Self { port: port.clone(), local: local.clone(), pkey })
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        self.port.name() == other.port.name() && self.pkey == other.pkey
    }

    pub(super) fn is_only_partition(&self) -> bool {
        // Without an early exit, the compiler vectorises the scan of the table's hundred or so
        // keys.
        let is_other =
            |key: &PKey| key.partition() != 0 && key.partition() != self.pkey.partition();
        !self.local.pkeys.iter().fold(false, |found, key| found | is_other(key))
    }

    /// libibumad's view of a port lacks it. Where sysfs does too, the port's GUID stands in.
    fn device_guid(&self) -> u64 {
        let sysfs = weft_host::sysfs::Sysfs::default();
        sysfs.node_guid(&self.port.name().device).unwrap_or(guid(self.local.gid))
    }
}

/// The ports that have a LID, at one instant. Those that suit a default come first.
pub(super) struct Ports {
    all: Vec<(Port, LocalPort)>,
    /// Whether the node has a real port, with or without a LID.
    has_real: bool,
}

impl Ports {
    pub(super) fn new(mut ports: Vec<Port>) -> Self {
        // A scan may change the ranks meanwhile.
        ports.sort_by_cached_key(Port::rank);
        let has_real = ports.iter().any(|port| !port.is_simulated());
        let all = ports.into_iter().filter_map(|port| {
            let local = port.local();
            (local.lid != Lid(0)).then_some((port, local))
        });
        Self { all: all.collect(), has_real }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Whether a port serves requests that name no source. The simulated port does so only if there
    /// is no real one.
    fn is_default(&self, port: &Port) -> bool {
        !(self.has_real && port.is_simulated())
    }

    fn defaults(&self) -> impl Iterator<Item = &(Port, LocalPort)> {
        self.all.iter().filter(|(port, _)| self.is_default(port))
    }

    pub(super) fn endpoint_for(&self, request: &PathRequest) -> Option<Endpoint> {
        let (known, any) = (&request.known, Gid::default());
        let sources =
            self.all.iter().filter(|(port, local)| match (known.source_gid, known.source_lid) {
                (gid, _) if gid != any => guid(gid) == guid(local.gid),
                (_, lid) => self.is_default(port) && (lid == Lid(0) || local.has_lid(lid)),
            });
        let endpoint = |port| Endpoint::new(port, request.pkey());
        // Each rail of a cluster may be a subnet with a prefix of its own.
        let near =
            sources.clone().filter(|(_, own)| own.gid.0[..8] == known.destination_gid.0[..8]);
        best(near.filter_map(endpoint)).or_else(|| best(sources.filter_map(endpoint)))
    }

    pub(super) fn endpoint_of(&self, interface: &Interface) -> Option<Endpoint> {
        let port = self.all.iter().find(|(_, local)| guid(local.gid) == guid(interface.gid))?;
        Endpoint::new(port, Some(interface.pkey))
    }
}

/// This node's ports, with their names and IP addresses.
pub(super) struct NodeAddresses {
    pub ports: Ports,
    pub tables: Arc<Tables>,
    pub interfaces: Arc<[Interface]>,
}

impl NodeAddresses {
    /// The endpoint that has this address.
    pub(super) fn endpoint_at(&self, address: &Address) -> Option<Endpoint> {
        best(self.addresses(|own| own == address).map(|(_, endpoint)| endpoint))
    }

    /// The source of a request by name that specifies none: the endpoint with the node's first
    /// name.
    pub(super) fn default_source(&self) -> Option<(Endpoint, Option<Address>)> {
        let names = || self.addresses(|own| matches!(own, Address::Name(_)));
        let unnamed = || best(self.ports.defaults().filter_map(|port| Endpoint::new(port, None)));
        let endpoint = best(names().map(|(_, endpoint)| endpoint)).or_else(unnamed)?;
        let name = names().find(|(_, owner)| owner.is(&endpoint)).map(|(name, _)| name);
        Some((endpoint, name))
    }

    /// The partition that ibacm uses for a path request that names none: the last in the port's
    /// table that has an address.
    pub(super) fn last_named_partition(&self, on: &Endpoint) -> Option<Endpoint> {
        let named = self.addresses(|_| true).map(|(_, endpoint)| endpoint);
        let position = |named: &Endpoint| on.local.pkeys.iter().position(|&key| key == named.pkey);
        named.filter(|named| named.port.name() == on.port.name()).max_by_key(position)
    }

    /// This node's addresses: those of its IPoIB interfaces, and then those of the address file.
    pub(super) fn addresses(
        &self,
        wanted: impl Fn(&Address) -> bool + Copy,
    ) -> impl Iterator<Item = (Address, Endpoint)> {
        let of_kernel = self.interfaces.iter().flat_map(move |interface| {
            let addresses = interface.addresses.iter().map(|&ip| Address::Ip(ip)).filter(wanted);
            addresses.filter_map(|address| Some((address, self.ports.endpoint_of(interface)?)))
        });
        let entries = self.tables.addresses.entries();
        let of_file =
            entries.iter().filter(move |entry| wanted(&entry.address)).filter_map(|entry| {
                let port = self.ports.all.iter().find(|(port, _)| entry.is_on(port.name()))?;
                Some((entry.address.clone(), Endpoint::new(port, entry.pkey)?))
            });
        // Without a file, the ports have the names that ibacm would write into a new one.
        let host = self.tables.host_name.iter().filter(|_| entries.is_empty());
        let of_host = host.flat_map(move |host| {
            (1..).zip(self.ports.defaults()).flat_map(move |(number, port)| {
                let plain = (number == 1).then(|| host.clone());
                let names = plain.into_iter().chain([format!("{host}-{number}")]);
                let names = names.map(Address::Name).filter(wanted);
                names.filter_map(|name| Some((name, Endpoint::new(port, None)?)))
            })
        });
        of_kernel.chain(of_file).chain(of_host)
    }

    /// What clients can list: each port's first partition, and the others that have an address.
    pub(super) fn endpoints(&self) -> Vec<Endpoint> {
        let first = self.ports.all.iter().filter_map(|port| Endpoint::new(port, None));
        let mut endpoints: Vec<Endpoint> = Vec::new();
        for endpoint in first.chain(self.addresses(|_| true).map(|(_, endpoint)| endpoint)) {
            if !endpoints.iter().any(|listed| listed.is(&endpoint)) {
                endpoints.push(endpoint);
            }
        }
        endpoints.retain(|endpoint| endpoint.port.problem().is_none());
        endpoints.sort_by(|a, b| a.port.name().cmp(b.port.name()));
        endpoints
    }

    pub(super) fn describe(&self, endpoint: &Endpoint) -> EndpointInfo {
        let name = endpoint.port.name();
        let siblings = self.ports.all.iter().map(|(port, _)| port.name());
        let numbers = siblings.filter(|other| other.device == name.device).map(|name| name.number);
        let addresses = self.addresses(|_| true).filter(|(_, owner)| owner.is(endpoint));
        EndpointInfo {
            device_guid: endpoint.device_guid(),
            port_number: name.number,
            device_ports: numbers.max().unwrap_or(name.number),
            pkey: endpoint.pkey,
            addresses: addresses.map(|(address, _)| address).collect(),
        }
    }
}

/// The first endpoint whose port works. Failing that the first of all, whose cache may still have
/// the answer.
fn best(mut endpoints: impl Iterator<Item = Endpoint>) -> Option<Endpoint> {
    let works = |endpoint: &Endpoint| endpoint.port.problem().is_none();
    let first = endpoints.next()?;
    Some(if works(&first) { first } else { endpoints.find(works).unwrap_or(first) })
}

/// GIDs are compared by GUID, because a port has both the link-local prefix and its subnet's.
fn guid(gid: Gid) -> u64 {
    u128::from_be_bytes(gid.0) as u64
}
