//! SA management datagrams: the common header (IBA 13.4) and the SA's own (IBA 15.2).

use zerocopy::{
    FromBytes, FromZeros, Immutable, IntoBytes,
    big_endian::{U16, U32, U64},
    transmute,
};

use super::{PKey, path};

/// The size of a MAD on the wire.
pub const MAD_SIZE: usize = 256;
/// The subnet administration class.
pub const CLASS: u8 = 0x03;
pub const CLASS_VERSION: u8 = 2;
/// The general services queue pair, on which the SA listens.
pub const QUEUE_PAIR: u32 = 1;
/// That queue pair's well-known key.
pub const QKEY: u32 = 0x8001_0000;

pub(super) const METHOD_GET: u8 = 0x01;
const METHOD_RESPONSE: u8 = 0x80;
const BASE_VERSION: u8 = 1;
const COMMON_HEADER_SIZE: usize = 24;
const DATA_SIZE: usize = 200;

/// Values of the status field. The upper byte is the SA's own.
pub(super) mod status {
    pub(crate) const SUCCESS: u16 = 0;
    /// A bit, which may come with others.
    pub(crate) const BUSY: u16 = 0x0001;
    pub(crate) const UNSUPPORTED_ATTRIBUTE: u16 = 0x000c;
    pub(crate) const NO_RECORDS: u16 = 0x0300;
    pub(crate) const INVALID_GID: u16 = 0x0500;
    pub(crate) const INSUFFICIENT_COMPONENTS: u16 = 0x0600;

    pub(crate) fn describe(status: u16) -> &'static str {
        match (status & 0x001e, status >> 8) {
            (0x02, _) => "it redirects requests elsewhere",
            (0x04, _) => "it does not support this class version",
            (0x08, _) => "it does not support this method",
            (0x0c, _) => "it does not support this attribute",
            (0x1c, _) => "a field has an invalid value",
            (_, 1) => "it is out of resources",
            (_, 2) => "it finds the request invalid",
            (_, 4) => "too many records match",
            (_, 6) => "the request has too few components",
            (_, 7) => "its policy denies the request",
            _ => "an unknown status",
        }
    }
}

/// The entry of a port's P_Key table with which to reach the SA: full membership of the default
/// partition, else limited membership, else the first.
pub fn pkey_index(table: &[PKey]) -> u16 {
    let find = |wanted| (0..=u16::MAX).zip(table).find(|&(_, &key)| key.0 == wanted);
    let found = find(PKey::DEFAULT.0).or_else(|| find(PKey::DEFAULT.partition()));
    found.map_or(0, |(index, _)| index)
}

#[derive(Clone, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Mad {
    base_version: u8,
    class: u8,
    class_version: u8,
    pub method: u8,
    status: U16,
    class_specific: U16,
    /// The upper half of the transaction id, which the kernel overwrites to route the reply.
    agent: U32,
    pub transaction: U32,
    pub attribute: U16,
    reserved: U16,
    modifier: U32,
    /// All zero in a message of one MAD.
    rmpp: [u8; 12],
    sm_key: U64,
    /// The size of a record, in units of 8 bytes.
    attribute_offset: U16,
    sa_reserved: U16,
    pub component_mask: U64,
    pub data: [u8; DATA_SIZE],
}

impl Mad {
    /// Reads an SA MAD that may be cut short after its common header. The rest reads as zero.
    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        let mut mad = Self::new_zeroed();
        mad.as_mut_bytes().get_mut(..bytes.len())?.copy_from_slice(bytes);
        let ours = (mad.base_version, mad.class) == (BASE_VERSION, CLASS);
        (ours && bytes.len() >= COMMON_HEADER_SIZE).then_some(mad)
    }

    pub(super) fn is_response(&self) -> bool {
        self.method & METHOD_RESPONSE != 0
    }

    pub(super) fn is_busy(&self) -> bool {
        self.status.get() & status::BUSY != 0
    }

    /// Whether the reply comes from a host that runs no SA. Its kernel reports PathRecord as
    /// unsupported, which no SA does.
    pub(super) fn says_no_sa(&self) -> bool {
        (self.attribute.get(), self.status.get())
            == (path::ATTRIBUTE, status::UNSUPPORTED_ATTRIBUTE)
    }

    /// The SA's response to this request: a record, or a status that says why there is none.
    pub(super) fn respond(mut self, answer: Result<[u8; 64], u16>) -> [u8; MAD_SIZE] {
        self.method |= METHOD_RESPONSE;
        self.data = [0; DATA_SIZE];
        match answer {
            Ok(record) => {
                self.data[..record.len()].copy_from_slice(&record);
                self.attribute_offset.set(record.len() as u16 / 8);
            }
            Err(status) => self.status.set(status),
        }
        transmute!(self)
    }
}

