//! The calls that failed for a job, and the links that it lost.
//!
//! A GID is wrong if a queue pair failed or stalled with an empty one, or with one of another kind
//! than its peer's. So is a GID of another subnet on a failed queue pair, if the port has one in
//! the peer's.

use std::{io, net::IpAddr};

use weft_proto::v1::{Diagnosis, JobFailure, JobFailureKind as Kind, JobGid, JobProcess};

use super::{
    Finding, Rank, SAME_TIME, paths,
    view::{Member, View},
};
use crate::{Conclusion, Id, subject};

/// A job that still moves this long after a failure has done without what failed.
pub(super) const OUTLIVED: f64 = 60.0;

// The reasons of InfiniBand's reject.
const INVALID_SERVICE_ID: i32 = 8;
const CONSUMER_REJECT: i32 = 28;

const SIGINT: u32 = 2;
const SIGKILL: u32 = 9;
const SIGTERM: u32 = 15;

const EPERM: i32 = 1;
const ENOMEM: i32 = 12;
pub(super) const ENODEV: i32 = 19;
/// ENETUNREACH, ETIMEDOUT and EHOSTUNREACH.
const NO_NEIGHBOUR: [i32; 3] = [101, 110, 113];
/// A region is pinned in whole pages, which can add one at each end.
const PAGE_ROUNDING: u64 = 2 * 4096;

pub(super) fn find(view: &View) -> Vec<Finding> {
    let mut findings = Vec::new();
    for &member in &view.members {
        // A server's other clients are no concern of this job.
        let concerns_job = |failure: &JobFailure| {
            member.is_asked
                || view.ends_of(member).any(|end| match failure.kind() {
                    Kind::PortDown => end.qp.port == failure.port,
                    _ => end.qp.number == failure.queue_pair,
                })
        };
        for failure in member.job.failures.iter().filter(|it| stands(member, it)) {
            if let Some(time) = member.at(failure.time).filter(|_| concerns_job(failure))
                && let Some((rank, diagnosis)) = diagnose(view, member, failure)
            {
                findings.push(Finding { time, rank, diagnosis });
            }
        }
    }
    findings
}

fn stands(member: Member, failure: &JobFailure) -> bool {
    let outlived = match failure.kind() {
        // A cache of registrations frees some, and tries again.
        Kind::RegisterMemory => SAME_TIME,
        _ => OUTLIVED,
    };
    let times = member.at(member.job.progress_time).zip(member.at(failure.last_time));
    failure.recover_time.is_none() && times.is_none_or(|(moved, last)| moved < last + outlived)
}

