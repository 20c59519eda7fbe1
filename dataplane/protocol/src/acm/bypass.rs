//! Limits how often each user may bypass the path cache, since the socket is open to all.

use crate::sa::Limiter;

/// Limit (ibacm): Requests that bypass the cache, per user and second.
/// Past it: They wait, or get an answer that the SA gave in the last second.
const BYPASS_RATE: u32 = 10;
/// Limit (ibacm): Requests that bypass the cache, per user in one burst.
/// Past it: The limit per second applies.
const BYPASS_BURST: u32 = 100;

pub type BypassLimiter = Limiter<BYPASS_RATE, BYPASS_BURST>;
