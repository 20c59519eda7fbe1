//! Jobs on two simulated nodes, and what is said of them.

use std::time::UNIX_EPOCH;

use weft_host::netlink::resources::{CmId, CounterSet, QueuePair};
use weft_proto::v1::{trace_event::Detail, *};

use super::{simulation::*, *};

#[test]
fn a_job_that_runs_and_then_idles_is_healthy_and_is_not_stored_again() {
    let mut pair = Pair::new(&[7]);
    let saves = pair.nodes[0].saves;
    pair.run(100, |nodes| send(nodes, 7, 500_000, 500_000));
    pair.run(100, |_| {});
    assert_eq!([1, 2].map(|nodes| pair.verdict(7, nodes)), ["healthy n0"; 2]);
    assert!(pair.nodes[0].saves <= saves + 1 && pair.nodes[0].changes.is_empty());
}

#[test]
fn a_blocked_job_stalls_and_recovers_and_its_idle_and_busy_neighbours_do_neither() {
    let mut pair = Pair::new(&[7, 8, 9]);
    pair.run(20, |nodes| [7, 9].into_iter().for_each(|pid| send(nodes, pid, 1000, 1000)));
    pair.nodes[0].path = "path.roce_blocked";
    send(&mut pair.nodes, 7, 128, 0);
    let mut rewinds = [0xff_ffff - 63, 64].into_iter().cycle();
    pair.run(20, |nodes| {
        send(nodes, 7, rewinds.next().unwrap(), 0);
        send(nodes, 9, 1000, 1000);
        nodes[0].count(TIMEOUTS, 15);
    });
    assert_eq!(
        [7, 8, 9].map(|pid| pair.verdict(pid, 2)),
        ["path.roce_blocked", "healthy n0", "healthy n0"]
    );
    send(&mut pair.nodes, 7, 0, 128);
    pair.run(2, |nodes| send(nodes, 7, 1000, 1000));
    assert_eq!(pair.verdict(7, 2), "healthy n0");
    assert_eq!(
        pair.nodes[0].changes,
        [JobState::Stalled, JobState::Running].map(|it| ("pid:7".into(), it))
    );
}

#[test]
fn a_killed_peer_is_named_unless_the_job_had_stalled_before() {
    for (stalled_for, verdict) in [(0, "peer.exited n1"), (15, "unknown n0")] {
        let mut pair = Pair::new(&[7]);
        send(&mut pair.nodes, 7, 128, 0);
        pair.run(stalled_for, |nodes| nodes[0].count(TIMEOUTS, 15));
        pair.nodes[1].end(7, Some(9), pair.now);
        pair.run(6, |nodes| nodes[0].count(TIMEOUTS, 15));
        assert_eq!([pair.verdict(7, 2), pair.verdict(7, 1)], [verdict, "unknown n0"]);
        pair.nodes[0].end(7, Some(256), pair.now);
        pair.run(2, |_| {});
        assert_eq!(pair.verdict(7, 2), verdict);
        assert_eq!(pair.nodes[0].changes.last().unwrap().1, JobState::Failed);
    }
}

#[test]
fn a_peer_that_finishes_first_is_no_fault_and_nor_is_a_cancelled_job() {
    for (far, near) in [(None, None), (Some(0), None), (Some(15), Some(15))] {
        let mut pair = Pair::new(&[7]);
        pair.nodes[1].end(7, far, pair.now);
        pair.run(1, |_| {});
        near.into_iter().for_each(|status| pair.nodes[0].end(7, Some(status), pair.now));
        pair.run(20, |_| {});
        assert_eq!(pair.verdict(7, 2), "healthy n0", "{far:?}");
    }
}

#[test]
fn only_the_job_whose_peer_posts_no_receives_is_told_so() {
    let mut pair = Pair::new(&[7, 8]);
    send(&mut pair.nodes, 7, 88, 0);
    pair.run(6, |nodes| nodes[0].count(NOT_READY, 100));
    assert_eq!([7, 8].map(|pid| pair.verdict(pid, 2)), ["peer.not_receiving n1", "healthy n0"]);
    assert_eq!(pair.verdict(7, 1), "unknown n0");
    pair.nodes[1].stopped = Some(8);
    pair.run(1, |_| {});
    assert_eq!(pair.verdict(8, 2), "peer.not_receiving n1");
}

