//! One end of a connection, on any transport.
//!
//! The driver feeds it [`Signal`]s, bytes and the time. It then carries out [`Endpoint::poll_command`],
//! sends [`Endpoint::poll_frame`] while the transport has room, and reports
//! [`Endpoint::poll_completion`].

mod credit;
mod end;
mod frame;
mod inbox;
mod lane;
mod outbox;
mod setup;
#[cfg(test)]
mod tests;
mod transfer;

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use bytes::Bytes;
pub use credit::ReceiveBudget;
pub use end::{End, EndCause};
pub use frame::Frame;
use frame::Header;
pub use inbox::{Message, TagFilter};
use setup::{Progress, Setup};
pub use setup::{SetupRecord, Step, StepKind};
use transfer::Transfer;
pub use transfer::{Completion, TransferCounters, TransferError};

use crate::{Protocol, Transport};

/// The longest message, in bytes.
pub const MAX_MESSAGE: usize = 64 << 20;
/// The size of a verbs receive buffer, which a raw message must fit. Part of the wire protocol.
pub const MAX_RAW_VERBS_MESSAGE: usize = 16 << 10;
/// The most sends, and the most receives, that may wait on one connection.
const MAX_PENDING: usize = 1024;

/// How long a close may take to send what is queued and hear from the peer.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(30);
/// How long to wait for the transport's own goodbye, when no data depends on it any more.
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a peer may stop in the middle of a message for which budget has been set aside.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// How often a starved connection looks for budget that others have given back.
const BUDGET_RETRY: Duration = Duration::from_millis(50);

/// Names a send or a receive on its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OperationId(u64);

/// What a transport reports. Any signal may come in any state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Signal<'a> {
    AddressResolved,
    /// The path is not cached, so the route waits for the SA.
    AskingSa,
    /// That query has ended, with a path or without.
    AskedSa {
        queued: Duration,
        flight: Duration,
    },
    /// A request can be sent: the route is resolved, or the socket is open.
    Reached,
    /// The listener's reply on TCP, or the private data of its accept on verbs.
    Answered(&'a [u8]),
    /// The private data of a reject on verbs.
    Refused(&'a [u8]),
    Established,
    /// Every frame that the transport took has left this node.
    Drained,
    /// The peer will send no more, and may still read.
    Eof,
    Disconnected,
    Failed(End),
}

/// What the driver must do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// Drop any earlier attempt, and start to reach the peer.
    Dial {
        transport: Transport,
        timeout: Duration,
    },
    ResolveRoute {
        timeout: Duration,
    },
    SendRequest,
    /// Finish the transport's side of an accepted request, then signal `Established`.
    Confirm,
    /// Tell the owner that the connection is established.
    Announce,
    Disconnect,
    /// Free the transport, and tell the owner. Always the last command, and given exactly once.
    Release,
}

/// Where a connection is in its life.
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
    /// `end` is how it ends if all goes well.
    Flushing {
        end: End,
        deadline: Instant,
        /// Set by sending CLOSE, to whether that answered the peer's.
        close_sent: Option<bool>,
        eof: bool,
    },
    Disconnecting {
        end: End,
        deadline: Instant,
        /// On raw TCP, data that has been drained is still in the kernel. Only the peer's own close
        /// shows that it has arrived.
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
}

impl Endpoint {
    /// Starts to connect on the first transport, with the others to fall back to.
    pub fn connect(
        now: Instant,
        protocol: Protocol,
        transports: (Transport, &[Transport]),
        timeout: Duration,
        budget: ReceiveBudget,
    ) -> Self {
        let (setup, dial) = Setup::outgoing(now, protocol, transports, timeout);
        let mut endpoint = Self::new(protocol, setup, Transfer::new(protocol, false, budget));
        endpoint.commands.push_back(dial);
        endpoint
    }

    /// Starts at the accept of a request that came at `arrived`.
    pub fn accept(
        now: Instant,
        protocol: Protocol,
        transport: Transport,
        arrived: Instant,
        echo: bool,
        budget: ReceiveBudget,
    ) -> Self {
        let setup = Setup::incoming(now, protocol, transport, arrived);
        Self::new(protocol, setup, Transfer::new(protocol, echo, budget))
    }

