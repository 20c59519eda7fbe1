//! A peer's memory.

use std::sync::Arc;

use bytes::Bytes;

use crate::{Atomic, Connection, Operation, Output, Payload, Pending, RemoteRegionInfo};

/// `u32` or `u64`.
pub trait Word: Into<u64> + TryFrom<u64> + sealed::HasWidth {}

impl Word for u32 {}
impl Word for u64 {}

mod sealed {
    use crate::Width;

    pub trait HasWidth {
        const WIDTH: Width;
    }

    impl HasWidth for u32 {
        const WIDTH: Width = Width::U32;
    }

    impl HasWidth for u64 {
        const WIDTH: Width = Width::U64;
    }
}

/// One of a peer's regions, by name. On verbs, the peer's CPU takes no part in an access.
///
/// An access that the peer refuses fails alone, with [`TransferError::Denied`](crate::TransferError::Denied),
/// and changes nothing. Accesses take effect in order, except that a put or an atomic may change
/// bytes that an earlier get has yet to read, unless a [`Connection::fence`] stands between them.
///
/// ```
/// # use weft::{Atomic, Grantee, RegionOptions, Rights};
/// # include!("../doc/connected.rs");
/// # fn main() { with_connection(|node, client, _| async move {
/// # let mut options = RegionOptions::new("table", 4096);
/// # options.atomics = weft::Atomics::Cpu;
/// # node.register(options)?;
/// # node.grant("table", &Grantee::Listener("example".into()), Rights::ALL)?;
/// let table = client.region("table");
/// table.put(8, "hello").await?;
/// assert_eq!(table.get(8, 5).await?, "hello");
///
/// table.atomic(0, Atomic::Add(5_u32)).detach()?;
/// assert_eq!(table.atomic(0, Atomic::Swap(0_u32)).await?, 5);
/// # Ok(()) }).unwrap() }
/// ```
#[derive(Clone, Debug)]
pub struct RemoteRegion {
    pub(crate) connection: Connection,
    pub(crate) name: Arc<str>,
}

impl RemoteRegion {
    /// Asks the peer for its length, and for what this connection may do to it.
    pub fn describe(&self) -> Pending<RemoteRegionInfo> {
        self.connection.post(Operation::Describe { region: self.name.clone() }, |output| {
            match output {
                Output::Region(info) => Some(info),
                _ => None,
            }
        })
    }

    /// Writes up to 64 MiB. It completes when the bytes are in the peer's memory.
    pub fn put(&self, offset: u64, payload: impl Into<Payload>) -> Pending<()> {
        let put = Operation::Put { region: self.name.clone(), offset, payload: payload.into() };
        self.connection.post(put, |_| Some(()))
    }

    /// Reads up to 64 MiB.
    pub fn get(&self, offset: u64, len: usize) -> Pending<Bytes> {
        self.connection.post(Operation::Get { region: self.name.clone(), offset, len }, |output| {
            match output {
                Output::Bytes(bytes) => Some(bytes),
                _ => None,
            }
        })
    }

    /// Changes an aligned little-endian word, and returns what it held before. All atomics on a region
    /// are atomic against each other, whatever their widths. [`Pending::detach`] posts one without
    /// waiting for that value.
    pub fn atomic<W: Word>(&self, offset: u64, atomic: Atomic<W>) -> Pending<W> {
        let operation = Operation::Atomic {
            region: self.name.clone(),
            offset,
            width: W::WIDTH,
            atomic: atomic.widen(),
        };
        self.connection.post(operation, |output| match output {
            Output::Word(old) => old.try_into().ok(),
            _ => None,
        })
    }
}
