use std::sync::{
    Arc, Mutex,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use futures_util::{
    FutureExt,
    future::{LocalBoxFuture, join_all},
};
use weft::*;

use super::{Lab, operations::Counter, target::REASON};
use crate::{conformance::noise, harness::eventually};

struct Completions(Arc<Mutex<Vec<OperationId>>>);

impl Proxy for Completions {
    fn complete(&mut self, id: OperationId, _: &Result<Output, TransferError>) {
        self.0.lock().unwrap().push(id);
    }
}

/// Operations of every kind, whose results show that each ran after the one before it.
fn one_of_each(connection: &Connection) -> Vec<LocalBoxFuture<'static, Result<(), TransferError>>> {
    assert_eq!(connection.info().state, State::Connecting);
    let (data, long) = (connection.region("data"), noise(2, 300 << 10));
    let expect =
        |expected: u32| move |old: Result<u32, _>| old.map(|old| assert_eq!(old, expected));
    vec![
        connection.send(1, long.clone()).boxed_local(),
        data.put(0, long).boxed_local(),
        data.put(0, 7_u32.to_le_bytes().to_vec()).boxed_local(),
        connection.send_active(1, "active").boxed_local(),
        data.atomic(0, Atomic::Add(1)).map(expect(7)).boxed_local(),
        data.atomic(0, Atomic::Swap(9)).map(expect(8)).boxed_local(),
        data.get(0, 1).map(|got| got.map(|got| assert_eq!(got, [9][..]))).boxed_local(),
        connection.send(2, "short").boxed_local(),
        connection.flush().boxed_local(),
    ]
}

pub(super) async fn operations_before_wire_up_complete_in_order(lab: Lab) {
    let (connection, completed) = (lab.connect("echo"), Arc::default());
    connection.add_proxy(Completions(Arc::clone(&completed))).unwrap();
    let results = join_all(one_of_each(&connection)).await;
    assert_eq!(results, vec![Ok(()); 9]);
    let completed = completed.lock().unwrap().clone();
    assert!(completed.len() == 9 && completed.is_sorted(), "{completed:?}");
    for tag in [1, 2] {
        assert_eq!(connection.receive(TagFilter::ANY).await.unwrap().tag, tag);
    }
}

pub(super) async fn operations_before_a_reject_all_fail_with_its_reason(lab: Lab) {
    let connection = lab.connect("cordon");
    let results = join_all(one_of_each(&connection)).await;
    let end = connection.ended().await;
    assert_eq!(end.rejection().unwrap().reason, REASON);
    assert_eq!(results, vec![Err(TransferError::Ended(end)); 9]);
}

pub(super) async fn proxies_go_on_and_off_under_load_and_nothing_is_lost(lab: Lab) {
    let total = if lab.transport == Transport::Verbs { 200 } else { 5000 };
    let (connection, seen) = (lab.connect("echo"), Arc::new(AtomicU64::new(0)));
    let (data, mut random, mut proxies) =
        (connection.region("data"), fastrand::Rng::with_seed(1), Vec::new());
    let post = |number: u64| {
        data.atomic(0, Atomic::Add(number)).detach().unwrap();
        connection.send(number, number.to_string()).detach().unwrap();
    };
    (0..32).for_each(post);
    for number in 0..total {
        match random.usize(..3) {
            0 if proxies.len() < 4 => {
                proxies.push(connection.add_proxy(Counter(seen.clone())).unwrap())
            }
            1 if !proxies.is_empty() => {
                assert!(connection.remove_proxy(proxies.remove(random.usize(..proxies.len()))))
            }
            _ => connection.set_timing(random.bool()).unwrap(),
        }
        (number + 32..total).take(1).for_each(post);
        let echo = connection.receive(TagFilter::ANY).await.unwrap();
        assert_eq!((echo.tag, echo.payload), (number, number.to_string().into()));
    }
    connection.flush().await.unwrap();
    assert_eq!(data.atomic(0, Atomic::Add(0)).await, Ok((0..total).sum::<u64>()));
    assert!(seen.load(Relaxed) > 0 && connection.info().counters.messages_received == total);
}

pub(super) async fn a_dropped_future_neither_frees_nor_keeps_its_buffer(lab: Lab) {
    let connection = lab.connect("main");
    let (data, payload) = (connection.region("data"), noise(3, 200 << 10));
    data.get(0, 1).await.unwrap();
    lab.signal_target("STOP").await;
    let (put, get) = (data.put(0, payload.clone()), data.get(0, payload.len()));
    // The worker's next turn starts them.
    tokio::task::yield_now().await;
    tokio::task::yield_now().await;
    // On verbs a stopped peer does not hold it up, so it may even have finished.
    assert!(!put.withdraw() && (!payload.is_unique() || connection.info().counters.puts == 1));
    drop(get);
    lab.signal_target("CONT").await;
    eventually("the buffer", async || payload.is_unique().then_some(())).await;
    assert!(data.get(0, payload.len()).await.unwrap() == payload);
}
