//! Joins the engine to its rails, its sockets and its callers, in each of the worker's turns.

use std::{
    io::{self, ErrorKind},
    mem,
    net::SocketAddr,
    rc::Rc,
    sync::Arc,
    time::Instant,
};

use foldhash::HashMap;
use tokio::sync::{Notify, oneshot};
use weft_protocol::ud::{self, Engine, PingId, Rail, SendId};

use super::{
    Config, Delivery, Event, FIRST_STREAM_TOKEN, FIRST_UDP_TOKEN, Failure, MeshConfig, Pong,
    RailName, RailStatus, Route, SendFailure, VERBS_TOKEN,
    interfaces::Interfaces,
    mesh::Mesh,
    storage::Writer,
    streams::StreamSockets,
    udp::{CALLS, UdpRail},
    verbs::VerbsRails,
};
use crate::{
    BindError, Error, PortName, Transport, error::BindProblem, event::Publisher, transport::Context,
};

/// The name of the node at an address.
type Identified = Result<Arc<str>, Failure>;

/// With port 0, the TCP port that the system picks may be taken on UDP.
const BIND_ATTEMPTS: usize = 64;

pub(crate) struct Driver {
    context: Rc<Context>,
    pub(super) config: Config,
    pub(super) engine: Engine,
    pub(super) streams: StreamSockets,
    udp: UdpRail,
    interfaces: Interfaces,
    pub(super) mesh: Option<Mesh>,
    verbs: VerbsRails,
    verbs_has_work: bool,
    /// Whether callers may have queued something to send, or were woken and may be about to.
    pub(super) needs_flush: bool,
    /// Messages that have come since the last flush.
    arrivals: usize,
    /// Readiness that has come since the last turn, by token.
    ready: Vec<u64>,
    pub(super) sends: HashMap<SendId, oneshot::Sender<Result<Delivery, SendFailure>>>,
    pub(super) meetings: Vec<(SocketAddr, oneshot::Sender<Identified>)>,
    pub(super) pings: HashMap<PingId, oneshot::Sender<Result<Pong, Failure>>>,
    /// Receivers that wait, by channel and tag. An entry goes with its last receiver.
    pub(super) receivers: HashMap<(u32, Option<u64>), Rc<Notify>>,
    pub(super) writer: Writer,
    /// Signalled after each turn once `stop` has been called.
    pub(super) stopping: Option<Rc<Notify>>,
    pub(super) has_stopped: bool,
    pub(super) events: Publisher<Event>,
}

impl Driver {
    pub(super) fn start(context: Rc<Context>, config: &Config) -> Result<Self, Error> {
        config.validate()?;
        let (streams, udp) = bind(&context, config).map_err(|error| {
            let BindProblem { kind, detail } = error.into();
            BindError {
                kind,
                transport: Transport::Sockets,
                address: config.listen.clone(),
                detail,
            }
        })?;
        let (mut seed, epoch) = ([0; 32], getrandom::u64().map_err(io::Error::other)?);
        getrandom::fill(&mut seed).map_err(io::Error::other)?;
        let mut config = config.clone();
        if config.listen.ip().is_loopback() {
            config.ports.get_or_insert_default();
        }
        let now = Instant::now();
        let mut driver = Self {
            engine: Engine::new(
                now,
                config.for_engine(epoch, streams.address()),
                config.keys.clone(),
                seed,
            ),
            interfaces: Interfaces::new(&config.probe_interfaces),
            mesh: None,
            verbs: VerbsRails::new(context.clone(), &config),
            context,
            config,
            streams,
            udp,
            verbs_has_work: false,
            needs_flush: false,
            arrivals: 0,
            ready: Vec::new(),
            sends: HashMap::default(),
            meetings: Vec::new(),
            pings: HashMap::default(),
            receivers: HashMap::default(),
            writer: Writer::default(),
            stopping: None,
            has_stopped: false,
            events: Publisher::new(),
        };
        driver.verbs.take_change();
        driver.interfaces.refresh(&driver.context.registry, driver.streams.address());
        driver.apply_rails(now);
        Ok(driver)
    }

    /// Whether only loopback addresses may be talked to.
    pub(super) fn needs_loopback(&self) -> bool {
        self.engine.keys().is_empty() && !self.config.allow_unauthenticated
    }

