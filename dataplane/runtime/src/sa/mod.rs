//! Queries to the InfiniBand subnet administrator (SA), paced and cached per port.
//!
//! [`Sa::start`] finds the node's InfiniBand ports and serves them from a thread of its own. Its
//! handles work from any thread and any async runtime.
//!
//! ```
//! use weft::sa::{Config, Lid, PathQuery, Sa};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let mut config = Config::default();
//! config.simulated_hosts = Some(16);
//! let sa = Sa::start(config)?;
//! let port = sa.port(&"sim0:1".parse()?).ok_or("no such port")?;
//! let path = port.resolve(PathQuery::new("12".parse()?)).await.result?;
//! assert_eq!((path.destination_lid, path.mtu()), (Lid(12), Some(4096)));
//! # Ok(())
//! # }
//! ```

mod attach;
#[cfg(feature = "rdma")]
mod discovery;
mod driver;
#[cfg(feature = "rdma")]
mod events;
mod link;
mod paths;
mod port;
#[cfg(feature = "rdma")]
mod readings;
mod registry;
mod resolve;
mod status;

use std::{
    collections::BTreeMap,
    fmt, io,
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
};

use tokio::sync::oneshot;
pub use weft_protocol::sa::{
    Answer, CacheCounters, CacheSettings, CacheStatus, CachedPath, Counters, Depth, Destination,
    Gid, InvalidAddress, InvalidSetting, Lid, LocalPort, PKey, PathError, PathQuery, PathRecord,
    Requester, RequesterLoad, Resolution, Settings, choose_pkey,
};

use self::registry::Registry;
pub use self::{port::Port, resolve::Resolve, status::PortStatus};
use crate::PortName;

use crate::lock;

/// How to start an [`Sa`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The settings of every port, until [`Sa::configure`] changes them.
    pub settings: Settings,
    /// How every port keeps its paths, until [`Sa::configure_cache`] changes that.
    pub cache: CacheSettings,
    /// How many queries may wait for a credit on each port. The default is 65,536.
    pub queue_limit: usize,
    /// Adds the port `sim0:1`, on an in-process subnet of this many hosts (1 to 49,151). Their
    /// LIDs start at 1, which is the port's own.
    pub simulated_hosts: Option<u16>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            settings: Settings::default(),
            cache: CacheSettings::default(),
            queue_limit: 65_536,
            simulated_hosts: None,
        }
    }
}

/// The node's SA engines, one for each port. They stop when the last clone is dropped.
#[derive(Clone)]
pub struct Sa {
    registry: Arc<Registry>,
    thread: Arc<Thread>,
}

impl Sa {
    /// Opens every InfiniBand port. Having none is not an error: ports may appear later.
    pub fn start(config: Config) -> io::Result<Self> {
        let hosts = 1..=Lid::MAX_UNICAST.0;
        if config.queue_limit == 0 || config.simulated_hosts.is_some_and(|n| !hosts.contains(&n)) {
            let rule = "the SA needs a queue limit from 1, and 1 to 49151 simulated hosts if any";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, rule));
        }
        let (stop, stopped) = oneshot::channel::<()>();
        let (started, outcome) = std::sync::mpsc::sync_channel(1);
        // The runtime is built and dropped on its thread, since the caller may be inside another.
        let thread = thread::Builder::new().name("weft-sa".into()).spawn(move || {
            match Registry::start(&config) {
                Ok((registry, runtime)) => {
                    let _ = started.send(Ok(registry.clone()));
                    let _ = runtime.block_on(stopped);
                    drop(runtime);
                    registry.ports().iter().for_each(Port::stop);
                }
                Err(error) => drop(started.send(Err(error))),
            }
        })?;
        let registry = outcome.recv().map_err(io::Error::other)??;
        Ok(Self { registry, thread: Arc::new(Thread(Mutex::new(Some((stop, thread))))) })
    }

    /// Every port that has been seen, by name, whether or not it is usable now.
    pub fn ports(&self) -> Vec<Port> {
        let (mut ports, filter) = (self.registry.ports(), weft_host::filter::last());
        // The registry keeps a port that has since been ignored.
        ports.retain(|port| filter.allows_port(port.name()));
        ports
    }

    /// The port with this name.
    pub fn port(&self, name: &PortName) -> Option<Port> {
        self.registry.port(name).filter(|_| weft_host::filter::last().allows_port(name))
    }

    /// A usable real port, else any real one: the first by name on the fabric on which the node has
    /// the most working adapters. The simulated port is the default only if there is no real one.
    pub fn default_port(&self) -> Option<Port> {
        let ports = self.ports().into_iter();
        ports.min_by_key(|port| (port.is_simulated(), port.problem().is_some(), port.rank()))
    }

    /// Has the node's list of ports read again soon.
    pub fn rescan(&self) {
        self.registry.rescan.notify_one();
    }

    /// Gives the ports in `exceptions` their settings, and all others `settings`. It applies at
    /// once, and to ports that appear later.
    pub fn configure(&self, settings: Settings, exceptions: BTreeMap<PortName, Settings>) {
        self.registry.configure(settings, exceptions);
    }

    /// Changes how every port keeps its paths. It applies at once, and to ports that appear later.
    pub fn configure_cache(&self, settings: CacheSettings) {
        self.registry.configure_cache(settings);
    }

    /// For health checks: true once the SA's thread has run a task, false if it has stopped.
    pub fn responds(&self) -> impl Future<Output = bool> + Send + use<> {
        let turn = self.spawn(async {});
        async { turn.await.is_ok() }
    }

    /// Ends every query with [`PathError::Stopped`] and closes the ports. It blocks briefly, for
    /// replies that are on their way.
    pub fn stop(&self) {
        self.thread.stop();
    }

    /// Runs a task on the SA's thread, which it must never block.
    pub(crate) fn spawn<F>(&self, task: F) -> tokio::task::JoinHandle<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.registry.runtime.spawn(task)
    }

    /// Until the result is dropped, new sockets are polled by the SA's thread.
    pub(crate) fn enter(&self) -> tokio::runtime::EnterGuard<'_> {
        self.registry.runtime.enter()
    }

    /// Like [`Sa::ports`], for a task on the SA's thread. A clone of `self` there would keep that
    /// thread alive.
    pub(crate) fn port_lister(&self) -> impl Fn() -> Vec<Port> + Send + Sync + use<> {
        let registry = self.registry.clone();
        move || registry.ports()
    }
}

impl fmt::Debug for Sa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sa").field(&self.ports()).finish()
    }
}

struct Thread(Mutex<Option<(oneshot::Sender<()>, JoinHandle<()>)>>);

impl Thread {
    fn stop(&self) {
        if let Some((stop, thread)) = lock(&self.0).take() {
            drop(stop);
            // A panic there has been printed already.
            let _ = thread.join();
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.stop();
    }
}

#[cfg(test)]
#[cfg(feature = "rdma")]
pub(crate) mod roce;
#[cfg(test)]
mod tests;
