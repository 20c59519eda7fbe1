//! The library's listeners and requests, as the API gives them.

use weft::{ListenerInfo, RequestCounters, RequestInfo};
use weft_base::time::{duration_to_proto, timestamp};
use weft_proto::v1;

use crate::dataplane::{enums::ProtoEnum, fields::text};

/// Omits the times and the source, which only the store knows.
pub(super) fn listener(info: &ListenerInfo) -> v1::Listener {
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

pub(super) fn with_rules(listener: v1::Listener, rules: &weft::Rules) -> v1::Listener {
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

pub(super) fn request(info: &RequestInfo) -> v1::ConnectionRequest {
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

/// `live` is `None` for a stored listener that could not be restored, or is being deleted.
pub(super) fn merge(mut record: v1::Listener, live: Option<&ListenerInfo>) -> v1::Listener {
    if record.source() != v1::ResourceSource::File {
        record.set_source(v1::ResourceSource::Api);
    }
    match live {
        Some(info) => v1::Listener {
            create_time: record.create_time,
            update_time: record.update_time,
            source: record.source,
            overridden_fields: record.overridden_fields,
            ..listener(info)
        },
        None => v1::Listener {
            state: v1::ListenerState::Degraded.into(),
            bindings: Vec::new(),
            ..record
        },
    }
}
