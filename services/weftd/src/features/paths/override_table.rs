//! The table of SA overrides.

use std::path::Path;

use sqlx::SqliteExecutor;
use weft::PortName;
use weft_base::store::{self, Store, StoreError, Transaction, time_from_sql, time_to_sql};

use super::layers::{Field, Override, Scope, Value};
use crate::schema::SCHEMA;

/// Every override that this version can read, those that have run out included.
pub(super) async fn sa_overrides(store: &Store) -> Result<Vec<(Scope, Override)>, StoreError> {
    read_overrides(store.readers()).await
}

/// The overrides in a state folder that a daemon may be using.
pub(crate) async fn peek_sa_overrides(folder: &Path) -> anyhow::Result<Vec<(Scope, Override)>> {
    let Some(mut database) = store::peek(folder, &SCHEMA).await? else {
        return Ok(Vec::new());
    };
    let has_table = sqlx::query("SELECT 1 FROM sqlite_schema WHERE name = 'sa_overrides'");
    match has_table.fetch_optional(&mut database).await.map_err(StoreError::from)? {
        Some(_) => Ok(read_overrides(&mut database).await?),
        None => Ok(Vec::new()),
    }
}

async fn read_overrides(
    database: impl SqliteExecutor<'_>,
) -> Result<Vec<(Scope, Override)>, StoreError> {
    let rows: Vec<(String, String, String, Option<i64>)> =
        sqlx::query_as("SELECT port, setting, value, expire_time FROM sa_overrides")
            .fetch_all(database)
            .await?;
    let read = |(port, setting, value, expire_time): (String, String, String, Option<i64>)| {
        let scope = if port.is_empty() { Some(None) } else { port.parse().ok().map(Some) };
        let known = scope.zip(Field::named(&setting).and_then(|field| Value::parse(field, &value)));
        if known.is_none() {
            tracing::warn!(
                ?port,
                ?setting,
                ?value,
                "ignoring an SA override that this version cannot read"
            );
        }
        let (scope, value) = known?;
        Some((scope, Override { value, expire_time: expire_time.map(time_from_sql) }))
    };
    Ok(rows.into_iter().filter_map(read).collect())
}

/// Replaces an override, or with `None`, removes it.
pub(super) async fn put_sa_override(
    transaction: &mut Transaction,
    scope: &Scope,
    field: Field,
    new: Option<Override>,
) -> Result<(), StoreError> {
    let port = scope.as_ref().map(PortName::to_string).unwrap_or_default();
    let query = match new {
        Some(Override { value, expire_time }) => sqlx::query(
            "REPLACE INTO sa_overrides (value, expire_time, port, setting) VALUES (?, ?, ?, ?)",
        )
        .bind(value.to_string())
        .bind(expire_time.map(time_to_sql)),
        None => sqlx::query("DELETE FROM sa_overrides WHERE port = ? AND setting = ?"),
    };
    query.bind(port).bind(field.name()).execute(&mut **transaction).await?;
    Ok(())
}