fn diagnose(view: &View, member: Member, failure: &JobFailure) -> Option<(Rank, Diagnosis)> {
    let (address, peer) = (&failure.peer_address, view.node_at(&failure.peer_address));
    let path = paths::to(member, &failure.port, address);
    let path_fault = path.and_then(|path| paths::fault(view, member, path));
    let between = subject::path((member.node(), &failure.port), (peer, ""));
    let seen = [member.saw(failure.time, describe(failure))];
    let service = format!("port {} of {peer}", failure.peer_service);
    let has_no_neighbour = NO_NEIGHBOUR.contains(&failure.code);
    Some(match failure.kind() {
        Kind::PortDown if failure.code == ENODEV && may_have_finished(member) => {
            let summary =
                format!("{member} ended at about the time that {} was removed.", failure.port);
            let causes = [Id::DeviceRemoved, Id::Healthy];
            let unknown = Conclusion::unknown(&causes, member.subject(), summary).with(seen);
            (Rank::Unexplained, unknown.next("Read the job's own log, and `dmesg`, at that time."))
        }
        Kind::PortDown => (Rank::Root, link_down(member, failure)),
        Kind::RegisterMemory => (Rank::Root, memlock(member, failure)?),
        Kind::Rejected if failure.code == INVALID_SERVICE_ID => {
            let summary = format!("Nothing listens on {service}, to which {member} connects.");
            let next =
                format!("Start the server on {peer} first, or correct the address and port.");
            let found =
                Conclusion::observed(Id::PeerNotListening, subject::program(peer, ""), summary);
            (Rank::Peer, found.with(seen).next(next))
        }
        Kind::Rejected if failure.code == CONSUMER_REJECT => {
            // The peer's kernel gives the same reason when it cannot hand a request over.
            let summary = format!("{member} was refused at {service}.");
            let next = format!(
                "Read the server's log on {peer}. If it saw no request, check the address that it \
                 listens on, its backlog, and the route back to {}.",
                member.node()
            );
            let found = Conclusion::observed(Id::PeerRejected, subject::program(peer, ""), summary);
            (Rank::Peer, found.with(seen).next(next))
        }
        Kind::ResolveAddress if failure.code == ENODEV => {
            let summary = format!("No RDMA device of {} leads to {address}.", member.node());
            let next = format!(
                "Give the job the peer's address on an RDMA interface. `ip route get {address}` \
                 and `rdma link` on {} show which one is used.",
                member.node()
            );
            let missing = Conclusion::observed(Id::DeviceMissing, between, summary);
            // A rail's route goes with its link or its address, and a default route takes over.
            let outages = [Id::LinkDown, Id::AddressChanged, Id::DeviceRemoved];
            let outage = path_fault.filter(|it| outages.iter().any(|id| id.is(it)));
            (Rank::Path, outage.unwrap_or_else(|| missing.with(seen).next(next)))
        }
        Kind::ModifyQueuePair if let Some(wrong) = wrong_gid(view, member, failure) => wrong,
        Kind::ResolveAddress | Kind::ModifyQueuePair
            if failure.kind() == Kind::ResolveAddress || has_no_neighbour =>
        {
            let summary =
                format!("{member} has no route to {address}, or nothing answers ARP for it.");
            let next = format!(
                "Check the address. Then run `ip route get {address}` and `ip neighbour` on {}.",
                member.node()
            );
            let unresolved = Conclusion::observed(Id::AddressUnresolved, between, summary);
            let lost_link = path_fault.filter(|it| Id::LinkDown.is(it));
            (Rank::Path, lost_link.unwrap_or_else(|| unresolved.with(seen).next(next)))
        }
        Kind::ResolveRoute | Kind::Connect => match path_fault {
            Some(mut diagnosis) => {
                diagnosis.evidence.splice(..0, seen);
                (Rank::Path, diagnosis)
            }
            None => {
                let causes = [Id::PathRoceBlocked, Id::PeerUnreachable, Id::PeerNotReceiving];
                let summary = format!("{member} could not connect to {peer}.");
                let unknown = Conclusion::unknown(&causes, between, summary).with(seen);
                let unknown = unknown.because(member.node(), paths::state(path));
                (Rank::Unexplained, unknown.next(paths::next_step(member, address)))
            }
        },
        _ => {
            let summary = format!("{member} had an error for which weft knows no single cause.");
            let unknown = Conclusion::unknown(&[], member.subject(), summary).with(seen);
            (Rank::Unexplained, unknown.next("Read the job's own log at that time."))
        }
    })
}

/// Whether nothing shows that the job failed. A virtual device is often removed as its job ends.
fn may_have_finished(Member { job, .. }: Member) -> bool {
    let is_orderly = |it: &JobProcess| {
        it.exit_status.unwrap_or(0) == 0 && [0, SIGINT, SIGKILL, SIGTERM].contains(&it.exit_signal)
    };
    job.end_time.is_some()
        && job.processes.iter().all(is_orderly)
        && job.queue_pairs.iter().all(|it| it.stall.is_none())
}

/// A failure in a sentence.
pub fn describe(failure: &JobFailure) -> String {
    let JobFailure { peer_address: peer, peer_service: service, queue_pair, code, .. } = failure;
    let error = io::Error::from_raw_os_error(*code);
    let what = match failure.kind() {
        Kind::ResolveAddress => format!("rdma_cm could not resolve {peer}: {error}"),
        Kind::ResolveRoute => format!("rdma_cm found no route to {peer}: {error}"),
        Kind::Rejected => {
            format!("{peer} rejected a request to port {service}, with reason {code}")
        }
        Kind::Connect => format!("A request to port {service} of {peer} failed: {error}"),
        Kind::ModifyQueuePair => {
            format!("Queue pair {queue_pair} could not be connected to {peer}: {error}")
        }
        Kind::RegisterMemory => format!("{} bytes could not be registered: {error}", failure.bytes),
        Kind::QueuePairEvent => {
            let event = match code {
                1 => "a fatal error",
                2 => "an invalid request from its peer",
                3 => "an access by its peer that no region allows",
                _ => "an error",
            };
            format!("The device reported {event} on queue pair {queue_pair}")
        }
        Kind::PortDown if *code == ENODEV => format!("{} was no longer there", failure.port),
        Kind::PortDown => format!("{} was not active", failure.port),
        Kind::Unspecified => "Something failed that this version does not know".into(),
    };
    if failure.count > 1 { format!("{what}, {} times.", failure.count) } else { what + "." }
}

