//! Rate-limits each kind of event, and counts the skipped ones.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::Severity;

/// Enough to sample a flood, at one line a second on average.
///
/// Limit (Events and logs): Events of one kind in 10 s.
/// Past it: The event `events.skipped` counts the rest. Changes to listeners, peers and settings,
/// and an operator's rejects, are always recorded.
const EVENTS_PER_WINDOW: u32 = 10;
pub(super) const WINDOW: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Limiter {
    windows: BTreeMap<&'static str, Window>,
    summaries: BTreeMap<&'static str, Summary>,
}

struct Window {
    end: Instant,
    admitted: u32,
}

/// The events of one kind that were skipped.
#[derive(Debug, PartialEq)]
pub(super) struct Summary {
    pub(super) kind: &'static str,
    pub(super) count: u64,
    /// The highest severity of the skipped events.
    pub(super) severity: Severity,
    due: Instant,
}

impl Limiter {
    /// Whether one more event of `kind` may be recorded.
    pub(super) fn admit(&mut self, kind: &'static str, now: Instant) -> bool {
        let window = self.window(kind, now);
        window.admitted = window.admitted.saturating_add(1);
        window.admitted <= EVENTS_PER_WINDOW
    }

    /// Counts an event that was not recorded. Returns the count in its summary.
    pub(super) fn skip(&mut self, kind: &'static str, severity: Severity, now: Instant) -> u64 {
        let due = self.window(kind, now).end;
        let summary =
            self.summaries.entry(kind).or_insert(Summary { kind, count: 0, severity, due });
        summary.count += 1;
        summary.severity = summary.severity.max(severity);
        summary.count
    }

    pub(super) fn next_summary(&self) -> Option<Instant> {
        self.summaries.values().map(|summary| summary.due).min()
    }

    pub(super) fn take_summaries(&mut self, now: Instant) -> Vec<Summary> {
        let due = self.summaries.extract_if(.., |_, summary| summary.due <= now);
        due.map(|(_, summary)| summary).collect()
    }

    fn window(&mut self, kind: &'static str, now: Instant) -> &mut Window {
        let window = self.windows.entry(kind).or_insert(Window { end: now, admitted: 0 });
        if window.end <= now {
            *window = Window { end: now + WINDOW, admitted: 0 };
        }
        window
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flooding_kind_is_summarised_once_when_its_window_ends() {
        let (mut limiter, start) = (Limiter::default(), Instant::now());
        assert_eq!((0..12).filter(|_| limiter.admit("a", start)).count(), 10);
        assert!(limiter.admit("b", start));
        assert_eq!(limiter.next_summary(), None);

        limiter.skip("a", Severity::Error, start);
        limiter.skip("a", Severity::Info, start + WINDOW / 2);
        let due = start + WINDOW;
        assert_eq!(limiter.next_summary(), Some(due));
        assert_eq!(limiter.take_summaries(start + WINDOW / 2), []);
        assert!(limiter.admit("a", due));
        let summary = Summary { kind: "a", count: 2, severity: Severity::Error, due };
        assert_eq!(limiter.take_summaries(due), [summary]);
        assert_eq!(limiter.next_summary(), None);
    }
}
