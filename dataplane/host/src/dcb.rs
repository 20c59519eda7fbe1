//! An interface's priority flow control (PFC) and its map of DSCPs, as `linux/dcbnl.h` has them.

use std::{collections::BTreeMap, io};

use netlink_packet_core::{DefaultNla, Emitable, NetlinkSerializable, NlasIterator};

use crate::rtnetlink;

const RTM_GETDCB: u16 = 78;
/// A `dcbmsg` with the command `DCB_CMD_IEEE_GET`.
const HEADER: [u8; 4] = [0, 21, 0, 0];
const ATTR_IFNAME: u16 = 1;
const ATTR_IEEE: u16 = 13;
const ATTR_IEEE_PFC: u16 = 2;
const ATTR_IEEE_APP_TABLE: u16 = 3;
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
        let name = DefaultNla::new(ATTR_IFNAME, [interface.as_bytes(), &[0]].concat());
        Self::parse(&rtnetlink::get(Request(name))?).ok_or(io::ErrorKind::Unsupported.into())
    }

    fn parse(payload: &[u8]) -> Option<Self> {
        let ieee = attribute(payload.get(HEADER.len()..)?, ATTR_IEEE)?;
        let enabled = *attribute(ieee, ATTR_IEEE_PFC)?.get(1)?;
        let table = NlasIterator::new(attribute(ieee, ATTR_IEEE_APP_TABLE).unwrap_or_default());
        let priorities = table.flatten().filter_map(|entry| match *entry.value() {
            [SELECTOR_DSCP, priority, a, b] => Some((u16::from_ne_bytes([a, b]), priority)),
            _ => None,
        });
        let lossless = (0..8).filter(|priority| enabled >> priority & 1 == 1).collect();
        Some(Self { lossless, priorities: priorities.collect() })
    }
}

fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let found = NlasIterator::new(attributes).flatten().find(|it| it.kind() == kind)?;
    let length = found.length().into();
    found.into_inner().get(4..length)
}

struct Request(DefaultNla);

impl NetlinkSerializable for Request {
    fn message_type(&self) -> u16 {
        RTM_GETDCB
    }

    fn buffer_len(&self) -> usize {
        HEADER.len() + self.0.buffer_len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        let (header, attribute) = buffer.split_at_mut(HEADER.len());
        header.copy_from_slice(&HEADER);
        self.0.emit(attribute);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nla(kind: u16, value: &[u8]) -> Vec<u8> {
        let attribute = DefaultNla::new(kind, value.into());
        let mut bytes = vec![0; attribute.buffer_len()];
        attribute.emit(&mut bytes);
        bytes
    }

    #[test]
    fn a_reply_gives_the_lossless_priorities_and_only_the_entries_for_dscps() {
        let entry = |selector, priority, protocol: u16| {
            nla(1, &[[selector, priority], protocol.to_ne_bytes()].concat())
        };
        let table = [entry(5, 3, 26), entry(1, 4, 0x8906), entry(5, 6, 48)].concat();
        let ieee = [nla(1, &[9; 59]), nla(2, &[8, 0b0100_1000, 0, 0]), nla(3, &table)].concat();
        let reply = [HEADER.into(), nla(1, b"eth10\0"), nla(13, &ieee)].concat();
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
