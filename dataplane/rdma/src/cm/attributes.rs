//! The queue-pair attributes that rdma_cm has agreed on, and the MTU, on which it does not agree.

use std::{ffi::c_int, mem, os::fd::AsRawFd};

use rdma_sys::{self as sys, ibv_qp_state as state};
use zerocopy::FromZeros;

use super::{CmId, abi};
use crate::{error::Result, verbs::Device};

/// The bytes of an Ethernet frame that the kernel sets aside for RoCE's headers.
const ROCE_HEADERS: c_int = 96;

/// Payload sizes, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mtus {
    /// What the client's request has. On RoCE, the kernel takes it from the client's interface alone.
    pub requested: u32,
    /// On RoCE, what this end's interface carries. A VLAN's can be less than its port's.
    pub interface: Option<u32>,
}

impl CmId {
    /// Fails until the id has a request or its answer. `device` must be the id's.
    pub fn mtus(&self, device: &Device) -> Result<Mtus> {
        let attributes = self.agreed(state::IBV_QPS_RTR)?;
        let path = attributes.ah_attr;
        // Only InfiniBand has LIDs.
        let interface = (path.dlid == 0)
            .then(|| device.interface_index(path.port_num, path.grh.sgid_index))
            .flatten()
            .and_then(|index| roce_mtu(interface_mtu(&self.id.channel.socket, index)?));
        Ok(Mtus {
            requested: 128 << attributes.path_mtu.min(sys::ibv_mtu::IBV_MTU_4096),
            interface,
        })
    }

    /// Lowers the MTU of the queue pairs that are connected from now on. The peer must do the same.
    pub fn limit_mtu(&self, bytes: u32) {
        self.id.state().mtu_limit = Some(bytes.clamp(256, 4096).ilog2() - 7);
    }

    /// Whether a request can still be answered. The kernel gives an id no events until it has been
    /// accepted, so asking is the only way to learn that its client has left.
    pub fn is_answerable(&self) -> bool {
        !self.agreed(state::IBV_QPS_INIT).is_err_and(|error| error.code() == Some(libc::EINVAL))
    }

    /// The attributes, and their mask, that take a queue pair to `qp_state`.
    pub(crate) fn queue_pair_attributes(
        &self,
        qp_state: state::Type,
    ) -> Result<(sys::ibv_qp_attr, c_int)> {
        let agreed = self.agreed(qp_state)?;
        let attributes = sys::ibv_qp_attr {
            qp_state,
            path_mtu: agreed.path_mtu.min(self.id.state().mtu_limit.unwrap_or(u32::MAX)),
            path_mig_state: agreed.path_mig_state,
            rq_psn: agreed.rq_psn,
            sq_psn: agreed.sq_psn,
            dest_qp_num: agreed.dest_qp_num,
            qp_access_flags: agreed.qp_access_flags,
            ah_attr: address_vector(agreed.ah_attr),
            alt_ah_attr: address_vector(agreed.alt_ah_attr),
            pkey_index: agreed.pkey_index,
            alt_pkey_index: agreed.alt_pkey_index,
            max_rd_atomic: agreed.max_rd_atomic,
            max_dest_rd_atomic: agreed.max_dest_rd_atomic,
            min_rnr_timer: agreed.min_rnr_timer,
            port_num: agreed.port_num,
            timeout: agreed.timeout,
            retry_cnt: agreed.retry_cnt,
            rnr_retry: agreed.rnr_retry,
            alt_port_num: agreed.alt_port_num,
            alt_timeout: agreed.alt_timeout,
            // SAFETY: the attributes are plain integers.
            ..unsafe { mem::zeroed() }
        };
        Ok((attributes, agreed.qp_attr_mask))
    }

    fn agreed(&self, qp_state: state::Type) -> Result<abi::PairAttributes> {
        let command = ("rdma_init_qp_attr", abi::INIT_QP_ATTR);
        self.id.query(command, qp_state, FromZeros::new_zeroed())
    }
}

fn address_vector(from: abi::AddressVector) -> sys::ibv_ah_attr {
    let abi::AddressVector {
        grh, dlid, sl, src_path_bits, static_rate, is_global, port_num, ..
    } = from;
    let abi::GlobalRoute { dgid, flow_label, sgid_index, hop_limit, traffic_class, .. } = grh;
    let dgid = sys::ibv_gid { raw: dgid };
    let grh = sys::ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class };
    sys::ibv_ah_attr { grh, dlid, sl, src_path_bits, static_rate, is_global, port_num }
}

/// Unlike a query of the port, it waits for neither firmware nor the kernel's network lock.
fn interface_mtu(socket: &impl AsRawFd, index: c_int) -> Option<c_int> {
    // SAFETY: the request is plain data, and both calls stay within it.
    unsafe {
        let mut request: libc::ifreq = mem::zeroed();
        request.ifr_ifru.ifru_ifindex = index;
        let found = libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFNAME as _, &raw mut request) == 0
            && libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &raw mut request) == 0;
        found.then_some(request.ifr_ifru.ifru_mtu)
    }
}

fn roce_mtu(interface_mtu: c_int) -> Option<u32> {
    let payload = u32::try_from(interface_mtu.saturating_sub(ROCE_HEADERS)).ok()?;
    (payload >= 256).then(|| 1 << payload.min(4096).ilog2())
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    #[test]
    fn an_interface_carries_the_largest_payload_that_leaves_room_for_the_headers() {
        let sizes = [68, 352, 1500, 4191, 4192, 9000].map(roce_mtu);
        assert_eq!(sizes, [None, Some(256), Some(1024), Some(2048), Some(4096), Some(4096)]);

        let socket = UnixDatagram::unbound().unwrap();
        let loopback = std::fs::read_to_string("/sys/class/net/lo/mtu").unwrap();
        assert_eq!(interface_mtu(&socket, 1), loopback.trim().parse().ok());
        assert_eq!(interface_mtu(&socket, c_int::MAX), None);
    }
}
