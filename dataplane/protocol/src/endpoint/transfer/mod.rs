//! A connection's data path: the operations that its user posts, and the frames that carry them.

mod input;

use std::collections::VecDeque;

use bytes::Bytes;

use super::{
    Config, DeviceCall, DeviceEvent, Domain, End, MAX_PENDING, Operation, OperationId, Output,
    TransferCounters, TransferError,
    effects::Effects,
    frame::{Decoder, Frame, Header},
    inbox::{Inbox, Label, Match, Message, TagFilter, Wanted},
    lanes::{Lanes, Route, Routed},
    memory::MemoryLane,
    operation::Posted,
    outbox::Parameters,
    queue::PendingQueue,
    transport_lanes::TransportLanes,
};
use crate::Protocol;

/// The most echoes queued at once: enough to fill a write, and few enough that finding the next one
/// stays cheap.
const MAX_ECHOES: usize = 64;

/// The result of an operation that had to wait.
#[derive(Debug, PartialEq, Eq)]
pub enum Completion {
    /// It succeeded. For a message, that means that the transport has taken its last byte.
    Done(Output),
    /// A receive has claimed a message, and must now be consumed or cancelled.
    Claimed(Message),
    Failed(TransferError),
}

pub(super) struct Transfer {
    protocol: Protocol,
    echo: bool,
    drops_echoes: bool,
    max_eager: usize,
    pub(super) domain: Domain,
    pub(super) lanes: Lanes,
    /// `Some` from wire-up until nothing more can be sent.
    transport_lanes: Option<Box<TransportLanes>>,
    effects: Effects,
    decoder: Decoder,
    pub(super) inbox: Inbox,
    /// The echo sends, oldest first. Each keeps its message in the inbox until it has been sent.
    echoes: VecDeque<OperationId>,
    last_operation: u64,
    completions: VecDeque<(OperationId, Completion)>,
    counters: TransferCounters,
    /// Set when only the close remains. The peer's later requests are ignored.
    is_finishing: bool,
    /// `Some` once the peer's CLOSE has arrived. True if it answered ours.
    peer_close: Option<bool>,
}

impl Transfer {
    pub(super) fn new(protocol: Protocol, echo: bool, config: &Config) -> Self {
        Self {
            protocol,
            echo,
            drops_echoes: config.one_way,
            max_eager: config.max_eager,
            domain: config.domain.clone(),
            lanes: Lanes::new(),
            transport_lanes: None,
            effects: Effects::default(),
            decoder: Decoder::default(),
            inbox: Inbox::new(config.budget.clone()),
            echoes: VecDeque::new(),
            last_operation: 0,
            completions: VecDeque::new(),
            counters: TransferCounters::default(),
            is_finishing: false,
            peer_close: None,
        }
    }

    pub(super) fn counters(&self) -> TransferCounters {
        let outbox = self.transport_lanes.as_ref().map(|transport_lanes| &transport_lanes.outbox);
        let queues = self.lanes.held().chain(outbox.map(|outbox| &outbox.queue));
        TransferCounters {
            messages_queued: queues.map(PendingQueue::messages).sum::<usize>() as u64,
            messages_unread: self.inbox.unread() as u64,
            credit_stalls: outbox.map_or(self.counters.credit_stalls, |outbox| outbox.stalls),
            ..self.counters
        }
    }

    pub(super) fn peer_close(&self) -> Option<bool> {
        self.peer_close
    }

    /// Whether every operation of this side's has completed.
    pub(super) fn is_flushed(&self) -> bool {
        self.lanes.held().all(|queue| queue.front().is_none())
            && self.transport_lanes.as_ref().is_none_or(|transport_lanes| transport_lanes.is_idle())
    }

    pub(super) fn wire_up(&mut self, parameters: Parameters) {
        let transport_lanes = self
            .transport_lanes
            .insert(TransportLanes::new(parameters, self.max_eager, &self.domain).into());
        for Routed { lane, posted } in self.lanes.wire_up(parameters.is_weft()) {
            transport_lanes.post(lane, posted, &mut self.effects);
        }
        self.report_finished();
    }

    #[inline]
    pub(super) fn post(&mut self, operation: Operation) -> Result<OperationId, TransferError> {
        let id = self.next_operation();
        self.post_as(id, operation)?;
        self.report_finished();
        Ok(id)
    }

