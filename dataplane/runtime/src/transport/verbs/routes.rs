//! Resolves routes on a thread of its own. `rdma_resolve_route` asks ibacm, on RoCE too, and waits
//! for it without a timeout, which a worker must never do.

use std::{
    io,
    sync::mpsc::{self, Receiver, SyncSender},
    thread,
    time::Duration,
};

use weft_rdma::cm::RouteResolver;

use super::signal;
use crate::End;

/// Far more than ever wait, unless ibacm has hung.
const QUEUE: usize = 16_384;

pub(super) struct Routes {
    requests: SyncSender<(u64, RouteResolver, Duration)>,
    failures: Receiver<(u64, End)>,
}

impl Routes {
    /// One thread is enough, because librdmacm asks ibacm under a global lock.
    pub(super) fn start(waker: mio::Waker) -> io::Result<Self> {
        let (requests, queue) = mpsc::sync_channel::<(u64, RouteResolver, Duration)>(QUEUE);
        let (report, failures) = mpsc::sync_channel(QUEUE);
        thread::Builder::new().name("weft-routes".into()).spawn(move || {
            for (sequence, resolver, timeout) in queue {
                // Success is an event on the channel. If a report is lost, the connection times out.
                if let Err(error) = resolver.resolve(timeout) {
                    let _ = report.try_send((sequence, signal::of_resolving(error)));
                    let _ = waker.wake();
                }
            }
        })?;
        Ok(Self { requests, failures })
    }

    pub(super) fn resolve(
        &self,
        sequence: u64,
        resolver: RouteResolver,
        timeout: Duration,
    ) -> Result<(), End> {
        let queued = self.requests.try_send((sequence, resolver, timeout));
        queued.map_err(|_| {
            signal::local("too many routes are waiting to be resolved; is ibacm answering?")
        })
    }

    pub(super) fn failures(&self) -> impl Iterator<Item = (u64, End)> {
        self.failures.try_iter()
    }
}
