//! A connection's calls to its RDMA device, and the events that answer them.
//!
//! Each direction of one-sided access has its own queue pair, connected at first use. A refused
//! access breaks that queue pair only, so the connection and the other direction survive.

use bytes::Bytes;

use super::{Grant, RemoteRegionInfo};
use crate::endpoint::Payload;

/// What the other end of a lane needs in order to connect to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneAddress {
    pub qp_number: u32,
    pub first_packet: u32,
}

/// Registered memory, as a peer's device names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteKey {
    pub key: u32,
    pub address: u64,
}

pub enum DeviceCall {
    /// Make the lane for this side's accesses, and report [`DeviceEvent::LaneOpened`].
    OpenLane,
    /// Connect that lane, and report [`DeviceEvent::LaneConnected`].
    ConnectLane(LaneAddress),
    /// Destroy that lane, and report no more of its work.
    CloseLane,
    /// Make a lane for the peer's accesses in place of any earlier one, connect it, and report
    /// [`DeviceEvent::LaneAccepted`].
    AcceptLane(LaneAddress),
    /// Let the peer's accesses reach a region, and report [`DeviceEvent::Registered`]. A driver that
    /// does so later must look the grant up again, and report [`DeviceEvent::Revoked`] if it has gone.
    Register(Grant),
    /// Let the peer read a message, and report [`DeviceEvent::Exposed`].
    Expose(Bytes),
    /// End the peer's access to the exposed message.
    Unexpose,
    /// Post this behind earlier work, and report [`DeviceEvent::Finished`], in the same order.
    Post(RemoteKey, Work),
}

#[derive(Clone, Debug)]
pub enum Work {
    Write(Payload),
    Read(usize),
    FetchAdd(u64),
    CompareSwap { expected: u64, new: u64 },
}

/// The outcome of a [`DeviceCall`]. Errors are text for people.
#[derive(Debug)]
pub enum DeviceEvent {
    LaneOpened(Result<LaneAddress, String>),
    LaneConnected(Result<(), String>),
    LaneAccepted(Option<LaneAddress>),
    Registered(Result<(RemoteRegionInfo, RemoteKey), String>),
    Revoked,
    Exposed(Option<RemoteKey>),
    /// What was read, or the eight bytes of an atomic's old value in this node's order.
    Finished(Result<Bytes, WorkFailure>),
}

/// A failure that the connection survives.
#[derive(Debug)]
pub enum WorkFailure {
    /// The peer's device refused it. The lane is broken, and none of the later work has run.
    Refused,
    NotPosted(String),
}
