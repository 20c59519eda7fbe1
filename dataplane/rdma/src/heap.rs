//! Tunes glibc's allocator. It is in this crate because the calls are unsafe.

/// Has every thread allocate from one heap, unless `MALLOC_ARENA_MAX` is set. It must come before the
/// program's second thread.
///
/// [`release_free_pages`] shrinks only the first heap from its top.
pub fn share_one_heap() {
    #[cfg(target_env = "gnu")]
    if std::env::var_os("MALLOC_ARENA_MAX").is_none() {
        // SAFETY: it only sets a limit of the allocator's.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
}

/// Gives the heap's free pages back to the system. Other threads wait to allocate meanwhile.
pub fn release_free_pages() {
    // SAFETY: it touches only memory that is free, under the allocator's lock.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
