//! Rails over verbs: one UD queue pair on each active port.
//!
//! ```text
//! watch ─ scans ─▶ VerbsRails ─▶ rail ─▶ neighbours ─ lookups ─▶ resolver
//! ```
//!
//! Anything that can block runs off the worker, in `watch` and `resolver`, which wake it when they
//! have a result. Only opening a rail blocks the worker.

mod addressing;
mod neighbours;
mod partitions;
mod rail;
mod resolver;
#[cfg(test)]
mod roce;
mod scan;
mod waker;
mod watch;

use std::{
    collections::BTreeMap,
    io, mem,
    os::fd::{AsRawFd, RawFd},
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use mio::{Interest, unix::SourceFd};
use weft_protocol::ud::{self, Engine, MAX_RAILS, RailAddress, RailId};

use self::{
    addressing::Network,
    rail::{RECEIVES, Rail},
    scan::{PortInfo, PortScan, PortScanner},
    waker::FdWaker,
    watch::Watch,
};
use super::{Config, VERBS_TOKEN};
use crate::{
    PortName, sa,
    transport::{Context, Token},
};

/// The wait before a failed port is opened again. It doubles, and resets once a rail has worked for
/// `MAX_RETRY`.
const MIN_RETRY: Duration = Duration::from_millis(100);
const MAX_RETRY: Duration = Duration::from_secs(30);

/// A port that looks usable.
struct PortState {
    info: PortInfo,
    rail: Result<Rail, String>,
    /// When it was last opened, or failed.
    since: Instant,
    retry: Duration,
}

impl PortState {
    fn next_try(&self) -> Option<Instant> {
        self.rail.is_err().then(|| self.since + self.retry)
    }

    fn fail(&mut self, now: Instant, problem: String) {
        let had_lasted = self.rail.is_ok() && now >= self.since + MAX_RETRY;
        let retry =
            if had_lasted { MIN_RETRY } else { (2 * self.retry).clamp(MIN_RETRY, MAX_RETRY) };
        (self.rail, self.since, self.retry) = (Err(problem), now, retry);
    }
}

pub(super) struct VerbsRails {
    context: Rc<Context>,
    /// `None` if no port is wanted, or the watching thread could not start.
    watch: Option<(Watch, Arc<FdWaker>)>,
    ports: BTreeMap<PortName, Result<PortState, String>>,
    ids: BTreeMap<PortName, RailId>,
    /// The rail ids above this many are those of the mesh's interfaces.
    max_ports: usize,
    was_woken: bool,
    has_changed: bool,
    /// Whether the settings name ports, or one has been open.
    expects_rdma: bool,
}

impl VerbsRails {
    pub(super) fn new(context: Rc<Context>, config: &Config) -> Self {
        let (watch, ports, ids) = Default::default();
        let (was_woken, has_changed, expects_rdma) = (false, false, config.ports.is_some());
        let max_ports = MAX_RAILS - 1 - config.probe_interfaces.len();
        let mut rails =
            Self { context, watch, ports, ids, max_ports, was_woken, has_changed, expects_rdma };
        if config.ports.as_ref().is_some_and(Vec::is_empty) {
            return rails;
        }
        let mut scanner = PortScanner::new(config);
        scanner.notice_changes();
        let mut scan = scanner.scan().unwrap_or_default();
        let watch = FdWaker::new().map(Arc::new).and_then(|waker| {
            rails.register(waker.as_raw_fd())?;
            Ok((Watch::start(scanner, waker.clone())?, waker))
        });
        match watch {
            Ok(watch) => rails.watch = Some(watch),
            Err(error) => {
                scan.values_mut()
                    .for_each(|it| *it = Err(format!("it cannot be watched: {error}")));
            }
        }
        rails.apply_scan(Instant::now(), scan);
        rails.open_due(Instant::now());
        rails
    }

    /// The open rails, the best first.
    pub(super) fn rails(&self) -> Vec<ud::Rail> {
        let mut open: Vec<_> = self.open_rails().collect();
        open.sort_by_key(|(_, info, _)| info.reach);
        let describe = |(name, info, rail): (&PortName, &PortInfo, &Rail)| ud::Rail {
            id: rail.id,
            port: Some(name.clone()),
            address: rail.address,
            mtu: info.mtu,
        };
        open.into_iter().map(describe).collect()
    }

    pub(super) fn problems(&self) -> Vec<(PortName, String)> {
        let problems = self.ports.iter().filter_map(|(name, port)| {
            let problem = port.as_ref().and_then(|state| state.rail.as_ref()).err()?;
            Some((name.clone(), problem.clone()))
        });
        problems.collect()
    }

    /// The problems that the mesh reports. A container may see devices that it was not given. Those
    /// are no fault, and must not keep it from probing over UDP.
    pub(super) fn faults(&self) -> Vec<(PortName, String)> {
        let mut problems = self.problems();
        problems.retain(|(_, problem)| self.expects_rdma || !scan::is_unsupported(problem));
        problems
    }

    /// The traffic class of this port's probes, or of the first open port's.
    pub(super) fn probe_class(&self, port: Option<&PortName>) -> Option<u8> {
        let found = self.open_rails().find(|(name, ..)| port.is_none_or(|port| port == *name));
        found.map(|(_, info, _)| info.probe_class)
    }

    pub(super) fn handle_ready(&mut self) {
        self.was_woken |= self.watch.as_ref().is_some_and(|(_, waker)| waker.clear());
        self.open_rails_mut().for_each(Rail::handle_ready);
    }

    pub(super) fn poll(&mut self, now: Instant, engine: &mut Engine) -> bool {
        if mem::take(&mut self.was_woken) {
            if let Some(scan) = self.watch.as_ref().and_then(|(watch, _)| watch.take_scan()) {
                self.apply_scan(now, scan);
            }
            self.open_rails_mut().for_each(|rail| rail.handle_lookups(now));
        }
        if self.poll_timeout().is_some_and(|due| due <= now) {
            self.open_due(now);
        }
        self.drive(now, |rail| rail.poll(now, engine))
    }

    pub(super) fn take_change(&mut self) -> bool {
        mem::take(&mut self.has_changed)
    }

    pub(super) fn transmit(&mut self, now: Instant, engine: &mut Engine) -> bool {
        self.drive(now, |rail| rail.transmit(now, engine))
    }

    /// The cause may be at either end, so both the peer's address and the local ports are checked
    /// again.
    pub(super) fn handle_silence(&mut self, id: RailId, address: RailAddress) {
        let Some(rail) = self.open_rails_mut().find(|rail| rail.id == id) else { return };
        rail.handle_silence(Instant::now(), address);
        self.watch.iter().for_each(|(watch, _)| watch.rescan());
    }

    pub(super) fn prepare_to_sleep(&mut self) -> bool {
        let is_settled = !self.was_woken && !self.has_changed;
        self.open_rails_mut()
            .fold(is_settled, |may_sleep, rail| rail.prepare_to_sleep() & may_sleep)
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.ports.values().flatten().filter_map(PortState::next_try).min()
    }

    pub(super) fn receive_window(&self) -> Option<u32> {
        self.open_rails().map(|(_, info, _)| RECEIVES as u32 * u32::from(info.mtu)).min()
    }

    fn open_rails(&self) -> impl Iterator<Item = (&PortName, &PortInfo, &Rail)> {
        self.ports.iter().filter_map(|(name, port)| {
            let state = port.as_ref().ok()?;
            Some((name, &state.info, state.rail.as_ref().ok()?))
        })
    }

    fn open_rails_mut(&mut self) -> impl Iterator<Item = &mut Rail> {
        self.ports.values_mut().flatten().flat_map(|state| &mut state.rail)
    }

    /// Calls `step` on each rail, and closes any that fails. True if any call returned true.
    fn drive(
        &mut self,
        now: Instant,
        mut step: impl FnMut(&mut Rail) -> Result<bool, String>,
    ) -> bool {
        let mut any = false;
        for state in self.ports.values_mut().flatten() {
            match state.rail.as_mut().map_or(Ok(false), &mut step) {
                Ok(outcome) => any |= outcome,
                Err(problem) => {
                    state.fail(now, problem);
                    self.has_changed = true;
                }
            }
        }
        any
    }

    /// Keeps the rails whose ports have not changed, and closes the rest.
    fn apply_scan(&mut self, now: Instant, scan: PortScan) {
        let mut before = mem::take(&mut self.ports);
        for (name, info) in scan {
            let old = before.remove(&name).and_then(Result::ok);
            let state = info.map(|info| match old {
                Some(state) if state.info == info => state,
                _ => {
                    PortState { info, rail: Err(String::new()), since: now, retry: Duration::ZERO }
                }
            });
            self.ports.insert(name, state);
        }
        self.has_changed = true;
    }

    fn open_due(&mut self, now: Instant) {
        let due = self.ports.iter().filter_map(|(name, port)| {
            let state =
                port.as_ref().ok().filter(|it| it.next_try().is_some_and(|due| due <= now))?;
            Some((name.clone(), state.info.clone()))
        });
        // The best ports open first, in case there is not enough locked memory for all.
        let mut due: Vec<_> = due.collect();
        due.sort_by_key(|(_, info)| info.reach);
        for (name, info) in due {
            let opened = self.open(&name, &info);
            let Some(Ok(state)) = self.ports.get_mut(&name) else { continue };
            self.has_changed |= state.rail.as_ref().err() != opened.as_ref().err();
            self.expects_rdma |= opened.is_ok();
            match opened {
                Ok(rail) => (state.rail, state.since) = (Ok(rail), now),
                Err(problem) => state.fail(now, problem),
            }
        }
    }

    fn open(&mut self, name: &PortName, info: &PortInfo) -> Result<Rail, String> {
        let has_sa = matches!(info.source.network, Network::InfiniBand { .. });
        let paths = has_sa.then(|| self.paths(name)).transpose()?;
        let id = self.id_of(name).ok_or(format!("a node uses at most {} ports", self.max_ports))?;
        let (_, waker) = self.watch.as_ref().ok_or("it is not watched")?;
        let rail = Rail::open(id, info, paths, waker.clone())?;
        self.register(rail.completions().as_raw_fd()).map_err(|error| error.to_string())?;
        Ok(rail)
    }

    fn paths(&self, name: &PortName) -> Result<sa::Port, String> {
        let unusable = |why| format!("peers' LIDs cannot be looked up: {why}");
        let sa = self.context.sa.as_ref().ok_or_else(|| unusable("the worker has no SA".into()))?;
        let port =
            sa.port(name).ok_or_else(|| unusable("libibumad does not list the port".into()))?;
        port.problem().map_or(Ok(port), |problem: String| Err(unusable(problem)))
    }

    /// A port keeps its rail id even while it is absent, until the ids run out.
    fn id_of(&mut self, name: &PortName) -> Option<RailId> {
        if !self.ids.contains_key(name) {
            if self.ids.len() == self.max_ports {
                self.ids.retain(|name, _| self.ports.get(name).is_some_and(Result::is_ok));
            }
            let mut ids = (1..=self.max_ports as u8).map(RailId);
            let free = ids.find(|id| self.ids.values().all(|taken| taken != id))?;
            self.ids.insert(name.clone(), free);
        }
        self.ids.get(name).copied()
    }

    fn register(&self, descriptor: RawFd) -> io::Result<()> {
        let token = Token::Messaging(VERBS_TOKEN).into();
        self.context.registry.register(&mut SourceFd(&descriptor), token, Interest::READABLE)
    }
}
