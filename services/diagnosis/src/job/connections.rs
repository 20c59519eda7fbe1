//! What the two ends of each queue pair say together.

use weft_proto::v1::{
    Diagnosis, Evidence, JobFailureKind, JobPath, QueuePairState, QueuePairType, StallKind,
};

use super::{
    CLEARLY_EARLIER, Finding, Rank, SAME_TIME,
    failures::{self, ENODEV, is_unroutable},
    pairing, paths,
    view::{End, View},
};
use crate::{Conclusion, Id, subject};

/// For how long both ends must have been still before their sequence numbers are compared.
const BOTH_STILL: f64 = 2.0;
/// How long an end may keep a queue pair whose peer has gone, as it does while it finishes.
const LINGER: f64 = 10.0;
/// Only the earliest can be the cause.
const MAX_EXAMINED: usize = 256;

pub(super) fn find(view: &View) -> Vec<Finding> {
    let held_up =
        view.ends.iter().filter_map(|&(a, b)| Some((held_up_since(&a, b.as_ref())?, a, b)));
    let mut held_up: Vec<_> = held_up.collect();
    held_up.sort_by(|a, b| a.0.total_cmp(&b.0));
    let stalls = held_up.iter().take(MAX_EXAMINED).map(|&(time, a, b)| {
        let (rank, mut diagnosis) = Stall { view, time, a, b }.cause();
        diagnosis.evidence.splice(..0, symptoms(&a, b.as_ref()));
        Finding { time, rank, diagnosis }
    });
    let mut quiet: Vec<_> = view.ends.iter().filter_map(|(a, b)| left(a, b.as_ref()?)).collect();
    quiet.sort_by(|a, b| a.0.total_cmp(&b.0));
    let quiet = quiet.into_iter().take(MAX_EXAMINED).map(|(time, rank, b)| {
        let diagnosis = match rank {
            Rank::Unexplained => unexplained_end(&b),
            _ if b.is_stopped() => not_receiving(&b),
            _ => exited(&b),
        };
        Finding { time, rank, diagnosis }
    });
    stalls.chain(quiet).collect()
}

/// When `a` stopped getting its packets through.
fn held_up_since(a: &End, b: Option<&End>) -> Option<f64> {
    let stall = a.qp.stall.as_ref();
    if let Some(b) = b
        && let Some(missing) = missing(a, b)
    {
        // Its packets have all arrived. Unless their answers are lost, the retries are another's.
        let path = paths::to(a.member, &a.qp.port, &a.qp.peer_address);
        let is_anothers = |it: &weft_proto::v1::QueuePairStall| {
            it.kind() == StallKind::ReceiverNotReady || !it.certain && paths::is_clear(path)
        };
        if missing == 0 && stall.is_some_and(is_anothers) {
            return None;
        }
        if missing > 0 && stall.is_none() && pairing::is_confirmed(a, b) {
            return a.at(a.qp.still_time);
        }
    }
    let lasts = |since: &f64| {
        a.qp.disconnect_time.is_none() && a.closed().unwrap_or(a.member.now()) > since + SAME_TIME
    };
    a.at(stall.and_then(|it| it.start_time)).or(a.at(a.qp.error_time).filter(lasts))
}

/// How many of `a`'s packets `b` lacks, if both were read while neither moved.
fn missing(a: &End, b: &End) -> Option<u32> {
    let from = a.at(a.qp.still_time)?.max(b.at(b.qp.still_time)?);
    let until = a.at(a.qp.read_time)?.min(b.at(b.qp.read_time)?);
    let is_sender = a.qp.r#type() == QueuePairType::Rc && a.qp.state() == QueuePairState::Rts;
    let is_comparable = is_sender && a.is_connected() && b.is_connected();
    // A sender that has gone back, to send again, can be behind.
    let ahead = a.ahead_of(b).map(|it| if it < 1 << 23 { it } else { 0 });
    ahead.filter(|_| is_comparable && until - from >= BOTH_STILL)
}

