//! Connection set-up: its steps, their deadlines, and the fallback from one transport to the next.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{
    Command, Config, Credentials, End, EndCause, Frame, Signal, auth::Exchange, outbox::Parameters,
};
use crate::{
    Id, Protocol, Transport,
    handshake::{HandshakeError, Reply},
};

/// rdma_cm resends a lost accept about every 9 s.
///
/// Limit (Listeners and connections): Time for a client to confirm an accept.
/// Past it: The connection times out.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a request on verbs goes unanswered before the client asks whether the peer has a device.
const INQUIRY_DELAY: Duration = Duration::from_millis(500);

/// The steps of setting up a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum StepKind {
    /// Outgoing, verbs: finding the device and the peer's hardware address.
    ResolveAddress,
    /// Outgoing, InfiniBand: waiting to query the SA for a path that is not cached. If the attempt
    /// ended before the query did, this is all of the query's time.
    SaWait,
    /// Outgoing, InfiniBand: from sending that query to its end, retries included.
    SaRoundTrip,
    /// Outgoing, verbs: finding the path, or handing it to rdma_cm.
    ResolveRoute,
    /// Outgoing, sockets: TCP's handshake.
    TcpConnect,
    /// Outgoing: from making the request to the listener's answer.
    Request,
    /// Incoming: from the request's arrival to the decision.
    Decision,
    /// From the accept until the transport carries data.
    WireUp,
    /// Proving a cluster key, and checking the peer's proof.
    Authenticate,
}

/// A finished step. Each starts when the one before it ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step {
    /// Which step.
    pub kind: StepKind,
    /// The transport that it ran on.
    pub transport: Transport,
    /// How long it took.
    pub duration: Duration,
}

/// How a connection's set-up went.
#[derive(Clone, Debug)]
pub struct SetupRecord {
    /// The transport in use, or the last one tried.
    pub transport: Transport,
    pub fallbacks: Vec<(Transport, End)>,
    pub steps: Vec<Step>,
    pub peer_id: Option<Id>,
    /// How much of the request step the listener spent deciding, as it reports.
    pub decision_time: Option<Duration>,
    /// The cluster key that the peer has proved.
    pub key_id: Option<u8>,
}

pub(super) enum Progress {
    Unchanged,
    Next(Command),
    Established,
    Failed(End),
}

pub(super) struct Setup {
    pub(super) record: SetupRecord,
    protocol: Protocol,

    /// A client's credentials, until the listener has answered.
    credentials: Option<Credentials>,
    exchange: Option<Box<Exchange>>,
    untried: VecDeque<Transport>,
    pub(super) step: StepKind,
    step_started: Instant,
    attempt_started: Instant,
    /// When this transport's share of the timeout ends, if it has not reached the peer by then.
    reach_deadline: Instant,
    /// When to ask whether the peer has an RDMA device, if the request is still unanswered.
    inquiry: Option<Instant>,
    deadline: Instant,
}

impl Setup {
    pub(super) fn outgoing(
        now: Instant,
        protocol: Protocol,
        (first, others): (Transport, &[Transport]),
        timeout: Duration,
        config: &Config,
    ) -> (Self, Command) {
        let mut setup = Self::new(now, protocol, first, now + timeout);
        setup.credentials = config.credentials.clone();
        setup.untried.extend(others);
        let command = setup.dial(now, first);
        (setup, command)
    }

    /// Starts the listener's side, on accepting a request that came at `arrived`.
    pub(super) fn incoming(
        now: Instant,
        protocol: Protocol,
        transport: Transport,
        arrived: Instant,
        config: &Config,
    ) -> Self {
        let mut setup = Self::new(arrived, protocol, transport, now + CONFIRM_TIMEOUT);
        setup.exchange = config.credentials.clone().map(|own| Exchange::listener(own).into());
        setup.advance(now, StepKind::WireUp);
        setup
    }

    fn new(now: Instant, protocol: Protocol, transport: Transport, deadline: Instant) -> Self {
        Self {
            record: SetupRecord {
                transport,
                fallbacks: Vec::new(),
                steps: Vec::with_capacity(4),
                peer_id: None,
                decision_time: None,
                key_id: None,
            },
            protocol,

            credentials: None,
            exchange: None,
            untried: VecDeque::new(),
            step: StepKind::Decision,
            step_started: now,
            attempt_started: now,
            reach_deadline: deadline,
            inquiry: None,
            deadline,
        }
    }

    /// Whether the listener has accepted, so that the peer may already be sending.
    pub(super) fn is_accepted(&self) -> bool {
        matches!(self.step, StepKind::WireUp | StepKind::Authenticate)
    }

