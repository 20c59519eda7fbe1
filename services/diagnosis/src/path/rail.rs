//! The rules for one rail to a peer that has answered. They go from the wire upwards.

use std::time::Duration;

use weft_client::{
    text::{brief, three_figures},
    time::{own_duration, own_time},
};
use weft_proto::v1::{
    DatagramTest, Diagnosis, Evidence, LinkLayer, PathReport, RailTest, ReliableProgress, Subject,
    TcpOutcome,
};

use super::End;
use crate::{Conclusion, Id, subject};

/// Fewer lost datagrams than this may be chance, as at a busy receiver.
const MIN_LOST: u64 = 3;
/// Fewer datagrams than this do not show that a path is clear.
const MIN_SENT: u64 = 20;
/// So many full-size datagrams must all be lost, and by chance less often than `CHANCE`.
const MIN_FULL_SIZE: u32 = 8;
const CHANCE: f64 = 1e-6;

/// What the way is needed for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Traffic {
    Any,
    /// Queue pairs whose ends agree on the smaller MTU.
    AgreedVerbs,
    Tcp,
}

pub(super) enum Verdict {
    Clear,
    Found(Box<Diagnosis>),
}

pub(super) struct Rail<'a> {
    report: &'a PathReport,
    pub(super) test: &'a RailTest,
    pub(super) local: End<'a>,
    pub(super) remote: End<'a>,
}

impl<'a> Rail<'a> {
    pub(super) fn new(report: &'a PathReport, test: &'a RailTest) -> Self {
        let local = End::new(report.local.as_ref(), test.local.as_ref());
        Self { report, test, local, remote: End::new(report.remote.as_ref(), test.remote.as_ref()) }
    }

    pub(super) fn judge(&self, traffic: Traffic) -> Verdict {
        let has_verbs = self.local.port.is_some() && self.remote.port.is_some();
        let on_verbs = has_verbs && traffic != Traffic::Tcp;
        let failed = || {
            let symptom = (self.unresolved().or_else(|| self.silence()))
                .or_else(|| {
                    on_verbs.then(|| self.no_management().or_else(|| self.verbs_silence()))?
                })
                .or_else(|| self.black_hole(on_verbs))
                .or_else(|| self.loss(on_verbs))
                .or_else(|| self.unproven(on_verbs))?;
            Some(self.changed_meanwhile().unwrap_or(symptom))
        };
        let found = (self.outage().or_else(|| self.inactive()).or_else(|| self.arp_flux()))
            .or_else(failed)
            .or_else(|| (traffic == Traffic::Any).then(|| self.mtu_difference()).flatten());
        found.map_or(Verdict::Clear, |diagnosis| Verdict::Found(diagnosis.into()))
    }

    pub(super) fn subject(&self) -> Subject {
        let far = (&*self.report.peer, self.remote.rail());
        subject::path((self.local.node(), self.local.rail()), far)
    }

    pub(super) fn between(&self) -> String {
        format!("between {} and {} on {}", self.local.node(), self.report.peer, self.local.rail())
    }

    pub(super) fn round_trip(&self) -> Option<Duration> {
        self.best_datagrams(true)?.round_trip.map(|time| own_duration(Some(time)))
    }

    pub(super) fn datagram_evidence(&self) -> Evidence {
        let counts = self.best_datagrams(true).map(describe).unwrap_or_default();
        self.saw(format!("{}: {counts}", self.local.rail()))
    }

    fn saw(&self, fact: String) -> Evidence {
        Evidence { node: self.local.node().into(), time: None, fact }
    }

