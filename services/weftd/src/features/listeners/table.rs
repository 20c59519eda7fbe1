//! The table of listeners.

use prost::Message;
use sqlx::{Row, sqlite::SqliteRow};
use weft::{BindingState, Transport};
use weft_base::{
    events::Event,
    store::{Change, Store, StoreError, decode_record},
};
use weft_proto::v1;

use super::Spec;
use crate::dataplane::enums::ProtoEnum;

#[derive(Clone)]
pub(super) struct StoredListener {
    pub(super) request_id: String,
    /// The encoded listener that the call with that `request_id` asked for, or that the file declares.
    pub(super) requested: Vec<u8>,
    /// What is in force, with the port that was picked and the fields that the API has overridden.
    pub(super) record: v1::Listener,
    /// The listener was removed from the file, and is kept only for its overrides.
    pub(super) is_absent: bool,
}

impl StoredListener {
    pub(super) fn is_declared(&self) -> bool {
        self.record.source() == v1::ResourceSource::File
    }

    /// The spec as the file declared it, without overrides.
    pub(super) fn declared(&self) -> Option<Spec> {
        let requested = v1::Listener::decode(&*self.requested).ok().filter(|_| self.is_declared());
        Spec::from_proto(&requested?).ok()
    }

    /// The transports whose loss degrades the listener. Sockets need no device, so they always count.
    pub(super) fn were_bound(&self) -> Vec<Transport> {
        let bound =
            self.record.bindings.iter().filter(|it| it.state != BindingState::Skipped.number());
        bound
            .filter_map(|it| Transport::from_number(it.transport))
            .chain([Transport::Sockets])
            .collect()
    }
}

pub(super) async fn get(store: &Store, name: &str) -> Result<Option<StoredListener>, StoreError> {
    let query = sqlx::query("SELECT * FROM listeners WHERE name = ?").bind(name);
    Ok(query.try_map(from_row).fetch_optional(store.readers()).await?)
}

/// The listener that a call with this `request_id` created.
pub(super) async fn created_by(
    store: &Store,
    request_id: &str,
) -> Result<Option<StoredListener>, StoreError> {
    let query =
        sqlx::query("SELECT * FROM listeners WHERE request_id = ?1 AND ?1 != ''").bind(request_id);
    Ok(query.try_map(from_row).fetch_optional(store.readers()).await?)
}

pub(super) async fn all(store: &Store) -> Result<Vec<StoredListener>, StoreError> {
    Ok(sqlx::query("SELECT * FROM listeners").try_map(from_row).fetch_all(store.readers()).await?)
}

/// The first `limit` listeners that are not absent, and whose names come after `after`.
pub(super) async fn list(
    store: &Store,
    after: &str,
    limit: u32,
) -> Result<Vec<StoredListener>, StoreError> {
    let query = sqlx::query(
        "SELECT * FROM listeners WHERE name > ? AND NOT is_absent ORDER BY name LIMIT ?",
    );
    Ok(query.bind(after).bind(limit).try_map(from_row).fetch_all(store.readers()).await?)
}

/// Stores `put`, removes `delete`, and records `events`, in one commit.
pub(super) async fn commit(
    change: &Change,
    put: &[StoredListener],
    delete: &[String],
    events: &[Event],
) -> Result<(), StoreError> {
    let mut transaction = change.begin().await?;
    for StoredListener { request_id, requested, record, is_absent } in put {
        sqlx::query("REPLACE INTO listeners (name, request_id, requested, record, is_absent) VALUES (?, ?, ?, ?, ?)")
            .bind(&record.name).bind(request_id).bind(requested).bind(record.encode_to_vec()).bind(is_absent)
            .execute(&mut *transaction).await?;
    }
    for name in delete {
        sqlx::query("DELETE FROM listeners WHERE name = ?")
            .bind(name)
            .execute(&mut *transaction)
            .await?;
    }
    transaction.commit_all(events).await
}

fn from_row(row: SqliteRow) -> sqlx::Result<StoredListener> {
    Ok(StoredListener {
        request_id: row.try_get("request_id")?,
        requested: row.try_get("requested")?,
        record: decode_record(&row)?,
        is_absent: row.try_get("is_absent")?,
    })
}
