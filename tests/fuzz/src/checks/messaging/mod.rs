//! One node's messaging, whose peer sends any datagrams and any bytes on its streams while the node's
//! user works.
//!
//! Every message and ping ends once, the inbox keeps its bound, nothing forged gets past a cluster
//! key, and once the peer is silent the node comes to hold nothing.

pub(super) mod seeds;

use std::{
    collections::HashSet,
    net::{Ipv4Addr, SocketAddr},
    time::{Duration, Instant},
};

use weft_protocol::{
    PortName, QpNumber, TraceContext,
    sa::{Gid, PKey},
    stream::{Command, StreamId},
    ud::{
        Config, Engine, Event, Keyring, MIN_MTU, MeshConfig, MessageHeader, PingId, PingOptions,
        Rail, RailAddress, RailId, SendId, Target,
    },
};

use super::{
    KEYS,
    script::{self, MAX_TURNS, Out, Party, Step},
};

// The options.
const KEYED: u8 = 1;
/// Everything then goes over the direct stream.
const NO_RAILS: u8 = 2;
/// Which of the two nodes this is.
const SECOND: u8 = 4;

// The actions.
const DATAGRAM: u8 = 0;
const ACCEPT: u8 = 1;
const STREAM: u8 = 2;
const HANG_UP: u8 = 3;
const SEND: u8 = 4;
const CANCEL: u8 = 5;
const PING: u8 = 6;
const RECEIVE: u8 = 7;
const MESH: u8 = 8;
const REMOVE: u8 = 9;
const WAIT: u8 = 10;

const NAMES: [&str; 2] = ["a", "b"];
const RAILS: [RailId; 3] = [RailId(0), RailId(1), RailId(2)];
const MTU: u16 = 2 * MIN_MTU;
const LENGTHS: [usize; 4] = [0, 10, 700, 20_000];
const INBOX: u64 = 1 << 20;
/// Longer than any wait for a silent peer.
const LONG: Duration = Duration::from_secs(180);

pub(super) fn check(input: &[u8]) {
    let mut node = script::play(input, Harness::new);
    node.engine.set_mesh(node.now, None);
    for _ in 0..2 {
        node.receive();
        node.wait(LONG, &mut |_| {});
    }
    let status = node.engine.status();
    let held = (status.inbox_bytes, status.unsent_bytes, status.peers_awaiting_room);
    assert_eq!((held, status.temporary_streams), ((0, 0, 0), 0), "{status:?}");
    assert!(node.sends.is_empty() && node.pings.is_empty(), "{status:?}");
    assert_eq!(node.engine.poll_timeout(), None, "{status:?}");
}

fn address(node: usize) -> SocketAddr {
    (Ipv4Addr::new(192, 0, 2, 1 + node as u8), 7461).into()
}

fn rails(node: usize) -> Vec<Rail> {
    let (gid, qp, qkey) = (Gid([1 + node as u8; 16]), QpNumber(17), 1);
    let addresses = [
        RailAddress::Udp(address(node)),
        RailAddress::Roce { gid, qp, qkey },
        RailAddress::InfiniBand { gid, qp, qkey, pkey: PKey::DEFAULT },
    ];
    let port = |id: RailId| (id.0 > 0).then(|| PortName { device: "sim".into(), number: id.0 });
    let rail = |(id, address)| Rail { id, port: port(id), address, mtu: MTU };
    RAILS.into_iter().zip(addresses).map(rail).collect()
}

struct Harness {
    now: Instant,
    engine: Engine,
    peer: usize,
    /// The accepted streams, and the dialled ones. A step names a stream by twice its index, plus
    /// one if it was dialled. So the two ends' numbers differ in their last bit.
    streams: [Vec<Option<StreamId>>; 2],
    sends: Vec<SendId>,
    pings: HashSet<PingId>,
    /// The channel of each message that has arrived.
    channels: Vec<u32>,
    is_keyed: bool,
}

impl Harness {
    fn new(options: u8) -> Self {
        let (now, own) = (Instant::now(), usize::from(options & SECOND != 0));
        let is_keyed = options & KEYED != 0;
        let keys = if is_keyed { KEYS.clone() } else { Keyring::default() };
        let config = Config { inbox: INBOX, ..Config::new(NAMES[own].into(), 1, address(own)) };
        let mut engine = Engine::new(now, config, keys, [own as u8; 32]);
        if options & NO_RAILS == 0 {
            engine.set_rails(now, rails(own));
        }
        let (streams, sends, pings, channels) = Default::default();
        Self { now, engine, peer: 1 - own, streams, sends, pings, channels, is_keyed }
    }

    fn stream(&self, number: u8) -> Option<StreamId> {
        *self.streams[usize::from(number % 2)].get(usize::from(number / 2))?
    }

