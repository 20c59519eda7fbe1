use std::{collections::HashSet, panic, time::UNIX_EPOCH};

use weft_client::time::timestamp;
use weft_proto::v1::{self, ConnectionEnd, RejectCause, SetupStep, SetupStepKind::*};

use super::*;
use crate::path::tests::{self as paths, healthy};

const VERBS: v1::Transport = v1::Transport::Verbs;
const SOCKETS: v1::Transport = v1::Transport::Sockets;

fn explain(connection: Connection, now: SystemTime) -> ExplainConnectionResponse {
    super::explain(connection, now, &Facts::default())
}

fn at(millis: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(millis)
}

/// An outgoing connection, created at 0, that has taken these steps in so many milliseconds.
fn after(steps: &[(SetupStepKind, v1::Transport, u64)]) -> Connection {
    let step = |&(kind, transport, millis): &(SetupStepKind, v1::Transport, u64)| SetupStep {
        kind: kind.into(),
        transport: transport.into(),
        duration: Some(Duration::from_millis(millis).into()),
    };
    Connection {
        state: ConnectionState::Connecting.into(),
        direction: Direction::Outgoing.into(),
        transport: steps[steps.len() - 1].1.into(),
        peer_address: "192.0.2.2:7000".into(),
        setup_steps: steps.iter().map(step).collect(),
        create_time: Some(timestamp(at(0))),
        ..Connection::default()
    }
}

fn failed(connection: Connection, cause: EndCause, message: &str) -> Connection {
    let end = ConnectionEnd { cause: cause.into(), message: message.into(), ..Default::default() };
    Connection { state: ConnectionState::Failed.into(), end: Some(end), ..connection }
}

fn bars(explained: &ExplainConnectionResponse) -> Vec<String> {
    let bar = |stage: &Stage| {
        let [offset, duration] = [stage.offset, stage.duration].map(own_duration).map(brief);
        format!("{} {offset}+{duration} {:?}", stage.label, stage.outcome())
    };
    explained.stages.iter().map(bar).collect()
}

#[test]
fn a_whole_life_is_one_waterfall_and_its_slow_step_is_named() {
    let steps = [
        (ResolveAddress, VERBS, 1),
        (SaWait, VERBS, 180),
        (SaRoundTrip, VERBS, 12),
        (ResolveRoute, VERBS, 1),
        (Request, VERBS, 4),
        (WireUp, VERBS, 2),
    ];
    let connection = Connection {
        state: ConnectionState::Closed.into(),
        decision_duration: Some(Duration::from_millis(3).into()),
        establish_time: Some(timestamp(at(200))),
        close_time: Some(timestamp(at(5000))),
        end_time: Some(timestamp(at(5003))),
        ..failed(after(&steps), EndCause::Closed, "closed")
    };
    let explained = explain(connection, at(9000));
    assert_eq!(
        bars(&explained),
        [
            "address resolution 0s+1ms Done",
            "SA wait 1ms+180ms Done",
            "SA round trip 181ms+12ms Done",
            "route 193ms+1ms Done",
            "request 194ms+1ms Done",
            "wait for a decision 195ms+3ms Done",
            "wire-up 198ms+2ms Done",
            "open 200ms+4.8s Done",
            "close 5s+3ms Done",
        ]
    );
    assert_eq!(explained.verdict.unwrap().title, "Closed");
    let [slow] = &explained.remarks[..] else { panic!("{:?}", explained.remarks) };
    assert_eq!(slow.detail, "It spent 180ms on SA wait: 90% of its set-up.");
    assert!(slow.next_step.contains("weftctl sa status"), "{slow:?}");
}

