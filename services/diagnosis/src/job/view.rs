//! The reports as the rules see them: the job's parts and their peers, on one clock.

use std::{collections::HashMap, fmt};

use pbjson_types::Timestamp;
use weft_proto::v1::{
    Evidence, Job, JobFailure, JobProcess, JobQueuePair, JobReport, QueuePairState, Subject,
};

use super::{SAME_TIME, pairing};
use crate::subject;

/// One job on one node.
#[derive(Clone, Copy)]
pub(super) struct Member<'a> {
    pub(super) report: &'a JobReport,
    pub(super) job: &'a Job,
    /// It is the job that was asked for, and not only its peer.
    pub(super) is_asked: bool,
}

/// One end of a connection.
#[derive(Clone, Copy)]
pub(super) struct End<'a> {
    pub(super) member: Member<'a>,
    pub(super) qp: &'a JobQueuePair,
    pub(super) process: Option<&'a JobProcess>,
}

pub(super) struct View<'a> {
    pub(super) reports: &'a [JobReport],
    /// The job's parts, and the jobs that have the other end of one of its queue pairs.
    pub(super) members: Vec<Member<'a>>,
    /// The job's queue pairs and their other ends. A pair is here once in each order.
    pub(super) ends: Vec<(End<'a>, Option<End<'a>>)>,
}

impl<'a> View<'a> {
    pub(super) fn new(reports: &'a [JobReport]) -> Self {
        let members = reports.iter().flat_map(|report| {
            let member = move |is_asked| move |job| Member { report, job, is_asked };
            let is_other = |job: &&Job| report.job.as_ref().is_none_or(|own| own.id != job.id);
            let peers = report.peer_jobs.iter().filter(is_other).map(member(false));
            report.job.iter().map(member(true)).chain(peers)
        });
        let mut members: Vec<_> = members.collect();
        let all: Vec<_> = members.iter().flat_map(|member| member.ends()).collect();
        let pairs = all.iter().zip(pairing::pair(&all)).map(|(a, b)| (*a, b.map(|at| all[at])));
        let ends: Vec<_> = pairs
            .filter(|(a, b)| a.member.is_asked || b.is_some_and(|b| b.member.is_asked))
            .collect();
        let joined: std::collections::HashSet<_> =
            ends.iter().map(|(end, _)| std::ptr::from_ref(end.member.job)).collect();
        members.retain(|it| it.is_asked || joined.contains(&std::ptr::from_ref(it.job)));
        Self { reports, members, ends }
    }

    pub(super) fn asked(&self) -> impl Iterator<Item = Member<'a>> {
        self.members.iter().copied().filter(|member| member.is_asked)
    }

    pub(super) fn name(&self) -> &'a str {
        self.asked().next().map_or("", |member| &member.job.name)
    }

    /// The name of the node that has an address, or else the address.
    pub(super) fn node_at(&self, address: &'a str) -> &'a str {
        let mut owners = self.reports.iter().filter(|it| it.addresses.iter().any(|a| a == address));
        match (owners.next(), owners.next()) {
            (Some(report), None) => &report.node,
            _ => address,
        }
    }

    /// The queue pairs of one member that concern the job.
    pub(super) fn ends_of(&self, member: Member<'a>) -> impl Iterator<Item = End<'a>> {
        let own = self.ends.iter().map(|(end, _)| *end);
        own.filter(move |end| std::ptr::eq(end.member.job, member.job))
    }
}

impl<'a> Member<'a> {
    pub(super) fn node(&self) -> &'a str {
        &self.report.node
    }

    pub(super) fn subject(&self) -> Subject {
        subject::program(self.node(), &self.job.name)
    }

    /// One of this node's times, in seconds on the shared clock.
    pub(super) fn at(&self, time: Option<Timestamp>) -> Option<f64> {
        let seconds = |seconds: i64, nanos: i32| seconds as f64 + f64::from(nanos) / 1e9;
        let ahead = self.report.clock_offset.map_or(0.0, |it| seconds(it.seconds, it.nanos));
        time.map(|it| seconds(it.seconds, it.nanos) - ahead)
    }

    pub(super) fn now(&self) -> f64 {
        self.at(self.report.time).unwrap_or_default()
    }

    pub(super) fn is_moving(&self) -> bool {
        self.job.end_time.is_none()
            && self.at(self.job.progress_time).is_some_and(|it| it > self.now() - SAME_TIME)
    }

    pub(super) fn saw(&self, time: Option<Timestamp>, fact: impl Into<String>) -> Evidence {
        Evidence { node: self.node().into(), time, fact: fact.into() }
    }

    pub(super) fn process_of(&self, failure: &JobFailure) -> Option<&'a JobProcess> {
        self.job.processes.iter().rfind(|process| process.pid == failure.pid)
    }

    fn ends(self) -> impl Iterator<Item = End<'a>> {
        let processes: HashMap<_, _> = self.job.processes.iter().map(|it| (it.pid, it)).collect();
        let end = move |qp: &'a JobQueuePair| End {
            member: self,
            qp,
            process: processes.get(&qp.pid).copied(),
        };
        self.job.queue_pairs.iter().map(end)
    }
}

impl End<'_> {
    pub(super) fn at(&self, time: Option<Timestamp>) -> Option<f64> {
        self.member.at(time)
    }

    pub(super) fn closed(&self) -> Option<f64> {
        self.at(self.qp.close_time)
    }

    /// It has a peer, and neither end has begun to close it.
    pub(super) fn is_connected(&self) -> bool {
        matches!(self.qp.state(), QueuePairState::Rtr | QueuePairState::Rts)
            && self.qp.connect_time.is_some()
            && self.qp.close_time.is_none()
            && self.qp.disconnect_time.is_none()
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.process.is_some_and(|it| it.stop_time.is_some() && it.exit_time.is_none())
    }

    /// The signal that killed its process while it held this queue pair, or 0.
    pub(super) fn signal(&self) -> u32 {
        self.died().map_or(0, |process| process.exit_signal)
    }

    /// Its process, if that ended without having destroyed this queue pair.
    pub(super) fn died(&self) -> Option<&JobProcess> {
        self.process.filter(|it| it.exit_time.is_some() && !self.qp.closed_by_program)
    }

    /// How many packets it has sent that `other` has not taken.
    pub(super) fn ahead_of(&self, other: &End) -> Option<u32> {
        Some(self.qp.send_psn?.wrapping_sub(other.qp.receive_psn?) & 0xff_ffff)
    }
}

impl fmt::Display for Member<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.job.command {
            "" => write!(f, "{} on {}", self.job.name, self.node()),
            command => write!(f, "{} ({command}) on {}", self.job.name, self.node()),
        }
    }
}

impl fmt::Display for End<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Queue pair {} on {}", self.qp.number, self.qp.port)
    }
}
