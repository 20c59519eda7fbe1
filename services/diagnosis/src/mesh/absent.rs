//! Nodes that gave no results and answer no probes, and nodes that were away for a while.
//!
//! When most nodes are down, the silent daemons that no survivor has tried are unreachable too. A
//! node that stopped cleanly, or was stalled for 15 s in a minute, is listed and not blamed.

use std::time::Duration;

use weft_client::{text::counted, time::own_duration};
use weft_proto::v1::UnreachableCause as Cause;

use super::{
    Findings,
    graph::{Mesh, Node, Report, State, distinct},
    place::{Place, word},
};
use crate::{Conclusion, Id, subject};

/// A host that was stalled for this many seconds may have dropped probes that reached it. weftd
/// accounts for less by itself.
pub(super) const STALLED: f64 = 15.0;
/// Peers find a weftd that has started within this time.
const REDISCOVERY: Duration = Duration::from_secs(15);
/// Daemons that started further apart than this did not start together.
const START_SPREAD: Duration = Duration::from_secs(5);
/// The seconds by which two nodes' clocks may differ.
const CLOCK_SKEW: i64 = 5;

const UNDECIDED: [Id; 3] = [Id::PeerUnreachable, Id::PeerNotListening, Id::PeerNotReceiving];

/// What peers saw of a node's stall or restart says nothing about the network.
pub(super) fn excuse_interruptions(mesh: &mut Mesh<'_>, found: &mut Findings) {
    let stalled = (0..mesh.nodes.len()).filter(|&node| mesh.nodes[node].has_stalled(STALLED));
    let stalled = Vec::from_iter(stalled);
    stalled.iter().for_each(|&node| mesh.close_node(node));
    found.note(mesh, "short of CPU, so its probes are not judged", &stalled);

    for report in &mut mesh.reports {
        let about = &mesh.nodes[report.nodes[1]];
        let is_new = about.uptime().is_some_and(|uptime| uptime < REDISCOVERY);
        let is_over = match report.cause() {
            Cause::Left | Cause::Stalled => true,
            Cause::NotListening => is_new,
            Cause::WrongKey => false,
            _ => is_new && started_after(about, &mesh.nodes[report.nodes[0]]),
        };
        report.is_open &= !(is_over && about.results.is_some());
    }
    for path in mesh.paths.iter_mut().filter(|it| it.sample.lost > 0.0) {
        let [prober, peer] = path.nodes.map(|node| &mesh.nodes[node]);
        let Some(uptime) = peer.uptime() else { continue };
        let window = own_duration(prober.results.and_then(|it| it.window));
        let has_restarted = uptime < window && started_after(peer, prober);
        let is_from_before = path.state != State::Silent || uptime < START_SPREAD;
        path.is_open &=
            !(has_restarted && is_from_before && path.counts.lost_unexplained_count > 0);
    }
}

fn started_after(node: &Node<'_>, other: &Node<'_>) -> bool {
    node.uptime()
        .zip(other.uptime())
        .is_some_and(|(own, its)| own.saturating_add(START_SPREAD) < its)
}

