use std::os::fd::{AsRawFd, RawFd};

use rdma_sys::ibv_event_type as kind;

use super::{AsyncEvent, Device};
use crate::error::Result;

/// What has happened to a port. It carries no values: read the port again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortEvent {
    Active,
    Error,
    LidChange,
    GidChange,
    PKeyChange,
    /// The subnet manager's LID or service level has changed.
    SmChange,
    /// A subnet manager has started, perhaps at the same LID as the last.
    Reregister,
}

impl PortEvent {
    pub(super) fn from_kind(raw: u32) -> Option<Self> {
        const KINDS: [(u32, PortEvent); 7] = [
            (kind::IBV_EVENT_PORT_ACTIVE as u32, PortEvent::Active),
            (kind::IBV_EVENT_PORT_ERR as u32, PortEvent::Error),
            (kind::IBV_EVENT_LID_CHANGE as u32, PortEvent::LidChange),
            (kind::IBV_EVENT_GID_CHANGE as u32, PortEvent::GidChange),
            (kind::IBV_EVENT_PKEY_CHANGE as u32, PortEvent::PKeyChange),
            (kind::IBV_EVENT_SM_CHANGE as u32, PortEvent::SmChange),
            (kind::IBV_EVENT_CLIENT_REREGISTER as u32, PortEvent::Reregister),
        ];
        KINDS.iter().find(|&&(kind, _)| kind == raw).map(|&(_, event)| event)
    }
}

/// A device that is open only for its port events. Every context gets every port event, so this
/// takes none from others. Drop it at [`AsyncEvent::Fatal`], or it blocks the device's removal.
pub struct PortEvents(Device);

impl PortEvents {
    pub fn open(name: &str) -> Result<Self> {
        Device::open_named(name).map(Self)
    }

    /// The next event. The descriptor is readable when there is one.
    pub fn poll(&self) -> Option<AsyncEvent> {
        self.0.poll_event()
    }
}

impl AsRawFd for PortEvents {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

#[cfg(test)]
mod roce {
    use super::*;
    use crate::roce::{await_readable, shell};

    fn wait_for(events: &PortEvents, wanted: PortEvent) {
        while events.poll() != Some(AsyncEvent::Port(1, wanted)) {
            await_readable(events);
        }
    }

    #[test]
    #[ignore = "needs the Soft-RoCE lab"]
    fn a_link_that_goes_down_and_up_is_reported() {
        assert_eq!(PortEvents::open("absent0").err().unwrap().code(), Some(libc::ENODEV));
        shell("ip link add flap type dummy; ip link set flap up");
        shell("rdma link add rxe_flap type rxe netdev flap");
        let events = PortEvents::open("rxe_flap").unwrap();
        for (change, event) in [
            ("ip link set flap down", PortEvent::Error),
            ("ip link set flap up", PortEvent::Active),
            ("ip address add 198.51.100.1/32 dev flap", PortEvent::GidChange),
        ] {
            shell(change);
            wait_for(&events, event);
        }
        drop(events);
        shell("rdma link del rxe_flap; ip link del flap");
    }
}
