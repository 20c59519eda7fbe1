//! Remote memory: regions, their grants, and a connection's lane for put, get and atomics.

mod atomic;
mod device;
mod direct;
mod framed;
mod grant;
mod job;
mod region;
mod server;
mod wire;

use bytes::Bytes;

pub use self::{
    atomic::{Atomic, Width},
    device::{DeviceCall, DeviceEvent, LaneAddress, RemoteKey, Work, WorkFailure},
    grant::{Denial, Domain, Grant, RemoteRegionInfo, Rights},
    region::{MAX_REGION_NAME, Region, Words},
};
use self::{
    direct::DirectLane,
    framed::FramedLane,
    server::Server,
    wire::{Access, Answer},
};
use super::{
    MAX_MESSAGE, Operation, OperationId, TransferError,
    effects::Effects,
    frame::{Frame, Header, Violation},
    operation::Posted,
    queue::{Declined, PendingQueue},
};

/// The most requests that may be unanswered. Part of the wire protocol.
///
/// Limit (Transfers): Remote accesses in flight per connection, on sockets.
/// Past it: Further accesses wait.
const MAX_REQUESTS: usize = 64;
/// Limit (Transfers): Remote accesses in flight per connection, on verbs.
/// Past it: Further accesses wait.
pub const MAX_WORK: usize = 16;
/// This bounds what a lane pins.
///
/// Limit (Transfers): Bytes of remote accesses in flight per connection.
/// Past it: Further accesses wait.
const MAX_BYTES_IN_FLIGHT: usize = MAX_MESSAGE;

enum Initiator {
    Framed(FramedLane),
    Direct(DirectLane),
}

pub(super) struct MemoryLane {
    /// The operations that have not begun.
    pub(super) queue: PendingQueue,
    initiator: Initiator,
    pub(super) server: Server,
}

impl MemoryLane {
    pub(super) fn new(domain: Domain, one_sided: bool) -> Self {
        let initiator = match one_sided {
            true => Initiator::Direct(DirectLane::default()),
            false => Initiator::Framed(FramedLane::default()),
        };
        Self { queue: PendingQueue::default(), initiator, server: Server::new(domain, one_sided) }
    }

    pub(super) fn post(&mut self, posted: Posted) -> Result<(), Declined> {
        match Access::of(&posted.operation) {
            Some((_, region)) if region.len() > MAX_REGION_NAME => {
                Err(Declined::new(posted, TransferError::Denied(Denial::NoSuchRegion)))
            }
            None if !matches!(posted.operation, Operation::Fence) => {
                Err(Declined::unsupported(posted))
            }
            _ => self.queue.push(posted, MAX_MESSAGE),
        }
    }

    /// The oldest operation that has not finished.
    pub(super) fn oldest(&self) -> Option<OperationId> {
        let started = match &self.initiator {
            Initiator::Framed(lane) => lane.oldest(),
            Initiator::Direct(lane) => lane.oldest(),
        };
        started.or(self.queue.front().map(|posted| posted.id))
    }

    pub(super) fn is_device_busy(&self) -> bool {
        matches!(&self.initiator, Initiator::Direct(lane) if lane.has_work_in_flight())
    }

    pub(super) fn close(self, unfinished: &mut Vec<Posted>) {
        match self.initiator {
            Initiator::Framed(lane) => unfinished.extend(lane.into_operations()),
            Initiator::Direct(lane) => unfinished.extend(lane.into_operations()),
        }
        unfinished.extend(self.queue.into_operations());
    }

    pub(super) fn poll_request(
        &mut self,
        oldest_elsewhere: Option<OperationId>,
        effects: &mut Effects,
    ) -> Option<Frame> {
        match &mut self.initiator {
            Initiator::Framed(lane) => lane.poll_frame(&mut self.queue, oldest_elsewhere, effects),
            Initiator::Direct(_) => None,
        }
    }

    /// Gives the device all the work that can start.
    pub(super) fn advance(&mut self, oldest_elsewhere: Option<OperationId>, effects: &mut Effects) {
        if let Initiator::Direct(lane) = &mut self.initiator {
            lane.advance(&mut self.queue, oldest_elsewhere, effects);
        }
    }

    /// Starts to read a message that the peer has exposed.
    pub(super) fn fetch(&mut self, key: RemoteKey, len: usize) -> Result<(), Violation> {
        self.direct().map(|lane| lane.fetch(key, len))
    }

    /// The result of [`Self::fetch`], once it has one. An inner `None` is a failure.
    pub(super) fn poll_fetched(&mut self) -> Option<Option<Bytes>> {
        self.direct().ok()?.fetched.take()
    }

    pub(super) fn handle_header(
        &mut self,
        header: Header,
        body: &[u8],
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        match header {
            Header::Request { len, offset, .. } => {
                let (access, region) = Access::decode(len, offset, body)?;
                self.server.handle_request(access, region, effects)
            }
            Header::Result { key, value, .. } => {
                let answer = Answer::decode(key, value, body)?;
                match &mut self.initiator {
                    Initiator::Framed(lane) => lane.handle_answer(answer, effects),
                    Initiator::Direct(lane) => lane.handle_answer(answer),
                }
            }
            // Each OPEN_LANE costs a queue pair, and a correct peer waits for the answer before
            // sending another.
            Header::OpenLane(_)
                if effects.calls.iter().any(|call| matches!(call, DeviceCall::AcceptLane(_))) =>
            {
                Err(Violation::Flood)
            }
            Header::OpenLane(address) => {
                self.direct().map(|_| effects.call(DeviceCall::AcceptLane(address)))
            }
            Header::LaneOpened(address) => self.direct()?.handle_peer_address(address, effects),
            _ => Ok(()),
        }
    }

    pub(super) fn handle_payload(&mut self, header: Header, bytes: &[u8]) -> Result<(), Violation> {
        match (header, &mut self.initiator) {
            (Header::GetData { .. }, Initiator::Framed(lane)) => lane.handle_get_data(bytes),
            _ => self.server.handle_put_data(bytes),
        }
    }

    pub(super) fn handle_device(&mut self, event: DeviceEvent, effects: &mut Effects) {
        let Initiator::Direct(lane) = &mut self.initiator else { return };
        match event {
            DeviceEvent::LaneAccepted(address) => effects.send(Header::LaneOpened(address)),
            DeviceEvent::Registered(result) => {
                self.server.handle_registered(result.map_err(Denial::Other))
            }
            DeviceEvent::Revoked => self.server.handle_registered(Err(Denial::NoSuchRegion)),
            event => lane.handle_device(event, effects),
        }
    }

    fn direct(&mut self) -> Result<&mut DirectLane, Violation> {
        match &mut self.initiator {
            Initiator::Direct(lane) => Ok(lane),
            Initiator::Framed(_) => Err(Violation::Unexpected("a frame for an RDMA device")),
        }
    }
}
