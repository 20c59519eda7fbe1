//! This node's memory, for peers to reach.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    fmt,
    rc::Rc,
    time::SystemTime,
};

use bytes::Bytes;
use weft_protocol::endpoint::memory;

use crate::{Error, Id, Rights};

/// What carries out a region's atomics. A device is not atomic against the CPU or another device, so
/// there is one, and atomics that would go through any other are refused.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomics {
    /// The RDMA device by which connections most likely come, or the CPU if the node has none. It
    /// is up and has an IP address, on the fabric on which the node has the most such adapters.
    /// Finding it can wait for firmware: see [`Self::choose`].
    #[default]
    Auto,
    /// The worker, for peers on sockets.
    Cpu,
    /// This device, for peers on verbs through it.
    Device(String),
}

impl Atomics {
    /// What [`Self::Auto`] stands for now. It can wait for an adapter's firmware, so a program whose
    /// worker must not wait calls this on another thread, and registers with the result.
    ///
    /// # Errors
    /// If the process is out of descriptors.
    pub fn choose() -> Result<Self, Error> {
        let devices = crate::transport::device_names()?;
        Ok(weft_host::filter::current()
            .default_for_connections(devices)
            .map_or(Self::Cpu, Self::Device))
    }
}

/// A region to register.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RegionOptions {
    /// What peers call it: 1 to 63 letters, digits, `.`, `_` and `-`, starting with a letter or a digit.
    pub name: String,
    /// Its length in bytes.
    pub len: usize,
    /// What carries out its atomics.
    pub atomics: Atomics,
}

impl RegionOptions {
    /// A region of zeros.
    pub fn new(name: impl Into<String>, len: usize) -> Self {
        Self { name: name.into(), len, atomics: Atomics::Auto }
    }
}

/// Whose peers a region is granted to. A grant ends with its grantee.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Grantee {
    /// Every client of the listener with this name that proves a cluster key, now and later.
    /// A [public grant](crate::Node::grant_public) is for its other clients too.
    Listener(String),
    /// The peer of one outgoing connection.
    Connection(Id),
}

/// A region, as it was at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RegionInfo {
    /// Its name.
    pub name: String,
    /// Its length in bytes.
    pub len: usize,
    /// What carries out its atomics. Never [`Atomics::Auto`].
    pub atomics: Atomics,
    /// Who may do what to it.
    pub grants: Vec<(Grantee, Rights)>,
    /// The grantees whose grants are public.
    pub public: BTreeSet<Grantee>,
    /// When it was registered.
    pub created: SystemTime,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Granted {
    pub(crate) rights: Rights,
    pub(crate) is_public: bool,
}

pub(crate) struct Registered {
    pub(crate) memory: Rc<memory::Region>,
    pub(crate) grants: RefCell<BTreeMap<Grantee, Granted>>,
    pub(crate) created: SystemTime,
}

/// Memory that peers can put to, get from and change atomically, once it is granted to them.
///
/// A peer may write at any moment, so a region cannot be borrowed as a slice: reading and writing
/// copy, and each aligned 64-bit word is copied atomically. The memory is freed once the region has
/// been released and deregistered, and the last handle has been dropped.
///
/// ```
/// # use weft::{Denial, Grantee, RegionOptions, Rights, TransferError};
/// # include!("../doc/connected.rs");
/// # fn main() { with_connection(|node, client, _| async move {
/// let region = node.register(RegionOptions::new("weights", 1 << 20))?;
/// region.write(0, b"ready")?;
/// node.grant("weights", &Grantee::Listener("example".into()), Rights::READ)?;
///
/// // On a client of that listener:
/// let weights = client.region("weights");
/// assert_eq!(weights.get(0, 5).await?, "ready");
/// assert_eq!(weights.put(0, "mine").await, Err(TransferError::Denied(Denial::NoRight)));
/// # Ok(()) }).unwrap() }
/// ```
#[derive(Clone)]
pub struct Region(pub(crate) Rc<Registered>);

impl Region {
    /// Describes it as it is now.
    pub fn info(&self) -> RegionInfo {
        let Registered { memory, grants, created } = &*self.0;
        let grants = grants.borrow();
        let public = grants.iter().filter(|(_, granted)| granted.is_public);
        RegionInfo {
            name: memory.name().into(),
            len: memory.size(),
            atomics: memory
                .atomic_device()
                .map_or(Atomics::Cpu, |device| Atomics::Device(device.into())),
            grants: grants.iter().map(|(grantee, it)| (grantee.clone(), it.rights)).collect(),
            public: public.map(|(grantee, _)| grantee.clone()).collect(),
            created: *created,
        }
    }

    /// Copies bytes out.
    pub fn read(&self, offset: usize, len: usize) -> Result<Bytes, Error> {
        self.0.memory.read(offset, len).ok_or_else(|| self.out_of_bounds(offset, len))
    }

    /// Copies bytes in. This is not atomic against a device's atomics on the same words.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.0.memory.write(offset, bytes).ok_or_else(|| self.out_of_bounds(offset, bytes.len()))
    }

    fn out_of_bounds(&self, offset: usize, len: usize) -> Error {
        let size = self.0.memory.size();
        Error::invalid(
            "offset",
            format!("{offset} and {len} bytes pass the end of the region, which has {size} bytes"),
        )
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({:?})", self.0.memory.name())
    }
}
