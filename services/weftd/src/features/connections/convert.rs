//! Converts the library's connection types to the API's.

use opentelemetry::TraceId;
use weft::{ConnectionInfo, End, OperationKind, Timing, TransferCounters, Transport};
use weft_base::time::{duration_to_proto, timestamp};
use weft_proto::v1;

use crate::dataplane::{enums::ProtoEnum, fields::text};

pub(crate) fn connection(info: &ConnectionInfo) -> v1::Connection {
    let fallback = |(transport, end): &(Transport, End)| v1::Fallback {
        transport: transport.number(),
        cause: end.cause().number(),
        message: end.to_string(),
    };
    let step = |step: &weft::Step| v1::SetupStep {
        kind: step.kind.number(),
        transport: step.transport.number(),
        duration: Some(duration_to_proto(step.duration)),
    };
    let sampled = info.trace.filter(|trace| trace.sampled);
    v1::Connection {
        id: info.id.to_string(),
        state: info.state.number(),
        direction: info.direction.number(),
        listener: text(info.listener.as_ref()),
        transport: info.transport.number(),
        fallbacks: info.fallbacks.iter().map(fallback).collect(),
        protocol: info.protocol.number(),
        local_address: text(info.local.as_ref()),
        peer_address: info.peer.to_string(),
        port: text(info.port.as_ref()),
        local_qp_number: info.local_qp.map_or(0, |number| number.0),
        peer_qp_number: info.peer_qp.map_or(0, |number| number.0),
        path_mtu: info.mtus.path.unwrap_or(0),
        local_mtu: info.mtus.local.unwrap_or(0),
        peer_mtu: info.mtus.peer.unwrap_or(0),
        peer_connection_id: text(info.peer_id),
        client_id: info.client_id,
        private_data: info.private_data.clone().into(),
        counters: Some(counters(&info.counters)),
        key_id: info.key_id.map_or(0, Into::into),
        timing: info.is_timed,
        timings: info.timings.iter().flatten().map(|(&kind, it)| timing(kind, it)).collect(),
        setup_steps: info.steps.iter().map(step).collect(),
        decision_duration: info.decision_time.map(duration_to_proto),
        current_step: info.current_step.map_or(0, ProtoEnum::number),
        create_time: Some(timestamp(info.created)),
        establish_time: info.established.map(timestamp),
        close_time: info.closing.map(timestamp),
        trace_id: text(sampled.map(|trace| TraceId::from_bytes(trace.trace_id))),
        end_time: info.ended.map(timestamp),
        end: info.end.as_ref().map(end),
    }
}

fn counters(counters: &TransferCounters) -> v1::ConnectionCounters {
    v1::ConnectionCounters {
        messages_sent: counters.messages_sent,
        bytes_sent: counters.bytes_sent,
        messages_received: counters.messages_received,
        bytes_received: counters.bytes_received,
        messages_queued: counters.messages_queued,
        messages_unread: counters.messages_unread,
        credit_stalls: counters.credit_stalls,
        messages_unsent: counters.messages_unsent,
        messages_fetched: counters.messages_fetched,
        puts: counters.puts,
        bytes_put: counters.bytes_put,
        gets: counters.gets,
        bytes_got: counters.bytes_got,
        atomics: counters.atomics,
        accesses_denied: counters.accesses_denied,
    }
}

fn timing(kind: OperationKind, timing: &Timing) -> v1::OperationTiming {
    let bucket = |(bound, count)| v1::operation_timing::Bucket {
        upper_bound: Some(duration_to_proto(bound)),
        count,
    };
    let filled = timing.durations.cumulative().filter(|&(_, count)| count > 0);
    let mut buckets: Vec<_> = filled.map(bucket).collect();
    buckets.dedup_by_key(|bucket| bucket.count);
    v1::OperationTiming {
        kind: kind.number(),
        count: timing.durations.count(),
        failed: timing.failed,
        bytes: timing.bytes,
        total: Some(duration_to_proto(timing.durations.sum())),
        slowest: Some(duration_to_proto(timing.slowest)),
        buckets,
    }
}

pub(crate) fn end(end: &End) -> v1::ConnectionEnd {
    v1::ConnectionEnd {
        cause: end.cause().number(),
        message: end.to_string(),
        reject_cause: end.rejection().map_or(0, |rejection| rejection.cause.number()),
        reject_reason: text(end.rejection().map(|rejection| &rejection.reason)),
        peer_silent: end.is_peer_silent(),
    }
}

/// A stored record may come from a later release.
pub(crate) fn transport_name(number: i32) -> &'static str {
    Transport::from_number(number).map_or("another transport", Transport::name)
}
