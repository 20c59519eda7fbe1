//! Asks over TCP whether a listener's address has an RDMA device.
//!
//! On RoCE, neither a host without a device nor a listener that is still deciding answers a
//! request. A client asks this instead of making a second request, so that it is never admitted
//! twice.

/// Sent in place of a request.
pub const QUESTION: &[u8] = b"WFTV";
pub const ANSWER_LEN: usize = 4;

pub fn answer(has_verbs: bool) -> &'static [u8; ANSWER_LEN] {
    if has_verbs { b"WFTY" } else { b"WFTN" }
}
