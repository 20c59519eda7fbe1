//! Gathers what `weft-diagnosis` needs from many daemons.

use std::{
    collections::{BTreeSet, HashSet},
    time::{Duration, SystemTime},
};

use weft_proto::v1::{self, JobReport};

use crate::{
    Daemon, Error, FanOut, Result,
    rpc::answer,
    time::{duration_to_proto, own_time},
};

/// Limit (Jobs): Queue pairs in one call of `FindPeerJobs`.
/// Past it: weftctl sends the stalled ones first.
const MAX_QUEUE_PAIRS: usize = 65_536;
/// How far apart two nodes may date one connection.
const SLACK: Duration = Duration::from_secs(10);

/// Many daemons' probe results.
#[derive(Default)]
pub struct Mesh {
    pub nodes: Vec<v1::GetProbeResultsResponse>,
    /// The address at which each of `nodes` was asked.
    pub addresses: Vec<String>,
    /// Every daemon that gave no results.
    pub failed: Vec<v1::SilentDaemon>,
    /// The addresses of those that did not even refuse the call.
    pub silent: Vec<String>,
}

impl<'a> FromIterator<(&'a str, Result<v1::GetProbeResultsResponse>)> for Mesh {
    fn from_iter<I>(replies: I) -> Self
    where
        I: IntoIterator<Item = (&'a str, Result<v1::GetProbeResultsResponse>)>,
    {
        let (mut mesh, mut names) = (Self::default(), HashSet::new());
        for (address, result) in replies {
            match result {
                // A daemon that is listed under two addresses counts once.
                Ok(node) if !names.insert((node.node.clone(), node.epoch)) => {}
                Ok(node) => {
                    mesh.addresses.push(address.into());
                    mesh.nodes.push(node);
                }
                Err(error) => {
                    if !matches!(error, Error::Refused(_)) {
                        mesh.silent.push(address.into());
                    }
                    let (address, problem) = (address.into(), error.problem());
                    mesh.failed.push(v1::SilentDaemon { address, problem });
                }
            }
        }
        mesh
    }
}

/// Many daemons' reports on one job.
pub struct Job {
    pub reports: Vec<JobReport>,
    /// Each node that gave none, with why.
    pub silent: Vec<String>,
    /// For `pid:N`, the other nodes on which a process of that number has used RDMA.
    pub namesakes: Vec<String>,
}

/// Asks `holders` for their parts of a job, and then `peers` for the other ends of its queue pairs.
///
/// `peers` should include `holders`. A node is its address and what `connect` needs. `progress` gets
/// how many of how many nodes have answered.
pub async fn job<N>(
    name: &str,
    [holders, peers]: [&[(&str, N)]; 2],
    connect: impl AsyncFn(&N) -> Result<Daemon>,
    fan_out: FanOut,
    progress: impl Fn(usize, usize),
) -> Result<Job> {
    let own_part = async |node: &N| {
        let request = v1::ExplainJobRequest { job: name.into() };
        Ok(answer(connect(node).await?.jobs().explain_job(request)).await?.reports.pop().map(dated))
    };
    let (mut parts, mut silent, mut errors) = (Vec::new(), BTreeSet::new(), Vec::new());
    let asked = holders.iter().map(|it| own_part(&it.1));
    let replies = fan_out.run(asked, |ended| progress(ended, holders.len())).await;
    for (&(node, _), reply) in holders.iter().zip(replies) {
        match reply {
            Ok(report) => parts.extend(report.map(|report| (node, report))),
            Err(error) if is_not_found(&error) => errors.push(error),
            Err(error) => {
                silent.insert((node, error.problem()));
                errors.insert(0, error);
            }
        }
    }
    if parts.is_empty() && !errors.is_empty() {
        return Err(errors.swap_remove(0));
    }
    let has_used_rdma =
        |report: &JobReport| report.job.as_ref().is_some_and(|it| !it.id.is_empty());
    let mut namesakes = Vec::new();
    if name.starts_with("pid:") {
        parts.sort_by_key(|(_, report)| !has_used_rdma(report));
        let others = parts.drain(1.min(parts.len())..).map(|it| it.1).filter(has_used_rdma);
        namesakes.extend(others.map(|it| it.node));
        namesakes.retain(|node| *node != parts[0].1.node);
    }

    let request = &other_ends(parts.iter().map(|(_, report)| report));
    let ends = async |node: &N| {
        let found = answer(connect(node).await?.jobs().find_peer_jobs(request.clone())).await?;
        Ok::<_, Error>(found.report.map(dated))
    };
    let asked = peers.iter().map(|it| ends(&it.1));
    let replies = fan_out.run(asked, |ended| progress(ended, peers.len())).await;
    for (&(node, _), reply) in peers.iter().zip(replies) {
        match (reply, parts.iter_mut().find(|it| it.0 == node)) {
            (Ok(Some(found)), Some((_, part))) => part.peer_jobs = found.peer_jobs,
            (Ok(found), _) => parts.extend(found.map(|report| (node, report))),
            (Err(error), None) if silent.iter().all(|it| it.0 != node) => {
                silent.insert((node, error.problem()));
            }
            (Err(_), _) => {}
        }
    }
    // A daemon that is listed under two addresses counts once.
    let mut seen = BTreeSet::new();
    let reports = parts.into_iter().map(|(_, report)| report);
    let reports = reports.filter(|it| seen.insert((it.node.clone(), it.addresses.clone())));
    let silent = silent.iter().map(|(node, problem)| format!("{node} ({problem})"));
    Ok(Job { reports: reports.collect(), silent: silent.collect(), namesakes })
}

pub fn is_not_found(error: &Error) -> bool {
    matches!(error, Error::Refused(it) if it.code() == tonic::Code::NotFound)
}

/// Notes how far the clock of a report that has just come is ahead of this one.
fn dated(report: JobReport) -> JobReport {
    let clock_offset =
        own_time(report.time).map(|time| match time.duration_since(SystemTime::now()) {
            Ok(ahead) => duration_to_proto(ahead),
            Err(behind) => {
                let pbjson_types::Duration { seconds, nanos } =
                    duration_to_proto(behind.duration());
                pbjson_types::Duration { seconds: -seconds, nanos: -nanos }
            }
        });
    JobReport { clock_offset, ..report }
}

/// Times are given as ages, which need no common clock.
fn other_ends<'a>(parts: impl Iterator<Item = &'a JobReport>) -> v1::FindPeerJobsRequest {
    let (mut numbers, mut oldest, mut newest) = (BTreeSet::new(), Duration::ZERO, Duration::MAX);
    for report in parts {
        let age = |time| own_time(report.time)?.duration_since(own_time(time)?).ok();
        for qp in
            report.job.iter().flat_map(|job| &job.queue_pairs).filter(|it| it.peer_number != 0)
        {
            numbers.insert((qp.stall.is_none(), qp.number, qp.peer_number));
            oldest = oldest.max(age(qp.create_time).unwrap_or_default());
            newest = newest.min(age(qp.close_time).unwrap_or_default());
        }
    }
    let numbers = numbers.into_iter().take(MAX_QUEUE_PAIRS);
    v1::FindPeerJobsRequest {
        queue_pairs: numbers
            .map(|(_, number, peer_number)| v1::QueuePairNumbers { number, peer_number })
            .collect(),
        since: Some(duration_to_proto(oldest.saturating_add(SLACK))),
        until: newest.min(oldest).checked_sub(SLACK).map(duration_to_proto),
    }
}
