//! The tables `connections`, for ended connections, and `open_connections`, for crash recovery. The second
//! also has ended connections whose unread messages a crash would lose.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering},
    },
    time::SystemTime,
};

use prost::Message;
use sqlx::{QueryBuilder, Row, Sqlite, SqliteConnection, sqlite::SqliteRow};
use weft::Id;
use weft_base::{
    settings::Live,
    store::{MAX_PRUNED_AT_ONCE, Store, StoreError, decode_record, is_common, to_sql},
    time::timestamp,
};
use weft_proto::v1::{
    self,
    ConnectionState::{Closed, Failed},
};

use super::Settings;

/// The label of these writes in the metrics.
const WRITES: &str = "connections";
const COLUMNS: &str = "run, sequence, state, transport, direction, listener, peer_ip, record";

/// Bounded, since a commit with a failed connection may read this many rows.
///
/// Limit (The database): Older failed connections that are stored in addition to
/// `history.max_connections` (or a tenth of that setting, if lower).
/// Past it: The oldest are deleted.
const MAX_SPARED_FAILURES: u32 = 10_000;

pub(super) struct EndedConnection {
    pub(super) id: Id,
    pub(super) peer_ip: IpAddr,
    pub(super) record: v1::Connection,
}

impl EndedConnection {
    pub(super) fn has_unread(&self) -> bool {
        unread(&self.record) > 0
    }
}

/// Cheap to clone.
#[derive(Clone)]
pub(super) struct ConnectionTable {
    store: Store,
    settings: Live<Settings>,
    /// The position up to which only failed connections remain.
    pruned: Arc<AtomicI64>,
}

impl ConnectionTable {
    pub(super) fn new(store: Store, settings: Live<Settings>) -> Self {
        store.expect_writes(WRITES);
        Self { store, settings, pruned: Arc::default() }
    }

    /// Whether ended connections are stored at all.
    pub(super) fn is_kept(&self) -> bool {
        self.settings.get().history_max_connections.value > 0
    }

    /// Adds a batch, which must not be empty, and prunes the oldest. `were_open` are those of the
    /// batch that [`Self::add_open_connections`] has stored.
    pub(super) async fn append_connections(
        &self,
        batch: &[EndedConnection],
        were_open: &[Id],
    ) -> Result<(), StoreError> {
        let write = async {
            let mut transaction = self.store.begin_history().await?;
            insert(&mut transaction, "INSERT INTO connections", batch).await?;
            remove_open(&mut transaction, were_open).await?;
            for ended in batch {
                if ended.has_unread() {
                    let row = std::slice::from_ref(ended);
                    insert(&mut transaction, "INSERT OR REPLACE INTO open_connections", row)
                        .await?;
                }
            }
            let has_failures = batch.iter().any(|ended| ended.record.state() == Failed);
            let pruned = self.prune_connections(&mut transaction, has_failures).await?;
            transaction.commit().await?;
            self.pruned.store(pruned, Ordering::Relaxed);
            Ok(())
        };
        self.store.observe(WRITES, write).await
    }

    /// Stores the records that a batch of open connections is to have after a crash.
    pub(super) async fn add_open_connections(
        &self,
        batch: &[EndedConnection],
    ) -> Result<(), StoreError> {
        let write = async {
            let mut transaction = self.store.begin_history().await?;
            insert(&mut transaction, "INSERT OR REPLACE INTO open_connections", batch).await?;
            Ok(transaction.commit().await?)
        };
        self.store.observe(WRITES, write).await
    }

    pub(super) async fn remove_open_connections(&self, ids: &[Id]) -> Result<(), StoreError> {
        let write = async {
            let mut transaction = self.store.begin_history().await?;
            remove_open(&mut transaction, ids).await?;
            Ok(transaction.commit().await?)
        };
        self.store.observe(WRITES, write).await
    }

