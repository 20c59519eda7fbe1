//! Why a connection failed: from how it ended, what the nodes saw then, and the test of its path.
//!
//! An outage of either end's link or address in the connection's last 5 s comes first. The test's
//! result comes next, if it can cause such a failure: a blocked RoCE port does not explain a TCP
//! connection. `peer.exited` needs a peer whose weftd has gone or restarted, or whose host closed
//! the connection while the path was not at fault.

use std::{
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
    time::{Duration, SystemTime},
};

use weft_client::{
    text::brief,
    time::{own_duration, own_time},
};
use weft_proto::v1::{
    Certainty, Connection, ConnectionEnd, Diagnosis, EndCause, Event, Evidence, Explanation,
    PathReport, Protocol, RejectCause, Subject, Transport,
};

use super::{Facts, at_peer, say};
use crate::{
    Conclusion, Id,
    path::{self, End, Traffic},
    subject,
};

/// An outage that ended longer before a failure than this did not cause it.
const GRACE: Duration = Duration::from_secs(5);
/// A node notes a change a moment after the kernel has made it.
const NOTICE: Duration = Duration::from_secs(1);

/// When the connection failed, or fell back from verbs, for a cause that its own record does not give.
pub fn unexplained_at(connection: &Connection) -> Option<SystemTime> {
    match connection.end.as_ref().map(ConnectionEnd::cause) {
        Some(cause) if is_symptom(cause) => own_time(connection.end_time),
        _ if fell_back(connection) => own_time(connection.establish_time),
        _ => None,
    }
}

/// Soft-RoCE reports a lost link as a local error.
fn is_symptom(cause: EndCause) -> bool {
    use EndCause::*;
    matches!(cause, Unreachable | TimedOut | PeerLost | LocalError)
}

fn fell_back(connection: &Connection) -> bool {
    connection.fallbacks.iter().any(|it| it.cause() == EndCause::Unreachable)
}

/// The diagnosis, and the verdict in its light. `symptom` is the verdict from the record alone.
pub(super) fn diagnose(
    connection: &Connection,
    symptom: Explanation,
    facts: &Facts<'_>,
) -> (Diagnosis, Explanation) {
    let case = Case { connection, facts, end: connection.end.clone().unwrap_or_default() };
    let Some(moment) = unexplained_at(connection) else {
        return (case.by_record(&symptom), symptom);
    };
    let has_failed = is_symptom(case.end.cause());
    let period = case.period(moment);
    let tested = facts.report.map(|report| (report, path::conclude(report, case.traffic())));
    let found = case.outage(&period).or_else(|| case.cause_on_path(tested.clone()?));
    let is_found = found.is_some();
    let mut diagnosis = found.unwrap_or_else(|| case.undecided(&symptom, tested));
    if has_failed {
        let fact = format!("the connection ended: {}", case.end.message);
        let ended = Evidence { node: facts.node.into(), time: connection.end_time, fact };
        diagnosis.evidence.retain(|it| *it != ended);
        diagnosis.evidence.insert(0, ended);
    }
    diagnosis.evidence.extend(facts.events.iter().map(|event| Evidence {
        node: facts.node.into(),
        time: event.time,
        fact: format!("{} {}: {}", event.kind, event.subject, event.message),
    }));
    let verdict = match Id::of(&diagnosis).filter(|_| is_found).and_then(title) {
        _ if !has_failed => symptom,
        title => say(title.unwrap_or(&symptom.title), &diagnosis.summary, &diagnosis.next_step),
    };
    (diagnosis, verdict)
}

fn title(id: Id) -> Option<&'static str> {
    Some(match id {
        Id::LinkDown => "A link went down",
        Id::AddressChanged => "An address changed",
        Id::PeerUnreachable => "The peer's host does not answer",
        Id::PathMtu => "Large packets are lost",
        Id::PathRoceBlocked => "RoCE is blocked",
        Id::PathLoss => "The path drops everything",
        Id::HostArpFlux => "The wrong port answers ARP",
        _ => return None,
    })
}

struct Case<'a> {
    connection: &'a Connection,
    facts: &'a Facts<'a>,
    end: ConnectionEnd,
}

