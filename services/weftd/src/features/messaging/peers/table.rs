//! The table of peers. Learned ones are not stored.

use prost::Message;
use sqlx::{Row, sqlite::SqliteRow};
use weft_base::{
    events::Event,
    store::{Change, Store, StoreError, decode_record},
};
use weft_proto::v1;

pub(super) struct StoredPeer {
    pub(super) request_id: String,
    /// The encoded peer that the call with that `request_id` asked for.
    pub(super) requested: Vec<u8>,
    pub(super) record: v1::Peer,
}

pub(super) fn is_declared(record: &v1::Peer) -> bool {
    record.source() == v1::ResourceSource::File
}

pub(super) async fn get(store: &Store, name: &str) -> Result<Option<v1::Peer>, StoreError> {
    let query = sqlx::query("SELECT record FROM peers WHERE name = ?").bind(name);
    Ok(query.try_map(|row| decode_record(&row)).fetch_optional(store.readers()).await?)
}

/// The peer that a call with this `request_id` created.
pub(super) async fn created_by(
    store: &Store,
    request_id: &str,
) -> Result<Option<StoredPeer>, StoreError> {
    if request_id.is_empty() {
        return Ok(None);
    }
    let from_row = |row: SqliteRow| {
        Ok(StoredPeer {
            request_id: request_id.into(),
            requested: row.try_get("requested")?,
            record: decode_record(&row)?,
        })
    };
    let query = sqlx::query("SELECT * FROM peers WHERE request_id = ?").bind(request_id);
    Ok(query.try_map(from_row).fetch_optional(store.readers()).await?)
}

/// The first `limit` peers whose names come after `after`.
pub(super) async fn list(
    store: &Store,
    after: &str,
    limit: u32,
) -> Result<Vec<v1::Peer>, StoreError> {
    let query = sqlx::query("SELECT record FROM peers WHERE name > ? ORDER BY name LIMIT ?");
    Ok(query
        .bind(after)
        .bind(limit)
        .try_map(|row| decode_record(&row))
        .fetch_all(store.readers())
        .await?)
}

/// Stores `put`, removes `delete`, and records `events`, in one commit.
pub(super) async fn commit(
    change: &Change,
    put: &[StoredPeer],
    delete: &[String],
    events: &[Event],
) -> Result<(), StoreError> {
    let mut transaction = change.begin().await?;
    for StoredPeer { request_id, requested, record } in put {
        sqlx::query("REPLACE INTO peers (name, request_id, requested, record) VALUES (?, ?, ?, ?)")
            .bind(&record.name)
            .bind(request_id)
            .bind(requested)
            .bind(record.encode_to_vec())
            .execute(&mut *transaction)
            .await?;
    }
    for name in delete {
        sqlx::query("DELETE FROM peers WHERE name = ?")
            .bind(name)
            .execute(&mut *transaction)
            .await?;
    }
    transaction.commit_all(events).await
}
