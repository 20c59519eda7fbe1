//! A connection's waterfall, under the daemon's verdict.

use std::time::Duration;

use weft_diagnosis::Id;
use weft_proto::v1::{self, Stage, StageKind, StageOutcome};

use super::{
    diagnose::steps,
    diagnosis::diagnosis,
    layout::{Table, fields, line, paragraph, sections},
    value::{span, time, to_duration, word},
};

/// With the other columns, a row fits in 80.
const BAR_WIDTH: usize = 28;

pub(crate) fn explanation(response: &v1::ExplainConnectionResponse) -> String {
    let Some(connection) = &response.connection else { return String::new() };
    let way = if connection.direction() == v1::Direction::Incoming { "from" } else { "to" };
    let summary = fields([
        ("Connection", format!("{} {way} {}", connection.id, connection.peer_address)),
        ("State", word::<v1::ConnectionState>(connection.state)),
        ("Listener", connection.listener.clone()),
        ("Port", connection.port.clone()),
        ("Began", time(connection.create_time)),
        ("Trace", connection.trace_id.clone()),
    ]);
    // A diagnosis says what the verdict does, and more, unless the connection fell back and went on.
    let fault = response.diagnosis.as_ref().filter(|it| !Id::Healthy.is(it));
    let verdict = response.verdict.iter().map(|verdict| match fault {
        Some(fault) if fault.summary == verdict.detail => line(&verdict.title) + &diagnosis(fault),
        fault => sections([finding(verdict)].into_iter().chain(fault.map(diagnosis))),
    });
    let findings = verdict.chain(response.remarks.iter().map(finding));
    sections(
        [summary, waterfall(&response.stages), steps(&response.path_steps)]
            .into_iter()
            .chain(findings),
    )
}

fn finding(finding: &v1::Explanation) -> String {
    let next_step = match finding.next_step.as_str() {
        "" => String::new(),
        step => paragraph(&format!("Next: {step}")),
    };
    line(&finding.title) + &paragraph(&finding.detail) + &next_step
}

/// The open stage gets no bar, since it would dwarf the others.
fn waterfall(stages: &[Stage]) -> String {
    let drawn = |stage: &Stage| {
        let duration = stage.duration.filter(|_| stage.kind() != StageKind::Open);
        duration.and_then(to_duration).unwrap_or_default()
    };
    let total = stages.iter().map(drawn).fold(Duration::from_nanos(1), Duration::saturating_add);
    let column =
        |time: Duration| (time.div_duration_f64(total) * BAR_WIDTH as f64).round() as usize;
    let mut elapsed = Duration::ZERO;
    let rows = stages.iter().map(|stage| {
        let start = column(elapsed);
        elapsed = elapsed.saturating_add(drawn(stage));
        let bar = match (stage.kind(), column(elapsed).saturating_sub(start)) {
            (StageKind::Open, _) => "┊".to_owned(),
            (_, 0) => "▏".to_owned(),
            (_, width) => "█".repeat(width),
        };
        let mark = match stage.outcome() {
            StageOutcome::Failed => " failed",
            StageOutcome::FellBack => " fell back",
            StageOutcome::Running => " so far",
            _ => "",
        };
        let bar = format!("{}{bar}{mark}", " ".repeat(start));
        [stage.label.clone(), word::<v1::Transport>(stage.transport), span(stage.duration), bar]
    });
    Table::new(["STEP", "TRANSPORT", ">TIME", ""], rows).text()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bars_follow_each_other_to_scale_and_a_peers_text_is_escaped() {
        let response = serde_json::from_str(
            r#"{
                "connection": {"id": "3-17", "state": "CONNECTION_STATE_FAILED", "peerAddress": "192.0.2.2:7471"},
                "stages": [
                    {"label": "route", "transport": "TRANSPORT_VERBS", "duration": "0.000010s"},
                    {"label": "request", "transport": "TRANSPORT_VERBS", "duration": "0.021s"},
                    {"label": "open", "kind": "STAGE_KIND_OPEN", "transport": "TRANSPORT_VERBS", "duration": "3600s"},
                    {"label": "close", "transport": "TRANSPORT_VERBS", "duration": "0.007s", "outcome": "STAGE_OUTCOME_FAILED"}
                ],
                "verdict": {
                    "title": "Rejected", "detail": "Its reason: go\u001b[2J",
                    "nextStep": "Use another listener, or reopen this one on the peer with `weftctl listener update NAME`."
                }
            }"#,
        );
        let expected = r"Connection  3-17 to 192.0.2.2:7471
State       failed

STEP     TRANSPORT  TIME
route    verbs      10µs  ▏
request  verbs      21ms  █████████████████████
open     verbs        1h                       ┊
close    verbs       7ms                       ███████ failed

Rejected
  Its reason: go\u{1b}[2J
  Next: Use another listener, or reopen this one on the peer with
  `weftctl listener update NAME`.
";
        assert_eq!(explanation(&response.unwrap()), expected);
    }
}
