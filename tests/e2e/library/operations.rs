use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use futures_util::future::join_all;
use weft::*;

use super::{Lab, order, target::DATA_LEN};
use crate::conformance::noise;

/// Where the form of an operation changes: inline, one buffer, a whole number of buffers, and one
/// frame. A message's header takes 16 bytes of the first two.
const THRESHOLDS: [usize; 6] = [128 - 16, 128, (16 << 10) - 16, 16 << 10, 64 << 10, 256 << 10];
/// On verbs, a longer put or get is registered in place, and a longer message goes by rendezvous.
pub(super) const MAX_COPIED: usize = 4 << 20;

/// Counts the operations that it has forwarded and that have completed.
pub(super) struct Counter(pub(super) Arc<AtomicU64>);

impl Proxy for Counter {
    fn complete(&mut self, _: OperationId, _: &Result<Output, TransferError>) {
        self.0.fetch_add(1, Relaxed);
    }
}

pub(super) async fn every_operation_works_bare(lab: Lab) {
    let connection = lab.connect("echo");
    every_operation(&lab, &connection).await;
    assert_eq!(connection.info().timings, None);
}

pub(super) async fn every_operation_works_through_one_proxy(lab: Lab) {
    let connection = lab.connect("echo");
    connection.set_timing(true).unwrap();
    every_operation(&lab, &connection).await;
    let ConnectionInfo { timings: Some(timings), counters, .. } = connection.info() else {
        panic!("no timings")
    };
    let puts = &timings[&OperationKind::Put];
    assert_eq!(
        (timings.len(), puts.durations.count(), puts.bytes),
        (9, counters.puts, counters.bytes_put)
    );
}

pub(super) async fn every_operation_works_through_two_proxies(lab: Lab) {
    let (connection, count) = (lab.connect("echo"), Arc::new(AtomicU64::new(0)));
    connection.add_proxy(Counter(count.clone())).unwrap();
    connection.set_timing(true).unwrap();
    every_operation(&lab, &connection).await;
    let timings = connection.info().timings.unwrap();
    assert_eq!(
        timings.values().map(|timing| timing.durations.count() + timing.failed).sum::<u64>(),
        count.load(Relaxed)
    );
}

async fn every_operation(lab: &Lab, connection: &Connection) {
    let (data, mut handler) = (connection.region("data"), lab.node.handler(9).unwrap());
    let info = data.describe().await.unwrap();
    assert_eq!((info.len, info.rights, info.serves_atomics), (DATA_LEN as u64, Rights::ALL, true));

    let source = noise(1, 1 << 20);
    let around =
        THRESHOLDS.into_iter().flat_map(|threshold| [threshold - 1, threshold, threshold + 1]);
    for (index, len) in [0, 1].into_iter().chain(around).enumerate() {
        let (whole, other) = (source.slice(index..index + len), source.slice(source.len() - len..));
        let gathered = || Payload::gather([other.slice(..len / 2), other.slice(len / 2..)]);
        // The gathered forms are tried on either side of each threshold, and not below it as well.
        let forms = [(whole.clone().into(), &whole), (gathered(), &other)];
        for (payload, expected) in forms.into_iter().take(if index % 3 == 2 { 1 } else { 2 }) {
            data.put(index as u64, payload.clone()).await.unwrap();
            assert!(data.get(index as u64, len).await.unwrap() == expected, "a put of {len}");
            connection.send(len as u64, payload.clone()).await.unwrap();
            assert!(
                connection.receive(len as u64).await.unwrap().payload == expected,
                "a send of {len}"
            );
            match connection.send_active(9, payload).await {
                Ok(()) => assert!(
                    handler.receive().await.payload == expected,
                    "an active message of {len}"
                ),
                Err(error) => {
                    assert_eq!(error, TransferError::TooLarge { len, limit: MAX_ACTIVE_MESSAGE })
                }
            }
        }
    }
    assert_eq!(connection.info().counters.messages_fetched, 0);

    data.put(0, vec![0xee; 24]).await.unwrap();
    every_atomic::<u32>(&data, 12, u32::MAX).await;
    assert_eq!(data.get(8, 4).await.unwrap(), [0xee; 4][..], "the other half of the word");
    every_atomic::<u32>(&data, 8, u32::MAX).await;
    every_atomic::<u64>(&data, 8, u64::MAX).await;
    assert_eq!(data.get(0, 24).await.unwrap(), [[0xee; 8], [0; 8], [0xee; 8]].concat());

    let before = data.get(0, 3);
    connection.fence().unwrap();
    data.put(0, "new").detach().unwrap();
    connection.flush().await.unwrap();
    assert_eq!(
        (before.await.unwrap(), data.get(0, 3).await.unwrap()),
        (vec![0xee; 3].into(), "new".into())
    );
    connection.check().await.unwrap();

    let (purged, withdrawn) = (data.put(0, "bad"), connection.send(1, source.clone()));
    assert!(withdrawn.withdraw() && connection.purge() == 1);
    assert_eq!(
        (purged.await, data.get(0, 3).await.unwrap()),
        (Err(TransferError::Cancelled), "new".into())
    );
    assert_eq!(connection.close().await.cause(), EndCause::Closed);
}

