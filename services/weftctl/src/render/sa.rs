//! SA ports: their settings, their caches and their load.

use std::{cmp::Reverse, collections::BTreeMap};

use weft_proto::v1;

use super::{
    layout::{Table, line, sections},
    value::{self, nonzero, remaining, span, word},
};

/// How many users and processes of each port a status shows. Its JSON form has them all.
const TOP_REQUESTERS: usize = 5;

pub(crate) fn status(response: &v1::ListSaPortsResponse) -> String {
    let ports = &response.ports;
    let node = ("node".to_owned(), response.node_settings);
    let scopes = [node].into_iter().chain(ports.iter().map(|port| (name(port), port.effective)));
    let settings = scopes.map(|(scope, effective)| {
        let [depth, timeout, retries] =
            settings(effective).map(|[_, value, source]| format!("{value} ({source})"));
        [scope, depth, timeout, retries]
    });
    let problems = ports.iter().filter(|port| !port.problem.is_empty());
    sections([
        load(ports),
        problems
            .map(|port| line(format!("{} is unusable: {}", name(port), port.problem)))
            .collect(),
        Table::new(["SETTINGS", "DEPTH", "TIMEOUT", "RETRIES"], settings).text(),
        counters(ports),
        caches(ports),
        users(ports),
        processes(ports),
    ])
}

pub(crate) fn updated(response: &v1::UpdateSaSettingsResponse) -> String {
    Table::new(["SETTING", "VALUE", "SOURCE"], settings(response.effective)).text()
}

fn name(port: &v1::SaPort) -> String {
    value::port(&port.name, port.simulated)
}

fn load(ports: &[v1::SaPort]) -> String {
    let rows = ports.iter().map(|port| {
        [
            ("PORT", name(port)),
            (">LID", nonzero(port.lid)),
            ("GID", port.gid.clone()),
            (">SM-LID", nonzero(port.sm_lid)),
            (">SM-SL", port.sm_sl.to_string()),
            (">DEPTH", depth_now(port)),
            (">IN-FLIGHT", port.in_flight.to_string()),
            (">PEAK", port.peak_in_flight.to_string()),
            (">QUEUED", port.queue_length.to_string()),
        ]
    });
    Table::from_iter(rows).list("port can query an SA", "")
}

/// An automatic depth is shown over its ceiling.
fn depth_now(port: &v1::SaPort) -> String {
    match port.effective.and_then(|effective| effective.settings?.depth?.choice) {
        Some(v1::sa_depth::Choice::Auto(_)) => format!("{}/{}", port.depth, port.max_depth),
        _ => port.depth.to_string(),
    }
}

fn counters(ports: &[v1::SaPort]) -> String {
    let rows = ports.iter().map(|port| {
        let counters = port.counters.unwrap_or_default();
        [
            ("QUERIES", name(port)),
            (">ANSWERED", counters.answered.to_string()),
            (">TIMED-OUT", counters.timed_out.to_string()),
            (">UNSENT", counters.send_failed.to_string()),
            (">QUEUE-FULL", counters.queue_full.to_string()),
            (">CANCELLED", counters.cancelled.to_string()),
            (">MADS", counters.mads_sent.to_string()),
            (">RETRIES", counters.retries.to_string()),
            (">BUSY", counters.busy_replies.to_string()),
            (">STRAY", counters.stray_replies.to_string()),
            (">SM-CHANGES", counters.sm_changes.to_string()),
        ]
    });
    Table::from_iter(rows).text()
}

fn caches(ports: &[v1::SaPort]) -> String {
    let rows = ports.iter().map(|port| {
        let cache = port.cache.unwrap_or_default();
        let counters = cache.counters.unwrap_or_default();
        [
            ("CACHE", name(port)),
            (">PATHS", cache.path_count.to_string()),
            (">DUE", cache.due_count.to_string()),
            (">NEGATIVE", cache.negative_count.to_string()),
            (">HITS", counters.hits.saturating_add(counters.negative_hits).to_string()),
            (">MISSES", counters.misses.to_string()),
            (">SHARED", counters.shared.to_string()),
            (">BYPASSED", counters.bypassed.to_string()),
            (">CORRECTED", counters.corrected.to_string()),
            (">EVICTED", counters.evicted.to_string()),
            (">STALE", counters.stale.to_string()),
        ]
    });
    Table::from_iter(rows).text()
}

