//! A simulated RDMA device, as strict about keys, bounds and rights as a real one.

use std::{
    collections::{HashMap, VecDeque},
    rc::Rc,
};

use super::*;
use crate::endpoint::memory::{Grant, Work, WorkFailure};

pub(super) const DEVICE: &str = "sim0";
const BASE: u64 = 0x1000;

#[derive(Default)]
pub(super) struct Device {
    is_connected: bool,
    pub(super) posted: VecDeque<(RemoteKey, Work)>,
    regions: HashMap<u32, Grant>,
    pub(super) exposed: Option<(u32, Bytes)>,
    last_key: u32,
    /// Makes it fail to make queue pairs and to register memory.
    pub(super) is_exhausted: bool,
    /// Makes it fail to make queue pairs for the peer's accesses alone.
    pub(super) accepts_no_lane: bool,
    /// Leaves work posted.
    pub(super) is_paused: bool,
    pub(super) lanes_opened: usize,
    pub(super) work_done: usize,
}

impl Device {
    /// Returns whether there were any.
    pub(super) fn serve_calls(&mut self, endpoint: &mut Endpoint) -> bool {
        let Some(call) = endpoint.poll_device() else { return false };
        self.last_key += 1;
        let key = RemoteKey { key: self.last_key, address: BASE };
        let lane = LaneAddress { qp_number: self.last_key, first_packet: 0 };
        let allowed = if self.is_exhausted { Err("exhausted".to_owned()) } else { Ok(()) };
        match call {
            DeviceCall::OpenLane => {
                self.lanes_opened += 1;
                endpoint.handle_device(DeviceEvent::LaneOpened(allowed.map(|()| lane)));
            }
            DeviceCall::ConnectLane(_) => {
                self.is_connected = true;
                endpoint.handle_device(DeviceEvent::LaneConnected(Ok(())));
            }
            DeviceCall::CloseLane => (self.is_connected, self.posted) = (false, VecDeque::new()),
            DeviceCall::AcceptLane(_) => {
                let lane = (allowed.is_ok() && !self.accepts_no_lane).then_some(lane);
                endpoint.handle_device(DeviceEvent::LaneAccepted(lane))
            }
            DeviceCall::Register(grant) => {
                let info = grant.through(Some(DEVICE));
                self.regions.insert(key.key, grant);
                endpoint.handle_device(DeviceEvent::Registered(allowed.map(|()| (info, key))));
            }
            DeviceCall::Expose(message) => {
                self.exposed = allowed.is_ok().then_some((key.key, message));
                endpoint.handle_device(DeviceEvent::Exposed(allowed.ok().map(|()| key)));
            }
            DeviceCall::Unexpose => self.exposed = None,
            DeviceCall::Post(key, work) => {
                assert!(self.is_connected && self.posted.len() < memory::MAX_WORK);
                self.posted.push_back((key, work));
            }
        }
        true
    }

    /// Carries out the oldest work, and returns whether there was any.
    pub(super) fn work(&mut self, endpoint: &mut Endpoint, peer: &Side) -> bool {
        let Some((key, work)) = self.posted.pop_front_if(|_| !self.is_paused) else { return false };
        let result = peer.device.execute(peer.endpoint.domain(), key, work);
        if result.is_none() {
            (self.is_connected, self.posted) = (false, VecDeque::new());
        }
        self.work_done += 1;
        endpoint.handle_device(DeviceEvent::Finished(result.ok_or(WorkFailure::Refused)));
        true
    }

    fn execute(&self, domain: &Domain, key: RemoteKey, work: Work) -> Option<Bytes> {
        if let (Some((exposed, message)), Work::Read(len)) = (&self.exposed, &work)
            && *exposed == key.key
        {
            return (*len == message.len()).then(|| Bytes::copy_from_slice(message));
        }
        let Grant { region, rights } = self.regions.get(&key.key)?;
        domain
            .find(region.name())
            .filter(|now| Rc::ptr_eq(&now.region, region) && now.rights == *rights)?;
        let offset = (key.address - BASE) as usize;
        let change = |change: &dyn Fn(u64) -> u64| {
            assert_eq!(offset % 8, 0);
            let old = region.read(offset, 8).filter(|_| rights.atomic)?;
            region.write(offset, &change(old.clone().get_u64_le()).to_le_bytes()).map(|()| old)
        };
        match work {
            Work::Write(payload) if rights.write => {
                region.write(offset, &payload.joined()).map(|()| Bytes::new())
            }
            Work::Read(len) if rights.read => region.read(offset, len),
            Work::FetchAdd(operand) => change(&|old| old.wrapping_add(operand)),
            Work::CompareSwap { expected, new } => {
                change(&|old| if old == expected { new } else { old })
            }
            _ => None,
        }
    }
}
