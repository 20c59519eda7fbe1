//! The tables of peers: those that were created, and those that the file declares.

use prost::Message;
use sqlx::{Row, sqlite::SqliteRow};
use weft_proto::v1;

use super::{Store, StoreError, Transaction, decode_record};

pub(crate) struct StoredPeer {
    pub(crate) request_id: String,
    /// The encoded peer that the call with that `request_id` asked for.
    pub(crate) requested: Vec<u8>,
    pub(crate) record: v1::Peer,
}

impl Store {
    pub(crate) async fn peer(&self, name: &str) -> Result<Option<StoredPeer>, StoreError> {
        let query = sqlx::query("SELECT * FROM all_peers WHERE name = ?").bind(name);
        Ok(query.try_map(from_row).fetch_optional(self.readers()).await?)
    }

    /// The peer that a call with this `request_id` created.
    pub(crate) async fn peer_created_by(
        &self,
        request_id: &str,
    ) -> Result<Option<StoredPeer>, StoreError> {
        if request_id.is_empty() {
            return Ok(None);
        }
        let query = sqlx::query("SELECT * FROM peers WHERE request_id = ?").bind(request_id);
        Ok(query.try_map(from_row).fetch_optional(self.readers()).await?)
    }

    /// The first `limit` peers whose names come after `after`.
    pub(crate) async fn peers(&self, after: &str, limit: u32) -> Result<Vec<v1::Peer>, StoreError> {
        let query =
            sqlx::query("SELECT record FROM all_peers WHERE name > ? ORDER BY name LIMIT ?");
        let query = query.bind(after).bind(limit).try_map(|row| decode_record(&row));
        Ok(query.fetch_all(self.readers()).await?)
    }
}

impl Transaction {
    pub(crate) async fn insert_peer(&mut self, peer: &StoredPeer) -> Result<(), StoreError> {
        sqlx::query("INSERT INTO peers (name, request_id, requested, record) VALUES (?, ?, ?, ?)")
            .bind(&peer.record.name)
            .bind(&peer.request_id)
            .bind(&peer.requested)
            .bind(peer.record.encode_to_vec())
            .execute(&mut **self)
            .await?;
        Ok(())
    }

    pub(crate) async fn put_declared_peer(&mut self, peer: &v1::Peer) -> Result<(), StoreError> {
        let query = sqlx::query("REPLACE INTO declared_peers (name, record) VALUES (?, ?)");
        query.bind(&peer.name).bind(peer.encode_to_vec()).execute(&mut **self).await?;
        Ok(())
    }

    pub(crate) async fn delete_declared_peer(&mut self, name: &str) -> Result<(), StoreError> {
        let query = sqlx::query("DELETE FROM declared_peers WHERE name = ?");
        query.bind(name).execute(&mut **self).await?;
        Ok(())
    }

    pub(crate) async fn delete_peer(&mut self, name: &str) -> Result<(), StoreError> {
        sqlx::query("DELETE FROM peers WHERE name = ?").bind(name).execute(&mut **self).await?;
        Ok(())
    }
}

fn from_row(row: SqliteRow) -> sqlx::Result<StoredPeer> {
    Ok(StoredPeer {
        request_id: row.try_get("request_id")?,
        requested: row.try_get("requested")?,
        record: decode_record(&row)?,
    })
}