    pub(super) fn set_mesh(&mut self, now: Instant, config: Option<MeshConfig>) -> io::Result<()> {
        match (&config, &self.mesh) {
            (Some(_), None) => self.mesh = Some(Mesh::start(self.streams.address())?),
            (Some(_), Some(_)) => {}
            (None, _) => self.mesh = None,
        }
        self.interfaces.refresh(&self.context.registry, self.streams.address());
        self.apply_rails(now);
        self.engine.set_mesh(now, config);
        Ok(())
    }

    pub(crate) fn handle_ready(&mut self, token: u64) {
        self.ready.push(token);
    }

    /// Sends what callers have posted since the last turn, and says whether there was any traffic.
    pub(crate) fn flush(&mut self) -> bool {
        self.arrivals = 0;
        mem::take(&mut self.needs_flush) && {
            self.writer.wake_if_due(&self.engine);
            self.transmit(Instant::now())
        }
    }

    /// Called when a send is awaited. The first send after a single arrival is most likely its
    /// reply, with nothing to batch it with, so it is transmitted at once.
    pub(super) fn flush_reply(&mut self) {
        if mem::take(&mut self.arrivals) == 1 {
            self.transmit_datagrams(Instant::now());
        }
    }

    /// Does a bounded amount of work, and says whether there was traffic other than probes. `is_idle`
    /// says that the worker has no other work.
    pub(crate) fn turn(&mut self, now: Instant, is_idle: bool) -> bool {
        for token in self.ready.drain(..) {
            match token {
                VERBS_TOKEN => self.verbs.handle_ready(),
                FIRST_UDP_TOKEN..FIRST_STREAM_TOKEN => {
                    self.udp.handle_ready(token);
                    self.interfaces.handle_ready(token);
                }
                _ => self.streams.handle_ready(now, token),
            }
        }
        let mut active = self.verbs.poll(now, &mut self.engine);
        active |= self.interfaces.receive(now, &mut self.engine);
        active |= self.streams.serve(now, &mut self.engine);
        if self.verbs.take_change() {
            self.apply_rails(now);
            self.events.publish(|| Event::RailsChanged(self.rails().into()));
        }
        let is_due = |engine: &Engine| engine.poll_timeout().is_some_and(|time| time <= now);
        // An idle read takes only one datagram. When a timer is due, the acknowledgement that it
        // waits for may be further back.
        let is_idle = is_idle && !active && !is_due(&self.engine);
        active |= self.udp.receive(now, &mut self.engine, is_idle);
        // Reading may have taken long. Round trips are timed from here, and so is a session's end.
        let now = || if active { Instant::now() } else { now };
        if is_due(&self.engine) {
            if let Some(mesh) = &self.mesh {
                let needs_loopback = self.needs_loopback();
                mesh.deliver_lookups(&mut self.engine, needs_loopback);
            }
            self.engine.handle_timeout(now());
        }
        self.deliver_events();
        // After an arrival the receivers run first, so that a reply and the confirmation share a
        // packet.
        if !self.needs_flush {
            self.transmit(now());
        }
        self.engine.take_has_traffic() || self.needs_flush
    }

    fn transmit(&mut self, now: Instant) -> bool {
        let mut active = self.transmit_datagrams(now);
        active |= self.interfaces.transmit(now, &self.context.registry, &mut self.engine);
        active |= self.streams.run_commands(now, &mut self.engine);
        self.deliver_events();
        self.stopping.iter().for_each(|turned| turned.notify_waiters());
        active
    }

    fn transmit_datagrams(&mut self, now: Instant) -> bool {
        self.verbs_has_work = self.verbs.transmit(now, &mut self.engine);
        self.udp.transmit(now, &self.context.registry, &mut self.engine, CALLS)
            || self.verbs_has_work
    }

