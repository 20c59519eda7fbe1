//! Dispatches the peer's frames to the parts of the connection.

use bytes::Bytes;

use super::Transfer;
use crate::{
    Protocol,
    endpoint::{
        frame::{Header, Piece, Violation},
        inbox::Label,
        memory::MemoryLane,
    },
};

/// Far more replies and device calls than a correct peer can cause to be queued.
///
/// Limit (Transfers): Replies that a peer has asked for and not read.
/// Past it: The connection ends with a protocol error.
const MAX_QUEUED_REPLIES: usize = 256;
const NO_MEMORY_LANE: Violation = Violation::Unexpected("a frame for remote memory");

impl Transfer {
    pub(in crate::endpoint) fn handle_bytes(&mut self, bytes: &[u8]) -> Result<(), Violation> {
        let result = match self.protocol {
            Protocol::Weft => self.handle_frames(bytes),
            Protocol::Raw => {
                let payload = self.inbox.take_raw(bytes);
                self.deliver(Label::Tag(0), payload);
                Ok(())
            }
        };
        self.report_finished();
        result
    }

    pub(in crate::endpoint) fn awaited_payload(&self) -> usize {
        self.decoder.missing_of_segment()
    }

    pub(in crate::endpoint) fn fill_payload(&mut self, fill: impl FnOnce(&mut Vec<u8>)) -> usize {
        let len = self.inbox.fill(self.awaited_payload(), fill);
        self.decoder.skip(len);
        if let Some((label, payload)) = self.inbox.take_complete() {
            self.deliver(label, payload);
        }
        len
    }

    /// Whether budget is reserved for a message that only the peer is delaying. An RDMA read in
    /// progress does not count, because the device has its own timeouts.
    pub(in crate::endpoint) fn awaits_borrowed_bytes(&self) -> bool {
        let memory = self
            .transport_lanes
            .as_ref()
            .and_then(|transport_lanes| transport_lanes.memory.as_ref());
        self.inbox.has_borrowed_for_arriving()
            && !(self.inbox.is_fetching() && memory.is_some_and(MemoryLane::is_device_busy))
    }

    /// Ends a rendezvous, if its read has ended. A message that could not be read will come in frames.
    pub(super) fn collect_fetched(&mut self) {
        let Some(fetched) = self.memory_mut().and_then(MemoryLane::poll_fetched) else { return };
        self.effects.send(Header::Fetched { was_read: fetched.is_some() });
        if let Some((label, payload)) = self.inbox.end_fetch(fetched) {
            self.counters.messages_fetched += 1;
            self.deliver(label, payload);
        }
    }

    fn handle_frames(&mut self, mut bytes: &[u8]) -> Result<(), Violation> {
        while let Some(piece) = self.decoder.next(&mut bytes)? {
            match (piece, self.peer_close) {
                (Piece::Header(Header::Close { answers }, _), None)
                | (Piece::Header(Header::Close { answers: answers @ true }, _), Some(false)) => {
                    self.peer_close = Some(answers);
                }
                (_, Some(_)) => return Err(Violation::AfterClose),
                (Piece::Header(header, body), None) => self.handle_header(header, &body)?,
                (Piece::Payload(Header::First { .. } | Header::More { .. }, payload), None) => {
                    self.inbox.extend(payload)
                }
                (Piece::Payload(header, payload), None) => {
                    self.memory_mut().ok_or(NO_MEMORY_LANE)?.handle_payload(header, payload)?;
                }
            }
            // A fetch also ends here if the peer could not create a queue pair for it.
            self.collect_fetched();
            if let Some((label, payload)) = self.inbox.take_complete() {
                self.deliver(label, payload);
            }
            if self.effects.frames.len() + self.effects.calls.len() > MAX_QUEUED_REPLIES {
                return Err(Violation::Flood);
            }
        }
        Ok(())
    }

    fn handle_header(&mut self, header: Header, body: &[u8]) -> Result<(), Violation> {
        let (Some(transport_lanes), effects) = (&mut self.transport_lanes, &mut self.effects)
        else {
            return Ok(());
        };
        let memory = transport_lanes.memory.as_mut().ok_or(NO_MEMORY_LANE);
        match header {
            Header::First { segment, total, label } => {
                self.inbox.begin_message(label, total)?;
                // Grant credit for the rest now, so that the sender continues and the message needs
                // one allocation.
                if segment < total {
                    self.inbox.window.check(segment.into())?;
                    self.inbox.replenish(self.echo);
                }
                self.inbox.begin_segment(segment)?;
            }
            Header::More { segment } => self.inbox.begin_segment(segment)?,
            Header::Cancel => self.inbox.drop_arriving()?,
            Header::Credit { limit } => transport_lanes.outbox.raise_limit(limit),
            Header::Ping { number } => transport_lanes.pings.handle_ping(number),
            Header::Pong { number } => {
                transport_lanes.pings.handle_pong(number, effects)?;
                transport_lanes.outbox.handle_pong(number, effects);
                transport_lanes.send_window.iter_mut().for_each(|it| it.handle_pong(number));
            }
            Header::Fetch(_) if self.is_finishing => {}
            Header::Fetch(key) => memory?.fetch(key, self.inbox.begin_fetch()?)?,
            Header::Fetched { was_read } => {
                transport_lanes.outbox.handle_fetched(was_read, effects)?
            }
            _ => memory?.handle_header(header, body, effects)?,
        }
        Ok(())
    }

    fn deliver(&mut self, label: Label, payload: Bytes) {
        self.counters.messages_received += 1;
        self.counters.bytes_received += payload.len() as u64;
        let matched = self.inbox.hold(label, payload);
        self.report_match(matched);
    }
}
