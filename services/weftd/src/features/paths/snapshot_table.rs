//! The table of path cache snapshots.

use std::time::{Duration, SystemTime};

use prost::Message;
use weft::{
    PortName,
    sa::{CachedPath, Destination, Lid, PKey, PathQuery, PathRecord, Port},
};
use weft_base::store::{Store, StoreError, Transaction, time_from_sql, time_to_sql};

/// The label of these writes in the metrics.
pub(super) const WRITES: &str = "paths";

#[derive(Message)]
struct Batch {
    #[prost(message, repeated, tag = "1")]
    entries: Vec<Entry>,
}

/// A path, and the query that it answers.
#[derive(Message)]
struct Entry {
    /// The 64 bytes that the SA sent.
    #[prost(bytes = "vec", tag = "1")]
    path: Vec<u8>,
    /// The path's age when the batch was saved.
    #[prost(uint64, tag = "2")]
    age_seconds: u64,
    /// Whether the query named the path's LID, rather than its GID.
    #[prost(bool, tag = "3")]
    by_lid: bool,
    #[prost(uint32, optional, tag = "4")]
    pkey: Option<u32>,
    #[prost(uint32, optional, tag = "5")]
    source_lid: Option<u32>,
    #[prost(uint32, tag = "6")]
    qos_class: u32,
    #[prost(uint32, tag = "7")]
    traffic_class: u32,
    #[prost(uint64, tag = "8")]
    service_id: u64,
}

impl Entry {
    fn new(&CachedPath { query, path, age, .. }: &CachedPath) -> Self {
        Self {
            path: path.to_bytes().into(),
            age_seconds: age.as_secs(),
            by_lid: matches!(query.destination, Destination::Lid(_)),
            pkey: query.pkey.map(|pkey| pkey.0.into()),
            source_lid: query.source_lid.map(|lid| lid.0.into()),
            qos_class: query.qos_class.into(),
            traffic_class: query.traffic_class.into(),
            service_id: query.service_id,
        }
    }

    fn read(&self, since_saved: Duration) -> Option<CachedPath> {
        let path = PathRecord::from_bytes(&self.path)?;
        let mut query = PathQuery::new(if self.by_lid {
            Destination::Lid(path.destination_lid)
        } else {
            Destination::Gid(path.destination_gid)
        });
        query.pkey = self.pkey.map(PKey::try_from).transpose().ok()?;
        query.source_lid = self.source_lid.map(u16::try_from).transpose().ok()?.map(Lid);
        query.qos_class = self.qos_class.try_into().ok()?;
        query.traffic_class = self.traffic_class.try_into().ok()?;
        query.service_id = self.service_id;
        let age = Duration::from_secs(self.age_seconds).saturating_add(since_saved);
        Some(CachedPath::new(query, path, age))
    }
}

/// The port's first batch after `after`, with its number. What cannot be read is left out.
pub(super) async fn path_batch(
    store: &Store,
    port: &Port,
    after: Option<u32>,
) -> Result<Option<(u32, Vec<CachedPath>)>, StoreError> {
    let row: Option<(u32, i64, Vec<u8>)> = sqlx::query_as(
        "SELECT batch, save_time, record FROM path_snapshots
             WHERE port = ? AND simulated = ? AND batch > ? ORDER BY batch LIMIT 1",
    )
    .bind(port.name().to_string())
    .bind(port.is_simulated())
    .bind(after.map_or(-1, i64::from))
    .fetch_optional(store.readers())
    .await?;
    Ok(row.map(|(number, save_time, record)| {
        let since_saved = time_from_sql(save_time).elapsed().unwrap_or_default();
        let batch = Batch::decode(&*record).unwrap_or_else(|error| {
            tracing::warn!(port = %port.name(), "ignoring part of a path snapshot: {error}");
            Batch::default()
        });
        (number, batch.entries.iter().filter_map(|entry| entry.read(since_saved)).collect())
    }))
}

/// Replaces one of the port's batches.
pub(super) async fn put_path_batch(
    store: &Store,
    port: &Port,
    number: u32,
    paths: &[CachedPath],
) -> Result<(), StoreError> {
    let record = Batch { entries: paths.iter().map(Entry::new).collect() }.encode_to_vec();
    let replace = sqlx::query(
        "REPLACE INTO path_snapshots (port, simulated, batch, save_time, record)
             VALUES (?, ?, ?, ?, ?)",
    )
    .bind(port.name().to_string())
    .bind(port.is_simulated())
    .bind(number)
    .bind(time_to_sql(SystemTime::now()))
    .bind(record);
    let write = async { Ok(replace.execute(store.writer().await?).await?) };
    store.observe(WRITES, write).await?;
    Ok(())
}

