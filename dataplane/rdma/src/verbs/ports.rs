use rdma_sys as sys;

use super::{Device, device::with_devices, name_of};
use crate::error::{Result, check};

const IBV_LINK_LAYER_INFINIBAND: u8 = 1;
const IBV_LINK_LAYER_ETHERNET: u8 = 2;
const IBV_QPF_GRH_REQUIRED: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkLayer {
    InfiniBand,
    Ethernet,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortAttributes {
    pub device: String,
    pub number: u8,
    pub link_layer: Option<LinkLayer>,
    pub active: bool,
    pub mtu: u32,
    /// Every address needs a global route, as on a virtual function that shares its LID.
    pub needs_global_route: bool,
    /// Its LID mask control: it has 2^`lmc` LIDs.
    pub lmc: u8,
    pkey_slots: u16,
}

/// One of a port's P_Keys, and its place in the port's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PKeyEntry {
    pub key: u16,
    pub index: u16,
}

/// The ports of the devices that are wanted and can be opened. Fails only if some are wanted and
/// none can be. `is_wanted` gets a device's name, and those of all that libibverbs offers.
pub fn ports(is_wanted: impl Fn(&str, &[String]) -> bool) -> Result<Vec<PortAttributes>> {
    with_devices(|devices| {
        // SAFETY: the devices are valid within this closure.
        let names: Vec<_> = devices.iter().map(|&device| unsafe { name_of(device) }).collect();
        let (mut ports, mut failure) = (Vec::new(), None);
        for (&device, _) in devices.iter().zip(&names).filter(|(_, name)| is_wanted(name, &names)) {
            // SAFETY: the devices are valid within this closure.
            match unsafe { Device::open(device) } {
                Ok(device) => {
                    ports.extend(
                        (1..=device.attributes.phys_port_cnt)
                            .filter_map(|number| device.port(number).ok()),
                    );
                }
                Err(error) => failure = Some(error),
            }
        }
        failure.filter(|_| ports.is_empty()).map_or(Ok(ports), Err)
    })
}

impl Device {
    /// It can wait for the device's firmware, or for the kernel's network lock.
    pub fn port(&self, number: u8) -> Result<PortAttributes> {
        // SAFETY: the attributes are plain integers. They start as zeros because this call leaves the
        // newer ones unfilled.
        let attributes = unsafe {
            let mut attributes: sys::ibv_port_attr = std::mem::zeroed();
            check(
                "ibv_query_port",
                sys::___ibv_query_port(self.raw(), number, &raw mut attributes),
            )?;
            attributes
        };
        Ok(PortAttributes {
            device: self.name().to_owned(),
            number,
            link_layer: match attributes.link_layer {
                IBV_LINK_LAYER_INFINIBAND => Some(LinkLayer::InfiniBand),
                IBV_LINK_LAYER_ETHERNET => Some(LinkLayer::Ethernet),
                _ => None,
            },
            active: attributes.state == sys::ibv_port_state::IBV_PORT_ACTIVE,
            mtu: match attributes.active_mtu {
                code @ sys::ibv_mtu::IBV_MTU_256..=sys::ibv_mtu::IBV_MTU_4096 => 128 << code,
                _ => 0,
            },
            needs_global_route: attributes.flags & IBV_QPF_GRH_REQUIRED != 0,
            lmc: attributes.lmc,
            pkey_slots: attributes.pkey_tbl_len,
        })
    }

    /// The first entry of a port's P_Key table that names a partition.
    pub fn first_pkey(&self, port: &PortAttributes) -> Result<Option<PKeyEntry>> {
        first_valid((0..port.pkey_slots).map(|index| {
            let mut key = 0;
            // SAFETY: the context is open, and `key` is a valid place for the result.
            check("ibv_query_pkey", unsafe {
                sys::ibv_query_pkey(self.raw(), port.number, index.into(), &raw mut key)
            })?;
            Ok(PKeyEntry { key: u16::from_be(key), index })
        }))
    }
}

/// An empty entry is zero apart from its membership bit, and can be anywhere in the table.
fn first_valid(mut table: impl Iterator<Item = Result<PKeyEntry>>) -> Result<Option<PKeyEntry>> {
    table.find(|entry| !entry.as_ref().is_ok_and(|entry| entry.key & 0x7fff == 0)).transpose()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::header_check::HeaderCheck;

    #[test]
    fn empty_entries_of_a_pkey_table_are_passed_over() {
        let first = |keys: &[u16]| {
            first_valid((0..).zip(keys).map(|(index, &key)| Ok(PKeyEntry { key, index }))).unwrap()
        };
        assert_eq!(first(&[0, 0x8000, 0x8123, 0xffff]), Some(PKeyEntry { key: 0x8123, index: 2 }));
        assert_eq!(first(&[0, 0x8000]), None);
    }

    #[test]
    fn constants_match_the_header() {
        let mut check = HeaderCheck::new(&["infiniband/verbs.h"]);
        check.value("IBV_LINK_LAYER_INFINIBAND", IBV_LINK_LAYER_INFINIBAND);
        check.value("IBV_LINK_LAYER_ETHERNET", IBV_LINK_LAYER_ETHERNET);
        check.value("IBV_QPF_GRH_REQUIRED", IBV_QPF_GRH_REQUIRED);
        check.run();
    }
}
