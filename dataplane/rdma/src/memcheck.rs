//! Deliberate faults. `tests/memcheck` fails unless valgrind finds each.

use std::{fs::File, hint::black_box, io, mem, os::fd::AsRawFd};

#[test]
#[ignore = "a fault for valgrind to find"]
fn memory_is_leaked() {
    (0..8).for_each(|_| mem::forget(black_box(vec![1u8; 64])));
}

#[test]
#[ignore = "a fault for valgrind to find"]
fn freed_memory_is_passed_on() -> io::Result<()> {
    let sink = File::create("/dev/null")?;
    let bytes = black_box(vec![1u8; 64]);
    let freed = bytes.as_ptr();
    drop(bytes);
    // SAFETY: only the kernel gets the address, and for this file it reads nothing there.
    unsafe { libc::write(sink.as_raw_fd(), freed.cast(), 64) };
    Ok(())
}
