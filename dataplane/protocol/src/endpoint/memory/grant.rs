//! Grants: which peers may do what to a region.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc};

use super::{
    Region,
    wire::{Access, AccessKind},
};

/// What peers may do to a region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rights {
    /// Get.
    pub read: bool,
    /// Put.
    pub write: bool,
    /// Atomics, with which a peer can both read and change any word.
    pub atomic: bool,
}

impl Rights {
    /// Nothing. Granting this revokes.
    pub const NONE: Self = Self { read: false, write: false, atomic: false };
    /// Get alone.
    pub const READ: Self = Self { read: true, ..Self::NONE };
    /// Put alone.
    pub const WRITE: Self = Self { write: true, ..Self::NONE };
    /// Get, put and atomics.
    pub const ALL: Self = Self { read: true, write: true, atomic: true };
}

/// A peer's region, as this connection sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RemoteRegionInfo {
    /// Its length in bytes.
    pub len: u64,
    /// What this connection may do to it.
    pub rights: Rights,
    /// Whether this connection reaches it through the device, or the CPU, that serves its atomics.
    pub serves_atomics: bool,
}

impl RemoteRegionInfo {
    pub(super) fn check(&self, access: Access) -> Result<(), Denial> {
        let Access { kind, offset, len } = access;
        let (has_right, offset, len) = match kind {
            AccessKind::Describe => return Ok(()),
            AccessKind::Put => (self.rights.write, offset, len),
            AccessKind::Get => (self.rights.read, offset, len),
            AccessKind::Atomic(..) if !self.rights.atomic => return Err(Denial::NoRight),
            AccessKind::Atomic(..) if !self.serves_atomics => return Err(Denial::AtomicsElsewhere),
            AccessKind::Atomic(_, width) if offset % width.bytes() as u64 != 0 => {
                return Err(Denial::Misaligned);
            }
            AccessKind::Atomic(..) => (true, offset & !7, 8),
        };
        match offset.checked_add(len as u64) {
            _ if !has_right => Err(Denial::NoRight),
            Some(end) if end <= self.len => Ok(()),
            _ => Err(Denial::OutOfBounds { region_len: self.len }),
        }
    }
}

/// Why a peer refused an access to its memory.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Denial {
    /// No region of that name is granted to this connection. It may have been released.
    #[error("no region of that name is granted to this connection")]
    NoSuchRegion,
    /// The grant lacks the right.
    #[error("the region's grant lacks that right")]
    NoRight,
    /// The access passes the region's end. An atomic needs all of its enclosing 64-bit word.
    #[error("it passes the end of the region, which has {region_len} bytes")]
    OutOfBounds {
        /// The region's length.
        region_len: u64,
    },
    /// An atomic's offset is not a multiple of its width.
    #[error("an atomic's offset must be a multiple of its width")]
    Misaligned,
    /// Another device, or the CPU, serves the region's atomics.
    #[error(
        "the region serves atomics through one device or the CPU, and this connection reaches it through another"
    )]
    AtomicsElsewhere,
    /// Any other cause, as the peer or its device describes it.
    #[error("{0}")]
    Other(String),
}

/// A region, with what one domain's peers may do to it.
#[derive(Clone)]
pub struct Grant {
    pub region: Rc<Region>,
    pub rights: Rights,
}

impl Grant {
    /// Describes the region to a peer that reaches it through `device`. `None` is the CPU.
    pub fn through(&self, device: Option<&str>) -> RemoteRegionInfo {
        let serves_atomics = self.region.atomic_device() == device;
        RemoteRegionInfo { len: self.region.size() as u64, rights: self.rights, serves_atomics }
    }
}

/// The regions that a listener's connections, or one outgoing connection, may reach. Clones share
/// the same state, and equality is identity.
#[derive(Clone, Default)]
pub struct Domain(Rc<RefCell<BTreeMap<String, Grant>>>);

impl Domain {
    pub fn grant(&self, grant: Grant) {
        self.0.borrow_mut().insert(grant.region.name().into(), grant);
    }

    pub fn revoke(&self, region: &str) {
        self.0.borrow_mut().remove(region);
    }

    pub fn find(&self, region: &str) -> Option<Grant> {
        self.0.borrow().get(region).cloned()
    }

    pub fn regions(&self) -> Vec<String> {
        self.0.borrow().keys().cloned().collect()
    }
}

impl PartialEq for Domain {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}
