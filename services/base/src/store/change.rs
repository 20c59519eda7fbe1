//! A change to intent, and its transaction.

use std::ops::{Deref, DerefMut};

use sqlx::{Sqlite, SqliteConnection};

use super::{Store, StoreError, metrics::Write};
use crate::events::Event;

/// Exclusive access for changing intent, from [`Store::change`].
pub struct Change(pub(super) Store);

impl Change {
    /// Begins the change's transaction. History waits while it is open, so keep it short.
    pub async fn begin(&self) -> Result<Transaction, StoreError> {
        let store = self.0.clone();
        let write = store.0.writes.begin("intent");
        Ok(Transaction { inner: store.begin_history().await?, store, write })
    }
}

/// Writes that take effect together with the event that describes them, or not at all.
pub struct Transaction {
    inner: sqlx::Transaction<'static, Sqlite>,
    store: Store,
    write: Write,
}

impl Transaction {
    /// Returns once the writes, `event` and the call's audit record are on the disk.
    pub async fn commit(self, event: Event) -> Result<(), StoreError> {
        self.commit_all(&[event]).await
    }

    /// Like [`Self::commit`], with several events.
    pub async fn commit_all(mut self, events: &[Event]) -> Result<(), StoreError> {
        let audited = crate::audit::current().map(|change| (change.success(), change));
        if let Some((entry, _)) = &audited {
            self.store.insert_audit(&mut self.inner, std::slice::from_ref(entry)).await?;
        }
        self.store.noting_full(self.store.commit_events(self.inner, events)).await?;
        self.write.succeed();
        events.iter().for_each(|event| self.store.0.events.committed(event));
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