    /// The name of the peer, which is added unless it has made contact itself.
    fn known_peer(&mut self) -> &'static str {
        let name = NAMES[self.peer];
        if self.engine.peer(name).is_none() {
            self.engine.add_peer(self.now, name, address(self.peer), None).unwrap();
        }
        name
    }

    /// A message's tag is its length, and so is each of its bytes.
    fn send(&mut self, length: usize) {
        let trace = TraceContext { trace_id: [1; 16], span_id: [2; 8], sampled: true };
        let header =
            MessageHeader { channel: 0, tag: length as u64, trace: (length > 0).then_some(trace) };
        let (peer, parts) = (self.known_peer(), vec![vec![length as u8; length].into()]);
        self.sends.extend(self.engine.send(self.now, peer, header, parts, LONG / 3));
    }

    fn receive(&mut self) {
        while let Some(channel) = self.channels.pop() {
            let message = self.engine.receive(|| self.now, channel, None).expect("it has arrived");
            let is_genuine = || {
                message.data == vec![message.tag as u8; message.data.len()]
                    && message.tag == message.data.len() as u64
            };
            assert!(!self.is_keyed || is_genuine(), "{message:?}");
        }
    }

    fn wait(&mut self, pause: Duration, out: Out<'_>) {
        let end = self.now + pause;
        for _ in 0..MAX_TURNS {
            self.drive(out);
            let Some(timeout) = self.engine.poll_timeout().filter(|&timeout| timeout <= end) else {
                self.now = end;
                return;
            };
            self.now = timeout.max(self.now);
            self.engine.handle_timeout(self.now);
        }
        panic!("a timer spins");
    }

    fn drive(&mut self, out: Out<'_>) {
        while let Some(command) = self.engine.poll_command(self.now) {
            self.carry_out(command, out);
        }
        let mut buffer = [0; MTU as usize];
        for rail in RAILS {
            while let Some(transmit) = self.engine.poll_transmit(self.now, rail, &mut buffer, 1) {
                out(&[&[DATAGRAM, rail.0], &buffer[..transmit.length]]);
            }
        }
        while let Some(event) = self.engine.poll_event() {
            match event {
                Event::Sent { id, .. } => {
                    let place = self.sends.iter().position(|&other| other == id);
                    self.sends.remove(place.expect("a message ends once"));
                }
                Event::Pinged { id, .. } => assert!(self.pings.remove(&id), "a ping ends once"),
                Event::Arrived { channel, .. } => self.channels.push(channel),
                _ => {}
            }
        }
    }

    fn carry_out(&mut self, command: Command, out: Out<'_>) {
        let (Command::Dial(stream, _) | Command::Write(stream) | Command::Close(stream)) = command;
        if let Command::Dial(..) = command {
            self.streams[1].push(Some(stream));
            out(&[&[ACCEPT]]);
        }
        let place_in = |kind: usize| self.streams[kind].iter().position(|&it| it == Some(stream));
        let found = (0..2).find_map(|kind| Some((kind, place_in(kind)?)));
        let Some((kind, place)) = found else { return };
        let other_end = (2 * place + 1 - kind) as u8;
        if let Command::Close(_) = command {
            self.streams[kind][place] = None;
            return out(&[&[HANG_UP, other_end]]);
        }
        let bytes = self.engine.stream_output(stream);
        let length = bytes.len();
        if length > 0 {
            out(&[&[STREAM, other_end], bytes]);
            self.engine.handle_stream_written(self.now, stream, length);
        }
    }
}

impl Party for Harness {
    fn play(&mut self, step: Step<'_>, out: Out<'_>) {
        let (now, stream) = (self.now, self.stream(step.argument()));
        let engine = &mut self.engine;
        match (step.action % (WAIT + 1), stream) {
            (DATAGRAM, _) => {
                engine.preload(step.rest());
                engine.handle_datagram(now, step.choose(&RAILS), step.rest());
            }
            (ACCEPT, _) => {
                self.streams[0].push(Some(engine.handle_accept(now, address(self.peer))))
            }
            (STREAM, Some(stream)) => engine.handle_stream_bytes(now, stream, step.rest()),
            (HANG_UP, Some(stream)) => engine.handle_stream_closed(now, stream, None),
            (SEND, _) => self.send(step.choose(&LENGTHS)),
            (CANCEL, _) => self.sends.last().into_iter().for_each(|&id| engine.cancel(now, id)),
            (PING, _) => {
                let (peer, mut options) = (self.known_peer(), PingOptions::default());
                options.probe = step.choose(&[false, true]);
                self.pings.extend(self.engine.ping(now, peer, options));
            }
            (RECEIVE, _) => self.receive(),
            (MESH, _) => {
                let peer = address(self.peer);
                let mut mesh =
                    MeshConfig::new(vec![Target::new(&peer.ip().to_string(), peer.port())]);
                mesh.interval = Duration::from_secs(1);
                engine.set_mesh(now, Some(mesh));
            }
            (REMOVE, _) => _ = engine.remove_peer(now, NAMES[self.peer]),
            (WAIT, _) => self.wait(step.pause(), out),
            _ => {}
        }
        self.drive(out);
        assert!(self.engine.status().inbox_bytes <= INBOX);
        // These compute figures from the peer's input, and must not panic.
        let _ = (self.engine.peer(NAMES[self.peer]), self.engine.mesh(self.now));
    }
}
