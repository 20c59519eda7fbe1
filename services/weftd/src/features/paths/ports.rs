//! Records an event when a port's problem, LID or subnet manager changes.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::sleep;
use weft::sa::{Lid, Port, Sa};
use weft_base::feature::Context;

use super::PathEvent;

/// How often to poll the ports: seldom on a node without InfiniBand.
pub(super) fn poll_interval(ports: &[Port]) -> Duration {
    Duration::from_secs(if ports.is_empty() { 15 } else { 1 })
}

/// A port at the last poll. While a LID is 0, the last known one is kept.
#[derive(Clone, Default)]
struct Seen {
    problem: Option<String>,
    lid: Lid,
    sm_lid: Lid,
    sm_changes: u64,
}

/// Runs until the daemon stops.
pub(super) async fn watch(engines: Sa, context: Context) {
    let mut seen = BTreeMap::<_, Seen>::new();
    loop {
        let ports = engines.ports();
        for port in &ports {
            let (status, name) = (port.status(), port.name());
            let now = Seen {
                problem: status.problem,
                lid: status.lid,
                sm_lid: status.sm_lid,
                sm_changes: status.counters.sm_changes,
            };
            if context.stopping.is_cancelled() {
                return;
            }
            for Change { kind, what } in seen.entry(name.clone()).or_default().update(now) {
                context.events.record(kind, name.to_string(), format!("{name} {what}"));
            }
        }
        if context.stopping.run_until_cancelled(sleep(poll_interval(&ports))).await.is_none() {
            return;
        }
    }
}

struct Change {
    kind: PathEvent,
    /// Words to follow the port's name.
    what: String,
}

impl Seen {
    fn update(&mut self, now: Self) -> Vec<Change> {
        let mut changes = Vec::new();
        let mut tell = |kind, what| changes.push(Change { kind, what });
        if now.problem != self.problem {
            match &now.problem {
                Some(problem) => tell(PathEvent::PortUnusable, format!("is unusable: {problem}")),
                None => tell(PathEvent::PortUsable, format!("is usable, with LID {}", now.lid)),
            }
        }
        let known = |new: Lid, old| if new.0 == 0 { old } else { new };
        let (lid, sm_lid) = (known(now.lid, self.lid), known(now.sm_lid, self.sm_lid));
        if self.lid.0 != 0 && lid != self.lid {
            let what = format!("moved from LID {} to {lid}", self.lid);
            tell(PathEvent::LidChanged, what);
        }
        if self.sm_lid.0 != 0 && sm_lid != self.sm_lid {
            let what = format!("has a new subnet manager, at LID {sm_lid} after {}", self.sm_lid);
            tell(PathEvent::SmChanged, what);
        } else if self.sm_lid.0 != 0 && now.sm_changes != self.sm_changes {
            let what = format!("saw its subnet manager start again, at LID {sm_lid}");
            tell(PathEvent::SmChanged, what);
        }
        *self = Self { lid, sm_lid, ..now };
        changes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_change_is_told_once_and_a_lid_is_remembered_while_the_port_is_down() {
        let mut seen = Seen::default();
        for (problem, lid, sm_lid, sm_changes, expected) in [
            (None, 5, 1, 0, ""),
            (Some("down"), 0, 0, 0, "is unusable: down"),
            (Some("down"), 0, 0, 0, ""),
            (None, 6, 1, 0, "is usable, with LID 6; moved from LID 5 to 6"),
            (None, 6, 22, 1, "has a new subnet manager, at LID 22 after 1"),
            (None, 6, 22, 2, "saw its subnet manager start again, at LID 22"),
            (None, 6, 22, 2, ""),
        ] {
            let (problem, lid, sm_lid) = (problem.map(str::to_owned), Lid(lid), Lid(sm_lid));
            let events = seen.update(Seen { problem, lid, sm_lid, sm_changes });
            let told: Vec<_> = events.into_iter().map(|change| change.what).collect();
            assert_eq!(told.join("; "), expected);
        }
    }
}