pub(super) fn explain(mesh: &mut Mesh<'_>, found: &mut Findings) {
    let is_absent = |&id: &usize| {
        let node = &mesh.nodes[id];
        // A peer that was stalled, or was asked earlier, may not have noticed yet.
        let is_outvoted = || {
            let count = |state| mesh.paths_at(&node.paths).filter(|it| it.state == state).count();
            let failing = mesh.reports_of(id).filter(|it| it.peer.current).count();
            node.is_silent && failing + count(State::Silent) >= count(State::Answered)
        };
        node.results.is_none() && !node.is_closed && (!node.is_answered || is_outvoted())
    };
    let absent = Vec::from_iter((0..mesh.nodes.len()).filter(is_absent));
    // One node that reaches nobody may itself be cut off, together with whoever asks.
    let present = mesh.nodes.iter().filter(|it| it.results.is_some());
    let is_credible = present.clone().any(|it| it.is_answered) || present.count() > 1;
    let [mut left, mut stalled, mut unreported, mut dead, mut exited]: [Vec<usize>; 5] =
        Default::default();
    for node in absent {
        let list = match cause(mesh, node) {
            Some(Cause::Left) => &mut left,
            Some(Cause::Stalled) => &mut stalled,
            Some(Cause::NotListening) if !may_have_left(mesh, node) => &mut exited,
            Some(Cause::NotListening) if mesh.nodes[node].is_silent => &mut unreported,
            Some(Cause::Silent) if is_credible => &mut dead,
            Some(cause @ (Cause::Unresolved | Cause::Unspecified)) if is_credible => {
                other_problem(mesh, node, cause, found);
                mesh.close_node(node);
                continue;
            }
            None if mesh.nodes[node].is_silent => &mut unreported,
            _ => continue,
        };
        list.push(node);
    }
    // When most nodes are down, the rest are too few to have tried each of them.
    let survivors = mesh.answering;
    let likeliest = [&mut dead, &mut exited, &mut left].into_iter().max_by_key(|it| it.len());
    let may_be_duplicate = |node: &usize| mesh.nodes[*node].may_be_duplicate;
    let duplicates = Vec::from_iter(unreported.extract_if(.., |node| may_be_duplicate(node)));
    if let Some(likeliest) = likeliest.filter(|it| it.len() > survivors) {
        likeliest.append(&mut unreported);
        likeliest.sort_unstable();
    }
    dead.iter().for_each(|&node| unreachable(mesh, node, found));
    exited.iter().for_each(|&node| not_listening(mesh, node, found));
    found.note(mesh, "weftd was stopped cleanly, as for a restart or a reboot", &left);
    if !stalled.is_empty() {
        let summary = "weftd is frozen or short of CPU on some nodes, whose hosts answer.";
        let diagnosis =
            Conclusion::unknown(&[Id::PeerNotReceiving], several(mesh, &stalled), summary)
                .because(
                    "",
                    format!(
                        "it accepts connections but does not answer: {}",
                        mesh.list(stalled.clone())
                    ),
                )
                .next("Check the load there, and whether weftd is stopped.");
        found.add(diagnosis, []);
    }
    if !unreported.is_empty() && mesh.answering > 0 {
        let summary = "Some daemons do not answer, and no peer has yet found out why.";
        let diagnosis = Conclusion::unknown(&UNDECIDED, several(mesh, &unreported), summary)
            .because(
                "",
                format!("no results and no answers from {}", mesh.list(unreported.clone())),
            )
            .next("Ask again in 10 s, and check that they are listed in `mesh.peers`.");
        found.add(diagnosis, []);
    }
    for node in [left, stalled, unreported, dead, exited, duplicates].concat() {
        mesh.close_node(node);
    }
}

/// A weftd that is killed loses the probes that are on their way, and one that says goodbye loses
/// none. A peer that missed the goodbye can find the port closed before the others report it.
fn may_have_left(mesh: &Mesh<'_>, node: usize) -> bool {
    let mut paths = mesh.paths_at(&mesh.nodes[node].paths);
    paths.clone().any(|it| it.counts.answered_count > 0)
        && paths.all(|it| it.state != State::Silent && it.counts.lost_unexplained_count == 0)
}

fn several(mesh: &Mesh<'_>, nodes: &[usize]) -> weft_proto::v1::Subject {
    mesh.blameless_subject(if let [node] = nodes { Place::Node(*node) } else { Place::Fabric })
}

/// Only the peers that had a session hear a node leave, so one of them outweighs all others that have
/// not heard it since. Any answer from its host outweighs silence.
fn cause(mesh: &Mesh<'_>, node: usize) -> Option<Cause> {
    let has_current = mesh.reports_of(node).any(|it| it.peer.current);
    let heard =
        |it: &Report<'_>| it.peer.last_heard_time.map(|at| (at.seconds, at.nanos, it.peer.epoch));
    let (last_heard, _, last_run) =
        mesh.reports_of(node).filter_map(heard).max().unwrap_or_default();
    let counts = |it: &&Report<'_>| match it.cause() {
        Cause::Left => heard(it).is_none_or(|(time, _, run)| {
            time.saturating_add(CLOCK_SKEW) >= last_heard
                && (run == last_run || run.min(last_run) == 0)
        }),
        _ => it.peer.current || !has_current,
    };
    let order = [
        Cause::Left,
        Cause::Stalled,
        Cause::WrongKey,
        Cause::NotListening,
        Cause::Silent,
        Cause::Unresolved,
        Cause::Unspecified,
    ];
    order
        .into_iter()
        .find(|&cause| mesh.reports_of(node).filter(counts).any(|it| it.cause() == cause))
}

