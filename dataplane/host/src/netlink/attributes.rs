//! Netlink's attributes, without a schema. What a newer kernel adds is skipped.

use netlink_packet_core::{DefaultNla, Emitable, NLA_HEADER_SIZE, NlasIterator};

/// One attribute of a request. Join several with `concat`.
pub fn attribute(kind: u16, value: impl Into<Vec<u8>>) -> Vec<u8> {
    let attribute = DefaultNla::new(kind, value.into());
    let mut bytes = vec![0; attribute.buffer_len()];
    attribute.emit(&mut bytes);
    bytes
}

/// The attributes of a reply, or those nested in one of them.
#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    /// What is nested in each attribute of this kind.
    pub fn each(self, kind: u16) -> impl Iterator<Item = Self> {
        let matching = NlasIterator::new(self.0).flatten().filter(move |it| it.kind() == kind);
        matching.filter_map(|it| it.into_inner().get(NLA_HEADER_SIZE..it.length().into()).map(Self))
    }

    /// What is nested in the first attribute of this kind. Empty if there is none.
    pub fn nested(self, kind: u16) -> Self {
        self.each(kind).next().unwrap_or_default()
    }

    pub fn u16(self, kind: u16) -> Option<u16> {
        self.nested(kind).0.first_chunk().copied().map(u16::from_ne_bytes)
    }

    pub fn u32(self, kind: u16) -> Option<u32> {
        self.nested(kind).0.first_chunk().copied().map(u32::from_ne_bytes)
    }

    /// The first value, if the attribute is an array.
    pub fn u64(self, kind: u16) -> Option<u64> {
        self.nested(kind).0.first_chunk().copied().map(u64::from_ne_bytes)
    }

    pub fn text(self, kind: u16) -> Option<&'a str> {
        std::ffi::CStr::from_bytes_until_nul(self.nested(kind).0).ok()?.to_str().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_that_is_cut_short_loses_only_what_was_cut() {
        let whole = [attribute(1, *b"rxe0\0"), attribute(2, 7_u64.to_ne_bytes())].concat();
        for length in 0..=whole.len() {
            let reply = Attributes(&whole[..length]);
            assert_eq!(reply.text(1), (length >= 9).then_some("rxe0"));
            assert_eq!(reply.u64(2), (length == whole.len()).then_some(7));
        }
    }
}
