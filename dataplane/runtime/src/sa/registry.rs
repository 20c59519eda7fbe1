use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, Mutex},
};

use tokio::{
    runtime::{self, Runtime},
    sync::Notify,
};
use weft_protocol::sa::{CacheSettings, Settings};

use super::{Config, Port, attach::ScanResult, driver, link::simulated, lock};
use crate::PortName;

/// The ports that have been seen. None is ever removed, so handles and counters stay valid.
pub(super) struct Registry {
    state: Mutex<State>,
    queue_limit: usize,
    pub runtime: runtime::Handle,
    /// Requests a scan, when an event or a failure suggests that a port has changed.
    pub rescan: Arc<Notify>,
}

#[derive(Default)]
struct State {
    ports: BTreeMap<PortName, Port>,
    settings: Settings,
    exceptions: BTreeMap<PortName, Settings>,
    cache: CacheSettings,
}

impl State {
    fn settings_of(&self, name: &PortName) -> Settings {
        self.exceptions.get(name).copied().unwrap_or(self.settings)
    }
}

impl Registry {
    /// Opens the ports. They work for as long as the runtime is run.
    pub(super) fn start(config: &Config) -> io::Result<(Arc<Self>, Runtime)> {
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .thread_name("weft-sa-scan")
            .build()?;
        let state = State { settings: config.settings, cache: config.cache, ..State::default() };
        let registry = Arc::new(Self {
            state: Mutex::new(state),
            queue_limit: config.queue_limit,
            runtime: runtime.handle().clone(),
            rescan: Arc::default(),
        });
        if let Some(hosts) = config.simulated_hosts {
            let port = registry.port_or_add(PortName { device: "sim0".into(), number: 1 }, true);
            port.attach(ScanResult::new(simulated::attachment()), |sink| {
                simulated::open(hosts, sink).map_err(|error| error.to_string())
            });
        }
        #[cfg(feature = "rdma")]
        {
            let mut scanner = super::discovery::Scanner::new(registry.clone());
            scanner.scan();
            runtime.spawn(scanner.keep_scanning());
        }
        Ok((registry, runtime))
    }

    pub(super) fn ports(&self) -> Vec<Port> {
        lock(&self.state).ports.values().cloned().collect()
    }

    pub(super) fn port(&self, name: &PortName) -> Option<Port> {
        lock(&self.state).ports.get(name).cloned()
    }

    pub(super) fn port_or_add(&self, name: PortName, simulated: bool) -> Port {
        let mut state = lock(&self.state);
        let (settings, cache) = (state.settings_of(&name), state.cache);
        let port = state.ports.entry(name.clone()).or_insert_with(|| {
            let port =
                Port::new(name, simulated, settings, cache, self.queue_limit, self.rescan.clone());
            self.runtime.spawn(driver::run(port.clone()));
            port
        });
        port.clone()
    }

    pub(super) fn configure(&self, settings: Settings, exceptions: BTreeMap<PortName, Settings>) {
        let mut state = lock(&self.state);
        (state.settings, state.exceptions) = (settings, exceptions);
        for (name, port) in &state.ports {
            port.update(|port| port.engine.set_settings(state.settings_of(name)));
            port.0.wake.notify_one();
        }
    }

    pub(super) fn configure_cache(&self, settings: CacheSettings) {
        let mut state = lock(&self.state);
        state.cache = settings;
        for port in state.ports.values() {
            port.change_cache(|cache, _| cache.set_settings(settings));
        }
    }
}
