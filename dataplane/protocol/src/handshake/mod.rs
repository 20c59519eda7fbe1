//! The request and reply that open a connection, as `wire-protocol.md` specifies them.
//!
//! On verbs they are rdma_cm private data, which arrives padded with zeros. On TCP they are the
//! first bytes in each direction, padded to the same sizes, so that one parser reads both.

pub mod inquiry;
mod rejection;
#[cfg(test)]
mod tests;

use std::time::Duration;

use zerocopy::{
    FromBytes, Immutable, IntoBytes, KnownLayout,
    big_endian::{U32, U64},
};

pub use self::rejection::{RejectCause, Rejection};
use crate::{
    Id, TraceContext,
    key::{MAX_KEYS, Nonce},
};

/// The private data that rdma_cm leaves to its user in a request.
///
/// Limit (Listeners and connections): Size of the private data of a `raw` connection on verbs.
/// Past it: `INVALID_ARGUMENT`
pub const REQUEST_LEN: usize = 56;
/// The private data that rdma_cm leaves to its user in a reject. An accept has more.
pub const REPLY_LEN: usize = 148;
/// The bytes of a request that are left for weft's user.
///
/// Limit (Listeners and connections): Size of the private data of a `weft` connection.
/// Past it: `INVALID_ARGUMENT`
pub const MAX_PRIVATE_DATA: usize = 16;
/// Limit (Listeners and connections): Length of a reject reason.
/// Past it: `INVALID_ARGUMENT`
pub const MAX_REASON: usize = 128;

/// The magics differ so that a client does not take its own echo for a reply.
const REQUEST_MAGIC: [u8; 4] = *b"WFTQ";
const REPLY_MAGIC: [u8; 4] = *b"WFTR";
/// Changes only if peers can no longer talk. Features are announced in `flags`.
const VERSION: u8 = 1;
const FLAG_SAMPLED: u8 = 1;
/// Set in every request and every accept, and never read. The first release sends no frame of kind
/// 5 or above to a peer that leaves it clear.
const FLAG_RESERVED: u8 = 2;
const FLAG_KEYED: u8 = 4;
const FLAG_TIMED: u8 = 8;
const FLAG_ONE_WAY: u8 = 16;
/// The offset of the decision time in a reply's reason field, if the reason is short enough.
const TIME_OFFSET: usize = MAX_REASON - 4;
/// The reason that goes with [`RejectCause::Incompatible`].
pub const INCOMPATIBLE_REASON: &str = "it expects version 1 of the weft protocol";
/// Any other verdict is a [`RejectCause`].
const VERDICT_ACCEPT: u8 = 0;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct WireRequest {
    magic: [u8; 4],
    version: u8,
    flags: u8,
    private_data_len: u8,
    reserved: u8,
    client_id: U64,
    trace_id: [u8; 16],
    span_id: [u8; 8],
    private_data: [u8; MAX_PRIVATE_DATA],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct WireReply {
    magic: [u8; 4],
    version: u8,
    flags: u8,
    verdict: u8,
    reason_len: u8,
    run: U32,
    sequence: U64,
    reason: [u8; MAX_REASON],
}

/// Why bytes are not a request or a reply.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HandshakeError {
    #[error("the peer does not speak the weft protocol")]
    Foreign,
    #[error("the peer speaks version {0} of the weft protocol, and this side version {VERSION}")]
    Version(u8),
    #[error("the peer's handshake is malformed")]
    Malformed,
}

/// A client's connection request.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Request {
    pub client_id: u64,
    pub trace: Option<TraceContext>,
    pub private_data: Vec<u8>,
    /// The client has a cluster key.
    pub keyed: bool,
    /// An echoing listener should drop the messages instead.
    pub one_way: bool,
}

impl Request {
    /// Truncates private data to [`MAX_PRIVATE_DATA`]. The caller should have refused more.
    pub fn encode(&self) -> [u8; REQUEST_LEN] {
        let (private_data, private_data_len) = padded(&self.private_data);
        let trace = self.trace.unwrap_or(TraceContext {
            trace_id: [0; 16],
            span_id: [0; 8],
            sampled: false,
        });
        zerocopy::transmute!(WireRequest {
            magic: REQUEST_MAGIC,
            version: VERSION,
            flags: flag(trace.sampled, FLAG_SAMPLED)
                | FLAG_RESERVED
                | flag(self.keyed, FLAG_KEYED)
                | flag(self.one_way, FLAG_ONE_WAY),
            private_data_len,
            reserved: 0,
            client_id: self.client_id.into(),
            trace_id: trace.trace_id,
            span_id: trace.span_id,
            private_data,
        })
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, HandshakeError> {
        let wire: &WireRequest = open(bytes, REQUEST_MAGIC)?;
        let private_data = wire
            .private_data
            .get(..usize::from(wire.private_data_len))
            .ok_or(HandshakeError::Malformed)?;
        let traced = wire.trace_id != [0; 16] && wire.span_id != [0; 8];
        Ok(Self {
            client_id: wire.client_id.get(),
            trace: traced.then_some(TraceContext {
                trace_id: wire.trace_id,
                span_id: wire.span_id,
                sampled: wire.flags & FLAG_SAMPLED != 0,
            }),
            private_data: private_data.to_vec(),
            keyed: wire.flags & FLAG_KEYED != 0,
            one_way: wire.flags & FLAG_ONE_WAY != 0,
        })
    }

    /// Whether reading more of a stream that began with `bytes` could still give a request.
    pub fn is_incomplete(bytes: &[u8]) -> bool {
        bytes.len() < REQUEST_LEN && agrees_with(bytes, REQUEST_MAGIC)
    }
}

/// A listener's decision.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    /// The id that the listener's node gave the request.
    pub id: Id,
    /// `None` means that the request is accepted.
    pub rejection: Option<Rejection>,
    /// With an accept: the client must prove that it has a cluster key.
    pub challenge: Option<Challenge>,
    /// How long the request waited for this decision. It is not sent if the reason fills its field.
    pub decision_time: Option<Duration>,
}

