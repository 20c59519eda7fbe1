//! The document, its header, and the summary tiles.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{
    Reader, STYLE, View,
    widgets::{Tone, age, dot, foreign},
};

const REFRESH_SECONDS: u32 = 5;

pub(super) fn page<'a>(
    reader: &Reader,
    tiles: impl Iterator<Item = &'a Markup>,
    sections: &[Markup],
    view: View,
) -> Markup {
    let node = &reader.node;
    let time = humantime::format_rfc3339_seconds(reader.time).to_string();
    let toggled = View { paused: !view.paused, ..view }.link();
    let body = html! {
        header {
            h1 { span.brand { "weft" } " " (node.name) }
            p { (crate::program()) " " (node.version) " · up " (age(node.start_time, reader.time)) }
            p.clock {
                (dot(if view.paused { Tone::Idle } else { Tone::Good }))
                time datetime=(time) { (time.replace('T', " ").replace('Z', " UTC")) }
                a href=(toggled) { @if view.paused { "Resume" } @else { "Pause" } }
            }
        }
        main {
            div.tiles { @for tile in tiles { (tile) } }
            @for section in sections { (section) }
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
