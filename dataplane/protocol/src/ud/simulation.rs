//! Real engines on a seeded network with a clock of its own, for tests.
//!
//! The messaging benchmark includes this file too, so it uses only what the crate makes public.

use std::{
    collections::{BTreeMap, HashMap},
    net::{Ipv4Addr, SocketAddr},
    time::{Duration, Instant},
};

use fastrand::Rng;

use crate::{
    PortName, QpNumber,
    sa::Gid,
    stream::{Command, StreamId},
    ud::{Config, Engine, Event, Keyring, Rail, RailAddress, RailId},
};

pub(crate) const UDP: RailId = RailId(0);

/// What happens to every datagram. Streams have the delay alone.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Link {
    pub(crate) loss: f64,
    pub(crate) duplication: f64,
    pub(crate) delay: Duration,
    /// The most that is added to the delay, which reorders.
    pub(crate) jitter: Duration,
    /// A host takes in one datagram in this time, and drops those that find `queue` waiting.
    pub(crate) service: Duration,
    pub(crate) queue: u32,
}

impl Default for Link {
    fn default() -> Self {
        let (delay, service) = (Duration::from_micros(20), Duration::from_micros(1));
        Self { loss: 0.0, duplication: 0.0, delay, jitter: Duration::ZERO, service, queue: 1024 }
    }
}

/// A datagram on its way.
#[derive(Clone, Debug)]
pub(crate) struct Datagram {
    pub(crate) from: usize,
    pub(crate) to: usize,
    /// The receiver's.
    pub(crate) rail: RailId,
    pub(crate) bytes: Vec<u8>,
}

/// A host's socket: its index, its epoch and the stream.
type Socket = (usize, u64, StreamId);
/// Says whether a datagram passes.
pub(crate) type Filter = Box<dyn FnMut(&Datagram) -> bool>;

enum Arrival {
    Datagram(Datagram),
    Served(Datagram),
    Connect(Socket, SocketAddr),
    Bytes(Socket, Vec<u8>),
    Closed(Socket, Option<&'static str>),
    Timer(usize),
}

/// Its settings apply at its next start.
pub(crate) struct Host {
    pub(crate) config: Config,
    pub(crate) keys: Keyring,
    pub(crate) rails: Vec<Rail>,
    pub(crate) events: Vec<Event>,
    engine: Option<Engine>,
    timer: Option<Instant>,
    busy_until: Instant,
    paused_until: Instant,
    /// How many more datagrams may wait for the pause to end.
    room: usize,
}

pub(crate) struct Network {
    pub(crate) now: Instant,
    pub(crate) rng: Rng,
    pub(crate) link: Link,
    pub(crate) filter: Filter,
    /// A host whose link adds this much to each datagram.
    pub(crate) slow_host: Option<(usize, Duration)>,
    /// Makes new streams fail.
    pub(crate) blocks_streams: bool,
    /// Leaves new streams unanswered.
    pub(crate) drops_dials: bool,
    /// Lets streams reach the addresses of RoCE ports.
    pub(crate) routes_ports: bool,
    pub(crate) hosts: Vec<Host>,
    /// Datagrams that found a host's queue full.
    pub(crate) overflows: u64,
    rails: HashMap<RailAddress, (usize, RailId)>,
    other_ends: BTreeMap<(usize, usize), (Socket, Socket)>,
    arrivals: BTreeMap<(Instant, u64), Arrival>,
    serial: u64,
    buffer: Vec<u8>,
}

/// The name of the host with this index.
pub(crate) fn name(host: usize) -> String {
    format!("node{host:05}")
}

pub(crate) fn address(host: usize) -> SocketAddr {
    (Ipv4Addr::from(0x0a00_0000 + host as u32), 7461).into()
}

impl Network {
    /// Hosts that have yet to start, each with UDP and `ports` RoCE rails, numbered from 1.
    pub(crate) fn new(now: Instant, seed: u64, hosts: usize, ports: u8) -> Self {
        let host = |index| {
            let anywhere = (Ipv4Addr::UNSPECIFIED, address(index).port()).into();
            let roce = (1..=ports).map(|port| {
                let ip = Ipv4Addr::from(u32::from(10 + port) << 24 | index as u32);
                let (gid, qp) = (Gid(ip.to_ipv6_mapped().octets()), QpNumber(17));
                let name = PortName { device: format!("sim{port}"), number: 1 };
                let address = RailAddress::Roce { gid, qp, qkey: 1 };
                Rail { id: RailId(port), port: Some(name), address, mtu: 4096 }
            });
            let udp = Rail { id: UDP, port: None, address: RailAddress::Udp(anywhere), mtu: 1472 };
            let (config, rails) =
                (Config::new(name(index).into(), 0, anywhere), roce.chain([udp]).collect());
            let (keys, events, engine, timer) = Default::default();
            Host {
                config,
                keys,
                rails,
                events,
                engine,
                timer,
                busy_until: now,
                paused_until: now,
                room: 0,
            }
        };
        Self {
            now,
            rng: Rng::with_seed(seed),
            link: Link::default(),
            filter: Box::new(|_| true),
            slow_host: None,
            blocks_streams: false,
            drops_dials: false,
            routes_ports: false,
            hosts: (0..hosts).map(host).collect(),
            overflows: 0,
            rails: HashMap::new(),
            other_ends: BTreeMap::new(),
            arrivals: BTreeMap::new(),
            serial: 0,
            buffer: vec![0; 1 << 16],
        }
    }

