//! Descriptions of listeners, requests and connections, as they were at one moment.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use crate::{
    Address, End, Id, OperationKind, PortName, Protocol, QpNumber, RequestCounters, Rules, State,
    Step, StepKind, Timing, TraceContext, TransferCounters, Transport,
};

/// A listener.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ListenerInfo {
    /// Its name.
    pub name: String,
    /// The bound address. It is a wildcard, and not bound, while `interface` has no address.
    pub address: Address,
    /// The network interface that it follows.
    pub interface: Option<String>,
    /// What its connections speak.
    pub protocol: Protocol,
    /// Whether its connections send every message back.
    pub echo: bool,
    /// How it admits requests.
    pub rules: Rules,
    /// Its state on each of its transports.
    pub bindings: Vec<Binding>,
    /// Its requests.
    pub counters: RequestCounters,
}

impl ListenerInfo {
    /// Whether a binding is lost, or none is bound.
    pub fn is_degraded(&self) -> bool {
        let any = |state| self.bindings.iter().any(|binding| binding.state == state);
        any(BindingState::Lost) || !any(BindingState::Bound)
    }
}

/// A listener's binding on one transport.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Binding {
    /// The transport.
    pub transport: Transport,
    /// Whether it is bound.
    pub state: BindingState,
    /// The RDMA device, unless the address is a wildcard, which covers them all.
    pub device: Option<String>,
    /// Why it is not bound, as text for people.
    pub detail: String,
}

/// Whether a listener is bound on a transport. One that is not is tried again every second.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BindingState {
    /// It takes requests.
    Bound,
    /// The transport has no device for the address.
    Skipped,
    /// It was bound, and its device, address or port has gone.
    Lost,
}

/// A client's connection request.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RequestInfo {
    /// The connection that it becomes keeps this id.
    pub id: Id,
    /// The listener's name.
    pub listener: String,
    /// What it came over.
    pub transport: Transport,
    /// The client's address.
    pub client: Address,
    /// The number that the client chose to identify itself. Not authenticated.
    pub client_id: u64,
    /// What the client sent with it.
    pub private_data: Vec<u8>,
    /// The RDMA port that it came in on.
    pub port: Option<PortName>,
    /// The client's span.
    pub trace: Option<TraceContext>,
    /// When it arrived.
    pub created: SystemTime,
    /// When it will be rejected, if nobody decides.
    pub expires: SystemTime,
}

/// Which end began a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Direction {
    /// This node.
    Outgoing,
    /// The peer.
    Incoming,
}

/// The packet sizes of a connection on verbs, in bytes of payload. `None` is unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mtus {
    /// What its queue pairs use. With weft's protocol, it is the smaller of the other two.
    pub path: Option<u32>,
    /// On RoCE, what this end's interface carries.
    pub local: Option<u32>,
    /// On RoCE, what the other end's interface carries. A raw client is not told.
    pub peer: Option<u32>,
}

/// A connection.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConnectionInfo {
    /// Its id.
    pub id: Id,
    /// Its state.
    pub state: State,
    /// Which end began it.
    pub direction: Direction,
    /// The name of the listener that admitted it.
    pub listener: Option<String>,
    /// The transport in use, or the last one tried.
    pub transport: Transport,
    /// The transports that were tried before that one, and why each was given up.
    pub fallbacks: Vec<(Transport, End)>,
    /// What it speaks.
    pub protocol: Protocol,
    /// This end's address.
    pub local: Option<Address>,
    /// The other end's address.
    pub peer: Address,
    /// The RDMA port.
    pub port: Option<PortName>,
    /// This end's queue pair.
    pub local_qp: Option<QpNumber>,
    /// The other end's queue pair.
    pub peer_qp: Option<QpNumber>,
    /// Its MTU, and each end's.
    pub mtus: Mtus,
    /// The id that the listener's node gave it.
    pub peer_id: Option<Id>,
    /// The number that the client chose to identify itself. Not authenticated.
    pub client_id: u64,
    /// What the client sent with its request.
    pub private_data: Vec<u8>,
    /// The span that asked for it, on the client's node.
    pub trace: Option<TraceContext>,
    /// The cluster key that the peer has proved.
    pub key_id: Option<u8>,
    /// Whether the timing proxy is on it.
    pub is_timed: bool,
    /// What that proxy has measured. It stays after the proxy is removed.
    pub timings: Option<BTreeMap<OperationKind, Timing>>,
    /// What it has carried.
    pub counters: TransferCounters,
    /// The finished steps of its set-up. If set-up failed, the last one is where.
    pub steps: Vec<Step>,
    /// Outgoing: how much of the request step the listener spent deciding, as it reports.
    pub decision_time: Option<Duration>,
    /// The step of its set-up that is under way.
    pub current_step: Option<StepKind>,
    /// When connecting began, or the request arrived.
    pub created: SystemTime,
    /// When it was established.
    pub established: Option<SystemTime>,
    /// When either side began to close it, if that took any time.
    pub closing: Option<SystemTime>,
    /// When it ended.
    pub ended: Option<SystemTime>,
    /// Why it ended.
    pub end: Option<End>,
}
