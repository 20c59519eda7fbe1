//! One end of a connection, on any transport.
//!
//! The driver feeds it [`Signal`]s, bytes and the time. It then carries out [`Endpoint::poll_command`]
//! and [`Endpoint::poll_device`], sends [`Endpoint::poll_frame`] while the transport has room, and
//! reports [`Endpoint::poll_completion`].

mod auth;
mod calls;
mod counters;
mod credit;
mod driver;
mod effects;
mod end;
mod frame;
mod inbox;
mod input;
mod keepalive;
mod lanes;
pub mod memory;
mod operation;
mod outbox;
mod payload;
mod pings;
mod queue;
mod send_window;
mod setup;
#[cfg(test)]
mod tests;
mod timers;
mod transfer;
mod transport_lanes;

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

pub use self::{
    auth::Credentials,
    counters::TransferCounters,
    credit::ReceiveBudget,
    driver::{Command, Config, Signal},
    end::{End, EndCause},
    frame::Frame,
    inbox::{Message, TagFilter},
    lanes::{MAX_PROXIES, Proxy, ProxyId, Verdict},
    operation::{Operation, OperationId, OperationKind, Output, TransferError, id_distance},
    payload::{MAX_GATHER, Payload},
    setup::{SetupRecord, Step, StepKind},
    transfer::Completion,
};
use self::{
    frame::Header,
    keepalive::Keepalive,
    memory::{
        Atomic, Denial, DeviceCall, DeviceEvent, Domain, LaneAddress, RemoteKey, RemoteRegionInfo,
        Width,
    },
    setup::{Progress, Setup},
    transfer::Transfer,
};
use crate::{Protocol, Transport};

/// Limit (Transfers): Size of a message, a put or a get.
/// Past it: `INVALID_ARGUMENT`
pub const MAX_MESSAGE: usize = 64 << 20;
/// The longest active message, in bytes.
// One fits in a connection's own window, so no handler ever waits for the receive budget.
/// Limit (Transfers): Size of an active message.
/// Past it: `INVALID_ARGUMENT`
pub const MAX_ACTIVE_MESSAGE: usize = 128 << 10;
/// The default of [`Config::max_eager`]. A longer message has to wait for credit in any case.
pub const MAX_EAGER: usize = credit::WINDOW as usize;
/// The size of a verbs receive buffer, which a raw message must fit. Part of the wire protocol.
///
/// Limit (Transfers): Size of a raw message on verbs.
/// Past it: `INVALID_ARGUMENT`
pub const MAX_RAW_VERBS_MESSAGE: usize = 16 << 10;
/// Limit (Transfers): Queued operations per connection, counted separately for sends, remote
/// accesses, receives and checks.
/// Past it: `QUEUE_FULL`
const MAX_PENDING: usize = 1024;

/// Limit (Listeners and connections): Time for a close to send what is queued and get the peer's
/// answer.
/// Past it: The connection times out.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(30);
/// How long to wait for the transport's disconnect, once no data depends on it.
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Budget is reserved for such a message.
///
/// Limit (Transfers): Time that a sender may stall in the middle of a large message.
/// Past it: The connection times out.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// How often a connection that is blocked on the budget checks it again.
const BUDGET_RETRY: Duration = Duration::from_millis(50);

/// A connection's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum State {
    /// Being set up. Operations queue until it is established.
    Connecting,
    /// Carrying data.
    Established,
    /// Sending what is queued, and taking no more.
    Closing,
    /// Ended because one side closed it.
    Closed,
    /// Ended in any other way.
    Failed,
}

enum Phase {
    SettingUp {
        then_close: bool,
    },
    Open,
    /// Sending what is queued. `end` is the result if that succeeds.
    Flushing {
        end: End,
        deadline: Instant,
        /// `Some` once CLOSE has been sent. True if it answered the peer's CLOSE.
        close_sent: Option<bool>,
        eof: bool,
    },
    Disconnecting {
        end: End,
        deadline: Instant,
        /// On raw TCP, drained data may still be in the kernel. Only the peer's close shows that it
        /// has arrived.
        needs_eof: bool,
    },
    Ended(End),
}

pub struct Endpoint {
    protocol: Protocol,
    phase: Phase,
    setup: Setup,
    transfer: Transfer,
    commands: VecDeque<Command>,
    budget_retry: Option<Instant>,
    stall_deadline: Option<Instant>,
    keepalive: Option<Keepalive>,
}

