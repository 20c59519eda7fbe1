//! The node and its events.

use weft_proto::v1;

use super::{
    layout::{Table, fields, line, row, sections},
    value::{age, bytes, count, nonzero, time, word},
};

const EVENT_HEADINGS: [&str; 5] = ["TIME", "SEVERITY", "KIND", "SUBJECT", "MESSAGE"];
const EVENT_WIDTHS: [usize; 5] = [24, 8, 20, 12, 0];

pub(crate) fn status(response: &v1::GetNodeResponse) -> String {
    let Some(node) = &response.node else { return String::new() };
    let summary = fields([
        ("Node", node.name.clone()),
        ("Version", node.version.clone()),
        ("Up", format!("{}, since {}", age(node.start_time), time(node.start_time))),
        ("gRPC", node.grpc_addresses.join(", ")),
        ("HTTP", node.http_address.clone()),
        ("Listeners", node.listener_count.to_string()),
        ("Connections", node.connection_count.to_string()),
        ("Requests", format!("{} waiting", node.pending_request_count)),
    ]);
    let transports = node.transports.iter().map(|transport| {
        [
            word::<v1::Transport>(transport.transport),
            if transport.available { "available" } else { "unavailable" }.to_owned(),
            transport.detail.clone(),
        ]
    });
    let opened = node.ports.iter().map(|port| port_cells(port, ""));
    let unopened = node.unopened_ports.iter().map(|port| port_cells(port, "cannot be opened"));
    let headings = ["PORT", "LINK", "STATE", ">RATE", ">MTU", ">LID", ">SM", ">ERRORS", "NOTE"];
    sections([
        summary,
        Table::new(["TRANSPORT", "STATE", "DETAIL"], transports).text(),
        super::peer::messaging(node.messaging.as_ref()),
        Table::new(headings, opened.chain(unopened)).text(),
    ])
}

fn port_cells(port: &v1::Port, note: &str) -> [String; 9] {
    let state = match port.state() {
        _ if port.active => "active".to_owned(),
        v1::PortState::Initializing | v1::PortState::Armed => word::<v1::PortState>(port.state),
        _ => "down".to_owned(),
    };
    let rate = (port.rate_mbps > 0).then(|| format!("{}Gb/s", f64::from(port.rate_mbps) / 1e3));
    let errors = port.counters.iter().flat_map(|counters| counters.errors.values().copied());
    [
        port.name.clone(),
        word::<v1::LinkLayer>(port.link_layer),
        state,
        rate.unwrap_or_default(),
        nonzero(port.mtu),
        nonzero(port.lid),
        nonzero(port.sm_lid),
        errors.reduce(u64::saturating_add).map(|sum| sum.to_string()).unwrap_or_default(),
        note.to_owned(),
    ]
}

pub(crate) fn events(response: &v1::ListEventsResponse) -> String {
    Table::new(EVENT_HEADINGS, response.events.iter().rev().map(event_cells))
        .list("events", &response.next_page_token)
}

pub(crate) fn settings(response: &v1::GetSettingsResponse) -> String {
    let row = |it: &v1::Setting| {
        let source = word::<v1::SettingSource>(it.source);
        [("KEY", it.key.clone()), ("SOURCE", source), ("VALUE", it.value.clone())]
    };
    Table::from_iter(response.settings.iter().map(row)).list("settings", "")
}

pub(crate) fn reloaded(response: &v1::ReloadSettingsResponse) -> String {
    line(&response.summary)
}

pub(crate) fn audit(response: &v1::ListAuditRecordsResponse) -> String {
    let cells = |record: &v1::AuditRecord| {
        let v1::AuditRecord { caller, origin, call, subject, outcome, request, error, .. } =
            record.clone();
        let detail = if error.is_empty() { request } else { error };
        [time(record.time), caller, origin, call, subject, outcome, detail]
    };
    let headings = ["TIME", "CALLER", "FROM", "CALL", "SUBJECT", "OUTCOME", "DETAIL"];
    Table::new(headings, response.records.iter().rev().map(cells))
        .list("audit records", &response.next_page_token)
}

pub(crate) fn backup(summary: &v1::BackUpDatabaseResponse, file: &str) -> String {
    line(format!("Saved {} to {file}.", bytes(summary.length)))
}

pub(crate) fn watch_heading() -> String {
    row(EVENT_WIDTHS, EVENT_HEADINGS)
}

pub(crate) fn watch_item(item: &v1::WatchEventsResponse) -> String {
    let mut text = match item.missed_count {
        0 => String::new(),
        missed => line(format!("Missed {}, pruned before being read.", count(missed, "event"))),
    };
    if let Some(event) = &item.event {
        text += &row(EVENT_WIDTHS, event_cells(event).each_ref().map(String::as_str));
    }
    text
}

fn event_cells(event: &v1::Event) -> [String; 5] {
    [
        time(event.time),
        word::<v1::Severity>(event.severity),
        event.kind.clone(),
        event.subject.clone(),
        event.message.clone(),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watch_says_what_it_missed_and_keeps_an_event_on_one_line() {
        let event = v1::Event { message: "two\nlines".to_owned(), ..Default::default() };
        let text = watch_item(&v1::WatchEventsResponse { event: Some(event), missed_count: 3 });
        let lines: Vec<_> = text.lines().collect();
        assert_eq!(lines[0], "Missed 3 events, pruned before being read.");
        assert_eq!(lines[1].find(r"two\nlines"), watch_heading().find("MESSAGE"));
    }
}
