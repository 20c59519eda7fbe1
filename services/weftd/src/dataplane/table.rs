//! The tables of listeners and of peers, whose rows the API creates or the file declares.

use prost::Message;
use sqlx::{AssertSqlSafe, Row, sqlite::SqliteRow};
use weft_base::{
    error::Result,
    events::Event,
    store::{Change, Store, StoreError, decode_record},
};

use super::errors::reused_request_id;

/// A listener or a peer, in the API's form.
pub(crate) trait Record: Message + Clone + Default + Unpin {
    const TABLE: &'static str;
    /// What an error calls one.
    const NOUN: &'static str;
    /// Whether the table has the column `is_absent`.
    const KEEPS_ABSENT: bool;

    fn name(&self) -> &str;
    fn is_declared(&self) -> bool;

    /// The fields in which the API overrides the file.
    fn overridden(&self) -> &[String] {
        &[]
    }
}

#[derive(Clone, Default)]
pub(crate) struct Stored<R> {
    pub(crate) request_id: String,
    /// The encoded record that the call with that `request_id` asked for, or a listener as the file declares it.
    pub(crate) requested: Vec<u8>,
    /// What is in force, with the port that was picked and the fields that the API has overridden.
    pub(crate) record: R,
    /// A listener that was removed from the file, and is kept only for its overrides.
    pub(crate) is_absent: bool,
}

impl<R: Record> Stored<R> {
    pub(crate) async fn get(store: &Store, name: &str) -> Result<Option<Self>, StoreError> {
        let query = sqlx::query(Self::select("name = ?")).bind(name);
        Ok(query.try_map(Self::from_row).fetch_optional(store.readers()).await?)
    }

    pub(crate) async fn all(store: &Store) -> Result<Vec<Self>, StoreError> {
        let query = sqlx::query(Self::select("true ORDER BY name"));
        Ok(query.try_map(Self::from_row).fetch_all(store.readers()).await?)
    }

    /// The first `limit` that are not absent, and whose names come after `after`.
    pub(crate) async fn list(
        store: &Store,
        after: &str,
        limit: usize,
    ) -> Result<Vec<Self>, StoreError> {
        let present = if R::KEEPS_ABSENT { "AND NOT is_absent" } else { "" };
        let query = sqlx::query(Self::select(&format!("name > ? {present} ORDER BY name LIMIT ?")));
        let query = query.bind(after).bind(limit as u32);
        Ok(query.try_map(Self::from_row).fetch_all(store.readers()).await?)
    }

    /// A row for what a call asks to create.
    pub(crate) fn requested(request_id: String, requested: &R) -> Self {
        let requested = if request_id.is_empty() { Vec::new() } else { requested.encode_to_vec() };
        Self { request_id, requested, ..Self::default() }
    }

    /// Whether an earlier call with this `request_id` created it. Fails if that asked for something else.
    pub(crate) async fn is_retry(&self, store: &Store) -> Result<bool> {
        if self.request_id.is_empty() {
            return Ok(false);
        }
        let query = sqlx::query(Self::select("request_id = ?")).bind(&self.request_id);
        let earlier = query.try_map(Self::from_row).fetch_optional(store.readers()).await;
        match earlier.map_err(StoreError::from)? {
            Some(earlier) if earlier.requested != self.requested => {
                Err(reused_request_id(format!("the {} {:?}", R::NOUN, earlier.record.name())))
            }
            earlier => Ok(earlier.is_some()),
        }
    }

    pub(crate) async fn put(&self, change: &Change, event: Event) -> Result<(), StoreError> {
        Self::commit(change, std::slice::from_ref(self), &[], &[event]).await
    }

    /// Stores `put`, removes `delete`, and records `events`, in one commit.
    pub(crate) async fn commit(
        change: &Change,
        put: &[Self],
        delete: &[String],
        events: &[Event],
    ) -> Result<(), StoreError> {
        let (mut transaction, table) = (change.begin().await?, R::TABLE);
        for Self { request_id, requested, record, is_absent } in put {
            let sql = format!(
                "REPLACE INTO {table} (name, request_id, requested, record) VALUES (?, ?, ?, ?)"
            );
            let query = sqlx::query(AssertSqlSafe(sql)).bind(record.name()).bind(request_id);
            query.bind(requested).bind(record.encode_to_vec()).execute(&mut *transaction).await?;
            if *is_absent {
                let sql = AssertSqlSafe(format!("UPDATE {table} SET is_absent = 1 WHERE name = ?"));
                sqlx::query(sql).bind(record.name()).execute(&mut *transaction).await?;
            }
        }
        for name in delete {
            let sql = AssertSqlSafe(format!("DELETE FROM {table} WHERE name = ?"));
            sqlx::query(sql).bind(name).execute(&mut *transaction).await?;
        }
        transaction.commit_all(events).await
    }

    /// `condition` is SQL, so users' text must be bound to it.
    fn select(condition: &str) -> AssertSqlSafe<String> {
        AssertSqlSafe(format!("SELECT * FROM {} WHERE {condition}", R::TABLE))
    }

    fn from_row(row: SqliteRow) -> sqlx::Result<Self> {
        Ok(Self {
            request_id: row.try_get("request_id")?,
            requested: row.try_get("requested")?,
            record: decode_record(&row)?,
            is_absent: R::KEEPS_ABSENT && row.try_get("is_absent")?,
        })
    }
}