impl Case<'_> {
    fn peer(&self) -> &str {
        let named = self.facts.report.filter(|report| report.peer != report.address);
        named
            .map(|report| &*report.peer)
            .or(self.facts.peer)
            .unwrap_or(&self.connection.peer_address)
    }

    fn path(&self) -> Subject {
        subject::path((self.facts.node, &self.connection.port), (self.peer(), ""))
    }

    /// Whether it failed after it had carried data.
    fn broke(&self) -> bool {
        self.connection.establish_time.is_some() && is_symptom(self.end.cause())
    }

    fn traffic(&self) -> Traffic {
        let connection = self.connection;
        match (connection.transport(), connection.protocol()) {
            (Transport::Sockets, _) if self.broke() || !fell_back(connection) => Traffic::Tcp,
            (Transport::Verbs, Protocol::Raw) if self.broke() => Traffic::Any,
            _ => Traffic::AgreedVerbs,
        }
    }

    /// When an outage would have caused the failure.
    fn period(&self, moment: SystemTime) -> RangeInclusive<SystemTime> {
        let created = own_time(self.connection.create_time).unwrap_or(moment);
        let start = moment.checked_sub(GRACE).filter(|_| self.broke()).unwrap_or(created);
        start.max(created)..=moment.checked_add(NOTICE).unwrap_or(moment)
    }

    /// For an end that names its own cause.
    fn by_record(&self, verdict: &Explanation) -> Diagnosis {
        let (node, connection) = (self.facts.node, self.connection);
        let (own, peer) = (subject::program(node, ""), subject::program(self.peer(), ""));
        let decider = if connection.listener.is_empty() { peer.clone() } else { own.clone() };
        let (id, subject) = match self.end.cause() {
            EndCause::Rejected if self.end.reject_cause() == RejectCause::KeyRequired => {
                (Id::PeerWrongKey, self.path())
            }
            EndCause::Rejected | EndCause::Refused => (Id::PeerRejected, decider),
            EndCause::NobodyListening => (Id::PeerNotListening, peer),
            EndCause::WrongKey => (Id::PeerWrongKey, self.path()),
            EndCause::ProtocolError => (Id::PeerProtocol, self.path()),
            EndCause::NoDevice => (Id::DeviceMissing, self.path()),
            EndCause::DeviceRemoved => (Id::DeviceRemoved, subject::port(node, &connection.port)),
            EndCause::LocalError | EndCause::OutOfDescriptors => (Id::HostError, own),
            EndCause::Crashed => (Id::DaemonCrashed, own),
            EndCause::Closed | EndCause::PeerClosed | EndCause::Aborted => {
                (Id::Healthy, self.path())
            }
            _ if connection.end.is_none() && connection.establish_time.is_some() => {
                (Id::Healthy, self.path())
            }
            _ => {
                let unknown = Conclusion::unknown(&[], self.path(), &verdict.detail);
                return unknown.next(&verdict.next_step);
            }
        };
        let ended = connection.end.iter().map(|end| Evidence {
            node: node.into(),
            time: connection.end_time,
            fact: format!("the connection ended: {}", end.message),
        });
        Conclusion::observed(id, subject, &verdict.detail).with(ended).next(&verdict.next_step)
    }

    /// What either node noted of its own end at that moment.
    fn outage(&self, period: &RangeInclusive<SystemTime>) -> Option<Diagnosis> {
        let (report, connection) = (self.facts.report, self.connection);
        let own = report.and_then(|it| it.local.as_ref()).into_iter().chain(self.facts.network);
        let own = own.map(|facts| (facts, &connection.local_address));
        let theirs = report.and_then(|it| it.remote.as_ref());
        let theirs = theirs.map(|facts| (facts, &connection.peer_address));
        let outages = own.chain(theirs).filter_map(|(facts, address)| {
            let end = End::at(facts, ip(address)?)?;
            Some((end.is_disabled(), end.outage_in(period)?))
        });
        // On a direct cable, disabling one end takes the other's link too.
        let first = outages.min_by_key(|(is_disabled, _)| !is_disabled);
        first.map(|(_, diagnosis)| diagnosis).or_else(|| self.new_lid(period))
    }

    fn new_lid(&self, period: &RangeInclusive<SystemTime>) -> Option<Diagnosis> {
        let (node, port) = (self.facts.node, &self.connection.port);
        let is_it = |event: &&Event| {
            (event.kind == "port.lid_changed" && event.subject == *port)
                && own_time(event.time).is_some_and(|time| time <= *period.end())
                && own_time(event.time) >= own_time(self.connection.create_time)
        };
        self.facts.events.iter().find(is_it)?;
        let summary = format!("{port} on {node} was given another LID.");
        let found = Conclusion::observed(Id::AddressChanged, subject::port(node, port), summary);
        Some(found.next("Connect again. The subnet manager's log says why it changed the LID."))
    }

    /// What the test found, if that can have caused this kind of failure.
    fn cause_on_path(&self, (report, mut found): (&PathReport, Diagnosis)) -> Option<Diagnosis> {
        let is_lost = self.broke() && self.end.cause() == EndCause::PeerLost;
        let is_total = found.certainty() == Certainty::Inferred;
        if let Some(uptime) = self.restart(report).filter(|_| is_lost) {
            return Some(self.exited(format!("its weftd started again, {} ago", brief(uptime))));
        }
        match Id::of(&found)? {
            Id::PeerNotListening if is_lost => return Some(self.exited(found.summary)),
            Id::AddressUnresolved if self.broke() && report.remote.is_none() => {
                let summary = format!("{} has stopped answering, even ARP.", self.peer());
                let gone = Conclusion::inferred(Id::PeerUnreachable, self.path(), summary);
                let gone = gone.because(self.facts.node, found.summary);
                return Some(gone.next("Check its power and its link, from its console."));
            }
            Id::LinkDown | Id::AddressChanged | Id::AddressUnresolved | Id::HostArpFlux => {}
            Id::PathRoceBlocked | Id::PeerUnreachable => {}
            Id::PathMtu if self.broke() => {}
            Id::PathLoss if is_total => {}
            Id::PeerNotReceiving if self.end.peer_silent || !is_lost => {}
            // An end on verbs also disconnects when the network has failed it, so that path must be clear.
            id if is_lost && !self.end.peer_silent => {
                let has_disconnected = !self.end.message.contains(": ");
                let is_proven = match self.connection.transport() {
                    Transport::Sockets => id == Id::Healthy || path::host_answers(report),
                    _ => id == Id::Healthy && has_disconnected,
                };
                return is_proven
                    .then(|| self.exited("its host closed the connection, and answers"));
            }
            _ => return None,
        }
        // The test came after the failure.
        found.set_certainty(Certainty::Inferred);
        Some(found)
    }

    /// The uptime of a peer's weftd that is younger than the connection.
    fn restart(&self, report: &PathReport) -> Option<Duration> {
        let remote = report.remote.as_ref()?;
        let uptime = own_duration(remote.uptime);
        let started = own_time(remote.time)?.checked_sub(uptime.saturating_add(NOTICE))?;
        (started > own_time(self.connection.establish_time)?).then_some(uptime)
    }

    fn exited(&self, fact: impl Into<String>) -> Diagnosis {
        let summary = format!(
            "The program at {} ended, or closed the connection by force. Its host still answers.",
            self.connection.peer_address
        );
        Conclusion::inferred(Id::PeerExited, subject::program(self.peer(), ""), summary)
            .because(self.facts.node, fact)
            .next(format!(
                "If its weftd runs, {} and `weftctl events` there show which happened.",
                at_peer(self.connection)
            ))
    }

    fn undecided(
        &self,
        symptom: &Explanation,
        tested: Option<(&PathReport, Diagnosis)>,
    ) -> Diagnosis {
        let is_verbs = self.traffic() != Traffic::Tcp;
        if self.end.cause() == EndCause::LocalError && !self.facts.is_test_pending {
            return self.by_record(symptom);
        }
        let possible = [
            (Id::PeerExited, self.broke()),
            (Id::PeerNotReceiving, self.end.peer_silent || self.end.cause() == EndCause::TimedOut),
            (Id::HostError, self.end.cause() == EndCause::LocalError),
            (Id::PathLoss, true),
        ];
        let untested = [
            (Id::PeerUnreachable, true),
            (Id::LinkDown, true),
            (Id::PathMtu, self.broke()),
            (Id::PathRoceBlocked, is_verbs),
        ];
        let is_tested = tested.as_ref().is_some_and(|(_, found)| !Id::Unknown.is(found));
        let possible = possible.into_iter().chain(untested.into_iter().filter(|_| !is_tested));
        let possible: Vec<_> = possible.filter_map(|(id, is_open)| is_open.then_some(id)).collect();

        let (summary, next) = match is_symptom(self.end.cause()) {
            true => (&*symptom.detail, &*symptom.next_step),
            false => ("It fell back from verbs, on which the peer did not answer.", ""),
        };
        let mut unknown = Conclusion::unknown(&possible, self.path(), summary);
        let peer = ip(&self.connection.peer_address).map(|ip| ip.to_string()).unwrap_or_default();
        let test = match tested {
            _ if self.facts.is_test_pending => "weftd is testing the path: ask again soon.".into(),
            None => format!("`weftctl diagnose {peer}` tests the path."),
            Some((report, found)) => {
                let fact = format!("a test of the path found {}: {}", found.id, found.summary);
                unknown = unknown.because_at(self.facts.node, report.start_time, fact);
                found.next_step
            }
        };
        unknown.next(format!("{next} {test}").trim())
    }
}

pub fn ip(address: &str) -> Option<IpAddr> {
    // A link-local address names its interface, which `SocketAddr` takes only as a number.
    let scoped = || address.strip_prefix('[')?.split_once('%')?.0.parse().ok();
    address.parse().ok().map(|it: SocketAddr| it.ip()).or_else(scoped)
}
