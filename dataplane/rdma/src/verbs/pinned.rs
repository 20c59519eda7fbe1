//! Memory that is registered in place, and kept alive for as long as it is registered.

use std::{
    ffi::c_int,
    mem::{self, ManuallyDrop},
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use rdma_sys as sys;
use sys::ibv_access_flags as Flags;

use super::ProtectionDomain;
use crate::error::{Error, Result, created, is_destroyed};

/// What a peer's device may do to memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteRights {
    pub read: bool,
    pub write: bool,
    pub atomic: bool,
}

impl RemoteRights {
    pub(super) fn flags(self) -> u32 {
        let flag = |is_set, flag: Flags| if is_set { flag.0 } else { 0 };
        flag(self.read, Flags::IBV_ACCESS_REMOTE_READ)
            | flag(self.write, Flags::IBV_ACCESS_REMOTE_WRITE)
            | flag(self.atomic, Flags::IBV_ACCESS_REMOTE_ATOMIC)
    }
}

/// Registered memory, as a peer's device names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteAddress {
    pub key: u32,
    pub address: u64,
}

/// An I/O virtual address for `len` bytes at `start`, which no recent registration has had.
///
/// Devices reuse keys, and allocators reuse addresses. So a registration at its real address could
/// be hit by an access that a peer meant for an earlier one.
fn fresh_address(start: u64, len: usize) -> u64 {
    /// The largest page. An address must keep its offset in that.
    const SPAN: u64 = 1 << 30;
    static NEXT_SPAN: AtomicU32 = AtomicU32::new(1);
    let offset = start % SPAN;
    let spans = (offset + len as u64).div_ceil(SPAN) as u32;
    u64::from(NEXT_SPAN.fetch_add(spans, Ordering::Relaxed)) * SPAN + offset
}

/// Memory that `T` owns, registered with one domain. Dropping this ends all access by the device.
pub struct Pinned<T> {
    pub(super) region: NonNull<sys::ibv_mr>,
    /// Its I/O virtual address.
    address: u64,
    /// `None` once it has been deregistered.
    owner: Option<T>,
    _domain: Arc<ProtectionDomain>,
}

// SAFETY: libibverbs lets any thread deregister memory, and the owner goes with it.
unsafe impl<T: Send> Send for Pinned<T> {}

impl<T> Pinned<T> {
    /// # Safety
    /// `owner` must keep `len` bytes at `start` allocated, and allow what `access` lets a device do.
    unsafe fn register(
        domain: &Arc<ProtectionDomain>,
        owner: T,
        start: *const u8,
        len: usize,
        access: u32,
    ) -> Result<Self> {
        let is_remote = access & !Flags::IBV_ACCESS_LOCAL_WRITE.0 != 0;
        let address = if is_remote { fresh_address(start as u64, len) } else { start as u64 };
        // SAFETY: the caller vouches for the memory, and this holds its owner.
        let region = unsafe {
            sys::ibv_reg_mr_iova(
                domain.raw(),
                start.cast_mut().cast(),
                len,
                address,
                access as c_int,
            )
        };
        let region = created("ibv_reg_mr", region).map_err(|error| error.or_locked_memory(len))?;
        Ok(Self { region, address, owner: Some(owner), _domain: domain.clone() })
    }

    pub fn remote_address(&self) -> RemoteAddress {
        RemoteAddress { key: self.raw().rkey, address: self.address }
    }

    pub fn size(&self) -> usize {
        self.raw().length
    }

    /// Its bytes, as the device addresses them.
    pub(super) fn element(&self) -> sys::ibv_sge {
        let length = u32::try_from(self.size()).unwrap_or(u32::MAX);
        sys::ibv_sge { addr: self.address, length, lkey: self.raw().lkey }
    }

    fn raw(&self) -> &sys::ibv_mr {
        // SAFETY: it is registered until this is dropped or unpinned.
        unsafe { self.region.as_ref() }
    }

