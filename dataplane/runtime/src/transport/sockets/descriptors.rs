//! Keeps peers from taking the descriptors that the rest of the process needs.

use std::os::fd::AsRawFd;

use nix::sys::resource::{Resource, getrlimit};

/// No connection keeps one of the last so many, or of the last twentieth if that is less.
const RESERVE: usize = 256;

pub(crate) const OUT_OF_DESCRIPTORS: &str = "the node has run out of file descriptors";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Supply {
    Ample,
    /// In the first half of the reserve, where a socket may wait to be refused properly.
    Low,
    Last,
}

impl Supply {
    /// The kernel gives the lowest free number, so a new socket's shows how many can be left.
    pub(crate) fn after(socket: &impl AsRawFd) -> Self {
        let limit = limit();
        let reserve = RESERVE.min(limit / 20);
        match limit.saturating_sub(socket.as_raw_fd() as usize) {
            left if left > reserve => Self::Ample,
            left if left > reserve / 2 => Self::Low,
            _ => Self::Last,
        }
    }
}

/// The most that callers who have yet to say what they want may take, on one kind of socket.
pub(crate) fn share_for_strangers() -> usize {
    limit() / 4
}

fn limit() -> usize {
    let soft = getrlimit(Resource::RLIMIT_NOFILE).ok().and_then(|(soft, _)| soft.try_into().ok());
    soft.unwrap_or(usize::MAX)
}
