//! The trace that the running code works for, which its lines in the log name.

use weft::TraceContext;

tokio::task_local! {
    static TRACE: Option<TraceContext>;
}

pub(crate) fn current() -> Option<TraceContext> {
    TRACE.try_get().ok().flatten()
}

pub(crate) fn within<F: Future>(
    trace: Option<TraceContext>,
    work: F,
) -> impl Future<Output = F::Output> {
    TRACE.scope(trace, work)
}

pub(crate) fn during(trace: Option<TraceContext>, work: impl FnOnce()) {
    TRACE.sync_scope(trace, work);
}
