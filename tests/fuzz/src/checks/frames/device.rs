//! An RDMA device that reads zeros, and that checks what it is asked to do.

use std::collections::VecDeque;

use weft_protocol::endpoint::{
    Endpoint, MAX_MESSAGE,
    memory::{DeviceCall, DeviceEvent, LaneAddress, MAX_WORK, RemoteKey, Work, WorkFailure},
};

pub(super) const NAME: &str = "sim0";
pub(super) const MOODS: [Mood; 4] = [Mood::Working, Mood::Paused, Mood::Refusing, Mood::Exhausted];

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Mood {
    #[default]
    Working,
    /// Work stays posted.
    Paused,
    /// The peer's device refuses work.
    Refusing,
    /// It can make no queue pair, and register no memory.
    Exhausted,
}

#[derive(Default)]
pub(super) struct Device {
    pub mood: Mood,
    is_connected: bool,
    posted: VecDeque<Work>,
}

impl Device {
    /// Takes one call, or else finishes one piece of work. False if there is neither.
    pub(super) fn serve(&mut self, endpoint: &mut Endpoint) -> bool {
        let event = if let Some(call) = endpoint.poll_device() {
            self.answer(call)
        } else if let Some(work) = self.posted.pop_front_if(|_| self.mood != Mood::Paused) {
            Some(self.finish(work))
        } else {
            return false;
        };
        event.into_iter().for_each(|event| endpoint.handle_device(event));
        true
    }

    fn answer(&mut self, call: DeviceCall) -> Option<DeviceEvent> {
        let lane = LaneAddress { qp_number: 17, first_packet: 0 };
        let key = RemoteKey { key: 1, address: 0x1000 };
        let room = if self.mood == Mood::Exhausted { Err(String::new()) } else { Ok(()) };
        match call {
            DeviceCall::OpenLane => Some(DeviceEvent::LaneOpened(room.map(|()| lane))),
            DeviceCall::ConnectLane(_) => {
                self.is_connected = room.is_ok();
                Some(DeviceEvent::LaneConnected(room))
            }
            DeviceCall::CloseLane => {
                (self.is_connected, self.posted) = Default::default();
                None
            }
            DeviceCall::AcceptLane(_) => Some(DeviceEvent::LaneAccepted(room.ok().map(|()| lane))),
            DeviceCall::Register(grant) => {
                Some(DeviceEvent::Registered(room.map(|()| (grant.through(Some(NAME)), key))))
            }
            DeviceCall::Expose(_) => Some(DeviceEvent::Exposed(room.ok().map(|()| key))),
            DeviceCall::Unexpose => None,
            DeviceCall::Post(_, work) => {
                assert!(self.is_connected && self.posted.len() < MAX_WORK);
                assert!(!matches!(work, Work::Read(len) if len > MAX_MESSAGE));
                self.posted.push_back(work);
                None
            }
        }
    }

    fn finish(&mut self, work: Work) -> DeviceEvent {
        DeviceEvent::Finished(match work {
            _ if self.mood == Mood::Refusing => {
                (self.is_connected, self.posted) = Default::default();
                Err(WorkFailure::Refused)
            }
            Work::Write(_) => Ok(Vec::new().into()),
            Work::Read(len) => Ok(vec![0; len].into()),
            Work::FetchAdd(_) | Work::CompareSwap { .. } => Ok(vec![0; 8].into()),
        })
    }
}
