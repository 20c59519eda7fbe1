//! The lane for messages. It splits them into frames within the peer's credit, or exposes a large
//! one for the peer's device to read.

use bytes::Bytes;

use super::{
    DeviceCall, MAX_ACTIVE_MESSAGE, MAX_MESSAGE, MAX_RAW_VERBS_MESSAGE, Operation, OperationId,
    Output, Payload, RemoteKey, TransferError,
    credit::{MESSAGE_COST, WINDOW},
    effects::Effects,
    frame::{Frame, Header, Violation},
    inbox::Label,
    operation::Posted,
    pings::Pings,
    queue::{Declined, PendingQueue},
};
use crate::{Protocol, Transport};

/// The longest frame payload: short enough that a CREDIT frame does not wait long behind it.
pub(super) const MAX_SEGMENT: usize = 256 * 1024;

/// An established connection's protocol and transport.
#[derive(Clone, Copy)]
pub(super) struct Parameters {
    pub(super) protocol: Protocol,
    pub(super) transport: Transport,
}

impl Parameters {
    /// A raw connection carries only untagged messages: no remote memory, active messages or PINGs.
    pub(super) fn is_weft(self) -> bool {
        self.protocol == Protocol::Weft
    }

    pub(super) fn is_one_sided(self) -> bool {
        self.is_weft() && self.transport == Transport::Verbs
    }
}

/// The progress of the first operation in the queue.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Head {
    Fresh,
    /// This many of its bytes have been sent.
    Streaming(usize),
    /// A rendezvous that waits for credit for the whole message.
    Announced,
    Exposing,
    /// A rendezvous that the receiver is reading.
    Exposed,
    /// A flush that waits for the answer to this PING.
    Flushing(u64),
}

pub(super) struct Outbox {
    parameters: Parameters,
    max_eager: usize,
    pub(super) queue: PendingQueue,
    head: Head,
    sent: u64,
    limit: u64,
    stalled: bool,
    pub(super) stalls: u64,
}

impl Outbox {
    pub(super) fn new(parameters: Parameters, max_eager: usize) -> Self {
        let queue = PendingQueue::default();
        Self {
            parameters,
            max_eager,
            queue,
            head: Head::Fresh,
            sent: 0,
            limit: WINDOW,
            stalled: false,
            stalls: 0,
        }
    }

    #[inline]
    pub(super) fn post(&mut self, mut posted: Posted) -> Result<(), Declined> {
        let Parameters { protocol, transport } = self.parameters;
        let limit = match (&mut posted.operation, protocol, transport) {
            (Operation::Send { tag: 1.., .. }, Protocol::Raw, _) => {
                return Err(Declined::new(posted, TransferError::Tagged));
            }
            (Operation::Send { payload, .. }, Protocol::Raw, Transport::Verbs) => {
                // Each frame is one send, and so one message, so the parts must be joined.
                *payload = payload.joined().into();
                MAX_RAW_VERBS_MESSAGE
            }
            (Operation::Send { .. }, ..) => MAX_MESSAGE,
            (Operation::SendActive { .. } | Operation::Flush, Protocol::Weft, _) => {
                MAX_ACTIVE_MESSAGE
            }
            _ => return Err(Declined::unsupported(posted)),
        };
        self.queue.push(posted, limit)
    }

    /// The operations that have had no effect yet.
    pub(super) fn unstarted(&self) -> impl Iterator<Item = OperationId> {
        let started = self.queue.front().filter(|_| self.head != Head::Fresh).map(|head| head.id);
        self.queue.ids().filter(move |id| Some(*id) != started)
    }

    /// Cancels an operation, unless the peer may still receive it.
    pub(super) fn withdraw(&mut self, id: OperationId, effects: &mut Effects) -> Option<Posted> {
        if let Some(head) = self.queue.front().filter(|head| head.id == id) {
            let progress = match self.head {
                Head::Fresh | Head::Flushing(_) => None,
                Head::Announced => Some(0),
                Head::Streaming(progress) if self.parameters.is_weft() => Some(progress),
                Head::Streaming(_) | Head::Exposing | Head::Exposed => return None,
            };
            if let Some(progress) = progress {
                // A cancelled message costs its full credit, so that the receiver frees what it had
                // reserved.
                self.sent += (head.operation.size() - progress) as u64;
                effects.send(Header::Cancel);
            }
            self.head = Head::Fresh;
        }
        self.queue.remove(id)
    }

    pub(super) fn raise_limit(&mut self, limit: u64) {
        self.limit = self.limit.max(limit);
    }

    pub(super) fn handle_pong(&mut self, number: u64, effects: &mut Effects) {
        if matches!(self.head, Head::Flushing(awaited) if awaited <= number) {
            self.finish_head(effects);
        }
    }

