use std::{
    ffi::CStr,
    mem::MaybeUninit,
    os::fd::{AsRawFd, RawFd},
    ptr::NonNull,
    sync::{Arc, atomic::AtomicPtr},
};

use rdma_sys as sys;

use super::{Background, PortEvent};
use crate::error::{Error, Result, check, created, set_nonblocking};

/// What a device reports outside its completion queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AsyncEvent {
    /// The device has been removed, or can no longer be used.
    Fatal,
    /// The queue pair with this number has gone into its error state, by itself or by a peer's request.
    QueuePairFailed {
        number: u32,
        by_peer: bool,
    },
    /// Something has changed on the port with this number.
    Port(u8, PortEvent),
    Other,
}

/// A device that libibverbs offers. Listing it does not open it.
pub(crate) struct Listed {
    pub(crate) name: String,
    pub(crate) is_iwarp: bool,
    guid: u64,
    index: u32,
}

impl Listed {
    /// The index of a device on a kernel that gives none.
    pub(crate) const NO_INDEX: u32 = u32::MAX;

    pub(crate) fn all() -> Result<Vec<Self>> {
        // SAFETY: the devices are valid within `with_devices`.
        let describe = |&device: &*mut sys::ibv_device| unsafe {
            Self {
                name: name_of(device),
                is_iwarp: (*device).transport_type == sys::ibv_transport_type::IBV_TRANSPORT_IWARP,
                guid: sys::ibv_get_device_guid(device),
                index: sys::ibv_get_device_index(device) as u32,
            }
        };
        with_devices(|devices| Ok(devices.iter().map(describe).collect()))
    }

    /// Devices can share a GUID, and a virtual function's can change, so an index decides.
    pub(crate) fn is(&self, guid: u64, index: u32) -> bool {
        match [self.index, index].contains(&Self::NO_INDEX) {
            true => self.guid == guid,
            false => self.index == index,
        }
    }
}

/// An open device.
pub struct Device {
    context: NonNull<sys::ibv_context>,
    name: String,
    pub(crate) attributes: sys::ibv_device_attr,
    pub(super) disposal: Background,
}

// SAFETY: libibverbs lets any number of threads use one context.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// Fails with ENODEV if libibverbs does not list it.
    pub fn open_named(name: &str) -> Result<Self> {
        with_devices(|devices| {
            // SAFETY: the devices are valid within this closure.
            let found = devices.iter().find(|&&device| unsafe { name_of(device) } == name);
            let &device = found.ok_or(Error::from_code("ibv_open_device", libc::ENODEV))?;
            // SAFETY: as above.
            unsafe { Self::open(device) }
        })
    }

    /// # Safety
    /// `device` must be valid for the length of the call.
    pub(crate) unsafe fn open(device: *mut sys::ibv_device) -> Result<Self> {
        // SAFETY: the caller keeps `device` valid, and the context takes its own reference to it.
        let context = created("ibv_open_device", unsafe { sys::ibv_open_device(device) })?;
        // SAFETY: as above, and the attributes are plain integers.
        let (name, attributes) = unsafe { (name_of(device), std::mem::zeroed()) };
        let mut opened = Self { context, name, attributes, disposal: Background::default() };
        // SAFETY: the context is open, and the attributes are a valid place for the result.
        check("ibv_query_device", unsafe {
            sys::ibv_query_device(context.as_ptr(), &raw mut opened.attributes)
        })?;
        set_nonblocking(opened.as_raw_fd())?;
        Ok(opened)
    }

    /// Gives it a thread that destroys its objects once they are dropped, and at last closes it.
    /// Connected queue pairs go there through [`super::Disposal`], and pinned memory never does.
    pub fn with_disposal_thread(mut self) -> Self {
        self.disposal = Background::named("weft-disposal");
        self
    }

    /// Calls `destroy`, on the disposal thread if there is one. That thread works in order, so a child
    /// that holds its parent until this returns is destroyed before it.
    pub(super) fn dispose<T: 'static>(
        &self,
        object: NonNull<T>,
        destroy: impl FnOnce(*mut T) + Send + 'static,
    ) {
        // Unlike a plain pointer, this one may go to another thread.
        let object = AtomicPtr::new(object.as_ptr());
        self.disposal.run(move || destroy(object.into_inner()));
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn has_atomics(&self) -> bool {
        self.attributes.atomic_cap != sys::ibv_atomic_cap::IBV_ATOMIC_NONE
    }

    /// Whether it has shared receive queues of this depth. Intel's E810 has none.
    pub fn can_share_receives(&self, depth: usize) -> bool {
        self.attributes.max_srq > 0 && self.attributes.max_srq_wr as usize >= depth
    }

    pub fn port_count(&self) -> u8 {
        self.attributes.phys_port_cnt
    }

    /// The next event, already acknowledged. The device's descriptor is readable when there is one.
    pub fn poll_event(&self) -> Option<AsyncEvent> {
        const QUEUE_PAIR_FAILURES: [u32; 3] = [
            sys::ibv_event_type::IBV_EVENT_QP_FATAL as u32,
            sys::ibv_event_type::IBV_EVENT_QP_REQ_ERR as u32,
            sys::ibv_event_type::IBV_EVENT_QP_ACCESS_ERR as u32,
        ];
        const DEVICE_FAILURES: [u32; 3] = [
            sys::ibv_event_type::IBV_EVENT_DEVICE_FATAL as u32,
            sys::ibv_event_type::IBV_EVENT_CQ_ERR as u32,
            sys::ibv_event_type::IBV_EVENT_SRQ_ERR as u32,
        ];
        let mut event = MaybeUninit::<sys::ibv_async_event>::zeroed();
        let event = event.as_mut_ptr();
        // SAFETY: the event stays behind a raw pointer and its type is read as an integer, since a
        // newer library sends values that the Rust enum lacks. Its queue pair cannot be destroyed
        // before the acknowledgement.
        unsafe {
            if sys::ibv_get_async_event(self.raw(), event) != 0 {
                return None;
            }
            let kind = (&raw const (*event).event_type).cast::<u32>().read();
            let read = if QUEUE_PAIR_FAILURES.contains(&kind) {
                let by_peer = kind != sys::ibv_event_type::IBV_EVENT_QP_FATAL as u32;
                AsyncEvent::QueuePairFailed { number: (*(*event).element.qp).qp_num, by_peer }
            } else if DEVICE_FAILURES.contains(&kind) {
                AsyncEvent::Fatal
            } else if let Some(change) = PortEvent::from_kind(kind) {
                AsyncEvent::Port((*event).element.port_num as u8, change)
            } else {
                AsyncEvent::Other
            };
            sys::ibv_ack_async_event(event);
            Some(read)
        }
    }

    pub(crate) fn raw(&self) -> *mut sys::ibv_context {
        self.context.as_ptr()
    }
}

