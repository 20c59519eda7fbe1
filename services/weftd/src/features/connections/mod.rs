//! The worker's connections, and the history of those that have ended.

mod api;
pub(crate) mod convert;
mod create;
mod discard;
pub(crate) mod errors;
mod explain;
pub(crate) mod feed;
mod history;
mod metrics;
mod observer;
mod open;
mod page;
mod shutdown;
mod source;
mod spans;
mod table;

use std::sync::Arc;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use weft::{Event, Id};
use weft_base::{
    error::Result,
    event_kinds,
    feature::{Context, Feature},
    reference::Reference,
    settings::{Live, parse},
    store::HISTORY_ROWS,
};
use weft_host::sysfs::Sysfs;
use weft_proto::v1;

use self::{
    create::Created,
    errors::{ConnectionReason, already_ended},
    explain::Refused,
    feed::Feed,
    observer::Handlers,
    shutdown::Sends,
    table::ConnectionTable,
};
use crate::{
    dataplane::{Dataplane, errors::unknown_connection},
    features::diagnose::Diagnoser,
};

pub(crate) const REFERENCE: Reference = Reference {
    title: "Connections",
    calls: Connections::rules,
    metrics: &[metrics::METRICS, history::METRICS],
    reasons: ConnectionReason::ALL,
    events: ConnectionEvent::ALL,
    ..Reference::EMPTY
};

weft_base::settings! {
    pub(crate) struct Settings {
        /// How many ended connections the database keeps, besides some older failures. 0 stores no
        /// more.
        "history.max_connections" => history_max_connections: u32 = "100000", parse::integer(0..=*HISTORY_ROWS.end()), OnReload;
    }
}

event_kinds! {
    pub(crate) enum ConnectionEvent {
        /// A connection has ended in a failure.
        Failed = "connection.failed", Warning;
        /// A connection's timing was turned on or off.
        Updated = "connection.updated", Info;
        /// Messages of a connection were never sent, or never received.
        MessagesDropped = "connection.messages_dropped", Warning;
        /// Ended connections are missing from the history.
        HistoryDropped = "history.dropped", Error;
    }
}

/// Cheap to clone.
#[derive(Clone)]
pub(crate) struct Connections {
    context: Context,
    pub(crate) dataplane: Dataplane,
    table: ConnectionTable,
    sysfs: Sysfs,
    diagnoser: Diagnoser,
    refused: Refused,
    created: Arc<Mutex<Created>>,
    handlers: Handlers,
    pub(crate) sends: Sends,
    /// Cancelled once shutdown has ended every connection, so that no more messages can arrive.
    pub(crate) drained: CancellationToken,
    /// The observer and the history's writer.
    recorders: TaskTracker,
    /// Tells the recorders that no more events will come.
    ended: CancellationToken,
}

impl Connections {
    /// This must come before the first listener or connection.
    pub(crate) async fn start(
        context: &Context,
        settings: Live<Settings>,
        dataplane: Dataplane,
        sysfs: Sysfs,
        diagnoser: Diagnoser,
    ) -> anyhow::Result<(Self, Feature)> {
        let this = Self {
            context: context.clone(),
            dataplane,
            table: ConnectionTable::new(context.store.clone(), settings),
            sysfs,
            diagnoser,
            refused: Refused::default(),
            created: Arc::default(),
            handlers: Arc::default(),
            sends: Sends::default(),
            drained: CancellationToken::new(),
            recorders: TaskTracker::new(),
            ended: CancellationToken::new(),
        };
        let feed = Feed::start(this.dataplane.worker.clone(), this.ended.clone()).await?;
        let history = history::Writer::start(&this).await?;
        this.recorders.spawn(observer::run(this.clone(), feed, history));
        metrics::export(&context.metrics, this.dataplane.clone());

        let feature = Feature {
            api: Some(this.clone().into_api()),
            section: page::section(&this),
            drain: Some(this.clone().drain().boxed()),
            finish: Some(this.clone().finish().boxed()),
            ..Feature::default()
        };
        Ok((this, feature))
    }

    /// Calls `handle` with each of the worker's events from now on, within the event's trace.
    pub(crate) fn on_event(&self, handle: impl Fn(&Event) + Send + 'static) {
        self.handlers.lock().push(Box::new(handle));
    }

    /// Runs a job with a connection that the worker still has, or else finds it in the history.
    pub(crate) async fn with_connection<F, T>(
        &self,
        id: Id,
        job: impl FnOnce(weft::Connection) -> F + Send + 'static,
    ) -> Result<Found<T>>
    where
        F: Future<Output = Result<T>> + 'static,
        T: Send + 'static,
    {
        let on_worker = self.dataplane.run(async move |node| match node.connection(id) {
            Some(connection) => job(connection).await.map(Some),
            None => Ok(None),
        });
        match on_worker.await? {
            Some(result) => Ok(Found::Live(result)),
            None => match self.table.connection(id).await? {
                Some(record) => Ok(Found::History(Box::new(record))),
                None => Err(unknown_connection(id)),
            },
        }
    }
}

pub(crate) enum Found<T> {
    /// The job's result.
    Live(T),
    History(Box<v1::Connection>),
}

impl<T> Found<T> {
    /// The job's result, or an error if the connection is only in the history.
    pub(crate) fn live(self) -> Result<T> {
        match self {
            Self::Live(result) => Ok(result),
            Self::History(record) => {
                Err(already_ended(&record.id, &record.end.unwrap_or_default()))
            }
        }
    }
}