#[test]
fn counters_of_its_own_let_one_end_tell_which_job_is_stalled() {
    let mut pair = Pair::new(&[7, 8]);
    send(&mut pair.nodes, 7, 88, 0);
    pair.run(8, |[node, _]| {
        node.count(NOT_READY, 100);
        let set = |id, values| CounterSet { id, queue_pairs: vec![id], values };
        node.sets = vec![set(7, node.counters.clone()), set(8, BTreeMap::new())];
    });
    assert_eq!(
        [7, 8].map(|pid| pair.verdict(pid, 1)),
        ["peer.not_receiving 10.0.0.1", "healthy n0"]
    );
}

#[test]
fn a_lost_link_is_the_cause_of_the_exit_that_it_brings_about() {
    let mut pair = Pair::new(&[7]);
    pair.nodes[1].is_active = false;
    pair.nodes[1].end(7, Some(256), pair.now + Duration::from_millis(100));
    send(&mut pair.nodes, 7, 128, 0);
    for _ in 0..10 {
        pair.run(1, |nodes| nodes[0].count(TIMEOUTS, 15));
        assert_eq!(pair.verdict(7, 2), "link.down n1");
    }
}

#[test]
fn loss_is_named_only_if_the_path_shows_it_and_heavy_loss_is_never_healthy() {
    for (path, resent, verdict) in [
        ("path.loss", 1, "path.loss"),
        ("healthy", 1, "healthy n0"),
        ("peer.wrong_key", 1, "healthy n0"),
        ("healthy", 50, "unknown n0"),
    ] {
        let mut pair = Pair::new(&[7]);
        pair.nodes[0].path = path;
        pair.run(8, |nodes| {
            send(nodes, 7, 1000, 1000);
            nodes[0].count("rcvd_seq_err", resent);
        });
        assert_eq!(pair.verdict(7, 2), verdict);
        pair.run(12, |nodes| send(nodes, 7, 1000, 1000));
        assert_eq!(pair.verdict(7, 2), "healthy n0");
    }
}

#[test]
fn loss_that_stalls_one_job_is_named_for_another_that_still_moves_on_that_path() {
    let mut pair = Pair::new(&[7, 8]);
    pair.nodes[0].path = "path.loss";
    send(&mut pair.nodes, 7, 128, 0);
    pair.run(40, |nodes| {
        send(nodes, 8, 1000, 1000);
        nodes[0].count(TIMEOUTS, 15);
    });
    assert_eq!([7, 8].map(|pid| pair.verdict(pid, 2)), ["path.loss"; 2]);
    send(&mut pair.nodes, 7, 0, 128);
    pair.run(12, |nodes| [7, 8].into_iter().for_each(|pid| send(nodes, pid, 1000, 1000)));
    assert_eq!([7, 8].map(|pid| pair.verdict(pid, 2)), ["healthy n0"; 2]);
}

#[test]
fn heavy_loss_to_a_peer_whose_address_is_not_known_is_not_healthy() {
    let mut pair = Pair::new(&[7]);
    // As when the queue pair is older than the tracer.
    pair.nodes[0].tracker = Tracker::new("n0", 0);
    pair.run(12, |nodes| {
        send(nodes, 7, 1000, 1000);
        nodes[0].count("rcvd_seq_err", 50);
    });
    assert_eq!(pair.verdict(7, 2), "unknown n0");
}

#[test]
fn a_failed_call_explains_a_job_that_no_reading_saw_unless_a_later_one_worked() {
    let mut pair = Pair::new(&[]);
    let (node, now) = (&mut pair.nodes[0], pair.now);
    node.cm_step(1, TraceCmKind::Rejected, 8, now);
    node.cm_step(2, TraceCmKind::Rejected, 28, now);
    node.cm_step(3, TraceCmKind::AddrError, -110, now);
    node.cm_step(7, TraceCmKind::AddrError, -19, now);
    node.trace(
        4,
        None,
        Detail::RegistrationFailed(TraceRegistrationFailed { size_bytes: 1 << 20, error: 12 }),
        now,
    );
    node.trace(
        5,
        None,
        Detail::RegistrationFailed(TraceRegistrationFailed { size_bytes: 64, error: 12 }),
        now,
    );
    (0..1000).for_each(|_| node.cm_step(6, TraceCmKind::Rejected, 8, now));
    node.connect(6, now);
    pair.run(2, |_| {});
    let expected = [
        "peer.not_listening 10.0.0.1",
        "peer.rejected 10.0.0.1",
        "address.unresolved n0",
        "job.memlock n0",
        "unknown n0",
        "healthy n0",
        "device.missing n0",
    ];
    assert_eq!([1, 2, 3, 4, 5, 6, 7].map(|pid| pair.verdict(pid, 1)), expected);
    assert_eq!(pair.nodes[0].tracker.find("pid:6", None).unwrap().failures.len(), 1);
}

