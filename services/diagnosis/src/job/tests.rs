//! Jobs on several nodes. weftd's tracker tests each fault between two.

use pbjson_types::{Duration, Timestamp};
use weft_proto::v1::*;

use super::explain;

const NOW: i64 = 1000;

fn at(seconds: i64) -> Option<Timestamp> {
    Some(Timestamp { seconds, nanos: 0 })
}

/// Each node has queue pair 1 to the next, and 2 to the one before. All have been idle since 900.
fn ring(size: usize) -> Vec<JobReport> {
    let report = |node: usize| {
        let qp = |number: u32, peer: usize| JobQueuePair {
            port: "d:1".into(),
            number,
            peer_number: 3 - number,
            r#type: QueuePairType::Rc.into(),
            state: QueuePairState::Rts.into(),
            pid: 7,
            local_address: format!("10.0.0.{node}"),
            peer_address: format!("10.0.0.{}", peer % size),
            send_psn: Some(5),
            receive_psn: Some(5),
            create_time: at(100),
            connect_time: at(100),
            still_time: at(900),
            read_time: at(NOW),
            ..Default::default()
        };
        let job = Job {
            id: format!("id{node}"),
            name: "slurm:1".into(),
            processes: vec![JobProcess { pid: 7, ..Default::default() }],
            queue_pairs: vec![qp(1, node + 1), qp(2, node + size - 1)],
            ..Default::default()
        };
        JobReport { node: format!("n{node}"), time: at(NOW), job: Some(job), ..Default::default() }
    };
    (0..size).map(report).collect()
}

fn job(reports: &mut [JobReport], node: usize) -> &mut Job {
    reports[node].job.as_mut().unwrap()
}

fn kill(job: &mut Job, signal: u32, time: i64) {
    (job.processes[0].exit_signal, job.processes[0].exit_time, job.end_time) =
        (signal, at(time), at(time));
    job.queue_pairs.iter_mut().for_each(|qp| qp.close_time = at(time));
}

fn verdict(reports: &[JobReport]) -> String {
    let verdict = explain(reports, &[]);
    format!("{} {}", verdict.id, verdict.subject.unwrap().node).trim().into()
}

#[test]
fn the_first_rank_to_die_is_the_cause_whatever_the_nodes_clocks_say() {
    let mut reports = ring(12);
    assert_eq!(verdict(&reports), "healthy");
    kill(job(&mut reports, 5), 11, 910);
    let waiting = explain(&reports, &[]).evidence.pop().unwrap().fact;
    assert!(
        waiting.starts_with("Only waiting: slurm:1 on n0") && waiting.ends_with("3 more."),
        "{waiting}"
    );
    kill(job(&mut reports, 2), 9, 905);
    assert_eq!(verdict(&reports), "peer.exited n2");
    reports[2].clock_offset = Some(Duration { seconds: -60, nanos: 0 });
    assert_eq!(verdict(&reports), "peer.exited n5");
}

#[test]
fn equal_numbers_without_addresses_blame_nobody() {
    let mut reports = ring(4);
    for node in 0..4 {
        job(&mut reports, node).queue_pairs.iter_mut().for_each(|qp| qp.peer_address.clear());
    }
    job(&mut reports, 1).processes[0].stop_time = at(900);
    assert_eq!(verdict(&reports), "unknown n1");
}

#[test]
fn packets_that_the_other_end_lacks_are_never_health() {
    let mut reports = ring(3);
    job(&mut reports, 1).queue_pairs[0].send_psn = Some(133);
    let unknown = explain(&reports, &[]);
    assert_eq!((&*unknown.id, &*unknown.subject.unwrap().peer), ("unknown", "n2"));
    job(&mut reports, 1).queue_pairs[0].mtu = 4096;
    job(&mut reports, 2).queue_pairs[1].mtu = 1024;
    assert_eq!(verdict(&reports), "path.mtu n1");
    // Two readings of a queue pair that moves differ too.
    job(&mut reports, 2).queue_pairs[1].still_time = at(NOW);
    assert_eq!(verdict(&reports), "healthy");
}

#[test]
fn an_idle_job_is_not_called_healthy_while_a_peer_or_a_counter_is_missing() {
    let mut reports = ring(3);
    reports.pop();
    assert_eq!(
        [&[][..], &["n2".to_owned()]].map(|silent| explain(&reports, silent).id),
        ["healthy", "unknown"]
    );
    reports[0].uncounted_ports.push("d:1".into());
    assert_eq!(verdict(&reports), "unknown n0");
}

#[test]
fn a_job_uses_no_rdma_only_if_every_device_is_seen() {
    let job = Some(Job { name: "pid:7".into(), ..Default::default() });
    let report = |incomplete| [JobReport { job: job.clone(), incomplete, ..Default::default() }];
    assert_eq!([false, true].map(|it| verdict(&report(it))), ["job.no_rdma", "unknown"]);
}

#[test]
fn a_job_that_has_just_started_may_yet_use_rdma() {
    let report = |start| {
        let job = Some(Job { start_time: at(start), ..Default::default() });
        [JobReport { job, time: at(NOW), ..Default::default() }]
    };
    assert_eq!([NOW - 5, NOW - 100].map(|it| verdict(&report(it))), ["unknown", "job.no_rdma"]);
}

#[test]
fn a_job_is_not_healthy_while_its_node_has_queue_pairs_to_read() {
    let job = Some(Job { id: "1-1".into(), ..Default::default() });
    let report = |unread_queue_pairs| {
        [JobReport { job: job.clone(), unread_queue_pairs, ..Default::default() }]
    };
    assert_eq!([0, 5000].map(|it| verdict(&report(it))), ["healthy", "unknown"]);
}
