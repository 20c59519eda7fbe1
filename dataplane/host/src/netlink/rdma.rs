//! RDMA netlink, which `rdma(8)` speaks. The numbers are those of `<rdma/rdma_netlink.h>`.

use std::{collections::BTreeMap, io};

use netlink_packet_core::NLM_F_DUMP;
use nix::{errno::Errno, sys::socket::SockProtocol::NetlinkRDMA};
use weft_protocol::PortName;

use super::{Attributes, attribute, resources::Device};

/// A message's type is this with its command.
pub(super) const NLDEV: u16 = 5 << 10;

const CMD_GET: u16 = 1;
const CMD_GET_CHARDEV: u16 = 15;

const ATTR_DEV_INDEX: u16 = 1;
const ATTR_DEV_NAME: u16 = 2;
const ATTR_CHARDEV_TYPE: u16 = 69;

/// Calls `each` with every message of the dump that `command` and its `attributes` ask for.
pub fn dump(command: u16, attributes: &[u8], mut each: impl FnMut(Attributes)) -> io::Result<()> {
    super::ask(NetlinkRDMA, NLDEV | command, NLM_F_DUMP, attributes, |it| each(Attributes(it)))
}

/// The attribute that names a device in a request.
pub fn device(name: &str) -> io::Result<Vec<u8>> {
    Ok(attribute(ATTR_DEV_INDEX, index(name)?.to_ne_bytes()))
}

fn index(name: &str) -> io::Result<u32> {
    let mut index = None;
    dump(CMD_GET, &[], |device| {
        if device.text(ATTR_DEV_NAME) == Some(name) {
            index = device.u32(ATTR_DEV_INDEX);
        }
    })?;
    Ok(index.ok_or(Errno::ENODEV)?)
}

/// Asks about rdma_cm's device file, which has the kernel load `rdma_ucm` if it can.
pub fn load_rdma_cm() {
    let request = attribute(ATTR_CHARDEV_TYPE, *b"rdma_cm\0");
    // Opening the file shows whether it worked.
    let _ = super::get(NetlinkRDMA, NLDEV | CMD_GET_CHARDEV, &request);
}

/// What sysfs has in `hw_counters`, though only in the device's own network namespace.
pub(crate) fn counters(port: &PortName) -> io::Result<BTreeMap<String, u64>> {
    Device(index(&port.device)?).counters(port.number)
}
