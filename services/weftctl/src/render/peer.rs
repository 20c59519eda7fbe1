//! Peers, and the node's own messaging state.

use weft_proto::v1;

use super::{
    layout::{Table, fields, line, sections},
    value::{age, bytes, count, nonzero, span, time, word},
};

pub(crate) fn list(response: &v1::ListPeersResponse) -> String {
    let rows = response.peers.iter().map(|peer| {
        let session = peer.session.clone().unwrap_or_default();
        let notes = [
            (!session.fallback_reason.is_empty()).then_some("fallback"),
            black_hole(&session).map(|_| "black hole"),
        ];
        let error = peer.last_error.as_ref().map(|error| error.reason.as_str()).unwrap_or_default();
        [
            ("NAME", peer.name.clone()),
            ("ADDRESS", peer.address.clone()),
            ("KIND", kind(peer).to_owned()),
            ("STATE", word::<v1::PeerState>(peer.state)),
            ("ROUTE", route(session.route.as_ref())),
            (">MTU", nonzero(session.mtu)),
            (">RTT", span(session.round_trip)),
            (">RETRANSMITS", peer.counters.unwrap_or_default().retransmits.to_string()),
            ("LAST-ERROR", error.trim_start_matches("PEER_").to_lowercase()),
            ("NOTE", notes.into_iter().flatten().collect::<Vec<_>>().join(", ")),
        ]
    });
    Table::from_iter(rows).list("peers", &response.next_page_token)
}

fn kind(peer: &v1::Peer) -> &'static str {
    match peer.source() {
        v1::ResourceSource::File => "declared",
        _ if peer.learned => "learned",
        _ => "added",
    }
}

pub(crate) fn details(peer: Option<&v1::Peer>) -> String {
    let Some(peer) = peer else { return String::new() };
    let (session, counters) =
        (peer.session.clone().unwrap_or_default(), peer.counters.unwrap_or_default());
    let learned =
        if peer.learned { " (learned: it made contact itself, and is not kept)" } else { "" };
    let mtu = match black_hole(&session) {
        Some(path) => format!(
            "{} (black hole: datagrams of {} bytes vanish on the way)",
            session.mtu, path.negotiated_mtu
        ),
        None => nonzero(session.mtu),
    };
    let messages = format!(
        "{} delivered, {} queued, {} received",
        counters.messages_delivered, counters.messages_queued, counters.messages_received
    );
    let error = peer.last_error.as_ref().map(|error| match error.time {
        Some(_) => format!("{} ({} ago)", error.message, age(error.time)),
        None => error.message.clone(),
    });
    let summary = fields([
        ("Peer", format!("{}{learned}", peer.name)),
        ("Address", peer.address.clone()),
        ("First port", peer.port.clone()),
        ("State", word::<v1::PeerState>(peer.state)),
        ("Route", route(session.route.as_ref())),
        ("Fallback", session.fallback_reason.clone()),
        ("MTU", mtu),
        ("Round trip", span(session.round_trip)),
        ("Key", nonzero(session.key_id)),
        ("Last heard", time(session.last_heard_time)),
        ("Messages", messages),
        ("Retransmits", counters.retransmits.to_string()),
        ("Last error", error.unwrap_or_default()),
        ("Source", word::<v1::ResourceSource>(peer.source)),
        ("Created", time(peer.create_time)),
    ]);
    let paths = session.paths.iter().map(|path| {
        [
            ("RAIL", route(path.route.as_ref())),
            ("TO", path.address.clone()),
            ("STATE", word::<v1::PeerPathState>(path.state)),
            (">MTU", path.mtu.to_string()),
            (">NEGOTIATED", path.negotiated_mtu.to_string()),
            ("NOTE", if path.black_hole { "black hole" } else { "" }.to_owned()),
        ]
    });
    sections([summary, Table::from_iter(paths).text()])
}

