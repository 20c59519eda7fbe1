//! Resolves routes on a thread of its own. On RoCE the kernel may ask the driver for the link's
//! speed, under its network lock, which a worker must not wait for.

use std::{
    io,
    sync::{
        Arc,
        mpsc::{self, Receiver, SyncSender},
    },
    thread,
    time::Duration,
};

use weft_rdma::cm::RouteResolver;

use super::signal;
use crate::{
    End, Helper,
    helpers::{BusyMarker, Pulse},
};

/// Far more routes than ever wait, unless the driver has hung.
///
/// Limit (Listeners and connections): Route lookups queued for rdma_cm.
/// Past it: The connect fails.
const QUEUE: usize = 16_384;

pub(super) struct Routes {
    requests: SyncSender<(u64, RouteResolver, Duration)>,
    failures: Receiver<(u64, End)>,
    reporter: Reporter,
    busy_marker: BusyMarker,
}

/// Tells the worker, from any thread, that a route was not found. Success is an rdma_cm event.
#[derive(Clone)]
pub(super) struct Reporter {
    failures: SyncSender<(u64, End)>,
    waker: Arc<mio::Waker>,
}

impl Reporter {
    /// If a report is lost, the connection times out.
    pub(super) fn report(&self, sequence: u64, end: End) {
        let _ = self.failures.try_send((sequence, end));
        self.wake();
    }

    /// Has the worker look at what its helper threads have done.
    pub(super) fn wake(&self) {
        let _ = self.waker.wake();
    }
}

impl Routes {
    pub(super) fn start(waker: mio::Waker) -> io::Result<Self> {
        let (requests, queue) = mpsc::sync_channel::<(u64, RouteResolver, Duration)>(QUEUE);
        let (report, failures) = mpsc::sync_channel(QUEUE);
        let reporter = Reporter { failures: report, waker: Arc::new(waker) };
        let (own, pulse) = (reporter.clone(), Pulse::new(Helper::Routes));
        let busy_marker = pulse.busy_marker();
        thread::Builder::new().name("weft-routes".into()).spawn(move || {
            for (sequence, resolver, timeout) in queue {
                pulse.beat();
                if let Err(error) = resolver.resolve(timeout) {
                    own.report(sequence, signal::of_resolving(error));
                }
                pulse.rest();
            }
        })?;
        Ok(Self { requests, failures, reporter, busy_marker })
    }

    pub(super) fn reporter(&self) -> Reporter {
        self.reporter.clone()
    }

    pub(super) fn resolve(
        &self,
        sequence: u64,
        resolver: RouteResolver,
        timeout: Duration,
    ) -> Result<(), End> {
        self.busy_marker.mark_busy();
        let queued = self.requests.try_send((sequence, resolver, timeout));
        queued.map_err(|_| signal::local("too many routes are waiting to be resolved"))
    }

    pub(super) fn failures(&self) -> impl Iterator<Item = (u64, End)> {
        self.failures.try_iter()
    }
}
