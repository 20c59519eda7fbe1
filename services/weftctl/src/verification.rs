//! The summary of `path verify`, which can have millions of checks.

use weft_proto::v1::{PathCheck, PathVerdict};

use crate::error::{Error, Result};

/// This bounds the table's memory.
///
/// Limit (weftctl): Rows in the table of `path verify`.
/// Past it: The rest are only counted. JSON output has them all.
const MAX_ROWS: usize = 10_000;

#[derive(Default)]
pub(crate) struct Verification {
    pub(crate) confirmed: usize,
    pub(crate) changed: usize,
    pub(crate) gone: usize,
    pub(crate) unchecked: usize,
    /// The first checks whose verdict is not "confirmed".
    pub(crate) rows: Vec<PathCheck>,
}

impl Verification {
    pub(crate) fn total(&self) -> usize {
        self.confirmed + self.changed + self.gone + self.unchecked
    }

    pub(crate) fn verdict(&self) -> Result<()> {
        match (self.unchecked, self.changed + self.gone) {
            (0, 0) => Ok(()),
            (0, stale) => Err(Error::Stale { stale, total: self.total() }),
            (unchecked, _) => Err(Error::Unchecked { unchecked, total: self.total() }),
        }
    }

    pub(crate) fn extend(&mut self, checks: Vec<PathCheck>) {
        for check in checks {
            match check.verdict() {
                PathVerdict::Confirmed => self.confirmed += 1,
                PathVerdict::Changed => self.changed += 1,
                PathVerdict::Gone => self.gone += 1,
                _ => self.unchecked += 1,
            }
            if check.verdict() != PathVerdict::Confirmed && self.rows.len() < MAX_ROWS {
                self.rows.push(check);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_check_is_counted_and_only_so_many_are_kept() {
        let mut seen = Verification::default();
        for verdict in [PathVerdict::Confirmed, PathVerdict::Gone] {
            let check = PathCheck { verdict: verdict.into(), ..PathCheck::default() };
            seen.extend(vec![check; MAX_ROWS + 1]);
        }
        assert_eq!([seen.confirmed, seen.gone, seen.rows.len() + 1], [MAX_ROWS + 1; 3]);
        let text = crate::render::path::checks(&seen);
        assert!(text.contains("1 more not shown"), "{text}");
    }
}
