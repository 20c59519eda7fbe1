//! The rules for a peer whose weftd could not be asked.
//!
//! Its host refuses TCP, accepts it and says nothing, has another key, or does not answer. A silent
//! peer is the subject only if other peers answer. One that stops answering during a test gives
//! `unknown`, since that looks like any fault.

use weft_proto::v1::{Diagnosis, PathReport, PeerContact, TcpOutcome};

use super::rail::Rail;
use crate::{Conclusion, Id, subject};

pub(super) fn without_answer(report: &PathReport, rail: Option<&Rail<'_>>) -> Diagnosis {
    let (node, peer) = (report.local.as_ref().map_or("", |it| &it.node), &*report.peer);
    let path = || subject::path((node, rail.map_or("", |it| it.local.rail())), (peer, ""));
    if let Some(own) = rail.and_then(|rail| rail.local.present_outage()) {
        return own;
    }
    let unasked = PeerContact::default();
    let contact = report.contact.as_ref().unwrap_or(&unasked);
    let (address, problem) = (&contact.address, &contact.problem);
    // Otherwise the address is a guess, and its weftd may listen elsewhere.
    let is_its_address = contact.known || report.address.is_empty();
    let has_ip = rail.is_some_and(Rail::has_ip);

    if contact.wrong_key && is_its_address {
        let summary = format!("{node} and {peer} have no cluster key in common.");
        return Conclusion::observed(Id::PeerWrongKey, path(), summary).because(node, problem).next(
            "Give both nodes the same `--cluster-key-file`. `weftctl status` shows each one's key ids.",
        );
    }
    let program = subject::program(peer, "");
    match contact.tcp() {
        TcpOutcome::Refused if is_its_address && !contact.heard => {
            let summary = format!("The host of {peer} answers, and no weftd listens on {address}.");
            return Conclusion::observed(Id::PeerNotListening, program, summary)
                .because(node, format!("a TCP connection to {address} was refused"))
                .next("Check `systemctl status weftd` there, and its `messaging.listen`.");
        }
        TcpOutcome::Connected if contact.known && !contact.heard => {
            let summary =
                format!("The weftd of {peer} exists, but is stopped, stuck or short of CPU.");
            return Conclusion::inferred(Id::PeerNotReceiving, program, summary)
                .because(node, format!("its host accepts TCP connections on {address}"))
                .because(node, "weftd sends nothing on those connections, and no ping is answered")
                .next("Look at its state in `ps`, and at the load of that host.");
        }
        _ => {}
    }

    let is_alive = has_ip
        || contact.heard
        || matches!(contact.tcp(), TcpOutcome::Connected | TcpOutcome::Refused);
    let unresolved = rail.and_then(Rail::unresolved);
    let has_route = rail.is_some_and(|rail| rail.test.route_problem.is_empty());
    let is_expected = contact.known || report.address.is_empty() && unresolved.is_some();
    if !is_alive && has_route && is_expected && contact.tcp() == TcpOutcome::Silent {
        return unreachable(report, contact, unresolved);
    }
    // With every rail in question, a fault of the messaging address alone says nothing of them.
    if let Some(unresolved) = unresolved.filter(|_| !contact.heard || !report.address.is_empty()) {
        return unresolved;
    }
    let (summary, possible): (_, &[_]) = match is_alive {
        true => (
            format!(
                "The host of {peer} answers, but its weftd could not be asked to join the test."
            ),
            &[Id::PathRoceBlocked, Id::PathMtu, Id::PathLoss, Id::PeerExited, Id::PeerNotReceiving],
        ),
        false => (
            format!("{peer} does not answer, or a firewall drops what is sent to it."),
            &[Id::PeerUnreachable, Id::LinkDown, Id::PathLoss],
        ),
    };
    let unknown = Conclusion::unknown(possible, path(), summary);
    match report.contact {
        Some(_) => unknown.because(node, format!("asking {address} failed: {problem}")).next(
            "Run `weftctl diagnose HOST:PORT` with an address at which its weftd has messaging.",
        ),
        None => unknown.next(
            "Give both nodes `messaging.listen` and a cluster key, so that weft can test the path.",
        ),
    }
}

fn unreachable(report: &PathReport, contact: &PeerContact, arp: Option<Diagnosis>) -> Diagnosis {
    let (node, peer) = (report.local.as_ref().map_or("", |it| &it.node), &*report.peer);
    let others = contact.answering_peers.join(", ");
    // With no other peer to show it, this node may be the one that is cut off.
    let subject = match others.is_empty() {
        true => subject::path((node, ""), (peer, "")),
        false => subject::node(peer),
    };
    let summary = format!("{peer} does not answer at any address that {node} has for it.");
    let mut found = Conclusion::inferred(Id::PeerUnreachable, subject, summary)
        .because(node, format!("TCP to {} gets no answer", contact.address));
    if let Some(arp) = arp {
        found = found.because(node, arp.summary);
    }
    if !others.is_empty() {
        found = found.because(node, format!("other peers answer: {others}"));
    }
    found.next(
        "Check its power and its links, from its console. `weftctl --nodes LIST mesh` shows \
         whether others reach it.",
    )
}