    pub(crate) fn prepare_to_sleep(&mut self) -> bool {
        !(self.needs_flush || self.verbs_has_work || self.streams.has_work())
            && self.udp.prepare_to_sleep(&self.engine)
            && self.interfaces.prepare_to_sleep(&self.engine)
            && self.verbs.prepare_to_sleep()
    }

    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        let deadlines =
            [self.engine.poll_timeout(), self.verbs.poll_timeout(), self.streams.poll_timeout()];
        deadlines.into_iter().flatten().min()
    }

    pub(super) fn has_transmit(&self) -> bool {
        self.usable_rails().any(|rail| self.engine.has_transmit(rail.id))
    }

    pub(super) fn rails(&self) -> Vec<RailStatus> {
        let route =
            |port: Option<PortName>| port.map_or(Route::Udp, |port| Route::Verbs(port.into()));
        let usable = self.usable_rails().map(|Rail { port, address, mtu, .. }| RailStatus {
            route: route(port),
            address: address.to_string(),
            mtu,
            problem: None,
        });
        let unusable = self.verbs.problems().into_iter().map(|(port, problem)| RailStatus {
            route: route(Some(port)),
            address: String::new(),
            mtu: 0,
            problem: Some(problem),
        });
        usable.chain(unusable).collect()
    }

    pub(super) fn probe_class(&self, rail: &RailName) -> u8 {
        match rail {
            RailName::Verbs(port) => self.verbs.probe_class(Some(port)).unwrap_or(0),
            _ => self.udp.probe_class,
        }
    }

    pub(super) fn wake_receivers(&self, channel: u32, tag: u64) {
        let waiting =
            [Some(tag), None].into_iter().filter_map(|tag| self.receivers.get(&(channel, tag)));
        waiting.for_each(|receivers| receivers.notify_waiters());
    }

    pub(super) fn deliver_events(&mut self) {
        while let Some(event) = self.engine.poll_event() {
            match event {
                // A caller that has gone needs no answer.
                ud::Event::Sent { id, result } => {
                    drop(self.sends.remove(&id).map(|caller| caller.send(result)))
                }
                ud::Event::Identified { address, result } => {
                    for (_, caller) in self.meetings.extract_if(.., |it| it.0 == address) {
                        drop(caller.send(result.clone()));
                    }
                }
                ud::Event::Pinged { id, result } => {
                    drop(self.pings.remove(&id).map(|caller| caller.send(result)))
                }
                ud::Event::Arrived { channel, tag } => {
                    (self.needs_flush, self.arrivals) = (true, self.arrivals + 1);
                    self.wake_receivers(channel, tag);
                }
                ud::Event::NoRoom { origin, channel } => {
                    self.events.publish(|| Event::NoRoom { origin, channel })
                }
                ud::Event::NameConflict(conflict) => {
                    self.events.publish(|| Event::NameConflict(conflict))
                }
                ud::Event::Peer { name, change } => {
                    self.events.publish(|| Event::Peer { name, change })
                }
                ud::Event::Refused { caller, refusal } => {
                    self.events.publish(|| Event::Refused { caller: caller.into(), refusal })
                }
                ud::Event::Silent { rail, address } => self.verbs.handle_silence(rail, address),
                ud::Event::LookUp(target) => {
                    if let Some(mesh) = &self.mesh {
                        mesh.look_up(target, &mut self.engine);
                    }
                }
                ud::Event::Probed { rail, round_trip } => {
                    self.mesh.iter_mut().for_each(|mesh| mesh.record(rail, round_trip));
                }
            }
        }
    }

    fn usable_rails(&self) -> impl Iterator<Item = Rail> {
        self.verbs.rails().into_iter().chain([self.udp.rail()])
    }

    /// Peers are told a single receive window, so it is that of the preferred rails.
    fn apply_rails(&mut self, now: Instant) {
        self.engine
            .set_receive_window(self.verbs.receive_window().unwrap_or(self.udp.receive_window()));
        let class = self.config.probe_traffic_class.or_else(|| self.verbs.probe_class(None));
        self.udp.probe_class = class.unwrap_or(0);
        self.interfaces.set_probe_class(self.udp.probe_class);
        let is_free = |rail: &Rail| self.usable_rails().all(|other| other.id != rail.id);
        let rails = self.usable_rails().chain(self.interfaces.rails().filter(is_free)).collect();
        self.engine.set_rails(now, rails);
        let ports = self.verbs.faults().into_iter();
        let ports = ports.map(|(port, problem)| (RailName::Verbs(port), problem));
        self.engine.set_unusable_rails(ports.chain(self.interfaces.problems()).collect());
    }
}

fn bind(context: &Rc<Context>, config: &Config) -> io::Result<(StreamSockets, UdpRail)> {
    let address: SocketAddr = config.listen.resolve()?;
    let mut attempts = if address.port() == 0 { BIND_ATTEMPTS } else { 1 };
    loop {
        let streams = StreamSockets::bind(context.clone(), address)?;
        attempts -= 1;
        match UdpRail::bind(&context.registry, streams.address(), config.udp_mtu) {
            Err(error) if error.kind() == ErrorKind::AddrInUse && attempts > 0 => {}
            udp => return Ok((streams, udp?)),
        }
    }
}
