//! Says how a connection went. It reads nothing but the connection's record, so the history of an
//! earlier run is explained as well as a live connection is.

mod ending;
mod rejection;
mod stages;
#[cfg(test)]
mod tests;

use std::time::{Duration, SystemTime};

use weft_base::{
    text::{brief, counted},
    time::own_duration,
};
use weft_proto::v1::{
    Connection, ConnectionState, Direction, EndCause, ExplainConnectionResponse, Explanation,
    Fallback, SetupStepKind, Stage, StageKind, StageOutcome,
};

use self::ending::Ending;
use super::convert::transport_name;

/// A step takes a few milliseconds at most on a healthy fabric.
const SLOW: Duration = Duration::from_millis(100);

pub(crate) fn explain(connection: Connection, now: SystemTime) -> ExplainConnectionResponse {
    let stages = stages::of(&connection, now);
    let verdict = match &connection.end {
        Some(end) => Ending::of(&connection, end, &stages).explain(),
        None => standing(&connection, &stages),
    };
    let fallbacks = connection.fallbacks.iter().map(|it| fallback(&connection, it, &stages));
    let remarks = fallbacks.chain(slow_step(&connection, &stages)).chain(traffic(&connection));
    let remarks = remarks.collect();
    ExplainConnectionResponse {
        connection: Some(connection),
        verdict: Some(verdict),
        remarks,
        stages,
    }
}

/// The time that set-up took, or has taken so far.
pub(crate) fn setup_time(stages: &[Stage]) -> Duration {
    let steps = stages.iter().filter(|stage| stage.kind() == StageKind::Setup);
    steps.map(|stage| own_duration(stage.duration)).sum()
}

fn say(title: &str, detail: impl Into<String>, next_step: impl Into<String>) -> Explanation {
    Explanation { title: title.into(), detail: detail.into(), next_step: next_step.into() }
}

/// The command that shows the other end of the connection, on the peer.
fn at_peer(connection: &Connection) -> String {
    match connection.peer_connection_id.as_str() {
        "" => "`weftctl connection list`".into(),
        id => format!("`weftctl connection explain {id}`"),
    }
}

/// The verdict for a connection that has not ended.
fn standing(connection: &Connection, stages: &[Stage]) -> Explanation {
    let (peer, transport) = (&connection.peer_address, transport_name(connection.transport));
    let running = stages.last().cloned().unwrap_or_default();
    let waited = brief(own_duration(running.duration));
    match connection.state() {
        ConnectionState::Established => {
            let took = brief(setup_time(stages));
            say("Established", format!("It was set up over {transport} in {took}."), "")
        }
        _ if running.kind() == StageKind::Setup => say(
            if running.step() == SetupStepKind::Request {
                "Waiting for an answer"
            } else {
                "Connecting"
            },
            format!("It has spent {waited} on {} with {peer}, over {transport}.", running.label),
            hasten(connection, running.step()),
        ),
        _ => say(
            "Closing",
            format!(
                "For {waited} it has waited for {peer} to confirm the close, with {} still to send.",
                counted(connection.counters.unwrap_or_default().messages_queued, "message")
            ),
            format!(
                "Have the peer receive its messages, or drop them with `weftctl connection close {} --force`.",
                connection.id
            ),
        ),
    }
}

fn fallback(connection: &Connection, fallback: &Fallback, stages: &[Stage]) -> Explanation {
    let tried = || stages.iter().filter(|stage| stage.transport == fallback.transport);
    let ending = Ending {
        connection,
        cause: fallback.cause(),
        message: &fallback.message,
        peer_silent: false,
        transport: fallback.transport,
        step: tried().next_back().map(Stage::step).unwrap_or_default(),
    };
    let cause = ending.explain();
    let lost = tried().map(|stage| own_duration(stage.duration)).sum();
    let detail = match lost >= SLOW {
        true => format!("{} That cost {}.", cause.detail, brief(lost)),
        false => cause.detail,
    };
    // Without an RDMA device, falling back to sockets is expected.
    let next_step = if fallback.cause() == EndCause::NoDevice { "" } else { &cause.next_step };
    say(&format!("Fell back from {}", transport_name(fallback.transport)), detail, next_step)
}

