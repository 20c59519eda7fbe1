//! From one test of the way to a peer to one conclusion.
//!
//! [`plan`] pairs the two nodes' rails, weftd tests each pair, and [`diagnose`] reads the report.

mod addresses;
mod contact;
mod end;
mod plan;
mod rail;
mod steps;
#[cfg(test)]
pub(crate) mod tests;

use std::time::Duration;

use weft_client::text::{brief, counted};
use weft_proto::v1::{Diagnosis, Evidence, NetworkFacts, PathReport};

use self::rail::{Rail, Verdict};
use crate::{Conclusion, Id, subject};

pub(crate) use self::{end::End, rail::Traffic};
pub use self::{
    plan::{Target, plan, usable_ends},
    steps::steps,
};

/// No busy host delays every one of a test's datagrams by this much.
const SLOW: Duration = Duration::from_millis(10);
/// A slow rail takes this many times as long as the quickest.
const SLOWER: u32 = 10;

pub fn diagnose(report: &PathReport) -> Diagnosis {
    conclude(report, Traffic::Any)
}

/// Messages take any route that works, so only a peer that answers on none is explained.
pub fn cause_of_silence(report: &PathReport) -> Option<Diagnosis> {
    Some(diagnose(report)).filter(|found| report.remote.is_none() && !Id::Unknown.is(found))
}

/// Whether anything came back from the peer's host, over an interface that was tested.
pub(crate) fn host_answers(report: &PathReport) -> bool {
    report.rails.iter().any(|test| Rail::new(report, test).has_ip())
}

/// Only what can harm `traffic` is a fault.
pub(crate) fn conclude(report: &PathReport, traffic: Traffic) -> Diagnosis {
    let rails: Vec<_> = report.rails.iter().map(|test| Rail::new(report, test)).collect();
    // Its own link may be down, which would look like a missing route or a dead peer.
    if let Some(local) = report.local.as_ref().filter(|it| it.time.is_none()) {
        let summary = format!("{} could not read its own devices in time.", local.node);
        let subject = subject::path((&local.node, ""), (&report.peer, ""));
        return Conclusion::unknown(&[Id::HostError], subject, summary)
            .next("Check its load, and run `weftctl doctor` there.");
    }
    if report.remote.is_none() {
        return contact::without_answer(report, rails.first());
    }
    let (mut found, mut clear) = (Vec::new(), Vec::new());
    for rail in rails.iter().filter(|rail| rail.test.unused.is_empty()) {
        match rail.judge(traffic) {
            Verdict::Clear => clear.push(rail),
            Verdict::Found(diagnosis) => found.push(*diagnosis),
        }
    }
    found.extend(slow_rails(&clear));
    // The first rail with a known cause gives the conclusion, and the others are its evidence.
    found.sort_by_key(|diagnosis| Id::Unknown.is(diagnosis));
    let mut found = found.into_iter();
    let Some(mut first) = found.next() else { return all_clear(report, &rails, &clear) };
    let also = |other: Diagnosis| format!("also {}: {}", other.id, other.summary);
    first.evidence.extend(found.map(|other| Evidence { fact: also(other), ..Evidence::default() }));
    first
}

fn slow_rails(clear: &[&Rail<'_>]) -> Vec<Diagnosis> {
    let timed: Vec<_> = clear.iter().filter_map(|rail| Some((rail.round_trip()?, rail))).collect();
    let Some(&(best, quickest)) = timed.iter().min_by_key(|(time, _)| *time) else {
        return Vec::new();
    };
    let slow = timed.iter().filter(|(time, _)| *time >= SLOW.max(best.saturating_mul(SLOWER)));
    let conclude = |&(time, rail): &(Duration, &&Rail<'_>)| {
        let (time, best, node) = (brief(time), brief(best), rail.local.node());
        let summary = format!("Every round trip {} takes {time} or more.", rail.between());
        Conclusion::observed(Id::PathSlow, rail.subject(), summary)
            .because(node, format!("the shortest on {} takes {best}", quickest.local.rail()))
            .next(
                "`weftctl --nodes LIST mesh` shows whether one port is slow with all of its peers.",
            )
    };
    slow.map(conclude).collect()
}

fn all_clear(report: &PathReport, rails: &[Rail<'_>], clear: &[&Rail<'_>]) -> Diagnosis {
    let (node, peer) = (report.local.as_ref().map_or("", |it| &it.node), &report.peer);
    let subject = subject::path((node, ""), (peer, ""));
    let unused = rails.iter().filter(|rail| !rail.test.unused.is_empty());
    let unused = unused.map(|rail| Evidence {
        fact: format!("{} was not tested: {}", rail.local.rail(), rail.test.unused),
        ..Evidence::default()
    });
    if clear.is_empty() {
        let summary = format!("{peer} answers, and the two nodes have no rail to test.");
        return Conclusion::unknown(&[Id::LinkDown, Id::AddressUnresolved], subject, summary)
            .with(unused)
            .next("Compare the ports in `weftctl status` on both, and name one with `--port`.");
    }
    // A missing port has no other end if the adapters' names have shifted.
    let both = || report.local.iter().chain(&report.remote);
    let ports = both().flat_map(|it| it.ports.iter().flat_map(move |port| End::of_port(it, port)));
    let is_whole = report.local.as_ref().is_some_and(|it| it.ports.len() <= rails.len());
    let missing = ports.filter(|end| end.is_missing()).find_map(End::present_outage);
    if let Some(missing) = missing.filter(|_| is_whole && report.address.is_empty()) {
        return missing;
    }
    let has_rails = |facts: &NetworkFacts| !usable_ends(facts).is_empty();
    if report.address.is_empty()
        && !clear.iter().any(|rail| rail.local.is_rail() && rail.remote.is_rail())
        && both().any(has_rails)
    {
        let summary = format!("{peer} answers, but the two nodes have no rail in common.");
        return Conclusion::unknown(&[Id::DeviceRemoved, Id::DeviceMissing], subject, summary)
            .with(unused)
            .next("Compare the ports in `weftctl status` on both, and read `weftctl events`.");
    }
    let summary =
        format!("The path to {peer} is clear on {}.", counted(clear.len() as u64, "rail"));
    Conclusion::observed(Id::Healthy, subject, summary)
        .with(clear.iter().map(|rail| rail.datagram_evidence()))
        .with(unused)
        .next("")
}