fn symptoms(a: &End, b: Option<&End>) -> Vec<Evidence> {
    let mut facts = Vec::new();
    if let Some(stall) = &a.qp.stall {
        let (whose, retries) = (if stall.certain { "it" } else { "its port" }, stall.retries);
        let how = match stall.kind() {
            StallKind::Connecting => "has had no answer to its request to connect".into(),
            _ if stall.exhausted => format!("stopped, and {whose} ran out of retries"),
            StallKind::ReceiverNotReady => {
                format!("stopped, and {whose} was told \"receiver not ready\" {retries} times")
            }
            _ => format!("stopped, and {whose} has timed out {retries} times"),
        };
        facts.push(a.member.saw(stall.start_time, format!("{a} {how}.")));
    }
    if a.qp.error_time.is_some() {
        facts.push(a.member.saw(a.qp.error_time, format!("{a} went into the error state.")));
    }
    if let Some((b, missing @ 1..)) = b.and_then(|b| Some((b, missing(a, b)?))) {
        let behind = format!("{b} lacks {missing} packets that {} has sent.", a.member.node());
        facts.push(b.member.saw(None, behind));
    }
    facts
}

/// `a` has been held up since `time`, and `b` is its other end.
struct Stall<'a> {
    view: &'a View<'a>,
    time: f64,
    a: End<'a>,
    b: Option<End<'a>>,
}

impl<'a> Stall<'a> {
    fn cause(&self) -> (Rank, Diagnosis) {
        let Self { a, b, .. } = self;
        // One that stalled too has only given up first.
        let gone = b.filter(|b| {
            b.qp.stall.is_none() && b.closed().is_some_and(|it| it < self.time + SAME_TIME)
        });
        let stall = a.qp.stall.as_ref();
        let refused = stall.filter(|it| it.kind() == StallKind::ReceiverNotReady);
        let is_pending = self.paths().any(|(_, path)| path.time.is_none());
        if let Some(found) = self.lost_link().or_else(|| self.wrong_gid()) {
            (Rank::Root, found)
        } else if let Some(b) = gone.filter(|b| b.signal() != 0) {
            (Rank::Root, exited(&b))
        } else if let Some(b) = b.filter(|b| refused.is_some() && b.is_stopped()) {
            (Rank::Root, not_receiving(&b))
        } else if let Some(found) = self.path_fault().filter(|_| refused.is_none()) {
            (Rank::Path, found)
        } else if let Some(b) = gone.filter(|_| !is_pending) {
            (Rank::Peer, exited(&b))
        } else if let Some(b) = b.filter(|b| refused.is_some() && missing(a, b) > Some(0)) {
            (Rank::Peer, not_receiving(&b))
        } else if refused.is_some_and(|it| it.certain) {
            (Rank::Peer, b.map_or_else(|| self.peer_not_receiving(), |b| not_receiving(&b)))
        } else if let Some(found) = self.unlike_mtus() {
            (Rank::Path, found)
        } else {
            (Rank::Unexplained, self.unknown(refused.is_some()))
        }
    }

    fn ends(&self) -> impl Iterator<Item = End<'a>> + use<'a> {
        [Some(self.a), self.b].into_iter().flatten()
    }

