//! Finds the GID behind a name or an IP address.

use std::{
    net::IpAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use nix::unistd::gethostname;
use tokio::time::timeout;
use weft_protocol::acm::Address;

use super::{
    AddressFile, HostsFile,
    endpoints::{NodeAddresses, Ports},
    kernel::{Interface, Kernel},
    lock,
    resolver::Resolver,
};
use crate::sa::{Gid, Port, Sa};

/// Long enough for one unresponsive name server and a few unresponsive neighbours. A driver may
/// hold the kernel's lock for longer.
const TIMEOUT: Duration = Duration::from_secs(30);

/// Turns names and IP addresses into GIDs: by ibacm's files, and then, on a node that has IPoIB,
/// by the system's resolver and the kernel's neighbour table. It is cheap to clone.
#[derive(Clone, Default)]
pub struct Names(Arc<Shared>);

#[derive(Default)]
struct Shared {
    tables: Mutex<Arc<Tables>>,
    kernel: Kernel,
    resolver: Resolver,
}

pub(super) struct Tables {
    pub hosts: HostsFile,
    pub addresses: AddressFile,
    /// The host name, up to its first dot.
    pub host_name: Option<String>,
}

impl Default for Tables {
    fn default() -> Self {
        let host_name = gethostname()
            .ok()
            .and_then(|name| Some(name.to_str()?.split('.').next()?.to_ascii_lowercase()));
        Self { hosts: HostsFile::default(), addresses: AddressFile::default(), host_name }
    }
}

/// No GID was found. It displays what was tried.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct NameError(String);

impl Names {
    /// Replaces both files at once. The next lookup uses the new ones.
    pub fn replace(&self, hosts: HostsFile, addresses: AddressFile) {
        let new = Arc::new(Tables { hosts, addresses, ..Tables::default() });
        let _old = std::mem::replace(&mut *lock(&self.0.tables), new);
    }

    /// The GID of a name or an IP address, as a [`Server`](super::Server) finds it for its clients.
    /// It needs a tokio runtime, and can take up to 30 s where a name server or a neighbour is silent.
    pub async fn gid(&self, sa: &Sa, name_or_ip_address: &str) -> Result<Gid, NameError> {
        let address = name_or_ip_address.trim().parse().map_err(NameError)?;
        let find = async {
            match self.node(sa.ports()).await.and_then(|node| node.endpoint_at(&address)) {
                Some(own) => Ok(own.local.gid),
                None => self.remote(&address, None).await,
            }
        };
        let found = timeout(TIMEOUT, find).await;
        let found = found.map_err(|_| NameError(format!("the lookup of {address} timed out")))?;
        found.map_err(|cause| match self.tables().hosts.count() {
            0 => NameError(format!("no hosts file gives the GID of {address}, and {cause}")),
            _ => NameError(format!("{address} is not in the hosts file, and {cause}")),
        })
    }

    /// This node's addresses. Returns `None` at once on a node without InfiniBand.
    pub(super) async fn node(&self, ports: Vec<Port>) -> Option<NodeAddresses> {
        let ports = Some(Ports::new(ports)).filter(|ports| !ports.is_empty())?;
        Some(NodeAddresses { ports, interfaces: self.interfaces().await, tables: self.tables() })
    }

    /// The GID of another node's address. An error says why the kernel could not find it.
    pub(super) async fn remote(
        &self,
        address: &Address,
        source: Option<IpAddr>,
    ) -> Result<Gid, String> {
        let (tables, Shared { kernel, resolver, .. }) = (self.tables(), &*self.0);
        if let Some(gid) = tables.hosts.gid(address) {
            return Ok(gid);
        }
        kernel.require_interface().await?;
        let name = match address {
            Address::Ip(ip) => return kernel.gid(*ip, source).await,
            Address::Name(name) => name,
        };
        let mut cause = "the system's resolver has no address for it".to_owned();
        for &ip in resolver.addresses(name).await?.iter() {
            if let Some(gid) = tables.hosts.gid(&Address::Ip(ip)) {
                return Ok(gid);
            }
            match kernel.gid(ip, source).await {
                Ok(gid) => return Ok(gid),
                Err(error) => cause = error,
            }
        }
        Err(cause)
    }

    /// The address that the kernel would send from, if it would send over IPoIB.
    pub(super) async fn route_source(&self, destination: IpAddr) -> Option<IpAddr> {
        self.0.kernel.require_interface().await.ok()?;
        Some(self.0.kernel.route(destination, None).await.ok()?.source)
    }

    /// Empty if the kernel cannot be queried, so that the files still work.
    pub(super) async fn interfaces(&self) -> Arc<[Interface]> {
        self.0.kernel.interfaces().await.unwrap_or_default()
    }

    fn tables(&self) -> Arc<Tables> {
        lock(&self.0.tables).clone()
    }

    #[cfg(test)]
    pub(super) fn through(kernel: Kernel) -> Self {
        Self(Arc::new(Shared { kernel, ..Shared::default() }))
    }
}
