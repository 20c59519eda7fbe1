//! weft-fleet's own series.

use std::collections::BTreeMap;

use weft_base::{metrics, telemetry::metrics::Snapshot, text::clip};
use weft_proto::v1::{Marking, SubjectKind};

use crate::watch::State;

const MAX_SERIES: usize = 1000;
const MAX_LABEL_BYTES: usize = 256;

metrics! {
    /// Nodes that are `listed`, and that were `seen` in the last round.
    NODES: gauge "weft_fleet_nodes" [state];
    /// Open incidents.
    INCIDENTS: gauge "weft_fleet_incidents" [diagnosis, kind, node, port];
    /// 1 for each marked node.
    MARKED: gauge "weft_fleet_marked" [node];
    /// How many nodes may be marked.
    BUDGET: gauge "weft_fleet_budget" [];
    /// Open incidents whose nodes would be marked, but for the budget.
    OVER_BUDGET: gauge "weft_fleet_over_budget" [];
    /// Rounds that have ended.
    ROUNDS: counter "weft_fleet_rounds_total" [];
    /// How long the last round took.
    ROUND_SECONDS: gauge "weft_fleet_round_seconds" [];
}

pub(crate) fn read(state: &State, snapshot: &mut Snapshot) {
    let label = |text: &String| clip(text.clone(), MAX_LABEL_BYTES);
    let (mut open, mut over_budget) = (BTreeMap::<_, u64>::new(), 0_u64);
    for fault in state.tracker.open() {
        let (subject, kind) = (&fault.subject, fault.subject.kind());
        let key = (
            kind == SubjectKind::Program,
            fault.id,
            kind,
            label(&subject.node),
            label(&subject.port),
        );
        *open.entry(key).or_default() += 1;
        over_budget += u64::from(fault.record.incident.marking() == Marking::OverBudget);
    }
    // Programs' incidents sort last, so that they cannot crowd out the network's.
    for ((_, id, kind, node, port), count) in open.into_iter().take(MAX_SERIES) {
        let kind = weft_base::page::widgets::word(kind);
        snapshot.add(INCIDENTS, [id.name(), &kind, &node, &port], count);
    }
    state.policy.marks().keys().for_each(|node| snapshot.add(MARKED, [node], true));
    snapshot.add(NODES, ["listed"], state.round.listed);
    snapshot.add(NODES, ["seen"], state.round.seen.len());
    snapshot.add(BUDGET, [], state.budget);
    snapshot.add(OVER_BUDGET, [], over_budget);
    snapshot.add(ROUNDS, [], state.rounds);
    snapshot.add(ROUND_SECONDS, [], state.round_time.as_secs_f64());
}
