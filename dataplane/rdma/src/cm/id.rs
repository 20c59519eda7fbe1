use std::{
    ffi::c_int,
    marker::PhantomData,
    mem,
    net::SocketAddr,
    ptr,
    sync::{Arc, Weak},
    time::Duration,
};

use rdma_sys as sys;
use socket2::SockAddr;

use super::{
    EventChannel, Peer,
    address::{raw_address, socket_address},
    channel::RawChannel,
};
use crate::{
    error::{Error, Result, check},
    verbs::{Device, QueuePair, name_of},
};

const RDMA_OPTION_ID: c_int = 0;
const RDMA_OPTION_ID_TOS: c_int = 0;
const RDMA_OPTION_ID_AFONLY: c_int = 2;

/// The largest retry count. For receiver-not-ready retries, it means for ever.
const MAX_RETRIES: u8 = 7;

pub(super) struct RawId {
    pub(super) raw: *mut sys::rdma_cm_id,
    _channel: Arc<RawChannel>,
}

// SAFETY: other threads only resolve the route or destroy the id, and librdmacm allows both while
// the id's own thread reads events.
unsafe impl Send for RawId {}
// SAFETY: as above.
unsafe impl Sync for RawId {}

impl Drop for RawId {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once, and has no queue pair of librdmacm's.
        unsafe { sys::rdma_destroy_id(self.raw) };
    }
}

/// One end of a connection, or a listener. Its events carry its token.
pub struct CmId {
    id: Arc<RawId>,
    _one_thread: PhantomData<*mut ()>,
}

/// Keeps an id from being destroyed, for as long as it lives.
pub struct KeptId {
    _id: Arc<RawId>,
}

/// Resolves an id's route. That can block on ibacm's socket, so it can go to another thread.
pub struct RouteResolver(pub(super) Weak<RawId>);

impl RouteResolver {
    /// Does nothing if the id has been dropped.
    pub fn resolve(self, timeout: Duration) -> Result<()> {
        let Some(id) = self.0.upgrade() else { return Ok(()) };
        // SAFETY: the id is alive, and has had its device since before this was made.
        check("rdma_resolve_route", unsafe {
            sys::rdma_resolve_route(id.raw, milliseconds(timeout))
        })
    }
}

impl CmId {
    pub fn new(channel: &EventChannel, token: u64) -> Result<Self> {
        let mut raw = ptr::null_mut();
        let (context, space) =
            (ptr::without_provenance_mut(token as usize), sys::rdma_port_space::RDMA_PS_TCP);
        // SAFETY: `raw` is a valid place for the result, which is then ours. The context is never read through.
        unsafe {
            check(
                "rdma_create_id",
                sys::rdma_create_id(channel.raw.0.as_ptr(), &raw mut raw, context, space),
            )?;
            Ok(Self::adopt(raw, channel))
        }
    }

    /// # Safety
    /// `raw` must be an id on `channel` that nothing else will destroy.
    pub(super) unsafe fn adopt(raw: *mut sys::rdma_cm_id, channel: &EventChannel) -> Self {
        Self {
            id: Arc::new(RawId { raw, _channel: channel.raw.clone() }),
            _one_thread: PhantomData,
        }
    }

    pub fn token(&self) -> u64 {
        // SAFETY: the field is the user's, and only this thread writes it.
        unsafe { (*self.raw()).context.addr() as u64 }
    }

    pub fn set_token(&mut self, token: u64) {
        // SAFETY: the field is the user's, and only this thread reads it.
        unsafe { (*self.raw()).context = ptr::without_provenance_mut(token as usize) };
    }