    fn paths(&self) -> impl Iterator<Item = (End<'a>, &'a JobPath)> + use<'a> {
        self.ends()
            .filter_map(|it| Some((it, paths::to(it.member, &it.qp.port, &it.qp.peer_address)?)))
    }

    fn peer(&self) -> &str {
        match (self.b, &*self.a.qp.peer_address) {
            (Some(b), _) => b.member.node(),
            (None, address) => self.view.node_at(address),
        }
    }

    fn between(&self) -> weft_proto::v1::Subject {
        let far = (self.peer(), self.b.map_or("", |b| &b.qp.port));
        subject::path((self.a.member.node(), &self.a.qp.port), far)
    }

    /// A link that has come back is the cause only of a queue pair that did not survive. None
    /// survives its device.
    fn lost_link(&self) -> Option<Diagnosis> {
        self.ends().find_map(|end| {
            let is_it = |it: &&weft_proto::v1::JobFailure| {
                it.kind() == JobFailureKind::PortDown
                    && it.port == end.qp.port
                    && end
                        .at(it.last_time)
                        .is_some_and(|it| (it - self.time).abs() < CLEARLY_EARLIER)
                    && (it.recover_time.is_none() || it.code == ENODEV || !self.a.is_connected())
            };
            Some(failures::link_down(end.member, end.member.job.failures.iter().find(is_it)?))
        })
    }

    /// Two GIDs of different kinds cannot reach each other.
    fn wrong_gid(&self) -> Option<Diagnosis> {
        let is_v1 = |end: End| end.qp.gid.as_ref().map(|gid| gid.roce_v1);
        self.ends().find_map(|end| {
            let gid = end.qp.gid.as_ref().filter(|gid| gid.better_index.is_some())?;
            let peer = &end.qp.peer_address;
            let is_unlike = is_unroutable(&gid.address) && !is_unroutable(peer)
                || gid.roce_v1 && self.ends().any(|other| is_v1(other) == Some(false));
            let seen =
                end.member.saw(end.qp.connect_time, format!("{end} was connected to {peer}."));
            is_unlike.then(|| failures::chose_gid(end.member, gid, peer, seen))
        })
    }

    fn path_fault(&self) -> Option<Diagnosis> {
        let faults =
            self.paths().filter_map(|(end, path)| paths::fault(self.view, end.member, path));
        // A node that is cut off sees its peer as unreachable, and its own link as down.
        faults.min_by_key(|it| !Id::LinkDown.is(it))
    }

    fn unlike_mtus(&self) -> Option<Diagnosis> {
        let (a, b) = (self.a, self.b.filter(End::is_connected)?);
        if a.qp.mtu == b.qp.mtu || a.qp.mtu == 0 || b.qp.mtu == 0 {
            return None;
        }
        let summary = "The two ends of a queue pair were given different MTUs.";
        let mtu = |it: End| it.member.saw(None, format!("{it} has an MTU of {}.", it.qp.mtu));
        let found =
            Conclusion::inferred(Id::PathMtu, self.between(), summary).with([a, b].map(mtu));
        Some(found.next("Give both interfaces, and both programs, the same MTU."))
    }

    fn peer_not_receiving(&self) -> Diagnosis {
        let summary = format!("The peer of {} is running, but posts no receives.", self.a.member);
        Conclusion::inferred(Id::PeerNotReceiving, subject::program(self.peer(), ""), summary)
            .next("Run this with `--nodes` and both nodes, to name the program.")
    }

    fn unknown(&self, is_refused: bool) -> Diagnosis {
        let Self { a, b, .. } = self;
        let path = paths::to(a.member, &a.qp.port, &a.qp.peer_address);
        let is_connecting = a.qp.connect_time.is_none();
        let causes = [
            (Id::PeerNotReceiving, is_refused || is_connecting),
            (Id::PeerExited, !is_refused && b.is_none_or(|b| !b.is_connected())),
            (Id::JobWrongGid, a.qp.gid.as_ref().is_some_and(|gid| gid.better_index.is_some())),
        ];
        let mut causes: Vec<_> = causes.iter().filter(|it| it.1).map(|it| it.0).collect();
        if !is_refused && !paths::is_clear(path) {
            causes.extend(paths::CAUSES);
        }
        let summary = format!("{} is held up, and the evidence does not say why.", a.member);
        let other = b.map(|b| {
            let state = if b.closed().is_some() { "closed" } else { b.qp.state().as_str_name() };
            let state = state.trim_start_matches("QUEUE_PAIR_STATE_");
            b.member.saw(None, format!("{b}, of {}, is its other end: {state}.", b.member.job.name))
        });
        let next = match b {
            None if !is_connecting => "Run this with `--nodes` and all of the job's nodes.".into(),
            _ => paths::next_step(a.member, &a.qp.peer_address),
        };
        let unknown = Conclusion::unknown(&causes, self.between(), summary).with(other);
        unknown.because(a.member.node(), paths::state(path)).next(next)
    }
}

