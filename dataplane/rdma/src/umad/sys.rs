//! The parts of `infiniband/umad.h` that weft uses. rdma-sys does not bind them.

use std::ffi::{c_char, c_int, c_long, c_uint, c_void};

pub(super) const UMAD_CA_NAME_LEN: usize = 20;
pub(super) const UMAD_CA_MAX_PORTS: usize = 10;

/// `qpn`, `qkey`, `lid` and `flow_label` are big-endian.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct MadAddr {
    pub qpn: u32,
    pub qkey: u32,
    pub lid: u16,
    pub sl: u8,
    pub path_bits: u8,
    pub grh_present: u8,
    pub gid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub gid: [u8; 16],
    pub flow_label: u32,
    pub pkey_index: u16,
    pub reserved: [u8; 6],
}

/// What precedes each MAD on the descriptor.
#[repr(C)]
#[derive(Default)]
pub(super) struct UserMad {
    pub agent_id: u32,
    pub status: u32,
    pub timeout_ms: u32,
    pub retries: u32,
    pub length: u32,
    pub addr: MadAddr,
}

/// `capmask`, `gid_prefix` and `port_guid` are big-endian.
#[repr(C)]
pub(super) struct Port {
    pub ca_name: [u8; UMAD_CA_NAME_LEN],
    pub portnum: c_int,
    pub base_lid: c_uint,
    pub lmc: c_uint,
    pub sm_lid: c_uint,
    pub sm_sl: c_uint,
    pub state: c_uint,
    pub phys_state: c_uint,
    pub rate: c_uint,
    pub capmask: u32,
    pub gid_prefix: u64,
    pub port_guid: u64,
    pub pkeys_size: c_uint,
    pub pkeys: *mut u16,
    pub link_layer: [u8; UMAD_CA_NAME_LEN],
}

#[repr(C)]
pub(super) struct Ca {
    pub ca_name: [u8; UMAD_CA_NAME_LEN],
    pub node_type: c_uint,
    pub numports: c_int,
    pub fw_ver: [u8; 20],
    pub ca_type: [u8; 40],
    pub hw_ver: [u8; 20],
    pub node_guid: u64,
    pub system_guid: u64,
    pub ports: [*mut Port; UMAD_CA_MAX_PORTS],
}

#[repr(C)]
pub(super) struct DeviceNode {
    pub next: *mut DeviceNode,
    pub ca_name: *const c_char,
}

#[link(name = "ibumad")]
unsafe extern "C" {
    pub(super) safe fn umad_init() -> c_int;
    pub(super) safe fn umad_size() -> usize;
    pub(super) safe fn umad_get_ca_device_list() -> *mut DeviceNode;
    pub(super) fn umad_free_ca_device_list(head: *mut DeviceNode);
    pub(super) fn umad_get_ca(ca_name: *const c_char, ca: *mut Ca) -> c_int;
    pub(super) fn umad_release_ca(ca: *mut Ca) -> c_int;
    pub(super) fn umad_open_port(ca_name: *const c_char, portnum: c_int) -> c_int;
    pub(super) fn umad_close_port(portid: c_int) -> c_int;
    pub(super) fn umad_register(
        portid: c_int,
        mgmt_class: c_int,
        mgmt_version: c_int,
        rmpp_version: u8,
        method_mask: *mut c_long,
    ) -> c_int;
    pub(super) fn umad_unregister(portid: c_int, agentid: c_int) -> c_int;
    pub(super) fn umad_send(
        portid: c_int,
        agentid: c_int,
        umad: *mut c_void,
        length: c_int,
        timeout_ms: c_int,
        retries: c_int,
    ) -> c_int;
    pub(super) fn umad_recv(
        portid: c_int,
        umad: *mut c_void,
        length: *mut c_int,
        timeout_ms: c_int,
    ) -> c_int;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::header_check::{HeaderCheck, c_types, layout};

    c_types! {
        MadAddr => "ib_mad_addr_t", UserMad => "ib_user_mad_t", Port => "umad_port_t",
        Ca => "umad_ca_t", DeviceNode => "struct umad_device_node",
    }

    #[test]
    #[rustfmt::skip]
    fn declarations_match_the_c_headers() {
        let mut check = HeaderCheck::new(&["infiniband/umad.h", "infiniband/umad_types.h"]);
        check.value("UMAD_CA_NAME_LEN", UMAD_CA_NAME_LEN);
        check.value("UMAD_CA_MAX_PORTS", UMAD_CA_MAX_PORTS);
        check.value("sizeof(struct umad_packet)", crate::umad::MAD_SIZE);
        check.value("offsetof(ib_user_mad_t, data)", size_of::<UserMad>());

        layout!(check, MadAddr {
            qpn, qkey, lid, sl, path_bits, grh_present, gid_index, hop_limit, traffic_class, gid,
            flow_label, pkey_index, reserved,
        });
        layout!(check, UserMad { agent_id, status, timeout_ms, retries, length, addr });
        layout!(check, Port {
            ca_name, portnum, base_lid, lmc, sm_lid, sm_sl, state, phys_state, rate, capmask,
            gid_prefix, port_guid, pkeys_size, pkeys, link_layer,
        });
        layout!(check, Ca {
            ca_name, node_type, numports, fw_ver, ca_type, hw_ver, node_guid, system_guid, ports,
        });
        layout!(check, DeviceNode { next, ca_name });

        check.function("umad_init", umad_init as unsafe extern "C" fn() -> _);
        check.function("umad_size", umad_size as unsafe extern "C" fn() -> _);
        check.function("umad_get_ca_device_list", umad_get_ca_device_list as unsafe extern "C" fn() -> _);
        check.function("umad_free_ca_device_list", umad_free_ca_device_list as unsafe extern "C" fn(_) -> _);
        check.function("umad_get_ca", umad_get_ca as unsafe extern "C" fn(_, _) -> _);
        check.function("umad_release_ca", umad_release_ca as unsafe extern "C" fn(_) -> _);
        check.function("umad_open_port", umad_open_port as unsafe extern "C" fn(_, _) -> _);
        check.function("umad_close_port", umad_close_port as unsafe extern "C" fn(_) -> _);
        check.function("umad_register", umad_register as unsafe extern "C" fn(_, _, _, _, _) -> _);
        check.function("umad_unregister", umad_unregister as unsafe extern "C" fn(_, _) -> _);
        check.function("umad_send", umad_send as unsafe extern "C" fn(_, _, _, _, _, _) -> _);
        check.function("umad_recv", umad_recv as unsafe extern "C" fn(_, _, _, _) -> _);
        check.run();
    }
}
