use std::{mem, ptr::NonNull, sync::Arc};

use rdma_sys as sys;

use super::{GidEntry, ProtectionDomain};
use crate::error::{Error, Result, created};

/// How datagrams reach one port. RoCE uses only `port` and `global`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AddressAttributes {
    /// The local port's number.
    pub port: u8,
    pub lid: u16,
    /// Which of the local port's LIDs is the source.
    pub path_bits: u8,
    pub service_level: u8,
    /// As a path record encodes it, or 0 for the port's own.
    pub rate_code: u8,
    pub global: Option<GlobalRoute>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GlobalRoute {
    pub source: GidEntry,
    pub destination: [u8; 16],
    pub flow_label: u32,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

/// A resolved address. Each send that uses it holds it until the device is done.
pub struct AddressHandle {
    raw: NonNull<sys::ibv_ah>,
    pub(super) domain: Arc<ProtectionDomain>,
}

// SAFETY: a handle is not tied to the thread that made it.
unsafe impl Send for AddressHandle {}

impl AddressHandle {
    /// On RoCE it waits for the neighbour's link address: for a second, if nobody answers.
    /// It fails with EADDRNOTAVAIL if the source GID is no longer at its index.
    pub fn new(domain: &Arc<ProtectionDomain>, address: &AddressAttributes) -> Result<Self> {
        // SAFETY: the attributes are plain integers.
        let mut attributes: sys::ibv_ah_attr = unsafe { mem::zeroed() };
        (attributes.port_num, attributes.dlid) = (address.port, address.lid);
        (attributes.sl, attributes.static_rate) = (address.service_level, address.rate_code);
        attributes.src_path_bits = address.path_bits;
        if let Some(route) = address.global {
            if domain.device.gid(address.port, route.source.index)? != Some(route.source) {
                return Err(Error::from_code("ibv_create_ah", libc::EADDRNOTAVAIL));
            }
            attributes.is_global = 1;
            attributes.grh = sys::ibv_global_route {
                dgid: sys::ibv_gid { raw: route.destination },
                flow_label: route.flow_label,
                sgid_index: route.source.index,
                hop_limit: route.hop_limit,
                traffic_class: route.traffic_class,
            };
        }
        // SAFETY: the domain is alive, and the attributes are valid.
        let raw = unsafe { sys::ibv_create_ah(domain.raw(), &raw mut attributes) };
        Ok(Self { raw: created("ibv_create_ah", raw)?, domain: domain.clone() })
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_ah {
        self.raw.as_ptr()
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: every posted send holds its handle, so none is left.
        self.domain.device.dispose(self.raw, |raw| _ = unsafe { sys::ibv_destroy_ah(raw) });
    }
}
