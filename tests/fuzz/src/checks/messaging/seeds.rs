//! Conversations with a real peer.

use super::{script::Recording, *};

fn pair(options: u8) -> Recording<Harness, Harness> {
    Recording::new(options, Harness::new(options), Harness::new(options ^ SECOND))
}

/// Long enough for acknowledgements, and for what was lost to be sent again.
fn settle(recording: &mut Recording<Harness, Harness>) {
    recording.both(&[WAIT, 1]).both(&[WAIT, 2]).both(&[WAIT, 3]);
}

/// Messages of each kind in both directions, a ping, and a goodbye.
fn exchange(mut recording: Recording<Harness, Harness>) -> Vec<u8> {
    recording.theirs(&[SEND, 1]).theirs(&[SEND, 2]).ours(&[SEND, 0]).ours(&[SEND, 2]);
    settle(recording.both(&[PING, 0]));
    let counters = recording.ours.engine.status().counters;
    assert_eq!((counters.messages_received, counters.messages_delivered), (2, 2));
    recording.ours(&[RECEIVE]).theirs(&[REMOVE]).script()
}

pub(in super::super) fn datagrams() -> Vec<Vec<u8>> {
    let mut seeds = vec![exchange(pair(0)), exchange(pair(KEYED))];
    let met = || {
        let mut recording = pair(0);
        recording.theirs(&[PING, 0]).both(&[WAIT, 1]);
        recording
    };

    let mut gaps = met();
    gaps.lose(1).theirs(&[SEND, 1]).theirs(&[SEND, 1]).lose(1).ours(&[SEND, 1]).ours(&[SEND, 3]);
    settle(&mut gaps);
    assert!(gaps.ours.engine.status().counters.retransmits > 0);

    let mut cancelled = met();
    cancelled.lose(1).theirs(&[SEND, 2]).theirs(&[CANCEL]).lose(1).ours(&[SEND, 2]).ours(&[CANCEL]);
    settle(&mut cancelled);

    let mut probed = met();
    probed.both(&[MESH]).both(&[PING, 1]);
    (0..3).for_each(|_| settle(&mut probed));

    seeds.extend([gaps, cancelled, probed].map(|recording| recording.script()));
    seeds
}

pub(in super::super) fn streams() -> Vec<Vec<u8>> {
    let mut seeds = [NO_RAILS, NO_RAILS | KEYED].map(|options| exchange(pair(options))).to_vec();
    for options in [0, SECOND | KEYED, NO_RAILS] {
        let (mut called, mut calling, mut asked) = (pair(options), pair(options), pair(options));
        called.theirs(&[SEND, 1]).ours(&[HANG_UP, 2]).theirs(&[SEND, 1]);
        calling.ours(&[SEND, 1]).theirs(&[REMOVE]).ours(&[SEND, 1]);
        asked.both(&[MESH]);
        for mut recording in [called, calling, asked] {
            settle(&mut recording);
            seeds.push(recording.script());
        }
    }
    let mut refused = Recording::new(0, Harness::new(0), Harness::new(SECOND | KEYED));
    seeds.push(refused.both(&[SEND, 1]).script());
    seeds
}
