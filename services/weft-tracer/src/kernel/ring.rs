//! The ring buffer through which programs hand over their records.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
    ptr, slice,
    sync::atomic::{AtomicU32, AtomicUsize, Ordering},
};

use super::{bpf, page_size};

const HEADER_LEN: usize = 8;
/// In a header: its program is still writing.
const BUSY: u32 = 1 << 31;
const DISCARDED: u32 = 1 << 30;

pub(crate) struct Ring {
    map: OwnedFd,
    size: usize,
    /// A page that starts with this process's position.
    consumer: Mapping,
    /// A page that starts with the kernel's position, and then the data twice, so that no record wraps.
    producer: Mapping,
}

impl Ring {
    /// `size` is a power of two, of at least a page.
    pub(crate) fn new(size: usize) -> io::Result<Self> {
        let (map, page) = (bpf::create_map(bpf::RING_MAP, 0, 0, size as u32)?, page_size());
        let consumer = Mapping::new(&map, 0, page, libc::PROT_READ | libc::PROT_WRITE)?;
        let producer = Mapping::new(&map, page, page + 2 * size, libc::PROT_READ)?;
        Ok(Self { map, size, consumer, producer })
    }

    /// It becomes readable when a record is added to an empty ring.
    pub(crate) fn descriptor(&self) -> i32 {
        self.map.as_raw_fd()
    }

    /// Takes the records that are there now. Gives whether more have come meanwhile.
    pub(crate) fn drain(&mut self, mut take: impl FnMut(&[u8])) -> bool {
        // SAFETY: each mapping starts with an aligned position, which the kernel accesses atomically.
        let (consumer, producer) = unsafe {
            (
                &*self.consumer.start.cast::<AtomicUsize>(),
                &*self.producer.start.cast::<AtomicUsize>(),
            )
        };
        let data = self.producer.start.wrapping_add(self.consumer.length);
        let (mut position, end) =
            (consumer.load(Ordering::Relaxed), producer.load(Ordering::Acquire));
        while position != end {
            let header = data.wrapping_add(position % self.size);
            // SAFETY: a header is within the data, at a multiple of 8, and is written atomically.
            let state = unsafe { &*header.cast::<AtomicU32>() }.load(Ordering::Acquire);
            if state & BUSY != 0 {
                break;
            }
            let length = (state & !DISCARDED) as usize;
            if state & DISCARDED == 0 {
                // SAFETY: a record is smaller than the ring, which is mapped twice. The kernel leaves it
                // alone until the position has passed it.
                take(unsafe { slice::from_raw_parts(header.add(HEADER_LEN), length) });
            }
            position += (HEADER_LEN + length).next_multiple_of(8);
            consumer.store(position, Ordering::SeqCst);
        }
        position != producer.load(Ordering::SeqCst)
    }
}

struct Mapping {
    start: *mut u8,
    length: usize,
}

impl Mapping {
    fn new(map: &OwnedFd, offset: usize, length: usize, access: i32) -> io::Result<Self> {
        let (map, offset) = (map.as_raw_fd(), offset as libc::off_t);
        // SAFETY: the kernel chooses the address, so no memory that is in use changes.
        match unsafe { libc::mmap(ptr::null_mut(), length, access, libc::MAP_SHARED, map, offset) }
        {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self { start: start.cast(), length }),
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows from it any more.
        unsafe { libc::munmap(self.start.cast(), self.length) };
    }
}