    /// Binds the address in its own family alone.
    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        self.set_option(RDMA_OPTION_ID_AFONLY, c_int::from(true))?;
        // SAFETY: the address is valid, and only read.
        check("rdma_bind_addr", unsafe {
            sys::rdma_bind_addr(self.raw(), raw_address(&address.into()))
        })
    }

    /// Listens with the kernel's largest backlog, because requests beyond the backlog are dropped
    /// silently.
    pub fn listen(&self) -> Result<()> {
        // SAFETY: the id is alive. A backlog of 0 asks for the maximum.
        check("rdma_listen", unsafe { sys::rdma_listen(self.raw(), 0) })
    }

    /// Takes effect when the route is resolved.
    pub fn set_traffic_class(&self, class: u8) -> Result<()> {
        self.set_option(RDMA_OPTION_ID_TOS, class)
    }

    pub fn resolve_address(
        &self,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        timeout: Duration,
    ) -> Result<()> {
        let (source, peer) = (source.map(SockAddr::from), SockAddr::from(peer));
        let source = source.as_ref().map_or(ptr::null_mut(), raw_address);
        // SAFETY: both addresses are valid or null, and only read.
        let status = unsafe {
            sys::rdma_resolve_addr(self.raw(), source, raw_address(&peer), milliseconds(timeout))
        };
        check("rdma_resolve_addr", status)
    }

    pub fn keep(&self) -> KeptId {
        KeptId { _id: self.id.clone() }
    }

    /// Another owner of the same id, on the same thread.
    pub fn share(&self) -> Self {
        Self { id: self.id.clone(), _one_thread: PhantomData }
    }

    /// Fails until the address is resolved.
    pub fn route_resolver(&self) -> Result<RouteResolver> {
        self.device("rdma_resolve_route").map(|_| RouteResolver(Arc::downgrade(&self.id)))
    }

    pub fn connect(&self, queue_pair: &QueuePair, private_data: &[u8]) -> Result<()> {
        self.device("rdma_connect")?;
        let mut parameters = parameters(queue_pair, (u8::MAX, u8::MAX), private_data);
        // SAFETY: the id has the device whose limits librdmacm reads, and `private_data` outlives the call.
        check("rdma_connect", unsafe { sys::rdma_connect(self.raw(), &raw mut parameters) })
    }

    /// Confirms an accept, once the queue pair is connected.
    pub fn establish(&self) -> Result<()> {
        // SAFETY: the id is alive.
        check("rdma_establish", unsafe { sys::rdma_establish(self.raw()) })
    }

    pub fn accept(&self, queue_pair: &QueuePair, client: &Peer, private_data: &[u8]) -> Result<()> {
        self.device("rdma_accept")?;
        let mut parameters = parameters(queue_pair, client.read_limits, private_data);
        // SAFETY: as for `connect`.
        check("rdma_accept", unsafe { sys::rdma_accept(self.raw(), &raw mut parameters) })
    }

    /// Tells the kernel that a message has come before the client's confirmation, which may be lost.
    /// Until one or the other it sends no disconnect. Fails with EISCONN if it knows already.
    pub fn notify_established(&self) -> Result<()> {
        // SAFETY: the id is alive.
        check("rdma_notify", unsafe {
            sys::rdma_notify(self.raw(), sys::ibv_event_type::IBV_EVENT_COMM_EST)
        })
    }

    /// Whether a request can still be answered. The kernel gives an id no events until it has been
    /// accepted, so asking is the only way to learn that its client has left.
    pub fn is_answerable(&self) -> bool {
        !self
            .queue_pair_attributes(sys::ibv_qp_state::IBV_QPS_INIT)
            .is_err_and(|error| error.code() == Some(libc::EINVAL))
    }

    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        // SAFETY: no more than the slice is read.
        let status = unsafe {
            sys::rdma_reject(self.raw(), private_data.as_ptr().cast(), length(private_data))
        };
        check("rdma_reject", status)
    }

    /// Starts a disconnect, or answers the peer's.
    pub fn disconnect(&self) -> Result<()> {
        // SAFETY: librdmacm reads the device, so an id that has none is not passed to it.
        self.device("rdma_disconnect")
            .and_then(|_| check("rdma_disconnect", unsafe { sys::rdma_disconnect(self.raw()) }))
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        // SAFETY: the id is alive, and the storage is the union's largest field.
        socket_address(unsafe { &(*self.raw()).route.addr.src_addr_union.src_storage })
    }

    pub fn peer_address(&self) -> Option<SocketAddr> {
        // SAFETY: as for the local address.
        socket_address(unsafe { &(*self.raw()).route.addr.dst_addr_union.dst_storage })
    }

    /// The device's name and the port's number, once the id has them.
    pub fn port(&self) -> Option<(String, u8)> {
        // SAFETY: the id keeps its device valid.
        self.device("").ok().map(|device| unsafe { (name_of(device), (*self.raw()).port_num) })
    }

    /// Whether its device's handshake is iWARP's, which has no answer for a client to confirm.
    pub fn is_iwarp(&self) -> bool {
        // SAFETY: the id keeps its device valid.
        let transport = self.device("").map(|device| unsafe { (*device).transport_type });
        transport.is_ok_and(|transport| transport == sys::ibv_transport_type::IBV_TRANSPORT_IWARP)
    }

    pub fn open_device(&self) -> Result<Device> {
        // SAFETY: the id keeps its device valid.
        self.device("ibv_open_device").and_then(|device| unsafe { Device::open(device) })
    }

    /// The attributes, and their mask, that take a queue pair to `state`.
    pub(crate) fn queue_pair_attributes(
        &self,
        state: sys::ibv_qp_state::Type,
    ) -> Result<(sys::ibv_qp_attr, c_int)> {
        // SAFETY: the attributes are plain integers, and both are valid places for the results.
        unsafe {
            let (mut attributes, mut mask): (sys::ibv_qp_attr, c_int) = mem::zeroed();
            attributes.qp_state = state;
            check(
                "rdma_init_qp_attr",
                sys::rdma_init_qp_attr(self.raw(), &raw mut attributes, &raw mut mask),
            )?;
            Ok((attributes, mask))
        }
    }

    fn device(&self, call: &'static str) -> Result<*mut sys::ibv_device> {
        // SAFETY: the context is null until the id has a device, and then open for as long as the id.
        let context = unsafe { (*self.raw()).verbs.as_ref() };
        context.map(|context| context.device).ok_or(Error::from_code(call, libc::ENODEV))
    }

    fn set_option<T>(&self, name: c_int, mut value: T) -> Result<()> {
        // SAFETY: the value is valid for its size, which the kernel checks against the option's.
        let status = unsafe {
            sys::rdma_set_option(
                self.raw(),
                RDMA_OPTION_ID,
                name,
                (&raw mut value).cast(),
                size_of::<T>(),
            )
        };
        check("rdma_set_option", status)
    }

    pub(super) fn raw(&self) -> *mut sys::rdma_cm_id {
        self.id.raw
    }
}

