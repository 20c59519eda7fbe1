use std::{
    marker::PhantomData,
    os::fd::{AsRawFd, RawFd},
    ptr::{self, NonNull},
    slice,
    sync::Arc,
};

use rdma_sys::{self as sys, rdma_cm_event_type as kind};

use super::CmId;
use crate::error::{Error, Result, created, set_nonblocking};

/// The peer's parameters from a request or its answer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Peer {
    pub qp_number: u32,
    /// Padded with zeros to the most that the message can carry.
    pub private_data: Vec<u8>,
    /// How many reads and atomics this side should serve, and may issue, at once.
    pub(super) read_limits: (u8, u8),
}

pub enum EventKind {
    AddressResolved,
    AddressError,
    RouteResolved,
    RouteError,
    /// For a listening id. The new id has the listener's token until it is given its own.
    ConnectRequest(CmId),
    ConnectResponse,
    ConnectError,
    Unreachable,
    Rejected,
    Established,
    Disconnected,
    DeviceRemoval,
    /// The address has moved to another device, as when a bond fails over.
    AddressChange,
    Other,
}

/// A copy of an event that has been acknowledged, so that destroying its id never blocks.
pub struct Event {
    pub token: u64,
    pub kind: EventKind,
    /// A negative `errno`, or for a reject its InfiniBand reason code.
    pub status: i32,
    pub peer: Peer,
}

pub(super) struct RawChannel(pub(super) NonNull<sys::rdma_event_channel>);

// SAFETY: a channel is only a descriptor, which any thread may close.
unsafe impl Send for RawChannel {}
// SAFETY: sharing it gives no way to use it: only `EventChannel` does, on one thread.
unsafe impl Sync for RawChannel {}

/// Where the events of ids arrive. Its descriptor is readable when there is one.
///
/// Reading an event changes its id, so a channel and its ids stay on one thread.
pub struct EventChannel {
    pub(super) raw: Arc<RawChannel>,
    _one_thread: PhantomData<*mut ()>,
}

impl EventChannel {
    /// Fails with ENODEV when the node has no device.
    pub fn new() -> Result<Self> {
        // SAFETY: it takes no arguments.
        let raw =
            created("rdma_create_event_channel", unsafe { sys::rdma_create_event_channel() })?;
        let channel = Self { raw: Arc::new(RawChannel(raw)), _one_thread: PhantomData };
        set_nonblocking(channel.as_raw_fd())?;
        Ok(channel)
    }

    /// The next event, or `None` when there is none yet.
    pub fn poll(&self) -> Result<Option<Event>> {
        let mut raw = ptr::null_mut();
        // SAFETY: `errno` is this thread's, and `raw` is a valid place for the result.
        let status = unsafe {
            *libc::__errno_location() = 0;
            sys::rdma_get_cm_event(self.raw.0.as_ptr(), &raw mut raw)
        };
        let error = Error::last("rdma_get_cm_event");
        if status != 0 {
            return if error.code() == Some(libc::EAGAIN) { Ok(None) } else { Err(error) };
        }
        // SAFETY: the event and its id are valid until the acknowledgement, and nothing that points
        // into them is kept. A new id belongs to whoever reads its request. Every id is for
        // reliable connections, so `conn` is the union's live field, and it is zeroed where unused.
        unsafe {
            let event = &*raw;
            let param = &event.param.conn;
            let private_data = match param.private_data.is_null() {
                true => Vec::new(),
                false => {
                    slice::from_raw_parts(param.private_data.cast(), param.private_data_len.into())
                        .to_vec()
                }
            };
            let read_limits = (param.responder_resources, param.initiator_depth);
            let peer = Peer { qp_number: param.qp_num, private_data, read_limits };
            let kind = match event.event {
                kind::RDMA_CM_EVENT_ADDR_RESOLVED => EventKind::AddressResolved,
                kind::RDMA_CM_EVENT_ADDR_ERROR => EventKind::AddressError,
                kind::RDMA_CM_EVENT_ROUTE_RESOLVED => EventKind::RouteResolved,
                kind::RDMA_CM_EVENT_ROUTE_ERROR => EventKind::RouteError,
                kind::RDMA_CM_EVENT_CONNECT_REQUEST => {
                    EventKind::ConnectRequest(CmId::adopt(event.id, self))
                }
                kind::RDMA_CM_EVENT_CONNECT_RESPONSE => EventKind::ConnectResponse,
                kind::RDMA_CM_EVENT_CONNECT_ERROR => EventKind::ConnectError,
                kind::RDMA_CM_EVENT_UNREACHABLE => EventKind::Unreachable,
                kind::RDMA_CM_EVENT_REJECTED => EventKind::Rejected,
                kind::RDMA_CM_EVENT_ESTABLISHED => EventKind::Established,
                kind::RDMA_CM_EVENT_DISCONNECTED => EventKind::Disconnected,
                kind::RDMA_CM_EVENT_DEVICE_REMOVAL => EventKind::DeviceRemoval,
                kind::RDMA_CM_EVENT_ADDR_CHANGE => EventKind::AddressChange,
                _ => EventKind::Other,
            };
            let copy = Event {
                token: (*event.id).context.addr() as u64,
                kind,
                // A failure within librdmacm, as for a device that it cannot open, is only in `errno`.
                status: match (event.status, error.code()) {
                    (-1, Some(code @ 1..)) => -code,
                    (status, _) => status,
                },
                peer,
            };
            sys::rdma_ack_cm_event(raw);
            Ok(Some(copy))
        }
    }
}

impl AsRawFd for EventChannel {
    fn as_raw_fd(&self) -> RawFd {
        // SAFETY: the channel is alive.
        unsafe { self.raw.0.as_ref().fd }
    }
}

impl Drop for RawChannel {
    fn drop(&mut self) {
        // SAFETY: every id holds its channel, so none is left.
        unsafe { sys::rdma_destroy_event_channel(self.0.as_ptr()) };
    }
}

/// Makes librdmacm read the device list again, so that it closes a removed device once that has no
/// ids. It never closes the node's last one.
pub fn refresh_devices() {
    // SAFETY: the list is freed at once, and the contexts in it are not touched.
    unsafe {
        let list = sys::rdma_get_devices(ptr::null_mut());
        if !list.is_null() {
            sys::rdma_free_devices(list);
        }
    }
}
