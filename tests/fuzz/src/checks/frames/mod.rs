//! One end of a connection, whose peer sends any bytes while its user works: proofs of a key, frames,
//! requests for regions, and the remote keys in their results.
//!
//! Every operation ends once, the peer holds no more than its credit and changes only what it was
//! granted, timers move on, and all that was borrowed comes back.

mod device;
pub(super) mod seeds;

use std::{
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, Instant},
};

use bytes::{Buf, Bytes};
use weft_protocol::{
    Id, Protocol, Transport,
    endpoint::{
        Command, Completion, Config, EndCause, Endpoint, MAX_EAGER, Operation, OperationId, Output,
        ReceiveBudget, Signal, TagFilter,
        memory::{Atomic, Grant, Region, Rights, Width},
    },
    handshake::Reply,
};

use self::device::Device;
use super::{
    credentials,
    script::{self, MAX_TURNS, Out, Party, Step},
};

// The options.
const VERBS: u8 = 1;
const CLIENT: u8 = 2;
const ECHO: u8 = 4;
const KEYED: u8 = 8;
const RAW: u8 = 16;

// The actions.
const BYTES: u8 = 0;
/// The same, but a payload that has begun is written straight into its message.
const PAYLOAD: u8 = 1;
const EOF: u8 = 2;
const POST: u8 = 3;
const WITHDRAW: u8 = 4;
const RECEIVE: u8 = 5;
const DEVICE: u8 = 6;
const REVOKE: u8 = 7;
const CLOSE: u8 = 8;
/// The rest of a payload that has begun. No input is long enough to spend its credit without this.
const ZEROS: u8 = 9;
const WAIT: u8 = 10;

const OPERATIONS: u8 = 13;
const REGION_LEN: usize = 100;
const BUDGET: u64 = 1 << 20;
/// Too long for the first credit, and on verbs a rendezvous.
static LONG: [u8; MAX_EAGER + 1] = [0; _];

pub(super) fn check(input: &[u8]) {
    let mut side = script::play(input, Side::new);
    side.endpoint.abort(side.now, EndCause::Closed.into());
    side.drive(&mut |_| {});
    assert!(side.is_released && side.unfinished.is_empty(), "{:?}", side.unfinished);
    for (region, bytes) in &side.frozen {
        assert_eq!(region.read(0, REGION_LEN).as_ref(), Some(bytes), "{}", region.name());
    }
    drop(side.endpoint);
    assert_eq!(side.budget.used(), 0);
}

struct Side {
    now: Instant,
    endpoint: Endpoint,
    device: Device,
    budget: ReceiveBudget,
    /// Operations and receives, with the length that each get asked for.
    unfinished: BTreeMap<OperationId, Option<usize>>,
    /// The regions that the peer may not change, and what they hold.
    frozen: Vec<(Rc<Region>, Bytes)>,
    /// Whether anything takes messages away, and so lets the peer send more.
    is_read: bool,
    is_released: bool,
}

impl Side {
    fn new(options: u8) -> Self {
        let has = |option| options & option != 0;
        let (now, budget) = (Instant::now(), ReceiveBudget::new(BUDGET, BUDGET));
        let protocol = if has(RAW) { Protocol::Raw } else { Protocol::Weft };
        let transport = if has(VERBS) { Transport::Verbs } else { Transport::Sockets };
        let credentials = (has(KEYED) && !has(RAW)).then(credentials);
        let challenge = credentials.as_ref().map(|own| own.challenge());
        let timeout = Duration::from_secs(30);
        let config = Config { credentials, keepalive: Some(timeout), ..budget.clone().into() };
        let mut endpoint = match has(CLIENT) {
            true => Endpoint::connect(now, protocol, (transport, &[]), timeout, config),
            false => Endpoint::accept(now, protocol, transport, now, has(ECHO), config),
        };
        let id = Id { run: 1, sequence: 1 };
        let reply = Reply { id, rejection: None, challenge, decision_time: None };
        let reply = reply.encode();
        for signal in [
            Signal::AddressResolved,
            Signal::Reached,
            Signal::Answered(&reply),
            Signal::Established,
        ] {
            endpoint.handle_signal(now, signal);
        }
        let [_, read_only] =
            [("all", Rights::ALL), ("read", Rights::READ)].map(|(name, rights)| {
                let device = has(VERBS).then(|| device::NAME.into());
                let region = Rc::new(Region::new(name.into(), REGION_LEN, device).unwrap());
                endpoint.domain().grant(Grant { region: region.clone(), rights });
                region
            });
        Self {
            now,
            endpoint,
            device: Device::default(),
            budget,
            unfinished: BTreeMap::new(),
            frozen: vec![(read_only, vec![0; REGION_LEN].into())],
            is_read: has(ECHO) || has(RAW),
            is_released: false,
        }
    }

