//! A connection's data: the operations that its user posts, and the frames that carry them.

use std::collections::VecDeque;

use bytes::Bytes;

use super::{
    End, MAX_MESSAGE, MAX_PENDING, OperationId,
    credit::ReceiveBudget,
    frame::{Decoder, Frame, Header, Piece, Violation},
    inbox::{Inbox, Match, Message, TagFilter},
    lane::{Declined, Lanes, Operation},
    outbox::Outbox,
};
use crate::{Protocol, Transport};

/// Enough to fill a write, and few enough that finding the next message to echo stays cheap.
const MAX_ECHOES: usize = 64;

/// Why a send or a receive failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TransferError {
    /// The connection has ended, or is closing.
    #[error("the connection has ended: {0}")]
    Ended(End),
    /// The message is longer than the connection can carry.
    #[error("the message has {len} bytes, and this connection carries at most {limit}")]
    TooLarge {
        /// The message's length.
        len: usize,
        /// The longest that is allowed.
        limit: usize,
    },
    /// Too many operations wait on the connection.
    #[error("the connection's queue is full: the peer is not receiving as fast as this side sends")]
    QueueFull,
    /// The raw protocol has no tags.
    #[error("the raw protocol carries no tags")]
    Tagged,
    /// The connection's messages go back to the peer.
    #[error("the connection echoes what it gets, so there is nothing to receive")]
    Echoing,
}

impl From<Declined> for TransferError {
    fn from(declined: Declined) -> Self {
        match declined {
            Declined::Full(_) => Self::QueueFull,
            Declined::TooLarge { operation, limit } => {
                Self::TooLarge { len: operation.payload.len(), limit }
            }
        }
    }
}

/// The result of an operation that had to wait.
#[derive(Debug, PartialEq, Eq)]
pub enum Completion {
    /// The transport has taken a send's last byte.
    Sent,
    /// A receive has claimed a message, and must now be consumed or cancelled.
    Claimed(Message),
    Failed(TransferError),
}

/// What a connection has carried. Bytes are payload bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransferCounters {
    /// Messages handed whole to the transport.
    pub messages_sent: u64,
    /// Their bytes.
    pub bytes_sent: u64,
    /// Messages that arrived whole.
    pub messages_received: u64,
    /// Their bytes.
    pub bytes_received: u64,
    /// Messages waiting to be sent.
    pub messages_queued: u64,
    /// Messages that were still waiting when the connection ended, or the peer closed it.
    pub messages_unsent: u64,
    /// Messages waiting to be received.
    pub messages_unread: u64,
    /// How often sending stopped because the peer had no room.
    pub credit_stalls: u64,
}

pub(super) struct Transfer {
    protocol: Protocol,
    echo: bool,
    lanes: Lanes,
    decoder: Decoder,
    pub(super) inbox: Inbox,
    /// The sends that are echoes, oldest first. Each holds its message in the inbox until it has gone.
    echoes: VecDeque<OperationId>,
    last_operation: u64,
    completions: VecDeque<(OperationId, Completion)>,
    counters: TransferCounters,
    /// Set by the peer's CLOSE, to whether it has answered ours.
    peer_close: Option<bool>,
}

impl Transfer {
    pub(super) fn new(protocol: Protocol, echo: bool, budget: ReceiveBudget) -> Self {
        Self {
            protocol,
            echo,
            lanes: Lanes::new(),
            decoder: Decoder::default(),
            inbox: Inbox::new(budget),
            echoes: VecDeque::new(),
            last_operation: 0,
            completions: VecDeque::new(),
            counters: TransferCounters::default(),
            peer_close: None,
        }
    }

    pub(super) fn counters(&self) -> TransferCounters {
        let (queued, credit_stalls) = self.lanes.load();
        let messages_unread = self.inbox.unread() as u64;
        TransferCounters {
            messages_queued: queued as u64,
            messages_unread,
            credit_stalls,
            ..self.counters
        }
    }

    pub(super) fn peer_close(&self) -> Option<bool> {
        self.peer_close
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.lanes.load().0 == 0
    }

    pub(super) fn wire_up(&mut self, transport: Transport) {
        for declined in self.lanes.wire_up(Outbox::new(self.protocol, transport)) {
            let (Declined::Full(operation) | Declined::TooLarge { operation, .. }) = &declined;
            self.completions.push_back((operation.id, Completion::Failed(declined.into())));
        }
    }

    pub(super) fn send(&mut self, tag: u64, payload: Bytes) -> Result<OperationId, TransferError> {
        if payload.len() > MAX_MESSAGE {
            return Err(TransferError::TooLarge { len: payload.len(), limit: MAX_MESSAGE });
        }
        if self.protocol == Protocol::Raw && tag != 0 {
            return Err(TransferError::Tagged);
        }
        let id = self.next_operation();
        self.lanes.post(Operation { id, tag, payload })?;
        Ok(id)
    }

    pub(super) fn withdraw_send(&mut self, id: OperationId) -> bool {
        self.lanes.withdraw(id)
    }

