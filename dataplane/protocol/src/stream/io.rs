//! Splits a TCP stream into frames and joins them again, resuming at any byte.

use super::{Fault, StreamProtocol};

pub(super) const MAGIC_LEN: usize = 4;
const HEADER_LEN: usize = 8;
const VERSION: u8 = 1;

impl StreamProtocol {
    fn magic(self) -> [u8; MAGIC_LEN] {
        match self {
            Self::Bootstrap => *b"WFTB",
            Self::Direct => *b"WFTD",
        }
    }

    pub(super) fn of_magic(magic: &[u8]) -> Option<Self> {
        [Self::Bootstrap, Self::Direct].into_iter().find(|protocol| protocol.magic() == magic)
    }
}

/// One stream's read and write buffers. Frames can be queued while it has no socket.
pub(super) struct IoEngine {
    pub protocol: StreamProtocol,
    input: Vec<u8>,
    output: Vec<u8>,
    /// Where in `output` the first frame starts that has not been written whole.
    frame_start: usize,
    written: usize,
}

impl IoEngine {
    pub(super) fn new(protocol: StreamProtocol) -> Self {
        Self { protocol, input: Vec::new(), output: Vec::new(), frame_start: 0, written: 0 }
    }

    /// Takes bytes up to the end of one frame. Returns true once its payload is in `payload`.
    pub(super) fn read(
        &mut self,
        bytes: &mut &[u8],
        limit: usize,
        payload: &mut Vec<u8>,
    ) -> Result<bool, Fault> {
        if !self.fill(HEADER_LEN, bytes) {
            return Ok(false);
        }
        if self.input[..MAGIC_LEN] != self.protocol.magic() {
            return Err(Fault::NotWeft);
        }
        let (version, length) = (self.input[MAGIC_LEN], payload_len(&self.input));
        if version != VERSION {
            return Err(Fault::Version(version));
        }
        if length > limit {
            return Err(Fault::TooLong(length));
        }
        if !self.fill(HEADER_LEN + length, bytes) {
            return Ok(false);
        }
        payload.clear();
        payload.extend_from_slice(&self.input[HEADER_LEN..]);
        self.input.clear();
        Ok(true)
    }

    /// Restores the magic bytes of the first frame, which were read to identify the protocol.
    pub(super) fn start_with_magic(&mut self) {
        self.input.extend_from_slice(&self.protocol.magic());
    }

    pub(super) fn send(&mut self, payload: &[u8]) {
        if self.frame_start > self.output.len() / 2 {
            self.output.drain(..self.frame_start);
            (self.frame_start, self.written) = (0, self.written - self.frame_start);
        }
        let header = u32::from(VERSION) << 24 | payload.len() as u32;
        self.output.extend_from_slice(&self.protocol.magic());
        self.output.extend_from_slice(&header.to_be_bytes());
        self.output.extend_from_slice(payload);
    }

    /// Queues an empty frame that only announces this version.
    pub(super) fn send_version(&mut self, version: u8) {
        self.output.extend_from_slice(&self.protocol.magic());
        self.output.extend_from_slice(&[version, 0, 0, 0]);
    }

    pub(super) fn output(&self) -> &[u8] {
        &self.output[self.written..]
    }

    pub(super) fn advance(&mut self, count: usize) {
        self.written += count.min(self.output().len());
        while self.frame_start < self.written {
            let end = self.frame_start + HEADER_LEN + payload_len(&self.output[self.frame_start..]);
            if end > self.written {
                break;
            }
            self.frame_start = end;
        }
    }

    /// Prepares for another socket, which first gets what `opener` has yet to write. A partly
    /// written frame is written again.
    pub(super) fn restart_after(&mut self, opener: &Self) {
        self.input.clear();
        self.output.splice(..self.frame_start, opener.output[opener.frame_start..].iter().copied());
        (self.frame_start, self.written) = (0, opener.written - opener.frame_start);
    }

    /// Resets its state, and keeps its buffers.
    pub(super) fn clear(&mut self) {
        self.input.clear();
        self.output.clear();
        (self.frame_start, self.written) = (0, 0);
    }

    /// Frees the buffers that are empty.
    pub(super) fn shrink(&mut self) {
        self.input.shrink_to_fit();
        if self.frame_start == self.output.len() {
            (self.output, self.frame_start, self.written) = (Vec::new(), 0, 0);
        }
    }

    fn fill(&mut self, length: usize, bytes: &mut &[u8]) -> bool {
        let (taken, rest) =
            bytes.split_at(length.saturating_sub(self.input.len()).min(bytes.len()));
        self.input.extend_from_slice(taken);
        *bytes = rest;
        self.input.len() >= length
    }
}

fn payload_len(frame: &[u8]) -> usize {
    u32::from_be_bytes([0, frame[5], frame[6], frame[7]]) as usize
}
