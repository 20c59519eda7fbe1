//! The nodes that this one exchanges messages with.

use maud::{Markup, html};
use weft_base::{
    error::Result,
    page::{
        MAX_ROWS, Part, Reader,
        widgets::{self, Tone, badge, empty, first_of, foreign, number, source, tile, word},
    },
    text::brief,
    time::own_duration,
};
use weft_proto::v1::{
    ListPeersRequest, Peer, PeerState, messaging_service_client::MessagingServiceClient,
};

pub(super) async fn read(reader: Reader) -> Result<Part> {
    let Some(messaging) = &reader.node.messaging else {
        let off =
            widgets::section("Peers", "", empty("Messaging is off. `--peer-listen` turns it on."));
        return Ok(Part::new(tile("Peers", 0, None), off));
    };
    let request = ListPeersRequest { page_size: MAX_ROWS, ..Default::default() };
    let page = MessagingServiceClient::new(reader.api).list_peers(request).await?.into_inner();
    let tile = tile("Peers", messaging.peer_count, Some((messaging.lost_peer_count, "lost")));
    Ok(Part::new(tile, peers(&page.peers, messaging.peer_count)))
}

fn peers(shown: &[Peer], total: u32) -> Markup {
    if shown.is_empty() {
        return widgets::section("Peers", "", empty("None. `weftctl peer add` adds one."));
    }
    let body = html! {
        div.card.table { table {
            thead { tr {
                th { "Name" } th { "State" } th.wide { "Address" } th.wide { "Route" }
                th.num { "Round trip" } th.num.wide { "Delivered" } th.num.wide { "Received" }
                th.num.wide { "Retransmits" }
            } }
            tbody { @for it in shown { (peer(it)) } }
        } }
    };
    widgets::section("Peers", &first_of(shown.len(), total), body)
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