    /// Deregisters the memory, and returns its owner. If that fails, the memory is leaked.
    fn unpin(&mut self) -> Option<T> {
        let owner = ManuallyDrop::new(self.owner.take()?);
        // SAFETY: taking the owner makes sure that this happens once.
        is_destroyed(unsafe { sys::ibv_dereg_mr(self.region.as_ptr()) })
            .then(|| ManuallyDrop::into_inner(owner))
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        self.unpin();
    }
}

impl Pinned<Bytes> {
    /// For this node's device to read.
    pub fn source(domain: &Arc<ProtectionDomain>, bytes: Bytes) -> Result<Self> {
        Self::readable(domain, bytes, 0)
    }

    /// For the devices of the domain's peers to read, too.
    pub fn exposed(domain: &Arc<ProtectionDomain>, bytes: Bytes) -> Result<Self> {
        Self::readable(domain, bytes, Flags::IBV_ACCESS_REMOTE_READ.0)
    }

    /// For peers to read through a window, and not with its own key.
    pub(super) fn for_window(domain: &Arc<ProtectionDomain>, bytes: Bytes) -> Result<Self> {
        Self::readable(domain, bytes, Flags::IBV_ACCESS_MW_BIND.0)
    }

    fn readable(domain: &Arc<ProtectionDomain>, bytes: Bytes, access: u32) -> Result<Self> {
        let (start, len) = (bytes.as_ptr(), bytes.len());
        // SAFETY: the bytes neither move nor change while they have a reference, and are only read.
        unsafe { Self::register(domain, bytes, start, len, access) }
    }
}

/// Memory that peers and this process may change at the same time.
pub type SharedWords = Arc<Box<[AtomicU64]>>;

impl Pinned<SharedWords> {
    /// The first `len` bytes, for the domain's peers.
    pub fn shared(
        domain: &Arc<ProtectionDomain>,
        words: SharedWords,
        len: usize,
        rights: RemoteRights,
    ) -> Result<Self> {
        let (start, len) = (words.as_ptr().cast(), len.min(mem::size_of_val(&**words)));
        let local_write =
            if rights.write || rights.atomic { Flags::IBV_ACCESS_LOCAL_WRITE.0 } else { 0 };
        // SAFETY: the words cannot move while they are shared, and atomics may change at any time.
        unsafe { Self::register(domain, words, start, len, rights.flags() | local_write) }
    }
}

/// A buffer that only the device can reach until a read has filled it.
pub(super) struct ReadBuffer(Pinned<Vec<u8>>);

impl ReadBuffer {
    pub(super) fn new(domain: &Arc<ProtectionDomain>, len: usize) -> Result<Self> {
        let mut buffer = Vec::<u8>::new();
        buffer
            .try_reserve_exact(len)
            .map_err(|_| Error::from_code("allocating a buffer", libc::ENOMEM))?;
        let start = buffer.as_mut_ptr();
        // SAFETY: the vector has that capacity, and nothing touches it until it is unpinned.
        unsafe { Pinned::register(domain, buffer, start, len, Flags::IBV_ACCESS_LOCAL_WRITE.0) }
            .map(Self)
    }

    pub(super) fn element(&self) -> sys::ibv_sge {
        self.0.element()
    }

    /// # Safety
    /// A read of the whole of [`Self::element`] must have succeeded.
    pub(super) unsafe fn into_bytes(mut self) -> Option<Bytes> {
        let len = self.element().length as usize;
        let mut buffer = self.0.unpin()?;
        // SAFETY: the device has written all of these bytes, and can write no more.
        unsafe { buffer.set_len(len) };
        Some(buffer.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_memory_is_never_registered_under_the_same_address() {
        let start = 0x7f12_3fff_f008;
        for len in [8, 0x2000, 5 << 30] {
            let [first, second] = [(); 2].map(|()| fresh_address(start, len));
            assert!(first + len as u64 <= second);
            assert_eq!([first, second].map(|address| address % (1 << 30)), [0x3fff_f008; 2]);
        }
    }
}
