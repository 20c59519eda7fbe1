//! The bytes that a session has written and its peer has yet to acknowledge.

use std::collections::VecDeque;

use bytes::{Buf, Bytes, BytesMut};

use super::frame::Frame;

/// Shorter data is cheaper to copy than to keep track of.
const COPY_BELOW: usize = 256;

/// Holds long data by reference, so that it is copied only into packets.
#[derive(Default)]
pub(super) struct SendBuffer {
    /// Each piece with its offset in the stream.
    pieces: VecDeque<(u64, Bytes)>,
    /// The last piece, which is still growing.
    tail: BytesMut,
    tail_start: u64,
}

impl SendBuffer {
    /// The offset after the last byte.
    pub(super) fn end(&self) -> u64 {
        self.tail_start + self.tail.len() as u64
    }

    pub(super) fn push_frame(&mut self, frame: Frame) {
        frame.encode(&mut self.tail);
    }

    pub(super) fn push_data(&mut self, data: Bytes) {
        if data.len() < COPY_BELOW {
            return self.tail.extend_from_slice(&data);
        }
        for piece in
            [self.tail.split().freeze(), data].into_iter().filter(|piece| !piece.is_empty())
        {
            let start = self.tail_start;
            self.tail_start += piece.len() as u64;
            self.pieces.push_back((start, piece));
        }
    }

    /// Copies the bytes at `offset` into `out`. They must still be in the buffer.
    pub(super) fn read(&self, mut offset: u64, mut out: &mut [u8]) {
        let first =
            self.pieces.partition_point(|(start, piece)| start + piece.len() as u64 <= offset);
        let pieces = self.pieces.range(first..).map(|(start, piece)| (*start, &piece[..]));
        for (start, piece) in pieces.chain([(self.tail_start, &self.tail[..])]) {
            let piece = &piece[(offset - start) as usize..];
            let (part, rest) = out.split_at_mut(piece.len().min(out.len()));
            part.copy_from_slice(&piece[..part.len()]);
            if rest.is_empty() {
                return;
            }
            (offset, out) = (offset + part.len() as u64, rest);
        }
    }

    pub(super) fn drop_before(&mut self, offset: u64) {
        let is_done = |(start, piece): &mut (u64, Bytes)| *start + piece.len() as u64 <= offset;
        while self.pieces.pop_front_if(is_done).is_some() {}
        if offset > self.tail_start {
            self.tail.advance((offset - self.tail_start) as usize);
            self.tail_start = offset;
        }
    }

    pub(super) fn shrink(&mut self) {
        self.pieces.shrink_to_fit();
        self.tail = BytesMut::from(&self.tail[..]);
    }
}
