use std::slice;

use bytes::Bytes;

/// The most parts that a device takes in one request. A longer list is joined.
pub const MAX_GATHER: usize = 16;

/// Bytes to send, in one buffer or gathered from several. Anything that converts to [`Bytes`]
/// converts to this.
///
/// An operation holds references to the buffers, which are immutable, until the transport is done
/// with them. So they cannot be freed or changed too early, even if the operation's future is
/// dropped.
#[derive(Clone, Debug)]
pub struct Payload(Parts);

#[derive(Clone, Debug)]
enum Parts {
    One(Bytes),
    Several(Box<[Bytes]>),
}

impl Payload {
    /// Concatenates the parts. Up to 16 are sent without copying.
    pub fn gather(parts: impl IntoIterator<Item = impl Into<Bytes>>) -> Self {
        let parts = parts.into_iter().map(Into::into).filter(|part: &Bytes| !part.is_empty());
        let gathered = Self(Parts::Several(parts.collect()));
        match gathered.parts().len() {
            2..=MAX_GATHER => gathered,
            _ => gathered.joined().into(),
        }
    }

    /// Its length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        match &self.0 {
            Parts::One(bytes) => bytes.len(),
            Parts::Several(parts) => parts.iter().map(Bytes::len).sum(),
        }
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its buffers, in order.
    pub fn parts(&self) -> &[Bytes] {
        match &self.0 {
            Parts::One(bytes) => slice::from_ref(bytes),
            Parts::Several(parts) => parts,
        }
    }

    /// The bytes in one buffer. This copies only if there are several parts.
    pub fn joined(&self) -> Bytes {
        match self.parts() {
            [only] => only.clone(),
            parts => parts.concat().into(),
        }
    }

    #[inline]
    pub(super) fn into_joined(self) -> Bytes {
        match self.0 {
            Parts::One(bytes) => bytes,
            Parts::Several(_) => self.joined(),
        }
    }

    /// At most `limit` bytes from `offset`, up to the end of the part that holds them.
    pub(super) fn segment(&self, mut offset: usize, limit: usize) -> Bytes {
        for part in self.parts() {
            if offset < part.len() {
                return part.slice(offset..part.len().min(offset + limit));
            }
            offset -= part.len();
        }
        Bytes::new()
    }
}

impl<T: Into<Bytes>> From<T> for Payload {
    fn from(bytes: T) -> Self {
        Self(Parts::One(bytes.into()))
    }
}