    /// Records that these ended connections of this run have no unread messages any more.
    pub(super) async fn clear_unread(&self, ids: &[Id]) -> Result<(), StoreError> {
        let write = async {
            let mut transaction = self.store.begin_history().await?;
            for &id in ids {
                let Some(mut record) = find(&mut transaction, id).await? else { continue };
                record.counters.get_or_insert_default().messages_unread = 0;
                sqlx::query("UPDATE connections SET record = ? WHERE run = ? AND sequence = ?")
                    .bind(record.encode_to_vec())
                    .bind(id.run)
                    .bind(to_sql(id.sequence))
                    .execute(&mut *transaction)
                    .await?;
            }
            remove_open(&mut transaction, ids).await?;
            Ok(transaction.commit().await?)
        };
        self.store.observe(WRITES, write).await
    }

    /// Before this run's first connection, moves those that earlier runs left open into the history.
    /// Returns the ended ones that had unread messages, with the count at their end.
    pub(super) async fn end_open_connections(
        &self,
        now: SystemTime,
    ) -> Result<Vec<(Id, u64)>, StoreError> {
        let left = sqlx::query("SELECT run, sequence, record FROM open_connections");
        let left = left.try_map(|row| from_row(row).map(|(id, record)| (id, unread(&record))));
        let mut lost = left.fetch_all(self.store.readers()).await?;
        if lost.is_empty() {
            return Ok(lost);
        }
        lost.retain(|&(_, count)| count > 0);
        // Protobuf merges messages that are concatenated.
        let end = v1::Connection { end_time: Some(timestamp(now)), ..Default::default() };
        let mut copy = QueryBuilder::<Sqlite>::new(format!(
            "INSERT OR IGNORE INTO connections ({COLUMNS})
             SELECT run, sequence, state, transport, direction, listener, peer_ip, CAST(record || "
        ));
        copy.push_bind(end.encode_to_vec());
        copy.push(" AS BLOB) FROM open_connections ORDER BY run, sequence");
        let write = async {
            let mut transaction = self.store.begin_history().await?;
            // These connections entered the history when they ended, and may have been pruned since.
            for &(id, _) in &lost {
                remove_open(&mut transaction, &[id]).await?;
            }
            copy.build().execute(&mut *transaction).await?;
            sqlx::query("DELETE FROM open_connections").execute(&mut *transaction).await?;
            let pruned = self.prune_connections(&mut transaction, true).await?;
            transaction.commit().await?;
            self.pruned.store(pruned, Ordering::Relaxed);
            Ok(())
        };
        self.store.observe(WRITES, write).await?;
        Ok(lost)
    }

    /// Keeps the newest failures, up to a tenth of the limit, so that no benchmark or launch pushes them out.
    /// Returns the position reached. State 5 is CONNECTION_STATE_FAILED.
    async fn prune_connections(
        &self,
        transaction: &mut SqliteConnection,
        has_new_failures: bool,
    ) -> Result<i64, StoreError> {
        // Keep the newest row, or positions would restart.
        let keep = self.settings.get().history_max_connections.value.max(1);
        let from = self.pruned.load(Ordering::Relaxed);
        let (to, has_old_failures): (i64, bool) = sqlx::query_as(
            "SELECT coalesce(max(position), ?1), coalesce(max(state = 5), false) FROM (
                 SELECT position, state FROM connections
                 WHERE position > ?1 AND position <= (SELECT max(position) FROM connections) - ?2
                 ORDER BY position LIMIT ?3)",
        )
        .bind(from)
        .bind(keep)
        .bind(to_sql(MAX_PRUNED_AT_ONCE))
        .fetch_one(&mut *transaction)
        .await?;
        sqlx::query("DELETE FROM connections WHERE position > ? AND position <= ? AND state != 5")
            .bind(from)
            .bind(to)
            .execute(&mut *transaction)
            .await?;
        if has_new_failures || has_old_failures {
            sqlx::query(
                "DELETE FROM connections NOT INDEXED WHERE position <= ? AND (run, sequence) <= (
                     SELECT run, sequence FROM connections WHERE state = 5
                     ORDER BY run DESC, sequence DESC LIMIT 1 OFFSET ?)",
            )
            .bind(to)
            .bind((keep / 10).min(MAX_SPARED_FAILURES))
            .execute(transaction)
            .await?;
        }
        Ok(to)
    }

    pub(super) async fn connection(&self, id: Id) -> Result<Option<v1::Connection>, StoreError> {
        Ok(find(&mut *self.store.readers().acquire().await?, id).await?)
    }

    /// The newest `limit` connections before `before` that pass the filters of `list`, which the
    /// caller has checked. `peer_ip` is `list.peer_ip`, parsed.
    pub(super) async fn connections(
        &self,
        list: &v1::ListConnectionsRequest,
        peer_ip: Option<IpAddr>,
        before: Option<Id>,
        limit: usize,
    ) -> Result<Vec<(Id, v1::Connection)>, StoreError> {
        let mut query =
            QueryBuilder::<Sqlite>::new("SELECT run, sequence, record FROM connections WHERE true");
        if let Some(id) = before {
            query.push(" AND (run, sequence) < (").push_bind(id.run);
            query.push(", ").push_bind(to_sql(id.sequence)).push(")");
        }
        let wants = |state: v1::ConnectionState| {
            !list.has_unread && (list.states.is_empty() || list.states.contains(&state.into()))
        };
        match (wants(Closed), wants(Failed)) {
            (true, true) => {}
            (false, false) => return Ok(Vec::new()),
            // A literal, not a parameter, so that SQLite can use the index of failures.
            (closed, _) => {
                query.push(" AND state = ").push(i32::from(if closed { Closed } else { Failed }));
            }
        }
        for (column, value) in
            [(" AND transport = ", list.transport), (" AND direction = ", list.direction)]
        {
            if value != 0 {
                query.push(column).push_bind(value);
            }
        }
        if !list.listener.is_empty() {
            query.push(" AND listener = ").push_bind(&list.listener);
        }
        if let Some(ip) = peer_ip {
            query.push(" AND peer_ip = ").push_bind(ip.to_string());
        }
        query.push(" ORDER BY run DESC, sequence DESC LIMIT ").push_bind(to_sql(limit as u64));
        Ok(query.build().try_map(from_row).fetch_all(self.store.readers()).await?)
    }
}

