//! The probes from one rail to one peer, until each is answered or lost.

use std::{
    collections::VecDeque,
    iter,
    time::{Duration, Instant},
};

use super::{
    Probing, Results, RoundTrips, Tally,
    host_check::HostCheck,
    sizes::{Passage, SizeSearch},
};
use crate::ud::rail::{Rail, RemoteRail};

/// A path is silent after this many unanswered probes in a row. Fewer may be chance.
const SILENT_RUN: u32 = 4;
/// A loss of 10% fails one trial in a thousand.
const TRIAL_PROBES: u8 = 3;
/// A busy host seldom delays this many answers in a row.
const RECENT_ROUND_TRIPS: usize = 8;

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
    /// Whether the peer says that it is stalled.
    pub is_stalled: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum ProbeState {
    Unknown,
    Missed,
    Arrived,
    /// With the round trip, if it was timed.
    Answered(Option<Duration>),
}

#[derive(Clone, Copy, PartialEq)]
enum Size {
    Small,
    Full(u16),
    /// A step in the search for the size that passes. It counts nowhere.
    Search(u16),
}

impl Size {
    fn padded(self) -> Option<u16> {
        match self {
            Self::Small => None,
            Self::Full(size) | Self::Search(size) => Some(size),
        }
    }
}

struct Probe {
    token: u32,
    sent: Instant,
    /// When it left this node's queue, which is no part of the path's delay.
    left: Instant,
    peer_rail: u32,
    is_trial: bool,
    size: Size,
    state: ProbeState,
}

/// A probe that was answered in time.
pub(super) struct Answered {
    pub peer_rail: u32,
    pub is_trial: bool,
    /// `None` for a long probe, and during a stall.
    pub round_trip: Option<Duration>,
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
    pub sizes: SizeSearch,
    pub host_check: HostCheck,
    /// The latest, the newest last.
    round_trips: VecDeque<Duration>,
    last_token: u32,
    /// The probes without a result, the oldest first. The timeout bounds their number.
    pending: VecDeque<Probe>,
    /// The small probes since the last answer, less those of trials.
    unanswered: u32,
    /// When the first of them was sent.
    pub waiting_since: Option<Instant>,
    has_answers: bool,
}

impl ProbePath {
    /// `seed` keeps its tokens apart from those of earlier probes on the same path.
    pub(super) fn new(local: Rail, remote: RemoteRail, seed: u32) -> Self {
        Self {
            sizes: SizeSearch::new(local.mtu.min(remote.mtu)),
            local,
            remote,
            mode: Mode::Idle,
            host_check: HostCheck::default(),
            search: Search::default(),
            results: Results::default(),
            round_trips: VecDeque::new(),
            last_token: seed,
            pending: VecDeque::new(),
            unanswered: 0,
            waiting_since: None,
            has_answers: false,
        }
    }

    pub(super) fn set_mode(&mut self, mode: Mode, remote: RemoteRail) {
        if remote != self.remote || mode == Mode::Idle {
            self.sizes = SizeSearch::new(self.local.mtu.min(remote.mtu));
            self.round_trips.clear();
            self.host_check = HostCheck::default();
        }
        (self.mode, self.remote, self.search.has_chosen) = (mode, remote, true);
        if mode == Mode::Idle {
            (self.results, self.unanswered, self.waiting_since, self.has_answers) =
                Default::default();
        }
    }

    pub(super) fn begin_trial(&mut self, remote: RemoteRail) {
        self.search.tried |= remote.id.bit();
        self.set_mode(Mode::Trial { left: TRIAL_PROBES }, remote);
    }

    /// Returns the token to send and the size to pad it to, unless the path is idle.
    pub(super) fn next_probe(&mut self, now: Instant) -> Option<(u32, u16)> {
        match &mut self.mode {
            Mode::Idle => return None,
            Mode::Trial { left } => *left = left.checked_sub(1)?,
            Mode::Expected | Mode::Presumed => {}
        }
        let is_trial = !self.is_counted();
        let size = match (!is_trial && self.is_answered()).then(|| self.sizes.next()).flatten() {
            None => Size::Small,
            Some(size) if size == self.sizes.full => Size::Full(size),
            Some(size) => Size::Search(size),
        };
        if !is_trial && size == Size::Small {
            self.unanswered = self.unanswered.saturating_add(1);
            self.waiting_since.get_or_insert(now);
        }
        self.last_token = self.last_token.wrapping_add(1);
        let (token, peer_rail, state) = (self.last_token, self.remote.label, ProbeState::Unknown);
        self.pending.push_back(Probe {
            token,
            sent: now,
            left: now,
            peer_rail,
            is_trial,
            size,
            state,
        });
        Some((token, size.padded().unwrap_or(0)))
    }

    pub(super) fn handle_sent(&mut self, now: Instant, token: u32) {
        if let Some(probe) = self.pending.back_mut().filter(|probe| probe.token == token) {
            probe.left = now;
        }
    }

