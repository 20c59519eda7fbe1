use std::{
    cell::RefCell,
    ops::{Deref, DerefMut},
    ptr::{self, NonNull},
    rc::Rc,
    slice,
    sync::{Arc, atomic::AtomicPtr},
};

use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE};
use rdma_sys as sys;

use super::ProtectionDomain;
use crate::error::{Error, Result, created, is_destroyed};

/// Registered memory that only the local device can reach.
///
/// It has its own mapping. On the heap, each pool that was freed with its device or its listener
/// would leave a hole that the next one no longer fits, and the process would grow.
struct Chunk {
    memory: NonNull<u8>,
    len: usize,
    region: NonNull<sys::ibv_mr>,
    domain: Arc<ProtectionDomain>,
}

impl Chunk {
    fn register(domain: &Arc<ProtectionDomain>, len: usize) -> Result<Self> {
        let (rights, kind) = (PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
        // SAFETY: the kernel picks a place that nothing else has, and fills it with zeros.
        let mapped = unsafe { libc::mmap(ptr::null_mut(), len, rights, kind, -1, 0) };
        let memory = NonNull::new(mapped.cast()).filter(|_| mapped != MAP_FAILED);
        let memory = memory.ok_or_else(|| Error::last("allocating buffers"))?;
        let access = sys::ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0 as i32;
        // SAFETY: the memory is ours, and stays mapped for as long as it is registered.
        let region = unsafe { sys::ibv_reg_mr(domain.raw(), mapped, len, access) };
        match created("ibv_reg_mr", region) {
            Ok(region) => Ok(Self { memory, len, region, domain: domain.clone() }),
            Err(error) => {
                // SAFETY: it was mapped just above, and never shared.
                unsafe { libc::munmap(mapped, len) };
                Err(error.or_locked_memory(len))
            }
        }
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        let (memory, len) = (AtomicPtr::new(self.memory.as_ptr()), self.len);
        // SAFETY: every buffer holds its pool, so none is left. Memory that is still registered is leaked.
        self.domain.device.dispose(self.region, move |region| unsafe {
            if is_destroyed(sys::ibv_dereg_mr(region)) {
                libc::munmap(memory.into_inner().cast(), len);
            }
        });
    }
}

#[derive(Clone, Copy)]
struct RawBuffer {
    start: NonNull<u8>,
    key: u32,
}

/// Registered buffers of one size.
pub struct BufferPool {
    free: RefCell<Vec<RawBuffer>>,
    chunks: RefCell<Vec<Rc<Chunk>>>,
    buffer_len: usize,
    buffers_per_chunk: usize,
    domain: Arc<ProtectionDomain>,
}

impl BufferPool {
    /// Starts with `count` buffers, and grows by as many.
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        buffer_len: usize,
        count: usize,
    ) -> Result<Rc<Self>> {
        let pool = Self::empty(domain, buffer_len, count);
        pool.grow()?;
        Ok(Rc::new(pool))
    }

    /// As many pools as `pools`, for one registration. Its memory is freed with the last of them.
    pub fn several(
        domain: &Arc<ProtectionDomain>,
        buffer_len: usize,
        count: usize,
        pools: usize,
    ) -> Result<Vec<Rc<Self>>> {
        let each = buffer_len.saturating_mul(count);
        let chunk = Rc::new(Chunk::register(domain, each.saturating_mul(pools))?);
        let pool = |index| {
            let pool = Self::empty(domain, buffer_len, count);
            pool.add(chunk.clone(), index * each);
            Rc::new(pool)
        };
        Ok((0..pools).map(pool).collect())
    }

    fn empty(domain: &Arc<ProtectionDomain>, buffer_len: usize, buffers_per_chunk: usize) -> Self {
        let (free, chunks) = Default::default();
        Self { free, chunks, buffer_len, buffers_per_chunk, domain: domain.clone() }
    }

    pub fn grow(&self) -> Result<()> {
        let len = self.buffer_len.saturating_mul(self.buffers_per_chunk);
        self.add(Chunk::register(&self.domain, len)?.into(), 0);
        Ok(())
    }

    /// Takes its buffers from `offset` on, where no other pool has any.
    fn add(&self, chunk: Rc<Chunk>, offset: usize) {
        // SAFETY: the region is registered, and both callers have sized the chunk for these offsets.
        let buffers = (0..self.buffers_per_chunk).map(|index| unsafe {
            RawBuffer {
                start: chunk.memory.add(offset + index * self.buffer_len),
                key: chunk.region.as_ref().lkey,
            }
        });
        self.free.borrow_mut().extend(buffers);
        self.chunks.borrow_mut().push(chunk);
    }

    pub fn capacity(&self) -> usize {
        self.chunks.borrow().len() * self.buffers_per_chunk
    }

    pub fn in_use(&self) -> usize {
        self.capacity() - self.free.borrow().len()
    }

    pub fn take(self: &Rc<Self>) -> Option<Buffer> {
        Some(Buffer { raw: self.free.borrow_mut().pop()?, pool: self.clone() })
    }
}

/// The sole access to one buffer, which returns to its pool when this is dropped.
pub struct Buffer {
    raw: RawBuffer,
    pool: Rc<BufferPool>,
}

impl Buffer {
    /// The first `len` bytes, at most, as the device addresses them.
    pub(super) fn element(&self, len: usize) -> sys::ibv_sge {
        let length = u32::try_from(len.min(self.pool.buffer_len)).unwrap_or(u32::MAX);
        sys::ibv_sge { addr: self.raw.start.as_ptr() as u64, length, lkey: self.raw.key }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the buffer is initialised and ours alone. While the device uses it, the
        // completion queue holds it and does not look inside.
        unsafe { slice::from_raw_parts(self.raw.start.as_ptr(), self.pool.buffer_len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { slice::from_raw_parts_mut(self.raw.start.as_ptr(), self.pool.buffer_len) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.pool.free.borrow_mut().push(self.raw);
    }
}
