//! The ports' section of the status page.

use std::cmp::Reverse;

use maud::html;
use weft_base::{
    error::ApiError,
    page::{
        Part, Reader,
        table::{Column, Row, paged},
        widgets::{Tone, badge, bytes, empty, foreign, number, section, tile, word},
    },
};
use weft_proto::v1::{Finding, LinkLayer, Port, PortState, Severity};

const COLUMNS: [Column; 10] = [
    Column::Text("Port"),
    Column::Text("State"),
    Column::Short("Link"),
    Column::Number("Rate"),
    Column::Number("MTU"),
    Column::Number("LID"),
    Column::Number("SM LID"),
    Column::Number("Sent"),
    Column::Number("Received"),
    Column::Number("Errors"),
];

pub(super) async fn read(Reader { node, findings, .. }: Reader) -> Result<Part, ApiError> {
    let unopened = node.unopened_ports.iter().map(|port| (port, "weftd cannot open it"));
    let all = node.ports.iter().map(|port| (port, "")).chain(unopened);
    let mut all = Vec::from_iter(all.map(|(port, note)| (port, note, about(port, &findings))));
    let worst = |found: &[&Finding]| found.first().map(|it| it.severity());
    all.sort_by_key(|&(port, _, ref found)| {
        // The length puts mlx5_2 before mlx5_10.
        (Reverse((worst(found), port.active)), port.name.len(), &port.name)
    });
    let faulty = all.iter().filter(|it| worst(&it.2) == Some(Severity::Error)).count() as u32;
    let mut rows = Vec::from_iter(all.iter().map(|(port, note, found)| row(port, note, found)));
    let columns = drop_empty_columns(&mut rows);
    let why = node.transports.iter().find(|it| !it.available).map_or("", |it| &it.detail);
    let none = empty(&format!("Everything goes over sockets: {why}."));
    let tile = tile("RDMA ports", rows.len() as u32, Some((faulty, "at fault")));
    Ok(Part::new(tile, move |view| {
        let body =
            if rows.is_empty() { none.clone() } else { paged(view, "ports", &columns, &rows) };
        section("ports", "Ports", "", body)
    }))
}

/// Gives the columns that are left. A node with only RoCE has no LIDs.
fn drop_empty_columns(rows: &mut [Row]) -> Vec<Column> {
    let mut columns = COLUMNS.to_vec();
    for index in (0..COLUMNS.len()).rev() {
        if rows.iter().all(|row| row.cells[index].0.is_empty()) {
            columns.remove(index);
            rows.iter_mut().for_each(|row| drop(row.cells.remove(index)));
        }
    }
    columns
}

/// The errors and warnings of a port and of its device, the most severe first.
fn about<'a>(port: &Port, findings: &'a [Finding]) -> Vec<&'a Finding> {
    let device = port.name.rsplit_once(':').map_or("", |it| it.0);
    let serious = findings.iter().filter(|it| it.severity() != Severity::Info);
    serious.filter(|it| it.subject == port.name || it.subject == device).collect()
}

fn row(port: &Port, note: &str, found: &[&Finding]) -> Row {
    let link = match port.link_layer() {
        LinkLayer::Infiniband => "InfiniBand",
        LinkLayer::Ethernet => "Ethernet",
        LinkLayer::Unspecified => "",
    };
    // A port without a cable is no fault, so only the doctor's findings are red.
    let state = match port.state() {
        _ if port.active => badge(Tone::Good, "active"),
        PortState::Unspecified => badge(Tone::Idle, "not active"),
        other => badge(Tone::Idle, &word(other)),
    };
    let counters = port.counters.clone().unwrap_or_default();
    let mut errors: Vec<_> = counters.errors.iter().filter(|(_, count)| **count > 0).collect();
    errors.sort();
    let unless_zero = |value: u32| html! { @if value > 0 { (value) } };
    // Soft-RoCE counts only packets.
    let total = |size: Option<u64>, packets: Option<u64>| {
        html! {
            @if let Some(size) = size { (bytes(size)) }
            @else if let Some(packets) = packets { (number(packets)) " packets" }
        }
    };
    let cells = [
        html! { b { (foreign(&port.name)) } },
        html! {
            (state)
            @for it in found { " " (badge(it.severity().into(), &it.id)) }
            @if !note.is_empty() { span.note { (note) } }
        },
        html! { (link) },
        // A port without a link reports a rate too.
        html! { @if port.rate_mbps > 0 && port.state() != PortState::Down { (f64::from(port.rate_mbps) / 1000.0) " Gb/s" } },
        unless_zero(port.mtu),
        unless_zero(port.lid),
        unless_zero(port.sm_lid),
        total(counters.sent_bytes, counters.sent_packets),
        total(counters.received_bytes, counters.received_packets),
        html! {
            @for (name, count) in &errors { div { span.dim.mono { (name) } " " (number(**count)) } }
            @if errors.is_empty() && !counters.errors.is_empty() { span.dim { "none" } }
        },
    ];
    Row::new(&port.name, cells)
}
