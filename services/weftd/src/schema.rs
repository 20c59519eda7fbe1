//! weftd's database schema. The queries are in each feature's `*table.rs`.

use weft_base::store::Schema;

pub(crate) static SCHEMA: Schema = Schema {
    migrations: sqlx::migrate!(),
    history: &["connections", "path_reports", "path_snapshots"],
    // Otherwise a start from the backup would record the open connections as crashed.
    after_backup: "DELETE FROM open_connections",
};

#[cfg(test)]
pub(crate) async fn open_for_test(folder: &tempfile::TempDir) -> weft_base::store::Store {
    use weft_base::{
        events::Events,
        settings::{Group, Live},
        store::{Settings, Store},
        telemetry::Metrics,
    };

    let (metrics, settings) = (Metrics::default(), Live::fixed(Settings::defaults().unwrap()));
    Store::open(folder.path(), &SCHEMA, settings, Events::new(&metrics).unwrap(), &metrics)
        .await
        .unwrap()
}
