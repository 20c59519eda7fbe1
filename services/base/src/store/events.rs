//! The table of events.

use std::{ops::RangeInclusive, time::SystemTime};

use sqlx::{QueryBuilder, Row, Sqlite, SqliteConnection, sqlite::SqliteRow};
use tokio::sync::watch;

use super::{MAX_PRUNED_AT_ONCE, Store, StoreError, time_from_sql, time_to_sql, to_sql};
use crate::events::Event;

/// An event with its sequence number.
#[derive(Debug)]
pub struct StoredEvent {
    pub sequence: u64,
    pub event: Event,
}

/// One batch of events for a watcher.
#[derive(Debug)]
pub struct Progress {
    /// Oldest first.
    pub events: Vec<StoredEvent>,
    /// How many events, of any subject, were pruned before they could be read.
    pub missed: u64,
    /// The `after` for the next batch.
    pub position: u64,
}

impl Store {
    /// The sequence number of the newest event, or 0.
    pub fn latest_event(&self) -> watch::Receiver<u64> {
        self.0.latest_event.subscribe()
    }

    pub async fn append_events(&self, events: &[Event]) -> Result<(), StoreError> {
        let write = async { self.commit_events(self.begin_history().await?, events).await };
        self.observe("events", write).await
    }

    /// Adds `events` to `transaction`, prunes the oldest, commits, and wakes the watchers.
    pub(super) async fn commit_events(
        &self,
        mut transaction: sqlx::Transaction<'static, Sqlite>,
        events: &[Event],
    ) -> Result<(), StoreError> {
        for event in events {
            sqlx::query(
                "INSERT INTO events (time, severity, kind, subject, message) VALUES (?, ?, ?, ?, ?)",
            )
            .bind(time_to_sql(event.time))
            .bind(i32::from(event.severity))
            .bind(&*event.kind)
            .bind(&event.subject)
            .bind(&event.message)
            .execute(&mut *transaction)
            .await?;
        }
        let (oldest, latest) = stored_range(&mut transaction).await?.into_inner();
        let limit = self.0.settings.get().history_max_events.value;
        let keep_from = (latest + 1).saturating_sub(limit.into()).min(oldest + MAX_PRUNED_AT_ONCE);
        sqlx::query("DELETE FROM events WHERE sequence < ?")
            .bind(to_sql(keep_from))
            .execute(&mut *transaction)
            .await?;
        transaction.commit().await?;
        // A later commit may have got here first.
        self.0.latest_event.send_modify(|known| *known = latest.max(*known));
        Ok(())
    }

    /// Up to `limit` events older than `before`, newest first. An empty `subject` matches all.
    pub async fn events_before(
        &self,
        before: Option<u64>,
        subject: &str,
        since: Option<SystemTime>,
        limit: usize,
    ) -> Result<Vec<StoredEvent>, StoreError> {
        let mut query = select(subject);
        if let Some(since) = since {
            query.push("time >= ").push_bind(time_to_sql(since)).push(" AND ");
        }
        query.push("sequence < ").push_bind(before.map_or(i64::MAX, to_sql));
        query.push(" ORDER BY sequence DESC LIMIT ").push_bind(to_sql(limit as u64));
        Ok(query.build().try_map(from_row).fetch_all(self.readers()).await?)
    }

    /// Up to `limit` events newer than `after`. An empty `subject` matches all.
    pub async fn events_after(
        &self,
        after: u64,
        subject: &str,
        limit: usize,
    ) -> Result<Progress, StoreError> {
        let mut query = select(subject);
        query.push("sequence > ").push_bind(to_sql(after));
        query.push(" ORDER BY sequence LIMIT ").push_bind(to_sql(limit as u64));

        // One snapshot, so that nothing is pruned between the two reads.
        let mut snapshot = self.readers().begin().await?;
        let (oldest, latest) = stored_range(&mut snapshot).await?.into_inner();
        let events = query.build().try_map(from_row).fetch_all(&mut *snapshot).await?;
        snapshot.commit().await?;
        let position = match events.last() {
            Some(last) if events.len() == limit => last.sequence,
            _ => latest,
        };
        Ok(Progress { events, missed: oldest.saturating_sub(after + 1), position })
    }
}

/// The sequence numbers in the table, which are `1..=0` before the first event.
pub(super) async fn stored_range(
    connection: &mut SqliteConnection,
) -> Result<RangeInclusive<u64>, StoreError> {
    // SQLite answers a lone min or max from the index, and scans the table for both together.
    let (oldest, latest) = sqlx::query_as(
        "SELECT coalesce((SELECT min(sequence) FROM events), 1),
                coalesce((SELECT max(sequence) FROM events), 0)",
    )
    .fetch_one(connection)
    .await?;
    Ok(oldest..=latest)
}

/// The start of a query, up to its condition on `sequence`.
fn select(subject: &str) -> QueryBuilder<Sqlite> {
    let mut query = QueryBuilder::new(
        "SELECT sequence, time, severity, kind, subject, message FROM events WHERE ",
    );
    if !subject.is_empty() {
        query.push("subject = ").push_bind(subject).push(" AND ");
    }
    query
}

fn from_row(row: SqliteRow) -> sqlx::Result<StoredEvent> {
    let event = Event {
        time: time_from_sql(row.try_get("time")?),
        severity: row.try_get::<i32, _>("severity")?.try_into().unwrap_or_default(),
        kind: row.try_get::<String, _>("kind")?.into(),
        subject: row.try_get("subject")?,
        message: row.try_get("message")?,
        trace: None,
    };
    Ok(StoredEvent { sequence: row.try_get("sequence")?, event })
}
