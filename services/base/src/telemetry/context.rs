//! The current task's trace context, which its log lines include.

use weft_protocol::TraceContext;

tokio::task_local! {
    static TRACE: Option<TraceContext>;
}

pub fn current() -> Option<TraceContext> {
    TRACE.try_get().ok().flatten()
}

pub fn within<F: Future>(trace: Option<TraceContext>, work: F) -> impl Future<Output = F::Output> {
    TRACE.scope(trace, work)
}

pub fn during(trace: Option<TraceContext>, work: impl FnOnce()) {
    TRACE.sync_scope(trace, work);
}