    /// Starts a host with a new epoch, after killing it if it runs.
    pub(crate) fn start(&mut self, index: usize) {
        self.kill(index);
        let (host, seed) = (&mut self.hosts[index], std::array::from_fn(|_| self.rng.u8(..)));
        host.config.epoch += 1;
        host.engine = Some(Engine::new(self.now, host.config.clone(), host.keys.clone(), seed));
        self.apply_rails(index);
    }

    /// Gives a running host its `rails`.
    pub(crate) fn apply_rails(&mut self, index: usize) {
        let rails = self.hosts[index].rails.clone();
        self.rails.retain(|_, &mut (host, _)| host != index);
        for rail in &rails {
            let own = if rail.id == UDP { RailAddress::Udp(address(index)) } else { rail.address };
            self.rails.insert(own, (index, rail.id));
        }
        self.call(index, |engine, now| engine.set_rails(now, rails));
    }

    /// Returns its engine, as it was.
    pub(crate) fn kill(&mut self, index: usize) -> Option<Engine> {
        let own = self.other_ends.range((index, 0)..(index + 1, 0));
        own.map(|(_, &(own, _))| own)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|socket| self.close(socket));
        self.hosts[index].engine.take()
    }

    /// Keeps a host's engine from running. Its kernel still takes connections, and `room` datagrams.
    pub(crate) fn pause(&mut self, index: usize, time: Duration, room: usize) {
        (self.hosts[index].paused_until, self.hosts[index].room) = (self.now + time, room);
    }

    /// Resets every stream, and loses the bytes that are on their way.
    pub(crate) fn cut_streams(&mut self) {
        self.arrivals.retain(|_, arrival| !matches!(arrival, Arrival::Bytes(..)));
        for (socket, _) in std::mem::take(&mut self.other_ends).into_values() {
            self.schedule(self.now, Arrival::Closed(socket, Some("Connection reset")));
        }
    }

    /// Makes every open stream carry nothing more, and tells neither end, as a firewall may.
    pub(crate) fn strand_streams(&mut self) {
        self.other_ends.clear();
    }

    pub(crate) fn is_running(&self, index: usize) -> bool {
        self.hosts[index].engine.is_some()
    }

    /// Panics unless the host runs.
    pub(crate) fn engine(&self, index: usize) -> &Engine {
        self.hosts[index].engine.as_ref().expect("the host runs")
    }

