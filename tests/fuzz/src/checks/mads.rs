//! One port's path cache, SA engine and locator, which get any MADs while paths are asked for.
//!
//! Every caller is answered once, the bounds hold, and the cache serves only paths that lead where
//! they should.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use weft_protocol::sa::{
    Cache, CacheSettings, Destination, Engine, Lid, LocalPort, Locator, PKey, PathQuery,
    PathRecord, PendingId, Requester, SaModel, Settings, SimulatedSubnet, is_smp,
};

use super::script::{self, MAX_TURNS, Out, Party, Recording, Step};

// The actions.
const MAD: u8 = 0;
/// The kernel gives back a request that timed out.
const UNANSWERED: u8 = 1;
const BY_LID: u8 = 2;
const BY_GID: u8 = 3;
const BYPASS: u8 = 4;
const SM_CHANGE: u8 = 5;
const WAIT: u8 = 6;
/// For the SA alone: the status of its next reply.
const STATUS: u8 = 7;

const MAX_PATHS: usize = 4;
const QUEUE_LIMIT: usize = 4;

pub(super) fn check(input: &[u8]) {
    let mut port = script::play(input, |_| Port::new());
    port.wait(Duration::from_secs(120), &mut |_| {});
    assert!(port.callers.is_empty(), "{:?} got no answer", port.callers);
}

struct Port {
    now: Instant,
    cache: Cache<u32>,
    engine: Engine<PendingId>,
    locator: Locator,
    callers: BTreeSet<u32>,
    last_caller: u32,
}

impl Port {
    fn new() -> Self {
        let (now, mut settings, mut locator) =
            (Instant::now(), CacheSettings::default(), Locator::default());
        settings.max_paths = MAX_PATHS;
        let mut cache = Cache::new(settings);
        let gid = SimulatedSubnet::gid(Lid(1));
        cache.set_local(&LocalPort::new(Lid(1), 0, gid, [PKey::DEFAULT].into()));
        locator.set_probing(now, true);
        let engine = Engine::new(Settings::default(), QUEUE_LIMIT);
        Self { now, cache, engine, locator, callers: BTreeSet::new(), last_caller: 0 }
    }

    fn new_caller(&mut self) -> u32 {
        self.last_caller += 1;
        self.callers.insert(self.last_caller);
        self.last_caller
    }

    fn resolve(&mut self, destination: Destination) {
        let query = PathQuery::new(destination);
        match self.cache.lookup(self.now, &query).map(|hit| hit.result) {
            Some(Ok(path)) => {
                let ends = [
                    Destination::Lid(path.destination_lid),
                    Destination::Gid(path.destination_gid),
                ];
                assert!(ends.contains(&destination), "{path:?} for {destination}");
                assert_eq!(PathRecord::from_bytes(&path.to_bytes()), Some(path));
                let _ = (path.mtu(), path.rate_mbps());
            }
            Some(Err(_)) => {}
            None => {
                let caller = self.new_caller();
                self.cache.ask(self.now, &mut self.engine, Requester::Local, &query, caller);
            }
        }
    }

    fn wait(&mut self, pause: Duration, out: Out<'_>) {
        let end = self.now + pause;
        for _ in 0..MAX_TURNS {
            let timeouts = [
                self.cache.poll_timeout(),
                self.engine.poll_timeout(),
                self.locator.poll_timeout(),
            ];
            let Some(timeout) = timeouts.into_iter().flatten().min().filter(|&next| next <= end)
            else {
                self.now = end;
                return;
            };
            self.now = timeout.max(self.now);
            self.engine.handle_timeout(self.now);
            self.cache.handle_timeout(self.now, &self.engine);
            self.drive(out);
        }
        panic!("a timer spins");
    }

