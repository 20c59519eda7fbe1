//! The verdict on a job in which nothing was seen to go wrong. That is not always health.

use std::collections::BTreeMap;

use weft_client::text::counted;
use weft_proto::v1::{Diagnosis, Evidence, JobReport, QueuePairType};

use super::{
    MAX_NAMED, SAME_TIME, fact, failures, some_of,
    view::{End, Member, View},
};
use crate::{Conclusion, Id, subject};

/// Linux's own default, which no RDMA job of any size can live with.
const LOW_MEMLOCK: u64 = 8 << 20;
/// The age of a reading that no longer says how a job fares.
const STALE: f64 = 30.0;
/// How long a program may take to open its first device.
const STARTING: f64 = 60.0;

pub(super) fn without_findings(view: &View, silent: &[String]) -> Diagnosis {
    let users: Vec<_> = view.asked().filter(|it| !it.job.id.is_empty()).collect();
    let Some(&first) = users.first() else { return no_rdma(view, silent) };
    let alone = || view.ends.iter().filter(|(a, b)| b.is_none() && a.is_connected());
    let doubt = |member: Member, causes: &[Id], what: &str, next: &str| {
        let failed = member.job.failures.iter().take(MAX_NAMED);
        Conclusion::unknown(causes, member.subject(), format!("{member} {what}."))
            .with(failed.map(|it| member.saw(it.time, failures::describe(it))))
            .with(low_limit(member))
            .next(next)
    };
    let is_examining = |it: &&Member| it.job.paths.iter().any(|path| path.time.is_none());

    if let Some(hidden) = users.iter().find_map(|&member| not_visible(member)) {
        hidden
    } else if let Some(&member) = users.iter().find(|it| it.job.end_unseen) {
        doubt(member, &[], "ended while weftd was not running", "Read the job's own log.")
    } else if let Some(&member) = view.members.iter().find(is_examining) {
        doubt(member, &[], "has a path that is being examined", "Ask again in a few seconds.")
    } else if let Some((end, _)) = alone().find(|(end, _)| end.is_stopped()) {
        let next = "Run this with `--nodes`, to see whether its peers wait for it.";
        doubt(end.member, &[Id::PeerNotReceiving], "is stopped", next)
    } else if let Some((end, _)) = alone().find(|it| !silent.is_empty() && !is_moving(&it.0)) {
        let what = "is idle, and its peer may be on a node that gave no report";
        doubt(end.member, &[Id::PeerUnreachable], what, "Check the nodes that gave no report.")
    } else if let Some(&member) = users.iter().find(|&&it| is_unread(view, it)) {
        doubt(member, &[], "has queue pairs that have not been read lately", "Ask again.")
    } else if let Some((end, _)) =
        alone().find(|it| is_uncounted(&it.0) && !it.0.member.is_moving())
    {
        let next = "Run this with `--nodes` and all of the job's nodes.";
        doubt(
            end.member,
            &[],
            "is idle or stuck, and its port counts no retries that would tell",
            next,
        )
    } else if users.iter().all(never_connected) {
        let causes = [
            (Id::PeerNotListening, first.job.listen_addresses.is_empty()),
            (Id::JobMemlock, low_limit(first).is_some()),
            (Id::JobWrongGid, true),
        ];
        let causes = causes.into_iter().filter_map(|(id, is_possible)| is_possible.then_some(id));
        let next =
            "Read the job's own log. Many programs first meet over TCP, which weft does not see.";
        doubt(first, &Vec::from_iter(causes), "ended, and was never seen to connect", next)
    } else if let Some((end, status)) = view.ends.iter().find_map(|(end, _)| failed(end)) {
        let what = format!("exited with status {status} while it was connected");
        doubt(end.member, &[], &what, "Read the job's own log. weft saw no fault of the network.")
    } else {
        healthy(view, &users, alone().count())
    }
}

/// An end whose process gave up without closing it, as after an error in a completion, with its status.
fn failed<'a>(end: &End<'a>) -> Option<(End<'a>, u32)> {
    let status = end.died()?.exit_status.filter(|&status| status != 0)?;
    (end.member.is_asked && end.qp.connect_time.is_some()).then_some((*end, status))
}

fn is_moving(end: &End) -> bool {
    end.qp.has_moved && end.at(end.qp.still_time) > Some(end.member.now() - SAME_TIME)
}

fn is_uncounted(end: &End) -> bool {
    end.member.report.uncounted_ports.contains(&end.qp.port)
}

/// Its node has a problem that keeps its queue pairs from being read, or has yet to read them all.
fn is_unread<'a>(view: &View<'a>, member: Member<'a>) -> bool {
    let read = || {
        let connected = view.ends_of(member).filter(End::is_connected);
        connected
            .filter_map(|it| it.at(it.qp.read_time.or(it.qp.connect_time)))
            .max_by(f64::total_cmp)
    };
    let is_behind = member.report.unread_queue_pairs > 0 && member.job.end_time.is_none();
    is_behind || member.report.incomplete && read().is_some_and(|time| time < member.now() - STALE)
}

