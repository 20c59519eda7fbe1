//! Carries out a connection's calls to its device: the two lanes for one-sided access, and their work.

use std::{collections::VecDeque, mem, rc::Rc};

use bytes::Bytes;
use weft_protocol::endpoint::{
    Endpoint, Payload,
    memory::{DeviceCall, DeviceEvent, Grant, LaneAddress, RemoteKey, Work, WorkFailure},
};
use weft_rdma::{
    Error,
    cm::CmId,
    verbs::{
        Buffer, Completion, PairAddress, Pinned, QueuePair, RemoteAddress, RemoteAtomic,
        RemoteRights, Source,
    },
};

use super::{
    device::{BUFFER_LEN, Domain, OpenDevice, SEND_DEPTH},
    inbound::Inbound,
    mailbox::Mailbox,
    signal,
};
use crate::{End, transport::MAX_COPIED};

/// A lane allows every access. Each region's own key limits it.
const EVERY_RIGHT: RemoteRights = RemoteRights { read: true, write: true, atomic: true };

/// The lane for this side's accesses. One that is copied takes a work request for each buffer.
struct Outbound {
    pair: QueuePair,
    first_packet: u32,
    unposted: VecDeque<(RemoteKey, Work)>,
    /// How many bytes of the first of those have been posted.
    progress: usize,
    /// Why the next work could not be posted. It is reported after the work before it.
    failure: Option<Error>,
    /// For each posted request, how many bytes of its access follow it.
    in_flight: VecDeque<usize>,
    /// What the oldest access has read so far, if it takes several requests.
    gathered: Vec<u8>,
}

impl Outbound {
    /// Takes what the oldest request has fetched. Returns its access's bytes, if that has ended.
    fn finish_request(&mut self, fetched: Bytes) -> Option<Bytes> {
        let following = self.in_flight.pop_front()?;
        if following == 0 && self.gathered.is_empty() {
            return Some(fetched);
        }
        if !fetched.is_empty() {
            self.gathered.reserve_exact(fetched.len() + following);
            self.gathered.extend_from_slice(&fetched);
        }
        (following == 0).then(|| mem::take(&mut self.gathered).into())
    }
}

pub(super) struct OneSided {
    device: Rc<OpenDevice>,
    /// Where the outbound lane's local memory is registered.
    buffers: Rc<Domain>,
    mailbox: Rc<Mailbox>,
    outbound: Option<Outbound>,
    inbound: Inbound,
    /// A call that waits for the pacer, or for its region to be registered. Later ones wait behind it.
    postponed: Option<DeviceCall>,
}

impl OneSided {
    /// `is_incoming` says that the connection shares its regions with a listener's other clients.
    pub(super) fn new(
        device: Rc<OpenDevice>,
        buffers: Rc<Domain>,
        mailbox: Rc<Mailbox>,
        endpoint: &Endpoint,
        is_incoming: bool,
    ) -> Self {
        let regions = endpoint.domain().clone();
        let inbound = Inbound::new(device.clone(), mailbox.clone(), regions, is_incoming);
        Self { device, buffers, mailbox, outbound: None, inbound, postponed: None }
    }

    pub(super) fn has_postponed(&self) -> bool {
        self.postponed.is_some()
    }

    pub(super) fn take_postponed(&mut self) -> Option<DeviceCall> {
        self.postponed.take()
    }

    /// Returns the call's outcome, if it has one now. If it postpones the call, the connection is
    /// woken to try again.
    pub(super) fn execute(&mut self, call: DeviceCall, id: &CmId) -> Option<DeviceEvent> {
        if self.is_slow(&call) && !self.device.pacer.admit(&self.mailbox) {
            self.postponed = Some(call);
            return None;
        }
        let text = |error: Error| error.to_string();
        match call {
            DeviceCall::OpenLane => {
                return Some(DeviceEvent::LaneOpened(self.open_lane().map_err(text)));
            }
            DeviceCall::ConnectLane(peer) => {
                let Outbound { pair, first_packet, .. } = self.outbound.as_ref()?;
                let (peer, rights) = (pair_address(peer), RemoteRights::default());
                let connected = pair.connect_beside(id, *first_packet, peer, rights);
                return Some(DeviceEvent::LaneConnected(connected.map_err(text)));
            }
            DeviceCall::CloseLane => self.close_lane(),
            DeviceCall::AcceptLane(peer) => {
                return Some(DeviceEvent::LaneAccepted(self.accept_lane(id, peer).ok()));
            }
            DeviceCall::Register(grant) => return self.register(&grant),
            DeviceCall::Expose(message) => self.inbound.expose(message),
            DeviceCall::Unexpose => self.inbound.unexpose(),
            DeviceCall::Post(key, work) => self.outbound.as_mut()?.unposted.push_back((key, work)),
        }
        None
    }

