//! The document, its header, and the tiles that sum the node up.

use maud::{DOCTYPE, Markup, PreEscaped, html};
use weft_proto::v1::{ExplainConnectionResponse, ListenerState};

use super::{
    STYLE, View, connections, mesh, node, peers,
    report::Report,
    sa,
    widgets::{Tone, age, dot, foreign, number},
};

const REFRESH_SECONDS: u32 = 5;

/// `chosen` is the connection to show in full, or why it cannot be.
pub(super) fn page(
    report: &Report,
    chosen: Option<Result<ExplainConnectionResponse, String>>,
    view: View,
) -> Markup {
    let node = &report.node;
    let time = humantime::format_rfc3339_seconds(report.time).to_string();
    let toggled = View { paused: !view.paused, ..view }.link();
    let body = html! {
        header {
            h1 { span.brand { "weft" } " " (node.name) }
            p { "weftd " (node.version) " · up " (age(node.start_time, report.time)) }
            p.clock {
                (dot(if view.paused { Tone::Idle } else { Tone::Good }))
                time datetime=(time) { (time.replace('T', " ").replace('Z', " UTC")) }
                a href=(toggled) { @if view.paused { "Resume" } @else { "Pause" } }
            }
        }
        main {
            (tiles(report))
            (connections::section(report, chosen, view))
            (node::ports(report))
            (node::listeners(report))
            (sa::section(report))
            (mesh::section(report))
            (peers::section(report))
        }
        footer {
            "Read-only. " a href="metrics" { "Metrics" } " · " a href="healthz" { "Health" }
            " · " a href="readyz" { "Readiness" }
        }
    };
    document(&format!("{} · weft", node.name), view, body)
}

pub(super) fn unavailable(why: &str) -> Markup {
    let body = html! {
        header { h1 { span.brand { "weft" } } }
        main { p.card.empty { (foreign(why)) ". This page tries again by itself." } }
    };
    document("weft", View::default(), body)
}

fn document(title: &str, view: View, body: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                @if !view.paused { meta http-equiv="refresh" content=(REFRESH_SECONDS); }
                title { (title) }
                link rel="icon" href="data:,";
                style { (PreEscaped(STYLE)) }
            }
            body { (body) }
        }
    }
}

/// A count of things that need attention.
struct Trouble(u32, &'static str);

fn tiles(report: &Report) -> Markup {
    let node = &report.node;
    let ports = node.ports.iter().chain(&node.unopened_ports);
    let down = ports.clone().filter(|port| !port.active).count() as u32;
    let degraded = report.listeners.iter().filter(|it| it.state() == ListenerState::Degraded);
    let messaging = node.messaging.clone().unwrap_or_default();
    let queued = report.sa_ports.iter().map(|port| port.queue_length).sum();
    let unusable = report.sa_ports.iter().filter(|port| !port.problem.is_empty()).count() as u32;
    html! {
        div.tiles {
            (tile("Open connections", node.connection_count, None))
            (tile("Undecided requests", node.pending_request_count, None))
            (tile("RDMA ports", ports.count() as u32, Some(Trouble(down, "not active"))))
            (tile("Listeners", node.listener_count, Some(Trouble(degraded.count() as u32, "degraded"))))
            (tile("Queued for the SA", queued, Some(Trouble(unusable, "cannot ask"))))
            (tile("Peers", messaging.peer_count, Some(Trouble(messaging.lost_peer_count, "lost"))))
        }
    }
}

fn tile(label: &str, count: u32, trouble: Option<Trouble>) -> Markup {
    html! {
        div.card {
            span.label { (label) }
            strong { (number(count)) }
            @if let Some(Trouble(count @ 1.., what)) = trouble {
                " " span.badge.bad { (number(count)) " " (what) }
            }
        }
    }
}
