//! Gives up every capability that tracing does not need.

use std::io;

use super::{Kprobe, checked};

const CAP_SYS_ADMIN: u64 = 1 << 21;
const CAP_PERFMON: u64 = 1 << 38;
const CAP_BPF: u64 = 1 << 39;
/// The version of the calls, and this process.
const HEADER: [u32; 2] = [0x2008_0522, 0];

/// Keeps CAP_BPF and CAP_PERFMON, to attach again when a module is reloaded. It keeps CAP_SYS_ADMIN
/// only if the kernel refuses a kprobe without it, as Debian's does.
pub fn drop_privileges() -> io::Result<()> {
    nix::sys::prctl::set_no_new_privs()?;
    let permitted = permitted()? & (CAP_BPF | CAP_PERFMON | CAP_SYS_ADMIN);
    let least = permitted & !CAP_SYS_ADMIN;
    set(least, permitted)?;
    let refused = Kprobe::open("weft_no_such_function", false)
        .is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied);
    let kept = if refused || least != CAP_BPF | CAP_PERFMON { permitted } else { least };
    set(kept, kept)
}

fn permitted() -> io::Result<u64> {
    let (mut header, mut sets) = (HEADER, [[0u32; 3]; 2]);
    // SAFETY: this version of the call fills in two halves of three sets.
    checked(unsafe { libc::syscall(libc::SYS_capget, &raw mut header, &raw mut sets) })?;
    Ok(u64::from(sets[1][1]) << 32 | u64::from(sets[0][1]))
}

fn set(effective: u64, permitted: u64) -> io::Result<()> {
    let mut header = HEADER;
    let sets = [0, 32].map(|shift| [effective, permitted, 0].map(|set| (set >> shift) as u32));
    // SAFETY: this version of the call reads two halves of three sets.
    checked(unsafe { libc::syscall(libc::SYS_capset, &raw mut header, &raw const sets) }).map(drop)
}