/// Removes the port's batches from the number `first` up.
pub(super) async fn trim_path_batches(
    store: &Store,
    port: &Port,
    first: u32,
) -> Result<(), StoreError> {
    sqlx::query("DELETE FROM path_snapshots WHERE port = ? AND simulated = ? AND batch >= ?")
        .bind(port.name().to_string())
        .bind(port.is_simulated())
        .bind(first)
        .execute(store.writer().await?)
        .await?;
    Ok(())
}

/// Removes the batches of any port that were saved before `before`, or with `None`, all.
pub(super) async fn prune_path_batches(
    store: &Store,
    before: Option<SystemTime>,
) -> Result<(), StoreError> {
    sqlx::query("DELETE FROM path_snapshots WHERE save_time < ?")
        .bind(before.map_or(i64::MAX, time_to_sql))
        .execute(store.writer().await?)
        .await?;
    Ok(())
}

/// Removes one port's snapshot, or with `None`, every port's.
pub(super) async fn delete_path_snapshots(
    transaction: &mut Transaction,
    port: Option<&PortName>,
) -> Result<(), StoreError> {
    sqlx::query("DELETE FROM path_snapshots WHERE port = coalesce(?, port)")
        .bind(port.map(PortName::to_string))
        .execute(&mut **transaction)
        .await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use weft::sa::{Config, Sa};

    use super::*;

    /// A store that holds one batch of the simulated port, and what is in that batch.
    async fn with_a_batch(folder: &tempfile::TempDir) -> (Store, Port, Vec<CachedPath>) {
        let mut config = Config::default();
        config.simulated_hosts = Some(1);
        let port = Sa::start(config).unwrap().port(&"sim0:1".parse().unwrap()).unwrap();
        let path = PathRecord::from_bytes(&[0x81; 64]).unwrap();
        let mut full = PathQuery::new(Destination::Lid(path.destination_lid));
        (full.pkey, full.source_lid) = (Some(PKey(0x8123)), Some(Lid(9)));
        (full.qos_class, full.traffic_class, full.service_id) = (4095, 7, u64::MAX);
        let paths = [full, PathQuery::new(Destination::Gid(path.destination_gid))]
            .map(|query| CachedPath::new(query, path, Duration::from_secs(90)));
        let store = crate::schema::open_for_test(folder).await;
        put_path_batch(&store, &port, 3, &paths).await.unwrap();
        (store, port, paths.into())
    }

    async fn alter(store: &Store, statement: &'static str) {
        sqlx::query(statement).execute(store.writer().await.unwrap()).await.unwrap();
    }

    #[tokio::test]
    async fn paths_read_back_older_by_the_time_on_disk_until_they_are_pruned() {
        let folder = tempfile::tempdir().unwrap();
        let (store, port, saved) = with_a_batch(&folder).await;
        alter(&store, "UPDATE path_snapshots SET save_time = save_time - 3600000000000").await;
        let ago = |seconds| Some(SystemTime::now() - Duration::from_secs(seconds));

        prune_path_batches(&store, ago(7200)).await.unwrap();
        let (number, read) = path_batch(&store, &port, None).await.unwrap().unwrap();
        let content = |cached: &CachedPath| (cached.query, cached.path);
        assert!(read.iter().map(content).eq(saved.iter().map(content)), "{read:?}");
        assert!(read[0].age >= Duration::from_secs(3690));
        assert!(path_batch(&store, &port, Some(number)).await.unwrap().is_none());

        prune_path_batches(&store, ago(1800)).await.unwrap();
        assert!(path_batch(&store, &port, None).await.unwrap().is_none());
    }

    #[tokio::test]
    async fn a_real_and_a_simulated_port_of_one_name_share_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let (store, port, _) = with_a_batch(&folder).await;
        alter(&store, "UPDATE path_snapshots SET simulated = NOT simulated").await;
        assert!(path_batch(&store, &port, None).await.unwrap().is_none());
    }

    #[tokio::test]
    async fn a_damaged_batch_is_passed_over() {
        let folder = tempfile::tempdir().unwrap();
        let (store, port, _) = with_a_batch(&folder).await;
        alter(&store, "UPDATE path_snapshots SET record = substr(record, 1, 30)").await;
        let (number, read) = path_batch(&store, &port, None).await.unwrap().unwrap();
        assert_eq!((number, read.len()), (3, 0));
    }
}
