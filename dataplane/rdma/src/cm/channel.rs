use std::{
    collections::HashMap,
    fs::File,
    marker::PhantomData,
    os::{
        fd::{AsRawFd, RawFd},
        unix::{fs::OpenOptionsExt, net::UnixDatagram},
    },
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use rdma_sys::rdma_cm_event_type as kind;
use zerocopy::FromZeros;

use super::{CmId, abi, id::RawId};
use crate::{
    error::{Error, Result},
    verbs::Listed,
};

const PATH: &str = "/dev/infiniband/rdma_cm";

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
    /// For a listening id. The new id has the listener's token until it is given its own. It has no
    /// port if libibverbs does not list its device.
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

pub struct Event {
    pub token: u64,
    pub kind: EventKind,
    /// A negative `errno`, or for a reject its InfiniBand reason code.
    pub status: i32,
    pub peer: Peer,
}

pub(super) struct RawChannel {
    pub(super) file: File,
    /// For asking an interface's MTU, even when descriptors have run out.
    pub(super) socket: UnixDatagram,
    tables: Mutex<Tables>,
}

#[derive(Default)]
pub(super) struct Tables {
    /// By the number that their events carry, which is never used again.
    pub(super) ids: HashMap<u64, Weak<RawId>>,
    pub(super) last_uid: u64,
    devices: Vec<Arc<Listed>>,
}

impl RawChannel {
    pub(super) fn tables(&self) -> MutexGuard<'_, Tables> {
        self.tables.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fails with ENODEV if libibverbs does not list it, as in a container that was not given it.
    pub(super) fn device(&self, guid: u64, index: u32) -> Result<Arc<Listed>> {
        let find = || self.tables().devices.iter().find(|it| it.is(guid, index)).cloned();
        if let Some(device) = find() {
            return Ok(device);
        }
        let listed = Listed::all()?;
        self.tables().devices = listed.into_iter().map(Arc::new).collect();
        find().ok_or(Error::from_code("ibv_get_device_list", libc::ENODEV))
    }
}

/// Where the events of ids arrive. Its descriptor is readable when there is one.
///
/// Reading an event changes its id, so a channel and its ids stay on one thread.
pub struct EventChannel {
    pub(super) raw: Arc<RawChannel>,
    _one_thread: PhantomData<*mut ()>,
}

impl EventChannel {
    /// Fails with ENODEV when libibverbs lists no device, and with ENOENT without `rdma_ucm`.
    pub fn new() -> Result<Self> {
        if Listed::all()?.is_empty() {
            return Err(Error::from_code("ibv_get_device_list", libc::ENODEV));
        }
        let failed = |source| Error::Call { call: "opening rdma_cm", source };
        let file = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(PATH);
        let (file, socket) = (file.map_err(failed)?, UnixDatagram::unbound().map_err(failed)?);
        let raw = Arc::new(RawChannel { file, socket, tables: Mutex::default() });
        Ok(Self { raw, _one_thread: PhantomData })
    }

    /// Call it when the node's devices have changed, since one may have been renamed.
    pub fn forget_devices(&self) {
        self.raw.tables().devices.clear();
    }

    /// The next event, or `None` when there is none yet.
    pub fn poll(&self) -> Result<Option<Event>> {
        loop {
            let command = ("rdma_get_cm_event", abi::GET_EVENT);
            let event = match abi::ask(&self.raw.file, command, FromZeros::new_zeroed(), |to| to) {
                Err(error) if error.code() == Some(libc::EAGAIN) => return Ok(None),
                event => self.read(&event?),
            };
            if event.is_some() {
                return Ok(event);
            }
        }
    }

    /// `None` if another thread has just dropped its id.
    fn read(&self, event: &abi::Event) -> Option<Event> {
        // A request is adopted first, so that it is refused if its listener has gone.
        let request = (event.event == kind::RDMA_CM_EVENT_CONNECT_REQUEST)
            .then(|| CmId::adopt(self, self.next_uid(), event.id, 0));
        let id = self.raw.tables().ids.get(&event.uid)?.upgrade()?;
        let (token, mut status) = (id.state().token, event.status);
        let kind = match (request, event.event) {
            (Some(mut request), _) => {
                request.set_token(token);
                // After a failure it has no port.
                let _ = request.id.read_route();
                EventKind::ConnectRequest(request)
            }
            (_, kind::RDMA_CM_EVENT_ADDR_RESOLVED) => match id.read_route() {
                Ok(()) => EventKind::AddressResolved,
                Err(error) => {
                    status = -error.code().unwrap_or(libc::EIO);
                    EventKind::AddressError
                }
            },
            (_, kind::RDMA_CM_EVENT_ADDR_ERROR) => EventKind::AddressError,
            (_, kind::RDMA_CM_EVENT_ROUTE_RESOLVED) => EventKind::RouteResolved,
            (_, kind::RDMA_CM_EVENT_ROUTE_ERROR) => EventKind::RouteError,
            (_, kind::RDMA_CM_EVENT_CONNECT_RESPONSE) => EventKind::ConnectResponse,
            (_, kind::RDMA_CM_EVENT_CONNECT_ERROR) => EventKind::ConnectError,
            (_, kind::RDMA_CM_EVENT_UNREACHABLE) => EventKind::Unreachable,
            (_, kind::RDMA_CM_EVENT_REJECTED) => EventKind::Rejected,
            (_, kind::RDMA_CM_EVENT_ESTABLISHED) => EventKind::Established,
            (_, kind::RDMA_CM_EVENT_DISCONNECTED) => EventKind::Disconnected,
            (_, kind::RDMA_CM_EVENT_DEVICE_REMOVAL) => EventKind::DeviceRemoval,
            (_, kind::RDMA_CM_EVENT_ADDR_CHANGE) => EventKind::AddressChange,
            _ => EventKind::Other,
        };
        let parameters = &event.param.conn;
        let peer = Peer {
            qp_number: parameters.qp_num,
            private_data: parameters.private_data[..parameters.private_data_len.into()].to_vec(),
            read_limits: (parameters.responder_resources, parameters.initiator_depth),
        };
        Some(Event { token, kind, status, peer })
    }

    /// Never 0, for which the kernel reports no events.
    pub(super) fn next_uid(&self) -> u64 {
        let mut tables = self.raw.tables();
        tables.last_uid += 1;
        tables.last_uid
    }
}

impl AsRawFd for EventChannel {
    fn as_raw_fd(&self) -> RawFd {
        self.raw.file.as_raw_fd()
    }
}