/// Any SA request that fits one MAD.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request(Mad);

impl Request {
    /// `component_mask` has a bit for each field of `record` that the SA is to match.
    pub fn new<const N: usize>(
        method: u8,
        attribute: u16,
        modifier: u32,
        component_mask: u64,
        record: [u8; N],
    ) -> Self {
        const { assert!(N <= DATA_SIZE) };
        let mut mad = Mad {
            base_version: BASE_VERSION,
            class: CLASS,
            class_version: CLASS_VERSION,
            method,
            attribute: attribute.into(),
            modifier: modifier.into(),
            component_mask: component_mask.into(),
            ..Mad::new_zeroed()
        };
        mad.data[..N].copy_from_slice(&record);
        Self(mad)
    }

    pub(super) fn encode(&self, transaction: u32) -> [u8; MAD_SIZE] {
        transmute!(Mad { transaction: transaction.into(), ..self.0.clone() })
    }

    pub(super) fn is_answered_by(&self, mad: &Mad) -> bool {
        mad.is_response() && mad.attribute == self.0.attribute
    }
}

/// The SA's answer to a [`Request`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    pub status: u16,
    /// As much of the record as arrived, with any padding.
    pub data: Vec<u8>,
}

impl Reply {
    /// `length` is how many of the MAD's bytes arrived.
    pub(super) fn new(mad: &Mad, length: usize) -> Self {
        let arrived = length.saturating_sub(MAD_SIZE - DATA_SIZE);
        Self { status: mad.status.get(), data: mad.data.iter().take(arrived).copied().collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_laid_out_byte_for_byte() {
        let request = Request::new(0x15, 0x0038, 0x0a0b_0c0d, 0x0102_0304_0506_0708, [0xee; 200]);
        let bytes = request.encode(0x1122_3344);
        assert_eq!(bytes[..8], [1, 0x03, 2, 0x15, 0, 0, 0, 0]);
        assert_eq!(bytes[8..16], [0, 0, 0, 0, 0x11, 0x22, 0x33, 0x44]);
        assert_eq!(bytes[16..24], [0x00, 0x38, 0, 0, 0x0a, 0x0b, 0x0c, 0x0d]);
        assert_eq!(bytes[24..48], [0; 24]);
        assert_eq!(bytes[48..56], [1, 2, 3, 4, 5, 6, 7, 8]);
        assert_eq!(bytes[56..], [0xee; 200]);
    }

    #[test]
    fn a_mad_needs_its_common_header_and_the_sa_class() {
        let bytes = Request::new(METHOD_GET, 0x35, 0, 0, []).encode(9);
        assert_eq!(Mad::parse(&bytes[..24]).unwrap().transaction, 9);
        assert_eq!(Mad::parse(&bytes[..23]), None);
        assert_eq!(Mad::parse(&[&bytes[..], &[0]].concat()), None);
        assert_eq!(Mad::parse(&[&[1, 0x04], &bytes[2..]].concat()), None);
    }

    #[test]
    fn the_sa_is_reached_with_the_best_default_pkey() {
        assert_eq!(pkey_index(&[0x8123, 0x7fff, 0xffff].map(PKey)), 2);
        assert_eq!(pkey_index(&[0x8123, 0x7fff, 0].map(PKey)), 1);
        assert_eq!(pkey_index(&[0x8123, 0x0456].map(PKey)), 0);
        assert_eq!(pkey_index(&[]), 0);
    }
}
