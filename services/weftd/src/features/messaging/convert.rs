//! Converts the messenger's status types to the API's.

use std::time::{Instant, SystemTime};

use weft::{
    Address,
    messaging::{
        ChannelStatus, Messenger, PathStatus, PeerState, PeerStatus, Route, SessionStatus,
    },
};
use weft_base::time::{duration_to_proto, timestamp};
use weft_proto::v1;

use super::{Settings, errors::classify};
use crate::dataplane::{enums::ProtoEnum, fields::text};

pub(super) fn node(messenger: &Messenger, settings: &Settings) -> v1::Messaging {
    let status = messenger.status();
    let count = |wanted: fn(PeerState) -> bool| {
        status.peers.iter().filter(|(state, _)| wanted(*state)).map(|(_, n)| *n as u32).sum()
    };
    let rails = messenger.rails().into_iter().map(|rail| v1::Rail {
        route: Some(route(&rail.route)),
        address: rail.address,
        mtu: rail.mtu.into(),
        problem: rail.problem.unwrap_or_default(),
    });
    v1::Messaging {
        address: messenger.address().to_string(),
        rails: rails.collect(),
        key_ids: messenger.key_ids().into_iter().map(u32::from).collect(),
        peer_count: count(|_| true),
        connected_peer_count: count(|state| state == PeerState::Connected),
        lost_peer_count: count(|state| state == PeerState::Lost),
        fallback_peer_count: status.peers_on_fallback as u32,
        inbox: Some(v1::MessageQueue {
            message_count: status.inbox_messages as u64,
            used_bytes: status.inbox_bytes,
            capacity_bytes: settings.messaging_inbox.value,
        }),
        outbox: Some(v1::MessageQueue {
            message_count: status.unsent_messages as u64,
            used_bytes: status.unsent_bytes,
            capacity_bytes: settings.messaging_outbox.value,
        }),
    }
}

pub(crate) fn channel(status: ChannelStatus) -> v1::MessageChannel {
    v1::MessageChannel {
        channel: status.channel,
        message_count: status.messages as u64,
        used_bytes: status.bytes,
        waiting_sender_count: status.waiting_senders as u32,
        receiver_waiting: status.is_awaited,
    }
}

pub(super) fn peer(peer: PeerStatus) -> v1::Peer {
    v1::Peer {
        name: peer.name.to_string(),
        address: Address::from(peer.address).to_string(),
        port: text(peer.port.as_ref()),
        learned: peer.learned,
        state: peer.state.number(),
        counters: Some(counters(&peer)),
        session: peer.session.map(session),
        last_error: peer.last_error.map(|(time, failure)| v1::PeerError {
            reason: classify(&failure).name.into(),
            message: failure.to_string(),
            time: Some(timestamp(wall_time(time))),
        }),
        create_time: None,
        source: v1::ResourceSource::Learned.into(),
    }
}

pub(super) fn counters(peer: &PeerStatus) -> v1::PeerCounters {
    v1::PeerCounters {
        messages_queued: peer.unsent_messages as u64,
        messages_delivered: peer.messages_delivered,
        messages_received: peer.messages_received,
        retransmits: peer.retransmits,
    }
}

fn session(session: SessionStatus) -> v1::PeerSession {
    let in_use = session.paths.iter().find(|path| path.route == session.route);
    v1::PeerSession {
        route: Some(route(&session.route)),
        fallback_reason: fallback_reason(&session),
        mtu: in_use.map_or(0, |path| path.mtu.into()),
        round_trip: Some(duration_to_proto(session.round_trip)),
        epoch: session.epoch,
        key_id: session.key_id.map_or(0, u32::from),
        stream_open: session.stream_is_open,
        last_heard_time: Some(timestamp(wall_time(session.last_heard))),
        paths: session.paths.into_iter().map(path).collect(),
    }
}

fn fallback_reason(session: &SessionStatus) -> String {
    let better = session.paths.iter().take_while(|path| path.route != session.route);
    let better: Vec<_> = better.map(|path| path.route.to_string()).collect();
    match better.as_slice() {
        _ if !session.is_fallback => String::new(),
        [] => "the two nodes have no kind of rail in common".into(),
        routes => format!("datagrams went unanswered over {}", routes.join(", ")),
    }
}

fn path(path: PathStatus) -> v1::PeerPath {
    v1::PeerPath {
        route: Some(route(&path.route)),
        address: path.address,
        state: path.state.number(),
        negotiated_mtu: path.negotiated_mtu.into(),
        mtu: path.mtu.into(),
        black_hole: path.black_hole,
    }
}

pub(crate) fn route(route: &Route) -> v1::Route {
    let (kind, port) = match route {
        Route::Verbs(port) => (v1::RouteKind::Verbs, port.to_string()),
        Route::Udp => (v1::RouteKind::Udp, String::new()),
        Route::Interface(name) => (v1::RouteKind::Udp, name.to_string()),
        Route::Stream => (v1::RouteKind::Stream, String::new()),
        _ => Default::default(),
    };
    v1::Route { kind: kind.into(), port }
}

/// A route's kind and port, for a metric or a span.
pub(crate) fn route_labels(of: &Route) -> (String, String) {
    let route = route(of);
    (route.kind().as_str_name().trim_start_matches("ROUTE_KIND_").to_lowercase(), route.port)
}

pub(crate) fn wall_time(time: Instant) -> SystemTime {
    SystemTime::now().checked_sub(time.elapsed()).unwrap_or(SystemTime::UNIX_EPOCH)
}
