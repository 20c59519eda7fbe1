//! Queries to the InfiniBand subnet administrator (SA).
//!
//! "IBA" is the InfiniBand Architecture Specification, volume 1. The formats here are those of
//! rdma-core's `infiniband/umad_types.h`, `umad_sa.h` and `sa.h`.

mod address;
mod agent;
mod cache;
mod engine;
mod limiter;
mod locator;
mod mad;
mod partition;
mod path;
mod settings;
mod subnet;

pub use address::{Destination, Gid, InvalidAddress, Lid, PKey};
pub use agent::SimulatedAgent;
pub use cache::{
    Answer, Cache, CacheCounters, CacheSettings, CacheStatus, CachedPath, LocalPort, PendingId,
    Resolution, Validity, WaiterId,
};
pub use engine::{
    Completion, Counters, Engine, KERNEL_CAP, Outcome, QueryId, Requester, RequesterLoad, Transmit,
};
pub use limiter::Limiter;
pub use locator::{
    Location, Locator, PERMISSIVE_LID, PROBE_TIMEOUT, PortState, SMP_CLASS, SMP_CLASS_VERSION,
    is_smp,
};
pub use mad::{CLASS, CLASS_VERSION, MAD_SIZE, QKEY, QUEUE_PAIR, Reply, Request, pkey_index};
pub use partition::choose_pkey;
pub use path::{PathError, PathQuery, PathRecord};
pub use settings::{Depth, InvalidSetting, Settings};
pub use subnet::{SaModel, SimulatedSubnet};
