//! Which of a path's probes are long, and the search for the longest that passes.
//!
//! A long probe *misses* if it is unanswered between two small ones that are answered. Random loss
//! takes small probes too, so a run of misses shows a black hole.
//!
//! A long probe and its reply have the smaller of the two rails' MTUs, and are never fragmented.
//! The search bisects in about 10 s, with no extra probes. Sizes leave out the headers of IP, UDP
//! and RoCE.

/// One probe in this many is long.
const PERIOD: u8 = 8;
/// The same during a search.
const SEARCH_PERIOD: u8 = 2;
/// No small probe or reply is longer.
const SMALL: u16 = 48;
/// The search begins after this many misses in a row.
const SUSPICIOUS: u8 = 4;
/// Its result stands after this many. Random loss of 10% gives such a run once in 200 million times.
const CONCLUSIVE: u8 = 8;
/// The search begins again once the size that it found has missed this often in a row.
const MAX_DOUBTS: u8 = 3;

/// What is known of a path's full-size probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Passage {
    Unknown,
    Full,
    /// Nothing longer passes.
    UpTo(u16),
}

pub(super) struct SizeSearch {
    pub full: u16,
    pub passage: Passage,
    /// The longest size that has passed, and the shortest that has missed.
    passes: u16,
    fails: u16,
    misses: u8,
    doubts: u8,
    /// The probes since the last long one.
    waited: u8,
    step: u8,
}

impl SizeSearch {
    pub(super) fn new(full: u16) -> Self {
        let (passage, [misses, doubts, waited, step]) = (Passage::Unknown, [0; 4]);
        Self { full, passage, passes: SMALL, fails: full, misses, doubts, waited, step }
    }

    /// The size of the next probe, or `None` for a small one.
    pub(super) fn next(&mut self) -> Option<u16> {
        self.waited += 1;
        let is_searching = self.misses > 0 && !self.is_settled();
        if self.waited < if is_searching { SEARCH_PERIOD } else { PERIOD } {
            return None;
        }
        (self.waited, self.step) = (0, (self.step + 1) % 4);
        Some(match self.step {
            _ if self.misses < SUSPICIOUS => self.full,
            _ if !self.is_exact() => self.passes.midpoint(self.fails),
            // Both bounds are tested again, since either may be chance or out of date.
            1 if self.is_settled() => self.passes,
            1 | 3 => self.fails,
            _ => self.full,
        })
    }

    pub(super) fn handle_answer(&mut self, size: u16) {
        if size == self.full {
            *self = Self { passage: Passage::Full, waited: self.waited, ..Self::new(size) };
        } else if size >= self.passes {
            (self.passes, self.doubts) = (size, 0);
            if size >= self.fails {
                (self.fails, self.misses) = (self.full, self.misses.min(SUSPICIOUS - 1));
            }
        }
    }

    pub(super) fn handle_miss(&mut self, size: u16) {
        if size >= self.fails {
            self.misses = self.misses.saturating_add(1);
        } else if size > self.passes {
            self.fails = size;
        } else if self.doubts + 1 < MAX_DOUBTS {
            self.doubts += 1;
        } else {
            (self.passes, self.doubts) = (SMALL, 0);
        }
        if self.is_settled() {
            self.passage = Passage::UpTo(self.passes);
        }
    }

    /// A small probe was lost, so the misses before it prove nothing.
    pub(super) fn handle_loss(&mut self) {
        if !self.is_settled() {
            self.misses = self.misses.min(1);
        }
    }

    fn is_exact(&self) -> bool {
        self.passes + 1 >= self.fails
    }

    fn is_settled(&self) -> bool {
        self.misses >= CONCLUSIVE && self.is_exact()
    }
}
