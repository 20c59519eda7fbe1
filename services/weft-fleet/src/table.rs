//! The incidents and the marks in SQLite.

use std::time::SystemTime;

use prost::Message;
use sqlx::{Row, sqlite::SqliteRow};
use weft_base::store::{
    MAX_PRUNED_AT_ONCE, Schema, Store, StoreError, decode_record, time_from_sql, time_to_sql,
    to_sql,
};
use weft_proto::v1::Incident;

use crate::{policy::Marks, tracker::Record};

pub(crate) static SCHEMA: Schema =
    Schema { migrations: sqlx::migrate!(), history: &["incidents"], after_backup: "" };

type Result<T> = std::result::Result<T, StoreError>;

#[derive(Clone)]
pub(crate) struct Table(pub(crate) Store);

impl Table {
    /// The open incidents, the highest id, and the marks.
    pub(crate) async fn load(&self) -> Result<(Vec<Record>, u64, Marks)> {
        let readers = self.0.readers();
        let record = |row: SqliteRow| {
            let last_seen = time_from_sql(row.try_get("last_seen")?);
            Ok(Record { incident: decode_record(&row)?, last_seen })
        };
        let open = sqlx::query("SELECT last_seen, record FROM incidents WHERE is_open");
        let last_id = sqlx::query_scalar("SELECT coalesce(max(id), 0) FROM incidents");
        let marks = sqlx::query_as("SELECT node, reason FROM marks");
        Ok((
            open.try_map(record).fetch_all(readers).await?,
            last_id.fetch_one(readers).await?,
            marks.fetch_all(readers).await?.into_iter().collect(),
        ))
    }

    /// Also removes the ended incidents that are not among the latest `keep`.
    pub(crate) async fn save(
        &self,
        records: impl Iterator<Item = &Record>,
        marks: &Marks,
        keep: u32,
    ) -> Result<()> {
        let write = async {
            let mut transaction = self.0.begin_history().await?;
            for Record { incident, last_seen } in records {
                sqlx::query("REPLACE INTO incidents VALUES (?, ?, ?, ?)")
                    .bind(to_sql(incident.id))
                    .bind(incident.end_time.is_none())
                    .bind(time_to_sql(*last_seen))
                    .bind(incident.encode_to_vec())
                    .execute(&mut *transaction)
                    .await?;
            }
            let prune = sqlx::query(
                "DELETE FROM incidents WHERE id IN (SELECT id FROM incidents
                 WHERE NOT is_open AND id <= (SELECT max(id) FROM incidents) - ? ORDER BY id LIMIT ?)",
            );
            prune.bind(keep).bind(to_sql(MAX_PRUNED_AT_ONCE)).execute(&mut *transaction).await?;
            sqlx::query("DELETE FROM marks").execute(&mut *transaction).await?;
            for (node, reason) in marks {
                let insert = sqlx::query("INSERT INTO marks VALUES (?, ?)").bind(node).bind(reason);
                insert.execute(&mut *transaction).await?;
            }
            Ok(transaction.commit().await?)
        };
        self.0.observe("incidents", write).await
    }

    /// Those with an id up to `last` that are open or ended after `since`, newest first.
    pub(crate) async fn list(
        &self,
        last: u64,
        since: SystemTime,
        limit: usize,
    ) -> Result<Vec<Incident>> {
        let query = sqlx::query(
            "SELECT record FROM incidents WHERE id <= ? AND (is_open OR last_seen > ?)
             ORDER BY id DESC LIMIT ?",
        );
        let query = query.bind(to_sql(last)).bind(time_to_sql(since)).bind(to_sql(limit as u64));
        Ok(query.try_map(|row| decode_record(&row)).fetch_all(self.0.readers()).await?)
    }
}