/// Sums each user's processes, since a job of many light ones is still a heavy job.
fn users(ports: &[v1::SaPort]) -> String {
    let rows = ports.iter().flat_map(|port| {
        let mut sums = BTreeMap::<_, [u64; 3]>::new();
        for row in &port.requesters {
            let load = [row.queries, row.mads_sent, row.waiting.into()];
            for (sum, part) in sums.entry(user(row)).or_default().iter_mut().zip(load) {
                *sum = sum.saturating_add(part);
            }
        }
        let mut sums = Vec::from_iter(sums);
        sums.sort_by_key(|&(_, load)| Reverse(load));
        sums.into_iter().take(TOP_REQUESTERS).map(|(user, load)| {
            let [queries, mads, waiting] = load.map(|sum| sum.to_string());
            [name(port), user, queries, mads, waiting]
        })
    });
    Table::new(["TOP-USERS", "USER", ">QUERIES", ">MADS", ">WAITING"], rows).text()
}

fn processes(ports: &[v1::SaPort]) -> String {
    let rows = ports.iter().flat_map(|port| {
        let processes = port.requesters.iter().filter(|row| row.uid.is_some());
        processes.take(TOP_REQUESTERS).map(|row| {
            [
                ("TOP-PROCESSES", name(port)),
                ("USER", user(row)),
                (">PID", nonzero(row.pid)),
                ("COMMAND", row.command.clone()),
                (">QUERIES", row.queries.to_string()),
                (">MADS", row.mads_sent.to_string()),
                (">WAITING", row.waiting.to_string()),
            ]
        })
    });
    Table::from_iter(rows).text()
}

fn user(requester: &v1::SaRequester) -> String {
    match requester.uid {
        _ if !requester.user.is_empty() => requester.user.clone(),
        Some(uid) => uid.to_string(),
        None => format!("({})", word::<v1::SaRequesterKind>(requester.kind)),
    }
}

/// Each setting's name, value and source.
fn settings(effective: Option<v1::EffectiveSaSettings>) -> [[String; 3]; 3] {
    let effective = effective.unwrap_or_default();
    let values = effective.settings.unwrap_or_default();
    let depth = match values.depth.and_then(|depth| depth.choice) {
        Some(v1::sa_depth::Choice::Fixed(depth)) => depth.to_string(),
        Some(v1::sa_depth::Choice::Auto(_)) => "auto".to_owned(),
        None => "unknown".to_owned(),
    };
    [
        ("depth", depth, effective.depth_origin),
        ("timeout", span(values.timeout), effective.timeout_origin),
        ("retries", values.retries().to_string(), effective.retries_origin),
    ]
    .map(|(name, value, origin)| [name.to_owned(), value, source(origin.unwrap_or_default())])
}

fn source(origin: v1::SettingOrigin) -> String {
    let source = word::<v1::SettingSource>(origin.source);
    match origin.expire_time {
        Some(_) => format!("{source}, {} left", remaining(origin.expire_time)),
        None => source,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn load_is_summed_by_user_and_a_command_stays_text() {
        let port = serde_json::from_str(
            r#"{"name": "a:1", "requesters": [
                {"uid": 1000, "user": "ada", "pid": 77, "command": "a\nb", "queries": 3, "madsSent": 4},
                {"uid": 0, "queries": 2, "waiting": 2},
                {"uid": 0, "pid": 8, "queries": 2},
                {"kind": "SA_REQUESTER_KIND_REFRESH", "queries": 1, "madsSent": 1}
            ]}"#,
        );
        let expected = r"TOP-USERS  USER       QUERIES  MADS  WAITING
a:1        0                4     0        2
a:1        ada              3     4        0
a:1        (refresh)        1     1        0
TOP-PROCESSES  USER  PID  COMMAND  QUERIES  MADS  WAITING
a:1            ada    77  a\nb           3     4        0
a:1            0       -  -              2     0        2
a:1            0       8  -              2     0        0
";
        let ports = [port.unwrap()];
        assert_eq!(users(&ports) + &processes(&ports), expected);
    }

    #[test]
    fn status_marks_simulated_ports_and_gives_each_source() {
        let response = serde_json::from_str(
            r#"{"ports": [{"name": "sim0:1", "simulated": true, "problem": "it is down", "effective": {
                "settings": {"depth": {"fixed": 32}, "timeout": "2s", "retries": 0},
                "depthOrigin": {"source": "SETTING_SOURCE_PORT_OVERRIDE", "expireTime": "2001-01-01T00:00:00Z"},
                "timeoutOrigin": {"source": "SETTING_SOURCE_DEFAULT"},
                "retriesOrigin": {"source": "SETTING_SOURCE_FILE"}
            }}]}"#,
        );
        let text = status(&response.unwrap());
        assert_eq!(text.matches("sim0:1").count(), text.matches("sim0:1 (simulated)").count());
        for part in
            ["unusable: it is down", "32 (port override, 0s left)", "2s (default)", "0 (file)"]
        {
            assert!(text.contains(part), "{part} is not in\n{text}");
        }
    }
}
