//! The request and reply that open a connection, as `docs/wire-protocol.md` specifies them.
//!
//! On verbs they are rdma_cm private data, which arrives padded with zeros. On TCP they are the
//! first bytes in each direction, padded to the same sizes, so that one parser reads both.

use std::{fmt, time::Duration};

use zerocopy::{
    FromBytes, Immutable, IntoBytes, KnownLayout,
    big_endian::{U32, U64},
};

use crate::{
    Id, TraceContext,
    key::{MAX_KEYS, Nonce},
};

/// The private data that rdma_cm leaves to its user in a request.
pub const REQUEST_LEN: usize = 56;
/// The same in a reject, which is less than in an accept.
pub const REPLY_LEN: usize = 148;
/// What the request's header leaves to weft's user.
pub const MAX_PRIVATE_DATA: usize = 16;
/// The longest reason that a reject carries, in bytes.
pub const MAX_REASON: usize = 128;

/// The magics differ so that a client does not take its own echo for a reply.
const REQUEST_MAGIC: [u8; 4] = *b"WFTQ";
const REPLY_MAGIC: [u8; 4] = *b"WFTR";
/// Changes only if peers can no longer talk. Features are announced in `flags`.
const VERSION: u8 = 1;
const FLAG_SAMPLED: u8 = 1;
const FLAG_EXTENDED: u8 = 2;
const FLAG_KEYED: u8 = 4;
const FLAG_TIMED: u8 = 8;
/// Where in the reason's field a reply has the decision's time, if the reason leaves room.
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

/// What a client says about itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Request {
    pub client_id: u64,
    pub trace: Option<TraceContext>,
    pub private_data: Vec<u8>,
    /// It knows the frames for remote memory, active messages and keepalive.
    pub extended: bool,
    /// It has a cluster key.
    pub keyed: bool,
}

impl Request {
    /// Private data past [`MAX_PRIVATE_DATA`] is the caller's to refuse, and is cut here.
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
                | flag(self.extended, FLAG_EXTENDED)
                | flag(self.keyed, FLAG_KEYED),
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
            extended: wire.flags & FLAG_EXTENDED != 0,
            keyed: wire.flags & FLAG_KEYED != 0,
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
    /// `None` accepts.
    pub rejection: Option<Rejection>,
    /// As in [`Request`].
    pub extended: bool,
    /// With an accept: the client must prove that it has a cluster key.
    pub challenge: Option<Challenge>,
    /// How long the request waited for this decision. A reason that fills its field displaces it.
    pub decision_time: Option<Duration>,
}

/// What a listener asks a client with a cluster key to sign.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Challenge {
    pub(crate) nonce: Nonce,
    /// The listener's keys. 0 fills the places of those that it lacks.
    pub(crate) key_ids: [u8; MAX_KEYS],
}

impl Reply {
    pub fn rejecting(id: Id, rejection: Rejection) -> Self {
        Self {
            id,
            rejection: Some(rejection),
            extended: false,
            challenge: None,
            decision_time: None,
        }
    }

    /// A reason past [`MAX_REASON`] is the caller's to refuse, and is cut here.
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
            flags: flag(self.extended, FLAG_EXTENDED)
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
        Ok(Self {
            id: Id { run: wire.run.get(), sequence: wire.sequence.get() },
            rejection: (wire.verdict != VERDICT_ACCEPT).then(|| {
                Rejection::new(
                    RejectCause::from_code(wire.verdict),
                    String::from_utf8_lossy(reason),
                )
            }),
            extended: wire.flags & FLAG_EXTENDED != 0,
            challenge: Challenge::read_from_prefix(&wire.reason)
                .ok()
                .filter(|_| wire.flags & FLAG_KEYED != 0)
                .map(|(challenge, _)| challenge),
            decision_time: wire
                .reason
                .last_chunk()
                .filter(|_| wire.flags & FLAG_TIMED != 0)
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

/// Why a listener refused a request. The numbers are its wire codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum RejectCause {
    /// The listener's owner decided against it.
    Operator = 1,
    /// The listener's policy is to reject.
    Policy = 2,
    /// The client is outside the allow-list.
    NotAllowed = 3,
    /// The backlog was full.
    BacklogFull = 4,
    /// Nobody decided in time.
    Expired = 5,
    /// The listener was closed.
    ListenerClosed = 6,
    /// The client speaks another protocol or version.
    Incompatible = 7,
    /// The listener's node could not set up another connection.
    NoResources = 8,
    /// The listener's node has a cluster key, and the client has none.
    KeyRequired = 9,
    /// A newer peer gave a cause that this version does not know.
    Unknown = 255,
}

impl RejectCause {
    fn from_code(code: u8) -> Self {
        use RejectCause::*;
        [
            Operator,
            Policy,
            NotAllowed,
            BacklogFull,
            Expired,
            ListenerClosed,
            Incompatible,
            NoResources,
            KeyRequired,
        ]
        .into_iter()
        .find(|cause| *cause as u8 == code)
        .unwrap_or(Unknown)
    }
}

impl fmt::Display for RejectCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Operator => "rejected by the listener's operator",
            Self::Policy => "rejected by the listener's policy",
            Self::NotAllowed => {
                "rejected because the client's address is not on the listener's allow-list"
            }
            Self::BacklogFull => "rejected because the listener's backlog is full",
            Self::Expired => "rejected because nobody decided in time",
            Self::ListenerClosed => "rejected because the listener was closed",
            Self::Incompatible => "rejected because the listener speaks another protocol",
            Self::NoResources => "rejected because the listener's node lacks the resources",
            Self::KeyRequired => "rejected because the listener requires a cluster key",
            Self::Unknown => "rejected by the listener",
        })
    }
}

