use std::{ffi::CStr, mem, slice};

use super::sys;

/// A port's logical state (IBA volume 1, PortInfo:PortState).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortState {
    /// There is no link.
    Down,
    /// The link is up, and no subnet manager has finished configuring it.
    Initializing,
    /// It carries traffic.
    Active,
}

/// What libibumad knows of a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortInfo {
    pub device: String,
    pub number: u8,
    /// False for RoCE.
    pub infiniband: bool,
    pub state: PortState,
    pub lid: u16,
    /// Its LID mask control: it has 2^`lmc` LIDs.
    pub lmc: u8,
    /// The GID at index 0.
    pub gid: [u8; 16],
    pub sm_lid: u16,
    pub sm_sl: u8,
    /// The P_Key table, in its order.
    pub pkeys: Vec<u16>,
}

/// Reads every port of the wanted devices from sysfs. A device that goes meanwhile is left out.
pub fn ports(is_wanted: impl Fn(&str) -> bool) -> Vec<PortInfo> {
    let mut found = Vec::new();
    let head = sys::umad_get_ca_device_list();
    let mut next = head;
    // SAFETY: each link is null or a node of the list, which lives until it is freed below.
    while let Some(node) = unsafe { next.as_ref() } {
        // SAFETY: a node's name is a C string that lives as long as the node.
        let name = unsafe { CStr::from_ptr(node.ca_name) };
        if is_wanted(&name.to_string_lossy()) {
            read_device(name, &mut found);
        }
        next = node.next;
    }
    // SAFETY: the list is ours, nothing borrows from it now, and a null list is allowed.
    unsafe { sys::umad_free_ca_device_list(head) };
    found
}

fn read_device(name: &CStr, found: &mut Vec<PortInfo>) {
    // SAFETY: `Ca` holds only integers and raw pointers, for which zero is a value.
    let mut ca: sys::Ca = unsafe { mem::zeroed() };
    // SAFETY: `name` is a C string and `ca` is writable. A failure leaves nothing to release.
    if unsafe { sys::umad_get_ca(name.as_ptr(), &mut ca) } < 0 {
        return;
    }
    // The table is indexed by port number, and only a switch has a port 0.
    for (number, port) in (0..).zip(ca.ports).skip(1) {
        // SAFETY: each entry is null or a port that lives until `ca` is released below.
        let Some(port) = (unsafe { port.as_ref() }) else { continue };
        let pkeys = if port.pkeys.is_null() {
            &[]
        } else {
            // SAFETY: the port owns a table of `pkeys_size` entries.
            unsafe { slice::from_raw_parts(port.pkeys, port.pkeys_size as usize) }
        };
        let link_layer = CStr::from_bytes_until_nul(&port.link_layer).unwrap_or_default();
        let gid = u128::from(u64::from_be(port.gid_prefix)) << 64
            | u128::from(u64::from_be(port.port_guid));
        found.push(PortInfo {
            device: name.to_string_lossy().into_owned(),
            number,
            // libibumad says "IB" where sysfs says nothing.
            infiniband: matches!(link_layer.to_bytes(), b"InfiniBand" | b"IB"),
            state: match port.state {
                2 | 3 => PortState::Initializing,
                4 | 5 => PortState::Active,
                _ => PortState::Down,
            },
            lid: port.base_lid as u16,
            lmc: port.lmc as u8,
            gid: gid.to_be_bytes(),
            sm_lid: port.sm_lid as u16,
            sm_sl: port.sm_sl as u8,
            pkeys: pkeys.to_vec(),
        });
    }
    // SAFETY: `umad_get_ca` filled `ca`, and nothing borrows from it now.
    unsafe { sys::umad_release_ca(&mut ca) };
}
