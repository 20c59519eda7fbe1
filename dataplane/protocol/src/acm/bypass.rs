//! Limits how often each user may bypass the path cache, since the socket is open to all.

use crate::sa::Limiter;

/// Bypasses per user per second.
const BYPASS_RATE: u32 = 10;
const BYPASS_BURST: u32 = 100;

pub type BypassLimiter = Limiter<BYPASS_RATE, BYPASS_BURST>;