    /// Calls a host's engine, and carries out what follows. Panics unless the host runs.
    pub(crate) fn call<R>(
        &mut self,
        index: usize,
        call: impl FnOnce(&mut Engine, Instant) -> R,
    ) -> R {
        let mut engine = self.hosts[index].engine.take().expect("the host runs");
        let result = call(&mut engine, self.now);
        self.drain(index, &mut engine);
        self.hosts[index].engine = Some(engine);
        result
    }

    /// Returns whether `is_done` came to hold within `limit`.
    pub(crate) fn run_until(
        &mut self,
        limit: Duration,
        mut is_done: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        let deadline = self.now + limit;
        while !is_done(self) {
            let Some(next) = self.arrivals.first_entry().filter(|next| next.key().0 <= deadline)
            else {
                self.now = deadline;
                return false;
            };
            let ((time, _), arrival) = next.remove_entry();
            self.now = time;
            self.handle(arrival);
        }
        true
    }

    pub(crate) fn run(&mut self, time: Duration) {
        self.run_until(time, |_| false);
    }

    /// Returns the arrival, unless it must wait for a paused host.
    fn defer(&mut self, arrival: Arrival) -> Option<Arrival> {
        let (Arrival::Served(Datagram { to: index, .. })
        | Arrival::Bytes((index, ..), _)
        | Arrival::Closed((index, ..), _)
        | Arrival::Timer(index)) = arrival
        else {
            return Some(arrival);
        };
        let host = &mut self.hosts[index];
        let until = host.paused_until;
        match arrival {
            _ if until <= self.now => return Some(arrival),
            Arrival::Served(_) => host.room = host.room.checked_sub(1)?,
            Arrival::Timer(_) => host.timer = Some(until),
            _ => {}
        }
        self.schedule(until, arrival);
        None
    }

    fn handle(&mut self, arrival: Arrival) {
        let Some(arrival) = self.defer(arrival) else { return };
        match arrival {
            Arrival::Datagram(datagram) => {
                let host = &mut self.hosts[datagram.to];
                let served = host.busy_until.max(self.now) + self.link.service;
                if served > self.now + self.link.service * self.link.queue {
                    return self.overflows += 1;
                }
                host.busy_until = served;
                self.schedule(served, Arrival::Served(datagram));
            }
            Arrival::Served(Datagram { to, rail, bytes, .. }) if self.is_running(to) => {
                self.call(to, |engine, now| engine.handle_datagram(now, rail, &bytes));
            }
            Arrival::Connect(caller, to) if self.is_live(caller) && !self.drops_dials => {
                self.connect(caller, to)
            }
            Arrival::Bytes(socket, bytes) if self.is_live(socket) => {
                self.call(socket.0, |engine, now| {
                    engine.handle_stream_bytes(now, socket.2, &bytes)
                });
            }
            Arrival::Closed(socket, error) if self.is_live(socket) => {
                self.call(socket.0, |engine, now| {
                    engine.handle_stream_closed(now, socket.2, error)
                });
            }
            Arrival::Timer(index) => {
                let host = &mut self.hosts[index];
                if host.timer.take_if(|timer| *timer == self.now).is_some() && host.engine.is_some()
                {
                    self.call(index, Engine::handle_timeout);
                }
            }
            _ => {}
        }
    }

    fn connect(&mut self, caller: Socket, to: SocketAddr) {
        let SocketAddr::V4(to) = to else { return };
        // A host has an address in the network of each of its ports, and dials from the nearest.
        let (network, index) = (to.ip().octets()[0], (u32::from(*to.ip()) & 0xff_ffff) as usize);
        let from = Ipv4Addr::from(u32::from(network) << 24 | caller.0 as u32);
        if network != 10 && !self.routes_ports {
            return;
        }
        if self.blocks_streams || self.hosts.get(index).is_none_or(|host| host.engine.is_none()) {
            return self.schedule(
                self.now + self.link.delay,
                Arrival::Closed(caller, Some("Connection refused")),
            );
        }
        let stream =
            self.call(index, |engine, now| engine.handle_accept(now, (from, to.port()).into()));
        let answerer = (index, self.hosts[index].config.epoch, stream);
        for (own, other) in [(caller, answerer), (answerer, caller)] {
            self.other_ends.insert((own.0, own.2.slot()), (own, other));
        }
        let Some(mut engine) = self.hosts[caller.0].engine.take() else { return };
        self.write(caller, &mut engine);
        self.hosts[caller.0].engine = Some(engine);
    }

