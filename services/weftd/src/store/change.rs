//! A change to intent, and its transaction.

use std::ops::{Deref, DerefMut};

use sqlx::{Sqlite, SqliteConnection};

use super::{Kind, Store, StoreError, metrics::Write};
use crate::events::Event;

/// The right to change intent, which [`Store::change`] gives to one task at a time.
pub(crate) struct Change(pub(super) Store);

impl Change {
    /// Begins the change's transaction. History waits while it is open, so keep it short.
    pub(crate) async fn begin(&self) -> Result<Transaction, StoreError> {
        let store = self.0.clone();
        let write = store.0.writes.begin(Kind::Intent);
        Ok(Transaction { inner: store.begin_history().await?, store, write })
    }
}

/// Writes that take effect together with the event that describes them, or not at all.
pub(crate) struct Transaction {
    inner: sqlx::Transaction<'static, Sqlite>,
    store: Store,
    write: Write,
}

impl Transaction {
    /// Ends a change that turns out to have nothing to write. Dropping it counts as a failure.
    pub(crate) fn abandon(self) {
        self.write.abandon();
    }

    /// Returns once the writes, `event` and the call's audit record are on the disk.
    pub(crate) async fn commit(self, event: Event) -> Result<(), StoreError> {
        self.commit_all(&[event]).await
    }

    /// The same, for several changes that are made together.
    pub(crate) async fn commit_all(mut self, events: &[Event]) -> Result<(), StoreError> {
        let audited = crate::audit::current().map(|change| (change.success(), change));
        if let Some((entry, _)) = &audited {
            self.store.insert_audit(&mut self.inner, std::slice::from_ref(entry)).await?;
        }
        self.store.noting_full(self.store.commit_events(self.inner, events)).await?;
        self.write.succeed();
        for event in events {
            self.store.0.metrics.count_event(&event.kind);
            event.log();
        }
        if let Some((entry, change)) = &audited {
            change.committed(entry);
        }
        Ok(())
    }
}

impl Deref for Transaction {
    type Target = SqliteConnection;

    fn deref(&self) -> &SqliteConnection {
        &self.inner
    }
}

impl DerefMut for Transaction {
    fn deref_mut(&mut self) -> &mut SqliteConnection {
        &mut self.inner
    }
}
