use std::{cell::RefCell, collections::BTreeMap, rc::Rc};

use super::*;

/// For each operation, the proxies that saw it posted, and those that saw it complete.
type Log = Rc<RefCell<BTreeMap<OperationId, (Vec<usize>, Vec<usize>)>>>;

struct RecordingProxy {
    number: usize,
    log: Log,
}

impl Proxy for RecordingProxy {
    fn post(&mut self, id: OperationId, operation: &mut Operation) -> Verdict {
        self.log.borrow_mut().entry(id).or_default().0.push(self.number);
        match operation {
            Operation::Check => Verdict::Answer(Output::Nothing),
            _ => Verdict::Forward,
        }
    }

    fn complete(&mut self, id: OperationId, _: &Result<Output, TransferError>) {
        self.log.borrow_mut().entry(id).or_default().1.insert(0, self.number);
    }
}

/// `None` if a proxy has held or finished the operation.
fn post(lanes: &mut Lanes, mut posted: Posted, effects: &mut Effects) -> Option<Routed> {
    match lanes.route(&mut posted) {
        Route::Transport(lane) => return Some(Routed { lane, posted }),
        route => route.end(posted, effects),
    }
    None
}

fn posted(id: u64, operation: Operation) -> Posted {
    Posted { id: OperationId(id), operation }
}

#[test]
fn proxies_come_and_go_anywhere_and_nothing_is_lost_reordered_or_closed_twice() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut lanes, mut effects, log) = (Lanes::new(), Effects::default(), Log::default());
        let (has_memory_lane, wire_up_at) = (random.bool(), random.usize(..36));
        let (mut proxies, mut routed, mut heads) = (Vec::new(), Vec::new(), Vec::new());
        for number in 0..30 {
            if number == wire_up_at {
                routed.extend(lanes.wire_up(has_memory_lane));
            }
            if random.bool() && !proxies.is_empty() {
                let (_, id) = proxies.remove(random.usize(..proxies.len()));
                assert!(lanes.remove_proxy(id) && !lanes.remove_proxy(id));
            } else if let Some(id) =
                lanes.add_proxy(Box::new(RecordingProxy { number, log: log.clone() }))
            {
                proxies.insert(0, (number, id));
            }

            let operation = posted(
                number as u64,
                if random.bool() { Operation::Flush } else { Operation::Fence },
            );
            let id = operation.id;
            heads.push(if has_memory_lane {
                LaneKind::of(&operation.operation)
            } else {
                LaneKind::Messages
            });
            routed.extend(post(&mut lanes, operation, &mut effects));
            lanes.complete(id, &Ok(Output::Nothing));
            lanes.complete(id, &Ok(Output::Nothing));
            let outermost_first: Vec<_> = proxies.iter().map(|(number, _)| *number).collect();
            assert_eq!(
                log.take().remove(&id).unwrap_or_default(),
                (outermost_first.clone(), outermost_first)
            );
        }
        assert!(
            routed
                .iter()
                .zip(0..)
                .all(|(routed, id)| (routed.posted.id.0, routed.lane) == (id, heads[id as usize]))
        );

        let mut held = Vec::new();
        let closed = lanes.close(&mut held).len();
        let transports = if wire_up_at < 30 { 1 + usize::from(has_memory_lane) } else { 0 };
        assert_eq!((closed, routed.len() + held.len()), (transports, 30), "seed {seed}");
        assert!(
            lanes.close(&mut held).is_empty()
                && effects.finished.is_empty()
                && log.borrow().is_empty()
        );
    }
}

#[test]
fn an_override_hides_an_operation_from_the_inner_lanes() {
    let (mut lanes, mut effects, log) = (Lanes::new(), Effects::default(), Log::default());
    lanes.wire_up(true);
    for number in 0..2 {
        lanes.add_proxy(Box::new(RecordingProxy { number, log: log.clone() }));
    }
    assert!(post(&mut lanes, posted(1, Operation::Check), &mut effects).is_none());
    let finished = effects.finished.pop_front().unwrap();
    let (id, result) = (finished.id, finished.into_result());
    lanes.complete(id, &result);
    assert_eq!((result, &log.borrow()[&id]), (Ok(Output::Nothing), &(vec![1], vec![])));
}