    /// Whether the worker would wait for the device's firmware.
    fn is_slow(&self, call: &DeviceCall) -> bool {
        use DeviceCall::*;
        match call {
            OpenLane | ConnectLane(_) | AcceptLane(_) | Expose(_) => true,
            // The first region may need a protection domain.
            Register(_) => !self.inbound.has_regions(),
            // Ending an access never waits.
            CloseLane | Unexpose | Post(..) => false,
        }
    }

    fn register(&mut self, asked: &Grant) -> Option<DeviceEvent> {
        // The grant may have changed while the call waited.
        let Some(grant) = self.inbound.domain.find(asked.region.name()) else {
            return Some(DeviceEvent::Revoked);
        };
        let mut info = grant.through(Some(self.device.name()));
        // On a device without atomics, an atomic would break the lane and so the connection.
        info.serves_atomics &= self.device.has_atomics();
        let Some(address) = self.inbound.register(&grant, info.serves_atomics).transpose() else {
            self.device.wake_later(&self.mailbox);
            self.postponed = Some(DeviceCall::Register(grant));
            return None;
        };
        let why = |error| format!("it could not register the region: {error}");
        Some(DeviceEvent::Registered(address.map(|at| (info, remote_key(at))).map_err(why)))
    }

    /// The next event that [`Self::execute`] did not return at once.
    pub(super) fn poll_event(&mut self) -> Result<Option<DeviceEvent>, End> {
        let failure = self.post_waiting()?;
        Ok(failure
            .or_else(|| Some(DeviceEvent::Exposed(self.inbound.poll_exposed()?.map(remote_key)))))
    }

    /// Posts as much waiting work as fits, and reports any that could not be posted.
    fn post_waiting(&mut self) -> Result<Option<DeviceEvent>, End> {
        let Some(lane) = &mut self.outbound else { return Ok(None) };
        while lane.failure.is_none()
            && let Some((key, work)) = lane.unposted.front()
            && let Some(buffer) = self.device.room_to_send(&lane.pair, &self.buffers, &self.mailbox)
        {
            let following = post(&lane.pair, &self.buffers, (*key, work), lane.progress, buffer);
            lane.in_flight.extend(following.iter());
            match following {
                Ok(1..) => lane.progress += BUFFER_LEN,
                // Part of it may have taken effect, so it cannot be reported as not started.
                Err(error) if lane.progress > 0 => return Err(signal::local(error)),
                ended => {
                    lane.unposted.pop_front();
                    (lane.progress, lane.failure) = (0, ended.err());
                }
            }
        }
        let error = lane.failure.take_if(|_| lane.in_flight.is_empty());
        Ok(error.map(|error| DeviceEvent::Finished(Err(WorkFailure::NotPosted(error.to_string())))))
    }

    /// Ignores the completions of a lane that has been closed.
    pub(super) fn handle_completion(
        &mut self,
        mut completion: Completion,
        endpoint: &mut Endpoint,
    ) -> Result<(), End> {
        if self.inbound.owns(completion.qp_number) {
            return self.inbound.handle_completion(&completion);
        }
        let Some(lane) =
            self.outbound.as_mut().filter(|lane| lane.pair.number() == completion.qp_number)
        else {
            return Ok(());
        };
        let result = match completion.result() {
            Ok(_) => match lane.finish_request(mem::take(&mut completion.fetched)) {
                Some(bytes) => Ok(bytes),
                None => return Ok(()),
            },
            Err(status) if status.is_refusal() => {
                self.close_lane();
                Err(WorkFailure::Refused)
            }
            Err(status) => return Err(signal::of_completion(status)),
        };
        endpoint.handle_device(DeviceEvent::Finished(result));
        Ok(())
    }