#[test]
fn regions_without_queue_pairs_are_not_visible_on_a_device_with_devx() {
    let mut pair = Pair::new(&[7]);
    let holdings =
        [7, 8].map(|pid| (who(pid), Holding { contexts: 1, regions: 3, region_bytes: 1 }));
    pair.nodes[0].tracker.see_holdings(&"d".into(), true, &holdings, pair.now);
    assert_eq!([7, 8].map(|pid| pair.verdict(pid, 2)), ["healthy n0", "job.not_visible n0"]);
    // Any program registers its memory before it connects.
    pair.nodes[0].connect(8, pair.now);
    assert_eq!(pair.verdict(8, 2), "healthy n0");
}

#[test]
fn a_restart_keeps_a_live_jobs_id_and_peers_and_does_not_vouch_for_one_that_went() {
    let mut pair = Pair::new(&[7, 8]);
    let stored = pair.nodes[0].tracker.take_unsaved(pair.now, true);
    pair.nodes[0].tracker = Tracker::new("n0", 99);
    stored.iter().for_each(|job| pair.nodes[0].tracker.restore(job.clone(), pair.now));
    pair.nodes[0].queue_pairs.remove(&8);
    pair.run(2, |_| {});
    let job = pair.nodes[0].tracker.find("pid:7", None).unwrap();
    assert_eq!(
        (&job.id, &*job.queue_pairs[0].peer_address, job.total_queue_pairs),
        (&stored[0].id, "10.0.0.1", 1)
    );
    assert_eq!([7, 8].map(|pid| pair.verdict(pid, 1)), ["healthy n0", "unknown n0"]);
}

#[test]
fn nothing_is_left_of_any_number_of_short_jobs() {
    let mut pair = Pair::new(&[]);
    for pid in 1..=3000 {
        pair.nodes[0].connect(pid, pair.now);
        pair.nodes[0].end(pid, Some(0), pair.now);
        pair.run(u32::from(pid % 500 == 0), |_| {});
    }
    pair.run(40, |_| {});
    let Tracker { records, by_name, by_process, by_queue_pair, meters, overflow, .. } =
        &pair.nodes[0].tracker;
    assert_eq!(
        [records.len(), by_name.len(), by_process.len(), by_queue_pair.len(), meters.len()],
        [0; 5]
    );
    assert!(overflow.is_none() && pair.nodes[0].saves >= 3000);
}

#[test]
fn events_in_any_order_leave_each_open_queue_pair_in_one_job() {
    let (mut pair, mut rng) = (Pair::new(&[1, 2]), fastrand::Rng::with_seed(1));
    for _ in 0..1500 {
        let (node, pid) = (&mut pair.nodes[0], rng.u32(1..6));
        let (qp_number, error) = (rng.u32(..4), [0, 0, 110, u32::MAX][rng.usize(..4)]);
        let detail = match rng.u8(..4) {
            0 => Detail::QpDestroyed(TraceQpDestroyed { qp_number }),
            1 => Detail::QpError(TraceQpError { qp_number, event: rng.u32(..) }),
            2 => Detail::CmStep(TraceCmStep {
                id: rng.u64(..3),
                qp_number,
                kind: rng.i32(0..40),
                status: [8, i32::MIN][rng.usize(..2)],
                peer_address: format!("10.0.0.{}:1", rng.u8(..)),
                ..Default::default()
            }),
            _ => Detail::QpModified(TraceQpModified {
                qp_number,
                qp_type: 2,
                error,
                state: Some(rng.u32(..8)),
                peer_qp_number: Some(rng.u32(..3)),
                sq_psn: Some(rng.u32(..)),
                path: rng.bool().then(TracePath::default),
                ..Default::default()
            }),
        };
        let time = [UNIX_EPOCH, pair.now, pair.now + seconds(1 << 50)][rng.usize(..3)];
        node.trace(pid, (rng.u8(..50) == 0).then(|| rng.u32(..)), detail, time);
        pair.run(u32::from(rng.u8(..20) == 0), |nodes| nodes[0].count(TIMEOUTS, 1));
        let Tracker { records, by_queue_pair, .. } = &pair.nodes[0].tracker;
        assert_eq!(records.values().map(|it| it.open.len()).sum::<usize>(), by_queue_pair.len());
        assert!(by_queue_pair.iter().all(|(key, serial)| records[serial].open.contains_key(key)));
    }
}

