//! The kernel's IPoIB interfaces, routes and neighbours.
//!
//! A query can block on the kernel's locks, so it runs on another thread and its answer is cached.
//! Change notifications are read before each use of the cache, so it is never out of date.

#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    hash::Hash,
    io,
    net::{IpAddr, UdpSocket},
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use nix::libc::ARPHRD_INFINIBAND;
use tokio::{sync::Semaphore, task::spawn_blocking, time::sleep};
use weft_host::netlink::route::{self, Change, Changes, Route};
use weft_protocol::acm::{ipoib_gid, ipoib_pkey};

use super::lock;
use crate::sa::{Gid, PKey};

const MAX_THREADS: usize = 2;
/// More than a subnet has ports.
///
/// Limit (ibacm): Cached neighbour entries.
/// Past it: Neighbours are looked up again.
const MAX_ENTRIES: usize = 65_536;
/// The pauses between checks of a solicited neighbour. The kernel gives up after 3 s too.
const PAUSES_MS: [u64; 12] = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1000, 1000];
const DISCARD_PORT: u16 = 9;

/// An IPoIB interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Interface {
    pub index: u32,
    pub gid: Gid,
    pub pkey: PKey,
    pub addresses: Vec<IpAddr>,
}

/// Which interfaces to use, and how to read their hardware addresses.
#[derive(Clone, Copy)]
struct LinkLayer {
    hardware_type: u16,
    gid: fn(&[u8]) -> Option<Gid>,
    pkey: fn(&[u8]) -> Option<PKey>,
}

pub(super) struct Kernel {
    layer: LinkLayer,
    cache: Mutex<KernelCache>,
    threads: Arc<Semaphore>,
}

#[derive(Default)]
struct KernelCache {
    /// Opened at the first use.
    changes: Option<Changes>,
    /// Counts changes, so that an answer from before a change is not cached.
    version: u64,
    interfaces: HashMap<(), Arc<[Interface]>>,
    routes: HashMap<(IpAddr, Option<IpAddr>), Route>,
    neighbours: HashMap<(u32, IpAddr), Gid>,
}

impl Default for Kernel {
    fn default() -> Self {
        Self::new(LinkLayer { hardware_type: ARPHRD_INFINIBAND, gid: ipoib_gid, pkey: ipoib_pkey })
    }
}

impl Kernel {
    fn new(layer: LinkLayer) -> Self {
        Self { layer, cache: Mutex::default(), threads: Arc::new(Semaphore::new(MAX_THREADS)) }
    }

    pub(super) async fn interfaces(&self) -> io::Result<Arc<[Interface]>> {
        let layer = self.layer;
        self.cached(|cache| &mut cache.interfaces, (), move || read_interfaces(layer)).await
    }

    pub(super) async fn require_interface(&self) -> Result<Arc<[Interface]>, String> {
        match self.interfaces().await {
            Ok(found) if found.is_empty() => Err("this node has no IPoIB interface".into()),
            found => found.map_err(|error| format!("the kernel cannot be asked: {error}")),
        }
    }

    pub(super) async fn route(&self, to: IpAddr, from: Option<IpAddr>) -> Result<Route, String> {
        let interfaces = self.require_interface().await?;
        // The kernel may not have a source address that comes from the address file.
        let is_own = |ip: &IpAddr| interfaces.iter().any(|own| own.addresses.contains(ip));
        let from = from.filter(|from| from.is_ipv4() == to.is_ipv4() && is_own(from));
        let route =
            self.cached(|cache| &mut cache.routes, (to, from), move || route::route(to, from));
        let route = route.await.map_err(|error| format!("{to} is not a neighbour: {error}"))?;
        if !interfaces.iter().any(|interface| interface.index == route.interface) {
            return Err(format!("the route to {to} does not use IPoIB"));
        }
        Ok(route)
    }