    /// After the `end`, only messages that are already here can be received.
    pub(super) fn receive(
        &mut self,
        filter: TagFilter,
        end: Option<&End>,
    ) -> Result<OperationId, TransferError> {
        if self.echo {
            return Err(TransferError::Echoing);
        }
        let id = self.next_operation();
        match (self.inbox.claim(id, filter), end) {
            (Some(message), _) => self.report_match(Some((id, message))),
            (None, Some(end)) => return Err(TransferError::Ended(end.clone())),
            (None, None) if self.inbox.waiting_receives() >= MAX_PENDING => {
                return Err(TransferError::QueueFull);
            }
            (None, None) => self.inbox.wait(id, filter),
        }
        Ok(id)
    }

    pub(super) fn cancel_receive(&mut self, id: OperationId) {
        let matched = self.inbox.cancel(id);
        self.report_match(matched);
    }

    pub(super) fn handle_bytes(&mut self, mut bytes: &[u8]) -> Result<(), Violation> {
        if self.protocol == Protocol::Raw {
            let message = self.inbox.take_raw(bytes);
            self.deliver(message);
            return Ok(());
        }
        while let Some(piece) = self.decoder.next(&mut bytes)? {
            match piece {
                Piece::Header(Header::Close { answers: true })
                    if self.peer_close == Some(false) =>
                {
                    self.peer_close = Some(true);
                }
                _ if self.peer_close.is_some() => return Err(Violation::AfterClose),
                Piece::Payload(payload) => self.inbox.extend(payload),
                Piece::Header(header) => self.handle_header(header)?,
            }
            if let Some(message) = self.inbox.take_complete() {
                self.deliver(message);
            }
        }
        Ok(())
    }

    /// The next frame: credit first, since the peer may be waiting for it.
    pub(super) fn poll_frame(&mut self) -> Option<Frame> {
        self.post_echoes();
        if self.protocol == Protocol::Weft {
            self.inbox.replenish(self.echo);
            if let Some(limit) = self.inbox.window.poll_announcement() {
                return Some(Frame::new(Header::Credit { limit }, Bytes::new()));
            }
        }
        let (frame, finished) = self.lanes.outbox()?.poll_frame()?;
        if let Some(operation) = finished {
            self.counters.messages_sent += 1;
            self.counters.bytes_sent += operation.payload.len() as u64;
            self.complete_send(operation.id, Completion::Sent);
        }
        Some(frame)
    }

    pub(super) fn poll_completion(&mut self) -> Option<(OperationId, Completion)> {
        self.completions.pop_front()
    }

    /// Fails every operation that waits. Whole messages stay, to be received. Returns how many
    /// sends were lost.
    pub(super) fn fail_operations(&mut self, end: &End) -> usize {
        let failed = || Completion::Failed(TransferError::Ended(end.clone()));
        let sends = self.lanes.purge();
        self.counters.messages_unsent += sends.len() as u64;
        for operation in &sends {
            self.complete_send(operation.id, failed());
        }
        self.completions.extend(self.inbox.close().map(|id| (id, failed())));
        if self.echo {
            let id = self.next_operation();
            while self.inbox.claim(id, TagFilter::ANY).is_some() {
                self.inbox.consume(id);
            }
        }
        sends.len()
    }

    fn handle_header(&mut self, header: Header) -> Result<(), Violation> {
        match header {
            Header::First { segment, total, tag } => {
                self.inbox.begin_message(tag, total)?;
                self.inbox.begin_segment(segment)?;
            }
            Header::More { segment } => self.inbox.begin_segment(segment)?,
            Header::Credit { limit } => {
                self.lanes.outbox().into_iter().for_each(|lane| lane.raise_limit(limit))
            }
            Header::Close { answers } => self.peer_close = Some(answers),
        }
        Ok(())
    }

    fn deliver(&mut self, message: Message) {
        self.counters.messages_received += 1;
        self.counters.bytes_received += message.payload.len() as u64;
        let matched = self.inbox.hold(message);
        self.report_match(matched);
    }

    fn report_match(&mut self, matched: Option<Match>) {
        self.completions.extend(matched.map(|(id, message)| (id, Completion::Claimed(message))));
    }

    fn post_echoes(&mut self) {
        while self.echo && self.echoes.len() < MAX_ECHOES.min(self.inbox.unread()) {
            let id = self.next_operation();
            let Some(Message { tag, payload }) = self.inbox.claim(id, TagFilter::ANY) else {
                break;
            };
            if self.lanes.post(Operation { id, tag, payload }).is_err() {
                self.inbox.cancel(id);
                break;
            }
            self.echoes.push_back(id);
        }
    }

    fn complete_send(&mut self, id: OperationId, completion: Completion) {
        match self.echoes.pop_front_if(|echo| *echo == id) {
            Some(echo) => self.inbox.consume(echo),
            None => self.completions.push_back((id, completion)),
        }
    }

    fn next_operation(&mut self) -> OperationId {
        self.last_operation += 1;
        OperationId(self.last_operation)
    }
}
