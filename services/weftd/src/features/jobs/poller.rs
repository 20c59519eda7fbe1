//! Reads RDMA netlink and `/proc` for the tracker, on a thread of its own, since any read can wait
//! for firmware. The devices' counts and the ports' counters decide what else is read.
//!
//! A node without jobs costs little more than those counts each second, and one without devices
//! only a look at sysfs every 10 s.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io,
    sync::{Arc, atomic::Ordering, mpsc},
    time::{Duration, Instant, SystemTime},
};

use tokio::sync::oneshot;
use weft::PortName;
use weft_host::{
    filter::{self, Filter},
    netlink::resources::{self, Counts, Device, Owner, QueuePair},
    owner::Processes,
    sysfs::Sysfs,
};

use super::{
    Jobs,
    owners::Owners,
    pace::{Backoff, Budget, Listing, Need},
    tracker::{Holding, PortReading, Who},
};

const INTERVAL: Duration = Duration::from_secs(1);
const WITHOUT_DEVICES: Duration = Duration::from_secs(10);
/// Between two rounds, however often callers ask.
const LEAST_INTERVAL: Duration = Duration::from_millis(200);
/// Objects can be replaced without a change in their count.
const RELIST: Duration = Duration::from_secs(10);
const MAX_STALLED_READ: usize = 32;
/// Limit (Jobs): Processes checked per second.
/// Past it: The processes take turns.
const MAX_PROCESSES_READ: usize = 128;
/// As `enum ib_qp_type`. Below it are the subnet's management queue pairs.
const RC: u8 = 2;

/// A caller waits for a round that begins after it has asked.
pub(super) struct Refresh {
    /// Ports and numbers.
    pub(super) queue_pairs: Vec<(String, u32)>,
    pub(super) done: oneshot::Sender<()>,
}

pub(super) struct Poller {
    jobs: Jobs,
    sysfs: Sysfs,
    owners: Owners,
    devices: BTreeMap<Arc<str>, Watched>,
    ports: BTreeMap<String, WatchedPort>,
    next_process: usize,
}

struct Watched {
    name: Arc<str>,
    device: Device,
    has_devx: bool,
    budget: Budget,
    dumps: Backoff,
    /// How many queue pairs it had at the last dump.
    dumped: Option<u64>,
    is_retrying: bool,
    holdings: Listing,
    cm_ids: Listing,
    /// rdma_cm makes a module's queue pairs in its own name, and only their ids name the module.
    modules: HashMap<u32, Who>,
}

#[derive(Default)]
struct WatchedPort {
    counted: Option<Instant>,
    counters: Backoff,
    sets: Backoff,
}

impl Poller {
    pub(super) fn new(jobs: Jobs, sysfs: Sysfs) -> Self {
        let (owners, (devices, ports)) = (Owners::new(sysfs.clone()), Default::default());
        Self { jobs, sysfs, owners, devices, ports, next_process: 0 }
    }

    pub(super) fn run(mut self, requests: mpsc::Receiver<Refresh>) {
        let mut asked: Vec<Refresh> = Vec::new();
        while !self.jobs.context.stopping.is_cancelled() {
            let began = Instant::now();
            self.round(asked.iter().flat_map(|it| it.queue_pairs.clone()).collect());
            for request in asked.drain(..) {
                let _ = request.done.send(());
            }
            let is_idle = self.devices.is_empty() && self.jobs.tracker.lock().is_empty();
            let interval = if is_idle { WITHOUT_DEVICES } else { INTERVAL };
            let wait = interval.saturating_sub(began.elapsed()).max(LEAST_INTERVAL);
            if let Ok(request) = requests.recv_timeout(wait) {
                std::thread::sleep(LEAST_INTERVAL.saturating_sub(began.elapsed()));
                asked.extend([request].into_iter().chain(requests.try_iter()));
            }
        }
    }

