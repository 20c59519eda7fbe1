//! Copies a connection's frames into sends.

use std::time::Instant;

use bytes::Buf;
use weft_protocol::endpoint::{Endpoint, Frame};
use weft_rdma::{
    Error,
    verbs::{Buffer, QueuePair, Source},
};

use super::device::Domain;
use crate::Protocol;

#[derive(Default)]
pub(super) struct Sender {
    /// A frame that has not all been sent.
    unsent: Option<Frame>,
}

impl Sender {
    pub(super) fn has_more(&mut self, now: Instant, endpoint: &mut Endpoint) -> bool {
        if self.unsent.is_none() {
            self.unsent = endpoint.poll_frame(now);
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
            let source = self.fill(now, protocol, endpoint, buffer);
            // Sends to a raw peer are all signalled, because only completions show that a slow one
            // is still alive.
            let goes_on =
                protocol == Protocol::Weft && pair.send_room() > 1 && self.has_more(now, endpoint);
            let Some(next) = goes_on.then(|| domain.unreserved_send_buffer()).flatten() else {
                return pair.send(source);
            };
            pair.send_before_another(source)?;
            buffer = next;
        }
    }

    fn fill(
        &mut self,
        now: Instant,
        protocol: Protocol,
        endpoint: &mut Endpoint,
        mut buffer: Buffer,
    ) -> Source {
        let mut len = 0;
        while let Some(frame) = &mut self.unsent {
            let count = frame.remaining().min(buffer.len() - len);
            frame.copy_to_slice(&mut buffer[len..][..count]);
            len += count;
            if frame.has_remaining() {
                break;
            }
            self.unsent = None;
            // weft's frames are a byte stream, so small ones share a send. A raw message is one send.
            if protocol == Protocol::Weft {
                self.has_more(now, endpoint);
            }
        }
        Source::Copied { buffer, len }
    }
}
