//! A connection's life as the bars of a waterfall.

use std::time::{Duration, SystemTime};

use weft_client::time::{duration_to_proto, own_duration, own_time};
use weft_proto::v1::{Connection, ConnectionState, SetupStepKind, Stage, StageKind, StageOutcome};

pub(super) fn of(connection: &Connection, now: SystemTime) -> Vec<Stage> {
    let mut waterfall = Waterfall::default();
    let (established, ended) = (own_time(connection.establish_time), own_time(connection.end_time));
    let steps = &connection.setup_steps;
    for (index, step) in steps.iter().enumerate() {
        let next = steps.get(index + 1);
        let outcome = if step.transport != next.map_or(connection.transport, |it| it.transport) {
            StageOutcome::FellBack
        } else if next.is_none() && connection.end.is_some() && established.is_none() {
            StageOutcome::Failed
        } else {
            StageOutcome::Done
        };
        let (whole, duration) = (setup(step.kind(), step.transport), own_duration(step.duration));
        let is_answered =
            step.kind() == SetupStepKind::Request && outcome != StageOutcome::FellBack;
        match connection.decision_duration.filter(|_| is_answered) {
            // The listener reports this time by its own clock, so cap it at the step's duration.
            Some(decision) => {
                let decision = own_duration(Some(decision)).min(duration);
                let request = Stage { label: "request".into(), ..whole };
                waterfall.push(request, duration - decision, StageOutcome::Done);
                waterfall.push(setup(SetupStepKind::Decision, step.transport), decision, outcome);
            }
            None => waterfall.push(whole, duration, outcome),
        }
    }

    // The wall clock may have been set back.
    let between = |start, end: Option<SystemTime>| {
        end.unwrap_or(now).duration_since(start).unwrap_or_default()
    };
    let Some(established) = established else {
        if connection.current_step() != SetupStepKind::Unspecified {
            let age = between(own_time(connection.create_time).unwrap_or(now), None);
            let running = setup(connection.current_step(), connection.transport);
            waterfall.push(running, age.saturating_sub(waterfall.elapsed), StageOutcome::Running);
        }
        return waterfall.stages;
    };
    let last_outcome = match connection.state() {
        ConnectionState::Failed => StageOutcome::Failed,
        ConnectionState::Closed => StageOutcome::Done,
        _ => StageOutcome::Running,
    };
    let open = stage(StageKind::Open, "open", connection.transport);
    match own_time(connection.close_time) {
        None => waterfall.push(open, between(established, ended), last_outcome),
        Some(closing) => {
            waterfall.push(open, between(established, Some(closing)), StageOutcome::Done);
            let close = stage(StageKind::Close, "close", connection.transport);
            waterfall.push(close, between(closing, ended), last_outcome);
        }
    }
    waterfall.stages
}

#[derive(Default)]
struct Waterfall {
    stages: Vec<Stage>,
    elapsed: Duration,
}

impl Waterfall {
    fn push(&mut self, stage: Stage, duration: Duration, outcome: StageOutcome) {
        self.stages.push(Stage {
            offset: Some(duration_to_proto(self.elapsed)),
            duration: Some(duration_to_proto(duration)),
            outcome: outcome.into(),
            ..stage
        });
        self.elapsed = self.elapsed.saturating_add(duration);
    }
}

fn stage(kind: StageKind, label: &str, transport: i32) -> Stage {
    Stage { kind: kind.into(), label: label.into(), transport, ..Stage::default() }
}

fn setup(step: SetupStepKind, transport: i32) -> Stage {
    Stage { step: step.into(), ..stage(StageKind::Setup, label(step), transport) }
}

pub(super) fn label(step: SetupStepKind) -> &'static str {
    match step {
        SetupStepKind::ResolveAddress => "address resolution",
        SetupStepKind::SaWait => "SA wait",
        SetupStepKind::SaRoundTrip => "SA round trip",
        SetupStepKind::ResolveRoute => "route",
        SetupStepKind::TcpConnect => "TCP connect",
        // `of` splits this step if the listener reports its decision time.
        SetupStepKind::Request => "request and decision",
        SetupStepKind::Decision => "wait for a decision",
        SetupStepKind::WireUp => "wire-up",
        SetupStepKind::Authenticate => "authentication",
        SetupStepKind::Unspecified => "another step",
    }
}
