//! What the nodes found when they examined the paths to a job's peers.

use weft_proto::v1::{Diagnosis, JobPath};

use super::{
    Finding, Rank, SAME_TIME,
    view::{Member, View},
};
use crate::{Conclusion, Id, subject};

/// More than one packet in this many sent again is no longer ordinary congestion.
const HEAVY_LOSS: u64 = 200;

pub(super) fn to<'a>(member: Member<'a>, port: &str, peer: &str) -> Option<&'a JobPath> {
    let is_it = |it: &&JobPath| it.peer_address == peer && (it.port == port || it.port.is_empty());
    member.job.paths.iter().find(is_it)
}

/// Whether an examination found something that can stop a job. It can also find that the peer's
/// weftd is down or has another key, which no job notices.
pub fn is_path_fault(diagnosis: &Diagnosis) -> bool {
    let others = [
        Id::DeviceRemoved,
        Id::AddressChanged,
        Id::AddressUnresolved,
        Id::PeerUnreachable,
        Id::HostArpFlux,
    ];
    CAUSES.iter().chain(&others).any(|id| id.is(diagnosis))
}

/// The fault that was found on a path, in the name of the node at its other end.
pub(super) fn fault(view: &View, member: Member, path: &JobPath) -> Option<Diagnosis> {
    let mut diagnosis = path.diagnosis.clone().filter(is_path_fault)?;
    if let Some(subject) = &mut diagnosis.subject {
        for name in [&mut subject.node, &mut subject.peer] {
            *name = view.node_at(name).to_owned();
        }
    }
    let examined =
        format!("It examined the path to {} for {}.", path.peer_address, member.job.name);
    diagnosis.evidence.insert(0, member.saw(path.time, examined));
    Some(diagnosis)
}

/// What to say of a path on which no fault was found.
pub(super) fn state(path: Option<&JobPath>) -> String {
    match path.map(|path| (path.time, &path.diagnosis)) {
        None => "The path was not examined.".into(),
        Some((None, _)) => "The path is being examined. Ask again in a few seconds.".into(),
        Some((_, None)) => "The path could not be examined.".into(),
        Some((_, Some(it))) if Id::Healthy.is(it) => "The path was examined, and is clear.".into(),
        Some((_, Some(it))) => format!("The path was examined: {}", it.summary),
    }
}

pub(super) fn is_clear(path: Option<&JobPath>) -> bool {
    path.and_then(|path| path.diagnosis.as_ref()).is_some_and(|it| Id::Healthy.is(it))
}

pub(super) const CAUSES: [Id; 4] = [Id::PathRoceBlocked, Id::PathMtu, Id::PathLoss, Id::LinkDown];

/// The faults of paths on which no queue pair was seen to stall: the job goes on with loss, or it
/// gave up between two readings.
pub(super) fn find(view: &View) -> Vec<Finding> {
    let of_member = |&member| of_member(view, member);
    view.members.iter().filter(|it| !it.job.paths.is_empty()).flat_map(of_member).collect()
}

fn of_member<'a>(view: &View<'a>, member: Member<'a>) -> Vec<Finding> {
    let ends: Vec<_> = view.ends_of(member).filter(|it| it.qp.connect_time.is_some()).collect();
    let finding = |path: &'a JobPath| {
        let time = member.at(path.start_time)?;
        let users: Vec<_> =
            ends.iter().filter(|it| it.qp.peer_address == path.peer_address).collect();
        users.first()?;
        let has_stopped = users.iter().all(|it| {
            let still = it.at(it.qp.still_time);
            let has_lasted = still.map(|since| since + SAME_TIME) <= it.at(it.qp.read_time);
            still <= member.at(path.time) && (has_lasted || !it.is_connected())
        });
        let is_heavy = (1..path.retransmits.saturating_mul(HEAVY_LOSS)).contains(&path.packets);
        let resent = format!(
            "{} retransmitted {} times, while its jobs sent {} packets.",
            path.port, path.retransmits, path.packets
        );
        let resent = (path.retransmits > 0).then(|| member.saw(path.start_time, resent));
        let (rank, diagnosis) = match fault(view, member, path) {
            Some(mut diagnosis) if Id::PathLoss.is(&diagnosis) => {
                diagnosis.evidence.extend(resent);
                (Rank::Degraded, diagnosis)
            }
            Some(diagnosis) if has_stopped => (Rank::Path, diagnosis),
            _ if is_heavy => {
                let peer = view.node_at(&path.peer_address);
                let subject = subject::path((member.node(), &path.port), (peer, ""));
                let summary =
                    format!("{member} makes progress, but its port retransmits many packets.");
                let diagnosis = Conclusion::unknown(&[Id::PathLoss], subject, summary)
                    .with(resent)
                    .because(member.node(), state(Some(path)))
                    .next(next_step(member, &path.peer_address));
                (Rank::Degraded, diagnosis)
            }
            _ => return None,
        };
        Some(Finding { time, rank, diagnosis })
    };
    member.job.paths.iter().filter_map(finding).collect()
}

pub(super) fn next_step(member: Member, peer: &str) -> String {
    let peer = if peer.is_empty() || peer.starts_with("lid:") { "PEER" } else { peer };
    format!("Run `weftctl diagnose {peer}` on {}.", member.node())
}
