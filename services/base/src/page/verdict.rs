//! What comes first on the page: the verdict, and what is in trouble.

use std::{cmp::Reverse, sync::Arc, time::SystemTime};

use maud::{Markup, html};
use pbjson_types::Timestamp;
use weft_client::text::subject;
use weft_proto::v1::{Certainty, Diagnosis, Finding};

use super::{
    View,
    widgets::{Tone, advice, ago, badge, foreign, section},
};
use crate::time::own_time;

/// The most of one kind.
pub const MAX_TROUBLES: usize = 3;

/// The answer to "is it well, and if not, why?".
pub struct Verdict {
    pub tone: Tone,
    pub title: String,
    pub body: Markup,
    pub findings: Arc<[Finding]>,
}

impl Verdict {
    pub fn new(tone: Tone, title: impl Into<String>, body: Markup) -> Self {
        Self { tone, title: title.into(), body, findings: Arc::default() }
    }

    pub(super) fn render(&self) -> Markup {
        html! {
            section #verdict class={ "card " (self.tone) } { h2 { (foreign(&self.title)) } (self.body) }
        }
    }
}

/// A job, a peer, a listener or a connection that is in trouble. The node may be well all the same.
pub struct Trouble {
    /// When it happened, if that is known.
    pub time: Option<Timestamp>,
    /// Such as "job stalled".
    pub what: &'static str,
    pub name: String,
    pub why: String,
    /// The parameter and the value that show more of it.
    pub link: (&'static str, String),
}

/// The latest comes first.
pub(super) fn troubles(mut all: Vec<&Trouble>, view: &View, now: SystemTime) -> Markup {
    if all.is_empty() {
        return html! {};
    }
    all.sort_by_key(|it| Reverse(own_time(it.time)));
    let list = html! {
        ul.card.troubles { @for Trouble { time, what, name, why, link } in all {
            li data-key={ (link.0) " " (link.1) " " (name) } {
                span { (badge(Tone::Bad, what)) }
                p { a href=(view.link(link.0, &link.1)) { b { (foreign(name)) } } " " (foreign(why)) }
                span.dim.num { (ago(*time, now)) }
            }
        } }
    };
    section("trouble", "In trouble", "the latest of each kind", list)
}

/// One reason for a verdict. `heading` follows the id.
pub fn reason(tone: Tone, id: &str, heading: Markup, text: &str, next: &str) -> Markup {
    html! {
        div.reason {
            span { (badge(tone, id)) }
            div {
                p { (heading) " " (foreign(text)) }
                @if !next.is_empty() { p.dim { "Next: " (advice(next)) } }
            }
        }
    }
}

/// A diagnosis in full, with its evidence.
pub fn diagnosis(tone: Tone, diagnosis: &Diagnosis, now: SystemTime) -> Markup {
    let about = diagnosis.subject.as_ref().map(subject).unwrap_or_default();
    html! {
        p {
            (badge(tone, &diagnosis.id)) " " b { (foreign(&about)) }
            @if diagnosis.certainty() == Certainty::Inferred { span.dim { " (inferred)" } }
        }
        p { (foreign(&diagnosis.summary)) }
        ul.evidence { @for it in &diagnosis.evidence {
            li {
                @if !it.node.is_empty() { b { (foreign(&it.node)) } " " }
                (foreign(&it.fact)) " " span.dim { (ago(it.time, now)) }
            }
        } }
        @if !diagnosis.possible_causes.is_empty() {
            p { "Possible causes: " (foreign(&diagnosis.possible_causes.join(", "))) "." }
        }
        @if !diagnosis.next_step.is_empty() { p.next { b { "Next: " } (advice(&diagnosis.next_step)) } }
    }
}
