//! The widgets that sections share. maud escapes everything spliced into them.

use std::{
    fmt::Debug,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use maud::{Markup, html};
use weft_proto::v1::{ResourceSource, Severity};

use crate::{
    text::{Escaped, brief},
    time::{own_time, timestamp},
};

const END_OF_9999: Duration = Duration::from_secs(253_402_300_799);

/// A status colour, as a CSS class. A word always goes with the colour.
#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Tone {
    Good,
    Busy,
    Warn,
    Bad,
    Idle,
}

impl From<Severity> for Tone {
    fn from(severity: Severity) -> Self {
        match severity {
            Severity::Error => Self::Bad,
            Severity::Warning => Self::Warn,
            _ => Self::Idle,
        }
    }
}

pub fn badge(tone: Tone, label: &str) -> Markup {
    html! { span class={ "badge " (tone) } { (foreign(label)) } }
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
    html! { span class={ "dot " (tone) } {} }
}

/// Escapes the characters that hide or reorder text, in what a user or a peer wrote.
pub fn foreign(text: &str) -> String {
    Escaped(text).to_string()
}

/// Renders advice, with backticks as code. It may quote a job's name.
pub fn advice(text: &str) -> Markup {
    html! {
        @for (index, part) in text.split('`').enumerate() {
            @if index % 2 == 1 { code { (foreign(part)) } } @else { (foreign(part)) }
        }
    }
}

pub fn section(id: &str, title: &str, note: &str, body: Markup) -> Markup {
    html! {
        section id=(id) {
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
    let note = format!("the first {} of {}", number(shown as u64), number(total));
    if shown < total as usize { note } else { String::new() }
}

/// The lower-case name of a one-word API enum value.
pub fn word(value: impl Debug) -> String {
    format!("{value:?}").to_lowercase()
}

pub fn age(time: Option<pbjson_types::Timestamp>, now: SystemTime) -> String {
    let age = own_time(time).and_then(|time| now.duration_since(time).ok()).unwrap_or_default();
    brief(Duration::from_secs(age.as_secs()))
}

/// Such as "5s ago", with the time itself as a tooltip. Nothing if the time is unset.
pub fn ago(time: Option<pbjson_types::Timestamp>, now: SystemTime) -> Markup {
    html! { @if let Some(own) = own_time(time) { time title=(utc(own)) { (age(time, now)) " ago" } } }
}

/// Such as "12:00:05 UTC, in 5s". Nothing if the time is unset.
pub fn until(time: Option<pbjson_types::Timestamp>, now: SystemTime) -> Markup {
    let Some(time) = own_time(time) else { return html! {} };
    let (full, left) = (utc(time), age(Some(timestamp(now)), time));
    html! { time title=(full) { (full.split_once(' ').map_or("", |it| it.1)) ", in " (left) } }
}

pub(super) fn utc(time: SystemTime) -> String {
    // A peer's clock can give a time that humantime refuses to format.
    let time = time.clamp(UNIX_EPOCH, UNIX_EPOCH + END_OF_9999);
    humantime::format_rfc3339_seconds(time).to_string().replace('T', " ").replace('Z', " UTC")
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
