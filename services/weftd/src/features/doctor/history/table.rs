//! The table of the ports that have worked.

use std::path::Path;

use sqlx::SqliteExecutor;
use weft_base::store::{self, Store, StoreError};
use weft_host::model::PcieLink;

use super::records::Record;
use crate::schema::SCHEMA;

type Row = (String, Option<i64>, Option<String>, String, Option<u32>, Option<u8>, Option<u32>, u32);

pub(super) async fn load(database: impl SqliteExecutor<'_>) -> Result<Vec<Record>, StoreError> {
    let query = "SELECT port, node_guid, pci_address, hardware, rate_mbps, pcie_lanes, pcie_speed, \
                 members FROM working_ports";
    let rows: Vec<Row> = sqlx::query_as(query).fetch_all(database).await?;
    let read = |(port, guid, address, hardware, rate_mbps, lanes, speed, members): Row| {
        Some(Record {
            port: port.parse().ok()?,
            guid: guid.map(i64::cast_unsigned),
            address,
            hardware,
            rate_mbps,
            pcie: lanes.zip(speed).map(|(lanes, speed)| PcieLink { lanes, speed }),
            members,
        })
    };
    Ok(rows.into_iter().filter_map(read).collect())
}

/// Without a daemon. `None` if there is no database, or it is damaged or too old to have the table.
pub(super) async fn peek(folder: &Path) -> Option<Vec<Record>> {
    load(&mut store::peek(folder, &SCHEMA).await.ok()??).await.ok()
}

pub(super) async fn save(store: &Store, records: &[Record]) -> Result<(), StoreError> {
    let mut transaction = store.begin_history().await?;
    sqlx::query("DELETE FROM working_ports").execute(&mut *transaction).await?;
    for record in records {
        sqlx::query("INSERT INTO working_ports VALUES (?, ?, ?, ?, ?, ?, ?, ?)")
            .bind(record.port.to_string())
            .bind(record.guid.map(u64::cast_signed))
            .bind(&record.address)
            .bind(&record.hardware)
            .bind(record.rate_mbps)
            .bind(record.pcie.map(|link| link.lanes))
            .bind(record.pcie.map(|link| link.speed))
            .bind(record.members)
            .execute(&mut *transaction)
            .await?;
    }
    Ok(transaction.commit().await?)
}
