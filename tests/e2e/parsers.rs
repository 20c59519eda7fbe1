//! The fuzz targets' checks, on their seeds and on seeded damage to them. `make fuzz` goes further.

#[allow(unreachable_pub, reason = "the fuzz package exports them")]
#[path = "../fuzz/src/checks/mod.rs"]
mod checks;

use std::panic;

use fastrand::Rng;
use weft::Address;
use weft_client::{hostlist, spelling};

fn holds(target: checks::Target, rounds: usize) {
    let (seeds, mut rng) = ((target.seeds)(), Rng::with_seed(1));
    for (round, seed) in seeds.iter().cycle().take(seeds.len() + rounds).enumerate() {
        let mut input = seed.clone();
        for _ in 0..if round < seeds.len() { 0 } else { rng.usize(1..5) } {
            let other = &seeds[rng.usize(..seeds.len())];
            damage(&mut input, other, &mut rng);
        }
        let result = panic::catch_unwind(|| (target.check)(&input));
        assert!(result.is_ok(), "round {round}: b\"{}\"", input.escape_ascii());
    }
}

/// Replaces a few bytes: mostly with as many, so that what follows keeps its place.
fn damage(input: &mut Vec<u8>, other: &[u8], rng: &mut Rng) {
    let start = rng.usize(..=input.len());
    let end = input.len().min(start + (1 << rng.u8(..4)));
    let old = input[start..end].iter();
    let new: Vec<u8> = match rng.u8(..8) {
        0 => Vec::new(),
        1 => other[rng.usize(..other.len())..].iter().copied().take(rng.usize(..64)).collect(),
        2 => old.map(|_| 0).collect(),
        3 => old.map(|_| 0xff).collect(),
        4 => old.map(|_| rng.u8(..)).collect(),
        5 => old.map(|_| other[rng.usize(..other.len())]).collect(),
        _ => old.map(|byte| byte.wrapping_add_signed(rng.i8(-1..=1))).collect(),
    };
    input.splice(start..end, new);
}

#[test]
fn private_data_reads_back_and_only_an_accept_lets_a_client_go_on() {
    holds(checks::PRIVATE_DATA, 3000);
}

#[test]
fn any_frames_end_each_operation_once_and_touch_only_granted_memory() {
    holds(checks::FRAMES, 1500);
}

#[test]
fn after_any_datagrams_a_node_comes_to_hold_nothing() {
    holds(checks::DATAGRAMS, 200);
}

#[test]
fn after_any_bytes_on_its_streams_a_node_comes_to_hold_nothing() {
    holds(checks::STREAMS, 200);
}

#[test]
fn any_mads_leave_each_caller_answered_once_and_no_wrong_path_cached() {
    holds(checks::MADS, 1000);
}

#[test]
fn each_ibacm_request_gets_one_reply_wherever_its_bytes_are_cut() {
    holds(checks::IBACM_MESSAGES, 3000);
}

#[test]
fn any_ibacm_file_reads_the_same_from_another_editor() {
    holds(checks::IBACM_FILES, 3000);
}

#[test]
fn host_lists_and_values_read_back_what_they_print() {
    holds(checks::TEXT, 5000);
}

#[test]
fn any_record_from_a_probe_gives_a_well_formed_event_or_none() {
    holds(checks::TRACE_RECORDS, 3000);
}

#[test]
fn fields_are_found_in_btf_and_a_damaged_file_is_survived() {
    holds(checks::BTF, 3000);
}

#[test]
fn any_netlink_reply_or_process_file_yields_no_more_than_it_holds() {
    holds(checks::RESOURCES, 5000);
}
