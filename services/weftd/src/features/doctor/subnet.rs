//! Asks each InfiniBand port's subnet administrator one question, and judges the port's P_Keys.

use std::fmt::Display;

use tokio::time::{Instant, timeout_at};
use weft::{
    PortName,
    sa::{Destination, PKey, PathError, PathQuery, Port, PortStatus, Requester, choose_pkey},
};
use weft_base::findings::Report;

use super::{
    expect::{Standing, Standings},
    findings::Kind,
};

/// The values of `messaging.pkey` and `messaging.ports`.
#[derive(Clone)]
pub(crate) struct Partition {
    pub(crate) pkey: Option<PKey>,
    pub(crate) ports: Option<Vec<PortName>>,
}

impl Partition {
    fn wanted_on(&self, port: &Port) -> Option<PKey> {
        let is_used = self.ports.as_ref().is_none_or(|ports| ports.contains(port.name()));
        self.pkey.filter(|_| is_used && !port.is_simulated())
    }
}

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
    pub(super) fn check(
        self,
        report: &mut Report,
        standings: &mut Standings,
        partition: &Partition,
    ) {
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
            check_pkeys(report, &subject, &status.pkeys, partition.wanted_on(&port));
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

fn check_pkeys(report: &mut Report, port: impl Display, table: &[PKey], wanted: Option<PKey>) {
    if !table.iter().any(|key| key.partition() == PKey::DEFAULT.partition()) {
        let message = "its table has neither 0xffff nor 0x7fff, by which the SA is reached";
        report.find(Kind::NoDefaultPKey, &port, message);
    }
    match (choose_pkey(table.iter().copied(), wanted), wanted) {
        (Some((_, key)), _) if key.is_full_member() => {
            report.pass(port, format!("its P_Key for messages and probes is {key}"));
        }
        (Some((_, key)), _) => {
            let message = format!(
                "its P_Key for messages and probes, {key}, is a limited member's, so it reaches only full members"
            );
            report.find(Kind::LimitedPKey, port, message);
        }
        (None, Some(wanted)) => {
            let message = format!("it is not in {wanted}, the partition that messaging.pkey names");
            report.find(Kind::MissingPKey, port, message);
        }
        (None, None) => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(table: &[u16], wanted: Option<u16>) -> Vec<String> {
        let (mut report, table) = (Report::default(), table.iter().copied().map(PKey));
        check_pkeys(&mut report, "", &table.collect::<Vec<_>>(), wanted.map(PKey));
        report.summary()
    }

    #[test]
    fn the_sa_needs_the_default_partition_and_peers_need_a_full_member() {
        for healthy in [&[0xffff, 0, 0][..], &[0x8123, 0, 0x7fff], &[0, 0xffff], &[0x7fff, 0x8010]]
        {
            assert!(judge(healthy, None).is_empty(), "{healthy:x?}");
        }
        assert_eq!(judge(&[0x7fff, 0x0123], None), ["pkey.limited"]);
        assert_eq!(judge(&[0x8123, 0], None), ["pkey.no_default"]);
    }

    #[test]
    fn a_chosen_partition_is_judged_in_place_of_the_first() {
        let table = [0x7fff, 0x8010, 0x8020];
        assert!(judge(&table, Some(0x0020)).is_empty());
        assert_eq!(judge(&table, Some(0xffff)), ["pkey.limited"]);
        assert_eq!(judge(&table, Some(0x8030)), ["pkey.missing"]);
    }
}
