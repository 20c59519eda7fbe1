//! The commands of `/dev/infiniband/rdma_cm`, as `<rdma/rdma_user_cm.h>` declares them. Each is one
//! write, and the kernel puts any answer at the address that the command gives.

use std::{
    ffi::c_int,
    fs::File,
    net::{SocketAddr, SocketAddrV4, SocketAddrV6},
    os::fd::AsRawFd,
};

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::error::{Error, Result};

/// Declares the constants, and lists them for the test against the header.
macro_rules! constants {
    ($($name:ident = $value:literal in $c:literal,)+) => {
        $(pub(super) const $name: u32 = $value;)+
        #[cfg(test)]
        const CONSTANTS: &[(&str, u32)] = &[$(($c, $name)),+];
    };
}

constants! {
    CREATE_ID = 0 in "RDMA_USER_CM_CMD_CREATE_ID",
    DESTROY_ID = 1 in "RDMA_USER_CM_CMD_DESTROY_ID",
    BIND_IP = 2 in "RDMA_USER_CM_CMD_BIND_IP",
    RESOLVE_IP = 3 in "RDMA_USER_CM_CMD_RESOLVE_IP",
    RESOLVE_ROUTE = 4 in "RDMA_USER_CM_CMD_RESOLVE_ROUTE",
    QUERY_ROUTE = 5 in "RDMA_USER_CM_CMD_QUERY_ROUTE",
    CONNECT = 6 in "RDMA_USER_CM_CMD_CONNECT",
    LISTEN = 7 in "RDMA_USER_CM_CMD_LISTEN",
    ACCEPT = 8 in "RDMA_USER_CM_CMD_ACCEPT",
    REJECT = 9 in "RDMA_USER_CM_CMD_REJECT",
    DISCONNECT = 10 in "RDMA_USER_CM_CMD_DISCONNECT",
    INIT_QP_ATTR = 11 in "RDMA_USER_CM_CMD_INIT_QP_ATTR",
    GET_EVENT = 12 in "RDMA_USER_CM_CMD_GET_EVENT",
    SET_OPTION = 14 in "RDMA_USER_CM_CMD_SET_OPTION",
    NOTIFY = 15 in "RDMA_USER_CM_CMD_NOTIFY",
    PORT_SPACE_TCP = 0x106 in "RDMA_PS_TCP",
    OPTION_ID = 0 in "RDMA_OPTION_ID",
    OPTION_ID_TOS = 0 in "RDMA_OPTION_ID_TOS",
    OPTION_ID_AFONLY = 2 in "RDMA_OPTION_ID_AFONLY",
    OPTION_IB = 1 in "RDMA_OPTION_IB",
    OPTION_IB_PATH = 1 in "RDMA_OPTION_IB_PATH",
    // What the kernel requires of a path that it is given.
    PATH_FLAGS = 0x2b in "IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL",
}

/// Declares the structs, and their test against the header. A field after `..` has no name in C,
/// or is not read.
macro_rules! structs {
    ($($name:ident = $c:literal { $($field:ident: $kind:ty),* $(, ..$rest:ident: $size:ty)? })+) => {
        $(
            #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
            #[repr(C)]
            pub(super) struct $name { $(pub(super) $field: $kind,)* $(pub(super) $rest: $size)? }
        )+

        #[test]
        fn declarations_match_the_header() {
            use crate::header_check::{HeaderCheck, layout};
            let mut check = HeaderCheck::new(&["rdma/rdma_user_cm.h"]);
            CONSTANTS.iter().for_each(|(name, value)| check.value(name, value));
            $(layout!(check, $name { $($field),* });)+
            check.run();
        }

        #[cfg(test)]
        crate::header_check::c_types!($($name => $c),+);
    };
}

