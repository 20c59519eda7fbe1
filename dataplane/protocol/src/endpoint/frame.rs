//! The frames of an established connection, as `wire-protocol.md` specifies them.
//!
//! They form a byte stream on both transports: verbs cuts it into sends wherever a buffer ends.
//!
//! So small messages share a send, and both transports share one parser.

use std::io::IoSlice;

use bytes::{Buf, Bytes};

use super::{LaneAddress, RemoteKey, inbox::Label};

const HEADER_LEN: usize = 16;
/// More than any request or result needs.
const MAX_BODY: u32 = 512;

const FIRST: u8 = 1;
const MORE: u8 = 2;
const CREDIT: u8 = 3;
const CLOSE: u8 = 4;
const ACTIVE: u8 = 5;
const CANCEL: u8 = 6;
const PING: u8 = 7;
const PONG: u8 = 8;
const FETCH: u8 = 9;
const FETCHED: u8 = 10;
const OPEN_LANE: u8 = 11;
const LANE_OPENED: u8 = 12;
const REQUEST: u8 = 13;
const PUT_DATA: u8 = 14;
const GET_DATA: u8 = 15;
const RESULT: u8 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Header {
    /// Begins a message of `total` bytes, `segment` of which follow.
    First {
        segment: u32,
        total: u32,
        label: Label,
    },
    /// Continues the current message.
    More {
        segment: u32,
    },
    /// Raises the peer's credit limit, which counts from the start of the connection.
    Credit {
        limit: u64,
    },
    /// The sender's last frame. `answers` is set if it has read the peer's CLOSE.
    Close {
        answers: bool,
    },
    /// Cancels the current message.
    Cancel,
    Ping {
        number: u64,
    },
    /// Answers the PING with this number, and every earlier one.
    Pong {
        number: u64,
    },
    /// Tells the receiver where to read the current message by RDMA.
    Fetch(RemoteKey),
    /// Ends a rendezvous. If the message was not read, it must follow in frames.
    Fetched {
        was_read: bool,
    },
    OpenLane(LaneAddress),
    LaneOpened(Option<LaneAddress>),
    /// Asks for an access to a region, which its body describes.
    Request {
        segment: u32,
        len: u32,
        offset: u64,
    },
    PutData {
        segment: u32,
    },
    GetData {
        segment: u32,
    },
    /// Ends the oldest request.
    Result {
        segment: u32,
        key: u32,
        value: u64,
    },
}

impl Header {
    #[inline]
    fn encode(self) -> [u8; HEADER_LEN] {
        let (kind, segment, total, value) = match self {
            Self::First { segment, total, label: Label::Tag(tag) } => (FIRST, segment, total, tag),
            Self::First { segment, total, label: Label::Handler(id) } => {
                (ACTIVE, segment, total, id.into())
            }
            Self::More { segment } => (MORE, segment, 0, 0),
            Self::Credit { limit } => (CREDIT, 0, 0, limit),
            Self::Close { answers } => (CLOSE, 0, 0, answers.into()),
            Self::Cancel => (CANCEL, 0, 0, 0),
            Self::Ping { number } => (PING, 0, 0, number),
            Self::Pong { number } => (PONG, 0, 0, number),
            Self::Fetch(RemoteKey { key, address }) => (FETCH, 0, key, address),
            Self::Fetched { was_read } => (FETCHED, 0, 0, was_read.into()),
            Self::OpenLane(lane) => (OPEN_LANE, 0, lane.qp_number, lane.first_packet.into()),
            Self::LaneOpened(Some(lane)) => {
                (LANE_OPENED, 0, lane.qp_number, lane.first_packet.into())
            }
            Self::LaneOpened(None) => (LANE_OPENED, 0, 0, 0),
            Self::Request { segment, len, offset } => (REQUEST, segment, len, offset),
            Self::PutData { segment } => (PUT_DATA, segment, 0, 0),
            Self::GetData { segment } => (GET_DATA, segment, 0, 0),
            Self::Result { segment, key, value } => (RESULT, segment, key, value),
        };
        let word = u32::from(kind) << 24 | segment;
        (u128::from(word) << 96 | u128::from(total) << 64 | u128::from(value)).to_be_bytes()
    }