    /// A message that could not be exposed is sent in frames.
    pub(super) fn handle_exposed(&mut self, key: Option<RemoteKey>, effects: &mut Effects) {
        if self.head == Head::Exposing {
            self.head = key.map_or(Head::Streaming(0), |_| Head::Exposed);
            effects.frames.extend(key.map(|key| Header::Fetch(key).into()));
        }
    }

    pub(super) fn handle_fetched(
        &mut self,
        was_read: bool,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        let head = self.queue.front().filter(|_| self.head == Head::Exposed);
        let len = head.ok_or(Violation::Unexpected("the end of a rendezvous"))?.operation.size();
        effects.call(DeviceCall::Unexpose);
        self.head = Head::Streaming(0);
        if was_read {
            self.sent += len as u64;
            self.finish_head(effects);
        }
        Ok(())
    }

    pub(super) fn poll_frame(
        &mut self,
        oldest_elsewhere: Option<OperationId>,
        pings: &mut Pings,
        effects: &mut Effects,
    ) -> Option<Frame> {
        let (label, payload) = match &self.queue.next(oldest_elsewhere)?.operation {
            Operation::Send { tag, payload } => (Label::Tag(*tag), payload),
            Operation::SendActive { handler, payload } => (Label::Handler(*handler), payload),
            _ if self.head == Head::Fresh => {
                self.head = Head::Flushing(pings.request());
                return pings.poll_frame();
            }
            _ => return None,
        };
        let (total, room) = (payload.len(), self.room());
        let is_rendezvous =
            self.parameters.is_one_sided() && total > self.max_eager && payload.parts().len() == 1;
        let needed = match self.head {
            // A first frame may be empty: it tells the receiver how much room the message needs.
            Head::Fresh => MESSAGE_COST,
            Head::Streaming(_) => 1,
            Head::Announced => total as u64,
            Head::Exposing | Head::Exposed | Head::Flushing(_) => return None,
        };
        let was_stalled = std::mem::replace(&mut self.stalled, room < needed);
        if self.stalled {
            self.stalls += u64::from(!was_stalled);
            return None;
        }
        let fits = total <= MAX_SEGMENT && room >= MESSAGE_COST + total as u64;
        if self.head == Head::Fresh && fits && !is_rendezvous && payload.parts().len() == 1 {
            return self.whole_frame(label, effects);
        }
        let (frame, progress) = match self.head {
            Head::Fresh => {
                let room = if is_rendezvous { 0 } else { room - MESSAGE_COST };
                let bytes = segment(payload, 0, room);
                let (len, total) = (bytes.len(), total as u32);
                self.sent += MESSAGE_COST + len as u64;
                (self.frame(Header::First { segment: len as u32, total, label }, bytes), len)
            }
            Head::Streaming(progress) => {
                let bytes = segment(payload, progress, room);
                let len = bytes.len();
                self.sent += len as u64;
                (self.frame(Header::More { segment: len as u32 }, bytes), progress + len)
            }
            _ => {
                effects.call(DeviceCall::Expose(payload.joined()));
                self.head = Head::Exposing;
                return None;
            }
        };
        match self.head {
            _ if progress == total => self.finish_head(effects),
            Head::Fresh if is_rendezvous => self.head = Head::Announced,
            _ => self.head = Head::Streaming(progress),
        }
        Some(frame)
    }

    /// Sends a message that fits one frame, moving its buffer into the frame.
    #[inline]
    fn whole_frame(&mut self, label: Label, effects: &mut Effects) -> Option<Frame> {
        effects.note_finished(self.queue.front()?, Ok(Output::Nothing));
        let sent = self.queue.pop()?;
        let (Operation::Send { payload, .. } | Operation::SendActive { payload, .. }) =
            sent.operation
        else {
            return None;
        };
        let (total, bytes) = (payload.len() as u32, payload.into_joined());
        self.sent += MESSAGE_COST + u64::from(total);
        Some(self.frame(Header::First { segment: total, total, label }, bytes))
    }

    fn room(&self) -> u64 {
        match self.parameters.protocol {
            Protocol::Weft => self.limit.saturating_sub(self.sent),
            Protocol::Raw => u64::MAX,
        }
    }

    #[inline]
    fn frame(&self, header: Header, bytes: Bytes) -> Frame {
        match self.parameters.protocol {
            Protocol::Weft => Frame::new(header, bytes),
            Protocol::Raw => Frame::bare(bytes),
        }
    }

    fn finish_head(&mut self, effects: &mut Effects) {
        self.head = Head::Fresh;
        if let Some(posted) = self.queue.pop() {
            effects.finish(posted, Ok(Output::Nothing));
        }
    }
}

fn segment(payload: &Payload, offset: usize, room: u64) -> Bytes {
    payload.segment(offset, room.min(MAX_SEGMENT as u64) as usize)
}