fn from_row(row: SqliteRow) -> sqlx::Result<(Id, v1::Connection)> {
    Ok((Id { run: row.try_get("run")?, sequence: row.try_get("sequence")? }, decode_record(&row)?))
}

fn unread(record: &v1::Connection) -> u64 {
    record.counters.map_or(0, |counters| counters.messages_unread)
}

async fn find(database: &mut SqliteConnection, id: Id) -> sqlx::Result<Option<v1::Connection>> {
    let query = sqlx::query("SELECT record FROM connections WHERE run = ? AND sequence = ?");
    let query = query.bind(id.run).bind(to_sql(id.sequence));
    query.try_map(|row| decode_record(&row)).fetch_optional(database).await
}

async fn insert(
    transaction: &mut SqliteConnection,
    into: &'static str,
    batch: &[EndedConnection],
) -> sqlx::Result<()> {
    let mut insert = QueryBuilder::<Sqlite>::new(format!("{into} ({COLUMNS}) "));
    insert.push_values(batch, |mut row, EndedConnection { id, peer_ip, record }| {
        row.push_bind(id.run).push_bind(to_sql(id.sequence));
        row.push_bind(record.state).push_bind(record.transport).push_bind(record.direction);
        row.push_bind(&record.listener).push_bind(peer_ip.to_string());
        row.push_bind(record.encode_to_vec());
    });
    insert.build().persistent(is_common(batch.len())).execute(transaction).await.map(drop)
}

/// The ids are all of one run.
async fn remove_open(transaction: &mut SqliteConnection, ids: &[Id]) -> sqlx::Result<()> {
    let Some(first) = ids.first() else { return Ok(()) };
    let mut delete = QueryBuilder::<Sqlite>::new("DELETE FROM open_connections WHERE run = ");
    let mut sequences = delete.push_bind(first.run).push(" AND sequence IN (").separated(", ");
    for id in ids {
        sequences.push_bind(to_sql(id.sequence));
    }
    delete.push(")").build().persistent(is_common(ids.len())).execute(transaction).await.map(drop)
}
