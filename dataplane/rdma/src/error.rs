use std::{ffi::c_int, io, ptr::NonNull};

/// A verbs or rdma_cm call failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{call} failed: {source}")]
    Call { call: &'static str, source: io::Error },
    #[error(
        "{call} needs {needed} more bytes of locked memory, and the limit is {allowed} bytes: raise it with \
         `ulimit -l unlimited`, LimitMEMLOCK=infinity or the IPC_LOCK capability"
    )]
    LockedMemory { call: &'static str, needed: usize, allowed: u64 },
    #[error("the device's completion queue has no room for another receive queue")]
    CompletionQueueFull,
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// The `errno` of a failed call.
    pub fn code(&self) -> Option<i32> {
        match self {
            Self::Call { source, .. } => source.raw_os_error(),
            _ => None,
        }
    }

    pub(crate) fn last(call: &'static str) -> Self {
        Self::Call { call, source: io::Error::last_os_error() }
    }

    pub(crate) fn from_code(call: &'static str, code: c_int) -> Self {
        Self::Call { call, source: io::Error::from_raw_os_error(code) }
    }

    /// The kernel says only ENOMEM or EPERM when pinning `needed` bytes would pass the limit.
    pub(crate) fn or_locked_memory(self, needed: usize) -> Self {
        let mut limit =
            libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: `limit` is a valid place for the result.
        unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &raw mut limit) };
        match (self.code(), &self) {
            (Some(libc::ENOMEM | libc::EPERM), Self::Call { call, .. })
                if limit.rlim_cur != libc::RLIM_INFINITY =>
            {
                Self::LockedMemory { call, needed, allowed: limit.rlim_cur }
            }
            _ => self,
        }
    }
}

/// Reads a status in any convention. Some calls return -1 and set `errno`. Others return the error,
/// which some providers negate.
pub(crate) fn check(call: &'static str, status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(Error::last(call)),
        code => Err(Error::from_code(call, code.saturating_abs())),
    }
}

pub(crate) fn created<T>(call: &'static str, object: *mut T) -> Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| Error::last(call))
}

/// Whether a destroy call has ended the device's access to the object's memory. EIO means that the
/// device itself has gone.
pub(crate) fn is_destroyed(status: c_int) -> bool {
    matches!(status.saturating_abs(), 0 | libc::EIO)
}

pub(crate) fn set_nonblocking(descriptor: c_int) -> Result<()> {
    // SAFETY: F_SETFL touches no memory, and the caller owns the descriptor.
    check("fcntl", unsafe { libc::fcntl(descriptor, libc::F_SETFL, libc::O_NONBLOCK) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_is_read_in_each_convention() {
        assert!(set_nonblocking(-1).is_err_and(|error| error.code() == Some(libc::EBADF)));
        let code = |status| check("", status).err().and_then(|error| error.code());
        assert_eq!([0, libc::ENOMEM, -libc::ENOMEM].map(code), [None, Some(12), Some(12)]);
        assert_eq!([-libc::EIO, libc::EBUSY].map(is_destroyed), [true, false]);
    }
}
