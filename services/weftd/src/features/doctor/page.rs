//! The verdict at the top of the status page.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use maud::html;
use tokio::{
    sync::{Mutex, watch},
    time::timeout,
};
use weft_base::{
    error::Result,
    feature::Feature,
    page::{
        Part, Reader, section,
        verdict::{Verdict, reason},
        widgets::{Tone, foreign},
    },
    text::{brief, counted},
};
use weft_proto::v1::{
    DiagnoseRequest, DiagnoseResponse, Finding, Severity, node_service_client::NodeServiceClient,
};

/// An examination asks the SA and reads every adapter, so all readers share one for this long.
const FRESH: Duration = Duration::from_secs(4);
/// While a slow examination is under way, the last one is shown if it is not older than this.
const MAX_AGE: Duration = Duration::from_secs(20);
/// How long a request waits for an examination, with and without an earlier one to show.
const SHORT_WAIT: Duration = Duration::from_secs(1);
const LONG_WAIT: Duration = Duration::from_secs(4);
/// Any more reasons are folded away.
const MAX_SHOWN: usize = 6;

type Examination = (Instant, Result<DiagnoseResponse, String>);

/// The node is examined only while somebody reads the page. Cheap to clone.
#[derive(Clone, Default)]
struct Examinations {
    last: watch::Sender<Option<Examination>>,
    running: Arc<Mutex<()>>,
}

pub(crate) fn feature() -> Feature {
    let examinations = Examinations::default();
    Feature {
        section: section(move |reader| examinations.clone().read(reader)),
        ..Feature::default()
    }
}

impl Examinations {
    async fn read(self, reader: Reader) -> Result<Part> {
        let is_within =
            |age, it: &Option<Examination>| it.as_ref().is_some_and(|it| it.0.elapsed() < age);
        let mut last = self.last.subscribe();
        if !is_within(FRESH, &last.borrow_and_update()) {
            if let Ok(running) = self.running.try_lock_owned() {
                tokio::spawn(async move {
                    let found = NodeServiceClient::new(reader.api)
                        .diagnose(DiagnoseRequest::default())
                        .await;
                    let found = found.map(|it| it.into_inner()).map_err(|it| it.message().into());
                    self.last.send_replace(Some((Instant::now(), found)));
                    drop(running);
                });
            }
            let wait = if is_within(MAX_AGE, &last.borrow()) { SHORT_WAIT } else { LONG_WAIT };
            let _ = timeout(wait, last.changed()).await;
        }
        let verdict = match last.borrow().as_ref().filter(|it| it.0.elapsed() < MAX_AGE) {
            Some((time, Ok(found))) => verdict(found, time.elapsed()),
            Some((_, Err(why))) => {
                Verdict::new(Tone::Warn, "The doctor has failed", html! { p { (foreign(why)) } })
            }
            None => Verdict::new(Tone::Idle, "The doctor is examining this node", html! {}),
        };
        Ok(Part::new(html! {}, |_| html! {}).with_verdict(verdict))
    }
}

/// The three outcomes are the exit statuses of `weftctl doctor`.
fn headline(findings: &[Finding]) -> (Tone, String) {
    let warnings = findings.iter().filter(|it| it.severity() == Severity::Warning).count() as u64;
    if findings.iter().any(|it| it.severity() == Severity::Error && !it.undecided) {
        (Tone::Bad, "This node is at fault".into())
    } else if findings.iter().any(|it| it.undecided) {
        (Tone::Warn, "The doctor cannot tell whether this node is fit for jobs".into())
    } else if warnings > 0 {
        (Tone::Warn, format!("This node is fit for jobs, with {}", counted(warnings, "warning")))
    } else {
        (Tone::Good, "This node is fit for jobs".into())
    }
}

fn verdict(found: &DiagnoseResponse, age: Duration) -> Verdict {
    let DiagnoseResponse { findings, passed, skipped, .. } = found;
    let serious = findings.iter().take_while(|it| it.severity() != Severity::Info).count();
    let (shown, folded) = findings.split_at(serious.min(MAX_SHOWN));
    let finding = |it: &Finding| {
        let subject = html! { @if !it.subject.is_empty() { b { (foreign(&it.subject)) } } };
        reason(it.severity().into(), &it.id, subject, &it.message, &it.fix)
    };
    let body = html! {
        @for it in shown { (finding(it)) }
        details {
            summary {
                @if !folded.is_empty() { (counted(folded.len() as u64, "other finding")) " · " }
                (counted(passed.len() as u64, "check")) " passed"
                @if !skipped.is_empty() { " · " (skipped.len()) " skipped" }
                " · examined " (brief(Duration::from_secs(age.as_secs()))) " ago"
            }
            @for it in folded { (finding(it)) }
            ul {
                @for it in skipped { li { b { (foreign(&it.subject)) } " skipped: " (foreign(&it.reason)) } }
                @for it in passed { li { b { (foreign(&it.subject)) } " " (foreign(&it.message)) } }
            }
        }
    };
    let (tone, title) = headline(findings);
    Verdict { tone, title, body, findings: findings.as_slice().into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_error_that_is_decided_blames_the_node() {
        let title = |findings: &[(Severity, bool)]| {
            let finding = |&(severity, undecided): &(Severity, bool)| Finding {
                severity: severity.into(),
                undecided,
                ..Finding::default()
            };
            headline(&Vec::from_iter(findings.iter().map(finding))).1
        };
        assert_eq!(title(&[(Severity::Info, false)]), "This node is fit for jobs");
        assert!(title(&[(Severity::Warning, false)]).ends_with("with 1 warning"));
        assert!(title(&[(Severity::Error, true)]).contains("cannot tell"));
        assert!(title(&[(Severity::Error, true), (Severity::Error, false)]).contains("at fault"));
    }
}