    fn drain(&mut self, index: usize, engine: &mut Engine) {
        let epoch = self.hosts[index].config.epoch;
        while let Some(command) = engine.poll_command(self.now) {
            match command {
                Command::Dial(stream, to) => self.schedule(
                    self.now + self.link.delay,
                    Arrival::Connect((index, epoch, stream), to),
                ),
                Command::Write(stream) => self.write((index, epoch, stream), engine),
                Command::Close(stream) => self.close((index, epoch, stream)),
            }
        }
        for position in 0..self.hosts[index].rails.len() {
            let rail = self.hosts[index].rails[position].id;
            while let Some(transmit) = engine.poll_transmit(self.now, rail, &mut self.buffer, 8) {
                let Some(&(to, rail)) = self.rails.get(&transmit.destination) else { continue };
                let packets =
                    self.buffer[..transmit.length].chunks(transmit.segment).map(<[u8]>::to_vec);
                for bytes in packets.collect::<Vec<_>>() {
                    self.launch(Datagram { from: index, to, rail, bytes });
                }
            }
        }
        let host = &mut self.hosts[index];
        host.events.extend(std::iter::from_fn(|| engine.poll_event()));
        // A timer that is due already still lets the clock move, so that a spin would end a run.
        let next = engine.poll_timeout().map(|time| time.max(self.now + Duration::from_micros(1)));
        if let Some(next) = next.filter(|&next| host.timer.is_none_or(|timer| next < timer)) {
            host.timer = Some(next);
            self.schedule(next, Arrival::Timer(index));
        }
    }

    fn launch(&mut self, datagram: Datagram) {
        if (self.filter)(&datagram) && self.rng.f64() >= self.link.loss {
            let copy = (self.rng.f64() < self.link.duplication).then(|| datagram.clone());
            for datagram in copy.into_iter().chain([datagram]) {
                let delay = self.link.delay + self.link.jitter.mul_f64(self.rng.f64());
                let slow = self.slow_host.filter(|it| [datagram.from, datagram.to].contains(&it.0));
                let delay = delay + slow.map_or(Duration::ZERO, |(_, added)| added);
                self.schedule(self.now + delay, Arrival::Datagram(datagram));
            }
        }
    }

    fn write(&mut self, socket: Socket, engine: &mut Engine) {
        let Some(other) = self.other_end(socket) else { return };
        let mut bytes = engine.stream_output(socket.2).to_vec();
        engine.handle_stream_written(self.now, socket.2, bytes.len());
        let rest = bytes.split_off(self.rng.usize(..=bytes.len()));
        for part in [bytes, rest] {
            self.schedule(self.now + self.link.delay, Arrival::Bytes(other, part));
        }
    }

    fn close(&mut self, socket: Socket) {
        if let Some(other) = self.other_end(socket) {
            self.other_ends.remove(&(socket.0, socket.2.slot()));
            self.schedule(self.now + self.link.delay, Arrival::Closed(other, None));
        }
    }

    fn other_end(&self, socket: Socket) -> Option<Socket> {
        let &(own, other) = self.other_ends.get(&(socket.0, socket.2.slot()))?;
        (own == socket).then_some(other)
    }

    fn is_live(&self, (index, epoch, _): Socket) -> bool {
        self.hosts[index].engine.is_some() && self.hosts[index].config.epoch == epoch
    }

    fn schedule(&mut self, time: Instant, arrival: Arrival) {
        self.serial += 1;
        self.arrivals.insert((time, self.serial), arrival);
    }
}
