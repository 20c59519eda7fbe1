//! The document: its header, and the order of its parts.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{
    Reading, SCRIPT, STYLE, View, verdict,
    widgets::{age, foreign, utc},
};

const REFRESH_SECONDS: u32 = 5;

pub(super) fn page(reading: &Reading, bodies: impl Iterator<Item = Markup>, view: &View) -> Markup {
    let Reading { reader, verdict, parts, problems } = reading;
    let (node, troubles) = (&reader.node, parts.iter().flat_map(|part| &part.troubles).collect());
    let body = html! {
        header {
            h1 { span.brand { "weft" } " " (foreign(&node.name)) }
            p { (crate::program()) " " (node.version) " · up " (age(node.start_time, reader.time)) }
            p.clock {
                time { (utc(reader.time)) }
                a #pause href=(view.pause_link()) { @if view.paused { "Resume" } @else { "Pause" } }
            }
        }
        p #notice role="alert" {}
        main {
            (verdict.render())
            @for why in problems { (missing(why)) }
            (verdict::troubles(troubles, view, reader.time))
            div #tiles { @for part in parts { (part.tiles) } }
            @for body in bodies { (body) }
        }
        footer {
            "Read-only. " a href="metrics" { "Metrics" } " · " a href="healthz" { "Health" }
            " · " a href="readyz" { "Readiness" }
        }
    };
    document(&format!("{} · {} · weft", node.name, verdict.title), view.paused, body)
}

pub(super) fn missing(why: &str) -> Markup {
    html! { p.card.missing.warn { "A part of this page is missing: " (foreign(why)) "." } }
}

pub(super) fn unavailable(why: &str) -> Markup {
    let body = html! {
        header { h1 { span.brand { "weft" } } }
        p #notice role="alert" { (foreign(why)) ". This page tries again by itself." }
    };
    document("weft", false, body)
}

fn document(title: &str, paused: bool, body: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (foreign(title)) }
                link rel="icon" href="data:,";
                style { (PreEscaped(STYLE)) }
                script type="module" { (PreEscaped(SCRIPT)) }
                @if !paused { noscript { meta http-equiv="refresh" content=(REFRESH_SECONDS); } }
            }
            body data-program=(crate::program()) data-refresh=(REFRESH_SECONDS) { (body) }
        }
    }
}
