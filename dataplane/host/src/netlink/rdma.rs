//! RDMA netlink, which `rdma(8)` speaks. The numbers are those of `<rdma/rdma_netlink.h>`.

use std::{collections::BTreeMap, io};

use netlink_packet_core::NLM_F_DUMP;
use nix::{errno::Errno, sys::socket::SockProtocol::NetlinkRDMA};
use weft_protocol::PortName;

use super::{Attributes, attribute};

/// A message's type is this with its command.
const NLDEV: u16 = 5 << 10;

const CMD_GET: u16 = 1;
const CMD_GET_CHARDEV: u16 = 15;
const CMD_STAT_GET: u16 = 17;

const ATTR_DEV_INDEX: u16 = 1;
const ATTR_DEV_NAME: u16 = 2;
const ATTR_PORT_INDEX: u16 = 3;
const ATTR_CHARDEV_TYPE: u16 = 69;
const ATTR_STAT_HWCOUNTERS: u16 = 80;
const ATTR_STAT_HWCOUNTER_ENTRY: u16 = 81;
const ATTR_STAT_HWCOUNTER_ENTRY_NAME: u16 = 82;
const ATTR_STAT_HWCOUNTER_ENTRY_VALUE: u16 = 83;

/// Calls `each` with every message of the dump that `command` and its `attributes` ask for.
pub fn dump(command: u16, attributes: &[u8], mut each: impl FnMut(Attributes)) -> io::Result<()> {
    super::ask(NetlinkRDMA, NLDEV | command, NLM_F_DUMP, attributes, |it| each(Attributes(it)))
}

/// The attribute that names a device in a request.
pub fn device(name: &str) -> io::Result<Vec<u8>> {
    let mut index = None;
    dump(CMD_GET, &[], |device| {
        if device.text(ATTR_DEV_NAME) == Some(name) {
            index = device.u32(ATTR_DEV_INDEX);
        }
    })?;
    Ok(attribute(ATTR_DEV_INDEX, index.ok_or(Errno::ENODEV)?.to_ne_bytes()))
}

/// Asks about rdma_cm's device file, which has the kernel load `rdma_ucm` if it can.
pub fn load_rdma_cm() {
    let request = attribute(ATTR_CHARDEV_TYPE, *b"rdma_cm\0");
    // Opening the file shows whether it worked.
    let _ = super::get(NetlinkRDMA, NLDEV | CMD_GET_CHARDEV, &request);
}

/// What sysfs has in `hw_counters`, though only in the device's own network namespace.
pub(crate) fn counters(port: &PortName) -> io::Result<BTreeMap<String, u64>> {
    let number = attribute(ATTR_PORT_INDEX, u32::from(port.number).to_ne_bytes());
    let request = [device(&port.device)?, number].concat();
    let reply = super::get(NetlinkRDMA, NLDEV | CMD_STAT_GET, &request)?;
    let entries = Attributes(&reply).nested(ATTR_STAT_HWCOUNTERS).each(ATTR_STAT_HWCOUNTER_ENTRY);
    let parse = |entry: Attributes| {
        let name = entry.text(ATTR_STAT_HWCOUNTER_ENTRY_NAME)?;
        Some((name.into(), entry.u64(ATTR_STAT_HWCOUNTER_ENTRY_VALUE)?))
    };
    Ok(entries.filter_map(parse).collect())
}