    fn best_datagrams(&self, on_verbs: bool) -> Option<&'a DatagramTest> {
        self.test.datagrams.as_ref().filter(|_| on_verbs).or(self.test.udp.as_ref())
    }

    fn progress(&self) -> ReliableProgress {
        self.test.reliable.as_ref().map(|it| it.progress()).unwrap_or_default()
    }

    /// Whether anything came back over the interface.
    pub(super) fn has_ip(&self) -> bool {
        matches!(self.test.tcp(), TcpOutcome::Connected | TcpOutcome::Refused)
            || answered(self.test.udp.as_ref()) > 0
    }

    pub(super) fn has_verbs(&self) -> bool {
        answered(self.test.datagrams.as_ref()) > 0 || self.progress() >= ReliableProgress::Answered
    }

    /// A link or an address that is missing now.
    fn outage(&self) -> Option<Diagnosis> {
        let (local, remote) = (self.local, self.remote);
        if let Some(end) = [local, remote].into_iter().find(|end| end.is_missing()) {
            return end.present_outage();
        } else if local.has_link()
            || remote.has_link()
            || local.is_disabled() != remote.is_disabled()
        {
            let mut ends = [local, remote];
            ends.sort_by_key(|end| (end.has_link(), !end.is_disabled()));
            return ends.into_iter().find_map(End::present_outage);
        }
        let summary = format!("There is no link at either end {}.", self.between());
        let evidence = [local, remote].into_iter().filter_map(End::present_outage);
        let both = Conclusion::observed(Id::LinkDown, self.subject(), summary);
        let both = both.with(evidence.flat_map(|it| it.evidence));
        Some(both.next("Check the switch that they share, or the cable between them."))
    }

    fn inactive(&self) -> Option<Diagnosis> {
        let ends = [self.local, self.remote];
        let end = ends.into_iter().find(|end| end.port.is_some_and(|port| !port.active))?;
        let summary = format!("{} on {} has a link, and is not active.", end.rail(), end.node());
        let unknown = Conclusion::unknown(&[Id::LinkDown], self.subject(), summary);
        Some(unknown.next("`weftctl doctor` there shows whether a subnet manager answers."))
    }

    /// A fault that came or went during the test, or a peer that did, makes any result fail.
    fn changed_meanwhile(&self) -> Option<Diagnosis> {
        let period = own_time(self.report.start_time)?..=own_time(self.local.facts.time)?;
        let outage = [self.local, self.remote].into_iter().find_map(|end| end.outage_in(&period));
        if outage.is_some() || self.report.contact.as_ref()?.answered_throughout {
            return outage;
        }
        let summary = format!("{} stopped answering during the test.", self.report.peer);
        let possible = [Id::PeerExited, Id::PeerNotReceiving, Id::LinkDown, Id::PathLoss];
        Some(Conclusion::unknown(&possible, self.subject(), summary).next(self.again()))
    }

    fn again(&self) -> String {
        format!("Run `weftctl diagnose {}` again.", self.report.peer)
    }

    /// Nothing at all passes, although both ends are up.
    fn silence(&self) -> Option<Diagnosis> {
        let was_tried = self.test.udp.is_some() || self.test.datagrams.is_some();
        if !was_tried || self.has_ip() || self.has_verbs() {
            return None;
        }
        let summary = format!("Nothing passes {}, although both ends have a link.", self.between());
        // Ports that share no subnet may be on separate fabrics by design.
        let found = match self.remote.address.is_some_and(|ip| self.local.is_near(ip)) {
            true => Conclusion::inferred(Id::PathLoss, self.subject(), summary),
            false => Conclusion::unknown(&[Id::PathLoss, Id::FabricSplit], self.subject(), summary),
        };
        Some(found.with([self.datagram_evidence()]).next(WHICH_PORT))
    }

    /// rdma_cm is then silent whatever the path does.
    fn no_management(&self) -> Option<Diagnosis> {
        let has_failed = |end: &End<'_>| end.port.is_some_and(|it| it.management_failed);
        let end = [self.local, self.remote].into_iter().find(has_failed)?;
        let (node, rail) = (end.node(), end.rail());
        let summary = format!("rdma_cm cannot make connections on {rail} of {node}.");
        let found = Conclusion::observed(Id::HostError, end.subject(), summary)
            .because(node, "the kernel's queue pair 1 is in its error state");
        Some(found.next(format!("Reload that device's driver on {node}, or add the device again.")))
    }

    fn verbs_silence(&self) -> Option<Diagnosis> {
        let (test, is_unanswered) = (self.test, self.progress() == ReliableProgress::Unanswered);
        // TCP is answered by the peer's kernel, and shows nothing of a weftd that has stalled.
        let has_udp = answered(test.udp.as_ref()) > 0;
        let is_proven = if test.datagrams.is_some() {
            has_udp || is_unanswered
        } else {
            has_udp && is_unanswered
        };
        let is_roce = self.local.layer() == Some(LinkLayer::Ethernet);
        if self.has_verbs() || !self.has_ip() || !is_proven || !is_roce {
            return None;
        }
        let summary = format!("IP passes {}, and RoCE does not.", self.between());
        let rdma_cm = is_unanswered.then(|| "rdma_cm got no answer".to_owned());
        let facts = [
            Some(format!("{} is answered", if has_udp { "UDP" } else { "TCP" })),
            test.datagrams.as_ref().map(|it| format!("RoCE datagrams: {}", describe(it))),
            rdma_cm,
        ];
        let found = Conclusion::inferred(Id::PathRoceBlocked, self.subject(), summary);
        Some(found.with(facts.into_iter().flatten().map(|fact| self.saw(fact))).next(
            "Let UDP port 4791 through both ways: check `nft list ruleset` on both nodes, and the \
             switches' access lists.",
        ))
    }

    fn black_hole(&self, on_verbs: bool) -> Option<Diagnosis> {
        let datagrams = self.test.datagrams.as_ref().filter(|_| on_verbs);
        // An answer on verbs is small, so only the echoes try full size on the way back.
        let is_proven = self.progress() == ReliableProgress::LargeEchoed && on_verbs;
        let is_suspect = datagrams.is_none() || self.progress() == ReliableProgress::SmallEchoed;
        let udp = self.test.udp.as_ref().filter(|_| is_suspect && !is_proven);
        let (test, passing) =
            [datagrams, udp].into_iter().flatten().find_map(|it| Some((it, passing_size(it)?)))?;
        let full = test.sizes.last()?.size;
        let summary = format!(
            "Datagrams of {passing} bytes pass {}, and those of {full} do not.",
            self.between()
        );
        let mtus = [self.local, self.remote].into_iter().filter_map(|end| {
            let fact = format!("{} has an MTU of {}", end.interface?.name, end.interface?.mtu);
            Some(Evidence { node: end.node().into(), time: None, fact })
        });
        let found = Conclusion::observed(Id::PathMtu, self.subject(), summary);
        Some(found.with([self.saw(describe(test))]).with(mtus).next(
            "A switch or a router on the way drops large frames. Raise its MTU, or lower that of \
             both interfaces.",
        ))
    }

    fn loss(&self, on_verbs: bool) -> Option<Diagnosis> {
        let test = self.best_datagrams(on_verbs)?;
        let (sent, answered) = (sent(test), answered(Some(test)));
        let lost = sent.saturating_sub(answered);
        if answered == 0 || lost < MIN_LOST {
            return None;
        }
        let percent = three_figures((1000.0 * lost as f64 / sent as f64).round() / 10.0);
        let summary = format!("{percent}% of datagrams are lost {}.", self.between());
        let found = Conclusion::observed(Id::PathLoss, self.subject(), summary);
        Some(found.with([self.saw(describe(test))]).next(WHICH_PORT))
    }

    /// Some test failed or is missing, in a way that fits no cause.
    fn unproven(&self, on_verbs: bool) -> Option<Diagnosis> {
        let datagrams = self.best_datagrams(on_verbs);
        let reliable = self.test.reliable.as_ref().filter(|_| on_verbs);
        let has_reliable = self.progress() == ReliableProgress::LargeEchoed;
        let has_failed = self.progress() != ReliableProgress::Unspecified && !has_reliable;
        let is_full_answered =
            datagrams.and_then(|it| it.sizes.last()).is_some_and(|it| it.answered_count > 0);
        let mut possible =
            vec![Id::PathLoss, Id::PathMtu, Id::PathRoceBlocked, Id::PeerNotReceiving];
        let doubt = if let Some(reliable) = reliable.filter(|_| has_failed) {
            format!("a reliable connection failed: {}", reliable.problem)
        } else if answered(datagrams) < MIN_SENT || !is_full_answered {
            format!(
                "too few datagrams were answered: {}",
                datagrams.map_or("none could be sent".into(), describe)
            )
        } else if self.test.tcp() == TcpOutcome::Silent && !(on_verbs && has_reliable) {
            // The echo's socket is bound to its interface, and so needs no route.
            let peer = &self.report.peer;
            possible.insert(0, Id::AddressUnresolved);
            format!("UDP is answered and TCP is not, as when {peer} has no route back")
        } else if on_verbs && !self.has_verbs() {
            "IP passes, and verbs could not be tried".into()
        } else {
            return None;
        };
        let summary =
            format!("The tests do not show that the path {} is clear: {doubt}.", self.between());
        let next = format!("{} `weftctl doctor` checks each node.", self.again());
        Some(Conclusion::unknown(&possible, self.subject(), summary).next(next))
    }

    fn mtu_difference(&self) -> Option<Diagnosis> {
        let mtu = |end: End<'_>| match end.port {
            Some(port) => port.mtu,
            None => end.interface.filter(|it| it.probed).map_or(0, |it| it.mtu),
        };
        let (own, theirs) = (mtu(self.local), mtu(self.remote));
        if own == theirs || own.min(theirs) == 0 || self.local.layer() != self.remote.layer() {
            return None;
        }
        let summary = format!(
            "The MTUs differ {}: {own} and {theirs}. A program that does not agree on the smaller \
             one hangs at its first large message.",
            self.between()
        );
        let facts = [self.local, self.remote].into_iter().filter_map(|end| {
            let fact = format!("{} has an MTU of {}", end.interface?.name, end.interface?.mtu);
            Some(Evidence { node: end.node().into(), time: None, fact })
        });
        let found = Conclusion::observed(Id::PathMtu, self.subject(), summary).with(facts);
        Some(found.next("Give both interfaces the same MTU, with `ip link set NAME mtu BYTES`."))
    }
}

