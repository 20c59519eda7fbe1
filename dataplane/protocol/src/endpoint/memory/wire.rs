//! The REQUEST and RESULT frames, as `wire-protocol.md` specifies them.

use bytes::{Buf, BufMut};

use super::{Atomic, Denial, RemoteKey, RemoteRegionInfo, Rights, Width};
use crate::endpoint::{
    MAX_MESSAGE, Operation,
    frame::{Frame, Header, Violation},
};

/// The longest text in a result, in bytes.
const MAX_TEXT: usize = 400;
const MALFORMED: Violation = Violation::Unexpected("a malformed access");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AccessKind {
    Describe,
    Put,
    Get,
    Atomic(Atomic<u64>, Width),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Access {
    pub(super) kind: AccessKind,
    pub(super) offset: u64,
    pub(super) len: usize,
}

impl Access {
    pub(super) const DESCRIBE: Self = Self { kind: AccessKind::Describe, offset: 0, len: 0 };

    /// An operation's access and region name, or `None` if it accesses no region.
    pub(super) fn of(operation: &Operation) -> Option<(Self, &str)> {
        let (kind, offset, region) = match operation {
            Operation::Describe { region } => (AccessKind::Describe, 0, region),
            Operation::Put { region, offset, .. } => (AccessKind::Put, *offset, region),
            Operation::Get { region, offset, .. } => (AccessKind::Get, *offset, region),
            Operation::Atomic { region, offset, width, atomic } => {
                (AccessKind::Atomic(*atomic, *width), *offset, region)
            }
            _ => return None,
        };
        Some((Self { kind, offset, len: operation.size() }, region))
    }

    pub(super) fn encode(self, region: &str) -> Frame {
        let (code, operand, expected) = match self.kind {
            AccessKind::Describe => (0, 0, 0),
            AccessKind::Put => (1, 0, 0),
            AccessKind::Get => (2, 0, 0),
            AccessKind::Atomic(Atomic::Add(operand), _) => (3, operand, 0),
            AccessKind::Atomic(Atomic::And(operand), _) => (4, operand, 0),
            AccessKind::Atomic(Atomic::Or(operand), _) => (5, operand, 0),
            AccessKind::Atomic(Atomic::Xor(operand), _) => (6, operand, 0),
            AccessKind::Atomic(Atomic::Swap(operand), _) => (7, operand, 0),
            AccessKind::Atomic(Atomic::CompareSwap { expected, new }, _) => (8, new, expected),
        };
        let body =
            [&[code][..], &operand.to_be_bytes(), &expected.to_be_bytes(), region.as_bytes()]
                .concat();
        let header = Header::Request {
            segment: body.len() as u32,
            len: self.len as u32,
            offset: self.offset,
        };
        Frame::new(header, body.into())
    }

    pub(super) fn decode(
        len: u32,
        offset: u64,
        mut body: &[u8],
    ) -> Result<(Self, &str), Violation> {
        let len = len as usize;
        let (Ok(code), Ok(operand), Ok(expected), ..=MAX_MESSAGE) =
            (body.try_get_u8(), body.try_get_u64(), body.try_get_u64(), len)
        else {
            return Err(MALFORMED);
        };
        let atomic = |atomic| match len {
            4 => Ok(AccessKind::Atomic(atomic, Width::U32)),
            8 => Ok(AccessKind::Atomic(atomic, Width::U64)),
            _ => Err(MALFORMED),
        };
        let kind = match code {
            0 => AccessKind::Describe,
            1 => AccessKind::Put,
            2 => AccessKind::Get,
            3 => atomic(Atomic::Add(operand))?,
            4 => atomic(Atomic::And(operand))?,
            5 => atomic(Atomic::Or(operand))?,
            6 => atomic(Atomic::Xor(operand))?,
            7 => atomic(Atomic::Swap(operand))?,
            8 => atomic(Atomic::CompareSwap { expected, new: operand })?,
            _ => return Err(MALFORMED),
        };
        Ok((Self { kind, offset, len }, str::from_utf8(body).map_err(|_| MALFORMED)?))
    }
}

/// The result of a successful request. Each kind of request fills its own fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Answer {
    /// An atomic's old value, or a described region's length.
    pub(super) value: u64,
    rights: u8,
    pub(super) key: RemoteKey,
}