/// The peers that found this cause, what the first of them said, and both as a fact.
fn testimony<'a>(mesh: &Mesh<'a>, node: usize, cause: Cause) -> (Vec<usize>, &'a str, String) {
    let mut reports = mesh.reports_of(node).filter(|it| it.cause() == cause);
    let witnesses = distinct(reports.clone().map(|it| it.nodes[0]));
    let Some(peer) = reports.next().map(|it| it.peer) else {
        let fact =
            "no peer has tried it lately, and most of those that were tried fail in this way";
        return (witnesses, "its daemon does not answer", fact.into());
    };
    let (count, list) = (counted(witnesses.len() as u64, "peer"), mesh.list(witnesses.clone()));
    (witnesses, &peer.problem, format!("{count} cannot contact it ({list}): {}", peer.problem))
}

fn with_silence(mesh: &Mesh<'_>, node: usize, conclusion: Conclusion) -> Conclusion {
    match mesh.nodes[node].is_silent {
        true => conclusion.because("", "its daemon did not answer when it was asked for results"),
        false => conclusion,
    }
}

fn unreachable(mesh: &Mesh<'_>, node: usize, found: &mut Findings) {
    let ((witnesses, problem, fact), own) =
        (testimony(mesh, node, Cause::Silent), &mesh.nodes[node]);
    // Without its own daemon's silence, a few nodes may be looking across a split.
    let well = witnesses.iter().filter(|&&it| mesh.nodes[it].is_answered).count();
    let is_proven = own.is_silent || well > 1 && 2 * mesh.answering > mesh.listed;
    let (subject, summary) = match witnesses.first() {
        Some(&witness) if !is_proven => (
            subject::path((mesh.nodes[witness].name, ""), (own.name, "")),
            "The peer's host does not answer. It, or the network to it, is down.",
        ),
        _ => (subject::node(own.name), "Its host answers on no network."),
    };
    let conclusion = Conclusion::inferred(Id::PeerUnreachable, subject, summary).because("", fact);
    let diagnosis = with_silence(mesh, node, conclusion).next(
        "Check its power, its console and its links. If several are down, first check what they share.",
    );
    found.add(diagnosis, [mesh.suspect(Place::Node(node), problem, witnesses.len())]);
}

fn not_listening(mesh: &Mesh<'_>, node: usize, found: &mut Findings) {
    let (witnesses, problem, fact) = testimony(mesh, node, Cause::NotListening);
    let conclude = if witnesses.is_empty() { Conclusion::inferred } else { Conclusion::observed };
    let summary = "Its host answers, but weftd is not running there.";
    let subject = mesh.blameless_subject(Place::Node(node));
    let conclusion = conclude(Id::PeerNotListening, subject, summary).because("", fact);
    let diagnosis = with_silence(mesh, node, conclusion)
        .next("Run `systemctl status weftd` there, and check `messaging.listen` if it is running.");
    found.add(diagnosis, [mesh.suspect(Place::Node(node), problem, witnesses.len())]);
}

fn other_problem(mesh: &Mesh<'_>, node: usize, cause: Cause, found: &mut Findings) {
    let (witnesses, problem, fact) = testimony(mesh, node, cause);
    let subject = mesh.blameless_subject(Place::Node(node));
    let diagnosis = if cause == Cause::Unresolved {
        Conclusion::observed(Id::AddressUnresolved, subject, "Its name cannot be resolved.")
            .because("", fact)
            .next("Correct the list of peers, or the name's record.")
    } else {
        Conclusion::unknown(&UNDECIDED, subject, "Its peers cannot contact it.")
            .because("", fact)
            .next(format!("Run `weftctl diagnose {}` on a peer.", word(mesh.nodes[node].name)))
    };
    found.add(diagnosis, [mesh.suspect(Place::Node(node), problem, witnesses.len())]);
}
