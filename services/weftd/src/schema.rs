//! What weftd keeps in its database. Each feature's `table.rs` has the queries.

use weft_base::store::Schema;

pub(crate) static SCHEMA: Schema = Schema {
    migrations: sqlx::migrate!(),
    history: &["connections", "path_snapshots"],
    // A start from the backup would take these for the connections of a crash.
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
