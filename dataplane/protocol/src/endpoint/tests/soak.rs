//! Both sides do everything at once, while their devices and grants come and go.

use std::rc::Rc;

use super::{
    device::DEVICE,
    remote::{NAME, get, put},
    *,
};
use crate::endpoint::memory::{Grant, Region, Rights};

const LEN: usize = 400 * KIB;

/// What one side has posted. A message's tag is its place in the list.
#[derive(Default)]
struct History {
    posted: Vec<(OperationId, OperationKind)>,
    /// The tags that the peer has received.
    received: Vec<u64>,
}

impl Side {
    fn act(&mut self, history: &mut History, source: &Bytes, random: &mut fastrand::Rng) {
        let bytes = source.slice(..[0, 9, random.usize(..LEN), LEN][random.usize(..4)]);
        let operation = match random.usize(..14) {
            0..4 => Operation::Send { tag: history.posted.len() as u64, payload: bytes.into() },
            4 => put(0, bytes.slice(..bytes.len().min(9))),
            5 => get(0, bytes.len().min(9)),
            6 => Operation::Atomic {
                region: NAME.into(),
                offset: 4,
                width: Width::U32,
                atomic: Atomic::Add(1),
            },
            7 => [Operation::Fence, Operation::Flush, Operation::Check][random.usize(..3)].clone(),
            8 | 9 => {
                if let Some((id, _)) = random.choice(&history.posted) {
                    self.endpoint.withdraw(*id);
                }
                return;
            }
            10 | 11 => {
                let device = self.endpoint.setup().transport == Transport::Verbs;
                let region = Region::new(NAME.into(), 16, device.then(|| DEVICE.into())).unwrap();
                let grant = Grant { region: Rc::new(region), rights: Rights::ALL };
                return self.endpoint.domain().grant(grant);
            }
            _ => {
                let device = &mut self.device;
                [device.is_exhausted, device.accepts_no_lane, device.is_paused] =
                    [(); 3].map(|()| random.usize(..4) == 0);
                return;
            }
        };
        let kind = operation.kind();
        history.posted.push((self.endpoint.post(operation).unwrap(), kind));
    }

    fn read_all(&mut self, peers: &mut History) -> bool {
        let before = peers.received.len();
        peers
            .received
            .extend(iter::from_fn(|| self.take(TagFilter::ANY)).map(|message| message.tag));
        peers.received.len() > before
    }
}

#[test]
fn every_operation_ends_once_and_exactly_the_sent_messages_arrive() {
    let source = pattern(LEN);
    for (seed, transport) in (0..300).zip(Transport::ALL.into_iter().cycle()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let budgets = [(); 2].map(|()| ReceiveBudget::new(random.u64(256..1024) << 10, 1 << 20));
        let [client, server] = budgets.clone().map(Config::from);
        let mut pair = Pair::configured(transport, client, server);
        let [mut clients, mut servers] = [(); 2].map(|()| History::default());
        for _ in 0..random.usize(..200) {
            match random.usize(..12) {
                0..3 => pair.client.act(&mut clients, &source, &mut random),
                3..6 => pair.server.act(&mut servers, &source, &mut random),
                6 => drop(pair.client.read_all(&mut servers)),
                7 => drop(pair.server.read_all(&mut clients)),
                _ => drop(pair.step()),
            }
        }
        let closers = random.usize(..3);
        for side in [&mut pair.client, &mut pair.server].into_iter().take(closers) {
            side.endpoint.close(pair.now);
        }
        (pair.client.device.is_paused, pair.server.device.is_paused) = (false, false);
        while pair.step() | pair.client.read_all(&mut servers) | pair.server.read_all(&mut clients)
        {
        }

        for cause in <[_; 2]>::from(pair.causes()) {
            assert_eq!(
                cause.map(EndCause::is_failure),
                (closers > 0).then_some(false),
                "seed {seed}"
            );
        }
        for (side, history) in [(&mut pair.client, clients), (&mut pair.server, servers)] {
            let mut sent = Vec::new();
            for (tag, (id, kind)) in (0..).zip(history.posted) {
                let completion = side.completion(id);
                assert!(completion.is_some(), "seed {seed}: {kind} {tag} never ended");
                sent.extend(
                    (kind == OperationKind::Send && completion == Some(SENT)).then_some(tag),
                );
            }
            assert_eq!(history.received, sent, "seed {seed}");
            // A driver frees the device's memory along with the transport.
            side.device.exposed.take_if(|_| closers > 0);
        }
        assert_eq!(budgets.map(|budget| budget.used()), [0, 0], "seed {seed}");
        assert!(source.is_unique(), "seed {seed}");
    }
}
