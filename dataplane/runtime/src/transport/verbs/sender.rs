//! Splits a connection's frames into sends.

use std::{rc::Rc, time::Instant};

use bytes::{Buf, Bytes};
use weft_protocol::endpoint::{Endpoint, Frame};
use weft_rdma::{
    Error,
    verbs::{Buffer, Pinned, QueuePair, Source},
};

use super::device::{BUFFER_LEN, Domain};
use crate::Protocol;

/// A longer payload is registered and sent in place. Below this, registering costs more than
/// copying.
const MAX_COPIED: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Sender {
    /// A frame that has not all been sent.
    unsent: Option<Frame>,
    /// Its payload, if the device reads that in place.
    pinned: Option<Rc<Pinned<Bytes>>>,
}

impl Sender {
    pub(super) fn has_more(
        &mut self,
        now: Instant,
        domain: &Domain,
        endpoint: &mut Endpoint,
    ) -> bool {
        if self.unsent.is_none() {
            self.unsent = endpoint.poll_frame(now);
            let long = self
                .unsent
                .as_ref()
                .map(Frame::payload)
                .filter(|payload| payload.len() > MAX_COPIED);
            // If the memory cannot be locked, the payload is copied instead.
            self.pinned = long
                .and_then(|payload| Pinned::source(&domain.protection, payload.clone()).ok())
                .map(Rc::new);
        }
        self.unsent.is_some()
    }

    /// After [`Self::has_more`], sends for as long as there are frames and unreserved buffers. Most
    /// of these sends are unsignalled, and the last is always signalled.
    pub(super) fn send_run(
        &mut self,
        now: Instant,
        protocol: Protocol,
        (pair, domain): (&QueuePair, &Domain),
        endpoint: &mut Endpoint,
        mut buffer: Buffer,
    ) -> Result<(), Error> {
        loop {
            let source = self.next(now, protocol, domain, endpoint, buffer);
            // Sends to a raw peer are all signalled, because only completions show that a slow one
            // is still alive.
            let goes_on = protocol == Protocol::Weft
                && pair.send_room() > 1
                && self.has_more(now, domain, endpoint);
            let Some(next) = goes_on.then(|| domain.unreserved_send_buffer()).flatten() else {
                return pair.send(source);
            };
            pair.send_before_another(source)?;
            buffer = next;
        }
    }

    fn next(
        &mut self,
        now: Instant,
        protocol: Protocol,
        domain: &Domain,
        endpoint: &mut Endpoint,
        mut buffer: Buffer,
    ) -> Source {
        if let (Some(frame), Some(payload)) = (&mut self.unsent, self.pinned.clone())
            && frame.remaining() == frame.payload().len()
        {
            let (offset, len) =
                (payload.size() - frame.remaining(), frame.remaining().min(BUFFER_LEN));
            frame.advance(len);
            self.unsent.take_if(|frame| !frame.has_remaining());
            return Source::Part { payload, offset, len };
        }
        let mut len = 0;
        while let Some(frame) = &mut self.unsent {
            let in_place = if self.pinned.is_some() { frame.payload().len() } else { 0 };
            let count = (frame.remaining() - in_place).min(buffer.len() - len);
            frame.copy_to_slice(&mut buffer[len..][..count]);
            len += count;
            if frame.has_remaining() {
                break;
            }
            self.unsent = None;
            // weft's frames are a byte stream, so small ones share a send. A raw message is one send.
            if protocol == Protocol::Weft {
                self.has_more(now, domain, endpoint);
            }
        }
        Source::Copied { buffer, len }
    }
}