impl Endpoint {
    /// Starts to connect on the first transport, with the others to fall back to.
    pub fn connect(
        now: Instant,
        protocol: Protocol,
        transports: (Transport, &[Transport]),
        timeout: Duration,
        config: impl Into<Config>,
    ) -> Self {
        let config = config.into();
        let (setup, dial) = Setup::outgoing(now, protocol, transports, timeout, &config);
        let mut endpoint = Self::new(now, setup, false, config);
        endpoint.commands.push_back(dial);
        endpoint
    }

    /// Starts the listener's side, on accepting a request that came at `arrived`.
    pub fn accept(
        now: Instant,
        protocol: Protocol,
        transport: Transport,
        arrived: Instant,
        echo: bool,
        config: impl Into<Config>,
    ) -> Self {
        let config = config.into();
        Self::new(now, Setup::incoming(now, protocol, transport, arrived, &config), echo, config)
    }

    fn new(now: Instant, setup: Setup, echo: bool, config: Config) -> Self {
        let protocol = setup.parameters().protocol;
        Self {
            protocol,
            phase: Phase::SettingUp { then_close: false },
            setup,
            transfer: Transfer::new(protocol, echo, &config),
            commands: VecDeque::new(),
            budget_retry: None,
            stall_deadline: None,
            keepalive: config.keepalive.map(|timeout| Keepalive::new(now, timeout)),
        }
    }

    pub fn state(&self) -> State {
        match &self.phase {
            Phase::SettingUp { then_close: false } => State::Connecting,
            Phase::Open => State::Established,
            Phase::Ended(end) if end.cause().is_failure() => State::Failed,
            Phase::Ended(_) => State::Closed,
            _ => State::Closing,
        }
    }

    pub fn end(&self) -> Option<&End> {
        match &self.phase {
            Phase::Ended(end) => Some(end),
            _ => None,
        }
    }

    pub fn setup(&self) -> &SetupRecord {
        &self.setup.record
    }

    /// The step of set-up that is under way.
    pub fn step(&self) -> Option<StepKind> {
        matches!(self.phase, Phase::SettingUp { .. }).then_some(self.setup.step)
    }

    pub fn counters(&self) -> TransferCounters {
        self.transfer.counters()
    }

    /// Sends what is queued, then closes.
    pub fn close(&mut self, now: Instant) {
        match &mut self.phase {
            Phase::SettingUp { .. } if self.transfer.is_flushed() && !self.setup.is_accepted() => {
                self.abort(now, End::new(EndCause::Closed, "it was still connecting"));
            }
            Phase::SettingUp { then_close } => *then_close = true,
            Phase::Open => self.begin_flush(now, EndCause::Closed.into(), false),
            _ => {}
        }
    }

    /// Ends at once.
    pub fn abort(&mut self, now: Instant, end: End) {
        if let Phase::SettingUp { .. } = self.phase {
            self.setup.finish_step(now);
        }
        self.finish(end);
    }

    pub fn handle_signal(&mut self, now: Instant, signal: Signal<'_>) {
        let raw = self.protocol == Protocol::Raw;
        let peer_close = self.transfer.peer_close();
        match (&mut self.phase, signal) {
            (Phase::SettingUp { .. }, signal) => {
                let progress = self.setup.handle(now, signal);
                self.handle_progress(now, progress);
            }
            // A raw TCP peer may shut down its sending side and still wait for its echo.
            (Phase::Open, Signal::Eof) if raw => {
                self.begin_flush(now, EndCause::PeerClosed.into(), true)
            }
            (Phase::Flushing { eof, .. }, Signal::Eof) if raw => *eof = true,
            (Phase::Flushing { end, close_sent, eof, deadline }, Signal::Drained) => {
                let confirmed = *close_sent == Some(true) && peer_close == Some(true);
                if confirmed || (raw && self.transfer.is_flushed()) {
                    let (end, eof, flush_deadline) = (end.clone(), *eof, *deadline);
                    let needs_eof = raw && self.setup.record.transport == Transport::Sockets;
                    let deadline =
                        if needs_eof { flush_deadline } else { now + DISCONNECT_TIMEOUT };
                    self.commands.push_back(Command::Disconnect);
                    self.phase = Phase::Disconnecting { end, deadline, needs_eof };
                    if eof {
                        self.handle_signal(now, Signal::Eof);
                    }
                }
            }
            (Phase::Disconnecting { end, .. }, Signal::Eof) => {
                let end = end.clone();
                self.finish(end);
            }
            (_, Signal::Eof | Signal::Disconnected | Signal::Refused(_)) => {
                self.lose_transport(
                    if raw { EndCause::PeerClosed } else { EndCause::PeerLost }.into(),
                );
            }
            (_, Signal::Failed(failure)) => self.lose_transport(failure),
            _ => {}
        }
    }