#[test]
fn a_transport_that_was_given_up_ends_at_its_last_step_while_the_next_runs() {
    let fallback = Fallback {
        transport: VERBS.into(),
        cause: EndCause::Unreachable.into(),
        message: "unreachable: the SA gave no path within 5.000 s".into(),
    };
    let connection = Connection {
        transport: SOCKETS.into(),
        current_step: TcpConnect.into(),
        fallbacks: vec![fallback],
        ..after(&[(ResolveAddress, VERBS, 1), (SaWait, VERBS, 4999)])
    };
    let explained = explain(connection, at(5020));
    assert_eq!(bars(&explained)[1..], ["SA wait 1ms+5s FellBack", "TCP connect 5s+20ms Running"]);
    assert_eq!(explained.verdict.unwrap().title, "Connecting");
    let [fell] = &explained.remarks[..] else { panic!("{:?}", explained.remarks) };
    assert_eq!(
        fell.detail,
        "192.0.2.2:7000 could not be reached over verbs: the SA gave no path within 5.000 s. \
         That cost 5s."
    );
    assert!(fell.next_step.contains("subnet manager"), "{fell:?}");
}

#[test]
fn a_listener_cannot_claim_more_time_than_the_request_took() {
    let mut connection = failed(after(&[(Request, VERBS, 4)]), EndCause::Rejected, "");
    connection.decision_duration = Some(Duration::from_secs(60).into());
    let explained = explain(connection, at(4));
    assert_eq!(bars(&explained), ["request 0s+0s Done", "wait for a decision 0s+4ms Failed"]);
}

#[test]
fn each_failure_has_its_own_title_and_a_next_step() {
    let ended = |cause| failed(after(&[(Request, VERBS, 1)]), cause, "");
    let is_failure = |cause: &EndCause| {
        !matches!(cause, EndCause::Closed | EndCause::PeerClosed | EndCause::Aborted)
    };
    let failures = (1..64).flat_map(EndCause::try_from).filter(is_failure).map(ended);
    let rejections = (1..64).flat_map(RejectCause::try_from).map(|cause| {
        let mut connection = ended(EndCause::Rejected);
        connection.end.iter_mut().for_each(|end| end.set_reject_cause(cause));
        connection
    });
    let mut titles = HashSet::new();
    for connection in failures.chain(rejections) {
        let verdict = explain(connection, at(1)).verdict.unwrap();
        assert!(
            !verdict.next_step.is_empty() && titles.insert(verdict.title.clone()),
            "{verdict:?}"
        );
    }
}

#[test]
fn silence_is_told_from_a_death_whatever_the_message_says() {
    let title = |peer_silent, message| {
        let mut connection = failed(after(&[(WireUp, VERBS, 1)]), EndCause::PeerLost, message);
        (connection.establish_time, connection.end_time) =
            (Some(timestamp(at(1))), Some(timestamp(at(2))));
        connection.end.iter_mut().for_each(|end| end.peer_silent = peer_silent);
        explain(connection, at(2)).verdict.unwrap().title
    };
    assert_eq!(title(true, "in other words"), "The peer fell silent");
    assert_eq!(title(false, "cannot set keepalive"), "The peer went away");
}

#[test]
fn a_record_from_a_newer_release_or_a_clock_set_back_is_still_explained() {
    let mut connection = failed(after(&[(Request, VERBS, 1)]), EndCause::Closed, "struck down");
    connection.end.iter_mut().for_each(|end| end.cause = 999);
    connection.setup_steps[0].kind = 999;
    connection.establish_time = Some(timestamp(at(500)));
    connection.end_time = Some(timestamp(at(100)));
    let explained = explain(connection, at(0));
    assert_eq!(bars(&explained), ["another step 0s+1ms Done", "open 1ms+0s Failed"]);
    assert_eq!(explained.verdict.unwrap().detail, "struck down");
}

/// It was established at 1 s, and failed at 100 s, just before the test of [`healthy`].
fn broken(transport: v1::Transport, message: &str) -> Connection {
    Connection {
        local_address: "10.0.0.1:40000".into(),
        peer_address: "10.0.0.2:7000".into(),
        establish_time: Some(timestamp(at(1000))),
        end_time: Some(timestamp(at(100_000))),
        ..failed(after(&[(WireUp, transport, 1)]), EndCause::PeerLost, message)
    }
}

