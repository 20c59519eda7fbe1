//! Stores the connections that stay open, so that a crash leaves a record of them.
//!
//! A connection is stored once two scans in a row find it open, so a short one costs no write. One that ends
//! with unread messages stays stored until it has none, since a crash would lose them.

use std::{collections::BTreeSet, time::Duration};

use weft::{ConnectionInfo, Id, Worker};
use weft_base::store::{MAX_BATCH, StoreError};
use weft_proto::v1;

use super::{
    convert,
    table::{ConnectionTable, EndedConnection},
};

pub(super) const LOOK_INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct OpenConnections {
    worker: Worker,
    pub(super) table: ConnectionTable,
    stored: BTreeSet<Id>,
    at_last_look: BTreeSet<Id>,
    /// Ended connections that stay stored for their unread messages.
    with_unread: BTreeSet<Id>,
}

impl OpenConnections {
    pub(super) fn new(worker: Worker, table: ConnectionTable) -> Self {
        Self {
            worker,
            table,
            stored: BTreeSet::new(),
            at_last_look: BTreeSet::new(),
            with_unread: BTreeSet::new(),
        }
    }

    /// Adds ended connections to the history, and takes them from the open ones in the same commit.
    pub(super) async fn end(&mut self, batch: &[EndedConnection]) -> Result<(), StoreError> {
        let ids = batch.iter().map(|ended| ended.id);
        let were_open: Vec<_> = ids.filter(|id| self.stored.contains(id)).collect();
        self.table.append_connections(batch, &were_open).await?;
        were_open.iter().for_each(|id| _ = self.stored.remove(id));
        self.with_unread.extend(batch.iter().filter(|it| it.has_unread()).map(|it| it.id));
        Ok(())
    }

    /// Updates ended connections whose last unread message was received or discarded.
    pub(super) async fn empty(&mut self, mut ids: Vec<Id>) -> Result<(), StoreError> {
        ids.retain(|id| self.with_unread.contains(id));
        if !ids.is_empty() {
            self.table.clear_unread(&ids).await?;
            ids.iter().for_each(|id| _ = self.with_unread.remove(id));
        }
        Ok(())
    }

    /// Scans the open connections. Returns whether another scan is needed even if nothing changes.
    pub(super) async fn look(&mut self) -> Result<bool, StoreError> {
        let Ok(open) = self.worker.run(async |node| node.open_connections()).await else {
            return Ok(false);
        };
        let before = std::mem::replace(&mut self.at_last_look, BTreeSet::from_iter(open));
        let lasting = self.at_last_look.intersection(&before);
        let unstored: Vec<_> = lasting.filter(|id| !self.stored.contains(id)).copied().collect();
        // These connections ended without reaching the history, and must not be recorded as crashed.
        let gone = self.stored.difference(&self.at_last_look).filter(|id| !before.contains(id));
        self.remove(gone.copied().collect()).await?;
        for ids in unstored.chunks(MAX_BATCH) {
            self.add(ids.to_vec()).await?;
        }
        Ok(self.stored != self.at_last_look)
    }

    /// Removes every stored row, once all connections have ended or when no history is kept.
    pub(super) async fn clear(&mut self) -> Result<(), StoreError> {
        self.remove(self.stored.union(&self.with_unread).copied().collect()).await
    }

    async fn add(&mut self, ids: Vec<Id>) -> Result<(), StoreError> {
        let describe = self.worker.run(async |node| {
            Vec::from_iter(ids.into_iter().filter_map(|id| Some(node.connection(id)?.info())))
        });
        let all = describe.await.unwrap_or_default();
        let batch: Vec<_> = all.iter().filter(|info| info.end.is_none()).map(as_crashed).collect();
        if !batch.is_empty() {
            self.table.add_open_connections(&batch).await?;
            self.stored.extend(batch.iter().map(|open| open.id));
        }
        Ok(())
    }

    async fn remove(&mut self, ids: Vec<Id>) -> Result<(), StoreError> {
        for ids in ids.chunks(MAX_BATCH) {
            self.table.remove_open_connections(ids).await?;
            for id in ids {
                self.stored.remove(id);
                self.with_unread.remove(id);
            }
        }
        Ok(())
    }
}

fn as_crashed(info: &ConnectionInfo) -> EndedConnection {
    let mut record = convert::connection(info);
    record.set_state(v1::ConnectionState::Failed);
    record.end = Some(v1::ConnectionEnd {
        cause: v1::EndCause::Crashed.into(),
        message: "this node's weftd crashed or was killed".into(),
        ..Default::default()
    });
    // Their values at a crash are unknown, so clear the counters and timings.
    (record.counters, record.timings) = Default::default();
    EndedConnection { id: info.id, peer_ip: info.peer.ip(), record }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use weft::{ConnectOptions, ListenerOptions, WorkerConfig};
    use weft_base::settings::{Group, Live};

    use super::*;
    use crate::features::connections::Settings;

    #[tokio::test]
    async fn only_a_connection_that_lasts_from_one_look_to_the_next_is_stored() {
        let folder = tempfile::tempdir().unwrap();
        let store = crate::schema::open_for_test(&folder).await;
        let store = ConnectionTable::new(store, Live::fixed(Settings::defaults().unwrap()));
        let worker = Worker::start(WorkerConfig::default()).unwrap();
        let connect = worker.run(async |node| {
            let listener = node.listen(ListenerOptions::new("a", "127.0.0.1:0".parse().unwrap()));
            let options = ConnectOptions::new(listener.unwrap().address);
            let all = [(); 3].map(|()| node.connect(options.clone()).unwrap());
            for connection in &all {
                connection.established().await.unwrap();
            }
            all.map(|connection| connection.id())
        });
        let [short, missed, lasting] = connect.await.unwrap();
        let close = async |id| {
            worker.run(async move |node| node.connection(id).unwrap().close().await).await.unwrap()
        };
        let mut open = OpenConnections::new(worker.clone(), store.clone());

        assert!(open.look().await.unwrap() && open.stored.is_empty());
        close(short).await;
        open.look().await.unwrap();
        assert_eq!([short, missed].map(|id| open.stored.contains(&id)), [false, true]);
        // Nothing tells the history of this end.
        close(missed).await;
        while open.look().await.unwrap() {}

        store.end_open_connections(SystemTime::now()).await.unwrap();
        for (id, is_crashed) in [(short, false), (missed, false), (lasting, true)] {
            let end_time = store.connection(id).await.unwrap().and_then(|record| record.end_time);
            assert_eq!(end_time.is_some(), is_crashed, "{id}");
        }
    }
}
