//! Says how a connection went. It reads only stored facts, so the history of an earlier run is
//! explained as well as a live connection is.

mod cause;
mod ending;
mod rejection;
mod stages;
#[cfg(test)]
mod tests;

use std::time::{Duration, SystemTime};

use weft_client::{
    text::{brief, counted},
    time::{own_duration, own_time},
};
use weft_proto::v1::{
    Connection, ConnectionEnd, ConnectionState, Diagnosis, Direction, EndCause, Event,
    ExplainConnectionResponse, Explanation, Fallback, LinkLayer, NetworkFacts, PathReport,
    SetupStepKind, Stage, StageKind, StageOutcome, Transport,
};

pub use self::cause::{ip, unexplained_at};
use self::ending::Ending;
use crate::{Id, path};

/// A step takes a few milliseconds at most on a healthy fabric.
const SLOW: Duration = Duration::from_millis(100);

/// What a node knows beside a connection's record.
#[derive(Clone, Copy, Default)]
pub struct Facts<'a> {
    pub node: &'a str,
    /// The name of the node at the other end, if that is known.
    pub peer: Option<&'a str>,
    /// Its own network, as it is now or as it was soon after the failure.
    pub network: &'a [NetworkFacts],
    /// The first test of the path after the failure.
    pub report: Option<&'a PathReport>,
    pub is_test_pending: bool,
    /// Its events about the network and the peer, from just before the failure.
    pub events: &'a [Event],
}

pub fn explain(
    connection: Connection,
    now: SystemTime,
    facts: &Facts<'_>,
) -> ExplainConnectionResponse {
    let stages = stages::of(&connection, now);
    let layer = link_layer(&connection, facts);
    let symptom = match &connection.end {
        Some(end) => Ending::of(&connection, end, &stages, layer).explain(),
        None => standing(&connection, &stages, layer),
    };
    let (diagnosis, verdict) = cause::diagnose(&connection, symptom, facts);
    let fallbacks = connection.fallbacks.iter().map(|it| fallback(&connection, it, &stages, layer));
    let remarks = fallbacks.chain(slow_step(&connection, &stages, layer));
    ExplainConnectionResponse {
        remarks: remarks.chain(traffic(&connection)).collect(),
        connection: Some(connection),
        verdict: Some(verdict),
        stages,
        diagnosis: Some(diagnosis),
        path_steps: facts.report.map(path::steps).unwrap_or_default(),
        path_test_pending: facts.is_test_pending,
    }
}

/// Whether [`Facts::network`] can add to its explanation. Reading that opens the node's devices.
pub fn needs_network(connection: &Connection) -> bool {
    let is_slow = connection.setup_steps.iter().any(|step| own_duration(step.duration) >= SLOW);
    is_slow || unexplained_at(connection).is_some() || connection.current_step != 0
}

/// Why a connection failed, or carried nothing until its user gave it up, if a test shows that.
pub fn cause_of_stall(mut connection: Connection, report: &PathReport) -> Option<Diagnosis> {
    if unexplained_at(&connection).is_none() || connection.state() != ConnectionState::Failed {
        let (cause, message) = (EndCause::TimedOut.into(), "it carried nothing more".into());
        connection.end = Some(ConnectionEnd { cause, message, ..ConnectionEnd::default() });
        connection.end_time = report.start_time;
    }
    let node = report.local.as_ref().map_or("", |it| &it.node);
    let facts = Facts { node, report: Some(report), ..Facts::default() };
    let found = explain(connection, own_time(report.start_time)?, &facts).diagnosis;
    found.filter(|it| !Id::Unknown.is(it) && !Id::HostError.is(it))
}

/// That of its port, or of all of the node's ports if it has not got as far as having one.
fn link_layer(connection: &Connection, facts: &Facts<'_>) -> LinkLayer {
    if connection.setup_steps.iter().any(|step| step.kind() == SetupStepKind::SaWait) {
        return LinkLayer::Infiniband;
    }
    let ports = facts.network.iter().flat_map(|network| &network.ports);
    let ports = ports.filter(|port| connection.port.is_empty() || port.name == connection.port);
    let mut layers = ports.map(|port| port.link_layer());
    layers.next().filter(|first| layers.all(|other| other == *first)).unwrap_or_default()
}