    /// Cancels an operation, unless it may still take effect.
    pub(super) fn withdraw(&mut self, id: OperationId) -> bool {
        let withdrawn = match &mut self.transport_lanes {
            Some(transport_lanes) => transport_lanes.withdraw(id, &mut self.effects),
            None => self.lanes.withdraw(id),
        };
        if let Some(posted) = withdrawn {
            self.effects.finish(posted, Err(TransferError::Cancelled));
        }
        self.report_finished()
    }

    /// Cancels every operation of the user's that has not started, and returns how many there were.
    pub(super) fn purge(&mut self) -> usize {
        let held = self.lanes.held().flat_map(PendingQueue::ids);
        let unstarted = held.chain(
            self.transport_lanes.iter().flat_map(|transport_lanes| transport_lanes.unstarted()),
        );
        let ids: Vec<_> = unstarted.filter(|id| !self.echoes.contains(id)).collect();
        ids.into_iter().filter(|&id| self.withdraw(id)).count()
    }

    /// Posts a receive. If `end` is set, only a message that has already arrived can match.
    pub(super) fn receive(
        &mut self,
        filter: TagFilter,
        end: Option<&End>,
    ) -> Result<OperationId, TransferError> {
        if self.echo {
            return Err(TransferError::Echoing);
        }
        let id = self.next_operation();
        match (self.inbox.claim(id, Wanted::Tags(filter)), end) {
            (Some((label, payload)), _) => self.report_match(Some((id, label.message(payload)))),
            (None, Some(end)) => return Err(TransferError::Ended(end.clone())),
            (None, None) if self.inbox.waiting_receives() >= MAX_PENDING => {
                return Err(TransferError::QueueFull);
            }
            (None, None) => self.inbox.wait(id, filter),
        }
        Ok(id)
    }

    pub(super) fn claim_active(&mut self, handler: u16) -> Option<(OperationId, Message)> {
        if self.echo {
            return None;
        }
        let id = self.next_operation();
        let (label, payload) = self.inbox.claim(id, Wanted::Handler(handler))?;
        Some((id, label.message(payload)))
    }

    pub(super) fn cancel_receive(&mut self, id: OperationId) {
        let matched = self.inbox.cancel(id);
        self.report_match(matched);
    }

    /// Queues a keepalive PING. Returns false on a raw connection, which has none.
    pub(super) fn ping(&mut self) -> bool {
        let transport_lanes = self
            .transport_lanes
            .as_mut()
            .filter(|transport_lanes| transport_lanes.memory.is_some());
        transport_lanes.map(|transport_lanes| transport_lanes.pings.request()).is_some()
    }

    /// Stops accepting the peer's requests, which could delay a close for ever.
    pub(super) fn stop_serving_peer(&mut self) {
        self.is_finishing = true;
        if let Some(memory) = self.memory_mut() {
            memory.server.stop_serving();
        }
    }

    /// The next frame: credit first, since the peer may be waiting for it.
    pub(super) fn poll_frame(&mut self) -> Option<Frame> {
        loop {
            self.post_echoes();
            if self.protocol == Protocol::Weft {
                self.inbox.replenish(self.echo);
                if let Some(limit) = self.inbox.window.poll_announcement() {
                    return Some(Header::Credit { limit }.into());
                }
            }
            let frame = self.transport_lanes.as_mut()?.poll_frame(&mut self.effects);
            // An operation that finishes without a frame, such as a fence, may let another start.
            if !self.report_finished() || frame.is_some() {
                return frame;
            }
        }
    }

    pub(super) fn poll_device(&mut self) -> Option<DeviceCall> {
        if self.effects.calls.is_empty() {
            self.transport_lanes.as_mut()?.advance(&mut self.effects);
            self.report_finished();
        }
        self.effects.calls.pop_front()
    }

    pub(super) fn handle_device(&mut self, event: DeviceEvent) {
        let Some(transport_lanes) = &mut self.transport_lanes else { return };
        transport_lanes.handle_device(event, &mut self.effects);
        self.collect_fetched();
        self.report_finished();
    }

    #[inline]
    pub(super) fn poll_completion(&mut self) -> Option<(OperationId, Completion)> {
        self.completions.pop_front()
    }

    pub(super) fn shrink(&mut self) {
        self.completions.shrink_to_fit();
        self.echoes.shrink_to_fit();
        self.inbox.shrink();
    }

