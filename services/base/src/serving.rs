//! Marks work done for one client, which can fail or be cancelled without harming the daemon.

tokio::task_local! {
    static FOR_CLIENT: ();
}

/// Tasks that `work` spawns are not part of it.
pub fn for_client<F: Future>(work: F) -> impl Future<Output = F::Output> {
    FOR_CLIENT.scope((), work)
}

pub fn for_client_now<T>(work: impl FnOnce() -> T) -> T {
    FOR_CLIENT.sync_scope((), work)
}

pub fn is_for_client() -> bool {
    FOR_CLIENT.try_with(|()| ()).is_ok()
}