pub(crate) fn pong(name: &str, response: &v1::PingPeerResponse) -> String {
    let (route, round_trip) = (route(response.route.as_ref()), span(response.round_trip));
    let attempts = match response.attempts {
        0 | 1 => String::new(),
        attempts => format!(", after {attempts} attempts"),
    };
    line(format!("{name} answered over {route} in {round_trip}{attempts}."))
}

pub(crate) fn removed(name: &str, response: &v1::DeletePeerResponse) -> String {
    line(match response.counters.unwrap_or_default().messages_queued {
        0 => format!("Removed peer {name}."),
        queued => format!("Removed peer {name}, and failed {} for it.", count(queued, "message")),
    })
}

pub(crate) fn delivered(name: &str, response: &v1::SendMessageResponse) -> String {
    let (length, route) = (count(response.length, "byte"), route(response.route.as_ref()));
    line(format!("Delivered {length} to {name} over {route}."))
}

pub(crate) fn channels(response: &v1::ListChannelsResponse) -> String {
    let rows = response.channels.iter().map(|channel| {
        [
            ("CHANNEL", channel.channel.to_string()),
            (">MESSAGES", channel.message_count.to_string()),
            (">SIZE", bytes(channel.used_bytes)),
            (">WAITING-SENDERS", channel.waiting_sender_count.to_string()),
            ("RECEIVER", if channel.receiver_waiting { "waiting" } else { "none" }.to_owned()),
        ]
    });
    Table::from_iter(rows).list("channels", &response.next_page_token)
}

pub(crate) fn purged(channel: u32, response: &v1::PurgeChannelResponse) -> String {
    let (messages, size) =
        (count(response.message_count, "message"), bytes(response.payload_bytes));
    line(format!("Purged {messages} ({size}) from channel {channel}."))
        + &match response.may_return {
            true => line(
                "The disk is full or failing. Until it works, a restart would bring them back.",
            ),
            false => String::new(),
        }
}

/// A part of `status`.
pub(super) fn messaging(messaging: Option<&v1::Messaging>) -> String {
    let Some(messaging) = messaging else {
        return fields([("Messaging", "off (see weftd's --peer-listen)".to_owned())]);
    };
    let keys = match messaging.key_ids.as_slice() {
        [] => "none, so peers are not authenticated".to_owned(),
        ids => ids.iter().map(u32::to_string).collect::<Vec<_>>().join(", "),
    };
    let peers = format!(
        "{} ({} connected, {} on a fallback, {} lost)",
        messaging.peer_count,
        messaging.connected_peer_count,
        messaging.fallback_peer_count,
        messaging.lost_peer_count
    );
    let summary = fields([
        ("Messaging", messaging.address.clone()),
        ("Key ids", keys),
        ("Peers", peers),
        ("Inbox", queue(messaging.inbox.unwrap_or_default())),
        ("Outbox", queue(messaging.outbox.unwrap_or_default())),
    ]);
    let rails = messaging.rails.iter().map(|rail| {
        [route(rail.route.as_ref()), rail.address.clone(), nonzero(rail.mtu), rail.problem.clone()]
    });
    sections([summary, Table::new(["RAIL", "ADDRESS", ">MTU", "PROBLEM"], rails).text()])
}

fn queue(queue: v1::MessageQueue) -> String {
    let (used, capacity) = (bytes(queue.used_bytes), bytes(queue.capacity_bytes));
    format!("{}, {used} of {capacity}", count(queue.message_count, "message"))
}

fn route(route: Option<&v1::Route>) -> String {
    match route {
        Some(route) if route.port.is_empty() => word::<v1::RouteKind>(route.kind),
        Some(route) => route.port.clone(),
        None => String::new(),
    }
}

/// The path in use, if it is an MTU black hole.
fn black_hole(session: &v1::PeerSession) -> Option<&v1::PeerPath> {
    session.paths.iter().find(|path| path.black_hole && path.route == session.route)
}
