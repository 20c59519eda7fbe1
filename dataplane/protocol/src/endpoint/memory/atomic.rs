//! Atomics, as changes to the aligned 64-bit word that encloses them. Words are little-endian.

/// A change to a word of a peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic<W> {
    /// Adds, and wraps around.
    Add(W),
    /// Bitwise and.
    And(W),
    /// Bitwise or.
    Or(W),
    /// Bitwise exclusive or.
    Xor(W),
    /// Stores.
    Swap(W),
    /// Stores `new` if the word holds `expected`.
    CompareSwap {
        /// What the word must hold.
        expected: W,
        /// The value to store.
        new: W,
    },
}

impl<W: Into<u64>> Atomic<W> {
    #[doc(hidden)]
    pub fn widen(self) -> Atomic<u64> {
        match self {
            Self::Add(operand) => Atomic::Add(operand.into()),
            Self::And(operand) => Atomic::And(operand.into()),
            Self::Or(operand) => Atomic::Or(operand.into()),
            Self::Xor(operand) => Atomic::Xor(operand.into()),
            Self::Swap(operand) => Atomic::Swap(operand.into()),
            Self::CompareSwap { expected, new } => {
                Atomic::CompareSwap { expected: expected.into(), new: new.into() }
            }
        }
    }
}

/// The size of the word that an atomic changes, and so its alignment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    /// 32 bits.
    U32,
    /// 64 bits.
    U64,
}

impl Width {
    /// 4 or 8.
    pub fn bytes(self) -> usize {
        match self {
            Self::U32 => 4,
            Self::U64 => 8,
        }
    }
}

/// An atomic, and its position in the enclosing 64-bit word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::endpoint) struct Change {
    atomic: Atomic<u64>,
    shift: u32,
    mask: u64,
}

impl Change {
    pub(super) fn new(atomic: Atomic<u64>, width: Width, offset: u64) -> Self {
        let mask = u64::MAX >> (64 - 8 * width.bytes());
        Self { atomic, shift: (offset % 8 * 8) as u32, mask }
    }

    /// Extracts the atomic's target from the enclosing word.
    pub(super) fn value_in(self, word: u64) -> u64 {
        word >> self.shift & self.mask
    }

    /// The enclosing word after the atomic.
    pub(super) fn apply(self, word: u64) -> u64 {
        let old = self.value_in(word);
        let new = match self.atomic {
            Atomic::Add(operand) => old.wrapping_add(operand),
            Atomic::And(operand) => old & operand,
            Atomic::Or(operand) => old | operand,
            Atomic::Xor(operand) => old ^ operand,
            Atomic::Swap(new) => new,
            Atomic::CompareSwap { expected, new } if old == expected => new,
            Atomic::CompareSwap { .. } => old,
        };
        word & !(self.mask << self.shift) | (new & self.mask) << self.shift
    }
}