    /// The header, and how many bytes follow it.
    fn decode(bytes: [u8; HEADER_LEN]) -> Result<(Self, u32), Violation> {
        let bits = u128::from_be_bytes(bytes);
        let (segment, total, value) =
            ((bits >> 96) as u32 & 0xff_ffff, (bits >> 64) as u32, bits as u64);
        let lane = LaneAddress { qp_number: total, first_packet: value as u32 };
        let header = match (bytes[0], segment) {
            (FIRST, _) => Self::First { segment, total, label: Label::Tag(value) },
            (MORE, _) => Self::More { segment },
            (CREDIT, 0) => Self::Credit { limit: value },
            (CLOSE, 0) => Self::Close { answers: value & 1 != 0 },
            (ACTIVE, _) => Self::First { segment, total, label: Label::Handler(value as u16) },
            (CANCEL, 0) => Self::Cancel,
            (PING, 0) => Self::Ping { number: value },
            (PONG, 0) => Self::Pong { number: value },
            (FETCH, 0) => Self::Fetch(RemoteKey { key: total, address: value }),
            (FETCHED, 0) => Self::Fetched { was_read: value & 1 != 0 },
            (OPEN_LANE, 0) => Self::OpenLane(lane),
            (LANE_OPENED, 0) => Self::LaneOpened((total != 0).then_some(lane)),
            (REQUEST, 1..=MAX_BODY) => Self::Request { segment, len: total, offset: value },
            (PUT_DATA, _) => Self::PutData { segment },
            (GET_DATA, _) => Self::GetData { segment },
            (RESULT, 1..=MAX_BODY) => Self::Result { segment, key: total, value },
            (kind, _) => return Err(Violation::UnknownFrame(kind)),
        };
        Ok((header, segment))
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
    #[error("the peer sent {0} that nothing called for")]
    Unexpected(&'static str),
    #[error("the peer keeps asking without reading the answers")]
    Flood,
}

/// Bytes for the transport to send: a header, unless the protocol is raw, and a payload.
#[derive(Debug)]
pub struct Frame {
    header: [u8; HEADER_LEN],
    header_sent: usize,
    payload: Bytes,
}

impl Frame {
    #[inline]
    pub(super) fn new(header: Header, payload: Bytes) -> Self {
        Self { header: header.encode(), header_sent: 0, payload }
    }

    pub fn bare(payload: Bytes) -> Self {
        Self { header: [0; HEADER_LEN], header_sent: HEADER_LEN, payload }
    }

    /// The unsent part of the payload.
    pub fn payload(&self) -> &Bytes {
        &self.payload
    }

    /// Copies unsent bytes into `out` without consuming them, and returns their number.
    #[inline]
    pub fn peek(&self, out: &mut [u8]) -> usize {
        // A fixed-size copy is much faster.
        let of_header = match (self.header_sent, out.first_chunk_mut()) {
            (0, Some(header)) => {
                *header = self.header;
                HEADER_LEN
            }
            _ => copy(&self.header[self.header_sent..], out),
        };
        of_header + copy(&self.payload, &mut out[of_header..])
    }

    /// The unsent bytes, for a vectored write.
    pub fn slices(&self) -> impl Iterator<Item = IoSlice<'_>> {
        [&self.header[self.header_sent..], &self.payload]
            .into_iter()
            .filter(|part| !part.is_empty())
            .map(IoSlice::new)
    }
}

fn copy(bytes: &[u8], out: &mut [u8]) -> usize {
    let len = bytes.len().min(out.len());
    out[..len].copy_from_slice(&bytes[..len]);
    len
}

impl From<Header> for Frame {
    fn from(header: Header) -> Self {
        Self::new(header, Bytes::new())
    }
}

impl Buf for Frame {
    #[inline]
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
    /// A header and its body. Only REQUEST and RESULT have a body, and they are returned once it is
    /// complete.
    Header(Header, Vec<u8>),
    /// Part of the payload that follows this header.
    Payload(Header, &'a [u8]),
}

/// Splits a byte stream into headers and payload, resuming at any byte.
#[derive(Default)]
pub(super) struct Decoder {
    header: [u8; HEADER_LEN],
    header_len: usize,
    /// The frame whose payload is arriving, and how much of that is missing.
    arriving: Option<(Header, usize)>,
    body: Vec<u8>,
}

impl Decoder {
    /// Decodes the next piece from `input`. `None` means that `input` is used up.
    pub(super) fn next<'a>(
        &mut self,
        input: &mut &'a [u8],
    ) -> Result<Option<Piece<'a>>, Violation> {
        while !input.is_empty() {
            let piece = match self.arriving.take() {
                Some((header, missing)) => self.take_payload(header, missing, input),
                None => self.take_header(input)?,
            };
            if piece.is_some() {
                return Ok(piece);
            }
        }
        Ok(None)
    }

    /// How many bytes of the current message segment have yet to arrive.
    pub(super) fn missing_of_segment(&self) -> usize {
        match self.arriving {
            Some((Header::First { .. } | Header::More { .. }, missing)) => missing,
            _ => 0,
        }
    }

    /// Accounts for `len` payload bytes that were read directly, bypassing the decoder.
    pub(super) fn skip(&mut self, len: usize) {
        let rest = |(header, missing): (_, usize)| (missing > len).then(|| (header, missing - len));
        self.arriving = self.arriving.and_then(rest);
    }

    fn take_header<'a>(&mut self, input: &mut &[u8]) -> Result<Option<Piece<'a>>, Violation> {
        let count = input.len().min(HEADER_LEN - self.header_len);
        input.copy_to_slice(&mut self.header[self.header_len..][..count]);
        self.header_len = (self.header_len + count) % HEADER_LEN;
        if self.header_len > 0 {
            return Ok(None);
        }
        let (header, segment) = Header::decode(self.header)?;
        self.arriving = (segment > 0).then_some((header, segment as usize));
        Ok((!has_body(header)).then_some(Piece::Header(header, Vec::new())))
    }

