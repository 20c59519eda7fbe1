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

    /// A port's P_Key table. Each entry is read when it is taken, which can be a firmware command.
    pub fn pkeys(&self, port: &PortAttributes) -> impl Iterator<Item = Result<u16>> {
        (0..port.pkey_slots).map(move |index| {
            let mut key = 0;
            // SAFETY: the context is open, and `key` is a valid place for the result.
            check("ibv_query_pkey", unsafe {
                sys::ibv_query_pkey(self.raw(), port.number, index.into(), &raw mut key)
            })?;
            Ok(u16::from_be(key))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::header_check::HeaderCheck;

    #[test]
    fn constants_match_the_header() {
        let mut check = HeaderCheck::new(&["infiniband/verbs.h"]);
        check.value("IBV_LINK_LAYER_INFINIBAND", IBV_LINK_LAYER_INFINIBAND);
        check.value("IBV_LINK_LAYER_ETHERNET", IBV_LINK_LAYER_ETHERNET);
        check.value("IBV_QPF_GRH_REQUIRED", IBV_QPF_GRH_REQUIRED);
        check.run();
    }
}
