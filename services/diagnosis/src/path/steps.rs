//! A report as a list of steps, for people.

use weft_proto::v1::{
    DatagramTest, PathReport, PathStep, ReliableProgress, StepOutcome, TcpOutcome,
};

use super::{
    End,
    rail::{Rail, answered, describe, sent},
};

pub fn steps(report: &PathReport) -> Vec<PathStep> {
    let contact = match (&report.contact, &report.remote) {
        (None, _) => step("", "ask the peer", None, "this node has no messaging, or no key"),
        (Some(it), None) => step("", "ask the peer", Some(false), &it.problem),
        (Some(it), Some(remote)) => {
            let later = if it.answered_throughout { "" } else { ", and not a second time" };
            let detail = format!("{} answered at {}{later}", remote.node, it.address);
            step("", "ask the peer", Some(it.answered_throughout), &detail)
        }
    };
    let rails = report.rails.iter().flat_map(|test| of_rail(&Rail::new(report, test)));
    [contact].into_iter().chain(rails).collect()
}

fn of_rail(rail: &Rail<'_>) -> Vec<PathStep> {
    let (test, mut steps) = (rail.test, Vec::new());
    let mut add =
        |name, passed, detail: &str| steps.push(step(rail.local.rail(), name, passed, detail));
    if !test.unused.is_empty() {
        add("all", None, &test.unused);
        return steps;
    }
    for (name, end) in [("this end", rail.local), ("peer's end", rail.remote)] {
        if !end.rail().is_empty() {
            add(name, Some(end.present_outage().is_none()), &state(end));
        }
    }
    let to = test.remote.as_ref().map_or("", |end| &end.address);
    if !test.route_problem.is_empty() {
        add("route", Some(false), &test.route_problem);
    }
    if let Some(hop) = &test.neighbour {
        let via = if hop.address == to { String::new() } else { format!(" via {}", hop.address) };
        add("route", Some(true), &format!("to {to}{via} by {}", hop.interface));
        match &*hop.hardware_address {
            "" if rail.has_ip() => {}
            "" => add("neighbour", Some(false), "no answer to ARP"),
            address => add("neighbour", Some(true), address),
        }
    }
    match test.tcp() {
        TcpOutcome::Unspecified => {}
        TcpOutcome::Connected => add("TCP", Some(true), "connected"),
        TcpOutcome::Refused => add("TCP", Some(true), "the host answered with a reset"),
        TcpOutcome::Silent => add("TCP", Some(false), "no answer"),
    }
    let is_whole = |test: &DatagramTest| answered(Some(test)) == sent(test).max(1);
    for (name, test) in [("UDP", &test.udp), ("RDMA datagrams", &test.datagrams)] {
        test.iter().for_each(|test| add(name, Some(is_whole(test)), &describe(test)));
    }
    if let Some(reliable) = &test.reliable {
        let (progress, problem) = (reliable.progress(), &*reliable.problem);
        match progress {
            ReliableProgress::Unspecified => add("rdma_cm", None, problem),
            ReliableProgress::Unanswered => add("rdma_cm", Some(false), problem),
            _ => add("rdma_cm", Some(true), "answered"),
        }
        let mut connection =
            |passed, detail: &str| add("reliable connection", Some(passed), detail);
        match progress {
            ReliableProgress::Answered => connection(false, problem),
            ReliableProgress::SmallEchoed => {
                connection(false, &format!("only a small message came back: {problem}"))
            }
            ReliableProgress::LargeEchoed => {
                connection(true, "a small and a large message came back")
            }
            _ => {}
        }
    }
    steps
}

fn state(end: End<'_>) -> String {
    if end.is_missing() {
        return format!("{} is missing", end.rail());
    }
    let link = if end.has_link() { "up" } else { "down" };
    let mut parts = vec![format!("{} is {link}", end.rail())];
    parts.extend(end.port.filter(|it| it.mtu > 0).map(|it| format!("RDMA MTU {}", it.mtu)));
    parts.extend(end.interface.map(|it| format!("{} MTU {}", it.name, it.mtu)));
    let gid = || Some(format!("GID {}", end.port?.gids.first()?));
    parts.extend(end.network().map(|it| it.to_string()).or_else(gid));
    parts.join(", ")
}

fn step(rail: &str, name: &str, passed: Option<bool>, detail: &str) -> PathStep {
    let outcome = match passed {
        Some(true) => StepOutcome::Passed,
        Some(false) => StepOutcome::Failed,
        None => StepOutcome::Skipped,
    };
    PathStep {
        rail: rail.into(),
        name: name.into(),
        outcome: outcome.into(),
        detail: detail.into(),
    }
}