    fn take_payload<'a>(
        &mut self,
        header: Header,
        missing: usize,
        input: &mut &'a [u8],
    ) -> Option<Piece<'a>> {
        let (payload, rest) = input.split_at(missing.min(input.len()));
        *input = rest;
        self.arriving = (payload.len() < missing).then_some((header, missing - payload.len()));
        if !has_body(header) {
            return Some(Piece::Payload(header, payload));
        }
        self.body.extend_from_slice(payload);
        self.arriving.is_none().then(|| Piece::Header(header, std::mem::take(&mut self.body)))
    }
}

fn has_body(header: Header) -> bool {
    matches!(header, Header::Request { .. } | Header::Result { .. })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_have_their_documented_bytes() {
        for (header, bytes) in [
            (
                Header::First { segment: 0x0102, total: 0x0304, label: Label::Tag(5) },
                *b"\x01\0\x01\x02\0\0\x03\x04\0\0\0\0\0\0\0\x05",
            ),
            (Header::More { segment: 0x04_0000 }, *b"\x02\x04\0\0\0\0\0\0\0\0\0\0\0\0\0\0"),
            (Header::Credit { limit: 0x0607 }, *b"\x03\0\0\0\0\0\0\0\0\0\0\0\0\0\x06\x07"),
            (Header::Close { answers: true }, *b"\x04\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01"),
        ] {
            assert_eq!(header.encode(), bytes);
            assert_eq!(Header::decode(bytes).unwrap().0, header);
        }
    }

    #[test]
    fn headers_of_kinds_5_to_16_have_their_documented_fields() {
        let lane = LaneAddress { qp_number: 2, first_packet: 3 };
        for (header, [kind, segment, total, value]) in [
            (Header::First { segment: 1, total: 2, label: Label::Handler(3) }, [5, 1, 2, 3]),
            (Header::Cancel, [6, 0, 0, 0]),
            (Header::Ping { number: 3 }, [7, 0, 0, 3]),
            (Header::Pong { number: 3 }, [8, 0, 0, 3]),
            (Header::Fetch(RemoteKey { key: 2, address: 3 }), [9, 0, 2, 3]),
            (Header::Fetched { was_read: true }, [10, 0, 0, 1]),
            (Header::OpenLane(lane), [11, 0, 2, 3]),
            (Header::LaneOpened(Some(lane)), [12, 0, 2, 3]),
            (Header::LaneOpened(None), [12, 0, 0, 0]),
            (Header::Request { segment: 1, len: 2, offset: 3 }, [13, 1, 2, 3]),
            (Header::PutData { segment: 1 }, [14, 1, 0, 0]),
            (Header::GetData { segment: 1 }, [15, 1, 0, 0]),
            (Header::Result { segment: 1, key: 2, value: 3 }, [16, 1, 2, 3]),
        ] {
            let bytes = [kind, 0, 0, segment, 0, 0, 0, total, 0, 0, 0, 0, 0, 0, 0, value];
            assert_eq!(header.encode(), bytes);
            assert_eq!(Header::decode(bytes), Ok((header, segment.into())));
        }
    }

    #[test]
    fn peeking_gives_what_is_left_as_far_as_it_fits() {
        let header = Header::More { segment: 3 };
        let whole = [header.encode().as_slice(), b"abc"].concat();
        for (gone, room) in (0..=whole.len()).flat_map(|gone| (0..24).map(move |room| (gone, room)))
        {
            let (mut frame, mut out) = (Frame::new(header, "abc".into()), vec![0; room]);
            frame.advance(gone);
            let len = frame.peek(&mut out);
            assert_eq!(out[..len], whole[gone..whole.len().min(gone + room)]);
        }
    }

    #[test]
    fn decoding_resumes_at_any_byte() {
        let first = Header::First { segment: 3, total: 3, label: Label::Tag(9) };
        let request = Header::Request { segment: 2, len: 0, offset: 0 };
        let close = Header::Close { answers: false };
        let stream =
            [first.encode().as_slice(), b"abc", &request.encode(), b"de", &close.encode()].concat();
        for cut in 0..=stream.len() {
            let mut decoder = Decoder::default();
            let (mut headers, mut payload) = (Vec::new(), Vec::new());
            for mut input in [&stream[..cut], &stream[cut..]] {
                while let Some(piece) = decoder.next(&mut input).unwrap() {
                    match piece {
                        Piece::Header(header, body) => headers.push((header, body)),
                        Piece::Payload(_, bytes) => payload.extend_from_slice(bytes),
                    }
                }
            }
            let expected = vec![(first, vec![]), (request, b"de".to_vec()), (close, vec![])];
            assert_eq!((headers, payload), (expected, b"abc".to_vec()), "cut at {cut}");
        }
    }
}