    fn new(protocol: Protocol, setup: Setup, transfer: Transfer) -> Self {
        let phase = Phase::SettingUp { then_close: false };
        let (commands, budget_retry, stall_deadline) = Default::default();
        Self { protocol, phase, setup, transfer, commands, budget_retry, stall_deadline }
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

    pub fn send(&mut self, tag: u64, payload: Bytes) -> Result<OperationId, TransferError> {
        match &self.phase {
            Phase::SettingUp { then_close: false } | Phase::Open => {
                self.transfer.send(tag, payload)
            }
            Phase::SettingUp { then_close: true } => {
                Err(TransferError::Ended(EndCause::Closed.into()))
            }
            Phase::Flushing { end, .. } | Phase::Disconnecting { end, .. } | Phase::Ended(end) => {
                Err(TransferError::Ended(end.clone()))
            }
        }
    }

    /// Takes a send back. False if part of it has gone, in which case the rest follows.
    pub fn withdraw_send(&mut self, id: OperationId) -> bool {
        self.transfer.withdraw_send(id)
    }

    pub fn receive(&mut self, filter: TagFilter) -> Result<OperationId, TransferError> {
        let end = self.end().cloned();
        self.transfer.receive(filter, end.as_ref())
    }

    /// Removes the message that a receive has claimed, and frees its room.
    pub fn consume(&mut self, id: OperationId) {
        self.transfer.inbox.consume(id);
    }

    /// Takes a receive back, and returns the message that it claimed to its place.
    pub fn cancel_receive(&mut self, id: OperationId) {
        self.transfer.cancel_receive(id);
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
            // A TCP peer may stop writing and still wait for its echo.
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

    /// Takes bytes from the transport. With the raw protocol, each call is one message.
    pub fn handle_bytes(&mut self, now: Instant, bytes: &[u8]) {
        // On verbs, the first message can overtake the event that says that the peer is ready.
        self.handle_signal(now, Signal::Established);
        if matches!(self.phase, Phase::SettingUp { .. } | Phase::Ended(_)) || self.discards_bytes()
        {
            return;
        }
        self.stall_deadline = None;
        let was_closed = self.transfer.peer_close().is_some();
        if let Err(violation) = self.transfer.handle_bytes(bytes) {
            self.finish(End::new(EndCause::ProtocolError, violation));
        } else if !was_closed && self.transfer.peer_close().is_some() {
            self.handle_peer_close(now);
        }
    }

    /// False while a raw peer must be held back, by leaving its bytes with the transport.
    pub fn wants_bytes(&self) -> bool {
        self.protocol == Protocol::Weft
            || !self.transfer.inbox.window.is_full()
            || self.discards_bytes()
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.budget_retry.take_if(|retry| *retry <= now);
        match &self.phase {
            Phase::SettingUp { .. } => {
                let progress = self.setup.handle_timeout(now);
                self.handle_progress(now, progress);
            }
            Phase::Open => {
                let stalled = self.stall_deadline.take_if(|stall| *stall <= now).is_some();
                if stalled && self.transfer.inbox.awaits_borrowed_bytes() {
                    let detail =
                        format_args!("the peer stopped in mid-message for {STALL_TIMEOUT:?}");
                    self.finish(End::new(EndCause::TimedOut, detail));
                }
            }
            Phase::Flushing { deadline, .. } | Phase::Disconnecting { deadline, .. }
                if *deadline <= now =>
            {
                let what = if self.transfer.is_flushed() {
                    "confirm the close"
                } else {
                    "take what was queued"
                };
                let detail = format_args!("the peer did not {what} within {FLUSH_TIMEOUT:?}");
                self.lose_transport(End::new(EndCause::TimedOut, detail));
            }
            _ => {}
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let deadline = match &self.phase {
            Phase::SettingUp { .. } => Some(self.setup.poll_timeout()),
            Phase::Flushing { deadline, .. } | Phase::Disconnecting { deadline, .. } => {
                Some(*deadline)
            }
            Phase::Open => self.stall_deadline,
            Phase::Ended(_) => return None,
        };
        deadline.into_iter().chain(self.budget_retry).min()
    }

    pub fn poll_command(&mut self) -> Option<Command> {
        self.commands.pop_front()
    }

    pub fn poll_frame(&mut self, now: Instant) -> Option<Frame> {
        if matches!(self.phase, Phase::Open | Phase::Flushing { close_sent: None, .. }) {
            if let Some(frame) = self.transfer.poll_frame() {
                return Some(frame);
            }
            if self.transfer.inbox.window.is_starved() {
                self.budget_retry.get_or_insert(now + BUDGET_RETRY);
            }
            if self.transfer.inbox.awaits_borrowed_bytes() {
                self.stall_deadline.get_or_insert(now + STALL_TIMEOUT);
            }
        }
        let answers = self.transfer.peer_close().is_some();
        match &mut self.phase {
            Phase::Flushing { close_sent, .. }
                if self.protocol == Protocol::Weft
                    && self.transfer.is_flushed()
                    && *close_sent != Some(answers) =>
            {
                *close_sent = Some(answers);
                Some(Frame::new(Header::Close { answers }, Bytes::new()))
            }
            _ => None,
        }
    }

    pub fn poll_completion(&mut self) -> Option<(OperationId, Completion)> {
        self.transfer.poll_completion()
    }

    /// TCP resets a socket that is closed with unread bytes, and drops what it has yet to send.
    fn discards_bytes(&self) -> bool {
        matches!(self.phase, Phase::Disconnecting { needs_eof: true, .. })
            && self.transfer.inbox.window.is_full()
    }

    fn handle_progress(&mut self, now: Instant, progress: Progress) {
        match progress {
            Progress::Unchanged => {}
            Progress::Next(command) => self.commands.push_back(command),
            Progress::Failed(end) => self.finish(end),
            Progress::Established => {
                self.transfer.wire_up(self.setup.record.transport);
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

    /// A peer that has closed gives no more credit, so whatever is unsent stays unsent.
    fn handle_peer_close(&mut self, now: Instant) {
        let peer_closed = End::from(EndCause::PeerClosed);
        let unsent = self.transfer.fail_operations(&peer_closed);
        if unsent > 0 || matches!(self.phase, Phase::Open) {
            self.begin_flush(now, peer_closed, false);
        }
    }

    /// The transport has gone. That is a `failure` only if the close had not got far enough.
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