#[test]
fn a_job_that_connects_again_after_an_outage_has_recovered() {
    let mut pair = Pair::new(&[7]);
    let holdings = [(who(7), Holding { contexts: 1, ..Holding::default() })];
    pair.nodes[0].tracker.see_holdings(&"d".into(), false, &holdings, pair.now);
    (pair.nodes[0].is_active, pair.nodes[0].idle) = (false, Some(7));
    send(&mut pair.nodes, 7, 128, 0);
    pair.run(6, |nodes| nodes[0].count(TIMEOUTS, 15));
    pair.nodes[0].end(7, None, pair.now);
    pair.run(10, |_| {});
    assert_eq!(pair.verdict(7, 1), "link.down n0");
    pair.nodes[0].is_active = true;
    pair.run(1, |_| {});
    assert!(pair.nodes[0].tracker.find("pid:7", None).unwrap().failures[0].recover_time.is_some());
    pair.nodes[0].connect(7, pair.now);
    pair.run(3, |nodes| send(nodes, 7, 1000, 1000));
    assert_eq!(pair.verdict(7, 1), "healthy n0");
    assert_eq!(
        pair.nodes[0].changes,
        [JobState::Stalled, JobState::Running].map(|it| ("pid:7".into(), it))
    );
}

#[test]
fn a_pod_that_is_seen_before_its_name_is_known_gets_the_name_later() {
    let (mut tracker, now) = (Tracker::new("n", 1), UNIX_EPOCH);
    let (job, unnamed_container) = ("pod:1234".into(), Some("c0ffee".into()));
    let process = Process { pid: 7, job, unnamed_container, ..Process::default() };
    tracker.record_of(&Who::Process(process.into()), now);
    assert_eq!(tracker.unnamed_containers(now + seconds(1)), ["c0ffee"]);
    assert_eq!(tracker.unnamed_containers(now + seconds(60)), [""; 0]);

    tracker.name_pod("c0ffee", "ml/train-0", now);
    assert_eq!(tracker.find("pod:ml/train-0", None).unwrap().processes[0].pid, 7);
    assert_eq!(tracker.unnamed_containers(now), [""; 0]);
}

#[test]
fn a_short_job_is_healthy_although_a_reading_of_its_end_overtook_the_tracer() {
    let mut pair = Pair::new(&[]);
    let (node, now) = (&mut pair.nodes[0], pair.now);
    let flushed = QueuePair { port: 1, number: 7, kind: 2, state: 6, ..Default::default() };
    node.tracker.see_queue_pairs(&"d".into(), &[(Some(who(7)), flushed)], (now, now));
    node.connect(7, now - Duration::from_millis(40));
    let seen = node.tracker.find("pid:7", None).unwrap().queue_pairs.remove(0);
    assert_eq!((seen.state(), seen.error_time), (QueuePairState::Error, None));
    node.end(7, Some(0), now);
    pair.run(5, |_| {});
    assert_eq!(pair.verdict(7, 1), "healthy n0");
}

#[test]
fn a_job_whose_ends_both_exit_with_an_error_is_not_healthy() {
    let mut pair = Pair::new(&[7]);
    let now = pair.now;
    pair.nodes.iter_mut().for_each(|node| node.end(7, Some(17 << 8), now));
    pair.run(5, |_| {});
    assert_eq!(pair.verdict(7, 2), "unknown n0");
}

