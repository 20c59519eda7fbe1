//! Trims glibc's heaps. It is in this crate because the call is unsafe.

/// Gives the heaps' free pages back to the system. Other threads wait to allocate meanwhile.
pub fn release_free_pages() {
    // SAFETY: it touches only memory that is free, under the allocator's lock.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