    fn round(&mut self, mut wanted: BTreeSet<(String, u32)>) {
        self.owners.expire();
        // A request would load the RDMA module into a kernel that has no use for it.
        let has_none =
            self.devices.is_empty() && Sysfs::default().devices().is_ok_and(|it| it.is_empty());
        let mut problems = Vec::new();
        match if has_none { Ok(Vec::new()) } else { self.list_devices() } {
            Ok(mut all) => {
                let is_known = |it: &Counts| self.devices.contains_key(&*it.device);
                let filter =
                    if all.iter().all(is_known) { filter::last() } else { filter::current() };
                all.retain(|counts| filter.allows(&counts.device));
                self.forget_all_but(&all);
                wanted.extend(self.jobs.tracker.lock().stalled().take(MAX_STALLED_READ));
                let held = self.jobs.tracker.lock().devices();
                let mut unread = 0;
                for counts in &all {
                    let mut device =
                        self.devices.remove(&*counts.device).unwrap_or_else(|| self.watch(counts));
                    let is_held = held.contains(&device.name);
                    self.read_device(&mut device, counts, is_held, &wanted, &filter);
                    unread += counts.queue_pairs.saturating_sub(device.dumped.unwrap_or(0));
                    if device.dumps.is_failing() {
                        problems.push(format!("the queue pairs of {} cannot be read", device.name));
                    }
                    self.devices.insert(device.name.clone(), device);
                }
                self.jobs.unread.store(unread, Ordering::Relaxed);
                self.read_ports();
            }
            Err(error) => problems.push(format!("RDMA netlink cannot be read: {error}")),
        }
        self.read_processes();
        self.jobs.end_round(problems);
    }

    fn watch(&self, counts: &Counts) -> Watched {
        Watched {
            name: counts.device.as_str().into(),
            device: Device(counts.index),
            has_devx: self.sysfs.has_devx(&counts.device),
            budget: Budget::new(Instant::now()),
            dumps: Backoff::default(),
            dumped: None,
            is_retrying: false,
            holdings: Listing::default(),
            cm_ids: Listing::default(),
            modules: HashMap::new(),
        }
    }

    /// Lists the devices, and notes those that have gone. One that is renamed keeps its index.
    ///
    /// A list can skip a device while another is being removed, so it is then read again. Sysfs cannot
    /// confirm a removal, since it keeps the device until its last user has closed it.
    fn list_devices(&self) -> io::Result<Vec<Counts>> {
        let lacks =
            |all: &[Counts], known: &Watched| all.iter().all(|it| it.index != known.device.0);
        let mut all = resources::counts()?;
        if self.devices.values().any(|it| lacks(&all, it)) {
            all = resources::counts()?;
        }
        for gone in self.devices.values().filter(|it| lacks(&all, it)) {
            self.jobs.tracker.lock().see_removal(&gone.name, SystemTime::now());
        }
        Ok(all)
    }

    /// A device that has gone, or is now ignored, has nothing on it.
    fn forget_all_but(&mut self, all: &[Counts]) {
        self.devices
            .retain(|name, it| all.iter().any(|c| *c.device == **name && c.index == it.device.0));
        let (mut tracker, now) = (self.jobs.tracker.lock(), SystemTime::now());
        for name in
            tracker.devices().iter().filter(|&name| all.iter().all(|it| *it.device != **name))
        {
            tracker.see_holdings(name, false, &[], now);
            tracker.see_queue_pairs(name, &[], (now, now));
            tracker.see_cm_ids(name, &[], now);
        }
    }