#[test]
fn a_job_with_a_long_timeout_stalls_at_its_second_retry_and_stays_stalled() {
    // NCCL's default, and a value that large clusters set. Only the tracer tells them.
    for (timeout, seconds) in [(Some(20), 17), (Some(22), 68), (None, 17), (None, 68)] {
        let mut pair = Pair::new(&[7]);
        let call =
            TraceQpModified { qp_number: 7, qp_type: 2, port: 1, timeout, ..Default::default() };
        pair.nodes[0].trace(7, None, Detail::QpModified(call), pair.now);
        pair.nodes[0].path = "path.roce_blocked";
        send(&mut pair.nodes, 7, 128, 0);
        for retry in 1..=5 {
            pair.run(seconds - 1, |_| {});
            pair.run(1, |nodes| nodes[0].count(TIMEOUTS, 1));
            assert!(
                retry < 2 || pair.verdict(7, 2) == "path.roce_blocked",
                "{timeout:?}, {seconds}, {retry}"
            );
        }
        assert_eq!(pair.nodes[0].changes, [("pid:7".into(), JobState::Stalled)]);
    }
}

#[test]
fn a_removed_device_is_the_cause_of_the_exit_that_it_brings_about() {
    let mut pair = Pair::new(&[7, 8]);
    let (node, now) = (&mut pair.nodes[1], pair.now);
    node.end(7, Some(256), now + Duration::from_millis(100));
    node.end(8, Some(0), now + Duration::from_millis(100));
    node.tracker.see_removal("d", now + Duration::from_millis(900));
    send(&mut pair.nodes, 7, 128, 0);
    pair.run(10, |nodes| nodes[0].count(TIMEOUTS, 15));
    assert_eq!(pair.verdict(7, 2), "device.removed n1");
    assert_eq!(pair.nodes[1].tracker.find("pid:8", None).unwrap().failures, []);
}

#[test]
fn a_job_that_may_have_finished_is_not_blamed_on_the_removal_that_follows() {
    for status in [None, Some(15)] {
        let mut pair = Pair::new(&[7]);
        let now = pair.now;
        pair.nodes.iter_mut().for_each(|it| it.end(7, status, now + Duration::from_millis(100)));
        pair.nodes[1].tracker.see_removal("d", now + Duration::from_millis(900));
        pair.run(10, |_| {});
        let verdict = pair.verdict(7, 2);
        assert!(!verdict.starts_with("device.removed"), "{status:?}: {verdict}");
        assert_eq!(pair.nodes[1].tracker.find("pid:7", None).unwrap().failures.len(), 1);
    }
}

#[test]
fn a_driver_that_is_reloaded_long_after_a_link_was_lost_is_not_the_cause() {
    for (later, code) in [(1, 19), (600, 0)] {
        let mut pair = Pair::new(&[7]);
        let (tracker, now) = (&mut pair.nodes[1].tracker, pair.now);
        tracker.see_port("d:1", &PortReading { is_active: Some(false), ..Default::default() }, now);
        tracker.see_removal("d", now + seconds(later));
        assert_eq!(tracker.find("pid:7", None).unwrap().failures[0].code, code);
    }
}

#[test]
fn on_a_shared_port_slow_retries_stall_an_idle_job_only_if_they_keep_their_period() {
    for (gaps, is_stalled) in [(&[60, 70][..], false), (&[60, 30, 70], false), (&[60; 3], true)] {
        let mut pair = Pair::new(&[7]);
        let holdings = [(who(8), Holding { contexts: 1, regions: 3, region_bytes: 1 })];
        pair.nodes[0].tracker.see_holdings(&"d".into(), true, &holdings, pair.now);
        let mut run = |count, retries| {
            pair.run(count, |nodes| nodes[0].count(TIMEOUTS, retries));
            pair.nodes[0].tracker.find("pid:7", None).unwrap().queue_pairs[0].stall.is_some()
        };
        let stalls = gaps.iter().map(|gap| run(gap - 1, 0) | run(1, 1));
        assert_eq!(Vec::from_iter(stalls).contains(&true), is_stalled, "{gaps:?}");
    }
}

#[test]
fn a_server_that_ends_before_any_connection_is_not_healthy() {
    let mut pair = Pair::new(&[]);
    let (node, now) = (&mut pair.nodes[0], pair.now);
    let local = "10.0.0.0:7471".parse().ok();
    let id = CmId { state: CmId::LISTEN, local, ..Default::default() };
    node.tracker.see_cm_ids(&"d".into(), &[(who(7), id)], now);
    node.tracker.see_cm_ids(&"d".into(), &[], now + seconds(1));
    pair.run(3, |_| {});
    assert_eq!(pair.verdict(7, 1), "unknown n0");
}