impl Answer {
    pub(super) fn word(value: u64) -> Self {
        Self { value, ..Self::default() }
    }

    pub(super) fn describing(info: RemoteRegionInfo, key: RemoteKey) -> Self {
        let bits = [info.serves_atomics, info.rights.atomic, info.rights.write, info.rights.read];
        Self {
            value: info.len,
            rights: bits.into_iter().fold(0, |byte, bit| byte << 1 | u8::from(bit)),
            key,
        }
    }

    pub(super) fn description(self) -> RemoteRegionInfo {
        let [read, write, atomic, serves_atomics] = [1, 2, 4, 8].map(|bit| self.rights & bit != 0);
        RemoteRegionInfo { len: self.value, rights: Rights { read, write, atomic }, serves_atomics }
    }

    pub(super) fn encode(result: &Result<Self, Denial>) -> Frame {
        let (code, answer, text) = match result {
            Ok(answer) => (0, *answer, ""),
            Err(Denial::NoSuchRegion) => (1, Self::default(), ""),
            Err(Denial::NoRight) => (2, Self::default(), ""),
            Err(Denial::OutOfBounds { region_len }) => (3, Self::word(*region_len), ""),
            Err(Denial::Misaligned) => (4, Self::default(), ""),
            Err(Denial::AtomicsElsewhere) => (5, Self::default(), ""),
            Err(Denial::Other(text)) => {
                (u8::MAX, Self::default(), &text[..text.floor_char_boundary(MAX_TEXT)])
            }
        };
        let mut body = vec![code, answer.rights];
        body.put_u64(answer.key.address);
        body.put_slice(text.as_bytes());
        let header =
            Header::Result { segment: body.len() as u32, key: answer.key.key, value: answer.value };
        Frame::new(header, body.into())
    }

    pub(super) fn decode(
        key: u32,
        value: u64,
        mut body: &[u8],
    ) -> Result<Result<Self, Denial>, Violation> {
        let (Ok(code), Ok(rights), Ok(address)) =
            (body.try_get_u8(), body.try_get_u8(), body.try_get_u64())
        else {
            return Err(MALFORMED);
        };
        Ok(match code {
            0 => Ok(Self { value, rights, key: RemoteKey { key, address } }),
            1 => Err(Denial::NoSuchRegion),
            2 => Err(Denial::NoRight),
            3 => Err(Denial::OutOfBounds { region_len: value }),
            4 => Err(Denial::Misaligned),
            5 => Err(Denial::AtomicsElsewhere),
            _ => Err(Denial::Other(String::from_utf8_lossy(body).into())),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn body(mut frame: Frame) -> Vec<u8> {
        frame.copy_to_bytes(frame.remaining()).split_off(16).into()
    }

    #[test]
    fn bodies_have_their_documented_bytes() {
        let kind = AccessKind::Atomic(Atomic::CompareSwap { expected: 2, new: 1 }, Width::U32);
        let (access, bytes) =
            (Access { kind, offset: 12, len: 4 }, b"\x08\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x02ab");
        assert_eq!(body(access.encode("ab")), bytes);
        assert_eq!(Access::decode(4, 12, bytes), Ok((access, "ab")));

        let info = RemoteRegionInfo { len: 7, rights: Rights::READ, serves_atomics: true };
        let (answer, bytes) = (
            Answer::describing(info, RemoteKey { key: 5, address: 6 }),
            b"\0\x09\0\0\0\0\0\0\0\x06",
        );
        assert_eq!(body(Answer::encode(&Ok(answer))), bytes);
        assert_eq!(Answer::decode(5, 7, bytes), Ok(Ok(answer)));
        assert_eq!(answer.description(), info);
        assert_eq!(
            body(Answer::encode(&Err(Denial::Other("no".into())))),
            b"\xff\0\0\0\0\0\0\0\0\0no"
        );
    }
}
