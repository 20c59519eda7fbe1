use std::{
    ffi::c_int,
    marker::PhantomData,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::Duration,
};

use rdma_sys as sys;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::{EventChannel, Peer, abi, channel::RawChannel};
use crate::{
    error::{Error, Result},
    verbs::{Device, Listed, QueuePair},
};

/// The largest retry count. For receiver-not-ready retries, it means for ever.
const MAX_RETRIES: u8 = 7;

pub(super) struct RawId {
    /// The kernel's number for it.
    handle: u32,
    /// The number that its events carry.
    uid: u64,
    pub(super) channel: Arc<RawChannel>,
    state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) token: u64,
    local: Option<SocketAddr>,
    peer: Option<SocketAddr>,
    port: Option<(Arc<Listed>, u8)>,
    pub(super) source_gid: [u8; 16],
    pub(super) destination_gid: [u8; 16],
    pub(super) pkey: u16,
    /// An `ibv_mtu`.
    pub(super) mtu_limit: Option<u32>,
}

impl RawId {
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Learns the addresses and the port that the kernel has given it.
    pub(super) fn read_route(&self) -> Result<()> {
        let unknown = abi::Route { ibdev_index: Listed::NO_INDEX, ..FromZeros::new_zeroed() };
        let route = self.query(("rdma_query_route", abi::QUERY_ROUTE), 0, unknown)?;
        let ([path, _], mut state) = (route.ib_route, self.state());
        (state.local, state.peer) = (route.src_addr.read(), route.dst_addr.read());
        (state.source_gid, state.destination_gid) = (path.sgid, path.dgid);
        state.pkey = u16::from_be_bytes(path.pkey);
        if route.port_num != 0 {
            let device = self.channel.device(route.node_guid, route.ibdev_index)?;
            state.port = Some((device, route.port_num));
        }
        Ok(())
    }

    pub(super) fn query<A: FromBytes>(
        &self,
        command: (&'static str, u32),
        option: u32,
        answer: A,
    ) -> Result<A> {
        let body = |response| abi::Query { response, id: self.handle, option };
        abi::ask(&self.channel.file, command, answer, body)
    }

    pub(super) fn set_option<T: IntoBytes>(
        &self,
        level: u32,
        optname: u32,
        value: T,
    ) -> Result<()> {
        let (optval, optlen) =
            ((&raw const value).expose_provenance() as u64, size_of::<T>() as u32);
        let option = abi::SetOption { optval, id: self.handle, level, optname, optlen };
        self.tell(("rdma_set_option", abi::SET_OPTION), option)
    }

    fn tell(&self, command: (&'static str, u32), body: impl IntoBytes) -> Result<()> {
        abi::tell(&self.channel.file, command, body)
    }
}

impl Drop for RawId {
    fn drop(&mut self) {
        self.channel.tables().ids.remove(&self.uid);
        // It fails only for an id that the kernel no longer has.
        let _ = self.query(("rdma_destroy_id", abi::DESTROY_ID), 0, 0_u32);
    }
}

/// One end of a connection, or a listener. Its events carry its token.
pub struct CmId {
    pub(super) id: Arc<RawId>,
    _one_thread: PhantomData<*mut ()>,
}

/// Keeps an id from being destroyed, for as long as it lives.
pub struct KeptId {
    _id: Arc<RawId>,
}

/// Resolves an id's route. On RoCE that can wait for the kernel's network lock and for firmware, so
/// it can go to another thread.
pub struct RouteResolver(pub(super) Weak<RawId>);

impl RouteResolver {
    /// Does nothing if the id has been dropped.
    pub fn resolve(self, timeout: Duration) -> Result<()> {
        let Some(id) = self.0.upgrade() else { return Ok(()) };
        id.tell(("rdma_resolve_route", abi::RESOLVE_ROUTE), [id.handle, milliseconds(timeout)])
    }
}

impl CmId {
    pub fn new(channel: &EventChannel, token: u64) -> Result<Self> {
        let (uid, ps) = (channel.next_uid(), abi::PORT_SPACE_TCP as u16);
        let qp_type = sys::ibv_qp_type::IBV_QPT_RC as u8;
        let body = |response| abi::CreateId { uid, response, ps, qp_type, reserved: [0; 5] };
        let handle = abi::ask(&channel.raw.file, ("rdma_create_id", abi::CREATE_ID), 0, body)?;
        Ok(Self::adopt(channel, uid, handle, token))
    }

    pub(super) fn adopt(channel: &EventChannel, uid: u64, handle: u32, token: u64) -> Self {
        let state = Mutex::new(State { token, ..State::default() });
        let id = Arc::new(RawId { handle, uid, channel: channel.raw.clone(), state });
        channel.raw.tables().ids.insert(uid, Arc::downgrade(&id));
        Self { id, _one_thread: PhantomData }
    }

    pub fn token(&self) -> u64 {
        self.id.state().token
    }

    pub fn set_token(&mut self, token: u64) {
        self.id.state().token = token;
    }

    /// Binds the address in its own family alone.
    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        self.id.set_option(abi::OPTION_ID, abi::OPTION_ID_AFONLY, c_int::from(true))?;
        let bind = abi::Bind { response: 0, addr: address.into(), id: self.id.handle };
        self.id.tell(("rdma_bind_addr", abi::BIND_IP), bind)?;
        self.id.read_route()
    }

    /// Listens with the kernel's largest backlog, which 0 asks for, because requests beyond the
    /// backlog are dropped silently.
    pub fn listen(&self) -> Result<()> {
        self.id.tell(("rdma_listen", abi::LISTEN), [self.id.handle, 0])
    }

    /// Takes effect when the route is resolved.
    pub fn set_traffic_class(&self, class: u8) -> Result<()> {
        self.id.set_option(abi::OPTION_ID, abi::OPTION_ID_TOS, class)
    }

    pub fn resolve_address(
        &self,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        timeout: Duration,
    ) -> Result<()> {
        let resolve = abi::Resolve {
            src_addr: source.map_or_else(FromZeros::new_zeroed, Into::into),
            dst_addr: peer.into(),
            id: self.id.handle,
            timeout_ms: milliseconds(timeout),
        };
        self.id.tell(("rdma_resolve_addr", abi::RESOLVE_IP), resolve)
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
        let conn_param = parameters(queue_pair, (u8::MAX, u8::MAX), private_data);
        let connect = abi::Connect { conn_param, id: self.id.handle, rest: [0; 3] };
        self.id.tell(("rdma_connect", abi::CONNECT), connect)
    }

    /// Confirms an accept, once the queue pair is connected.
    pub fn establish(&self) -> Result<()> {
        self.answer("rdma_establish", FromZeros::new_zeroed())
    }

    pub fn accept(&self, queue_pair: &QueuePair, client: &Peer, private_data: &[u8]) -> Result<()> {
        self.answer("rdma_accept", parameters(queue_pair, client.read_limits, private_data))
    }

    fn answer(&self, call: &'static str, conn_param: abi::Parameters) -> Result<()> {
        let accept = abi::Accept { uid: self.id.uid, conn_param, id: self.id.handle, rest: [0; 3] };
        self.id.tell((call, abi::ACCEPT), accept)
    }

    /// Tells the kernel that a message has come before the client's confirmation, which may be lost.
    /// Until one or the other it sends no disconnect. Fails with EISCONN if it knows already.
    pub fn notify_established(&self) -> Result<()> {
        let event = sys::ibv_event_type::IBV_EVENT_COMM_EST as u32;
        self.id.tell(("rdma_notify", abi::NOTIFY), [self.id.handle, event])
    }

    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        let (id, (private_data, private_data_len)) =
            (self.id.handle, abi::private_data(private_data));
        let reject = abi::Reject { id, private_data, private_data_len, ..FromZeros::new_zeroed() };
        self.id.tell(("rdma_reject", abi::REJECT), reject)
    }