    /// A neighbour's GID. If the kernel does not know the neighbour, has it solicited and waits.
    pub(super) async fn gid(&self, to: IpAddr, from: Option<IpAddr>) -> Result<Gid, String> {
        let interfaces = self.require_interface().await?;
        if let Some(own) = interfaces.iter().find(|interface| interface.addresses.contains(&to)) {
            return Ok(own.gid);
        }
        let (route, layer) = (self.route(to, from).await?, self.layer);
        let mut pauses = PAUSES_MS.into_iter();
        loop {
            let read = move || read_neighbour(layer, route, to);
            let found =
                self.cached(|cache| &mut cache.neighbours, (route.interface, to), read).await;
            match (found, pauses.next()) {
                (Ok(gid), _) => return Ok(gid),
                (Err(error), _) if error.kind() != io::ErrorKind::NotFound => {
                    return Err(format!("the kernel cannot be asked for {to}: {error}"));
                }
                (_, Some(pause)) => sleep(Duration::from_millis(pause)).await,
                (_, None) => return Err(format!("{to} does not answer on IPoIB")),
            }
        }
    }

    /// The answer cached in `table`, or else the result of `ask`.
    async fn cached<K: Eq + Hash, V: Clone + Send + 'static>(
        &self,
        table: fn(&mut KernelCache) -> &mut HashMap<K, V>,
        key: K,
        ask: impl FnOnce() -> io::Result<V> + Send + 'static,
    ) -> io::Result<V> {
        if let Some(value) = table(&mut *self.cache()?).get(&key) {
            return Ok(value.clone());
        }
        let permit = self.threads.clone().acquire_owned().await;
        let version = {
            // The ranks of a job ask for the same thing, so another may have cached it meanwhile.
            let mut cache = self.cache()?;
            if let Some(value) = table(&mut cache).get(&key) {
                return Ok(value.clone());
            }
            cache.version
        };
        let (value, _permit) = spawn_blocking(move || (ask(), permit)).await?;
        let (value, mut cache) = (value?, self.cache()?);
        if cache.version == version {
            let table = table(&mut cache);
            if table.len() >= MAX_ENTRIES {
                table.clear();
            }
            table.insert(key, value.clone());
        }
        Ok(value)
    }

    /// The cache, after dropping whatever has changed. It never blocks.
    fn cache(&self) -> io::Result<MutexGuard<'_, KernelCache>> {
        let mut guard = lock(&self.cache);
        let KernelCache { changes, version, interfaces, routes, neighbours } = &mut *guard;
        let changes = match changes {
            Some(changes) => changes,
            None => changes.insert(Changes::subscribe()?),
        };
        changes.drain(|change| {
            *version += 1;
            match change {
                Change::Neighbour { interface, address } => {
                    neighbours.remove(&(interface, address));
                }
                Change::Other => (*interfaces, *routes, *neighbours) = Default::default(),
            }
        });
        Ok(guard)
    }
}

fn read_interfaces(layer: LinkLayer) -> io::Result<Arc<[Interface]>> {
    let (links, addresses) = (route::links(layer.hardware_type)?, route::addresses()?);
    let interfaces = links.into_iter().filter_map(|link| {
        let own = addresses.iter().filter(|(index, _)| *index == link.index);
        Some(Interface {
            index: link.index,
            gid: (layer.gid)(&link.address)?,
            pkey: (layer.pkey)(&link.broadcast)?,
            addresses: own.map(|&(_, address)| address).collect(),
        })
    });
    Ok(interfaces.collect())
}

/// Fails with `NotFound` until the neighbour has answered.
fn read_neighbour(layer: LinkLayer, route: Route, address: IpAddr) -> io::Result<Gid> {
    let neighbour = route::neighbour(route.interface, address)?;
    if neighbour.needs_traffic {
        // Any packet makes the kernel solicit or confirm a neighbour, and this takes no privilege.
        UdpSocket::bind((route.source, 0))?.send_to(&[], (address, DISCARD_PORT))?;
    }
    (layer.gid)(&neighbour.hardware_address).ok_or_else(|| io::ErrorKind::NotFound.into())
}