    fn open_lane(&mut self) -> Result<LaneAddress, Error> {
        self.close_lane();
        let pair = self.device.create_lane(&self.buffers.protection, SEND_DEPTH, &self.mailbox)?;
        let address @ LaneAddress { first_packet, .. } = new_address(&pair);
        let (unposted, progress, failure, in_flight, gathered) = Default::default();
        self.outbound =
            Some(Outbound { pair, first_packet, unposted, progress, failure, in_flight, gathered });
        Ok(address)
    }

    fn close_lane(&mut self) {
        if let Some(lane) = self.outbound.take() {
            self.device.destroy_after_flush(lane.pair, None);
        }
    }

    fn accept_lane(&mut self, id: &CmId, peer: LaneAddress) -> Result<LaneAddress, Error> {
        let pair = self.inbound.open_lane()?;
        let address = new_address(pair);
        let connected =
            pair.connect_beside(id, address.first_packet, pair_address(peer), EVERY_RIGHT);
        connected.map(|()| address).inspect_err(|_| self.inbound.close_lane())
    }
}

impl Drop for OneSided {
    fn drop(&mut self) {
        self.close_lane();
    }
}

pub(super) fn is_failure(event: &DeviceEvent) -> bool {
    use DeviceEvent::*;
    matches!(
        event,
        LaneOpened(Err(_))
            | LaneConnected(Err(_))
            | LaneAccepted(None)
            | Registered(Err(_))
            | Exposed(None)
            | Finished(Err(_))
    )
}

/// Posts the request that begins at `offset` in the work's bytes, and returns how many follow it. Work
/// that is too long to copy is registered in place, and takes one request.
fn post(
    pair: &QueuePair,
    domain: &Domain,
    (key, work): (RemoteKey, &Work),
    offset: usize,
    buffer: Buffer,
) -> Result<usize, Error> {
    let remote = RemoteAddress { key: key.key, address: key.address.wrapping_add(offset as u64) };
    let following = |total: usize| total.saturating_sub(offset + BUFFER_LEN);
    let whole = match *work {
        Work::Write(ref payload) if payload.len() <= MAX_COPIED => {
            pair.write(copied(payload, offset, buffer), remote)?;
            return Ok(following(payload.len()));
        }
        Work::Read(len) if len <= MAX_COPIED => {
            pair.read(remote, BUFFER_LEN.min(len - offset), buffer)?;
            return Ok(following(len));
        }
        Work::Write(ref payload) => {
            let parts = match payload.parts() {
                parts if parts.len() <= pair.max_gather() => parts.to_vec(),
                _ => vec![payload.joined()],
            };
            let pinned = parts.into_iter().map(|part| Pinned::source(&domain.protection, part));
            pair.write(Source::Gather(pinned.collect::<Result<_, _>>()?), remote)
        }
        Work::Read(len) => pair.read(remote, len, buffer),
        Work::FetchAdd(operand) => pair.atomic(remote, RemoteAtomic::FetchAdd(operand), buffer),
        Work::CompareSwap { expected, new } => {
            pair.atomic(remote, RemoteAtomic::CompareSwap { expected, new }, buffer)
        }
    };
    whole.map(|()| 0)
}

/// Fills the buffer with the payload's bytes from `offset`.
fn copied(payload: &Payload, mut offset: usize, mut buffer: Buffer) -> Source {
    let mut len = 0;
    for part in payload.parts() {
        let rest = part.get(offset..).unwrap_or_default();
        let count = rest.len().min(buffer.len() - len);
        buffer[len..][..count].copy_from_slice(&rest[..count]);
        (offset, len) = (offset.saturating_sub(part.len()), len + count);
    }
    Source::Copied { buffer, len }
}

/// A random first packet number keeps stray packets of an earlier queue pair with the same number
/// from being accepted.
fn new_address(pair: &QueuePair) -> LaneAddress {
    LaneAddress { qp_number: pair.number(), first_packet: fastrand::u32(..1 << 24) }
}

fn pair_address(lane: LaneAddress) -> PairAddress {
    PairAddress { qp_number: lane.qp_number, first_packet: lane.first_packet }
}

fn remote_key(remote: RemoteAddress) -> RemoteKey {
    RemoteKey { key: remote.key, address: remote.address }
}
