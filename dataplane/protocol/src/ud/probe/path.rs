//! The probes from one rail to one peer, until each is answered or lost.

use std::{
    collections::VecDeque,
    iter,
    time::{Duration, Instant},
};

use super::{RoundTrips, Tally, verdict::Results};
use crate::ud::rail::{Rail, RemoteRail};

/// A path is silent after this many unanswered probes in a row. Fewer may be chance.
const SILENT_RUN: u32 = 4;
/// A loss of 10% fails one trial in a thousand.
const TRIAL_PROBES: u8 = 3;

/// Why a path is probed, which decides whether its lost probes count.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    /// It sends nothing.
    Idle,
    /// It looks for an answer with `left` more probes, whose loss does not count.
    Trial { left: u8 },
    /// The two ports have reached each other, or the settings say that they do.
    Expected,
    /// The local rail reaches nothing, and ought to.
    Presumed,
}

/// What a path has tried in the current turn.
#[derive(Default)]
pub(super) struct Search {
    /// The set of the peer's rails that have had a trial.
    pub tried: u32,
    pub likely_trials: u8,
    pub has_explored: bool,
    pub has_chosen: bool,
}

/// The reply to a probe.
#[derive(Clone, Copy)]
pub(in crate::ud) struct Answer {
    pub token: u32,
    /// How long it waited at the peer.
    pub delay: Duration,
    /// Bit `n` is set if the probe `n` before this one arrived.
    pub heard: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum ProbeState {
    Unknown,
    Missed,
    Arrived,
    Answered(Duration),
}

struct Probe {
    token: u32,
    sent: Instant,
    peer_rail: u32,
    is_trial: bool,
    state: ProbeState,
}

/// A probe that was answered in time.
pub(super) struct Answered {
    pub peer_rail: u32,
    pub is_trial: bool,
    pub round_trip: Duration,
}

/// How one probe ended.
pub(super) struct ProbeResult {
    pub peer_rail: u32,
    pub tally: Tally,
}

pub(super) struct ProbePath {
    pub local: Rail,
    pub remote: RemoteRail,
    pub mode: Mode,
    pub search: Search,
    pub results: Results,
    last_token: u32,
    /// The probes without a result, the oldest first. The timeout bounds their number.
    pending: VecDeque<Probe>,
    /// The probes since the last answer, less those of trials.
    unanswered: u32,
    has_answers: bool,
}

impl ProbePath {
    /// `seed` keeps its tokens apart from those of earlier probes on the same path.
    pub(super) fn new(local: Rail, remote: RemoteRail, seed: u32) -> Self {
        let (search, results, pending, unanswered, has_answers) = Default::default();
        let (mode, last_token) = (Mode::Idle, seed);
        Self { local, remote, mode, search, results, last_token, pending, unanswered, has_answers }
    }

    pub(super) fn set_mode(&mut self, mode: Mode, remote: RemoteRail) {
        (self.mode, self.remote, self.search.has_chosen) = (mode, remote, true);
        if mode == Mode::Idle {
            (self.results, self.unanswered, self.has_answers) = Default::default();
        }
    }

    pub(super) fn begin_trial(&mut self, remote: RemoteRail) {
        self.search.tried |= remote.id.bit();
        self.set_mode(Mode::Trial { left: TRIAL_PROBES }, remote);
    }

    /// Returns the token to send, unless the path is idle.
    pub(super) fn next_probe(&mut self, now: Instant) -> Option<u32> {
        match &mut self.mode {
            Mode::Idle => return None,
            Mode::Trial { left } => *left = left.checked_sub(1)?,
            Mode::Expected | Mode::Presumed => self.unanswered = self.unanswered.saturating_add(1),
        }
        self.last_token = self.last_token.wrapping_add(1);
        let (token, peer_rail, is_trial) = (self.last_token, self.remote.label, !self.is_counted());
        let state = ProbeState::Unknown;
        self.pending.push_back(Probe { token, sent: now, peer_rail, is_trial, state });
        Some(token)
    }

    /// `None` if the reply is a duplicate, or its probe has been counted as lost.
    pub(super) fn handle_answer(&mut self, now: Instant, answer: Answer) -> Option<Answered> {
        let index = answer.token.wrapping_sub(self.pending.front()?.token) as usize;
        let probe = self.pending.get_mut(index).filter(|probe| !probe.is_answered())?;
        let round_trip = now.saturating_duration_since(probe.sent).saturating_sub(answer.delay);
        probe.state = ProbeState::Answered(round_trip);
        let Probe { peer_rail, is_trial, .. } = *probe;
        (self.unanswered, self.has_answers) = (0, true);
        for (bit, earlier) in (1..u64::BITS).zip(self.pending.range_mut(..index).rev()) {
            earlier.state = match earlier.state {
                ProbeState::Unknown | ProbeState::Missed if answer.heard >> bit & 1 == 1 => {
                    ProbeState::Arrived
                }
                ProbeState::Unknown => ProbeState::Missed,
                settled => settled,
            };
        }
        Some(Answered { peer_rail, is_trial, round_trip })
    }

    /// Results come in the order of sending. Otherwise answers would be counted sooner than losses.
    pub(super) fn poll_result(&mut self, now: Instant, timeout: Duration) -> Option<ProbeResult> {
        let is_over = |probe: &mut Probe| probe.is_answered() || probe.sent + timeout <= now;
        let mut ended = iter::from_fn(|| self.pending.pop_front_if(is_over));
        let probe = ended.find(|probe| probe.is_answered() || !probe.is_trial)?;
        self.results.push(!probe.is_answered());
        let Probe { peer_rail, state, .. } = probe;
        let mut tally = Tally::default();
        match state {
            ProbeState::Unknown => tally.lost_unexplained = 1,
            ProbeState::Missed => tally.lost_outbound = 1,
            ProbeState::Arrived => tally.lost_returning = 1,
            ProbeState::Answered(time) => {
                tally.answered = 1;
                tally.round_trips = Some(RoundTrips { least: time, most: time, total: time });
            }
        }
        Some(ProbeResult { peer_rail, tally })
    }

    /// Whether the loss of its probes counts.
    pub(super) fn is_counted(&self) -> bool {
        matches!(self.mode, Mode::Expected | Mode::Presumed)
    }

    pub(super) fn is_silent(&self) -> bool {
        self.unanswered >= SILENT_RUN
    }

    pub(super) fn is_answered(&self) -> bool {
        self.has_answers && !self.is_silent()
    }

    pub(super) fn is_settled(&self) -> bool {
        self.pending.is_empty()
    }
}

impl Probe {
    fn is_answered(&self) -> bool {
        matches!(self.state, ProbeState::Answered(_))
    }
}
