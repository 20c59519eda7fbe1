//! The widgets that sections share. maud escapes everything spliced into them.

use std::{
    fmt::Debug,
    time::{Duration, SystemTime},
};

use maud::{Markup, html};
use weft_proto::v1::ResourceSource;

use crate::{
    text::{Escaped, brief},
    time::own_time,
};

/// A status colour, as a CSS class. A word always goes with the colour.
#[derive(Clone, Copy, PartialEq)]
pub enum Tone {
    Good,
    Busy,
    Warn,
    Bad,
    Idle,
}

impl Tone {
    fn class(self) -> &'static str {
        match self {
            Self::Good => "good",
            Self::Busy => "busy",
            Self::Warn => "warn",
            Self::Bad => "bad",
            Self::Idle => "idle",
        }
    }
}

pub fn badge(tone: Tone, label: &str) -> Markup {
    html! { span class={ "badge " (tone.class()) } { (label) } }
}

/// Where a listener or a peer comes from, to go under its name.
pub fn source(source: ResourceSource, overridden: &[String]) -> Markup {
    html! {
        span.note {
            @match source {
                ResourceSource::File => "from the file",
                ResourceSource::Learned => "learned",
                _ => "from the API",
            }
            @if !overridden.is_empty() { ", with " (overridden.join(", ")) " overridden" }
        }
    }
}

pub fn dot(tone: Tone) -> Markup {
    html! { span class={ "dot " (tone.class()) } {} }
}

/// Escapes the characters that hide or reorder text, in what a user or a peer wrote.
pub fn foreign(text: &str) -> String {
    Escaped(text).to_string()
}

/// Renders the daemon's own advice, with backticks as code.
pub fn advice(text: &str) -> Markup {
    html! {
        @for (index, part) in text.split('`').enumerate() {
            @if index % 2 == 1 { code { (part) } } @else { (part) }
        }
    }
}

pub fn section(title: &str, note: &str, body: Markup) -> Markup {
    html! {
        section {
            h2 { (title) @if !note.is_empty() { " " small { (note) } } }
            (body)
        }
    }
}

pub fn empty(text: &str) -> Markup {
    html! { p.card.empty { (advice(text)) } }
}

/// The note for a truncated list.
pub fn first_of(shown: usize, total: u32) -> String {
    if shown < total as usize { format!("the first {shown} of {total}") } else { String::new() }
}

/// The lower-case name of a one-word API enum value.
pub fn word(value: impl Debug) -> String {
    format!("{value:?}").to_lowercase()
}

pub fn age(time: Option<pbjson_types::Timestamp>, now: SystemTime) -> String {
    let age = own_time(time).and_then(|time| now.duration_since(time).ok()).unwrap_or_default();
    brief(Duration::from_secs(age.as_secs()))
}

/// Formats a number with thousands separators.
pub fn number(number: impl Into<u64>) -> String {
    match number.into() {
        small @ ..1000 => small.to_string(),
        large => format!("{},{:03}", self::number(large / 1000), large % 1000),
    }
}

pub fn bytes(count: u64) -> String {
    let power = count.checked_ilog(1024).unwrap_or(0);
    match ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"].get((power as usize).wrapping_sub(1)) {
        Some(unit) => format!("{:.1} {unit}", count as f64 / 1024_u64.pow(power) as f64),
        None => format!("{count} B"),
    }
}

/// One figure at the top of the page. `trouble` counts the things that need attention, and says why.
pub fn tile(label: &str, count: u32, trouble: Option<(u32, &str)>) -> Markup {
    html! {
        div.card {
            span.label { (label) }
            strong { (number(count)) }
            @if let Some((count @ 1.., what)) = trouble {
                " " span.badge.bad { (number(count)) " " (what) }
            }
        }
    }
}