    /// `None` if the reply is a duplicate, or its probe has been counted as lost. During a stall of
    /// either node, it says nothing of the path's delay or of the probes before it.
    pub(super) fn handle_answer(
        &mut self,
        now: Instant,
        answer: Answer,
        is_stalled: bool,
    ) -> Option<Answered> {
        let index = answer.token.wrapping_sub(self.pending.front()?.token) as usize;
        let probe = self.pending.get_mut(index).filter(|probe| !probe.is_answered())?;
        let Probe { peer_rail, is_trial, size, left, .. } = *probe;
        let round_trip = (size == Size::Small && !is_stalled)
            .then(|| now.saturating_duration_since(left).saturating_sub(answer.delay));
        probe.state = ProbeState::Answered(round_trip);
        (self.unanswered, self.waiting_since, self.has_answers) = (0, None, true);
        if peer_rail == self.remote.label {
            self.note_size(index, is_stalled);
            self.round_trips.extend(round_trip);
            self.round_trips.drain(..self.round_trips.len().saturating_sub(RECENT_ROUND_TRIPS));
        }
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

    /// The next result, of a probe that is answered or was sent before `lost_before`. Results come
    /// in the order of sending. Otherwise answers would be counted sooner than losses.
    pub(super) fn poll_result(
        &mut self,
        lost_before: Option<Instant>,
        stalled_until: Option<Instant>,
    ) -> Option<ProbeResult> {
        let is_over = |probe: &mut Probe| probe.is_answered() || Some(probe.sent) <= lost_before;
        let counts = |probe: &Probe| {
            !matches!(probe.size, Size::Search(_)) && (probe.is_answered() || !probe.is_trial)
        };
        let probe = iter::from_fn(|| self.pending.pop_front_if(is_over)).find(counts)?;
        let mut tally = Tally::default();
        match (probe.size, probe.state) {
            (Size::Small, ProbeState::Answered(time)) => {
                (tally.answered, tally.round_trips) = (1, time.map(RoundTrips::of));
            }
            (_, ProbeState::Answered(_)) => tally.full_size_answered = 1,
            _ if Some(probe.sent) <= stalled_until => tally.stalled = 1,
            (Size::Small, ProbeState::Unknown) => tally.lost_unexplained = 1,
            (Size::Small, ProbeState::Missed) => tally.lost_outbound = 1,
            (Size::Small, ProbeState::Arrived) => tally.lost_returning = 1,
            _ => tally.full_size_lost = 1,
        }
        if tally.answered + tally.lost() > 0 {
            self.results.push(!probe.is_answered());
        }
        Some(ProbeResult { peer_rail: probe.peer_rail, tally })
    }

    /// The shortest of the latest round trips, once there are enough.
    pub(super) fn recent_round_trip(&self) -> Option<Duration> {
        self.round_trips
            .iter()
            .min()
            .copied()
            .filter(|_| self.round_trips.len() == RECENT_ROUND_TRIPS)
    }

    /// `contacted` is when the last dial to the peer began, if the peer answered it.
    pub(super) fn probing(&self, contacted: Option<Instant>) -> Probing {
        let is_since_silence = |time| self.is_silent() && time >= self.waiting_since;
        let host_answers = is_since_silence(contacted);
        let host_answers_on_rail = host_answers && is_since_silence(self.host_check.answered);
        let peer_address = Some(self.remote.address.ip());
        Probing { unanswered: self.unanswered, host_answers, host_answers_on_rail, peer_address }
    }

    /// The longest probe that passes, once that is known.
    pub(super) fn passing_size(&self) -> Option<u16> {
        match self.sizes.passage {
            Passage::Full if !self.is_silent() => Some(self.sizes.full),
            Passage::UpTo(size) if !self.is_silent() => Some(size),
            _ => None,
        }
    }

    pub(super) fn has_black_hole(&self) -> bool {
        matches!(self.sizes.passage, Passage::UpTo(_))
    }

    /// Whether it has waited this long for an answer.
    pub(super) fn has_waited(&self, now: Instant, time: Duration) -> bool {
        self.waiting_since.is_some_and(|since| since + time <= now)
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

    /// Tells the search of the answer to the probe at `index`, and of the gap before it.
    fn note_size(&mut self, index: usize, is_stalled: bool) {
        if let Some(size) = self.pending[index].size.padded() {
            self.sizes.handle_answer(size);
        }
        let mut gap = self.pending.range(..index).rev().take_while(|it| !it.is_answered());
        let Some(last) = gap.next() else { return };
        match last.size.padded() {
            Some(size) if gap.next().is_none() && !is_stalled => self.sizes.handle_miss(size),
            _ => self.sizes.handle_loss(),
        }
    }
}

impl Probe {
    fn is_answered(&self) -> bool {
        matches!(self.state, ProbeState::Answered(_))
    }
}