    pub(super) fn parameters(&self) -> Parameters {
        Parameters { protocol: self.protocol, transport: self.record.transport }
    }

    /// Takes the peer's proof of a key, if one is due, from the front of `bytes`.
    pub(super) fn handle_bytes(&mut self, now: Instant, bytes: &mut &[u8]) -> Progress {
        match self.exchange_under_way().and_then(|exchange| exchange.handle_bytes(bytes)) {
            None => Progress::Unchanged,
            Some(Ok(key_id)) => {
                self.record.key_id = Some(key_id);
                self.establish(now)
            }
            Some(Err(why)) => self.fail(now, End::new(EndCause::WrongKey, why)),
        }
    }

    /// This side's proof of a key, which is sent before any other frame.
    pub(super) fn poll_frame(&mut self) -> Option<Frame> {
        let proof = self.exchange_under_way()?.poll_frame();
        self.exchange.take_if(|_| self.record.key_id.is_some());
        proof
    }

    pub(super) fn handle(&mut self, now: Instant, signal: Signal<'_>) -> Progress {
        use StepKind::*;
        match (self.step, signal) {
            (ResolveAddress, Signal::AddressResolved) => {
                self.advance(now, ResolveRoute);
                Progress::Next(Command::ResolveRoute { timeout: self.reach_deadline - now })
            }
            (ResolveRoute, Signal::AskingSa) => {
                self.step = SaWait;
                Progress::Unchanged
            }
            (SaWait, Signal::AskedSa { queued, flight }) => {
                // Another thread measured these times, so they may extend past `now`.
                self.advance(now.min(self.step_started + queued), SaRoundTrip);
                self.advance(now.min(self.step_started + flight), ResolveRoute);
                Progress::Unchanged
            }
            (TcpConnect, Signal::Reached) if self.protocol == Protocol::Raw => self.establish(now),
            (ResolveRoute | TcpConnect, Signal::Reached) => {
                self.advance(now, Request);
                self.inquiry = self.may_inquire().then_some(now + INQUIRY_DELAY);
                Progress::Next(Command::SendRequest)
            }
            (_, Signal::PeerLacksVerbs) if self.may_inquire() => {
                let why = "the peer's weft has no RDMA device for that address";
                self.fail(now, End::new(EndCause::NoDevice, why))
            }
            (Request, Signal::Answered(reply)) => self.handle_answer(now, reply),
            (Request, Signal::Refused(reply)) => match Reply::decode(reply) {
                Ok(Reply { id, rejection: Some(rejection), decision_time, .. }) => {
                    (self.record.peer_id, self.record.decision_time) = (Some(id), decision_time);
                    self.fail(now, End::rejected(rejection))
                }
                _ => self.fail(now, refused()),
            },
            (Request, Signal::Eof | Signal::Disconnected) => self.fail(now, refused()),
            (WireUp, Signal::Established) if self.exchange.is_some() => {
                self.advance(now, Authenticate);
                Progress::Unchanged
            }
            (WireUp, Signal::Established) => self.establish(now),
            (_, Signal::Refused(_) | Signal::Eof | Signal::Disconnected) => self.fail(
                now,
                End::new(EndCause::PeerLost, "it gave up before the connection was established"),
            ),
            (_, Signal::Failed(end)) => self.fail(now, end),
            _ => Progress::Unchanged,
        }
    }

    pub(super) fn poll_timeout(&self) -> Instant {
        let deadline = self.step_deadline();
        self.inquiry.filter(|_| self.may_inquire()).map_or(deadline, |due| due.min(deadline))
    }

    /// Whether to ask if the peer has an RDMA device. A raw listener would mistake the question for
    /// data.
    fn may_inquire(&self) -> bool {
        (self.step, self.record.transport, self.protocol)
            == (StepKind::Request, Transport::Verbs, Protocol::Weft)
            && self.untried.contains(&Transport::Sockets)
    }