    /// The total capacity of its queues.
    #[cfg(test)]
    pub(super) fn capacity(&self) -> usize {
        self.completions.capacity() + self.echoes.capacity() + self.inbox.capacity()
    }

    /// Closes the lanes, and fails every operation that waits, oldest first. Whole messages stay, to
    /// be received. Returns how many operations were lost.
    pub(super) fn fail_operations(&mut self, end: &End) -> usize {
        let mut unfinished = Vec::new();
        let transports = self.lanes.close(&mut unfinished);
        if let Some(mut transport_lanes) = self.transport_lanes.take() {
            self.counters.credit_stalls = transport_lanes.outbox.stalls;
            transports.into_iter().for_each(|lane| transport_lanes.close(lane, &mut unfinished));
        }
        unfinished.sort_unstable_by_key(|posted| posted.id);
        let (lost, error) = (unfinished.len(), TransferError::Ended(end.clone()));
        for posted in unfinished {
            self.effects.finish(posted, Err(error.clone()));
        }
        self.report_finished();
        self.effects = Effects::default();
        self.completions
            .extend(self.inbox.close().map(|id| (id, Completion::Failed(error.clone()))));
        if self.echo {
            let id = self.next_operation();
            while self.inbox.claim(id, Wanted::Any).is_some() {
                self.inbox.consume(id);
            }
        }
        lost
    }

    /// Posts an operation with this id. Returns its error if it is refused at once.
    fn post_as(&mut self, id: OperationId, operation: Operation) -> Result<(), TransferError> {
        if let (Protocol::Raw, Operation::Send { tag: 1.., .. }) = (self.protocol, &operation) {
            return Err(TransferError::Tagged);
        }
        let mut posted = Posted { id, operation };
        match (self.lanes.route(&mut posted), &mut self.transport_lanes) {
            (Route::Transport(lane), Some(transport_lanes)) => {
                transport_lanes.post(lane, posted, &mut self.effects)
            }
            (route, _) => route.end(posted, &mut self.effects),
        }
        let declined = self.effects.finished.pop_back_if(|it| it.id == id && it.error().is_some());
        declined.map_or(Ok(()), |declined| {
            let result = declined.into_result();
            self.lanes.complete(id, &result);
            result.map(drop)
        })
    }

    fn memory_mut(&mut self) -> Option<&mut MemoryLane> {
        self.transport_lanes.as_mut()?.memory.as_mut()
    }

    fn report_match(&mut self, matched: Option<Match>) {
        if let Some((id, message)) = matched {
            self.completions.push_back((id, Completion::Claimed(message)));
        }
    }

    fn post_echoes(&mut self) {
        while self.echo && self.echoes.len() < MAX_ECHOES.min(self.inbox.unread()) {
            let id = self.next_operation();
            let Some((label, payload)) = self.inbox.claim(id, Wanted::Any) else { break };
            if self.drops_echoes {
                self.inbox.consume(id);
                continue;
            }
            match self.post_as(id, echo_of(label, payload)) {
                Ok(()) => self.echoes.push_back(id),
                Err(TransferError::QueueFull) => return drop(self.inbox.cancel(id)),
                Err(_) => self.inbox.consume(id),
            }
        }
    }

    /// Reports the finished operations, each exactly once, and returns whether there were any.
    #[inline]
    fn report_finished(&mut self) -> bool {
        let any = !self.effects.finished.is_empty();
        if any {
            self.complete_finished();
        }
        any
    }

    fn complete_finished(&mut self) {
        while let Some(finished) = self.effects.finished.pop_front() {
            self.counters.count(&finished);
            let (id, result) = (finished.id, finished.into_result());
            self.lanes.complete(id, &result);
            match self.echoes.iter().position(|echo| *echo == id) {
                Some(index) => {
                    self.echoes.remove(index);
                    self.inbox.consume(id);
                }
                None => self
                    .completions
                    .push_back((id, result.map_or_else(Completion::Failed, Completion::Done))),
            }
        }
    }

    fn next_operation(&mut self) -> OperationId {
        self.last_operation += 1;
        OperationId(self.last_operation)
    }
}

fn echo_of(label: Label, payload: Bytes) -> Operation {
    match label {
        Label::Tag(tag) => Operation::Send { tag, payload: payload.into() },
        Label::Handler(handler) => Operation::SendActive { handler, payload: payload.into() },
    }
}