    /// Starts a disconnect, or answers the peer's.
    pub fn disconnect(&self) -> Result<()> {
        self.id.tell(("rdma_disconnect", abi::DISCONNECT), self.id.handle)
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        self.id.state().local
    }

    /// Known once the address is resolved.
    pub fn peer_address(&self) -> Option<SocketAddr> {
        self.id.state().peer
    }

    /// The device's name and the port's number, once the id has them.
    pub fn port(&self) -> Option<(String, u8)> {
        self.id.state().port.as_ref().map(|(device, number)| (device.name.clone(), *number))
    }

    /// Whether its device's handshake is iWARP's, which has no answer for a client to confirm.
    pub fn is_iwarp(&self) -> bool {
        self.device("").is_ok_and(|device| device.is_iwarp)
    }

    pub fn open_device(&self) -> Result<Device> {
        Device::open_named(&self.device("ibv_open_device")?.name)
    }

    fn device(&self, call: &'static str) -> Result<Arc<Listed>> {
        let port = self.id.state().port.clone();
        port.map(|(device, _)| device).ok_or(Error::from_code(call, libc::ENODEV))
    }
}

fn parameters(
    queue_pair: &QueuePair,
    peer_limits: (u8, u8),
    private_data: &[u8],
) -> abi::Parameters {
    let (most_served, most_issued) = queue_pair.read_limits();
    let (private_data, private_data_len) = abi::private_data(private_data);
    abi::Parameters {
        qp_num: queue_pair.number(),
        qkey: 0,
        private_data,
        private_data_len,
        srq: queue_pair.has_shared_receives().into(),
        responder_resources: most_served.min(peer_limits.0),
        initiator_depth: most_issued.min(peer_limits.1),
        flow_control: 1,
        retry_count: MAX_RETRIES,
        rnr_retry_count: MAX_RETRIES,
        valid: 1,
    }
}

fn milliseconds(timeout: Duration) -> u32 {
    timeout.as_millis().clamp(1, c_int::MAX as u128) as u32
}
