//! Two real endpoints, joined by a simulated link and clock.

mod closing;
mod device;
mod flow;
mod keepalive;
mod keys;
mod remote;
mod setup;
mod soak;
mod transfer;

use std::{collections::HashMap, iter};

use bytes::{Buf, Bytes};

use self::device::Device;
use super::*;
use crate::{Id, handshake::Reply};

const TIMEOUT: Duration = Duration::from_secs(10);
const KIB: usize = 1024;
const SENT: Completion = Completion::Done(Output::Nothing);

impl Endpoint {
    fn send(&mut self, tag: u64, payload: Bytes) -> Result<OperationId, TransferError> {
        self.post(Operation::Send { tag, payload: payload.into() })
    }
}

fn large_budget() -> ReceiveBudget {
    ReceiveBudget::new(256 << 20, 64 << 20)
}

fn accept_reply() -> [u8; crate::handshake::REPLY_LEN] {
    Reply { id: Id { run: 1, sequence: 1 }, rejection: None, challenge: None, decision_time: None }
        .encode()
}

fn commands(endpoint: &mut Endpoint) -> Vec<Command> {
    iter::from_fn(|| endpoint.poll_command()).collect()
}

fn cause(endpoint: &Endpoint) -> Option<EndCause> {
    endpoint.end().map(End::cause)
}

fn failed(error: TransferError) -> Option<Completion> {
    Some(Completion::Failed(error))
}

fn ended(end: impl Into<End>) -> TransferError {
    TransferError::Ended(end.into())
}

fn next_bytes(endpoint: &mut Endpoint, now: Instant) -> Bytes {
    endpoint.poll_frame(now).map(|mut frame| frame.copy_to_bytes(frame.remaining())).unwrap()
}

fn pattern(len: usize) -> Bytes {
    (0..len).map(|index| (index % 251) as u8).collect()
}

struct Side {
    endpoint: Endpoint,
    device: Device,
    completions: HashMap<OperationId, Completion>,
}

impl Side {
    fn completion(&mut self, id: OperationId) -> Option<Completion> {
        while let Some((id, completion)) = self.endpoint.poll_completion() {
            assert_eq!(
                self.completions.insert(id, completion),
                None,
                "an operation completed twice"
            );
        }
        self.completions.remove(&id)
    }

    /// Receives a message that has already arrived.
    fn take(&mut self, filter: TagFilter) -> Option<Message> {
        let id = self.endpoint.receive(filter).ok()?;
        let Some(Completion::Claimed(message)) = self.completion(id) else {
            self.endpoint.cancel_receive(id);
            return None;
        };
        self.endpoint.consume(id);
        Some(message)
    }

    /// Does the driver's work towards `peer`, and returns whether there was any.
    fn drive(&mut self, now: Instant, peer: &mut Side, random: &mut fastrand::Rng) -> bool {
        let mut busy = self.device.work(&mut self.endpoint, peer);
        while self.device.serve_calls(&mut self.endpoint) {
            busy = true;
        }
        let peer = &mut peer.endpoint;
        while let Some(mut frame) =
            peer.wants_bytes().then(|| self.endpoint.poll_frame(now)).flatten()
        {
            busy = true;
            let bytes = frame.copy_to_bytes(frame.remaining());
            match peer.protocol {
                Protocol::Raw => peer.handle_bytes(now, &bytes),
                Protocol::Weft => {
                    let (head, tail) = bytes.split_at(random.usize(..=bytes.len().min(40)));
                    peer.handle_bytes(now, head);
                    let awaited = peer.awaited_payload();
                    let (direct, tail) =
                        tail.split_at([0, awaited / 2, awaited][random.usize(..3)]);
                    peer.fill_payload(now, |message| message.extend_from_slice(direct));
                    peer.handle_bytes(now, tail);
                }
            }
        }
        busy |= self.device.serve_calls(&mut self.endpoint);
        self.endpoint.handle_signal(now, Signal::Drained);
        for command in commands(&mut self.endpoint) {
            if matches!(command, Command::Disconnect | Command::Release) {
                busy = true;
                peer.handle_signal(now, Signal::Eof);
            }
        }
        busy
    }
}

struct Pair {
    now: Instant,
    transport: Transport,
    reply: Reply,
    client: Side,
    server: Side,
    random: fastrand::Rng,
}

impl Pair {
    /// A pair whose client is still connecting. `budget` is the server's.
    fn connecting(protocol: Protocol, echo: bool, budget: ReceiveBudget) -> Self {
        Self::new(protocol, Transport::Sockets, echo, [large_budget().into(), budget.into()])
    }

    /// A weft pair whose request has been accepted.
    fn configured(transport: Transport, client: Config, server: Config) -> Self {
        let mut pair = Self::new(Protocol::Weft, transport, false, [client, server]);
        pair.establish();
        pair
    }

    fn new(
        protocol: Protocol,
        transport: Transport,
        echo: bool,
        [client, server]: [Config; 2],
    ) -> Self {
        let now = Instant::now();
        let side =
            |endpoint| Side { endpoint, device: Device::default(), completions: HashMap::new() };
        let challenge = server.credentials.as_ref().map(Credentials::challenge);
        Self {
            now,
            transport,
            reply: Reply { challenge, ..Reply::decode(&accept_reply()).unwrap() },
            client: side(Endpoint::connect(now, protocol, (transport, &[]), TIMEOUT, client)),
            server: side(Endpoint::accept(now, protocol, transport, now, echo, server)),
            random: fastrand::Rng::with_seed(0),
        }
    }

    fn on(transport: Transport) -> Self {
        Self::configured(transport, large_budget().into(), large_budget().into())
    }

    fn established(protocol: Protocol, echo: bool, budget: ReceiveBudget) -> Self {
        let mut pair = Self::connecting(protocol, echo, budget);
        pair.establish();
        pair
    }

    fn weft() -> Self {
        Self::established(Protocol::Weft, false, large_budget())
    }

    fn establish(&mut self) {
        let reply = self.reply.encode();
        for signal in [
            Signal::AddressResolved,
            Signal::Reached,
            Signal::Answered(&reply),
            Signal::Established,
        ] {
            self.client.endpoint.handle_signal(self.now, signal);
        }
        self.server.endpoint.handle_signal(self.now, Signal::Established);
    }

    fn send(&mut self, tag: u64, payload: Bytes) -> OperationId {
        self.client.endpoint.send(tag, payload).unwrap()
    }

    /// Gives each side one turn, and returns whether either did anything.
    fn step(&mut self) -> bool {
        self.client.drive(self.now, &mut self.server, &mut self.random)
            | self.server.drive(self.now, &mut self.client, &mut self.random)
    }

    fn run(&mut self) {
        while self.step() {}
    }

    /// Sends a message, and runs until both sides are idle.
    fn send_and_run(&mut self, tag: u64, payload: Bytes) -> OperationId {
        let id = self.send(tag, payload);
        self.run();
        id
    }

    fn advance(&mut self, time: Duration) {
        self.now += time;
        self.client.endpoint.handle_timeout(self.now);
        self.server.endpoint.handle_timeout(self.now);
        self.run();
    }

    fn causes(&self) -> (Option<EndCause>, Option<EndCause>) {
        (cause(&self.client.endpoint), cause(&self.server.endpoint))
    }
}
