//! The ports' section of the status page.

use maud::{Markup, html};
use weft_base::{
    error::ApiError,
    page::{
        Part, Reader,
        widgets::{Tone, badge, bytes, empty, number, section, tile, word},
    },
};
use weft_proto::v1::{LinkLayer, Node, Port, PortState};

pub(super) async fn read(Reader { node, .. }: Reader) -> Result<Part, ApiError> {
    let all = node.ports.iter().chain(&node.unopened_ports);
    let down = all.clone().filter(|port| !port.active).count() as u32;
    Ok(Part::new(tile("RDMA ports", all.count() as u32, Some((down, "not active"))), ports(&node)))
}

fn ports(node: &Node) -> Markup {
    if node.ports.is_empty() && node.unopened_ports.is_empty() {
        let why = node.transports.iter().find(|it| !it.available).map_or("", |it| &it.detail);
        return section("Ports", "", empty(&format!("Everything goes over sockets: {why}.")));
    }
    let body = html! {
        div.card.table { table {
            thead { tr {
                th { "Port" } th { "State" } th.wide { "Link" } th.num { "Rate" } th.num.wide { "MTU" }
                th.num.wide { "LID" } th.num.wide { "SM LID" } th.num.wide { "Sent" }
                th.num.wide { "Received" } th.num.wide { "Errors" }
            } }
            tbody {
                @for it in &node.ports { (port(it, "")) }
                @for it in &node.unopened_ports { (port(it, "weftd cannot open it")) }
            }
        } }
    };
    section("Ports", "", body)
}

fn port(port: &Port, note: &str) -> Markup {
    let link = match port.link_layer() {
        LinkLayer::Infiniband => "InfiniBand",
        LinkLayer::Ethernet => "Ethernet",
        LinkLayer::Unspecified => "",
    };
    let state = match port.state() {
        _ if port.active => badge(Tone::Good, "active"),
        PortState::Unspecified => badge(Tone::Bad, "not active"),
        PortState::Down => badge(Tone::Bad, "down"),
        other => badge(Tone::Warn, &word(other)),
    };
    let counters = port.counters.clone().unwrap_or_default();
    let mut errors: Vec<_> = counters.errors.iter().filter(|(_, count)| **count > 0).collect();
    errors.sort();
    html! {
        tr {
            td.mono { (port.name) }
            td.text { (state) @if !note.is_empty() { span.note { (note) } } }
            td.wide { (link) }
            td.num { @if port.rate_mbps > 0 { (f64::from(port.rate_mbps) / 1000.0) " Gb/s" } }
            @for value in [port.mtu, port.lid, port.sm_lid] { td.num.wide { @if value > 0 { (value) } } }
            @for total in [counters.sent_bytes, counters.received_bytes] {
                td.num.wide { @if let Some(total) = total { (bytes(total)) } }
            }
            td.num.wide {
                @for (name, count) in &errors { div { span.dim.mono { (name) } " " (number(**count)) } }
                @if errors.is_empty() && !counters.errors.is_empty() { span.dim { "none" } }
            }
        }
    }
}
