//! The library's descriptions, as the API gives them.

mod twin;

use opentelemetry::TraceId;
use weft::{
    ConnectionInfo, End, LinkLayer, ListenerInfo, OperationKind, RequestCounters, RequestInfo,
    Timing, TransferCounters, Transport,
};
use weft_proto::v1;

pub(crate) use self::twin::Twin;
use crate::grpc::time::{duration_to_proto, timestamp};

/// Without the times and the source, which only the store knows.
pub(crate) fn listener(info: &ListenerInfo) -> v1::Listener {
    let binding = |binding: &weft::Binding| v1::Binding {
        transport: binding.transport.number(),
        state: binding.state.number(),
        device: text(binding.device.as_ref()),
        detail: binding.detail.clone(),
    };
    let state =
        if info.is_degraded() { v1::ListenerState::Degraded } else { v1::ListenerState::Listening };
    let interface = info.interface.clone().map(|name| v1::ListenerInterface {
        name,
        port: info.address.port().into(),
        ipv6: info.address.ip().is_ipv6(),
    });
    let has_address = interface.is_none() || !info.address.ip().is_unspecified();
    let listener = v1::Listener {
        name: info.name.clone(),
        address: if has_address { info.address.to_string() } else { String::new() },
        interface,
        transports: info.bindings.iter().map(|binding| binding.transport.number()).collect(),
        protocol: info.protocol.number(),
        echo: info.echo,
        state: state.into(),
        bindings: info.bindings.iter().map(binding).collect(),
        counters: Some(request_counters(info.counters)),
        ..Default::default()
    };
    with_rules(listener, &info.rules)
}

pub(crate) fn with_rules(listener: v1::Listener, rules: &weft::Rules) -> v1::Listener {
    v1::Listener {
        policy: rules.policy.number(),
        reject_reason: rules.reject_reason.clone(),
        backlog: rules.backlog,
        allowed_networks: rules.allowed_networks.iter().map(ToString::to_string).collect(),
        decision_timeout: Some(duration_to_proto(rules.decision_timeout)),
        ..listener
    }
}

pub(super) fn request_counters(counters: RequestCounters) -> v1::ListenerCounters {
    let RequestCounters {
        received,
        pending,
        accepted,
        rejected,
        abandoned,
        backlog_full,
        expired,
        not_allowed,
        ..
    } = counters;
    v1::ListenerCounters {
        received,
        pending,
        accepted,
        rejected,
        abandoned,
        backlog_full,
        expired,
        not_allowed,
    }
}

pub(crate) fn request(info: &RequestInfo) -> v1::ConnectionRequest {
    v1::ConnectionRequest {
        id: info.id.to_string(),
        listener: info.listener.clone(),
        transport: info.transport.number(),
        client_address: info.client.to_string(),
        client_id: info.client_id,
        private_data: info.private_data.clone().into(),
        port: text(info.port.as_ref()),
        create_time: Some(timestamp(info.created)),
        expire_time: Some(timestamp(info.expires)),
    }
}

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
        peer_connection_id: text(info.peer_id),
        client_id: info.client_id,
        private_data: info.private_data.clone().into(),
        counters: Some(counters(&info.counters)),
        key_id: info.key_id.map_or(0, Into::into),
        timing: info.is_timed,
        timings: info.timings.iter().flatten().map(|(&kind, it)| timing(kind, it)).collect(),
        setup_steps: info.steps.iter().map(step).collect(),
        decision_duration: info.decision_time.map(duration_to_proto),
        current_step: info.current_step.map_or(0, Twin::number),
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

pub(crate) fn port(port: weft::Port) -> v1::Port {
    let link_layer = match port.link_layer {
        Some(LinkLayer::InfiniBand) => v1::LinkLayer::Infiniband,
        Some(LinkLayer::Ethernet) => v1::LinkLayer::Ethernet,
        _ => v1::LinkLayer::Unspecified,
    };
    v1::Port {
        name: port.name.to_string(),
        link_layer: link_layer.into(),
        active: port.active,
        mtu: port.mtu,
        ..v1::Port::default()
    }
}

/// A stored record may come from a later release.
pub(crate) fn transport_name(number: i32) -> &'static str {
    Transport::from_number(number).map_or("another transport", Transport::name)
}

fn text(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}
