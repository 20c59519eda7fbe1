//! The pings that callers have asked for, to one peer.

use std::time::{Duration, Instant};

use super::{
    Event, Failure, PingId, Pong, Stall,
    frame::Frame,
    rail::{Rail, RailId},
    routes::PROBE_TOKEN,
    session::{Control, Session},
    shared::Shared,
};

/// For each rail, so that a dead one does not keep the others from being tested.
///
/// Limit (Messaging): Unanswered pings per peer and rail.
/// Past it: `QUEUE_FULL`
const MAX_PINGS: usize = 64;
/// A longer wait between tries would leave too few in a usual timeout.
const MAX_WAIT: Duration = Duration::from_millis(500);

struct Ping {
    id: PingId,
    rail: Option<RailId>,
    probe: bool,
    size: u16,
    deadline: Instant,
    attempts: u32,
    /// The token and time of the last try. Each try has a new token, so that the right one is
    /// timed.
    sent: Option<(u32, Instant)>,
    /// `None` once a probe has been sent, because it is not retried.
    next_try: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Pings {
    waiting: Vec<Ping>,
    last_token: u32,
}

impl Pings {
    pub(super) fn len(&self) -> usize {
        self.waiting.len()
    }

    pub(super) fn has_room(&self, rail: Option<RailId>) -> bool {
        self.waiting.iter().filter(|ping| ping.rail == rail).count() < MAX_PINGS
    }

    pub(super) fn push(
        &mut self,
        now: Instant,
        id: PingId,
        (rail, probe, size): (Option<RailId>, bool, u16),
        deadline: Instant,
    ) {
        let ping =
            Ping { id, rail, probe, size, deadline, attempts: 0, sent: None, next_try: Some(now) };
        self.waiting.push(ping);
    }

    pub(super) fn poll_timeout(&self, has_session: bool) -> Option<Instant> {
        let times = |ping: &Ping| [Some(ping.deadline), ping.next_try.filter(|_| has_session)];
        self.waiting.iter().flat_map(times).flatten().min()
    }

    /// Fails the pings that have timed out, and sends those that are due.
    pub(super) fn advance(
        &mut self,
        now: Instant,
        shared: &mut Shared,
        session: Option<&mut Session>,
    ) {
        let stall = if session.is_some() { Stall::NoAnswer } else { Stall::NoContact };
        self.end(shared, |ping| (ping.deadline <= now).then_some(Err(Failure::TimedOut(stall))));
        let Some(session) = session else { return };
        let has_path = |rail: &&Rail| session.routes.over(rail).is_some();
        let usable = shared.rails.iter().filter(has_path).fold(0, |set, rail| set | rail.id.bit());
        self.end(shared, |ping| (usable & ping.rail?.bit() == 0).then_some(Err(Failure::NoPath)));
        for ping in
            self.waiting.iter_mut().filter(|ping| ping.next_try.is_some_and(|time| time <= now))
        {
            let pinned = ping.rail.and_then(|rail| session.routes.over(shared.rail(rail)?));
            self.last_token = (self.last_token + 1) % PROBE_TOKEN;
            let token = self.last_token;
            let route = pinned.unwrap_or(session.routes.current());
            let size = ping.size.min(session.routes.negotiated_mtu(route));
            session.push_control(route, Control::Ping { token, size });
            session.note_activity(now);
            // Only unacknowledged bytes make a session look for another route, or for a restart.
            if ping.attempts > 0 && session.sender.unacknowledged() == 0 {
                session.sender.send_buffer.push_frame(Frame::Keepalive);
            }
            let least = session.sender.round_trip.timeout();
            let wait = least.saturating_mul(2 << ping.attempts.min(16)).min(MAX_WAIT).max(least);
            (ping.attempts, ping.sent) = (ping.attempts + 1, Some((token, now)));
            ping.next_try = (!ping.probe).then_some(now + wait);
        }
    }

    pub(super) fn handle_pong(
        &mut self,
        now: Instant,
        shared: &mut Shared,
        rail: RailId,
        token: u32,
        delay: Duration,
    ) {
        let route = shared.route(rail);
        self.end(shared, |ping| {
            let (_, sent) = ping.sent.filter(|&(own, _)| own == token)?;
            let round_trip = now.saturating_duration_since(sent).saturating_sub(delay);
            Some(Ok(Pong { route: route.clone(), round_trip, attempts: ping.attempts }))
        });
    }

    pub(super) fn fail(&mut self, shared: &mut Shared, cause: &Failure) {
        self.end(shared, |_| Some(Err(cause.clone())));
    }

    fn end(
        &mut self,
        shared: &mut Shared,
        result: impl Fn(&Ping) -> Option<Result<Pong, Failure>>,
    ) {
        self.waiting.retain(|ping| {
            let event = result(ping).map(|result| Event::Pinged { id: ping.id, result });
            event.map(|event| shared.events.push_back(event)).is_none()
        });
        if self.waiting.is_empty() {
            self.waiting = Vec::new();
        }
    }
}
