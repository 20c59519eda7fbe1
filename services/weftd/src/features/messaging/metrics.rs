//! Messaging's metrics, read from the worker at each scrape. No label names a peer.

use weft::messaging::{Counters, RailStatus, Status};
use weft_base::{metrics, telemetry::metrics::Snapshot};

use super::{Messaging, convert::route_labels};
use crate::dataplane::enums::ProtoEnum;

metrics! {
    /// Messages that have ended: `delivered`, `timed_out`, `failed` or `cancelled`.
    MESSAGES_SENT: counter "weft_messages_sent_total" [outcome];
    /// Messages that reached the inbox.
    MESSAGES_RECEIVED: counter "weft_messages_received_total" [];
    /// The payload of delivered messages.
    MESSAGES_DELIVERED_BYTES: counter "weft_messages_delivered_bytes_total" [];
    /// The payload of messages that reached the inbox.
    MESSAGES_RECEIVED_BYTES: counter "weft_messages_received_bytes_total" [];
    /// Messages that wait to be received.
    INBOX_MESSAGES: gauge "weft_inbox_messages" [];
    /// Bytes of the inbox that are in use.
    INBOX_USED_BYTES: gauge "weft_inbox_used_bytes" [];
    /// The setting `messaging.inbox`.
    INBOX_LIMIT_BYTES: gauge "weft_inbox_limit_bytes" [];
    /// Sent messages that have not ended.
    OUTBOX_MESSAGES: gauge "weft_outbox_messages" [];
    /// Bytes of the outbox that are in use.
    OUTBOX_USED_BYTES: gauge "weft_outbox_used_bytes" [];
    /// The setting `messaging.outbox`.
    OUTBOX_LIMIT_BYTES: gauge "weft_outbox_limit_bytes" [];
    /// Messages that left the inbox unreceived: their senders withdrew them before they were
    /// confirmed, or they were purged.
    INBOX_DISCARDED_MESSAGES: counter "weft_inbox_discarded_messages_total" [];
    /// The payload of discarded messages.
    INBOX_DISCARDED_BYTES: counter "weft_inbox_discarded_bytes_total" [];
    /// Senders that wait for room, once for each channel.
    INBOX_WAITING_PEERS: gauge "weft_inbox_waiting_peers" [];
    /// Times that a sender had to wait for room.
    INBOX_PUSHBACKS: counter "weft_inbox_pushbacks_total" [];
    /// Peers, learned ones included.
    PEERS: gauge "weft_peers" [state];
    /// Peers that are not on their best route.
    PEERS_ON_FALLBACK: gauge "weft_peers_on_fallback" [];
    /// Times that a peer moved to another route.
    PEER_ROUTE_CHANGES: counter "weft_peer_route_changes_total" [];
    /// Times that a peer was given up.
    PEERS_LOST: counter "weft_peers_lost_total" [];
    /// Packets sent again.
    UD_RETRANSMITS: counter "weft_ud_retransmits_total" [];
    /// Waits for an acknowledgement that ran out.
    UD_TIMEOUTS: counter "weft_ud_timeouts_total" [];
    /// Packets sent on each rail, and on streams.
    UD_PACKETS_SENT: counter "weft_ud_packets_sent_total" [route, port];
    /// Packets received on each rail, and on streams.
    UD_PACKETS_RECEIVED: counter "weft_ud_packets_received_total" [route, port];
    /// The bytes of sent packets.
    UD_SENT_BYTES: counter "weft_ud_sent_bytes_total" [route, port];
    /// The bytes of received packets.
    UD_RECEIVED_BYTES: counter "weft_ud_received_bytes_total" [route, port];
    /// Received packets that were dropped: `malformed`, `stale` (not from a current session) or
    /// `unauthenticated`.
    UD_PACKETS_DROPPED: counter "weft_ud_packets_dropped_total" [cause];
    /// 1 when a rail can be used.
    UD_RAIL_UP: gauge "weft_ud_rail_up" [route, port];
    /// Open streams: `temporary` or `persistent`.
    STREAMS: gauge "weft_streams" [lifetime];
    /// Streams that this node dialled.
    STREAM_DIALS: counter "weft_stream_dials_total" [];
    /// Dials that failed.
    STREAM_DIALS_FAILED: counter "weft_stream_dials_failed_total" [];
    /// Callers that were refused at first contact.
    STREAM_CALLERS_REFUSED: counter "weft_stream_callers_refused_total" [];
    /// Streams closed for garbage or for stalling.
    STREAMS_DROPPED: counter "weft_streams_dropped_total" [];
    /// The streams' pooled I/O buffers, `lent` or `idle`.
    STREAM_POOL_ENGINES: gauge "weft_stream_pool_engines" [protocol, state];
    /// Times that a stream took a buffer from the pool: `created` or `reused`.
    STREAM_POOL_LOANS: counter "weft_stream_pool_loans_total" [protocol, engine];
}

