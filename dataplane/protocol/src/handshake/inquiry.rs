//! Asks over TCP whether a listener's address has an RDMA device.
//!
//! On RoCE, a host without a device and a listener that has yet to decide are both silent. A client
//! asks this in place of making a second request, so that it is never admitted twice.

/// Sent in place of a request.
pub const QUESTION: &[u8] = b"WFTV";
pub const ANSWER_LEN: usize = 4;

pub fn answer(has_verbs: bool) -> &'static [u8; ANSWER_LEN] {
    if has_verbs { b"WFTY" } else { b"WFTN" }
}