fn parameters(
    queue_pair: &QueuePair,
    peer_limits: (u8, u8),
    private_data: &[u8],
) -> sys::rdma_conn_param {
    let (most_served, most_issued) = queue_pair.read_limits();
    sys::rdma_conn_param {
        private_data: private_data.as_ptr().cast(),
        private_data_len: length(private_data),
        responder_resources: most_served.min(peer_limits.0),
        initiator_depth: most_issued.min(peer_limits.1),
        flow_control: 1,
        retry_count: MAX_RETRIES,
        rnr_retry_count: MAX_RETRIES,
        srq: queue_pair.has_shared_receives().into(),
        qp_num: queue_pair.number(),
    }
}

/// The kernel's own limit is far below 255 bytes, so capping the length hides no error.
fn length(private_data: &[u8]) -> u8 {
    private_data.len().try_into().unwrap_or(u8::MAX)
}

fn milliseconds(timeout: Duration) -> c_int {
    timeout.as_millis().clamp(1, c_int::MAX as u128) as c_int
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::header_check::HeaderCheck;

    #[test]
    fn constants_match_the_header() {
        let mut check = HeaderCheck::new(&["rdma/rdma_cma.h"]);
        check.value("RDMA_OPTION_ID", RDMA_OPTION_ID);
        check.value("RDMA_OPTION_ID_TOS", RDMA_OPTION_ID_TOS);
        check.value("RDMA_OPTION_ID_AFONLY", RDMA_OPTION_ID_AFONLY);
        check.run();
    }
}
