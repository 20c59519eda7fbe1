//! GID tables. rdma-sys lacks these calls, which are inline in the header.

use std::ffi::c_int;

use rdma_sys as sys;

use super::Device;
use crate::error::{Error, Result, check};

const IBV_GID_TYPE_IB: u32 = 0;
const IBV_GID_TYPE_ROCE_V1: u32 = 1;
const IBV_GID_TYPE_ROCE_V2: u32 = 2;

/// How many entries to make room for: first what most devices have, then the most that can be asked
/// for. The kernel takes the room's length in 16 bits, and libibverbs refuses a larger one.
const TABLE_SIZES: [usize; 2] = [64, u16::MAX as usize / size_of::<RawEntry>()];

#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
struct RawEntry {
    gid: [u8; 16],
    gid_index: u32,
    port_num: u32,
    gid_type: u32,
    ndev_ifindex: u32,
}

unsafe extern "C" {
    fn _ibv_query_gid_ex(
        context: *mut sys::ibv_context,
        port: u32,
        index: u32,
        entry: *mut RawEntry,
        flags: u32,
        entry_size: usize,
    ) -> c_int;

    fn _ibv_query_gid_table(
        context: *mut sys::ibv_context,
        entries: *mut RawEntry,
        max_entries: usize,
        flags: u32,
        entry_size: usize,
    ) -> isize;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidKind {
    InfiniBand,
    RoceV1,
    RoceV2,
}

/// One of a port's addresses. The kernel gives its index to another once it has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    pub gid: [u8; 16],
    pub kind: GidKind,
    pub index: u8,
}

impl RawEntry {
    /// `None` for an entry that no address handle can use.
    fn read(&self) -> Option<GidEntry> {
        let kind = match self.gid_type {
            IBV_GID_TYPE_IB => GidKind::InfiniBand,
            IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
            IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
            _ => return None,
        };
        Some(GidEntry { gid: self.gid, kind, index: self.gid_index.try_into().ok()? })
    }
}

impl Device {
    /// A port's GID table, without its empty entries.
    pub fn gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        let mut code = 0;
        for size in TABLE_SIZES {
            let mut entries = vec![RawEntry::default(); size];
            // SAFETY: the context is open, and there is room for `size` entries.
            let count = unsafe {
                _ibv_query_gid_table(
                    self.raw(),
                    entries.as_mut_ptr(),
                    size,
                    0,
                    size_of::<RawEntry>(),
                )
            };
            if let Ok(count) = usize::try_from(count) {
                let own = entries.iter().take(count).filter(|entry| entry.port_num == port.into());
                return Ok(own.filter_map(RawEntry::read).collect());
            }
            code = -count as c_int;
        }
        Err(Error::from_code("ibv_query_gid_table", code))
    }

    /// The current entry of a port's GID table at this index. `None` if it is empty.
    pub(super) fn gid(&self, port: u8, index: u8) -> Result<Option<GidEntry>> {
        Ok(self.raw_gid(port, index)?.and_then(|entry| entry.read()))
    }

    /// The network interface that a RoCE GID belongs to.
    pub(crate) fn interface_index(&self, port: u8, gid_index: u8) -> Option<c_int> {
        self.raw_gid(port, gid_index).ok()??.ndev_ifindex.try_into().ok()
    }

    fn raw_gid(&self, port: u8, index: u8) -> Result<Option<RawEntry>> {
        let (mut entry, size) = (RawEntry::default(), size_of::<RawEntry>());
        // SAFETY: the context is open, and `entry` is a valid place for the result.
        match unsafe {
            _ibv_query_gid_ex(self.raw(), port.into(), index.into(), &raw mut entry, 0, size)
        } {
            libc::ENODATA => Ok(None),
            status => check("ibv_query_gid_ex", status).map(|()| Some(entry)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::header_check::{HeaderCheck, c_types, layout};

    c_types!(RawEntry => "struct ibv_gid_entry", sys::ibv_context => "struct ibv_context");

    #[test]
    fn declarations_match_the_header() {
        let mut check = HeaderCheck::new(&["infiniband/verbs.h"]);
        check.value("IBV_GID_TYPE_IB", IBV_GID_TYPE_IB);
        check.value("IBV_GID_TYPE_ROCE_V1", IBV_GID_TYPE_ROCE_V1);
        check.value("IBV_GID_TYPE_ROCE_V2", IBV_GID_TYPE_ROCE_V2);
        layout!(check, RawEntry { gid, gid_index, port_num, gid_type, ndev_ifindex });
        check.function(
            "_ibv_query_gid_ex",
            _ibv_query_gid_ex as unsafe extern "C" fn(_, _, _, _, _, _) -> _,
        );
        check.function(
            "_ibv_query_gid_table",
            _ibv_query_gid_table as unsafe extern "C" fn(_, _, _, _, _) -> _,
        );
        check.run();
    }
}