fn never_connected(member: &Member) -> bool {
    let job = member.job;
    job.end_time.is_some()
        && job.queue_pairs.iter().all(|it| it.connect_time.is_none())
        && (job.queue_pairs.is_empty()
            || job.queue_pairs.iter().any(|it| it.r#type() == QueuePairType::Rc))
}

fn low_limit(member: Member) -> Option<Evidence> {
    let limit = member.job.processes.iter().filter_map(|it| it.memlock_limit).min()?;
    let low = format!("It may lock only {limit} bytes of memory.");
    (limit <= LOW_MEMLOCK).then(|| member.saw(None, low))
}

fn no_rdma(view: &View, silent: &[String]) -> Diagnosis {
    let Some(member) = view.asked().next() else {
        return Conclusion::unknown(&[], subject::program("", ""), "No node has this job.")
            .next("");
    };
    if !silent.is_empty() || view.asked().any(|it| it.report.incomplete) {
        let summary = format!("{member} has opened no RDMA device that weft can see.");
        return Conclusion::unknown(&[Id::JobNoRdma], member.subject(), summary)
            .next("Run `rdma resource show ctx` on its nodes.");
    }
    if view.asked().any(|it| it.at(it.job.start_time) > Some(it.now() - STARTING)) {
        let summary = format!("{member} has just started, and has opened no RDMA device yet.");
        return Conclusion::unknown(&[Id::JobNoRdma], member.subject(), summary)
            .next("Ask again in a minute.");
    }
    let summary = format!("{member} runs, and has no RDMA device open.");
    Conclusion::observed(Id::JobNoRdma, member.subject(), summary)
        .because(member.node(), "The kernel lists no context, queue pair or rdma_cm id of it.")
        .with(low_limit(member))
        .next(
            "Unless it is still starting, it uses TCP. Check that it has /dev/infiniband and \
             libibverbs with its provider. `NCCL_DEBUG=INFO` shows what NCCL chose.",
        )
}

fn not_visible(member: Member) -> Option<Diagnosis> {
    let device = member.job.devices.iter().find(|it| it.queue_pairs_hidden)?;
    let summary = format!(
        "The connections of {member} are not visible. It probably makes its queue pairs through \
         DEVX, and the kernel does not list those."
    );
    let (regions, name) = (counted(device.regions.into(), "region"), &device.name);
    let found = Conclusion::inferred(Id::JobNotVisible, member.subject(), summary).because(
        member.node(),
        format!("It has {regions} on {name}, and no connected queue pair."),
    );
    Some(found.next(
        "For UCX and MPI, start it with `UCX_IB_MLX5_DEVX_OBJECTS=` (empty). \
         `weftctl diagnose PEER` tests a path without the job.",
    ))
}

fn healthy(view: &View, users: &[Member], alone: usize) -> Diagnosis {
    let (first, is_over) = (users[0], users.iter().all(|it| it.job.end_time.is_some()));
    let state = if is_over {
        "has ended, and no fault was seen"
    } else if users.iter().any(Member::is_moving) {
        "is moving data"
    } else if view.ends.iter().any(|(end, _)| end.is_connected()) {
        "is idle or computing, and nothing was seen to hold it up"
    } else {
        "has no connection now, and nothing has failed"
    };
    let subject = if users.len() == 1 { first.subject() } else { subject::fabric(Vec::new()) };
    let summary = format!("{} {state}.", first.job.name);
    let is_one_sided = view.ends.iter().any(|(a, b)| b.is_none() && a.qp.connect_time.is_some());
    let conclusion = match is_one_sided {
        true => Conclusion::inferred(Id::Healthy, subject, summary),
        false => Conclusion::observed(Id::Healthy, subject, summary),
    };
    let parts = view.members.iter().take(MAX_NAMED).flat_map(|&member| {
        let job = member.job;
        let killed = job.processes.iter().map(|it| it.exit_signal).find(|&signal| signal != 0);
        let what = match killed {
            _ if job.id.is_empty() => "has no RDMA device open".into(),
            Some(signal) => format!("was ended by signal {signal}"),
            None if job.end_time.is_some() => "ended".into(),
            None => format!("has {} open", counted(job.open_queue_pairs.into(), "queue pair")),
        };
        let part = member.saw(job.end_time, format!("{} {what}.", job.name));
        [Some(part), low_limit(member)].into_iter().flatten()
    });
    let next = match alone > 0 || is_one_sided && view.reports.len() == 1 {
        true => {
            "Only one end was seen. To rule out a stopped or killed peer, run this with `--nodes` \
                 and all of the job's nodes."
        }
        false => "",
    };
    conclusion.with(parts).next(next)
}

/// Each once, with the nodes that have it.
pub(super) fn blind_spots(reports: &[JobReport]) -> Vec<Evidence> {
    let mut spots: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for report in reports.iter().filter(|it| it.job.is_some() || !it.peer_jobs.is_empty()) {
        for spot in &report.blind_spots {
            spots.entry(spot).or_default().push(report.node.clone());
        }
    }
    let spots = spots.into_iter().take(MAX_NAMED);
    spots.map(|(spot, nodes)| fact(&some_of(&nodes), spot.clone())).collect()
}