    /// The command that [`Self::poll_command`] would give. A driver may leave it waiting.
    pub fn next_command(&self) -> Option<Command> {
        self.commands.front().copied()
    }

    pub fn poll_command(&mut self) -> Option<Command> {
        self.commands.pop_front()
    }

    pub fn poll_frame(&mut self, now: Instant) -> Option<Frame> {
        if self.end().is_none()
            && let Some(proof) = self.setup.poll_frame()
        {
            return Some(proof);
        }
        if self.may_send() {
            if matches!(self.phase, Phase::Flushing { .. }) && self.transfer.is_flushed() {
                self.transfer.stop_serving_peer();
            }
            if let Some(frame) = self.transfer.poll_frame() {
                return Some(frame);
            }
            if self.transfer.inbox.window.is_starved() {
                self.budget_retry.get_or_insert(now + BUDGET_RETRY);
            }
            if self.transfer.awaits_borrowed_bytes() {
                self.stall_deadline.get_or_insert(now + STALL_TIMEOUT);
            }
        }
        let answers = self.transfer.peer_close().is_some();
        match &mut self.phase {
            Phase::Flushing { close_sent, .. }
                if self.protocol == Protocol::Weft
                    && self.transfer.is_flushed()
                    && !self.transfer.inbox.is_fetching()
                    && *close_sent != Some(answers) =>
            {
                self.transfer.stop_serving_peer();
                *close_sent = Some(answers);
                Some(Header::Close { answers }.into())
            }
            _ => None,
        }
    }

    /// The next call to the RDMA device. Only a connection on verbs makes any.
    pub fn poll_device(&mut self) -> Option<DeviceCall> {
        self.transfer.poll_device()
    }

    pub fn handle_device(&mut self, event: DeviceEvent) {
        self.transfer.handle_device(event);
    }

    /// Whether frames other than CLOSE may still be sent. Keepalive runs only while they may.
    fn may_send(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Flushing { close_sent: None, .. })
    }

    fn handle_progress(&mut self, now: Instant, progress: Progress) {
        match progress {
            Progress::Unchanged => {}
            Progress::Next(command) => self.commands.push_back(command),
            Progress::Failed(end) => self.finish(end),
            Progress::Established => {
                self.transfer.wire_up(self.setup.parameters());
                self.keepalive =
                    self.keepalive.take().map(|idle| Keepalive::new(now, idle.timeout));
                self.commands.push_back(Command::Announce);
                if let Phase::SettingUp { then_close: true } =
                    std::mem::replace(&mut self.phase, Phase::Open)
                {
                    self.close(now);
                }
            }
        }
    }

    fn begin_flush(&mut self, now: Instant, end: End, eof: bool) {
        self.phase = Phase::Flushing { end, deadline: now + FLUSH_TIMEOUT, close_sent: None, eof };
    }

    /// A peer that has closed grants no more credit, so unsent operations fail.
    fn handle_peer_close(&mut self, now: Instant) {
        let peer_closed = End::from(EndCause::PeerClosed);
        let unsent = self.transfer.fail_operations(&peer_closed);
        if unsent > 0 || matches!(self.phase, Phase::Open) {
            self.begin_flush(now, peer_closed, false);
        }
    }

    /// Ends the connection after its transport has gone: with `failure`, unless the close was
    /// already confirmed.
    fn lose_transport(&mut self, failure: End) {
        let end = match (&self.phase, self.transfer.peer_close()) {
            (Phase::Disconnecting { end, needs_eof: false, .. }, _)
            | (Phase::Flushing { end, .. }, Some(true)) => end.clone(),
            _ => failure,
        };
        self.finish(end);
    }

    fn finish(&mut self, end: End) {
        if self.end().is_none() {
            self.transfer.fail_operations(&end);
            self.commands
                .retain(|command| matches!(command, Command::Announce | Command::Disconnect));
            self.commands.push_back(Command::Release);
            self.phase = Phase::Ended(end);
        }
    }
}