fn cause(connection: Connection, report: Option<&v1::PathReport>) -> String {
    let facts = Facts { node: "a", report, ..Facts::default() };
    super::explain(connection, at(200_000), &facts).diagnosis.unwrap().id
}

const DISCONNECTED: &str = "the peer went away without closing";
const RETRIES: &str = "the peer went away without closing: transport retry counter exceeded";

#[test]
fn a_peer_is_said_to_have_exited_only_once_the_path_is_shown_to_be_clear() {
    assert_eq!(cause(broken(VERBS, DISCONNECTED), None), "unknown");
    assert_eq!(cause(broken(VERBS, DISCONNECTED), Some(&healthy())), "peer.exited");
    // The fault may have passed.
    assert_eq!(cause(broken(VERBS, RETRIES), Some(&healthy())), "unknown");
    let mut restarted = healthy();
    restarted.remote.as_mut().unwrap().uptime = Some(Duration::from_secs(2).into());
    assert_eq!(cause(broken(VERBS, RETRIES), Some(&restarted)), "peer.exited");
    for message in [DISCONNECTED, RETRIES] {
        assert_eq!(cause(broken(VERBS, message), Some(&paths::black_hole())), "path.mtu");
    }
}

#[test]
fn a_fault_that_cannot_have_caused_the_failure_is_not_its_cause() {
    assert_eq!(cause(broken(VERBS, RETRIES), Some(&paths::roce_blocked())), "path.roce_blocked");
    assert_eq!(cause(broken(SOCKETS, DISCONNECTED), Some(&paths::roce_blocked())), "peer.exited");
    let mut differing = healthy();
    differing.remote.as_mut().unwrap().ports[0].mtu = 1024;
    assert_eq!(cause(broken(VERBS, DISCONNECTED), Some(&differing)), "peer.exited");
    let mut never_set_up = broken(VERBS, "");
    never_set_up.establish_time = None;
    assert_eq!(cause(never_set_up, Some(&paths::black_hole())), "unknown");
}

#[test]
fn an_outage_on_either_node_explains_a_failure_only_if_it_was_at_that_moment() {
    for (address, id) in [("", Id::LinkDown), ("10.0.0.2/24", Id::AddressChanged)] {
        let with = |age| {
            let mut report = healthy();
            report.remote.as_mut().unwrap().outages.push(paths::outage(address, age, Some(2)));
            cause(broken(VERBS, RETRIES), Some(&report))
        };
        assert_eq!((&*with(6), &*with(60)), (id.name(), "unknown"));
    }
    // This node needs no test to know of its own.
    let mut own = healthy().local.unwrap();
    own.outages.push(paths::outage("10.0.0.1/24", 4, None));
    let facts = Facts { node: "a", network: &[own], is_test_pending: true, ..Facts::default() };
    let explained = super::explain(broken(VERBS, RETRIES), at(103_000), &facts);
    assert_eq!(explained.verdict.unwrap().detail, "a no longer has the address 10.0.0.1.");
}

#[test]
fn a_slow_step_on_roce_has_its_share_of_the_completed_steps_and_no_advice_about_the_sa() {
    let steps = [(ResolveAddress, VERBS, 50), (ResolveRoute, VERBS, 150), (Request, VERBS, 40_000)];
    let connection = failed(after(&steps), EndCause::TimedOut, "timed out");
    let facts = Facts { network: &[healthy().local.unwrap()], ..Facts::default() };
    let slow = super::explain(connection, at(50_000), &facts).remarks.remove(0);
    assert_eq!(slow.detail, "It spent 150ms on route: 75% of the steps that completed.");
    assert!(slow.next_step.contains("RoCE") && !slow.next_step.contains("SA"), "{slow:?}");
}
