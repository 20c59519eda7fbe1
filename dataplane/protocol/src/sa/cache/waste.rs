//! Rate-limits wasted queries: those for absent hosts or needless classes, with which a user could
//! overload the SA.

use super::{Cache, key::Key};
use crate::sa::{Limiter, PathError, PathRecord};

/// Limit (ibacm): Wasted SA queries, per user, port and second.
/// Past it: The user's lookups of uncached paths wait. A query is charged when it is answered, so
/// queries that are already queued still go, and lengthen that wait.
pub(super) const WASTE_RATE: u32 = 100;
/// This allows for a launch that meets hundreds of dead hosts.
///
/// Limit (ibacm): Wasted SA queries, per user and port in one burst.
/// Past it: The limit per second applies.
pub(super) const WASTE_BURST: u32 = 1000;
/// Once a destination has this many paths, a query for a further class counts as wasted.
///
/// Limit (ibacm): Cached paths to one destination.
/// Past it: A query that adds another QoS or traffic class counts as wasted. A query with a service
/// id, under `path_cache.by_service_id`, counts only if it fails.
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
