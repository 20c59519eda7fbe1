//! The nodes that this one exchanges messages with, the lost ones first.

use std::{
    cmp::Reverse,
    time::{SystemTime, UNIX_EPOCH},
};

use maud::html;
use weft_base::{
    error::Result,
    page::{
        Part, Reader,
        table::{Column, MAX_ROWS, Row, paged},
        verdict::Trouble,
        widgets::{
            Tone, ago, badge, empty, first_of, foreign, number, section, source, tile, word,
        },
    },
    text::brief,
    time::{own_duration, own_time},
};
use weft_proto::v1::{
    ListPeersRequest, Messaging, Peer, PeerState, messaging_service_client::MessagingServiceClient,
};

const COLUMNS: [Column; 8] = [
    Column::Text("Name"),
    Column::Text("State"),
    Column::Text("Address"),
    Column::Short("Route"),
    Column::Number("Round trip"),
    Column::Number("Delivered"),
    Column::Number("Received"),
    Column::Number("Retransmits"),
];

pub(super) async fn read(reader: Reader) -> Result<Part> {
    let Some(messaging) = &reader.node.messaging else {
        let off = "Messaging is off. `--peer-listen` turns it on.";
        return Ok(Part::new(tile("Peers", 0, None), |_| {
            section("peers", "Peers", "", empty(off))
        }));
    };
    let peers = worst(&reader, messaging).await?;
    let rows = Vec::from_iter(peers.iter().map(|it| row(it, reader.time)));
    let cut = first_of(rows.len(), messaging.peer_count);
    let tile = tile("Peers", messaging.peer_count, Some((messaging.lost_peer_count, "lost")));
    let part = Part::new(tile, move |view| {
        let body = match rows.is_empty() {
            true => empty("None. `weftctl peer add` adds one."),
            false => paged(view, "peers", &COLUMNS, &rows),
        };
        section("peers", "Peers", &cut, body)
    });
    Ok(part.with_troubles(peers.iter().take_while(|it| is_lost(it)).map(|it| Trouble {
        time: it.last_error.as_ref().and_then(|error| error.time),
        what: "peer lost",
        name: it.name.clone(),
        why: note(it).into(),
        link: ("peers", String::new()),
    })))
}

/// The lost peers, the latest first, then those on a fallback route, then the rest by name. It
/// reads on only until it has met all that are in trouble.
async fn worst(reader: &Reader, messaging: &Messaging) -> Result<Vec<Peer>> {
    let mut client = MessagingServiceClient::new(reader.api.clone());
    let (mut peers, mut page_token) = (Vec::new(), String::new());
    let (mut lost, mut fallen_back) = (0, 0);
    loop {
        let request = ListPeersRequest { page_size: MAX_ROWS as i32, page_token };
        let page = client.list_peers(request).await?.into_inner();
        // A lost peer without a time has never reached the worker, which counts the others.
        lost += page.peers.iter().filter(|it| loss_time(it) > Some(UNIX_EPOCH)).count() as u32;
        fallen_back += page.peers.iter().filter(|it| has_fallen_back(it)).count() as u32;
        peers.extend(page.peers);
        peers.sort_by_key(|it| Reverse((loss_time(it), has_fallen_back(it))));
        peers.truncate(MAX_ROWS);
        page_token = page.next_page_token;
        if page_token.is_empty()
            || lost >= messaging.lost_peer_count && fallen_back >= messaging.fallback_peer_count
        {
            return Ok(peers);
        }
    }
}

fn is_lost(peer: &Peer) -> bool {
    peer.state() == PeerState::Lost
}

/// `None` unless it is lost.
fn loss_time(peer: &Peer) -> Option<SystemTime> {
    let time = own_time(peer.last_error.as_ref().and_then(|error| error.time));
    is_lost(peer).then(|| time.unwrap_or(UNIX_EPOCH))
}

fn has_fallen_back(peer: &Peer) -> bool {
    peer.session.as_ref().is_some_and(|session| !session.fallback_reason.is_empty())
}

fn note(peer: &Peer) -> &str {
    match &peer.session {
        Some(session) => &session.fallback_reason,
        None => peer.last_error.as_ref().map_or("", |error| &error.message),
    }
}

fn row(peer: &Peer, now: SystemTime) -> Row {
    let (counters, session) = (peer.counters.unwrap_or_default(), peer.session.as_ref());
    let tone = match peer.state() {
        PeerState::Connected if has_fallen_back(peer) => Tone::Warn,
        PeerState::Connected => Tone::Good,
        PeerState::Connecting => Tone::Busy,
        PeerState::Lost => Tone::Bad,
        _ => Tone::Idle,
    };
    let cells = [
        html! { b { (peer.name) } (source(peer.source(), &[])) },
        html! {
            (badge(tone, &word(peer.state())))
            @if let Some(error) = peer.last_error.as_ref().filter(|_| is_lost(peer)) {
                " " span.dim { (ago(error.time, now)) }
            }
            @if !note(peer).is_empty() { span.note { (foreign(note(peer))) } }
        },
        html! { span.mono { (peer.address) } },
        html! {
            @if let Some(route) = session.and_then(|it| it.route.as_ref()) {
                (word(route.kind())) " " span.mono { (route.port) }
            }
        },
        html! { @if let Some(session) = session { (brief(own_duration(session.round_trip))) } },
        html! { (number(counters.messages_delivered)) },
        html! { (number(counters.messages_received)) },
        html! { (number(counters.retransmits)) },
    ];
    Row::new(&peer.name, cells)
}