impl AsRawFd for Device {
    fn as_raw_fd(&self) -> RawFd {
        // SAFETY: the context is open.
        unsafe { (*self.raw()).async_fd }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: every object on the context holds the device, so none is left.
        self.dispose(self.context, |context| _ = unsafe { sys::ibv_close_device(context) });
    }
}

/// Lends the node's devices, which are valid until `visit` returns.
pub(super) fn with_devices<T>(
    visit: impl FnOnce(&[*mut sys::ibv_device]) -> Result<T>,
) -> Result<T> {
    let mut count = 0;
    // SAFETY: `count` is a valid place for the result.
    let list = unsafe { sys::ibv_get_device_list(&raw mut count) };
    if list.is_null() {
        let error = Error::last("ibv_get_device_list");
        // A kernel without RDMA.
        return if error.code() == Some(libc::ENOSYS) { visit(&[]) } else { Err(error) };
    }
    // SAFETY: the list holds `count` devices.
    let result = visit(unsafe { std::slice::from_raw_parts(list, count as usize) });
    // SAFETY: the list is ours, and an open context keeps its own reference to its device.
    unsafe { sys::ibv_free_device_list(list) };
    result
}

/// # Safety
/// `device` must be valid.
pub(crate) unsafe fn name_of(device: *mut sys::ibv_device) -> String {
    // SAFETY: the name is a terminated string inside the device.
    unsafe { CStr::from_ptr((*device).name.as_ptr()) }.to_string_lossy().into_owned()
}

/// The scope within which memory keys work.
pub struct ProtectionDomain {
    raw: NonNull<sys::ibv_pd>,
    pub(crate) device: Arc<Device>,
}

// SAFETY: libibverbs lets any number of threads make objects in one domain.
unsafe impl Send for ProtectionDomain {}
// SAFETY: as above.
unsafe impl Sync for ProtectionDomain {}

impl ProtectionDomain {
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = created("ibv_alloc_pd", unsafe { sys::ibv_alloc_pd(device.raw()) })?;
        Ok(Arc::new(Self { raw, device: device.clone() }))
    }

    pub(crate) fn raw(&self) -> *mut sys::ibv_pd {
        self.raw.as_ptr()
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: every object in the domain holds it, so none is left.
        self.device.dispose(self.raw, |domain| _ = unsafe { sys::ibv_dealloc_pd(domain) });
    }
}
