use std::{
    cell::{Cell, RefCell},
    ffi::{CStr, c_int},
    fmt,
    mem::{self, MaybeUninit},
    os::fd::{AsRawFd, RawFd},
    ptr::{self, NonNull},
    rc::{Rc, Weak},
    sync::Arc,
};

use bytes::Bytes;
use rdma_sys::{self as sys, ibv_wc_status as status};
use slotmap::{DefaultKey, Key, KeyData, SlotMap};

use super::{AddressHandle, Buffer, Device, Pinned, SharedReceiveQueue, pinned::ReadBuffer};
use crate::error::{Error, Result, created, set_nonblocking};

/// The queue's size: 1 MiB of locked memory on most devices. An overrun is fatal, so every entry is
/// accounted for.
///
/// Limit (Listeners and connections): Entries in a device's completion queue, of which three
/// quarters are for posted receives.
/// Past it: No more receive queues are made on the device.
const ENTRIES: usize = 16_383;
pub(super) const ENTRY_LEN: usize = 64;
/// Entries are polled in batches of this many.
const BATCH: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkKind {
    /// Anything on a send queue, one-sided access included.
    Send,
    Receive,
}

/// Why a work request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(u32);

impl Status {
    /// The queue pair was already in its error state, so this says nothing about the cause.
    pub fn is_flush(self) -> bool {
        self.0 == status::IBV_WC_WR_FLUSH_ERR
    }

    /// The peer's device stopped acknowledging.
    pub fn is_peer_silent(self) -> bool {
        matches!(self.0, status::IBV_WC_RETRY_EXC_ERR | status::IBV_WC_RNR_RETRY_EXC_ERR)
    }

    /// The peer's device could not carry out a valid request, and has stopped its queue pair.
    pub fn is_peer_failure(self) -> bool {
        self.0 == status::IBV_WC_REM_OP_ERR
    }

    /// The peer's device refused the key, the range or the right. The queue pair is broken.
    pub fn is_refusal(self) -> bool {
        self.0 == status::IBV_WC_REM_ACCESS_ERR
    }

    /// A message did not fit the receiver's buffer.
    pub fn is_too_long(self) -> bool {
        matches!(self.0, status::IBV_WC_LOC_LEN_ERR | status::IBV_WC_REM_INV_REQ_ERR)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: it returns a static string for any value.
        let text = unsafe { CStr::from_ptr(sys::ibv_wc_status_str(self.0)) };
        write!(f, "{} (completion status {})", text.to_string_lossy(), self.0)
    }
}

/// Counts one work queue's outstanding requests, and marks them as its own.
#[derive(Default)]
pub(super) struct Outstanding(Cell<usize>);

impl Outstanding {
    pub(super) fn get(&self) -> usize {
        self.0.get()
    }
}

/// The memory that a request uses.
#[expect(dead_code, reason = "some is only held, so that it outlives the request")]
pub(super) enum Held {
    Nothing,
    Buffer(Buffer),
    /// Its first `len` bytes are what a read or an atomic fetches.
    Fetching {
        buffer: Buffer,
        len: usize,
    },
    ReadBuffer(ReadBuffer),
    Gather(Vec<Pinned<Bytes>>),
}

impl From<Buffer> for Held {
    fn from(buffer: Buffer) -> Self {
        Self::Buffer(buffer)
    }
}

/// A posted request. It owns its memory until it completes.
pub(super) struct Work {
    pub(super) kind: WorkKind,
    pub(super) held: Held,
    pub(super) queue: Rc<Outstanding>,
    pub(super) shared_queue: Weak<SharedReceiveQueue>,
    /// The previous request, if that was unsignalled.
    pub(super) after_unsignalled: Option<u64>,
    /// A datagram's address handle, which the device may read until the send completes.
    pub(super) _destination: Option<Rc<AddressHandle>>,
}

impl Work {
    pub(super) fn new(kind: WorkKind, held: impl Into<Held>, queue: &Rc<Outstanding>) -> Self {
        Self {
            kind,
            held: held.into(),
            queue: queue.clone(),
            shared_queue: Weak::new(),
            after_unsignalled: None,
            _destination: None,
        }
    }
}

/// A finished request. Dropping it gives the buffer back, to its shared receive queue if it has one.
pub struct Completion {
    pub qp_number: u32,
    pub kind: WorkKind,
    result: std::result::Result<usize, Status>,
    buffer: Option<Buffer>,
    /// What a read or an atomic has fetched.
    pub fetched: Bytes,
    shared_queue: Weak<SharedReceiveQueue>,
}

