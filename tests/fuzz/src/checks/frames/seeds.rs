//! Conversations with a real peer.

use weft_protocol::endpoint::State;

use super::{script::Recording, *};

const LONG_MESSAGE: u8 = OPERATIONS - 1;

fn connect(options: u8) -> Recording<Side, Side> {
    let peer = Side::new((options ^ CLIENT) & !ECHO);
    let mut recording = Recording::new(options, Side::new(options), peer);
    recording.both(&[WAIT, 0]);
    assert_eq!(recording.ours.endpoint.state(), State::Established);
    recording
}

pub(in super::super) fn all() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for options in [0, VERBS, KEYED, KEYED | CLIENT | VERBS] {
        let mut recording = connect(options);
        for operation in 0..LONG_MESSAGE {
            recording.both(&[POST, operation]);
        }
        let counters = recording.ours.endpoint.counters();
        assert_eq!((counters.messages_received, counters.gets, counters.atomics), (2, 1, 2));
        recording.ours(&[RECEIVE]).both(&[WAIT, 4]).both(&[WAIT, 4]).theirs(&[CLOSE]);
        assert_eq!(recording.ours.endpoint.state(), State::Closed);
        seeds.push(recording.script());

        let mut recording = connect(options);
        recording.ours(&[POST, LONG_MESSAGE]).theirs(&[RECEIVE]).ours(&[REVOKE]).theirs(&[POST, 3]);
        seeds.push(recording.ours(&[POST, LONG_MESSAGE]).ours(&[WITHDRAW]).ours(&[CLOSE]).script());
    }
    for mood in 0..device::MOODS.len() as u8 {
        let mut recording = connect(VERBS);
        recording.ours(&[DEVICE, mood]).ours(&[POST, 3]).ours(&[POST, 8]);
        // The peer's message stays out of the script only while the device can read it.
        recording.ours(&[DEVICE, mood % 2]).theirs(&[POST, LONG_MESSAGE]).ours(&[DEVICE, 0]);
        assert_eq!(recording.ours.endpoint.counters().messages_fetched, 1);
        seeds.push(recording.script());
    }
    for options in [ECHO, RAW, RAW | ECHO, RAW | CLIENT | VERBS] {
        let mut recording = connect(options);
        recording.theirs(&[POST, 0]).theirs(&[POST, 1]).ours(&[RECEIVE]).ours(&[CLOSE]);
        seeds.push(recording.script());
    }
    seeds.push(past_all_credit());
    seeds
}

/// No real peer does this, so the frame is written as `dataplane/protocol/wire-protocol.md` has it.
fn past_all_credit() -> Vec<u8> {
    const LENGTH: u32 = 200_000;
    let first = [&[BYTES][..], &(1 << 24 | LENGTH).to_be_bytes(), &LENGTH.to_be_bytes(), &[0; 8]];
    let mut recording = connect(0);
    for _ in 0..8 {
        recording.ours(&first.concat()).ours(&[ZEROS]);
    }
    let endpoint = &recording.ours.endpoint;
    assert!(endpoint.counters().messages_received > 0);
    assert!(endpoint.end().is_some_and(|end| end.to_string().contains("more than its credit")));
    recording.script()
}
