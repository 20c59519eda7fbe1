//! Memory that peers may reach.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::*},
};

use bytes::Bytes;
use zerocopy::FromZeros;

use super::atomic::Change;

/// A region's memory. A device may write at any moment, so it consists of atomics and is never
/// borrowed as a slice.
pub type Words = Arc<Box<[AtomicU64]>>;

const WORD: usize = 8;
/// Limit (Regions): Length of a region's name.
/// Past it: `INVALID_ARGUMENT`
pub const MAX_REGION_NAME: usize = 63;

pub struct Region {
    name: String,
    len: usize,
    /// The device that serves its atomics. `None` is the CPU.
    atomic_device: Option<String>,
    words: Words,
}

impl Region {
    /// Allocates a zeroed region. `None` if the allocation fails.
    pub fn new(name: String, len: usize, atomic_device: Option<String>) -> Option<Self> {
        let words = <[AtomicU64]>::new_box_zeroed_with_elems(len.div_ceil(WORD)).ok()?;
        Some(Self { name, len, atomic_device, words: Arc::new(words) })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn size(&self) -> usize {
        self.len
    }

    pub fn atomic_device(&self) -> Option<&str> {
        self.atomic_device.as_deref()
    }

    pub fn words(&self) -> &Words {
        &self.words
    }

    /// Copies bytes out, reading each aligned word atomically. `None` if the range is out of
    /// bounds.
    pub fn read(&self, offset: usize, len: usize) -> Option<Bytes> {
        let words = self.words_of(offset, len)?;
        let copy: Vec<_> = words.iter().map(|word| word.load(Acquire).to_ne_bytes()).collect();
        Some(Bytes::from(copy.into_flattened()).slice(offset % WORD..offset % WORD + len))
    }

    /// `None` if it is out of bounds, and then nothing is written.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Option<()> {
        let mut words = self.words_of(offset, bytes.len())?.iter();
        let (head, aligned) = bytes.split_at((offset.wrapping_neg() % WORD).min(bytes.len()));
        let (whole, tail) = aligned.as_chunks::<WORD>();
        if !head.is_empty() {
            write_part(words.next()?, offset % WORD, head);
        }
        for (bytes, word) in whole.iter().zip(&mut words) {
            word.store(u64::from_ne_bytes(*bytes), Release);
        }
        if !tail.is_empty() {
            write_part(words.next()?, 0, tail);
        }
        Some(())
    }

    /// Returns the old value.
    pub(super) fn change(&self, offset: usize, change: Change) -> Option<u64> {
        let apply = |word| Some(change.apply(u64::from_le(word)).to_le());
        let old = self.words.get(offset / WORD)?.fetch_update(AcqRel, Acquire, apply).ok()?;
        Some(change.value_in(u64::from_le(old)))
    }

    fn words_of(&self, offset: usize, len: usize) -> Option<&[AtomicU64]> {
        let end = offset.checked_add(len).filter(|&end| end <= self.len)?;
        self.words.get(offset / WORD..end.div_ceil(WORD))
    }
}

/// Leaves the word's other bytes alone, even if a device writes them meanwhile.
fn write_part(word: &AtomicU64, start: usize, bytes: &[u8]) {
    let _ = word.fetch_update(Release, Relaxed, |old| {
        let mut new = old.to_ne_bytes();
        new[start..][..bytes.len()].copy_from_slice(bytes);
        Some(u64::from_ne_bytes(new))
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_range_reads_back_and_touches_no_other_byte() {
        const LEN: usize = 27;
        for (offset, len) in
            (0..=LEN + 1).flat_map(|offset| (0..=LEN + 1).map(move |len| (offset, len)))
        {
            let region = Region::new("r".into(), LEN, None).unwrap();
            let (bytes, mut expected) = (Vec::from_iter(1..=len as u8), vec![0xff; LEN]);
            region.write(0, &expected).unwrap();
            let fits =
                expected.get_mut(offset..offset + len).map(|part| part.copy_from_slice(&bytes));
            assert_eq!(region.write(offset, &bytes), fits);
            assert_eq!(region.read(offset, len), fits.map(|()| bytes.into()));
            assert_eq!(region.read(0, LEN).unwrap(), expected);
        }
    }
}
