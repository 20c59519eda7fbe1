use std::rc::Rc;

use super::{device::DEVICE, *};
use crate::endpoint::memory::{Grant, Region, Rights};

pub(super) const NAME: &str = "table";

impl Pair {
    /// Gives the server a new region of zeros, in place of any earlier one.
    pub(super) fn grant(&mut self, len: usize, rights: Rights) -> Rc<Region> {
        let device = (self.transport == Transport::Verbs).then(|| DEVICE.into());
        let region = Rc::new(Region::new(NAME.into(), len, device).unwrap());
        self.server.endpoint.domain().grant(Grant { region: region.clone(), rights });
        region
    }

    pub(super) fn post(&mut self, operation: Operation) -> OperationId {
        self.client.endpoint.post(operation).unwrap()
    }

    fn result_of(&mut self, operation: Operation) -> Completion {
        let id = self.post(operation);
        self.run();
        self.client.completion(id).unwrap()
    }
}

pub(super) fn put(offset: u64, payload: impl Into<Payload>) -> Operation {
    Operation::Put { region: NAME.into(), offset, payload: payload.into() }
}

pub(super) fn get(offset: u64, len: usize) -> Operation {
    Operation::Get { region: NAME.into(), offset, len }
}

fn atomic(offset: u64, width: Width, atomic: Atomic<u64>) -> Operation {
    Operation::Atomic { region: NAME.into(), offset, width, atomic }
}

fn denied(denial: Denial) -> Completion {
    Completion::Failed(TransferError::Denied(denial))
}

/// An atomic that is likely to meet the values that others have left, and its effect on `model`.
fn random_atomic(random: &mut fastrand::Rng, model: &mut [u8]) -> (Operation, Output) {
    let width = [Width::U32, Width::U64][random.usize(..2)];
    let offset = random.usize(..16 / width.bytes()) * width.bytes();
    let word = &mut model[offset..][..width.bytes()];
    let old = (&*word).get_uint_le(width.bytes());
    let operand =
        [0, 1, old, u64::MAX, random.u64(..)][random.usize(..5)] >> (64 - 8 * width.bytes());
    let expected = if random.bool() { old } else { operand };
    let (change, new) = [
        (Atomic::Add(operand), old.wrapping_add(operand)),
        (Atomic::And(operand), old & operand),
        (Atomic::Or(operand), old | operand),
        (Atomic::Xor(operand), old ^ operand),
        (Atomic::Swap(operand), operand),
        (
            Atomic::CompareSwap { expected, new: operand },
            if old == expected { operand } else { old },
        ),
    ][random.usize(..6)];
    word.copy_from_slice(&new.to_le_bytes()[..width.bytes()]);
    (atomic(offset as u64, width, change), Output::Word(old))
}

#[test]
fn any_mix_of_operations_completes_in_order_as_if_run_one_by_one() {
    const LEN: usize = 300 * KIB;
    let source = pattern(LEN);
    for (seed, transport) in (0..24).zip(Transport::ALL.into_iter().cycle()) {
        let (mut random, mut model) = (fastrand::Rng::with_seed(seed), vec![0; LEN]);
        let mut pair =
            Pair::new(Protocol::Weft, transport, false, [(); 2].map(|()| large_budget().into()));
        let (region, mut expected) = (pair.grant(LEN, Rights::ALL), Vec::new());
        let wire_up_at = random.usize(..40);
        for step in 0..40 {
            if step == wire_up_at {
                pair.establish();
            }
            let len = [0, 1, random.usize(..100), random.usize(..LEN)][random.usize(..4)];
            let offset = random.usize(..=(LEN - len).min(30));
            let bytes = source.slice(LEN - len..);
            let (operation, output) = match random.usize(..8) {
                0 | 1 => {
                    model[offset..][..len].copy_from_slice(&bytes);
                    let parts = [bytes.slice(..len / 3), bytes.slice(len / 3..)];
                    (put(offset as u64, Payload::gather(parts)), Output::Nothing)
                }
                2 => {
                    let read = Output::Bytes(model[offset..][..len].to_vec().into());
                    expected.push((pair.post(get(offset as u64, len)), Completion::Done(read)));
                    (Operation::Fence, Output::Nothing)
                }
                3 => (Operation::Send { tag: 0, payload: bytes.into() }, Output::Nothing),
                4 => {
                    expected.push((
                        pair.post(put(LEN as u64, "x")),
                        denied(Denial::OutOfBounds { region_len: LEN as u64 }),
                    ));
                    (Operation::Flush, Output::Nothing)
                }
                _ => random_atomic(&mut random, &mut model),
            };
            expected.push((pair.post(operation), Completion::Done(output)));
            if random.usize(..4) == 0 {
                pair.step();
            }
        }
        pair.client.endpoint.close(pair.now);
        pair.run();
        let completions: Vec<_> =
            iter::from_fn(|| pair.client.endpoint.poll_completion()).collect();
        assert!(completions == expected && region.read(0, LEN).unwrap() == model, "seed {seed}");
        assert_eq!(cause(&pair.client.endpoint), Some(EndCause::Closed));
    }
}