    fn post(&mut self, operation: Operation) {
        let wanted = matches!(operation, Operation::Get { .. }).then(|| operation.size());
        if let Ok(id) = self.endpoint.post(operation) {
            self.unfinished.insert(id, wanted);
        }
    }

    fn receive(&mut self) {
        self.is_read = true;
        self.unfinished.extend(self.endpoint.receive(TagFilter::ANY).map(|id| (id, None)));
        while let Some(handler) = self.endpoint.poll_ready_handler() {
            if let Some((id, _)) = self.endpoint.claim_active(handler) {
                self.endpoint.consume(id);
            }
        }
    }

    fn complete(&mut self, id: OperationId, completion: Completion) {
        match (self.unfinished.remove(&id).expect("an operation ends once"), completion) {
            (_, Completion::Claimed(_)) => self.endpoint.consume(id),
            (wanted, Completion::Done(Output::Bytes(got))) => assert_eq!(wanted, Some(got.len())),
            (wanted, Completion::Done(_)) => assert_eq!(wanted, None),
            (_, Completion::Failed(_)) => {}
        }
    }

    /// Does a transport's work, until there is none.
    fn drive(&mut self, out: Out<'_>) {
        for _ in 0..MAX_TURNS {
            if let Some(frame) = self.endpoint.poll_frame(self.now) {
                let header = &frame.chunk()[..frame.remaining() - frame.payload().len()];
                out(&[&[BYTES], header, frame.payload()]);
                continue;
            }
            if self.device.serve(&mut self.endpoint) {
                continue;
            }
            self.endpoint.handle_signal(self.now, Signal::Drained);
            if let Some((id, completion)) = self.endpoint.poll_completion() {
                self.complete(id, completion);
            } else if let Some(command) = self.endpoint.poll_command() {
                assert!(!self.is_released, "{command:?} after the last command");
                self.is_released = command == Command::Release;
                if matches!(command, Command::Disconnect | Command::Release) {
                    out(&[&[EOF]]);
                }
            } else {
                return;
            }
        }
        panic!("the endpoint does not come to rest");
    }
}

impl Party for Side {
    fn play(&mut self, step: Step<'_>, out: Out<'_>) {
        let (now, endpoint) = (self.now, &mut self.endpoint);
        match step.action % (WAIT + 1) {
            BYTES | PAYLOAD | ZEROS if !endpoint.wants_bytes() => {}
            BYTES => endpoint.handle_bytes(now, step.bytes),
            PAYLOAD => {
                let (payload, rest) =
                    step.bytes.split_at(endpoint.awaited_payload().min(step.bytes.len()));
                endpoint.fill_payload(now, |message| message.extend_from_slice(payload));
                endpoint.handle_bytes(now, rest);
            }
            ZEROS => {
                endpoint.handle_bytes(now, &LONG[..endpoint.awaited_payload().min(LONG.len())])
            }
            EOF => endpoint.handle_signal(now, Signal::Eof),
            POST => self.post(operation(step.argument())),
            WITHDRAW => _ = self.unfinished.keys().next().map(|&id| endpoint.withdraw(id)),
            RECEIVE => self.receive(),
            DEVICE => self.device.mood = step.choose(&device::MOODS),
            REVOKE => {
                if let Some(Grant { region, .. }) = endpoint.domain().find("all") {
                    endpoint.domain().revoke("all");
                    self.frozen.push((region.clone(), region.read(0, REGION_LEN).unwrap()));
                }
            }
            CLOSE => endpoint.close(now),
            _ => {
                self.now += step.pause();
                endpoint.handle_timeout(self.now);
            }
        }
        self.drive(out);
        assert!(self.endpoint.poll_timeout().is_none_or(|timeout| timeout > self.now));
        let held = self.endpoint.counters().bytes_received;
        assert!(self.is_read || held <= MAX_EAGER as u64 + BUDGET, "{held} bytes are unread");
    }
}

fn operation(number: u8) -> Operation {
    let short = || Bytes::from_static(b"a short one").into();
    let atomic =
        |width, atomic| Operation::Atomic { region: "all".into(), offset: 8, width, atomic };
    match number % OPERATIONS {
        0 => Operation::Send { tag: 0, payload: short() },
        1 => Operation::SendActive { handler: 3, payload: short() },
        2 => Operation::Describe { region: "all".into() },
        3 => Operation::Put { region: "all".into(), offset: 5, payload: short() },
        4 => Operation::Put { region: "read".into(), offset: 5, payload: short() },
        5 => Operation::Get { region: "read".into(), offset: 3, len: 20 },
        6 => Operation::Get { region: "all".into(), offset: 90, len: 20 },
        7 => atomic(Width::U64, Atomic::Add(1)),
        8 => atomic(Width::U32, Atomic::CompareSwap { expected: 0, new: 2 }),
        9 => Operation::Fence,
        10 => Operation::Flush,
        11 => Operation::Check,
        _ => Operation::Send { tag: 0, payload: Bytes::from_static(&LONG).into() },
    }
}
