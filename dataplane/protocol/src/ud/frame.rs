//! The frames that carry messages, inside a session's reliable bytes.

use bytes::{Buf, BufMut};

use super::StoreFault;
use crate::TraceContext;

pub(super) const REQUEST_LEN: usize = 21;
/// The longest frame header.
const TRACE_LEN: usize = 30;

const REQUEST: u8 = 1;
const EAGER_REQUEST: u8 = 2;
const REPLY: u8 = 3;
const FRAGMENT: u8 = 4;
const COMPLETE: u8 = 5;
const DATA_OK: u8 = 6;
const CANCEL: u8 = 7;
const DROPPED: u8 = 8;
const KEEPALIVE: u8 = 9;
const TRACE: u8 = 10;
const NO_ROOM: u8 = 11;
const DISK_FULL: u8 = 12;
const DISK_FAILED: u8 = 13;
const EVICTED: u8 = 14;
const EVICTED_SEEN: u8 = 15;

const FLAG_SAMPLED: u8 = 1;

/// How a peer broke the protocol.
pub(super) type Violation = &'static str;

/// The result of handling a peer's input.
pub(super) type Checked = Result<(), Violation>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Envelope {
    pub channel: u32,
    pub tag: u64,
    pub length: u32,
}

impl Envelope {
    pub(super) fn is_counted(&self) -> bool {
        (self.channel, self.tag) != super::INQUIRY
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame {
    /// Announces a message. If `eager`, its data follows.
    Request {
        number: u32,
        envelope: Envelope,
        eager: bool,
    },
    /// The receiver has room, and none of the data.
    Reply {
        number: u32,
    },
    /// The message's next `length` bytes follow.
    Fragment {
        number: u32,
        length: u32,
    },
    Complete {
        number: u32,
    },
    /// A receiver has consumed the message, or it is on the disk.
    DataOk {
        number: u32,
    },
    Cancel {
        number: u32,
    },
    /// The message will not be delivered: it was cancelled, or it could never fit.
    Dropped {
        number: u32,
    },
    /// Needs an acknowledgement, and does nothing else.
    Keepalive,
    /// The span that sends the message which is announced next.
    Trace {
        number: u32,
        trace: TraceContext,
    },
    /// An eager message's data was dropped. A REPLY follows when there is room.
    NoRoom {
        number: u32,
    },
    /// The receiver has failed to store the message, and will try again.
    NotStored {
        number: u32,
        fault: StoreFault,
    },
    /// The message was let into a full inbox for a receiver that then left, and has been removed.
    /// The sender answers with a CANCEL.
    Evicted {
        number: u32,
        /// A receiver saw it, and did not acknowledge it.
        was_claimed: bool,
    },
}

impl Frame {
    pub(super) fn encode(self, out: &mut impl BufMut) {
        let (kind, number) = match self {
            Self::Request { number, eager: false, .. } => (REQUEST, number),
            Self::Request { number, eager: true, .. } => (EAGER_REQUEST, number),
            Self::Reply { number } => (REPLY, number),
            Self::Fragment { number, .. } => (FRAGMENT, number),
            Self::Complete { number } => (COMPLETE, number),
            Self::DataOk { number } => (DATA_OK, number),
            Self::Cancel { number } => (CANCEL, number),
            Self::Dropped { number } => (DROPPED, number),
            Self::Keepalive => (KEEPALIVE, 0),
            Self::Trace { number, .. } => (TRACE, number),
            Self::NoRoom { number } => (NO_ROOM, number),
            Self::NotStored { number, fault: StoreFault::DiskFull } => (DISK_FULL, number),
            Self::NotStored { number, fault: StoreFault::Other } => (DISK_FAILED, number),
            Self::Evicted { number, was_claimed: false } => (EVICTED, number),
            Self::Evicted { number, was_claimed: true } => (EVICTED_SEEN, number),
        };
        out.put_u8(kind);
        out.put_u32(number);
        match self {
            Self::Request { envelope, .. } => {
                out.put_u32(envelope.channel);
                out.put_u64(envelope.tag);
                out.put_u32(envelope.length);
            }
            Self::Fragment { length, .. } => out.put_u32(length),
            Self::Trace { trace, .. } => {
                out.put_slice(&trace.trace_id);
                out.put_slice(&trace.span_id);
                out.put_u8(if trace.sampled { FLAG_SAMPLED } else { 0 });
            }
            _ => {}
        }
    }

    fn header_len(kind: u8) -> usize {
        match kind {
            REQUEST | EAGER_REQUEST => REQUEST_LEN,
            TRACE => TRACE_LEN,
            FRAGMENT => 9,
            _ => 5,
        }
    }

    /// `header` must be as long as `header_len` says.
    fn decode(mut header: &[u8]) -> Result<Self, Violation> {
        let (kind, number) = (header.get_u8(), header.get_u32());
        Ok(match kind {
            REQUEST | EAGER_REQUEST => {
                let (channel, tag, length) = (header.get_u32(), header.get_u64(), header.get_u32());
                let envelope = Envelope { channel, tag, length };
                Self::Request { number, envelope, eager: kind == EAGER_REQUEST }
            }
            REPLY => Self::Reply { number },
            FRAGMENT => Self::Fragment { number, length: header.get_u32() },
            COMPLETE => Self::Complete { number },
            DATA_OK => Self::DataOk { number },
            CANCEL => Self::Cancel { number },
            DROPPED => Self::Dropped { number },
            KEEPALIVE => Self::Keepalive,
            NO_ROOM => Self::NoRoom { number },
            DISK_FULL => Self::NotStored { number, fault: StoreFault::DiskFull },
            DISK_FAILED => Self::NotStored { number, fault: StoreFault::Other },
            EVICTED | EVICTED_SEEN => Self::Evicted { number, was_claimed: kind == EVICTED_SEEN },
            TRACE => {
                let trace_id = header.get_u128().to_be_bytes();
                let span_id = header.get_u64().to_be_bytes();
                let sampled = header.get_u8() & FLAG_SAMPLED != 0;
                Self::Trace { number, trace: TraceContext { trace_id, span_id, sampled } }
            }
            _ => return Err("it sent a frame of an unknown kind"),
        })
    }
}

pub(super) enum Item<'a> {
    Frame(Frame),
    /// Some of the data that follows the last frame.
    Data(&'a [u8]),
}

/// An incremental parser, because a packet can end anywhere in a frame.
#[derive(Default)]
pub(super) struct Parser {
    header: [u8; TRACE_LEN],
    filled: u8,
    data_left: u32,
}

impl Parser {
    pub(super) fn next<'a>(&mut self, bytes: &mut &'a [u8]) -> Result<Option<Item<'a>>, Violation> {
        let Some(&first) = bytes.first() else { return Ok(None) };
        let mut take = |most: usize| bytes.split_off(..most.min(bytes.len())).unwrap_or_default();
        if self.data_left > 0 {
            let data = take(self.data_left as usize);
            self.data_left -= data.len() as u32;
            return Ok(Some(Item::Data(data)));
        }
        let filled = usize::from(self.filled);
        let length = Frame::header_len(if filled == 0 { first } else { self.header[0] });
        let part = take(length - filled);
        self.header[filled..][..part.len()].copy_from_slice(part);
        self.filled += part.len() as u8;
        if usize::from(self.filled) < length {
            return Ok(None);
        }
        let frame = Frame::decode(&self.header[..length])?;
        self.filled = 0;
        self.data_left = match frame {
            Frame::Request { envelope: Envelope { length, .. }, eager: true, .. }
            | Frame::Fragment { length, .. } => length,
            _ => 0,
        };
        Ok(Some(Item::Frame(frame)))
    }
}
