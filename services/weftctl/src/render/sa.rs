//! SA ports and their settings.

use weft_proto::v1;

use super::{
    layout::{Table, line, sections},
    value::{self, nonzero, remaining, span, word},
};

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
    ])
}

pub(crate) fn updated(response: &v1::UpdateSaSettingsResponse) -> String {
    Table::new(["SETTING", "VALUE", "SOURCE"], settings(response.effective)).text()
}

fn name(port: &v1::SaPort) -> String {
    value::port(&port.name, port.simulated)
}

fn load(ports: &[v1::SaPort]) -> String {
    let headings =
        ["PORT", ">LID", "GID", ">SM-LID", ">SM-SL", ">DEPTH", ">IN-FLIGHT", ">PEAK", ">QUEUED"];
    let rows = ports.iter().map(|port| {
        [
            name(port),
            nonzero(port.lid),
            port.gid.clone(),
            nonzero(port.sm_lid),
            port.sm_sl.to_string(),
            port.depth.to_string(),
            port.in_flight.to_string(),
            port.peak_in_flight.to_string(),
            port.queue_length.to_string(),
        ]
    });
    Table::new(headings, rows).list("port can query an SA", "")
}

fn counters(ports: &[v1::SaPort]) -> String {
    let headings = [
        "QUERIES",
        ">ANSWERED",
        ">TIMED-OUT",
        ">UNSENT",
        ">QUEUE-FULL",
        ">CANCELLED",
        ">MADS",
        ">RETRIES",
        ">STRAY",
    ];
    let rows = ports.iter().map(|port| {
        let counters = port.counters.unwrap_or_default();
        [
            name(port),
            counters.answered.to_string(),
            counters.timed_out.to_string(),
            counters.send_failed.to_string(),
            counters.queue_full.to_string(),
            counters.cancelled.to_string(),
            counters.mads_sent.to_string(),
            counters.retries.to_string(),
            counters.stray_replies.to_string(),
        ]
    });
    Table::new(headings, rows).text()
}

/// Each setting's name, value and source.
fn settings(effective: Option<v1::EffectiveSaSettings>) -> [[String; 3]; 3] {
    let effective = effective.unwrap_or_default();
    let values = effective.settings.unwrap_or_default();
    let depth = match values.depth.and_then(|depth| depth.choice) {
        Some(v1::sa_depth::Choice::Fixed(depth)) => depth.to_string(),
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
