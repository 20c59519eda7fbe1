//! The SA's types as the API has them.

use weft::sa::{
    Answer, CacheStatus, CachedPath, Counters, Depth, PathError, PathRecord, Port, Requester,
    RequesterLoad,
};
use weft_base::time::{duration_to_proto, timestamp};
use weft_proto::v1::{self, PathAnswer, PathFailureCause, SaRequesterKind, sa_depth};

use super::requester::Namer;
use crate::features::paths::layers::{Field, Layers, Origin, Scope};

pub(super) fn count(count: usize) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

pub(super) fn effective(layers: &Layers, scope: &Scope) -> v1::EffectiveSaSettings {
    let settings = layers.settings(scope);
    let choice = match settings.depth() {
        Depth::Fixed(depth) => Some(sa_depth::Choice::Fixed(depth)),
        Depth::Auto => Some(sa_depth::Choice::Auto(v1::AutoSaDepth {})),
        _ => None,
    };
    let origin = |field| {
        let winner = layers.winner(scope, field);
        let expire_time = winner.expire_time.map(timestamp);
        let source = match winner.source {
            Origin::Configured(source) => source.into(),
            Origin::NodeOverride => v1::SettingSource::NodeOverride,
            Origin::PortOverride => v1::SettingSource::PortOverride,
        };
        Some(v1::SettingOrigin { source: source.into(), expire_time })
    };
    v1::EffectiveSaSettings {
        settings: Some(v1::SaSettings {
            depth: Some(v1::SaDepth { choice }),
            timeout: Some(duration_to_proto(settings.timeout())),
            retries: Some(settings.retries()),
        }),
        depth_origin: origin(Field::Depth),
        timeout_origin: origin(Field::Timeout),
        retries_origin: origin(Field::Retries),
    }
}

pub(super) fn port(port: &Port, layers: &Layers, namer: &Namer) -> v1::SaPort {
    let status = port.status();
    v1::SaPort {
        name: port.name().to_string(),
        simulated: port.is_simulated(),
        problem: status.problem.unwrap_or_default(),
        lid: status.lid.0.into(),
        gid: status.gid.to_string(),
        sm_lid: status.sm_lid.0.into(),
        sm_sl: status.sm_sl.into(),
        effective: Some(effective(layers, &Some(port.name().clone()))),
        depth: count(status.depth),
        in_flight: count(status.in_flight),
        peak_in_flight: count(status.peak_in_flight),
        queue_length: count(status.queue_length),
        counters: Some(counters(status.counters)),
        max_depth: status.settings.max_depth(),
        lmc: status.lmc.into(),
        pkeys: status.pkeys.iter().map(|pkey| pkey.0.into()).collect(),
        cache: Some(cache(status.cache)),
        requesters: port
            .requesters()
            .into_iter()
            .map(|load| requester(port, load, namer))
            .collect(),
    }
}

fn counters(counters: Counters) -> v1::SaCounters {
    v1::SaCounters {
        queries: counters.queries,
        answered: counters.answered,
        timed_out: counters.timed_out,
        send_failed: counters.send_failed,
        queue_full: counters.queue_full,
        cancelled: counters.cancelled,
        mads_sent: counters.mads_sent,
        retries: counters.retries,
        stray_replies: counters.stray_replies,
        busy_replies: counters.busy_replies,
        sm_changes: counters.sm_changes,
    }
}

fn cache(CacheStatus { paths, negative, due, counters, .. }: CacheStatus) -> v1::PathCache {
    v1::PathCache {
        path_count: count(paths),
        negative_count: count(negative),
        due_count: count(due),
        counters: Some(v1::PathCacheCounters {
            hits: counters.hits,
            negative_hits: counters.negative_hits,
            misses: counters.misses,
            shared: counters.shared,
            bypassed: counters.bypassed,
            refreshes: counters.refreshes,
            stale: counters.stale,
            corrected: counters.corrected,
            invalidated: counters.invalidated,
            evicted: counters.evicted,
        }),
    }
}

/// Omits the names of local users, which are slow to read.
fn requester(port: &Port, load: RequesterLoad, namer: &Namer) -> v1::SaRequester {
    let (kind, uid, pid) = match load.requester {
        Requester::Process { uid, pid } => (SaRequesterKind::Process, Some(uid), pid),
        Requester::Local => (SaRequesterKind::Local, None, 0),
        _ => (SaRequesterKind::Anonymous, None, 0),
    };
    v1::SaRequester {
        kind: kind.into(),
        uid,
        user: namer.remote_name(load.requester),
        pid,
        queries: load.queries,
        mads_sent: load.mads_sent,
        waiting: count(load.waiting),
        command: port.command(load.requester).unwrap_or_default(),
    }
}

pub(super) fn cached(port: &Port, cached: &CachedPath) -> v1::CachedPath {
    v1::CachedPath {
        port: port.name().to_string(),
        simulated: port.is_simulated(),
        path: Some(path(&cached.path)),
        age: Some(duration_to_proto(cached.age)),
        due: cached.due,
    }
}

pub(super) fn answer(answer: Answer) -> PathAnswer {
    match answer {
        Answer::Cache => PathAnswer::Cache,
        Answer::Shared => PathAnswer::Shared,
        Answer::Stale => PathAnswer::Stale,
        _ => PathAnswer::Sa,
    }
}

pub(super) fn path(path: &PathRecord) -> v1::Path {
    v1::Path {
        source_gid: path.source_gid.to_string(),
        destination_gid: path.destination_gid.to_string(),
        source_lid: path.source_lid.0.into(),
        destination_lid: path.destination_lid.0.into(),
        pkey: path.pkey.0.into(),
        service_level: path.service_level.into(),
        mtu: path.mtu().unwrap_or(0),
        rate_mbps: path.rate_mbps().unwrap_or(0),
        rate_code: path.rate_code.into(),
        packet_lifetime: path.packet_lifetime.into(),
        reversible: path.reversible,
        traffic_class: path.traffic_class.into(),
        flow_label: path.flow_label,
        hop_limit: path.hop_limit.into(),
        qos_class: path.qos_class.into(),
        service_id: path.service_id,
        preference: path.preference.into(),
    }
}

pub(super) fn failure(error: &PathError) -> v1::PathFailure {
    let cause = match error {
        PathError::NoPath => PathFailureCause::NoPath,
        PathError::TimedOut => PathFailureCause::TimedOut,
        PathError::Busy => PathFailureCause::Busy,
        PathError::SendFailed(_) | PathError::Stopped => PathFailureCause::SendFailed,
        PathError::QueueFull => PathFailureCause::QueueFull,
        _ => PathFailureCause::SaError,
    };
    v1::PathFailure { cause: cause.into(), message: error.to_string() }
}
