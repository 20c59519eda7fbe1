//! The node's ports and listeners.

use maud::{Markup, html};
use weft_proto::v1::{BindingState, LinkLayer, Listener, ListenerState, Port, PortState};

use super::{
    report::Report,
    widgets::{Tone, badge, bytes, empty, first_of, foreign, number, section, source, word},
};

pub(super) fn ports(report: &Report) -> Markup {
    let node = &report.node;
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

pub(super) fn listeners(report: &Report) -> Markup {
    if report.listeners.is_empty() {
        return section("Listeners", "", empty("None. `weftctl listener create` opens one."));
    }
    let body = html! {
        div.card.table { table {
            thead { tr {
                th { "Name" } th { "State" } th.wide { "Address" } th.wide { "Bound on" } th { "Policy" }
                th.num.wide { "Waiting" } th.num.wide { "Accepted" } th.num.wide { "Rejected" }
            } }
            tbody { @for it in &report.listeners { (listener(it)) } }
        } }
    };
    section("Listeners", &first_of(report.listeners.len(), report.node.listener_count), body)
}

fn listener(listener: &Listener) -> Markup {
    let counters = listener.counters.unwrap_or_default();
    let tone = if listener.state() == ListenerState::Degraded { Tone::Bad } else { Tone::Good };
    let with = |state| listener.bindings.iter().filter(move |binding| binding.state() == state);
    let bound: Vec<_> =
        with(BindingState::Bound).map(|binding| word(binding.transport())).collect();
    html! {
        tr {
            td { b { (listener.name) } (source(listener.source(), &listener.overridden_fields)) span.note.narrow.mono { (listener.address) } }
            td.text {
                (badge(tone, &word(listener.state())))
                @for lost in with(BindingState::Lost) {
                    span.note { (word(lost.transport())) ": " (foreign(&lost.detail)) }
                }
            }
            td.mono.wide {
                (listener.address)
                @if let Some(it) = &listener.interface { span.note { "port " (it.port) " of " (it.name) } }
            }
            td.wide { (bound.join(", ")) }
            td.text {
                (word(listener.policy()))
                @if !listener.reject_reason.is_empty() {
                    span.note { "“" (foreign(&listener.reject_reason)) "”" }
                }
            }
            td.num.wide { (number(counters.pending)) }
            td.num.wide { (number(counters.accepted)) }
            td.num.wide { (number(counters.rejected)) }
        }
    }
}