    fn step_deadline(&self) -> Instant {
        match self.step {
            StepKind::ResolveAddress
            | StepKind::SaWait
            | StepKind::ResolveRoute
            | StepKind::TcpConnect => self.reach_deadline,
            // The listener may still be deciding, so this transport gets all of the remaining time.
            _ => self.deadline,
        }
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) -> Progress {
        let deadline = self.step_deadline();
        if now < deadline {
            return match self.inquiry.take_if(|due| *due <= now) {
                Some(_) if self.may_inquire() => Progress::Next(Command::Inquire),
                _ => Progress::Unchanged,
            };
        }
        let (cause, what) = match self.step {
            StepKind::ResolveAddress => (EndCause::Unreachable, "the address did not resolve"),
            StepKind::SaWait | StepKind::SaRoundTrip => {
                (EndCause::Unreachable, "the SA gave no path")
            }
            StepKind::ResolveRoute => (EndCause::Unreachable, "no route was found"),
            StepKind::TcpConnect => (EndCause::Unreachable, "the host did not answer"),
            StepKind::Request | StepKind::Decision => {
                (EndCause::TimedOut, "the request got no answer")
            }
            StepKind::WireUp => (EndCause::TimedOut, "the peer did not confirm the connection"),
            StepKind::Authenticate => (EndCause::TimedOut, "the peer did not prove a cluster key"),
        };
        let waited = (deadline - self.attempt_started).as_secs_f64();
        // On RoCE, addresses and routes resolve for any host, whether or not it has a device.
        let unanswered =
            (self.step, self.record.transport) == (StepKind::Request, Transport::Verbs);
        let hint = match unanswered && !self.untried.is_empty() {
            true => "; if the peer has no RDMA device, connect over sockets",
            false => "",
        };
        self.fail(now, End::new(cause, format_args!("{what} within {waited:.3} s{hint}")))
    }

    /// Records the step in progress as finished.
    pub(super) fn finish_step(&mut self, now: Instant) {
        let duration = now - self.step_started;
        self.record.steps.push(Step {
            kind: self.step,
            transport: self.record.transport,
            duration,
        });
        self.step_started = now;
    }

    fn handle_answer(&mut self, now: Instant, reply: &[u8]) -> Progress {
        if self.protocol == Protocol::Weft {
            let reply = match Reply::decode(reply) {
                Ok(reply) => reply,
                Err(error @ HandshakeError::Foreign) => {
                    let detail = format_args!("{error}; use the raw protocol for other programs");
                    return self.fail(now, End::new(EndCause::ProtocolError, detail));
                }
                Err(error) => return self.fail(now, End::new(EndCause::ProtocolError, error)),
            };
            (self.record.peer_id, self.record.decision_time) =
                (Some(reply.id), reply.decision_time);
            if let Some(rejection) = reply.rejection {
                return self.fail(now, End::rejected(rejection));
            }
            match (self.credentials.take(), reply.challenge) {
                (Some(own), Some(challenge)) => {
                    self.exchange = Some(Exchange::client(own, challenge).into())
                }
                (Some(own), None) if !own.allow_keyless => {
                    let why = "this node has a cluster key, and the listener has none";
                    return self.fail(now, End::new(EndCause::WrongKey, why));
                }
                (None, Some(_)) => {
                    let why = "the listener has a cluster key, and this node has none";
                    return self.fail(now, End::new(EndCause::WrongKey, why));
                }
                (_, None) => {}
            }
        }
        self.advance(now, StepKind::WireUp);
        Progress::Next(Command::Confirm)
    }

    fn exchange_under_way(&mut self) -> Option<&mut Exchange> {
        self.exchange.as_deref_mut().filter(|_| self.step == StepKind::Authenticate)
    }

    fn dial(&mut self, now: Instant, transport: Transport) -> Command {
        let share = (self.deadline - now) / (self.untried.len() as u32 + 1);
        self.record.transport = transport;
        (self.attempt_started, self.reach_deadline) = (now, now + share);
        self.step = match transport {
            Transport::Verbs => StepKind::ResolveAddress,
            Transport::Sockets => StepKind::TcpConnect,
        };
        Command::Dial { transport, timeout: share }
    }

    fn advance(&mut self, now: Instant, next: StepKind) {
        self.finish_step(now);
        self.step = next;
    }

    fn establish(&mut self, now: Instant) -> Progress {
        self.finish_step(now);
        Progress::Established
    }

    fn fail(&mut self, now: Instant, end: End) -> Progress {
        self.finish_step(now);
        // After a refused key, report that as the cause, however the peer disconnects.
        let refusal = self.exchange.as_ref().and_then(|exchange| exchange.refusal());
        let end = refusal.map_or(end, |why| End::new(EndCause::WrongKey, why));
        let may_fall_back =
            end.cause().allows_fallback() && !self.is_accepted() && now < self.deadline;
        match self.untried.pop_front() {
            Some(next) if may_fall_back => {
                self.record.fallbacks.push((self.record.transport, end));
                Progress::Next(self.dial(now, next))
            }
            _ => Progress::Failed(end),
        }
    }
}

fn refused() -> End {
    End::new(EndCause::Refused, "the peer is not a weft listener, or it stopped before deciding")
}
