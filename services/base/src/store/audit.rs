//! The table of audit records.

use std::collections::BTreeMap;

use prost::Message;
use sqlx::{QueryBuilder, Row, Sqlite, SqliteConnection, sqlite::SqliteRow};
use weft_proto::v1::AuditRecord;

use super::{MAX_PRUNED_AT_ONCE, Store, StoreError, decode_record, is_common, to_sql};
use crate::audit::Entry;

impl Store {
    pub async fn append_audit(&self, entries: &[Entry]) -> Result<(), StoreError> {
        let mut transaction = self.begin_history().await?;
        self.insert_audit(&mut transaction, entries).await?;
        self.noting_full(async { Ok(transaction.commit().await?) }).await
    }

    /// Adds `entries`, which must not be empty, and prunes the oldest of their classes.
    pub(super) async fn insert_audit(
        &self,
        transaction: &mut SqliteConnection,
        entries: &[Entry],
    ) -> Result<(), StoreError> {
        // SQLite runs the whole SELECT before it inserts, so every row sees the same `max(place)`.
        let mut insert = QueryBuilder::<Sqlite>::new(
            "INSERT INTO audit (class, place, caller, record)
             SELECT column1, coalesce((SELECT max(place) FROM audit WHERE class = column1), 0) + column2,
                 column3, column4 FROM (",
        );
        let mut classes = BTreeMap::<_, u32>::new();
        insert.push_values(entries, |mut row, Entry { class, record, .. }| {
            let nth = *classes.entry(*class).and_modify(|count| *count += 1).or_insert(1);
            row.push_bind(*class).push_bind(nth);
            row.push_bind(&record.caller).push_bind(record.encode_to_vec());
        });
        insert
            .push(")")
            .build()
            .persistent(is_common(entries.len()))
            .execute(&mut *transaction)
            .await?;
        let limit = self.0.settings.get().history_max_audit_records.value;
        for class in classes.into_keys() {
            sqlx::query(
                "DELETE FROM audit WHERE class = ?1 AND place <= min(
                     (SELECT max(place) FROM audit WHERE class = ?1) - ?2,
                     (SELECT min(place) FROM audit WHERE class = ?1) + ?3)",
            )
            .bind(class)
            .bind(limit)
            .bind(to_sql(MAX_PRUNED_AT_ONCE))
            .execute(&mut *transaction)
            .await?;
        }
        Ok(())
    }

    /// Up to `limit` records older than `before`, newest first. An empty `caller` matches all.
    pub async fn audit_before(
        &self,
        before: Option<u64>,
        caller: &str,
        limit: usize,
    ) -> Result<Vec<AuditRecord>, StoreError> {
        let mut query = QueryBuilder::<Sqlite>::new("SELECT sequence, record FROM audit WHERE ");
        if !caller.is_empty() {
            query.push("caller = ").push_bind(caller).push(" AND ");
        }
        query.push("sequence < ").push_bind(before.map_or(i64::MAX, to_sql));
        query.push(" ORDER BY sequence DESC LIMIT ").push_bind(to_sql(limit as u64));
        let from_row = |row: SqliteRow| {
            Ok(AuditRecord { sequence: row.try_get("sequence")?, ..decode_record(&row)? })
        };
        Ok(query.build().try_map(from_row).fetch_all(self.readers()).await?)
    }
}