/// A listener's refusal.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rejection {
    /// The kind of refusal.
    pub cause: RejectCause,
    /// The listener's own words. May be empty.
    pub reason: String,
}

impl Rejection {
    #[doc(hidden)]
    pub fn new(cause: RejectCause, reason: impl Into<String>) -> Self {
        Self { cause, reason: reason.into() }
    }
}

impl From<RejectCause> for Rejection {
    fn from(cause: RejectCause) -> Self {
        Self::new(cause, "")
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.reason.as_str() {
            "" => write!(f, "{}", self.cause),
            reason => write!(f, "{}: {reason}", self.cause),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: Id = Id { run: 2, sequence: 0x0107 };

    #[test]
    fn features_and_the_challenge_have_their_documented_bytes() {
        let request = Request { extended: true, keyed: true, ..Request::default() };
        assert_eq!(request.encode()[5], 6);
        assert_eq!(Request::decode(&request.encode()), Ok(request));

        let challenge = Some(Challenge { nonce: [9; 16], key_ids: [3, 0] });
        let reply =
            Reply { id: ID, rejection: None, extended: true, challenge, decision_time: None };
        let bytes = reply.encode();
        assert_eq!(
            (&bytes[5..8], &bytes[20..36], &bytes[36..38]),
            (&[6, 0, 0][..], &[9; 16][..], &[3, 0][..])
        );
        assert_eq!(Reply::decode(&bytes), Ok(reply));
    }

    #[test]
    fn a_request_has_its_documented_bytes() {
        let trace = TraceContext { trace_id: [0xaa; 16], span_id: [0xbb; 8], sampled: true };
        let request = Request {
            client_id: 0x0102,
            trace: Some(trace),
            private_data: b"job\0".to_vec(),
            ..Request::default()
        };
        let expected = [
            b"WFTQ\x01\x01\x04\x00".as_slice(),
            &[0, 0, 0, 0, 0, 0, 1, 2],
            &[0xaa; 16],
            &[0xbb; 8],
            b"job",
            &[0; 13],
        ];
        assert_eq!(request.encode().as_slice(), expected.concat());
        assert_eq!(Request::decode(&request.encode()), Ok(request));
        assert_eq!(Request::decode(&Request::default().encode()), Ok(Request::default()));
    }

    #[test]
    fn a_reply_has_its_documented_bytes() {
        let reply = Reply::rejecting(ID, Rejection::new(RejectCause::Policy, "no"));
        let expected = [
            b"WFTR\x01\x00\x02\x02".as_slice(),
            &[0, 0, 0, 2],
            &[0, 0, 0, 0, 0, 0, 1, 7],
            b"no",
            &[0; 126],
        ];
        assert_eq!(reply.encode().as_slice(), expected.concat());
    }

    #[test]
    fn a_reason_is_read_back_exactly_however_it_is_padded() {
        for reason in ["", "ends in zeros\0\0", " spaces ", &"é".repeat(MAX_REASON / 2)] {
            let reply = Reply::rejecting(ID, Rejection::new(RejectCause::Operator, reason));
            let mut bytes = reply.encode().to_vec();
            bytes.resize(196, 0);
            assert_eq!(Reply::decode(&bytes), Ok(reply));
        }
    }

    #[test]
    fn the_decisions_time_is_at_the_end_unless_the_reason_needs_the_room() {
        let time = Some(Duration::from_micros(0x0102_0304));
        let reply = |length| {
            let rejection = Rejection::new(RejectCause::Operator, "x".repeat(length));
            Reply { decision_time: time, ..Reply::rejecting(ID, rejection) }
        };
        let bytes = reply(124).encode();
        assert_eq!((bytes[5], &bytes[143..]), (8, &b"x\x01\x02\x03\x04"[..]));
        assert_eq!(Reply::decode(&bytes), Ok(reply(124)));
        assert_eq!(
            Reply::decode(&reply(125).encode()),
            Ok(Reply { decision_time: None, ..reply(125) })
        );
    }

    #[test]
    fn an_unknown_cause_is_still_a_reject() {
        let mut bytes = Reply {
            id: ID,
            rejection: None,
            extended: false,
            challenge: None,
            decision_time: None,
        }
        .encode();
        bytes[6] = 99;
        assert_eq!(Reply::decode(&bytes).unwrap().rejection, Some(RejectCause::Unknown.into()));
    }

    #[test]
    fn foreign_and_damaged_bytes_are_told_apart() {
        let request = Request::default().encode();
        assert_eq!(Request::decode(&[0; REQUEST_LEN]), Err(HandshakeError::Foreign));
        assert_eq!(Reply::decode(&request), Err(HandshakeError::Foreign));
        assert_eq!(Request::decode(b"WFTQ\x02"), Err(HandshakeError::Version(2)));
        assert_eq!(Request::decode(&request[..55]), Err(HandshakeError::Malformed));
        let mut overlong = request;
        overlong[6] = 17;
        assert_eq!(Request::decode(&overlong), Err(HandshakeError::Malformed));
    }

    #[test]
    fn a_foreign_stream_is_recognised_at_its_first_wrong_byte() {
        assert!(Request::is_incomplete(b"") && Request::is_incomplete(b"WFTQ\x01"));
        assert!(!Request::is_incomplete(b"G") && !Reply::is_incomplete(b"WFTQ"));
    }
}