impl Completion {
    fn new(entry: &sys::ibv_wc, work: Work) -> Self {
        let mut result = match (entry.status, work.kind) {
            (status::IBV_WC_SUCCESS, WorkKind::Receive) => Ok(entry.byte_len as usize),
            (status::IBV_WC_SUCCESS, WorkKind::Send) => Ok(0),
            (status, _) => Err(Status(status)),
        };
        let (mut buffer, mut fetched) = (None, Bytes::new());
        // Only a receive keeps its buffer. Others return to the pool at once, for the senders that
        // wait.
        match work.held {
            Held::Buffer(received) if work.kind == WorkKind::Receive => buffer = Some(received),
            Held::Fetching { buffer, len } if result.is_ok() => {
                fetched = Bytes::copy_from_slice(&buffer[..len.min(buffer.len())])
            }
            // SAFETY: a `ReadBuffer` is only ever posted whole, for a read, and that has succeeded.
            Held::ReadBuffer(target) if result.is_ok() => match unsafe { target.into_bytes() } {
                Some(bytes) => fetched = bytes,
                None => result = Err(Status(status::IBV_WC_GENERAL_ERR)),
            },
            _ => {}
        }
        Self {
            qp_number: entry.qp_num,
            kind: work.kind,
            result,
            buffer,
            fetched,
            shared_queue: work.shared_queue,
        }
    }

    /// The bytes that arrived, which are none for a send.
    pub fn result(&self) -> std::result::Result<&[u8], Status> {
        self.result.map(|len| {
            self.buffer.as_ref().and_then(|buffer| buffer.get(..len)).unwrap_or_default()
        })
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        self.buffer = None;
        if let Some(queue) = self.shared_queue.upgrade() {
            // A device that refuses this has failed, and says so through its own events.
            let _ = queue.refill();
        }
    }
}

struct Channel {
    raw: NonNull<sys::ibv_comp_channel>,
    device: Arc<Device>,
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its one completion queue is gone.
        self.device.dispose(self.raw, |raw| _ = unsafe { sys::ibv_destroy_comp_channel(raw) });
    }
}

/// A completion queue, with the channel that wakes its owner.
pub struct CompletionQueue {
    raw: NonNull<sys::ibv_cq>,
    posted: RefCell<SlotMap<DefaultKey, Work>>,
    /// Entries that sends may still take.
    send_room: Cell<usize>,
    /// Entries that receive queues may still reserve.
    receive_room: Cell<usize>,
    channel: Channel,
}

impl CompletionQueue {
    pub fn new(device: &Arc<Device>) -> Result<Rc<Self>> {
        Self::with_entries(device, ENTRIES)
    }

    /// A quarter of the entries are for sends, and the rest for receives.
    pub(super) fn with_entries(device: &Arc<Device>, entries: usize) -> Result<Rc<Self>> {
        // SAFETY: the context is open.
        let raw = created("ibv_create_comp_channel", unsafe {
            sys::ibv_create_comp_channel(device.raw())
        })?;
        let channel = Channel { raw, device: device.clone() };
        // SAFETY: the channel was just made.
        set_nonblocking(unsafe { raw.as_ref().fd })?;
        let entries = entries.min(device.attributes.max_cqe as usize);
        // SAFETY: the channel belongs to this context, and outlives the queue.
        let queue = unsafe {
            sys::ibv_create_cq(device.raw(), entries as c_int, ptr::null_mut(), raw.as_ptr(), 0)
        };
        Ok(Rc::new(Self {
            raw: created("ibv_create_cq", queue)
                .map_err(|error| error.or_locked_memory(entries * ENTRY_LEN))?,
            posted: RefCell::default(),
            send_room: Cell::new(entries / 4),
            receive_room: Cell::new(entries - entries / 4),
            channel,
        }))
    }

    /// Appends a batch of completions, and returns whether the queue had any entries.
    pub fn poll(&self, completions: &mut Vec<Completion>) -> bool {
        let mut entries = [const { MaybeUninit::<sys::ibv_wc>::zeroed() }; BATCH];
        // SAFETY: there is room for `BATCH` entries.
        let count =
            unsafe { sys::ibv_poll_cq(self.raw(), BATCH as c_int, entries.as_mut_ptr().cast()) };
        for entry in entries.iter().take(count.max(0) as usize) {
            // SAFETY: it began as zeros, and holds only integers.
            let entry = unsafe { entry.assume_init_ref() };
            // An entry can outlive its queue pair, whose work has then been taken back.
            let Some(work) = self.take(KeyData::from_ffi(entry.wr_id).into()) else { continue };
            // A send queue finishes its requests in order.
            let mut earlier = work.after_unsignalled;
            while let Some(work) = earlier.and_then(|id| self.take(KeyData::from_ffi(id).into())) {
                earlier = work.after_unsignalled;
            }
            completions.push(Completion::new(entry, work));
        }
        count > 0
    }

