//! Makes address handles away from the worker. On InfiniBand that waits for the SA, and on RoCE
//! `ibv_create_ah` blocks until the neighbour answers.

use std::sync::Arc;

use tokio::{
    sync::Semaphore,
    task::{JoinSet, spawn_blocking},
};
use weft_rdma::verbs::{AddressHandle, ProtectionDomain};

use super::{addressing::Source, bell::Bell, neighbours::Lookup};
use crate::sa::{self, Gid};

/// Threads for a rail's new neighbours, and as many for its doubtful ones. Each of those may take a
/// second, and must not keep the others waiting.
const THREADS: usize = 8;

/// Dropping it abandons its lookups.
pub(super) struct Resolver {
    shared: Arc<Shared>,
    lookups: JoinSet<(Gid, Option<AddressHandle>)>,
}

struct Shared {
    domain: Arc<ProtectionDomain>,
    source: Source,
    paths: Option<sa::Port>,
    threads: [Semaphore; 2],
    bell: Arc<Bell>,
}

impl Resolver {
    pub(super) fn new(
        domain: Arc<ProtectionDomain>,
        source: Source,
        paths: Option<sa::Port>,
        bell: Arc<Bell>,
    ) -> Self {
        let threads = [THREADS; 2].map(Semaphore::new);
        let shared = Arc::new(Shared { domain, source, paths, threads, bell });
        Self { shared, lookups: JoinSet::new() }
    }

    pub(super) fn start(&mut self, lookup: Lookup) {
        let shared = self.shared.clone();
        // The task runs on the worker's thread, so it has ended by the time that the bell is heard.
        self.lookups.spawn(async move {
            let handle = shared.resolve(lookup).await;
            shared.bell.ring();
            (lookup.gid, handle)
        });
    }

    pub(super) fn poll(&mut self) -> Option<(Gid, Option<AddressHandle>)> {
        self.lookups.try_join_next()?.ok()
    }

    pub(super) fn doubt(&self, gid: Gid) {
        if let Some((paths, query)) = self.shared.paths.as_ref().zip(self.shared.source.query(gid))
        {
            paths.doubt(query);
        }
    }
}

impl Shared {
    /// The engine reports a failure, as a path that is silent.
    async fn resolve(&self, Lookup { gid, is_doubtful }: Lookup) -> Option<AddressHandle> {
        let attributes = match self.source.query(gid) {
            Some(query) => {
                self.source.over_path(&self.paths.as_ref()?.resolve(query).await.result.ok()?)
            }
            None => self.source.over_ethernet(gid),
        };
        let _thread = self.threads[usize::from(is_doubtful)].acquire().await.ok()?;
        let domain = self.domain.clone();
        spawn_blocking(move || AddressHandle::new(&domain, &attributes).ok()).await.ok()?
    }
}