/// Remarks on the slowest completed step. A failed step is explained with its cause instead.
fn slow_step(connection: &Connection, stages: &[Stage]) -> Option<Explanation> {
    let done =
        |stage: &&Stage| stage.kind() == StageKind::Setup && stage.outcome() == StageOutcome::Done;
    let slowest = stages.iter().filter(done).max_by_key(|stage| own_duration(stage.duration))?;
    let time = Some(own_duration(slowest.duration)).filter(|time| *time >= SLOW)?;
    let share = 100.0 * time.div_duration_f64(setup_time(stages));
    let detail =
        format!("It spent {} on {}: {share:.0}% of its set-up.", brief(time), slowest.label);
    Some(say("Slow set-up", detail, hasten(connection, slowest.step())))
}

/// What to look at when a step takes long.
fn hasten(connection: &Connection, step: SetupStepKind) -> String {
    let outgoing = connection.direction() == Direction::Outgoing;
    match step {
        SetupStepKind::ResolveAddress => {
            "ARP or neighbour discovery is slow. Look for the peer in `ip neighbour`.".into()
        }
        SetupStepKind::SaWait => "Other queries are ahead of it: `weftctl sa status` shows whose. \
            Warm the paths before a job with `weftctl path resolve`, or raise the depth."
            .into(),
        SetupStepKind::SaRoundTrip => "The SA is slow, or queries are lost: `weftctl sa status` \
            counts retries. Warm the paths before a job with `weftctl path resolve`."
            .into(),
        SetupStepKind::ResolveRoute => {
            "rdma_cm asks ibacm, if that runs, and then the SA. Check that both answer.".into()
        }
        SetupStepKind::TcpConnect => {
            "Packets are lost on the way, or the listener's node is too busy to take them.".into()
        }
        SetupStepKind::Request if connection.peer_connection_id.is_empty() => {
            "A manual listener may hold it for a decision: see `weftctl request list` on the peer."
                .into()
        }
        SetupStepKind::Request if connection.decision_duration.is_some() => {
            "It was not the decision: packets are lost, or one of the nodes is busy. Run `weftctl \
             doctor` on both."
                .into()
        }
        SetupStepKind::Request => format!(
            "{} on the peer shows how much of that was the decision. The rest is the network and \
             the nodes' load.",
            at_peer(connection)
        ),
        SetupStepKind::Decision if outgoing => {
            "The listener held the request. If `weftctl listener list` on the peer shows it as \
             manual, whoever decides for it is slow."
                .into()
        }
        SetupStepKind::Decision => format!(
            "If the listener is manual, whoever decides is slow; if not, this node is busy. See \
             `weftctl listener get {}`.",
            connection.listener
        ),
        _ if outgoing => "This node or its device is busy. Run `weftctl doctor`.".into(),
        _ => "The client is busy, or packets are lost. Run `weftctl doctor` on both nodes.".into(),
    }
}

fn traffic(connection: &Connection) -> impl Iterator<Item = Explanation> {
    let counters = connection.counters.unwrap_or_default();
    let unsent = (counters.messages_unsent > 0).then(|| {
        let detail = format!(
            "{} still waited to be sent when it ended.",
            counted(counters.messages_unsent, "message")
        );
        say("Messages dropped", detail, "Send them again on a new connection.")
    });
    let stalls = (counters.credit_stalls > 0).then(|| {
        let detail = format!(
            "Sending stopped {}, until the peer made room.",
            counted(counters.credit_stalls, "time")
        );
        let next_step = "If it is too slow, have the peer receive sooner, or raise \
            `connections.receive_buffer` there.";
        say("Waited for the receiver", detail, next_step)
    });
    let denied = (counters.accesses_denied > 0).then(|| {
        let detail = format!(
            "The peer refused {} of this node's puts, gets and atomics.",
            counters.accesses_denied
        );
        let next_step = "Check the region's length, and to whom it grants which rights, with \
            `weftctl region list` on the peer.";
        say("Accesses refused", detail, next_step)
    });
    [unsent, stalls, denied].into_iter().flatten()
}