/// Whether `b` left `a` waiting, though `a` had nothing to send: it stopped, or died.
fn left<'a>(a: &End, b: &End<'a>) -> Option<(f64, Rank, End<'a>)> {
    if b.is_stopped() && b.is_connected() && a.is_connected() && !a.is_stopped() {
        return Some((b.at(b.process?.stop_time)?, Rank::Root, *b));
    }
    let (process, closed) = (b.died()?, b.closed()?);
    if b.qp.connect_time.is_none() || b.qp.disconnect_time.is_some() || b.qp.stall.is_some() {
        return None;
    }
    // A job that has gone on without a peer, as a server does, did not need it.
    if a.closed().is_some() && a.at(a.member.job.progress_time) > Some(closed + failures::OUTLIVED)
    {
        return None;
    }
    // Had `a` closed an rdma_cm connection first, `b` would have been told. That needs no clock.
    let was_told = a.qp.disconnect_time.is_some() && a.qp.peer_service != 0;
    let outlived = a.closed().unwrap_or(a.member.now()) - closed;
    let is_cancelled = a.signal() == b.signal() && outlived.abs() < SAME_TIME;
    let path = paths::to(b.member, &b.qp.port, &b.qp.peer_address);
    let rank = match (process.exit_signal, process.exit_status) {
        (1.., _) if (was_told || outlived > 0.0) && !is_cancelled => Rank::Root,
        // It may have exited because the path failed.
        (0, Some(1..)) if was_told || outlived > SAME_TIME => match path {
            Some(JobPath { time: None, .. }) => Rank::Unexplained,
            _ => Rank::Peer,
        },
        (0, None) if a.is_connected() && outlived > LINGER => Rank::Unexplained,
        _ => return None,
    };
    Some((closed, rank, *b))
}

fn how_it_ended(b: &End) -> Evidence {
    let how = match b.died().map(|it| (it.pid, it.exit_signal, it.exit_status)) {
        Some((pid, signal @ 1.., _)) => format!("Process {pid} was killed by signal {signal}."),
        Some((pid, _, Some(status))) => format!("Process {pid} exited with status {status}."),
        Some((pid, ..)) => format!("Process {pid} ended."),
        None => format!("{b} was destroyed."),
    };
    b.member.saw(b.qp.close_time, how)
}

fn exited(b: &End) -> Diagnosis {
    let summary = format!("{} went away while its peer still needed it.", b.member);
    let next = match b.signal() {
        9 => "Find what killed it: the scheduler's log, or `dmesg` for a lack of memory.",
        _ => "Read that program's log. The network is not at fault.",
    };
    let found = Conclusion::observed(Id::PeerExited, b.member.subject(), summary);
    found.with([how_it_ended(b)]).next(next)
}

fn unexplained_end(b: &End) -> Diagnosis {
    let summary = format!("{} has gone, and it is not known whether it had finished.", b.member);
    let unknown = Conclusion::unknown(&[Id::PeerExited], b.member.subject(), summary);
    unknown.with([how_it_ended(b)]).next("Read that program's log.")
}

fn not_receiving(b: &End) -> Diagnosis {
    let (subject, node, pid) = (b.member.subject(), b.member.node(), b.qp.pid);
    match b.process.filter(|_| b.is_stopped()) {
        Some(process) => {
            let summary = format!("{} is stopped, and its peer is not.", b.member);
            Conclusion::observed(Id::PeerNotReceiving, subject, summary)
                .because_at(node, process.stop_time, format!("Process {pid} was stopped, or frozen."))
                .next(format!("Let it go on with `kill -CONT {pid}` on {node}, thaw its cgroup, or end the job."))
        }
        None => {
            let summary = format!("{} is running, but posts no receives.", b.member);
            Conclusion::inferred(Id::PeerNotReceiving, subject, summary)
                .next(format!("See where it is stuck on {node}. The network is not at fault."))
        }
    }
}