const WHICH_PORT: &str = "`weftctl --nodes LIST mesh` shows whether the fault is one port's, or \
    lies between these two.";

pub(super) fn sent(test: &DatagramTest) -> u64 {
    test.sizes.iter().map(|it| u64::from(it.sent_count)).sum()
}

pub(super) fn answered(test: Option<&DatagramTest>) -> u64 {
    test.iter().flat_map(|it| &it.sizes).map(|it| u64::from(it.answered_count)).sum()
}

/// The largest size that passes, if full-size datagrams are lost beyond what chance explains.
fn passing_size(test: &DatagramTest) -> Option<u32> {
    let (small, full) = (test.sizes.first()?, test.sizes.last()?);
    let loss = 1.0 - f64::from(small.answered_count) / (f64::from(small.sent_count) + 1.0);
    let is_hole = full.answered_count == 0
        && full.sent_count >= MIN_FULL_SIZE
        && loss.powf(full.sent_count.into()) < CHANCE;
    test.sizes.iter().rfind(|it| it.answered_count > 0).filter(|_| is_hole).map(|it| it.size)
}

pub(super) fn describe(test: &DatagramTest) -> String {
    let mut text = format!("{} of {} answered", answered(Some(test)), sent(test));
    if let Some(full) = test.sizes.last().filter(|_| answered(Some(test)) > 0) {
        let (answered, sent) = (full.answered_count, full.sent_count);
        text += &format!(", {answered} of {sent} at {} bytes", full.size);
        text += &format!(", the quickest in {}", brief(own_duration(test.round_trip)));
    }
    text
}
