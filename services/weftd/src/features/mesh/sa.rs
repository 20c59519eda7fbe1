//! Whether each port's subnet administrator answers, from the counts of its queries.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use weft::messaging::RailName;

#[derive(Default)]
pub(super) struct SaAnswers(BTreeMap<RailName, Port>);

#[derive(Default)]
struct Port {
    /// Queries that were answered, and that timed out.
    counts: [u64; 2],
    answered: Option<Instant>,
    /// When queries last timed out with none answered beside them.
    silent: Option<Instant>,
}

impl SaAnswers {
    pub(super) fn update(&mut self, ports: Vec<(RailName, [u64; 2])>, now: Instant) {
        let mut known = std::mem::take(&mut self.0);
        for (name, counts) in ports {
            let mut port = known.remove(&name).unwrap_or_default();
            if counts[0] > port.counts[0] {
                port.answered = Some(now);
            } else if counts[1] > port.counts[1] {
                port.silent = Some(now);
            }
            self.0.insert(name, Port { counts, ..port });
        }
    }

    /// A silence counts for as long as the probes that it cost.
    pub(super) fn of(&self, rail: &RailName, window: Duration, now: Instant) -> Option<bool> {
        let is_recent = |time: Option<Instant>| time.is_some_and(|time| now - time <= window);
        let Port { answered, silent, .. } = *self.0.get(rail)?;
        (is_recent(answered) || is_recent(silent)).then_some(!is_recent(silent))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silence_outlasts_the_sas_return_by_a_window_and_a_busy_sa_is_not_silent() {
        let (mut answers, start) = (SaAnswers::default(), Instant::now());
        let rail = RailName::Verbs("mlx5_0:1".parse().unwrap());
        let steps =
            [(0, [0, 0]), (2, [9, 3]), (4, [9, 4]), (6, [20, 4]), (65, [20, 4]), (67, [20, 4])];
        let seen = steps.map(|(second, counts)| {
            let now = start + Duration::from_secs(second);
            answers.update(vec![(rail.clone(), counts)], now);
            answers.of(&rail, Duration::from_mins(1), now)
        });
        assert_eq!(seen, [None, Some(true), Some(false), Some(false), Some(true), None]);
    }
}
