//! The nodes that this one exchanges messages with.

use maud::{Markup, html};
use weft_proto::v1::{Peer, PeerState};

use super::{
    report::Report,
    widgets::{self, Tone, badge, empty, first_of, foreign, number, source, word},
};
use crate::{grpc::time::own_duration, text::brief};

pub(super) fn section(report: &Report) -> Markup {
    let Some(messaging) = &report.node.messaging else {
        return widgets::section(
            "Peers",
            "",
            empty("Messaging is off. `--peer-listen` turns it on."),
        );
    };
    if report.peers.is_empty() {
        return widgets::section("Peers", "", empty("None. `weftctl peer add` adds one."));
    }
    let body = html! {
        div.card.table { table {
            thead { tr {
                th { "Name" } th { "State" } th.wide { "Address" } th.wide { "Route" }
                th.num { "Round trip" } th.num.wide { "Delivered" } th.num.wide { "Received" }
                th.num.wide { "Retransmits" }
            } }
            tbody { @for it in &report.peers { (peer(it)) } }
        } }
    };
    widgets::section("Peers", &first_of(report.peers.len(), messaging.peer_count), body)
}

fn peer(peer: &Peer) -> Markup {
    let counters = peer.counters.unwrap_or_default();
    let session = peer.session.as_ref();
    let note = match session {
        Some(session) => session.fallback_reason.as_str(),
        None => peer.last_error.as_ref().map_or("", |error| &error.message),
    };
    let tone = match peer.state() {
        PeerState::Connected if note.is_empty() => Tone::Good,
        PeerState::Connected => Tone::Warn,
        PeerState::Connecting => Tone::Busy,
        PeerState::Lost => Tone::Bad,
        _ => Tone::Idle,
    };
    html! {
        tr {
            td { b { (peer.name) } (source(peer.source(), &[])) }
            td.text {
                (badge(tone, &word(peer.state())))
                @if !note.is_empty() { span.note { (foreign(note)) } }
            }
            td.mono.wide { (peer.address) }
            td.wide {
                @if let Some(route) = session.and_then(|it| it.route.as_ref()) {
                    (word(route.kind())) " " span.mono { (route.port) }
                }
            }
            td.num { @if let Some(session) = session { (brief(own_duration(session.round_trip))) } }
            td.num.wide { (number(counters.messages_delivered)) }
            td.num.wide { (number(counters.messages_received)) }
            td.num.wide { (number(counters.retransmits)) }
        }
    }
}
