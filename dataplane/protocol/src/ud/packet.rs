//! Packets, as `wire-protocol.md` specifies them. Datagrams and direct streams carry the same.

use std::{ops::Range, time::Duration};

use bytes::{Buf, BufMut};

use super::{
    auth::{Nonce, TAG_LEN},
    rail::{MIN_MTU, RailId},
};

const VERSION: u8 = 1;
const HEADER_LEN: usize = 12;
const ACK_LEN: usize = 18;
/// What comes before the bytes of a DATA packet.
pub(super) const DATA_HEADER_LEN: usize = HEADER_LEN + ACK_LEN + 12;
/// As many as fit in the smallest datagram.
pub(super) const MAX_GAPS: usize = (MIN_MTU as usize - HEADER_LEN - ACK_LEN - TAG_LEN) / 8;

const DATA: u8 = 1;
const ACK: u8 = 2;
const NACK: u8 = 3;
const PING: u8 = 4;
const PONG: u8 = 5;
const END: u8 = 6;
const ATTACH: u8 = 7;
const PROBE: u8 = 8;
const PROBE_REPLY: u8 = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    /// The sender's rail.
    pub rail: RailId,
    pub key_id: u8,
    /// The sender's index in the receiver's table of peers.
    pub slot: u32,
    /// Identifies the session, so that packets of other sessions are dropped.
    pub fence: u32,
}

/// An acknowledgement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ack {
    /// Every byte before this offset has arrived.
    pub received: u64,
    /// The serial of the latest packet that this accounts for.
    pub echo: u32,
    /// How long ago that arrived.
    pub delay: Duration,
    /// How many bytes may be in flight.
    pub window: u32,
}

/// Pairs of lengths after `Ack::received`: a gap, and then the bytes that have arrived beyond it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Gaps<'a>(&'a [[u8; 8]]);

impl<'a> Gaps<'a> {
    pub(super) fn encode(
        mut from: u64,
        arrived: impl Iterator<Item = Range<u64>>,
        space: &'a mut [[u8; 8]; MAX_GAPS],
    ) -> Self {
        let mut count = 0;
        for (pair, run) in space.iter_mut().zip(arrived) {
            *pair = ((run.start - from) << 32 | (run.end - run.start)).to_be_bytes();
            (from, count) = (run.end, count + 1);
        }
        Self(&space[..count])
    }

