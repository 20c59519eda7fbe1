//! Jobs.

use weft_proto::v1::{
    Job, JobProcess, JobQueuePair, JobState, ListJobsResponse, QueuePairState, QueuePairType,
    StallKind,
};

use super::{
    layout::{Table, fields, line, sections},
    value::{age, bytes, count, nonzero, time, word},
};

/// The rest are in `-o json`.
const MAX_QUEUE_PAIRS: usize = 64;

pub(crate) fn list(list: &ListJobsResponse) -> String {
    let row = |job: &Job| {
        [
            ("ID", job.id.clone()),
            ("JOB", job.name.clone()),
            ("USER", job.user.clone()),
            ("COMMAND", job.command.clone()),
            ("STATE", word::<JobState>(job.state)),
            ("DIAGNOSIS", job.diagnosis_id.clone()),
            (">QPS", job.open_queue_pairs.to_string()),
            ("PEERS", peers(job)),
            (">AGE", age(job.start_time)),
        ]
    };
    let table = Table::from_iter(list.jobs.iter().map(row)).list("jobs", &list.next_page_token);
    sections([table, list.blind_spots.iter().map(|it| line(format!("Note: {it}."))).collect()])
}

pub(crate) fn peers(job: &Job) -> String {
    match &job.peers[..] {
        [first, second, _, ..] => format!("{first},{second},..."),
        few => few.join(","),
    }
}

pub(crate) fn details(job: &Job) -> String {
    let devices = job.devices.iter().map(|it| {
        let (regions, size) = (count(it.regions.into(), "region"), bytes(it.region_bytes));
        let hidden = if it.queue_pairs_hidden { ", queue pairs not visible" } else { "" };
        format!("{} ({regions}, {size}{hidden})", it.name)
    });
    let head = fields([
        ("Job", job.name.clone()),
        ("Id", job.id.clone()),
        ("User", job.user.clone()),
        ("State", word::<JobState>(job.state)),
        ("Diagnosis", job.diagnosis_id.clone()),
        ("Started", time(job.start_time)),
        (if job.end_unseen { "Last seen" } else { "Ended" }, time(job.end_time)),
        ("Last moved", time(job.progress_time)),
        ("Devices", devices.collect::<Vec<_>>().join(", ")),
        ("Listened on", job.listen_addresses.join(", ")),
        ("Queue pairs", format!("{} open, of {}", job.open_queue_pairs, job.total_queue_pairs)),
    ]);
    let shown = job.queue_pairs.iter().take(MAX_QUEUE_PAIRS);
    let mut queue_pairs = Table::from_iter(shown.map(queue_pair)).text();
    if job.queue_pairs.len() > MAX_QUEUE_PAIRS {
        queue_pairs += &line(format!("`-o json` has all {}.", job.queue_pairs.len()));
    }
    let failures = job.failures.iter().map(|it| {
        let what = weft_diagnosis::job::describe(it);
        [("TIME", time(it.time)), ("RECOVERED", time(it.recover_time)), ("FAILURE", what)]
    });
    let paths = job.paths.iter().map(|it| {
        let id = it.diagnosis.as_ref().map(|it| it.id.clone()).unwrap_or_default();
        let (port, peer) = (it.port.clone(), it.peer_address.clone());
        [("EXAMINED", time(it.time)), ("PORT", port), ("PEER", peer), ("DIAGNOSIS", id)]
    });
    let processes = Table::from_iter(job.processes.iter().map(process)).text();
    sections([
        head,
        processes,
        queue_pairs,
        Table::from_iter(failures).text(),
        Table::from_iter(paths).text(),
    ])
}

fn process(process: &JobProcess) -> [(&'static str, String); 4] {
    let state = match (process.exit_signal, process.exit_status) {
        (signal @ 1.., _) => format!("killed by signal {signal}"),
        (_, Some(status)) => format!("exited with {status}"),
        _ if process.exit_time.is_some() => "ended".into(),
        _ if process.stop_time.is_some() => "stopped".into(),
        _ => "running".into(),
    };
    [
        (">PID", process.pid.to_string()),
        ("COMMAND", process.command.clone()),
        (">MEMLOCK", process.memlock_limit.map(bytes).unwrap_or_default()),
        ("STATE", state),
    ]
}

fn queue_pair(qp: &JobQueuePair) -> [(&'static str, String); 9] {
    let progress = match qp.stall {
        Some(stall) => format!("stalled: {}", word::<StallKind>(stall.kind)),
        None if qp.close_time.is_some() => "closed".into(),
        None if qp.has_moved => format!("moved {} ago", age(qp.still_time)),
        None => String::new(),
    };
    [
        ("PORT", qp.port.clone()),
        (">QP", qp.number.to_string()),
        ("TYPE", word::<QueuePairType>(qp.r#type).to_uppercase()),
        ("STATE", word::<QueuePairState>(qp.state).to_uppercase()),
        (">PID", nonzero(qp.pid)),
        ("PEER", qp.peer_address.clone()),
        (">PEER_QP", nonzero(qp.peer_number)),
        (">MTU", nonzero(qp.mtu)),
        ("PROGRESS", progress),
    ]
}
