//! The message and memory lanes of an established connection, and the ordering between them.
//!
//! An operation starts only when every older one on the other lane has completed. So a message
//! never overtakes a put, and operations complete in the order in which they were posted.

use bytes::Buf;

use super::{
    DeviceEvent, Domain, Frame, Operation, OperationId,
    effects::Effects,
    lanes::LaneKind,
    memory::MemoryLane,
    operation::Posted,
    outbox::{Outbox, Parameters},
    pings::Pings,
    send_window::SendWindow,
};

pub(super) struct TransportLanes {
    pub(super) outbox: Outbox,
    pub(super) pings: Pings,
    /// `Some` for weft's protocol on verbs.
    pub(super) send_window: Option<SendWindow>,
    /// `None` on a raw connection.
    pub(super) memory: Option<MemoryLane>,
    /// Replies to the peer alternate with this side's own frames, so that neither starves.
    is_peers_turn: bool,
}

impl TransportLanes {
    pub(super) fn new(parameters: Parameters, max_eager: usize, domain: &Domain) -> Self {
        let memory = parameters
            .is_weft()
            .then(|| MemoryLane::new(domain.clone(), parameters.is_one_sided()));
        Self {
            outbox: Outbox::new(parameters, max_eager),
            pings: Pings::default(),
            send_window: parameters.is_one_sided().then(SendWindow::default),
            memory,
            is_peers_turn: false,
        }
    }

    #[inline]
    pub(super) fn post(&mut self, lane: LaneKind, posted: Posted, effects: &mut Effects) {
        let taken = match (lane, &mut self.memory) {
            (LaneKind::Memory, Some(memory)) => memory.post(posted),
            (LaneKind::Messages, Some(_)) if matches!(posted.operation, Operation::Check) => {
                self.pings.check(posted)
            }
            _ => self.outbox.post(posted),
        };
        taken.unwrap_or_else(|declined| effects.decline(declined));
    }

    pub(super) fn is_idle(&self) -> bool {
        self.oldest_message().or(self.oldest_access()).is_none() && !self.pings.has_checks()
    }

    /// The operations that have had no effect yet.
    pub(super) fn unstarted(&self) -> impl Iterator<Item = OperationId> {
        self.outbox.unstarted().chain(self.memory.iter().flat_map(|memory| memory.queue.ids()))
    }

    pub(super) fn withdraw(&mut self, id: OperationId, effects: &mut Effects) -> Option<Posted> {
        let withdrawn = self.outbox.withdraw(id, effects).or_else(|| self.pings.withdraw(id));
        withdrawn.or_else(|| self.memory.as_mut()?.queue.remove(id))
    }

    /// Moves a lane's operations to `unfinished`. `self` must be dropped afterwards.
    pub(super) fn close(&mut self, lane: LaneKind, unfinished: &mut Vec<Posted>) {
        match lane {
            LaneKind::Messages => {
                unfinished.extend(std::mem::take(&mut self.outbox.queue).into_operations());
                unfinished.extend(self.pings.take_checks());
            }
            LaneKind::Memory => {
                self.memory.take().into_iter().for_each(|memory| memory.close(unfinished))
            }
        }
    }

    pub(super) fn poll_frame(&mut self, effects: &mut Effects) -> Option<Frame> {
        if let Some(frame) = effects.frames.pop_front().or_else(|| self.pings.poll_frame()) {
            return Some(frame);
        }
        self.is_peers_turn = !self.is_peers_turn;
        let frame = match self.is_peers_turn {
            true => self.poll_reply().or_else(|| self.poll_own(effects)),
            false => self.poll_own(effects).or_else(|| self.poll_reply()),
        };
        if let (None, Some(window)) = (&frame, &mut self.send_window) {
            window.end_send();
        }
        frame
    }

    /// Gives the device all the work that can start.
    pub(super) fn advance(&mut self, effects: &mut Effects) {
        let oldest = self.oldest_message();
        if let Some(memory) = &mut self.memory {
            memory.advance(oldest, effects);
        }
    }

    pub(super) fn handle_device(&mut self, event: DeviceEvent, effects: &mut Effects) {
        match (event, &mut self.memory) {
            (DeviceEvent::Exposed(key), _) => self.outbox.handle_exposed(key, effects),
            (event, Some(memory)) => memory.handle_device(event, effects),
            (_, None) => {}
        }
    }

    #[inline]
    fn poll_reply(&mut self) -> Option<Frame> {
        self.memory.as_mut()?.server.poll_frame()
    }

    #[inline]
    fn poll_own(&mut self, effects: &mut Effects) -> Option<Frame> {
        let (message, access) = (self.oldest_message(), self.oldest_access());
        let frame = match &mut self.send_window {
            None => self.outbox.poll_frame(access, &mut self.pings, effects),
            Some(window) if window.is_open() => self
                .outbox
                .poll_frame(access, &mut self.pings, effects)
                .inspect(|frame| window.note_frame(frame.remaining(), &mut self.pings)),
            Some(_) => None,
        };
        frame.or_else(|| self.memory.as_mut()?.poll_request(message, effects))
    }

    fn oldest_message(&self) -> Option<OperationId> {
        self.outbox.queue.front().map(|posted| posted.id)
    }

    fn oldest_access(&self) -> Option<OperationId> {
        self.memory.as_ref()?.oldest()
    }
}