/// What a listener asks a client with a cluster key to sign.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Challenge {
    pub(crate) nonce: Nonce,
    /// The listener's key ids, padded with 0.
    pub(crate) key_ids: [u8; MAX_KEYS],
}

impl Reply {
    pub fn rejecting(id: Id, rejection: Rejection) -> Self {
        Self { id, rejection: Some(rejection), challenge: None, decision_time: None }
    }

    /// Truncates the reason to [`MAX_REASON`]. The caller should have refused more.
    pub fn encode(&self) -> [u8; REPLY_LEN] {
        let text = self.rejection.as_ref().map_or("", |rejection| &rejection.reason);
        let (mut reason, reason_len): ([u8; MAX_REASON], _) = match &self.challenge {
            // An accept has no reason, so the challenge takes its place.
            Some(challenge) => (padded(challenge.as_bytes()).0, 0),
            None => padded(&text.as_bytes()[..text.floor_char_boundary(MAX_REASON)]),
        };
        let time = self.decision_time.filter(|_| usize::from(reason_len) <= TIME_OFFSET);
        if let Some(time) = time {
            let micros = u32::try_from(time.as_micros()).unwrap_or(u32::MAX);
            reason[TIME_OFFSET..].copy_from_slice(&micros.to_be_bytes());
        }
        zerocopy::transmute!(WireReply {
            magic: REPLY_MAGIC,
            version: VERSION,
            flags: flag(self.rejection.is_none(), FLAG_RESERVED)
                | flag(self.challenge.is_some(), FLAG_KEYED)
                | flag(time.is_some(), FLAG_TIMED),
            verdict: self
                .rejection
                .as_ref()
                .map_or(VERDICT_ACCEPT, |rejection| rejection.cause as u8),
            reason_len,
            run: self.id.run.into(),
            sequence: self.id.sequence.into(),
            reason,
        })
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, HandshakeError> {
        let wire: &WireReply = open(bytes, REPLY_MAGIC)?;
        let reason =
            wire.reason.get(..usize::from(wire.reason_len)).ok_or(HandshakeError::Malformed)?;
        let cause = RejectCause::from_code(wire.verdict);
        let has = |flag: u8| wire.flags & flag != 0;
        let challenge = Challenge::read_from_prefix(&wire.reason).ok().filter(|_| has(FLAG_KEYED));
        let micros = wire.reason.last_chunk().filter(|_| has(FLAG_TIMED));
        Ok(Self {
            id: Id { run: wire.run.get(), sequence: wire.sequence.get() },
            rejection: (wire.verdict != VERDICT_ACCEPT)
                .then(|| Rejection::new(cause, String::from_utf8_lossy(reason))),
            challenge: challenge.map(|(challenge, _)| challenge),
            decision_time: micros
                .map(|&micros| Duration::from_micros(u32::from_be_bytes(micros).into())),
        })
    }

    /// Whether reading more of a stream that began with `bytes` could still give a reply.
    pub fn is_incomplete(bytes: &[u8]) -> bool {
        bytes.len() < REPLY_LEN && agrees_with(bytes, REPLY_MAGIC)
    }
}

fn flag(is_set: bool, bit: u8) -> u8 {
    if is_set { bit } else { 0 }
}

fn agrees_with(bytes: &[u8], magic: [u8; 4]) -> bool {
    bytes.iter().zip(magic).all(|(byte, expected)| *byte == expected)
}

fn open<T: FromBytes + Immutable + KnownLayout>(
    bytes: &[u8],
    magic: [u8; 4],
) -> Result<&T, HandshakeError> {
    match bytes.strip_prefix(&magic) {
        Some([VERSION, ..]) => {
            T::ref_from_prefix(bytes).map(|(wire, _)| wire).map_err(|_| HandshakeError::Malformed)
        }
        Some([version, ..]) => Err(HandshakeError::Version(*version)),
        _ => Err(HandshakeError::Foreign),
    }
}

fn padded<const N: usize>(bytes: &[u8]) -> ([u8; N], u8) {
    let mut field = [0; N];
    let len = bytes.len().min(N);
    field[..len].copy_from_slice(&bytes[..len]);
    (field, len as u8)
}