pub(super) fn link_down(member: Member, failure: &JobFailure) -> Diagnosis {
    let (node, port) = (member.node(), &failure.port);
    let (id, what, check) = match failure.code {
        ENODEV => (Id::DeviceRemoved, "was removed", "`dmesg` there for the cause"),
        _ => (Id::LinkDown, "lost its link", "that port's cable and switch port"),
    };
    let summary = format!("{port} of {node} {what} while {} used it.", member.job.name);
    Conclusion::observed(id, subject::port(node, port), summary)
        .with([member.saw(failure.time, describe(failure))])
        .with(failure.recover_time.map(|time| member.saw(Some(time), "It was active again.")))
        .next(format!("Drain {node}, and check {check}."))
}

fn memlock(member: Member, failure: &JobFailure) -> Option<Diagnosis> {
    let limit = member.process_of(failure)?.memlock_limit?;
    let needed = failure.pinned_bytes.saturating_add(failure.bytes).saturating_add(PAGE_ROUNDING);
    if needed <= limit || ![ENOMEM, EPERM].contains(&failure.code) {
        return None;
    }
    let summary = format!("{member} may lock only {limit} bytes of memory, and needs more.");
    let pinned = format!("Process {} had pinned {} bytes.", failure.pid, failure.pinned_bytes);
    let found = Conclusion::observed(Id::JobMemlock, member.subject(), summary)
        .with([member.saw(failure.time, describe(failure)), member.saw(failure.time, pinned)]);
    Some(found.next(
        "Lift the limit where the job starts: `ulimit -l unlimited`, `LimitMEMLOCK=infinity` in the \
         unit of slurmd or of the container runtime, or CAP_IPC_LOCK for a pod that runs as root.",
    ))
}

/// Whether an address can only be reached on its own link, or not at all.
pub(super) fn is_unroutable(address: &str) -> bool {
    matches!(address.parse(), Ok(IpAddr::V6(it)) if it.is_unicast_link_local() || it.is_unspecified())
}

fn wrong_gid(view: &View, member: Member, failure: &JobFailure) -> Option<(Rank, Diagnosis)> {
    let (gid, peer) = (failure.gid.as_ref()?, &failure.peer_address);
    let seen = member.saw(failure.time, describe(failure));
    if gid.address.is_empty() || gid.better_index.is_some() {
        // RoCE v1 resolves an address as v2 does, so it cannot be why that failed.
        let is_v4 = |address: &str| !address.contains(':');
        let is_the_cause = gid.address.is_empty()
            || is_unroutable(&gid.address)
            || !is_unroutable(peer) && (!gid.roce_v1 || is_v4(&gid.address) != is_v4(peer));

        if is_the_cause {
            return Some((Rank::Root, chose_gid(member, gid, peer, seen)));
        }
    }
    if !is_unroutable(peer) || is_unroutable(&gid.address) {
        return None;
    }
    let is_its = |end: &super::view::End| {
        std::ptr::eq(end.member.job, member.job) && end.qp.number == failure.queue_pair
    };
    let other = view.ends.iter().find(|(end, _)| is_its(end)).and_then(|(_, other)| *other);
    let subject = other.map_or(subject::program(view.node_at(peer), ""), |it| it.member.subject());
    let summary = format!(
        "The peer of {member} gave it the GID {peer}, which cannot be reached from {}.",
        gid.address
    );
    let found = Conclusion::inferred(Id::JobWrongGid, subject, summary).with([seen]);
    // The peer's own node says more, if it has reported.
    Some((
        Rank::Path,
        found.next(format!("Choose a routable GID at the other end: {GID_OPTIONS}.")),
    ))
}

const GID_OPTIONS: &str = "`NCCL_IB_GID_INDEX`, `UCX_IB_GID_INDEX`, or perftest's `-x`";

pub(super) fn chose_gid(
    member: Member,
    gid: &JobGid,
    peer: &str,
    seen: weft_proto::v1::Evidence,
) -> Diagnosis {
    let version = if gid.roce_v1 { " for RoCE v1" } else { "" };
    let summary = match &*gid.address {
        "" => format!("{member} chose GID index {}, which is empty.", gid.index),
        own => format!(
            "{member} chose GID index {}, which is {own}{version} and does not lead to {peer}.",
            gid.index
        ),
    };
    let next = match gid.better_index {
        Some(index) => format!("Use index {index} on {}: {GID_OPTIONS}.", member.node()),
        None => format!("`weftctl doctor --verbose` on {} shows a usable GID.", member.node()),
    };
    Conclusion::observed(Id::JobWrongGid, member.subject(), summary).with([seen]).next(next)
}