/// A stored record may come from a later release.
fn transport_name(number: i32) -> &'static str {
    match number.try_into() {
        Ok(Transport::Verbs) => "verbs",
        Ok(Transport::Sockets) => "sockets",
        _ => "another transport",
    }
}

/// The time that set-up took, or has taken so far.
pub fn setup_time(stages: &[Stage]) -> Duration {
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
fn standing(connection: &Connection, stages: &[Stage], layer: LinkLayer) -> Explanation {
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
            hasten(connection, running.step(), layer),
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

fn fallback(
    connection: &Connection,
    fallback: &Fallback,
    stages: &[Stage],
    layer: LinkLayer,
) -> Explanation {
    let tried = || stages.iter().filter(|stage| stage.transport == fallback.transport);
    let ending = Ending {
        connection,
        cause: fallback.cause(),
        message: &fallback.message,
        peer_silent: false,
        layer,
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
fn slow_step(connection: &Connection, stages: &[Stage], layer: LinkLayer) -> Option<Explanation> {
    let done =
        |stage: &&Stage| stage.kind() == StageKind::Setup && stage.outcome() == StageOutcome::Done;
    let slowest = stages.iter().filter(done).max_by_key(|stage| own_duration(stage.duration))?;
    let time = Some(own_duration(slowest.duration)).filter(|time| *time >= SLOW)?;
    // The wait for a step that failed, or has not ended, is no part of what set-up takes.
    let completed = stages.iter().filter(done).map(|stage| own_duration(stage.duration)).sum();
    let share = 100.0 * time.div_duration_f64(completed);
    let whole =
        if completed == setup_time(stages) { "its set-up" } else { "the steps that completed" };
    let detail = format!("It spent {} on {}: {share:.0}% of {whole}.", brief(time), slowest.label);
    Some(say("Slow set-up", detail, hasten(connection, slowest.step(), layer)))
}

/// What to look at when a step takes long.
fn hasten(connection: &Connection, step: SetupStepKind, layer: LinkLayer) -> String {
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
        SetupStepKind::ResolveRoute => match layer {
            LinkLayer::Infiniband => {
                "rdma_cm asks ibacm, if that runs, and then the SA. Check that both answer."
            }
            LinkLayer::Ethernet => {
                "On RoCE this step sends nothing, so this node's kernel or weftd was busy."
            }
            LinkLayer::Unspecified => "This node was busy or, on InfiniBand, the SA is slow.",
        }
        .into(),
        SetupStepKind::TcpConnect => {
            "Packets are lost on the way, or the listener's node is too busy to take them.".into()
        }
        SetupStepKind::Request if connection.peer_connection_id.is_empty() => {
            "A manual listener may hold it for a decision: see `weftctl request list` on the peer."
                .into()
        }
        SetupStepKind::Request if connection.decision_duration.is_some() => {
            "The listener's decision was not the delay. Packets are lost, or one of the nodes is \
             busy. Run `weftctl doctor` on both."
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
        let messages = counted(counters.messages_unsent, "message");
        let detail = format!("{messages} still waited to be sent when it ended.");
        say("Messages dropped", detail, "Send them again on a new connection.")
    });
    let stalls = (counters.credit_stalls > 0).then(|| {
        let times = counted(counters.credit_stalls, "time");
        let detail = format!("Sending stopped {times}, until the peer made room.");
        let next_step = "If it is too slow, have the peer receive sooner, or raise \
            `connections.receive_buffer` there.";
        say("Waited for the receiver", detail, next_step)
    });
    let denied = (counters.accesses_denied > 0).then(|| {
        let count = counters.accesses_denied;
        let detail = format!("The peer refused {count} of this node's puts, gets and atomics.");
        let next_step = "Check the region's length, and to whom it grants which rights, with \
            `weftctl region list` on the peer.";
        say("Accesses refused", detail, next_step)
    });
    let Connection { path_mtu, local_mtu, peer_mtu, .. } = connection;
    let mtus = (local_mtu != peer_mtu && *local_mtu.min(peer_mtu) > 0).then(|| {
        let detail = format!(
            "This port's is {local_mtu}, and the peer's {peer_mtu}. The connection uses {path_mtu}."
        );
        say(
            "The MTUs differ",
            detail,
            "Give both interfaces the same MTU. Other programs may hang on this pair.",
        )
    });
    [unsent, stalls, denied, mtus].into_iter().flatten()
}
