//! Rate-limits wasted queries: those for absent hosts or needless classes, with which a user could
//! overload the SA.

use super::{Cache, key::Key};
use crate::sa::{Limiter, PathError, PathRecord};

/// Wasted queries per user, port and second. The burst allows for a launch that meets hundreds of
/// dead hosts.
pub(super) const WASTE_RATE: u32 = 100;
pub(super) const WASTE_BURST: u32 = 1000;
/// Once a destination has this many paths, a query for a further class counts as wasted.
pub(super) const USUAL_PATHS: u32 = 16;

pub(super) type WasteLimiter = Limiter<WASTE_RATE, WASTE_BURST>;

impl<W> Cache<W> {
    /// Whether the SA's reply shows that the query was wasted. Call it before caching the reply.
    pub(super) fn is_waste(&self, key: &Key, reply: &Result<PathRecord, PathError>) -> bool {
        match reply {
            Ok(path) => {
                let host = self.table.host(path.destination_gid);
                key.class.is_special()
                    && host.is_some_and(|host| host.paths >= USUAL_PATHS)
                    && self.table.find(key).is_none()
            }
            Err(error) => *error != PathError::Busy,
        }
    }
}