#[test]
fn a_refused_access_says_why_changes_nothing_and_spares_the_connection() {
    for transport in Transport::ALL {
        let mut pair = Pair::on(transport);
        let add = |offset, width| atomic(offset, width, Atomic::Add(1));
        let past_the_end = Denial::OutOfBounds { region_len: 20 };
        assert_eq!(pair.result_of(get(0, 1)), denied(Denial::NoSuchRegion));
        for (rights, operation, denial) in [
            (Rights::READ, put(0, "x"), Denial::NoRight),
            (Rights::WRITE, get(0, 1), Denial::NoRight),
            (Rights { atomic: false, ..Rights::ALL }, add(0, Width::U64), Denial::NoRight),
            (Rights::ALL, put(19, "xy"), past_the_end.clone()),
            (Rights::ALL, put(21, ""), past_the_end.clone()),
            (Rights::ALL, get(u64::MAX, 2), past_the_end.clone()),
            (Rights::ALL, add(16, Width::U32), past_the_end),
            (Rights::ALL, add(4, Width::U64), Denial::Misaligned),
        ] {
            let region = pair.grant(20, rights);
            assert_eq!(pair.result_of(operation), denied(denial), "{transport}");
            assert_eq!(region.read(0, 20).unwrap(), [0; 20][..]);
        }
        let region = Rc::new(Region::new(NAME.into(), 8, Some("another".into())).unwrap());
        pair.server.endpoint.domain().grant(Grant { region, rights: Rights::ALL });
        assert_eq!(pair.result_of(add(0, Width::U64)), denied(Denial::AtomicsElsewhere));
        assert_eq!(pair.result_of(put(0, "x")), SENT);
        assert_eq!(pair.client.endpoint.counters().accesses_denied, 10);
    }
}

#[test]
fn work_behind_a_stale_key_follows_the_region_and_runs_once() {
    let mut pair = Pair::on(Transport::Verbs);
    let old = pair.grant(8, Rights::ALL);
    let add = || atomic(0, Width::U64, Atomic::Add(1));
    pair.result_of(add());
    let new = pair.grant(8, Rights::ALL);
    let ids = [(); 40].map(|()| pair.post(add()));
    pair.run();
    for (before, id) in (0..).zip(ids) {
        assert_eq!(pair.client.completion(id), Some(Completion::Done(Output::Word(before))));
    }
    assert_eq!((old.read(0, 1).unwrap()[0], new.read(0, 1).unwrap()[0]), (1, 40));
    assert_eq!(pair.client.device.lanes_opened, 2);
}

#[test]
fn an_emulated_atomic_tries_again_when_its_neighbour_changes() {
    let mut pair = Pair::on(Transport::Verbs);
    let region = pair.grant(8, Rights::ALL);
    let id = pair.post(atomic(4, Width::U32, Atomic::Add(7)));
    for neighbour in 1..=3 {
        region.write(0, &[neighbour]).unwrap();
        while pair.client.device.work_done < neighbour.into() {
            pair.step();
        }
        assert_eq!(pair.client.completion(id), None);
    }
    pair.run();
    assert_eq!(pair.client.completion(id), Some(Completion::Done(Output::Word(0))));
    assert_eq!(region.read(0, 8).unwrap(), [3, 0, 0, 0, 7, 0, 0, 0][..]);
}