    pub(super) fn arrived(self, from: u64) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().map(|pair| u64::from_be_bytes(*pair)).scan(from, |end, pair| {
            let start = end.saturating_add(pair >> 32);
            *end = start.saturating_add(pair & 0xffff_ffff);
            Some(start..*end)
        })
    }

    /// Whether the list is at its limit, so that more may have arrived than it reports.
    pub(super) fn is_full(self) -> bool {
        self.0.len() >= MAX_GAPS
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Body<'a> {
    /// Bytes of the sender's frames. `serial` is new even when they are sent again.
    Data { ack: Ack, serial: u32, offset: u64, bytes: &'a [u8] },
    /// An ACK, or with gaps a NACK.
    Ack(Ack, Gaps<'a>),
    /// May be padded, to test a size.
    Ping { token: u32 },
    /// `size` is that of the PING, and `delay` is how long the answer waited.
    Pong { token: u32, size: u16, delay: Duration },
    /// A probe of the mesh. The tokens from one rail count up. It may be padded.
    Probe { token: u32 },
    /// Bit `n` of `heard` is set if the probe with the token `n` lower came from the same rail.
    /// It is padded to the length of its probe.
    ProbeReply { token: u32, delay: Duration, heard: u64, is_stalled: bool },
    /// Ends the session. Every message before `first_open` has ended, and none from `first_unseen`
    /// on reached the inbox. `is_leaving` says that the sender stops altogether.
    End { first_open: u32, first_unseen: u32, is_leaving: bool },
    /// The first packet each way on a direct stream. `count` rises, so it cannot be replayed.
    Attach { count: u32 },
    /// A kind that a later release may add. It is skipped.
    Unknown { kind: u8 },
}

impl Header {
    /// Uses both nonces, because a nonce that was offered and never answered may be paired with
    /// another.
    pub(super) fn fence_of(local: &Nonce, remote: &Nonce) -> u32 {
        u32::from_be_bytes(std::array::from_fn(|index| local[index] ^ remote[index]))
    }

    pub(super) fn decode(packet: &[u8]) -> Option<Self> {
        let (&[VERSION, _, rail, key_id], mut rest) = packet.split_first_chunk()? else {
            return None;
        };
        let (slot, fence) = (rest.try_get_u32().ok()?, rest.try_get_u32().ok()?);
        Some(Self { rail: RailId(rail), key_id, slot, fence })
    }

    /// Returns the length. A buffer of [`MIN_MTU`] holds any packet but DATA with bytes.
    pub(super) fn encode(&self, body: Body<'_>, buffer: &mut [u8]) -> usize {
        let (room, mut out) = (buffer.len(), buffer);
        out.put_slice(&[VERSION, body.kind(), self.rail.0, self.key_id]);
        out.put_u32(self.slot);
        out.put_u32(self.fence);
        match body {
            Body::Data { ack, serial, offset, bytes } => {
                ack.encode(&mut out);
                out.put_u32(serial);
                out.put_u64(offset);
                out.put_slice(bytes);
            }
            Body::Ack(ack, gaps) => {
                ack.encode(&mut out);
                out.put_slice(gaps.0.as_flattened());
            }
            Body::Pong { token, size, delay } => {
                out.put_u32(token);
                out.put_u16(size);
                out.put_u32(saturating_micros(delay));
            }
            Body::ProbeReply { token, delay, heard, is_stalled } => {
                out.put_u32(token);
                out.put_u32(saturating_micros(delay));
                out.put_u64(heard);
                out.put_u8(is_stalled.into());
            }
            Body::End { first_open, first_unseen, is_leaving } => {
                out.put_u32(first_open);
                out.put_u32(first_unseen);
                out.put_u8(is_leaving.into());
            }
            Body::Ping { token: word }
            | Body::Probe { token: word }
            | Body::Attach { count: word } => out.put_u32(word),
            Body::Unknown { .. } => {}
        }
        room - out.len()
    }
}

impl<'a> Body<'a> {
    /// `packet` has its header, and no tag.
    pub(super) fn decode(packet: &'a [u8]) -> Option<Self> {
        let ([_, kind, ..], mut rest) = packet.split_first_chunk::<HEADER_LEN>()?;
        Some(match *kind {
            DATA => Self::Data {
                ack: Ack::decode(&mut rest)?,
                serial: rest.try_get_u32().ok()?,
                offset: rest.try_get_u64().ok()?,
                bytes: rest,
            },
            ACK => Self::Ack(Ack::decode(&mut rest)?, Gaps::default()),
            NACK => {
                let (ack, (pairs, _)) = (Ack::decode(&mut rest)?, rest.as_chunks());
                Self::Ack(ack, Gaps(&pairs[..pairs.len().min(MAX_GAPS)]))
            }
            PING => Self::Ping { token: rest.try_get_u32().ok()? },
            PONG => Self::Pong {
                token: rest.try_get_u32().ok()?,
                size: rest.try_get_u16().ok()?,
                delay: Duration::from_micros(rest.try_get_u32().ok()?.into()),
            },
            PROBE => Self::Probe { token: rest.try_get_u32().ok()? },
            PROBE_REPLY => Self::ProbeReply {
                token: rest.try_get_u32().ok()?,
                delay: Duration::from_micros(rest.try_get_u32().ok()?.into()),
                heard: rest.try_get_u64().ok()?,
                is_stalled: rest.try_get_u8().ok()? != 0,
            },
            END => Self::End {
                first_open: rest.try_get_u32().ok()?,
                first_unseen: rest.try_get_u32().ok()?,
                is_leaving: rest.try_get_u8().ok()? != 0,
            },
            ATTACH => Self::Attach { count: rest.try_get_u32().ok()? },
            kind => Self::Unknown { kind },
        })
    }

    fn kind(&self) -> u8 {
        match self {
            Self::Data { .. } => DATA,
            Self::Ack(_, Gaps([])) => ACK,
            Self::Ack(..) => NACK,
            Self::Ping { .. } => PING,
            Self::Pong { .. } => PONG,
            Self::Probe { .. } => PROBE,
            Self::ProbeReply { .. } => PROBE_REPLY,
            Self::End { .. } => END,
            Self::Attach { .. } => ATTACH,
            Self::Unknown { kind } => *kind,
        }
    }
}

impl Ack {
    /// The longest delay that a packet can encode.
    pub(super) const MAX_DELAY: Duration = Duration::from_micros(u16::MAX as u64);

    fn encode(&self, out: &mut impl BufMut) {
        out.put_u64(self.received);
        out.put_u32(self.echo);
        out.put_u16(self.delay.as_micros().try_into().unwrap_or(u16::MAX));
        out.put_u32(self.window);
    }

    fn decode(bytes: &mut &[u8]) -> Option<Self> {
        Some(Self {
            received: bytes.try_get_u64().ok()?,
            echo: bytes.try_get_u32().ok()?,
            delay: Duration::from_micros(bytes.try_get_u16().ok()?.into()),
            window: bytes.try_get_u32().ok()?,
        })
    }
}

fn saturating_micros(delay: Duration) -> u32 {
    delay.as_micros().try_into().unwrap_or(u32::MAX)
}

/// Packet serials and message numbers start just below their wrap, so every session tests it.
pub(super) const FIRST_NUMBER: u32 = u32::MAX - 15;

/// How far `later` is ahead of `earlier`, across the wrap.
pub(super) fn serial_diff(later: u32, earlier: u32) -> i32 {
    later.wrapping_sub(earlier) as i32
}