    fn drive(&mut self, out: Out<'_>) {
        loop {
            if let Some(transmit) = self.engine.poll_transmit(self.now) {
                self.engine.handle_sent(self.now, transmit.query, Ok(()));
                out(&[&[MAD], &transmit.mad]);
            } else if let Some(completion) = self.engine.poll_completion() {
                self.cache.handle_completion(self.now, &mut self.engine, completion);
            } else if let Some((caller, _)) = self.cache.poll_resolution() {
                assert!(self.callers.remove(&caller), "a caller is answered once");
            } else if let Some(probe) = self.locator.poll_probe(self.now) {
                out(&[&[MAD], &probe]);
            } else {
                break;
            }
        }
        assert!(self.engine.in_flight() <= self.engine.settings().max_depth() as usize);
        assert!(self.engine.queue_length() <= QUEUE_LIMIT);
        assert!(self.cache.status().paths <= MAX_PATHS);
        assert!(self.locator.location().lmc <= 7 && self.locator.location().sm_sl <= 15);
    }
}

impl Party for Port {
    fn play(&mut self, step: Step<'_>, out: Out<'_>) {
        let (now, lid) = (self.now, Lid(u16::from(step.argument() % 8) + 1));
        match step.action % (WAIT + 1) {
            MAD if is_smp(step.bytes) => self.locator.handle_reply(step.bytes),
            MAD => {
                self.engine.handle_reply(now, step.bytes);
                // It takes requests only from weft, but they are MADs all the same.
                SimulatedSubnet::new(4, SaModel::default()).handle_request(now, step.bytes);
            }
            UNANSWERED => self.engine.handle_unanswered(now, step.bytes),
            BY_LID => self.resolve(Destination::Lid(lid)),
            BY_GID => self.resolve(Destination::Gid(SimulatedSubnet::gid(lid))),
            BYPASS => {
                let (query, caller) = (PathQuery::new(Destination::Lid(lid)), self.new_caller());
                self.cache.bypass(now, &mut self.engine, Requester::Local, &query, caller);
            }
            SM_CHANGE => {
                self.engine.handle_sm_change(now);
                self.cache.handle_sm_change(now);
            }
            _ => self.wait(step.pause(), out),
        }
        self.drive(out);
    }
}

/// A subnet of six hosts. Its replies stop after their record, as ibsim's do.
#[derive(Default)]
struct Subnet {
    next_status: Option<[u8; 2]>,
}

impl Party for Subnet {
    fn play(&mut self, step: Step<'_>, out: Out<'_>) {
        const LENGTH: usize = 120;
        let mut reply = step.bytes.to_vec();
        match step.action {
            STATUS => return self.next_status = reply.try_into().ok(),
            // PortInfo, with a LID, a subnet manager and the state Active.
            _ if is_smp(&reply) => (reply[3], reply[81], reply[83], reply[96]) = (0x81, 1, 2, 4),
            _ => {
                let mut subnet = SimulatedSubnet::new(6, SaModel::default());
                subnet.handle_request(Instant::now(), step.bytes);
                reply = subnet.poll_reply(subnet.poll_timeout().unwrap()).unwrap().into();
                self.next_status.take().inspect(|status| reply[4..6].copy_from_slice(status));
            }
        }
        out(&[&[MAD], &reply[..LENGTH]]);
    }
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let port = || Recording::new(0, Port::new(), Subnet::default());
    let mut filled = port();
    for host in 1..8 {
        filled.ours(&[BY_LID + host % 2, host]).ours(&[BY_GID - host % 2, host]);
    }
    filled.ours(&[BYPASS, 5]).ours(&[SM_CHANGE]).ours(&[WAIT, 4]).ours(&[BY_LID, 5]);
    assert_eq!(filled.ours.cache.status().paths, MAX_PATHS);
    assert_eq!(filled.ours.locator.location().sm_lid, Lid(2));

    let troubled = [[0, 1], [0, 0x0c], [7, 0]].map(|[high, low]| {
        let mut recording = port();
        recording.theirs(&[STATUS, high, low]).ours(&[BY_LID, 1]).ours(&[WAIT, 3]);
        recording.lose(1).ours(&[BY_GID, 2]).ours(&[BY_LID, 3]).ours(&[WAIT, 4]).script()
    });
    [filled.script()].into_iter().chain(troubled).collect()
}