structs! {
    Header = "struct rdma_ucm_cmd_hdr" { cmd: u32, ..lengths: [u16; 2] }
    Address = "struct sockaddr_in6" {
        sin6_family: u16, sin6_port: [u8; 2], sin6_flowinfo: [u8; 4], sin6_addr: [u8; 16],
        sin6_scope_id: u32
    }
    CreateId = "struct rdma_ucm_create_id" {
        uid: u64, response: u64, ps: u16, qp_type: u8, reserved: [u8; 5]
    }
    // Also the layout of DESTROY_ID, QUERY_ROUTE and INIT_QP_ATTR.
    Query = "struct rdma_ucm_query" { response: u64, id: u32, option: u32 }
    Bind = "struct rdma_ucm_bind_ip" { response: u64, addr: Address, id: u32 }
    Resolve = "struct rdma_ucm_resolve_ip" {
        src_addr: Address, dst_addr: Address, id: u32, timeout_ms: u32
    }
    Path = "struct ib_user_path_rec" {
        dgid: [u8; 16], sgid: [u8; 16], dlid: u16, slid: u16, raw_traffic: u32, flow_label: u32,
        reversible: u32, mtu: u32, pkey: [u8; 2], ..rest: [u8; 10]
    }
    PathData = "struct ib_path_rec_data" { flags: u32, reserved: u32, path_rec: [u8; 64] }
    Route = "struct rdma_ucm_query_route_resp" {
        node_guid: u64, ib_route: [Path; 2], src_addr: Address, dst_addr: Address, num_paths: u32,
        port_num: u8, reserved: [u8; 3], ibdev_index: u32, reserved1: u32
    }
    Parameters = "struct rdma_ucm_conn_param" {
        qp_num: u32, qkey: u32, private_data: [u8; 256], private_data_len: u8, srq: u8,
        responder_resources: u8, initiator_depth: u8, flow_control: u8, retry_count: u8,
        rnr_retry_count: u8, valid: u8
    }
    Connect = "struct rdma_ucm_connect" { conn_param: Parameters, id: u32, ..rest: [u32; 3] }
    Accept = "struct rdma_ucm_accept" {
        uid: u64, conn_param: Parameters, id: u32, ..rest: [u32; 3]
    }
    Reject = "struct rdma_ucm_reject" {
        id: u32, private_data_len: u8, reason: u8, reserved: [u8; 2], private_data: [u8; 256]
    }
    SetOption = "struct rdma_ucm_set_option" {
        optval: u64, id: u32, level: u32, optname: u32, optlen: u32
    }
    EventParameters = "__typeof__(((struct rdma_ucm_event_resp *)0)->param)" {
        conn: Parameters, ..rest: [u32; 8]
    }
    Event = "struct rdma_ucm_event_resp" {
        uid: u64, id: u32, event: u32, status: i32, param: EventParameters, ..rest: [u32; 3]
    }
    GlobalRoute = "struct ib_uverbs_global_route" {
        dgid: [u8; 16], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8,
        reserved: u8
    }
    AddressVector = "struct ib_uverbs_ah_attr" {
        grh: GlobalRoute, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8,
        port_num: u8, reserved: u8
    }
    PairAttributes = "struct ib_uverbs_qp_attr" {
        qp_attr_mask: c_int, qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32,
        qkey: u32, rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32,
        ah_attr: AddressVector, alt_ah_attr: AddressVector, max_send_wr: u32, max_recv_wr: u32,
        max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32, pkey_index: u16,
        alt_pkey_index: u16, en_sqd_async_notify: u8, sq_draining: u8, max_rd_atomic: u8,
        max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8,
        rnr_retry: u8, alt_port_num: u8, alt_timeout: u8, reserved: [u8; 5]
    }
}

#[repr(C)]
struct Message<T> {
    header: Header,
    body: T,
}

/// Gives a command that has no answer.
pub(super) fn tell<T: IntoBytes>(
    file: &File,
    (call, command): (&'static str, u32),
    body: T,
) -> Result<()> {
    ask(file, (call, command), (), |_| body)
}

/// Gives a command. `body` gets the address for its answer. An older kernel may leave the end of
/// `answer` as it is.
pub(super) fn ask<T: IntoBytes, A: FromBytes>(
    file: &File,
    (call, cmd): (&'static str, u32),
    mut answer: A,
    body: impl FnOnce(u64) -> T,
) -> Result<A> {
    const { assert!(size_of::<Message<T>>() == size_of::<Header>() + size_of::<T>()) };
    let header = Header { cmd, lengths: [size_of::<T>() as u16, size_of::<A>() as u16] };
    let message = Message { header, body: body((&raw mut answer).expose_provenance() as u64) };
    // SAFETY: the message has no padding. The kernel writes only to `answer`, within the length
    // that the header gives, and any bytes are a valid answer.
    match unsafe {
        libc::write(file.as_raw_fd(), (&raw const message).cast(), size_of_val(&message))
    } {
        0.. => Ok(answer),
        _ => Err(Error::last(call)),
    }
}

/// Private data and its length. The kernel's own limit is far lower, so the cut hides no error.
pub(super) fn private_data(bytes: &[u8]) -> ([u8; 256], u8) {
    let (mut field, len) = ([0; 256], bytes.len().min(u8::MAX.into()));
    field[..len].copy_from_slice(&bytes[..len]);
    (field, len as u8)
}

/// An IPv4 address lies where `sockaddr_in` has it.
impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        let mut raw = Self { sin6_port: address.port().to_be_bytes(), ..Self::new_zeroed() };
        match address {
            SocketAddr::V4(v4) => {
                (raw.sin6_family, raw.sin6_flowinfo) = (libc::AF_INET as u16, v4.ip().octets());
            }
            SocketAddr::V6(v6) => {
                (raw.sin6_family, raw.sin6_addr) = (libc::AF_INET6 as u16, v6.ip().octets());
                raw.sin6_scope_id = v6.scope_id();
            }
        }
        raw
    }
}

impl Address {
    pub(super) fn read(self) -> Option<SocketAddr> {
        let port = u16::from_be_bytes(self.sin6_port);
        match c_int::from(self.sin6_family) {
            libc::AF_INET => Some(SocketAddrV4::new(self.sin6_flowinfo.into(), port).into()),
            libc::AF_INET6 => {
                Some(SocketAddrV6::new(self.sin6_addr.into(), port, 0, self.sin6_scope_id).into())
            }
            _ => None,
        }
    }
}