/// Each atomic, once fetching and once posting. It leaves the word at zero.
async fn every_atomic<W>(data: &RemoteRegion, offset: u64, max: W)
where
    W: Word + From<u8> + Copy + PartialEq + std::fmt::Debug,
{
    let word = W::from;
    let steps = [
        (Atomic::Swap(max), max),
        (Atomic::Add(word(13)), word(12)),
        (Atomic::And(word(6)), word(4)),
        (Atomic::Or(word(5)), word(5)),
        (Atomic::Xor(word(3)), word(6)),
        (Atomic::CompareSwap { expected: word(7), new: word(1) }, word(6)),
        (Atomic::CompareSwap { expected: word(6), new: word(0) }, word(0)),
    ];
    for (atomic, after) in steps {
        data.atomic(offset, atomic).detach().unwrap();
        let held = data.get(offset, size_of::<W>()).await.unwrap();
        assert_eq!(held, after.into().to_le_bytes()[..size_of::<W>()], "{atomic:?}");
    }
    let mut before = word(0);
    for (atomic, after) in steps {
        assert_eq!(data.atomic(offset, atomic).await, Ok(before), "{atomic:?}");
        before = after;
    }
}

pub(super) async fn eight_connections_race_mixed_atomics_and_the_totals_are_exact(lab: Lab) {
    let rounds = if lab.transport == Transport::Verbs { 15 } else { 500 };
    let racers = (0..8).map(async |racer| {
        let (words, mut tickets) = (lab.connect("main").region("small"), Vec::new());
        for _ in 0..rounds {
            words.atomic(0, Atomic::Add(1_u64 << 32 | 1)).detach().unwrap();
            words.atomic(4, Atomic::Add(3_u32)).detach().unwrap();
            tickets.push(words.atomic(0, Atomic::Add(1_u32)).await.unwrap());

            // Each racer has a bit of its own in the low half, while the high half counts.
            let bit = 1 << racer;
            assert_eq!(words.atomic(8, Atomic::Or(bit)).await.unwrap() & bit, 0_u32);
            words.atomic(8, Atomic::Add(1_u64 << 32)).detach().unwrap();
            assert_ne!(
                words.atomic(8, Atomic::Xor(u64::from(bit))).await.unwrap() & u64::from(bit),
                0
            );
        }
        tickets
    });
    let mut tickets = join_all(racers).await.concat();
    let total = 8 * rounds;
    tickets.sort_unstable();
    tickets.dedup();
    assert_eq!(tickets.len(), total as usize, "two racers drew one ticket");
    let words = order(&lab.connect("main"), "read small").await;
    assert_eq!(words[..16], [2 * total, 4 * total, 0, total].map(u32::to_le_bytes).concat());
}

pub(super) async fn a_handler_takes_what_waited_and_what_comes_later(lab: Lab) {
    let connections = [lab.connect("main"), lab.connect("other")];
    for (connection, call) in [(0, "call 1"), (0, "call 2"), (0, "call 01"), (1, "call 001")] {
        order(&connections[connection], call).await;
    }
    let mut handler = lab.node.handler(1).unwrap();
    assert!(matches!(lab.node.handler(1), Err(Error::HandlerTaken(1))));
    drop(handler.claim().await);
    for (connection, call) in [(1, "call 001"), (0, "call 1"), (0, "call 01")] {
        let message = handler.receive().await;
        assert_eq!(
            (message.connection.id(), message.payload),
            (connections[connection].id(), call.into())
        );
    }
    let (later, _) = tokio::join!(handler.receive(), order(&connections[1], "call +1"));
    assert_eq!(later.payload, "call +1");
    connections[0].close().await;
    assert_eq!(lab.node.handler(2).unwrap().receive().await.payload, "call 2");
}

pub(super) async fn puts_and_gets_too_long_to_copy_arrive_intact(lab: Lab) {
    let (data, payload) = (lab.connect("main").region("data"), noise(1, MAX_COPIED + 1));
    data.put(3, Payload::gather([payload.slice(..100), payload.slice(100..)])).await.unwrap();
    assert!(data.get(3, payload.len()).await.unwrap() == payload);
}

pub(super) async fn large_messages_go_by_rendezvous_before_and_after_a_region_is_used(lab: Lab) {
    let (connection, payload) = (lab.connect("echo"), noise(1, MAX_COPIED + 1));
    for round in 1..=3 {
        connection.send(0, payload.clone()).await.unwrap();
        assert!(connection.receive(0).await.unwrap().payload == payload);
        assert_eq!(connection.region("data").atomic(0, Atomic::Add(1u64)).await, Ok(round - 1));
        let fetched = if lab.transport == Transport::Verbs { round } else { 0 };
        assert_eq!(connection.info().counters.messages_fetched, fetched);
    }
}
