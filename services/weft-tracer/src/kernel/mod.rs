//! The system calls for eBPF, kprobes and capabilities.
//!
//! Each object is a file descriptor, and nothing is pinned or named in tracefs. So the kernel
//! removes all of it when the process ends, however it ends.

#![allow(unsafe_code, reason = "libc has no safe form of these calls")]

mod bpf;
mod privileges;
mod ring;

use std::{
    io,
    os::fd::{FromRawFd, OwnedFd},
    time::{Duration, SystemTime},
};

pub(crate) use bpf::{Counter, Kprobe, create_lru_map};
pub use privileges::drop_privileges;
pub(crate) use ring::Ring;

fn checked(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// # Safety
///
/// `descriptor` must be one that a system call has just opened.
unsafe fn owned(descriptor: libc::c_long) -> OwnedFd {
    // SAFETY: it is open, and has no other owner.
    unsafe { OwnedFd::from_raw_fd(descriptor as i32) }
}

pub(crate) fn page_size() -> usize {
    // SAFETY: the call takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The Unix time at which `CLOCK_MONOTONIC` was 0.
pub(crate) fn boot_time() -> Duration {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is valid for writing.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut now) };
    let unix = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    unix.saturating_sub(Duration::new(now.tv_sec as u64, now.tv_nsec as u32))
}
