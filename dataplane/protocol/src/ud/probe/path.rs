//! The probes from one rail to one peer, until each is answered or lost.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{RoundTrips, Tally};
use crate::ud::rail::{Rail, RemoteRail};

/// A path is silent after this many unanswered probes in a row. Fewer may be chance.
const SILENT_RUN: u32 = 4;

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
    state: ProbeState,
}

/// How one probe ended.
pub(super) struct ProbeResult {
    pub peer_rail: u32,
    pub tally: Tally,
}

pub(super) struct ProbePath {
    pub local: Rail,
    pub remote: RemoteRail,
    last_token: u32,
    /// The probes without a result, the oldest first. The timeout bounds their number.
    pending: VecDeque<Probe>,
    /// The probes since the last answer.
    unanswered: u32,
    has_answers: bool,
}

impl ProbePath {
    /// `seed` keeps its tokens apart from those of earlier probes on the same path.
    pub(super) fn new(local: Rail, remote: RemoteRail, seed: u32) -> Self {
        let pending = VecDeque::new();
        Self { local, remote, last_token: seed, pending, unanswered: 0, has_answers: false }
    }

    /// Returns the token to send.
    pub(super) fn next_probe(&mut self, now: Instant) -> u32 {
        let (token, peer_rail) = (self.last_token.wrapping_add(1), self.remote.label);
        self.pending.push_back(Probe { token, sent: now, peer_rail, state: ProbeState::Unknown });
        (self.last_token, self.unanswered) = (token, self.unanswered.saturating_add(1));
        token
    }

    /// Returns the round trip, unless the reply is a duplicate or its probe has been counted as
    /// lost.
    pub(super) fn handle_answer(&mut self, now: Instant, answer: Answer) -> Option<Duration> {
        let index = answer.token.wrapping_sub(self.pending.front()?.token) as usize;
        let probe = self.pending.get_mut(index).filter(|probe| !probe.is_answered())?;
        let round_trip = now.saturating_duration_since(probe.sent).saturating_sub(answer.delay);
        probe.state = ProbeState::Answered(round_trip);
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
        Some(round_trip)
    }

    /// Results come in the order of sending. Otherwise answers would be counted sooner than losses.
    pub(super) fn poll_result(&mut self, now: Instant, timeout: Duration) -> Option<ProbeResult> {
        let is_over = |probe: &mut Probe| probe.is_answered() || probe.sent + timeout <= now;
        let Probe { peer_rail, state, .. } = self.pending.pop_front_if(is_over)?;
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
