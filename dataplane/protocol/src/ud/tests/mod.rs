mod channels;
mod contact;
mod hostile;
mod mesh;
mod messages;
mod names;
mod rails;
mod random;
mod routes;
mod storage;
mod symptoms;
mod wire;

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::{
    simulation::{Network, UDP, address, name},
    *,
};

const MILLI: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const TRACE: crate::TraceContext =
    crate::TraceContext { trace_id: [0x11; 16], span_id: [0x22; 8], sampled: true };

fn keyring(ids: &[u8]) -> Keyring {
    ids.iter().map(|id| format!("{id} {id:032}\n")).collect::<String>().parse().unwrap()
}

/// Random bytes, so that a misplaced fragment shows.
fn data(seed: u64, length: usize) -> Bytes {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.into()
}

fn verbs(rail: RailId) -> Route {
    Route::Verbs(crate::PortName { device: format!("sim{}", rail.0), number: 1 }.into())
}

fn stopped(hosts: usize, ports: u8) -> Network {
    Network::new(Instant::now(), 1, hosts, ports)
}

fn running(hosts: usize, ports: u8) -> Network {
    stopped(hosts, ports).started()
}

impl Network {
    fn started(mut self) -> Self {
        (0..self.hosts.len()).for_each(|host| self.start(host));
        self
    }

    fn add(&mut self, from: usize, to: usize) {
        self.call(from, |engine, now| engine.add_peer(now, &name(to), address(to), None)).unwrap();
    }

    fn send_within(
        &mut self,
        from: usize,
        to: usize,
        tag: u64,
        length: usize,
        timeout: Duration,
    ) -> SendId {
        if self.engine(from).peer(&name(to)).is_none() {
            self.add(from, to);
        }
        let parts = vec![data(tag, length)];
        self.call(from, |engine, now| {
            engine.send(now, &name(to), MessageHeader::new(0, tag), parts, timeout)
        })
        .unwrap()
    }

    fn send(&mut self, from: usize, to: usize, tag: u64, length: usize) -> SendId {
        self.send_within(from, to, tag, length, MINUTE)
    }

    fn result(&self, host: usize, wanted: SendId) -> Option<Result<Delivery, SendFailure>> {
        self.hosts[host].events.iter().rev().find_map(|event| match event {
            Event::Sent { id, result } if *id == wanted => Some(result.clone()),
            _ => None,
        })
    }

    fn outcome(&mut self, host: usize, id: SendId) -> Result<Delivery, SendFailure> {
        assert!(self.run_until(2 * MINUTE, |network| network.result(host, id).is_some()));
        self.result(host, id).unwrap()
    }

    /// Sends a message, checks that it arrives, and returns its route.
    fn deliver(&mut self, from: usize, to: usize, length: usize) -> Route {
        let tag = self.rng.u64(..);
        let id = self.send(from, to, tag, length);
        let delivery = self.outcome(from, id).unwrap();
        assert_eq!(self.take_tags(to), [tag]);
        delivery.route
    }

    fn take(&mut self, host: usize) -> Option<Message> {
        self.call(host, |engine, now| engine.receive(|| now, 0, None))
    }

    /// Empties an inbox, and checks each message's data against its tag.
    fn take_tags(&mut self, host: usize) -> Vec<u64> {
        let check = |message: Message| {
            assert!(
                message.data == data(message.tag, message.data.len()),
                "{} is corrupt",
                message.tag
            );
            message.tag
        };
        std::iter::from_fn(|| self.take(host)).map(check).collect()
    }

    fn ping(
        &mut self,
        from: usize,
        to: usize,
        rail: Option<RailId>,
        probe: bool,
    ) -> Result<Pong, Failure> {
        let options = PingOptions { route: rail.map(verbs), probe, ..PingOptions::default() };
        let wanted = self.call(from, |engine, now| engine.ping(now, &name(to), options)).unwrap();
        let result = |network: &Network| {
            network.hosts[from].events.iter().rev().find_map(|event| match event {
                Event::Pinged { id, result } if *id == wanted => Some(result.clone()),
                _ => None,
            })
        };
        assert!(self.run_until(MINUTE, |network| result(network).is_some()));
        result(self).unwrap()
    }

    fn peer(&self, from: usize, to: usize) -> PeerStatus {
        self.engine(from).peer(&name(to)).unwrap()
    }

    fn session(&self, from: usize, to: usize) -> SessionStatus {
        self.peer(from, to).session.unwrap()
    }

    fn counters(&self, host: usize) -> Counters {
        self.engine(host).status().counters
    }

    fn changes(&self, host: usize) -> Vec<PeerChange> {
        let change = |event: &Event| match event {
            Event::Peer { change, .. } => Some(change.clone()),
            _ => None,
        };
        self.hosts[host].events.iter().filter_map(change).collect()
    }

    /// Lets everything end, and checks that nothing is left over.
    fn assert_comes_to_rest(&mut self) {
        self.run(3 * MINUTE);
        for host in 0..self.hosts.len() {
            self.take_tags(host);
            let status = self.engine(host).status();
            let held = (status.inbox_bytes, status.unsent_bytes, status.peers_awaiting_room);
            assert_eq!((held, status.temporary_streams), ((0, 0, 0), 0), "{status:?}");
            assert_eq!(
                [status.bootstrap_pool, status.direct_pool].map(|pool| pool.lent + pool.idle),
                [0, 0]
            );
            assert_eq!(self.engine(host).poll_timeout(), None, "{status:?}");
            self.engine(host).assert_holds_nothing();
        }
    }
}

fn failed(cause: Failure, may_arrive: bool) -> Result<Delivery, SendFailure> {
    Err(SendFailure { cause, may_arrive })
}
