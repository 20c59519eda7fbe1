//! The tables of the ports that have worked, and of their recent faults.

use std::path::Path;

use sqlx::SqliteConnection;
use weft_base::store::{self, Store, StoreError, to_sql};
use weft_host::model::PcieLink;

use super::{
    faults::{Counter, Rise},
    records::Record,
};
use crate::schema::SCHEMA;

#[derive(Clone, Default, PartialEq)]
pub(super) struct Saved {
    pub(super) records: Vec<Record>,
    pub(super) rises: Vec<Rise>,
}

type Row = (
    String,
    Option<i64>,
    Option<String>,
    String,
    Option<u32>,
    Option<u8>,
    Option<u32>,
    u32,
    String,
);

/// Leaves out the faults of other boots, since a cable is often replaced while the node is off.
pub(super) async fn load(database: &mut SqliteConnection, boot: &str) -> Result<Saved, StoreError> {
    let query = "SELECT port, node_guid, pci_address, hardware, rate_mbps, pcie_lanes, pcie_speed, \
                 members, boot_id FROM working_ports";
    let rows: Vec<Row> = sqlx::query_as(query).fetch_all(&mut *database).await?;
    let read = |(port, guid, address, hardware, rate_mbps, lanes, speed, members, boot): Row| {
        Some(Record {
            port: port.parse().ok()?,
            guid: guid.map(i64::cast_unsigned),
            address,
            hardware,
            rate_mbps,
            pcie: lanes.zip(speed).map(|(lanes, speed)| PcieLink { lanes, speed }),
            members,
            boot,
        })
    };
    let records = rows.into_iter().filter_map(read).collect();

    let query = "SELECT port, counter, interface, minute, amount FROM port_faults \
                 WHERE boot_id = ? AND boot_id != '' ORDER BY rowid";
    let rows = sqlx::query_as(query).bind(boot).fetch_all(database).await?;
    let read = |(port, name, interface, minute, amount): (String, String, _, u32, i64)| {
        let (port, counter) = (port.parse().ok()?, Counter::named(&name, interface)?);
        Some(Rise { port, counter, minute: minute.into(), amount: amount.try_into().ok()? })
    };
    Ok(Saved { records, rises: rows.into_iter().filter_map(read).collect() })
}

/// Without a daemon. `None` if there is no database, or it is damaged or too old to have the tables.
pub(super) async fn peek(folder: &Path, boot: &str) -> Option<Saved> {
    load(&mut store::peek(folder, &SCHEMA).await.ok()??, boot).await.ok()
}

pub(super) async fn save(store: &Store, saved: &Saved, boot: &str) -> Result<(), StoreError> {
    let mut transaction = store.begin_history().await?;
    sqlx::query("DELETE FROM working_ports").execute(&mut *transaction).await?;
    for record in &saved.records {
        sqlx::query("INSERT INTO working_ports VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)")
            .bind(record.port.to_string())
            .bind(record.guid.map(u64::cast_signed))
            .bind(&record.address)
            .bind(&record.hardware)
            .bind(record.rate_mbps)
            .bind(record.pcie.map(|link| link.lanes))
            .bind(record.pcie.map(|link| link.speed))
            .bind(record.members)
            .bind(&record.boot)
            .execute(&mut *transaction)
            .await?;
    }
    sqlx::query("DELETE FROM port_faults").execute(&mut *transaction).await?;
    for Rise { port, counter, minute, amount } in &saved.rises {
        sqlx::query("INSERT INTO port_faults VALUES (?, ?, ?, ?, ?, ?)")
            .bind(boot)
            .bind(port.to_string())
            .bind(counter.name)
            .bind(&counter.interface)
            .bind(to_sql(*minute))
            .bind(to_sql(*amount))
            .execute(&mut *transaction)
            .await?;
    }
    Ok(transaction.commit().await?)
}