    fn read_device(
        &mut self,
        watched: &mut Watched,
        counts: &Counts,
        is_held: bool,
        wanted: &BTreeSet<(String, u32)>,
        filter: &Filter,
    ) {
        let (now, name, device) = (Instant::now(), watched.name.clone(), watched.device);
        let allows = |number| filter.allows_port(&PortName { device: name.to_string(), number });
        let mut domains = Domains { device, owners: None };
        if watched.holdings.is_due(counts.contexts + counts.regions, RELIST, now)
            && let Some(holdings) = self.holdings(device, &mut domains)
        {
            self.jobs.tracker.lock().see_holdings(
                &name,
                watched.has_devx,
                &holdings,
                SystemTime::now(),
            );
        }

        // An id changes its state, and gets its queue pair, without a change in any count.
        let interval = if is_held && counts.cm_ids > 0 { Duration::ZERO } else { RELIST };
        let listed = SystemTime::now();
        let ids = watched.cm_ids.is_due(counts.cm_ids, interval, now).then(|| device.cm_ids().ok());
        let ids = ids.flatten().map(|ids| {
            let ids = ids.into_iter().filter(|id| allows(id.port));
            ids.filter_map(|id| Some((self.owners.of(&id.owner)?, id))).collect::<Vec<_>>()
        });
        if let Some(ids) = &ids {
            let of_modules = ids.iter().filter(|(who, _)| matches!(who, Who::Module(_)));
            let modules = of_modules.filter_map(|(who, id)| Some((id.queue_pair?, who.clone())));
            watched.modules = modules.collect();
        }

        let need = match watched.dumped {
            _ if watched.is_retrying => Some(Need::Urgent),
            dumped if dumped != Some(counts.queue_pairs) => Some(Need::Changed),
            _ => is_held.then_some(Need::Routine),
        };
        watched.budget.fill(counts.queue_pairs, now);
        let (began, is_allowed) = (SystemTime::now(), watched.dumps.allows(now));
        if need.is_some_and(|need| is_allowed && watched.budget.dump(counts.queue_pairs, need, now))
        {
            if let Some(all) = watched.dumps.note(device.queue_pairs(), now) {
                let time = SystemTime::now();
                let all =
                    all.into_iter().filter(|qp| qp.kind >= RC && qp.port != 0 && allows(qp.port));
                let all: Vec<_> =
                    all.map(|qp| (self.owner(&qp, watched, &mut domains), qp)).collect();
                self.jobs.tracker.lock().see_queue_pairs(&name, &all, (began, time));
                (watched.dumped, watched.is_retrying) = (Some(counts.queue_pairs), false);
            }
        } else if is_allowed {
            self.read_each(watched, wanted);
        }
        if let Some(ids) = ids {
            self.jobs.tracker.lock().see_cm_ids(&name, &ids, listed);
        }
    }

    fn read_each(&self, watched: &mut Watched, wanted: &BTreeSet<(String, u32)>) {
        for (port, number) in wanted {
            let Ok(port) = port.parse::<PortName>() else { continue };
            if *port.device != *watched.name || !watched.budget.query() {
                continue;
            }
            let began = SystemTime::now();
            let (read, now) = (watched.device.queue_pair(port.number, *number), SystemTime::now());
            let mut tracker = self.jobs.tracker.lock();
            match read {
                Ok(Some(qp)) => tracker.see_queue_pair(&watched.name, None, &qp, (began, now)),
                Ok(None) => tracker.miss_queue_pair(&(watched.name.clone(), *number), now),
                Err(_) => return,
            }
        }
    }

    fn owner(&mut self, qp: &QueuePair, watched: &Watched, domains: &mut Domains) -> Option<Who> {
        match &qp.owner {
            Owner::Module(_) if qp.kind != RC => None,
            Owner::Module(_) => {
                watched.modules.get(&qp.number).cloned().or_else(|| self.owners.of(&qp.owner))
            }
            owner => self.owners.of(domains.resolve(owner, qp.domain)),
        }
    }

