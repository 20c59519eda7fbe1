//! Makes address handles away from the worker. On InfiniBand that waits for the SA, and on RoCE
//! `ibv_create_ah` blocks until the neighbour answers.
//!
//! Each InfiniBand handle in use is compared with the path cache every 100 ms, and is dropped at
//! once if there is evidence against its path. A peer that was sent to in the last second keeps its
//! handle while a due path is checked.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    sync::Semaphore,
    task::{JoinSet, spawn_blocking},
};
use weft_protocol::sa::Validity;
use weft_rdma::verbs::{AddressHandle, ProtectionDomain};

use super::{addressing::Source, neighbours::Lookup, waker::FdWaker};
use crate::sa::{self, Answer, Gid, PathRecord};

/// Threads for a rail's new neighbours, and as many again for suspect ones. A suspect lookup may
/// take a second, and must not delay the others.
const THREADS: usize = 8;
/// How often a handle that is in use is compared with the path cache, which takes the port's lock.
const REVIEW_INTERVAL: Duration = Duration::from_millis(100);
/// The interval while the SA gives no answer, when each review would make the handle again.
const STALE_REVIEW_INTERVAL: Duration = Duration::from_secs(2);

/// The path from which a handle was made.
struct Origin {
    path: PathRecord,
    next_review: Instant,
}

type Found = (AddressHandle, Option<Origin>);

/// Dropping it abandons its lookups.
pub(super) struct Resolver {
    shared: Arc<Shared>,
    lookups: JoinSet<(Gid, Option<Found>)>,
    /// At most one for each port of the fabric, and none on RoCE.
    origins: HashMap<Gid, Origin>,
}

struct Shared {
    domain: Arc<ProtectionDomain>,
    source: Source,
    paths: Option<sa::Port>,
    threads: [Semaphore; 2],
    waker: Arc<FdWaker>,
}

impl Resolver {
    pub(super) fn new(
        domain: Arc<ProtectionDomain>,
        source: Source,
        paths: Option<sa::Port>,
        waker: Arc<FdWaker>,
    ) -> Self {
        let threads = [THREADS; 2].map(Semaphore::new);
        let shared = Arc::new(Shared { domain, source, paths, threads, waker });
        Self { shared, lookups: JoinSet::new(), origins: HashMap::new() }
    }

    pub(super) fn start(&mut self, lookup: Lookup) {
        let shared = self.shared.clone();
        // The task runs on the worker's thread, so it has finished by the time that the worker
        // wakes.
        self.lookups.spawn(async move {
            let handle = shared.resolve(lookup).await;
            shared.waker.wake();
            (lookup.gid, handle)
        });
    }

    pub(super) fn poll(&mut self) -> Option<(Gid, Option<AddressHandle>)> {
        let (gid, found) = self.lookups.try_join_next()?.ok()?;
        let (handle, origin) = found.unzip();
        self.origins.extend(origin.flatten().map(|origin| (gid, origin)));
        Some((gid, handle))
    }

    /// Whether the neighbour's handle may still be used. A revoked one is reported once.
    pub(super) fn review(&mut self, now: Instant, gid: Gid) -> Validity {
        let Shared { paths: Some(paths), source, .. } = &*self.shared else {
            return Validity::Fresh;
        };
        let origin = self.origins.get_mut(&gid).filter(|origin| origin.next_review <= now);
        let Some((origin, query)) = origin.zip(source.query(gid)) else { return Validity::Fresh };
        origin.next_review = now + REVIEW_INTERVAL;
        let validity = paths.validity(&query, &origin.path);
        if validity == Validity::Revoked {
            self.origins.remove(&gid);
        }
        validity
    }

    pub(super) fn doubt(&self, gid: Gid) {
        if let Some((paths, query)) = self.shared.paths.as_ref().zip(self.shared.source.query(gid))
        {
            paths.doubt(query);
        }
    }
}

impl Shared {
    /// A failure needs no report of its own: the engine finds that the path is silent.
    async fn resolve(&self, Lookup { gid, is_suspect }: Lookup) -> Option<Found> {
        let (attributes, origin) = match self.source.query(gid) {
            Some(query) => {
                let found = self.paths.as_ref()?.resolve(query).await;
                let is_stale = found.answer == Answer::Stale;
                let interval = if is_stale { STALE_REVIEW_INTERVAL } else { REVIEW_INTERVAL };
                let (path, next_review) = (found.result.ok()?, Instant::now() + interval);
                (self.source.over_path(&path), Some(Origin { path, next_review }))
            }
            None => (self.source.over_ethernet(gid), None),
        };
        let _thread = self.threads[usize::from(is_suspect)].acquire().await.ok()?;
        let domain = self.domain.clone();
        let handle = spawn_blocking(move || AddressHandle::new(&domain, &attributes).ok());
        Some((handle.await.ok()??, origin))
    }
}
