//! Keeps peers from taking the descriptors that the rest of the process needs.

use std::{fs::File, io, os::fd::AsRawFd};

use nix::{
    libc::{EMFILE, ENFILE},
    sys::resource::{Resource, getrlimit},
};

use crate::{End, EndCause};

/// Limit (Listeners and connections): Descriptors that TCP connections leave free for the API and
/// the health checks (or a twentieth of the open-file limit, if lower).
/// Past it: No more TCP connections are opened. With no descriptor left at all, existing clients
/// are still served, and a call that needs one fails with `OUT_OF_DESCRIPTORS`.
const RESERVE: usize = 256;

/// The process has no file descriptor to spare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the node has run out of file descriptors: the process may have {limit}")]
#[non_exhaustive]
pub struct OutOfDescriptors {
    /// The process's limit on open files.
    pub limit: usize,
}

impl OutOfDescriptors {
    /// Tries to open a few descriptors, as many as one library call may need. Use it to explain the
    /// failure of a call that does not report its cause.
    pub fn check() -> Result<(), Self> {
        let opened = [(); 4].map(|()| File::open("/"));
        opened.iter().find_map(|file| Self::behind(file.as_ref().err()?)).map_or(Ok(()), Err)
    }

    pub(crate) fn now() -> Self {
        Self { limit: limit() }
    }

    /// `Some` if `error` means that descriptors have run out.
    pub(crate) fn behind(error: &io::Error) -> Option<Self> {
        match error.raw_os_error() {
            Some(EMFILE | ENFILE) => Some(Self::now()),
            _ => error.get_ref()?.downcast_ref().copied(),
        }
    }
}

impl From<OutOfDescriptors> for End {
    fn from(shortage: OutOfDescriptors) -> Self {
        let limit = format_args!("the process may have {}", shortage.limit);
        Self::new(EndCause::OutOfDescriptors, limit)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Supply {
    Ample,
    /// In the first half of the reserve. A socket may be kept until its request can be rejected
    /// with a reason.
    Low,
    Last,
}

impl Supply {
    /// Estimates the free descriptors from a new socket's number, since the kernel assigns the
    /// lowest free one.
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

/// The most descriptors for sockets that have not completed a handshake, on one kind of listener.
pub(crate) fn share_for_strangers() -> usize {
    limit() / 4
}

/// The process's limit on open files.
pub(crate) fn limit() -> usize {
    let soft = getrlimit(Resource::RLIMIT_NOFILE).ok().and_then(|(soft, _)| soft.try_into().ok());
    soft.unwrap_or(usize::MAX)
}
