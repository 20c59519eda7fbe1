//! A session's deadlines. An idle session has none.

use std::time::{Duration, Instant};

use super::{Control, MAX_CONTROLS, Session};
use crate::ud::{
    Event, Failure,
    frame::Frame,
    outbox::{Acknowledged, Outbox},
    rail::RailPair,
    shared::Shared,
};

/// A route is probed after this long without progress. A busy host's delays are shorter.
const SILENCE: Duration = Duration::from_millis(500);
/// The same for the direct stream, under which TCP has retries of its own.
const STREAM_SILENCE: Duration = Duration::from_secs(5);
/// While a message waits for the peer, the peer is tested this often.
const KEEPALIVE: Duration = Duration::from_secs(1);
/// After this long without use, a session stops probing and frees its buffers.
const LINGER: Duration = Duration::from_secs(10);

pub(super) struct Timers {
    pub last_heard: Instant,
    pub ack_is_due: bool,
    /// The session ends at this time if the peer still holds inbox room or out-of-order bytes, and
    /// sends nothing.
    pub stall: Option<Instant>,
    /// Since when bytes have waited for an acknowledgement, and none has come.
    waiting_since: Option<Instant>,
    silence: Option<Instant>,
    last_used: Option<Instant>,
}

impl Timers {
    pub(super) fn new(now: Instant) -> Self {
        let (ack_is_due, stall, waiting_since, silence) = Default::default();
        Self { last_heard: now, ack_is_due, stall, waiting_since, silence, last_used: Some(now) }
    }

    pub(super) fn handle_progress(&mut self) {
        (self.waiting_since, self.silence) = (None, None);
    }

    pub(super) fn restart_silence(&mut self) {
        self.silence = None;
    }
}

impl Session {
    pub(in crate::ud) fn note_activity(&mut self, now: Instant) {
        self.timers.last_used = Some(now);
    }

    pub(in crate::ud) fn is_idle(&self) -> bool {
        self.timers.last_used.is_none()
    }

    pub(in crate::ud) fn acknowledged(&self, now: Instant) -> Acknowledged {
        let timeout = (4 * self.sender.round_trip.timeout()).min(SILENCE);
        match self.timers.waiting_since {
            None => Acknowledged::All,
            Some(since) if now < since + timeout => Acknowledged::Lately,
            Some(_) => Acknowledged::NotLately,
        }
    }

    /// Starts and stops timers after any change, and returns the next deadline.
    pub(in crate::ud) fn arm(
        &mut self,
        now: Instant,
        shared: &Shared,
        outbox: &Outbox,
    ) -> Option<Instant> {
        let resend = self.sender.poll_timeout(self.is_urgent(outbox));
        let (keepalive, timers) = (self.keepalive_time(outbox), &mut self.timers);
        if self.sender.unacknowledged() > 0 {
            let least = if self.route == RailPair::STREAM { STREAM_SILENCE } else { SILENCE };
            timers.waiting_since.get_or_insert(now);
            timers
                .silence
                .get_or_insert_with(|| now + least.max(4 * self.sender.round_trip.timeout()));
        }
        // Later than the sender's own timeout, which gives the better diagnosis.
        let stall = || timers.stall.unwrap_or(now + 2 * shared.config.peer_timeout);
        timers.stall = (self.intake.expects_data() || self.receiver.has_gaps()).then(stall);
        timers.ack_is_due = self.receiver.ack_time().is_some_and(|time| time <= now);
        [
            resend,
            self.receiver.ack_time().filter(|_| !timers.ack_is_due),
            self.routes.poll_timeout().filter(|_| timers.last_used.is_some()),
            timers.waiting_since.map(|since| since + shared.config.peer_timeout),
            timers.last_used.map(|used| used + LINGER),
            timers.silence,
            timers.stall,
            keepalive,
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// An error ends the session. True asks for its stream to be closed and dialled again.
    pub(in crate::ud) fn handle_timeout(
        &mut self,
        now: Instant,
        shared: &mut Shared,
        outbox: &mut Outbox,
    ) -> Result<bool, Failure> {
        let has_passed = |time: Option<Instant>| time.is_some_and(|time| time <= now);
        let timeout = shared.config.peer_timeout;
        if has_passed(self.timers.waiting_since.map(|since| since + timeout)) {
            return Err(Failure::Silent(timeout));
        }
        if has_passed(self.timers.stall) {
            return Err(Failure::Violation("it stopped in the middle of a message"));
        }
        shared.counters.timeouts +=
            u64::from(self.sender.handle_timeout(now, self.is_urgent(outbox)));
        if has_passed(self.keepalive_time(outbox)) {
            self.sender.send_buffer.push_frame(Frame::Keepalive);
        }
        let is_silent = self.timers.silence.take_if(|time| *time <= now).is_some();
        if is_silent && self.routes.handle_silence(now) {
            let (rail, address) = (self.route.local, self.routes.address(self.route.remote));
            shared.events.extend(address.map(|address| Event::Silent { rail, address }));
        }
        let redial = is_silent && self.route == RailPair::STREAM;
        if !self.is_idle() {
            self.probe(now, shared);
        }
        if self.timers.last_used.take_if(|used| *used + LINGER <= now).is_some() {
            self.sender.shrink();
            self.receiver.shrink();
            self.intake.shrink();
            self.controls.shrink_to_fit();
            outbox.shrink();
        }
        Ok(redial)
    }

    fn is_urgent(&self, outbox: &Outbox) -> bool {
        !outbox.is_empty() || self.intake.expects_data()
    }

    fn keepalive_time(&self, outbox: &Outbox) -> Option<Instant> {
        let is_waiting = !outbox.is_empty() || !self.intake.is_empty() || self.receiver.has_gaps();
        let is_quiet = self.sender.unacknowledged() == 0 && !outbox.can_write();
        (is_waiting && is_quiet).then(|| self.timers.last_heard + KEEPALIVE)
    }

    fn probe(&mut self, now: Instant, shared: &mut Shared) {
        let probing = (2 * self.sender.round_trip.timeout(), self.stream_is_open);
        self.routes.handle_timeout(now, probing, |route, token, size| {
            // A rail that the caller has stopped draining must not crowd out the others.
            self.controls.retain(|&(other, control)| {
                other != route || !matches!(control, Control::Ping { size: old, .. } if old == size)
            });
            if self.controls.len() < MAX_CONTROLS {
                self.controls.push_back((route, Control::Ping { token, size }));
            }
        });
        self.follow_route(now, shared);
    }
}