pub(super) fn export(messaging: &Messaging) {
    let (metrics, limits, source) =
        (&messaging.context.metrics, messaging.settings.get(), messaging.clone());
    if limits.messaging_listen.value.is_some() {
        metrics.add_source("messaging", move || read(source.clone()));
    }
    metrics.add_reading(move |snapshot| {
        snapshot.add(INBOX_LIMIT_BYTES, [], limits.messaging_inbox.value);
        snapshot.add(OUTBOX_LIMIT_BYTES, [], limits.messaging_outbox.value);
    });
}

async fn read(messaging: Messaging) -> Option<Snapshot> {
    let read = messaging.call(|messenger| (messenger.status(), messenger.rails()));
    let (status, rails) = read.await.ok()?;
    let mut snapshot = Snapshot::default();
    add_totals(&mut snapshot, &status.counters);
    add_load(&mut snapshot, &status);
    add_rails(&mut snapshot, &status, &rails);
    add_streams(&mut snapshot, &status);
    Some(snapshot)
}

fn add_totals(snapshot: &mut Snapshot, totals: &Counters) {
    snapshot.add(MESSAGES_SENT, ["delivered"], totals.messages_delivered);
    snapshot.add(MESSAGES_SENT, ["timed_out"], totals.messages_timed_out);
    snapshot.add(MESSAGES_SENT, ["failed"], totals.messages_failed);
    snapshot.add(MESSAGES_SENT, ["cancelled"], totals.messages_cancelled);
    snapshot.add(UD_PACKETS_DROPPED, ["malformed"], totals.packets_malformed);
    snapshot.add(UD_PACKETS_DROPPED, ["stale"], totals.packets_stale);
    snapshot.add(UD_PACKETS_DROPPED, ["unauthenticated"], totals.packets_unauthenticated);
    let mut add = |metric, value| snapshot.add(metric, [], value);
    add(MESSAGES_DELIVERED_BYTES, totals.bytes_delivered);
    add(MESSAGES_RECEIVED, totals.messages_received);
    add(MESSAGES_RECEIVED_BYTES, totals.bytes_received);
    add(INBOX_DISCARDED_MESSAGES, totals.messages_discarded);
    add(INBOX_DISCARDED_BYTES, totals.bytes_discarded);
    add(INBOX_PUSHBACKS, totals.pushbacks);
    add(UD_RETRANSMITS, totals.retransmits);
    add(UD_TIMEOUTS, totals.timeouts);
    add(PEER_ROUTE_CHANGES, totals.route_changes);
    add(PEERS_LOST, totals.peers_lost);
    add(STREAM_DIALS, totals.dials);
    add(STREAM_DIALS_FAILED, totals.dials_failed);
    add(STREAM_CALLERS_REFUSED, totals.callers_refused);
    add(STREAMS_DROPPED, totals.streams_dropped);
}

fn add_load(snapshot: &mut Snapshot, status: &Status) {
    for (state, count) in &status.peers {
        snapshot.add(PEERS, [&state.label()], *count);
    }
    snapshot.add(PEERS_ON_FALLBACK, [], status.peers_on_fallback);
    snapshot.add(INBOX_MESSAGES, [], status.inbox_messages);
    snapshot.add(INBOX_USED_BYTES, [], status.inbox_bytes);
    snapshot.add(INBOX_WAITING_PEERS, [], status.peers_awaiting_room);
    snapshot.add(OUTBOX_MESSAGES, [], status.unsent_messages);
    snapshot.add(OUTBOX_USED_BYTES, [], status.unsent_bytes);
}

fn add_rails(snapshot: &mut Snapshot, status: &Status, rails: &[RailStatus]) {
    for (route, traffic) in &status.traffic {
        let (route, port) = route_labels(route);
        snapshot.add(UD_PACKETS_SENT, [&route, &port], traffic.packets_sent);
        snapshot.add(UD_SENT_BYTES, [&route, &port], traffic.bytes_sent);
        snapshot.add(UD_PACKETS_RECEIVED, [&route, &port], traffic.packets_received);
        snapshot.add(UD_RECEIVED_BYTES, [&route, &port], traffic.bytes_received);
    }
    for rail in rails {
        let (route, port) = route_labels(&rail.route);
        snapshot.add(UD_RAIL_UP, [&route, &port], rail.problem.is_none());
    }
}

fn add_streams(snapshot: &mut Snapshot, status: &Status) {
    snapshot.add(STREAMS, ["temporary"], status.temporary_streams);
    snapshot.add(STREAMS, ["persistent"], status.persistent_streams);
    for (protocol, pool) in [("bootstrap", status.bootstrap_pool), ("direct", status.direct_pool)] {
        snapshot.add(STREAM_POOL_ENGINES, [protocol, "lent"], pool.lent);
        snapshot.add(STREAM_POOL_ENGINES, [protocol, "idle"], pool.idle);
        snapshot.add(STREAM_POOL_LOANS, [protocol, "created"], pool.created);
        snapshot.add(STREAM_POOL_LOANS, [protocol, "reused"], pool.reused);
    }
}
