//! The frames of an established connection, as `docs/wire-protocol.md` specifies them.
//!
//! They form a byte stream on both transports: verbs cuts it into sends wherever a buffer ends.

use std::io::IoSlice;

use bytes::{Buf, Bytes};

const HEADER_LEN: usize = 16;

const FIRST: u8 = 1;
const MORE: u8 = 2;
const CREDIT: u8 = 3;
const CLOSE: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Header {
    /// Begins a message of `total` bytes, `segment` of which follow.
    First { segment: u32, total: u32, tag: u64 },
    /// Continues it.
    More { segment: u32 },
    /// Raises how much the peer may send since the connection began.
    Credit { limit: u64 },
    /// The sender's last frame. `answers` says that it has read the peer's.
    Close { answers: bool },
}

impl Header {
    fn encode(self) -> [u8; HEADER_LEN] {
        let (kind, segment, total, value) = match self {
            Self::First { segment, total, tag } => (FIRST, segment, total, tag),
            Self::More { segment } => (MORE, segment, 0, 0),
            Self::Credit { limit } => (CREDIT, 0, 0, limit),
            Self::Close { answers } => (CLOSE, 0, 0, answers.into()),
        };
        let word = u32::from(kind) << 24 | segment;
        (u128::from(word) << 96 | u128::from(total) << 64 | u128::from(value)).to_be_bytes()
    }

    fn decode(bytes: [u8; HEADER_LEN]) -> Result<Self, Violation> {
        let bits = u128::from_be_bytes(bytes);
        let (segment, total, value) =
            ((bits >> 96) as u32 & 0xff_ffff, (bits >> 64) as u32, bits as u64);
        match (bytes[0], segment) {
            (FIRST, _) => Ok(Self::First { segment, total, tag: value }),
            (MORE, _) => Ok(Self::More { segment }),
            (CREDIT, 0) => Ok(Self::Credit { limit: value }),
            (CLOSE, 0) => Ok(Self::Close { answers: value & 1 != 0 }),
            (kind, _) => Err(Violation::UnknownFrame(kind)),
        }
    }
}

/// How a peer broke the protocol.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Violation {
    #[error("the peer sent an unknown or malformed frame, of kind {0}")]
    UnknownFrame(u8),
    #[error("the peer announced a message of {0} bytes, which is over the limit")]
    TooLarge(u32),
    #[error("the peer's segments do not add up to the message that it announced")]
    BadSegment,
    #[error("the peer sent more than its credit")]
    OverCredit,
    #[error("the peer sent a frame after closing")]
    AfterClose,
}

/// Bytes for the transport to send: a header, unless the protocol is raw, and a payload.
#[derive(Debug)]
pub struct Frame {
    header: [u8; HEADER_LEN],
    header_sent: usize,
    payload: Bytes,
}

impl Frame {
    pub(super) fn new(header: Header, payload: Bytes) -> Self {
        Self { header: header.encode(), header_sent: 0, payload }
    }

    pub fn bare(payload: Bytes) -> Self {
        Self { header: [0; HEADER_LEN], header_sent: HEADER_LEN, payload }
    }

    /// What is left of it, for a vectored write.
    pub fn slices(&self) -> impl Iterator<Item = IoSlice<'_>> {
        [&self.header[self.header_sent..], &self.payload]
            .into_iter()
            .filter(|part| !part.is_empty())
            .map(IoSlice::new)
    }
}

impl Buf for Frame {
    fn remaining(&self) -> usize {
        HEADER_LEN - self.header_sent + self.payload.len()
    }

    fn chunk(&self) -> &[u8] {
        match &self.header[self.header_sent..] {
            [] => &self.payload,
            header => header,
        }
    }

    fn advance(&mut self, count: usize) {
        let of_header = count.min(HEADER_LEN - self.header_sent);
        self.header_sent += of_header;
        self.payload.advance(count - of_header);
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Piece<'a> {
    Header(Header),
    Payload(&'a [u8]),
}

/// Splits a byte stream into headers and payload, resuming at any byte.
#[derive(Default)]
pub(super) struct Decoder {
    header: [u8; HEADER_LEN],
    header_len: usize,
    payload_left: usize,
}

impl Decoder {
    /// Takes the next piece from `input`. `None` means that `input` is used up.
    pub(super) fn next<'a>(
        &mut self,
        input: &mut &'a [u8],
    ) -> Result<Option<Piece<'a>>, Violation> {
        if input.is_empty() {
            return Ok(None);
        }
        if self.payload_left > 0 {
            let (payload, rest) = input.split_at(self.payload_left.min(input.len()));
            self.payload_left -= payload.len();
            *input = rest;
            return Ok(Some(Piece::Payload(payload)));
        }
        let count = input.len().min(HEADER_LEN - self.header_len);
        input.copy_to_slice(&mut self.header[self.header_len..][..count]);
        self.header_len = (self.header_len + count) % HEADER_LEN;
        if self.header_len > 0 {
            return Ok(None);
        }
        let header = Header::decode(self.header)?;
        if let Header::First { segment, .. } | Header::More { segment } = header {
            self.payload_left = segment as usize;
        }
        Ok(Some(Piece::Header(header)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_have_their_documented_bytes() {
        for (header, bytes) in [
            (
                Header::First { segment: 0x0102, total: 0x0304, tag: 5 },
                *b"\x01\0\x01\x02\0\0\x03\x04\0\0\0\0\0\0\0\x05",
            ),
            (Header::More { segment: 0x04_0000 }, *b"\x02\x04\0\0\0\0\0\0\0\0\0\0\0\0\0\0"),
            (Header::Credit { limit: 0x0607 }, *b"\x03\0\0\0\0\0\0\0\0\0\0\0\0\0\x06\x07"),
            (Header::Close { answers: true }, *b"\x04\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01"),
        ] {
            assert_eq!(header.encode(), bytes);
            assert_eq!(Header::decode(bytes), Ok(header));
        }
    }

    #[test]
    fn decoding_resumes_at_any_byte() {
        let first = Header::First { segment: 3, total: 3, tag: 9 };
        let close = Header::Close { answers: false };
        let stream = [first.encode().as_slice(), b"abc", &close.encode()].concat();
        for cut in 0..=stream.len() {
            let mut decoder = Decoder::default();
            let (mut headers, mut payload) = (Vec::new(), Vec::new());
            for mut input in [&stream[..cut], &stream[cut..]] {
                while let Some(piece) = decoder.next(&mut input).unwrap() {
                    match piece {
                        Piece::Header(header) => headers.push(header),
                        Piece::Payload(bytes) => payload.extend_from_slice(bytes),
                    }
                }
            }
            assert_eq!((headers, payload), (vec![first, close], b"abc".to_vec()), "cut at {cut}");
        }
    }
}
