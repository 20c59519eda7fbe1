//! An interface's priority flow control (PFC) and its map of DSCPs, as `linux/dcbnl.h` has them.

use std::{collections::BTreeMap, io};

use nix::sys::socket::SockProtocol::NetlinkRoute;

use super::{Attributes, attribute};

const RTM_GETDCB: u16 = 78;
/// A `dcbmsg` with the command `DCB_CMD_IEEE_GET`.
const HEADER: [u8; 4] = [0, 21, 0, 0];
const ATTR_IFNAME: u16 = 1;
const ATTR_IEEE: u16 = 13;
const ATTR_IEEE_PFC: u16 = 2;
const ATTR_IEEE_APP_TABLE: u16 = 3;
const ATTR_IEEE_APP: u16 = 1;
const SELECTOR_DSCP: u8 = 5;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Dcb {
    /// The priorities that have PFC.
    pub lossless: Vec<u8>,
    /// The priority of each DSCP. It is empty if the adapter goes by the VLAN tag instead.
    pub priorities: BTreeMap<u16, u8>,
}

impl Dcb {
    /// It needs no privilege, and fails if the kernel or the driver lacks DCB.
    pub fn read(interface: &str) -> io::Result<Self> {
        let name = attribute(ATTR_IFNAME, [interface.as_bytes(), &[0]].concat());
        let reply = super::get(NetlinkRoute, RTM_GETDCB, &[&HEADER, &name[..]].concat())?;
        Self::parse(&reply).ok_or(io::ErrorKind::Unsupported.into())
    }

    fn parse(payload: &[u8]) -> Option<Self> {
        let ieee = Attributes(payload.get(HEADER.len()..)?).nested(ATTR_IEEE);
        let enabled = *ieee.nested(ATTR_IEEE_PFC).0.get(1)?;
        let table = ieee.nested(ATTR_IEEE_APP_TABLE).each(ATTR_IEEE_APP);
        let priorities = table.filter_map(|entry| match *entry.0 {
            [SELECTOR_DSCP, priority, a, b] => Some((u16::from_ne_bytes([a, b]), priority)),
            _ => None,
        });
        let lossless = (0..8).filter(|priority| enabled >> priority & 1 == 1).collect();
        Some(Self { lossless, priorities: priorities.collect() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_gives_the_lossless_priorities_and_only_the_entries_for_dscps() {
        let entry = |selector, priority, protocol: u16| {
            attribute(1, [[selector, priority], protocol.to_ne_bytes()].concat())
        };
        let table = [entry(5, 3, 26), entry(1, 4, 0x8906), entry(5, 6, 48)].concat();
        let ieee =
            [attribute(1, [9; 59]), attribute(2, [8, 0b0100_1000, 0, 0]), attribute(3, table)]
                .concat();
        let reply = [HEADER.into(), attribute(1, *b"eth10\0"), attribute(13, ieee)].concat();
        let expected = Dcb { lossless: vec![3, 6], priorities: [(26, 3), (48, 6)].into() };
        assert_eq!(Dcb::parse(&reply), Some(expected));
        assert!((0..reply.len()).all(|length| Dcb::parse(&reply[..length]).is_none()));
    }

    #[test]
    fn an_interface_without_dcb_gives_the_kernels_refusal() {
        let refusal = Dcb::read("lo").unwrap_err();
        assert_eq!(refusal.raw_os_error(), Some(nix::libc::EOPNOTSUPP));
    }
}
