//! Asks each InfiniBand port's subnet administrator one question, and judges the port's P_Keys.

use std::fmt::Display;

use tokio::time::{Instant, timeout_at};
use weft::sa::{Destination, PKey, PathError, PathQuery, Port, PortStatus, Requester};
use weft_base::findings::Report;

use super::{
    expect::{Standing, Standings},
    findings::Kind,
};

pub(super) struct Probe {
    port: Port,
    status: PortStatus,
    /// Otherwise the finding to make.
    reply: Result<(), (Kind, String)>,
}

/// Asks for the path from the port to itself. The query waits its turn like any other.
pub(super) async fn probe(port: Port, deadline: Instant) -> Probe {
    let before = port.status();
    if let Some(problem) = port.problem() {
        return Probe { port, status: before, reply: Err((Kind::SaUnusable, problem)) };
    }
    let query = PathQuery::new(Destination::Gid(before.gid));
    let ended = timeout_at(deadline, port.ask_sa(Requester::Local, query)).await;
    let status = port.status();
    let manager = format!("the subnet manager at LID {}", status.sm_lid);
    let is_alive = status.counters.answered > before.counters.answered
        || status.counters.busy_replies > before.counters.busy_replies;
    let reply = match ended.map_or(Err(PathError::TimedOut), |resolution| resolution.result) {
        Err(error @ (PathError::Busy | PathError::QueueFull)) => {
            Err((Kind::SaBusy, error.to_string()))
        }
        Err(PathError::TimedOut) if is_alive => {
            Err((Kind::SaBusy, format!("{manager} answers, but did not answer this check in time")))
        }
        Err(PathError::TimedOut) => {
            Err((Kind::SaUnreachable, format!("{manager} does not answer")))
        }
        Err(error @ (PathError::SendFailed(_) | PathError::Stopped)) => {
            Err((Kind::SaUnusable, error.to_string()))
        }
        // Even a refusal shows that the SA is reached.
        _ => Ok(()),
    };
    Probe { port, status, reply }
}

impl Probe {
    pub(super) fn check(self, report: &mut Report, standings: &mut Standings) {
        let Self { port, status, reply } = self;
        let name = port.name();
        let has_verbs = matches!(standings.get(name), Some(Standing::Usable { .. }));
        if !has_verbs && !port.is_simulated() {
            if status.problem.is_none() {
                standings.insert(name.clone(), Standing::PathsOnly);
            } else if standings.contains_key(name) {
                // Its fault has been reported.
                return;
            }
        }
        let subject = format!("{name}{}", if port.is_simulated() { " (simulated)" } else { "" });
        if status.problem.is_none() {
            check_pkeys(report, &subject, &status.pkeys);
        }
        match reply {
            Ok(()) => {
                report
                    .pass(subject, format!("the subnet manager at LID {} answers", status.sm_lid));
            }
            Err((kind, message)) => report.find(kind, subject, message),
        }
    }
}

fn check_pkeys(report: &mut Report, port: impl Display, table: &[PKey]) {
    if !table.iter().any(|key| key.partition() == PKey::DEFAULT.partition()) {
        let message = "its table has neither 0xffff nor 0x7fff, by which the SA is reached";
        report.find(Kind::NoDefaultPKey, &port, message);
    }
    let first = table.iter().find(|key| key.partition() != 0);
    if let Some(first) = first.filter(|first| first.0 == first.partition()) {
        let message = format!(
            "its first P_Key, {:#06x}, is a limited member's, so it reaches only full members",
            first.0
        );
        report.find(Kind::LimitedPKey, port, message);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sa_needs_the_default_partition_and_peers_need_a_full_member() {
        let judge = |table: &[u16]| {
            let mut report = Report::default();
            check_pkeys(&mut report, "", &table.iter().copied().map(PKey).collect::<Vec<_>>());
            report.summary()
        };
        assert!(judge(&[0xffff, 0, 0]).is_empty() && judge(&[0x8123, 0, 0x7fff]).is_empty());
        assert!(judge(&[0, 0xffff]).is_empty());
        assert_eq!(judge(&[0x7fff, 0x8123]), ["pkey.limited"]);
        assert_eq!(judge(&[0x8123, 0]), ["pkey.no_default"]);
    }
}