    /// Makes the descriptor readable at the next completion. Poll once more afterwards: one that
    /// came just before does not count.
    pub fn arm(&self) {
        // SAFETY: the queue is alive. It fails only on a device that has gone, which has its own event.
        unsafe { sys::ibv_req_notify_cq(self.raw(), 0) };
    }

    /// Reads and acknowledges the wake-ups that the descriptor has, and returns whether it had any.
    pub fn clear_wakeups(&self) -> bool {
        let mut woken = false;
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: both are valid places for the results, and the channel serves this queue alone.
        unsafe {
            while sys::ibv_get_cq_event(self.channel.raw.as_ptr(), &raw mut queue, &raw mut context)
                == 0
            {
                sys::ibv_ack_cq_events(queue, 1);
                woken = true;
            }
        }
        woken
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_cq {
        self.raw.as_ptr()
    }

    pub(super) fn device(&self) -> &Device {
        &self.channel.device
    }

    /// Its handle, if it belongs to `device`. Providers do not check that themselves.
    pub(super) fn raw_for(&self, device: &Arc<Device>) -> Result<*mut sys::ibv_cq> {
        let is_own = Arc::ptr_eq(&self.channel.device, device);
        is_own.then(|| self.raw()).ok_or(Error::from_code("ibv_create_qp", libc::EINVAL))
    }

    pub(super) fn send_room(&self) -> usize {
        self.send_room.get()
    }

    pub(super) fn reserve_receives(self: &Rc<Self>, count: usize) -> Result<Reservation> {
        self.receive_room
            .set(self.receive_room.get().checked_sub(count).ok_or(Error::CompletionQueueFull)?);
        Ok(Reservation { queue: self.clone(), count })
    }

    /// Holds `work` while `post` hands its first `len` bytes to the device under the given request id.
    pub(super) fn post(
        &self,
        work: Work,
        len: usize,
        post: impl FnOnce(u64, *mut sys::ibv_sge) -> Result<()>,
    ) -> Result<()> {
        let (id, mut element) = self.hold(work, len)?;
        post(id, &raw mut element).inspect_err(|_| self.release(id))
    }

    /// Holds `work` from now on. Returns its request id, and its first `len` bytes for the device.
    pub(super) fn hold(&self, work: Work, len: usize) -> Result<(u64, sys::ibv_sge)> {
        let Held::Buffer(buffer) = &work.held else {
            return Err(Error::from_code("posting work without a buffer", libc::EINVAL));
        };
        let element = buffer.element(len);
        Ok((self.keep(work)?, element))
    }

    /// Holds `work` from now on, and returns its request id.
    pub(super) fn keep(&self, work: Work) -> Result<u64> {
        if work.kind == WorkKind::Send {
            let room = self.send_room.get().checked_sub(1);
            self.send_room.set(room.ok_or(Error::from_code("ibv_post_send", libc::ENOMEM))?);
        }
        work.queue.0.update(|count| count + 1);
        let key = self.posted.borrow_mut().insert(work);
        Ok(key.data().as_ffi())
    }

    /// Releases work that the device did not accept.
    pub(super) fn release(&self, id: u64) {
        self.take(KeyData::from_ffi(id).into());
    }

    /// Releases the work of these queues, which will complete nothing more, if they were destroyed.
    pub(super) fn reclaim(self: &Rc<Self>, was_destroyed: bool, queues: &[&Rc<Outstanding>]) {
        if !was_destroyed {
            // The device may still use the buffers, so they must never be freed.
            return mem::forget(self.clone());
        }
        for queue in queues.iter().filter(|queue| queue.get() > 0) {
            let posted = self.posted.borrow();
            let own = posted.iter().filter(|(_, work)| Rc::ptr_eq(&work.queue, queue));
            let keys: Vec<_> = own.map(|(key, _)| key).collect();
            drop(posted);
            keys.into_iter().for_each(|key| drop(self.take(key)));
        }
    }

    fn take(&self, key: DefaultKey) -> Option<Work> {
        let work = self.posted.borrow_mut().remove(key)?;
        work.queue.0.update(|count| count - 1);
        self.send_room.update(|room| room + usize::from(work.kind == WorkKind::Send));
        Some(work)
    }
}

impl AsRawFd for CompletionQueue {
    fn as_raw_fd(&self) -> RawFd {
        // SAFETY: the channel is alive.
        unsafe { self.channel.raw.as_ref().fd }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: every work queue holds this one, so none is left, and every wake-up that was read
        // has been acknowledged.
        self.device().dispose(self.raw, |queue| _ = unsafe { sys::ibv_destroy_cq(queue) });
    }
}

/// Entries set aside for one receive queue.
pub(super) struct Reservation {
    queue: Rc<CompletionQueue>,
    count: usize,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.queue.receive_room.update(|room| room + self.count);
    }
}