#[test]
fn a_release_stops_a_put_that_is_under_way() {
    let mut pair = Pair::weft();
    let region = pair.grant(600 * KIB, Rights::ALL);
    let id = pair.post(put(0, vec![1; 600 * KIB]));
    for frame in [(); 2].map(|()| next_bytes(&mut pair.client.endpoint, pair.now)) {
        pair.server.endpoint.handle_bytes(pair.now, &frame);
    }
    pair.server.endpoint.domain().revoke(NAME);
    pair.run();
    assert_eq!(pair.client.completion(id), Some(denied(Denial::NoSuchRegion)));
    assert_eq!(region.read(256 * KIB - 1, 2).unwrap(), [1, 0][..]);
}

#[test]
fn a_device_without_resources_fails_the_access_alone() {
    let sides: [fn(&mut Pair) -> &mut Side; 2] = [|pair| &mut pair.client, |pair| &mut pair.server];
    for side in sides {
        let mut pair = Pair::on(Transport::Verbs);
        pair.grant(8, Rights::ALL);
        side(&mut pair).device.is_exhausted = true;
        let Completion::Failed(error) = pair.result_of(put(0, "x")) else { panic!("it succeeded") };
        assert!(error.to_string().ends_with("exhausted"), "{error}");
        side(&mut pair).device.is_exhausted = false;
        assert_eq!(pair.result_of(put(0, "x")), SENT);
    }
}

#[test]
fn a_raw_peer_takes_messages_and_nothing_else() {
    let mut pair = Pair::connecting(Protocol::Raw, false, large_budget());
    let active = Operation::SendActive { handler: 1, payload: "".into() };
    let refused = [put(0, "x"), active, Operation::Fence, Operation::Flush, Operation::Check]
        .map(|operation| (operation.kind(), pair.post(operation)));
    let message = pair.send(0, pattern(MAX_EAGER + 1));
    pair.establish();
    pair.run();
    for (kind, id) in refused {
        assert_eq!(pair.client.completion(id), failed(TransferError::Unsupported(kind)));
    }
    pair.server.take(TagFilter::ANY).unwrap();
    pair.run();
    assert_eq!((pair.client.completion(message), pair.server.device.work_done), (Some(SENT), 0));
}

#[test]
fn no_frames_panic_either_side_or_lose_an_operation() {
    for (seed, transport) in (0..3000).zip(Transport::ALL.into_iter().cycle()) {
        let (mut random, mut pair) = (fastrand::Rng::with_seed(seed), Pair::on(transport));
        let region = pair.grant(16, Rights::READ);
        let ids =
            [get(0, 4), put(0, "abcd"), Operation::Flush].map(|operation| pair.post(operation));
        for _ in 0..6 {
            let segment = [0, 0, 4, 10, 22][random.usize(..5)];
            let mut frame = vec![random.u8(..18), 0, 0, segment, 0, 0, 0, 4 * random.u8(..3)];
            frame.extend([0, 1, 8, u64::MAX][random.usize(..4)].to_be_bytes());
            frame.extend(
                [&[random.u8(..10)][..], &[0; 16], NAME.as_bytes()]
                    .concat()
                    .iter()
                    .take(segment.into()),
            );
            let side = if random.bool() { &mut pair.client } else { &mut pair.server };
            side.endpoint.handle_bytes(pair.now, &frame);
            pair.step();
        }
        pair.client.endpoint.abort(pair.now, EndCause::Aborted.into());
        assert!(ids.into_iter().all(|id| pair.client.completion(id).is_some()), "seed {seed}");
        assert_eq!(region.read(0, 16).unwrap(), [0; 16][..], "seed {seed}");
    }
}

#[test]
fn a_peer_that_asks_without_reading_is_cut_off() {
    for transport in Transport::ALL {
        let (mut pair, mut asker) = (Pair::on(transport), Pair::on(transport));
        pair.grant(8, Rights::READ);
        asker.post(get(0, 8));
        asker.client.endpoint.poll_device();
        let request = next_bytes(&mut asker.client.endpoint, asker.now);
        pair.server.endpoint.handle_bytes(pair.now, &request.repeat(1000));
        assert!(pair.server.endpoint.end().unwrap().to_string().contains("without reading"));
    }
}

#[test]
fn a_peer_opens_one_lane_at_a_time() {
    let mut pair = Pair::on(Transport::Verbs);
    let open = Frame::from(Header::OpenLane(LaneAddress { qp_number: 1, first_packet: 0 }));
    for expected in [None, Some(EndCause::ProtocolError)] {
        pair.server.endpoint.handle_bytes(pair.now, open.chunk());
        assert_eq!(cause(&pair.server.endpoint), expected);
    }
}