    fn holdings(&mut self, device: Device, domains: &mut Domains) -> Option<Vec<(Who, Holding)>> {
        let mut held: HashMap<Owner, Holding> = HashMap::new();
        // An older kernel lists no contexts.
        for context in device.contexts().unwrap_or_default() {
            held.entry(context.owner).or_default().contexts += 1;
        }
        for region in device.regions().ok()? {
            let holding =
                held.entry(domains.resolve(&region.owner, region.domain).clone()).or_default();
            holding.regions += 1;
            holding.region_bytes = holding.region_bytes.saturating_add(region.bytes);
        }
        // A module registers regions for as long as it is loaded.
        let of_threads = held.into_iter().filter(|(owner, _)| matches!(owner, Owner::Thread(_)));
        Some(of_threads.filter_map(|(owner, it)| Some((self.owners.of(&owner)?, it))).collect())
    }

    fn read_ports(&mut self) {
        let ports = self.jobs.tracker.lock().ports(SystemTime::now());
        self.ports.retain(|name, port| ports.contains(name) || port.counters.is_failing());
        for name in ports {
            let Ok(port) = name.parse::<PortName>() else { continue };
            let Some(device) = self.devices.get_mut(&*port.device) else { continue };
            let (watched, now) = (self.ports.entry(name.clone()).or_default(), Instant::now());
            let mut reading =
                PortReading { is_active: self.sysfs.is_active(&port), ..Default::default() };
            // The rules count readings, so a caller's extra round must not add one.
            let is_due = watched.counted.is_none_or(|last| now - last > INTERVAL - LEAST_INTERVAL);
            let is_first = watched.counted.is_none();
            if is_due && watched.counters.allows(now) {
                reading.counters = watched.counters.note(device.device.counters(port.number), now);
                watched.counted = Some(now);
            }
            reading.is_refused = watched.counters.is_failing();
            let has_risen = self.jobs.tracker.lock().see_port(&name, &reading, SystemTime::now());
            device.is_retrying |= has_risen;
            if (has_risen || is_first)
                && watched.sets.allows(now)
                && let Some(sets) = watched.sets.note(device.device.counter_sets(port.number), now)
            {
                sets.iter().for_each(|_| _ = device.budget.query());
                self.jobs.tracker.lock().see_counter_sets(&name, &sets, SystemTime::now());
            }
        }
    }

    fn read_processes(&mut self) {
        let (all, files) = (self.jobs.tracker.lock().processes(), Processes::default());
        let turn = all.iter().cycle().skip(self.next_process % all.len().max(1));
        for &process in turn.take(all.len().min(MAX_PROCESSES_READ)) {
            if let Ok(mut stat) = files.stat(process.0) {
                stat.iter_mut().for_each(|it| it.is_stopped |= files.is_frozen(process.0));
                self.jobs.tracker.lock().see_process(process, stat.as_ref(), SystemTime::now());
            }
        }
        self.next_process = self.next_process.wrapping_add(MAX_PROCESSES_READ);
        let unnamed = self.jobs.tracker.lock().unnamed_containers(SystemTime::now());
        for container in unnamed {
            if let Some(pod) = files.pod_name(&container) {
                self.jobs.tracker.lock().name_pod(&container, &pod, SystemTime::now());
            }
        }
    }
}

/// The kernel names no owner once the thread that made an object has ended, as NCCL's threads do.
/// The object's protection domain, or that domain's context, may still have one.
struct Domains {
    device: Device,
    /// Read at the first need.
    owners: Option<HashMap<u32, Owner>>,
}

impl Domains {
    fn resolve<'a>(&'a mut self, owner: &'a Owner, domain: Option<u32>) -> &'a Owner {
        let (Owner::Hidden, Some(domain)) = (owner, domain) else { return owner };
        let owners = self.owners.get_or_insert_with(|| {
            let contexts = self.device.contexts().unwrap_or_default().into_iter();
            let contexts: HashMap<_, _> = contexts.map(|it| (Some(it.number), it.owner)).collect();
            let owner = |it: resources::Domain| match it.owner {
                Owner::Hidden => {
                    (it.number, contexts.get(&it.context).cloned().unwrap_or_default())
                }
                owner => (it.number, owner),
            };
            self.device.domains().unwrap_or_default().into_iter().map(owner).collect()
        });
        owners.get(&domain).unwrap_or(owner)
    }
}
