//! A real cache and a real engine, with a simulated SA whose hosts and behaviour the test sets.

mod changes;
mod checks;
mod lookups;
mod waste;

use std::{
    collections::{BTreeMap, VecDeque},
    iter,
};

use super::*;
use crate::sa::{
    Depth, Engine, Gid, Lid, MAD_SIZE, Requester, Settings,
    mad::{Mad, status},
};

const SECOND: Duration = Duration::from_secs(1);
const USER: Requester = Requester::Process { uid: 1000, pid: 1 };

fn gid(guid: u16) -> Gid {
    Gid((0xfe80 << 112 | u128::from(guid)).to_be_bytes())
}

fn by_lid(lid: u16) -> PathQuery {
    PathQuery::new(Destination::Lid(Lid(lid)))
}

fn by_guid(guid: u16) -> PathQuery {
    PathQuery::new(Destination::Gid(gid(guid)))
}

fn local(lid: u16, pkeys: &[u16]) -> LocalPort {
    LocalPort::new(Lid(lid), 0, gid(1), pkeys.iter().copied().map(PKey).collect())
}

#[derive(Clone, Copy, PartialEq)]
enum SaBehaviour {
    Answering,
    Silent,
    Busy,
}

/// At first, the host with LID `n` has GUID `n`, and the port is host 1.
struct Bench {
    cache: Cache<u32>,
    engine: Engine<PendingId>,
    now: Instant,
    /// GUIDs by LID.
    hosts: BTreeMap<u16, u16>,
    source_lid: u16,
    behaviour: SaBehaviour,
    /// Requests that the SA has not got to yet.
    backlog: VecDeque<[u8; MAD_SIZE]>,
    /// What each request so far asked for.
    asked: Vec<PathRecord>,
    resolved: BTreeMap<u32, Resolution>,
    next_caller: u32,
}

impl Bench {
    fn new(edit: impl FnOnce(&mut CacheSettings)) -> Self {
        let (now, mut settings) = (Instant::now(), CacheSettings::default());
        edit(&mut settings);
        let mut cache = Cache::new(settings);
        cache.set_local(&local(1, &[0xffff]));
        Self {
            cache,
            engine: Engine::new(Settings::default().with_depth(Depth::Fixed(4)).unwrap(), 4096),
            now,
            hosts: (1..=1000).map(|lid| (lid, lid)).collect(),
            source_lid: 1,
            behaviour: SaBehaviour::Answering,
            backlog: VecDeque::new(),
            asked: Vec::new(),
            resolved: BTreeMap::new(),
            next_caller: 0,
        }
    }

    fn warmed(lids: impl IntoIterator<Item = u16>) -> Self {
        let mut bench = Self::new(|_| {});
        bench.warm(lids);
        bench
    }

    /// Begins a lookup, and returns its caller's number.
    fn begin(&mut self, requester: Requester, query: PathQuery) -> (u32, Option<WaiterId>) {
        self.next_caller += 1;
        let caller = self.next_caller;
        if let Some(hit) = self.cache.lookup(self.now, &query) {
            self.resolved.insert(caller, hit);
            return (caller, None);
        }
        (caller, Some(self.cache.ask(self.now, &mut self.engine, requester, &query, caller)))
    }

    fn resolve(&mut self, query: PathQuery) -> Resolution {
        let (caller, _) = self.begin(USER, query);
        self.finish(caller)
    }

    fn bypass(&mut self, query: PathQuery) -> Resolution {
        self.cache.bypass(self.now, &mut self.engine, USER, &query, 0);
        self.finish(0)
    }

    fn finish(&mut self, caller: u32) -> Resolution {
        self.settle();
        for _ in 0..600 {
            if let Some(resolution) = self.resolved.remove(&caller) {
                return resolution;
            }
            self.wait(SECOND / 10);
        }
        panic!("caller {caller} got no answer");
    }

    /// The LID and the GUID of the answer, and where it came from.
    fn ends(&mut self, query: PathQuery) -> (u16, u16, Answer) {
        let Resolution { result, answer, .. } = self.resolve(query);
        let path = result.unwrap();
        (path.destination_lid.0, u128::from_be_bytes(path.destination_gid.0) as u16, answer)
    }

    fn warm(&mut self, lids: impl IntoIterator<Item = u16>) {
        for lid in lids {
            self.resolve(by_lid(lid)).result.unwrap();
        }
        self.asked.clear();
    }

    /// Passes on completions, and sends what the credits allow.
    fn send(&mut self) {
        loop {
            if let Some(end) = self.engine.poll_completion() {
                self.cache.handle_completion(self.now, &mut self.engine, end);
            } else if let Some(transmit) = self.engine.poll_transmit(self.now) {
                self.engine.handle_sent(self.now, transmit.query, Ok(()));
                let data = Mad::parse(&transmit.mad).unwrap().data;
                self.asked.push(PathRecord::from_bytes(&data).unwrap());
                self.backlog.push_back(transmit.mad);
            } else if let Some(end) = self.engine.poll_completion() {
                self.cache.handle_completion(self.now, &mut self.engine, end);
            } else {
                break;
            }
        }
        for (caller, resolution) in iter::from_fn(|| self.cache.poll_resolution()) {
            assert!(self.resolved.insert(caller, resolution).is_none(), "two answers");
        }
    }

    fn reply(&self, request: &[u8]) -> Option<[u8; MAD_SIZE]> {
        let request = Mad::parse(request).unwrap();
        let asked = PathRecord::from_bytes(&request.data).unwrap();
        let host = self.hosts.iter().find(|&(&lid, &guid)| {
            Lid(lid) == asked.destination_lid || gid(guid) == asked.destination_gid
        });
        let path = host.ok_or(status::NO_RECORDS).map(|(&lid, &guid)| PathRecord {
            source_lid: Lid(self.source_lid),
            destination_lid: Lid(lid),
            destination_gid: gid(guid),
            ..asked
        });
        match self.behaviour {
            SaBehaviour::Answering => Some(request.respond(path.map(|path| path.to_bytes()))),
            SaBehaviour::Busy => Some(request.respond(Err(status::BUSY))),
            SaBehaviour::Silent => None,
        }
    }

    /// Runs until nothing more can happen at this instant.
    fn settle(&mut self) {
        self.send();
        while let Some(request) = self.backlog.pop_front() {
            if let Some(reply) = self.reply(&request) {
                self.engine.handle_reply(self.now, &reply);
            }
            self.send();
        }
    }

    /// Lets time pass, waking only when one of the two asks to be woken.
    fn wait(&mut self, duration: Duration) {
        let end = self.now + duration;
        self.settle();
        let timeouts = |bench: &Self| [bench.cache.poll_timeout(), bench.engine.poll_timeout()];
        while let Some(due) = timeouts(self).into_iter().flatten().filter(|&due| due <= end).min() {
            self.now = self.now.max(due);
            self.engine.handle_timeout(self.now);
            self.cache.handle_timeout(self.now, &self.engine);
            self.settle();
        }
        self.now = end;
    }
}
