//! The recent retries of one port, or of one set of its queue pairs.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, SystemTime},
};

use super::{elapsed, seconds};

// What a sender counts, on Soft-RoCE, mlx5 and bnxt_re.
const TIMEOUTS: &[&str] =
    &["completer_retry_err", "local_ack_timeout_err", "roce_adp_retrans", "to_retransmits"];
const NOT_READY: &[&str] = &["rcvd_rnr_err", "rnr_nak_retry_err", "rnr_naks_rcvd"];
const OUT_OF_SEQUENCE: &[&str] = &["rcvd_seq_err", "packet_seq_err", "seq_err_naks_rcvd"];
const EXHAUSTED: &[&str] = &[
    "retry_exceeded_err",
    "retry_rnr_exceeded_err",
    "req_transport_retries_exceeded",
    "req_rnr_retries_exceeded",
    "max_retry_exceeded",
];

/// How far the readings of a port and of its queue pairs may be apart.
pub(super) const SKEW: Duration = seconds(3);
/// Retries have ended after this long without one, unless a queue pair is known to wait longer.
const QUIET: Duration = seconds(20);
/// Retries this far apart have one cause, if nothing moved between them. It fits `NCCL_IB_TIMEOUT=22`.
const MAX_PERIOD: Duration = seconds(75);
const MAX_SAMPLES: usize = 64;

/// What happened between two readings.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub(super) time: SystemTime,
    pub(super) timeouts: u64,
    pub(super) not_ready: u64,
    pub(super) out_of_sequence: u64,
    pub(super) exhausted: u64,
    /// How many the jobs have sent.
    pub(super) packets: u64,
    /// A stalled queue pair explains its retries.
    pub(super) is_explained: bool,
}

impl Sample {
    pub(super) fn has_retries(&self) -> bool {
        self.timeouts > 0 || self.not_ready > 0
    }
}

#[derive(Default)]
pub(super) struct Meter {
    totals: Option<[u64; 4]>,
    /// Oldest first.
    pub(super) samples: VecDeque<Sample>,
    /// The first and the last reading of the retries that are going on.
    run: Option<(SystemTime, SystemTime)>,
    /// The longest time between two of them, since anything last moved.
    period: Duration,
    /// Whether about that time has passed between two of them more than once.
    has_repeated: bool,
    packets: u64,
    /// The driver has no counter of timeouts that is known here, or it cannot be read.
    pub(super) is_blind: bool,
    /// When one of its queue pairs was last seen to move.
    pub(super) moved: Option<SystemTime>,
    /// The longest that one of its queue pairs may wait between two retries.
    pub(super) longest_wait: Duration,
    /// When the port was last seen active.
    pub(super) active: Option<SystemTime>,
}

impl Meter {
    /// Says whether any counter has risen.
    pub(super) fn read(&mut self, counters: &BTreeMap<String, u64>, time: SystemTime) -> bool {
        let sum = |names: &[&str]| {
            names
                .iter()
                .filter_map(|&name| counters.get(name))
                .fold(0, |a, &b| u64::saturating_add(a, b))
        };
        self.is_blind = !TIMEOUTS.iter().any(|&name| counters.contains_key(name));
        let totals = [TIMEOUTS, NOT_READY, OUT_OF_SEQUENCE, EXHAUSTED].map(sum);
        let Some(before) = self.totals.replace(totals) else { return false };
        // A counter that has wrapped, or been cleared, loses one reading.
        let rises =
            [0, 1, 2, 3].map(|at| totals[at].saturating_sub(before[at]).min(u32::MAX.into()));
        let ([timeouts, not_ready, out_of_sequence, exhausted], packets) =
            (rises, std::mem::take(&mut self.packets));
        let sample = Sample {
            time,
            timeouts,
            not_ready,
            out_of_sequence,
            exhausted,
            packets,
            is_explained: false,
        };
        if sample.has_retries() {
            let period = self.period_until(time);
            let first = period.and(self.run).map(|(first, _)| first).or(self.retrying_since(time));
            self.run = Some((first.unwrap_or(time), time));
            let is_like = |period: Duration| period.abs_diff(self.period) <= SKEW.max(period / 8);
            self.has_repeated =
                period.is_some_and(|it| is_like(it) || self.has_repeated && it < self.period);
            // The retries of several queue pairs can fall into neighbouring readings.
            self.period = period.map_or(Duration::ZERO, |period| period.max(self.period));
        }
        if self.samples.len() == MAX_SAMPLES {
            // Retries can be further apart than the samples reach.
            let calm = self.samples.iter().take(MAX_SAMPLES / 2).position(|it| !it.has_retries());
            let may_go_on =
                self.retrying_since(time).is_some() || self.period_until(time).is_some();
            self.samples.remove(calm.filter(|_| may_go_on).unwrap_or(0));
        }
        self.samples.push_back(sample);
        rises != [0; 4]
    }

    pub(super) fn count(&mut self, packets: u32, now: SystemTime) {
        (self.packets, self.moved) = (self.packets + u64::from(packets), Some(now));
    }

    /// How long a queue pair may wait between retries, by their period. Where others' traffic is
    /// counted too, two retries may have nothing in common.
    pub(super) fn period(&self, is_shared: bool) -> Duration {
        if is_shared && !self.has_repeated { Duration::ZERO } else { self.period + SKEW }
    }

    fn period_until(&self, now: SystemTime) -> Option<Duration> {
        let (_, last) =
            self.run.filter(|&(_, last)| self.moved.is_none_or(|moved| moved < last))?;
        Some(elapsed(last, now)).filter(|&period| period <= MAX_PERIOD)
    }

    pub(super) fn retrying_since(&self, now: SystemTime) -> Option<SystemTime> {
        self.run
            .filter(|&(_, last)| {
                elapsed(last, now) < QUIET.max(self.longest_wait).max(self.period + SKEW)
            })
            .map(|(first, _)| first)
    }

    /// Whether it has been read for long enough to show that nothing is sent again.
    pub(super) fn is_quiet(&self, now: SystemTime) -> bool {
        self.retrying_since(now).is_none()
            && self.samples.front().is_some_and(|it| elapsed(it.time, now) >= QUIET)
    }

    pub(super) fn after(&self, time: SystemTime) -> impl Iterator<Item = &Sample> + Clone {
        self.samples.iter().filter(move |sample| sample.time > time)
    }
}
