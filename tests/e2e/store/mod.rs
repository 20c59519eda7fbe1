//! The database: kills, a full disk, damage, backups, and what earlier releases left.

mod backup;
mod crashes;
mod damage;
mod disk;
mod fixtures;
mod history;
mod messages;
mod writer;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection as _, SqliteConnection, sqlite::SqliteConnectOptions,
};
use weft_proto::v1::*;

use crate::{
    cli::{ctl, json, table},
    doctor::{diagnose, found},
    harness::{Api, Daemon, TIMEOUT, eventually, in_time},
    listeners::target,
    messaging::private_address,
};

pub(crate) fn database(daemon: &Daemon) -> PathBuf {
    daemon.state_dir().join("weft.db")
}

async fn open(file: &Path) -> SqliteConnection {
    let options = SqliteConnectOptions::new().filename(file).create_if_missing(true);
    options.busy_timeout(TIMEOUT).connect().await.unwrap()
}

pub(crate) async fn execute(file: &Path, statements: &str) {
    let mut database = open(file).await;
    sqlx::raw_sql(AssertSqlSafe(statements.to_owned())).execute(&mut database).await.unwrap();
    database.close().await.unwrap();
}

/// Runs statements on the daemon's database, between two of its runs.
pub(crate) async fn restart_after(daemon: &mut Daemon, statements: &str) {
    assert!(daemon.terminate().await.success());
    execute(&database(daemon), statements).await;
    daemon.restart().await;
}

pub(crate) async fn number(file: &Path, query: &str) -> u64 {
    let mut database = open(file).await;
    let query = sqlx::query_scalar(AssertSqlSafe(query.to_owned()));
    let number = query.fetch_one(&mut database).await.unwrap();
    database.close().await.unwrap();
    number
}

async fn assert_sound(file: &Path) {
    let mut database = open(file).await;
    let report = sqlx::query_scalar::<_, String>("PRAGMA integrity_check");
    assert_eq!(report.fetch_all(&mut database).await.unwrap(), ["ok"]);
    database.close().await.unwrap();
}

/// A folder's files, but for the lock, in which each start writes its pid.
#[derive(Clone, Default, PartialEq)]
struct Files(BTreeMap<String, Vec<u8>>);

impl Files {
    fn read(folder: &Path) -> Self {
        let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
        let files = entries.filter(|it| it.path().is_file() && it.file_name() != "weftd.lock");
        let read = |it: fs::DirEntry| {
            (it.file_name().into_string().unwrap(), fs::read(it.path()).unwrap())
        };
        Self(files.map(read).collect())
    }

    /// Makes them all that `folder` holds.
    fn write(&self, folder: &Path) {
        fs::remove_dir_all(folder).unwrap();
        fs::create_dir(folder).unwrap();
        self.0.iter().for_each(|(name, bytes)| fs::write(folder.join(name), bytes).unwrap());
    }
}

async fn names(daemon: &Daemon) -> Vec<String> {
    daemon.api().all_listeners().await.into_iter().map(|listener| listener.name).collect()
}

/// Has a message echoed on a new connection, and gives its id.
async fn echo(api: &Api, address: &str) -> Result<String, tonic::Status> {
    let id = api.connect(target(address)).await?.id;
    api.send(&id, 1, "ping").await?;
    assert_eq!(api.receive(&id).await?, (1, "ping".into()));
    api.close(&id, false).await?;
    Ok(id)
}

/// Waits until both probes pass with this warning, or with none.
pub(crate) async fn health_says(daemon: &Daemon, warning: Option<&str>) {
    for path in ["/healthz", "/readyz"] {
        eventually(path, async || {
            let (status, body) = daemon.get(path).await;
            assert_eq!(status, 200, "{body}");
            warning.map_or(body == "ok\n", |warning| body.contains(warning)).then_some(())
        })
        .await;
    }
}
