//! `weftctl backup`, and restoring as the manual says.

use std::{cell::Cell, os::unix::fs::MetadataExt};

use tonic::transport::Endpoint;

use super::*;
use crate::{
    harness::error_reason,
    sa::client::{Port, depth},
};

/// Makes a backup a stream of many items.
const BULK: &str = "INSERT INTO path_snapshots VALUES ('gone0:1', 0, 0, 9e18, randomblob(3 << 20))";

#[tokio::test]
async fn a_backup_that_is_not_read_holds_up_only_other_backups() {
    let mut daemon = Daemon::start().await;
    restart_after(&mut daemon, BULK).await;
    let deaf = Endpoint::from_shared(daemon.address()).unwrap().initial_stream_window_size(1);
    let mut deaf = node_service_client::NodeServiceClient::new(deaf.connect().await.unwrap());
    let unread = deaf.back_up_database(BackUpDatabaseRequest {}).await.unwrap();
    table(&daemon, "sa set --depth 2").await;
    let second = daemon.node().back_up_database(BackUpDatabaseRequest {}).await;
    assert_eq!(error_reason(&second.unwrap_err()), "BACKUP_UNDER_WAY");
    drop(unread);
    daemon.node().back_up_database(BackUpDatabaseRequest {}).await.unwrap();
}

#[tokio::test]
async fn a_backup_taken_during_changes_is_sound_and_can_be_restored() {
    let (mut daemon, address) = (Daemon::start().await, private_address());
    table(&daemon, &format!("listener create echo {address} --echo")).await;
    restart_after(&mut daemon, BULK).await;

    let (copy, is_done) = (daemon.folder().join("copy.db"), Cell::new(false));
    let changes = async {
        for n in (1..1000).cycle().take_while(|_| !is_done.get()) {
            Port(&daemon, "").set(depth(n)).await;
        }
    };
    let back_up = async {
        daemon.event(|event| event.kind == "sa.settings_updated").await;
        let summary = json(&daemon, &format!("backup {}", copy.display())).await;
        is_done.set(true);
        summary
    };
    let summary = tokio::join!(changes, back_up).1;
    let saved = copy.metadata().unwrap();
    assert_eq!(summary["length"], saved.len().to_string());
    assert_eq!(saved.mode() & 0o777, 0o600);
    assert!(!daemon.state_dir().join("weft.tmp").exists());
    assert_sound(&copy).await;
    let is_of_one_moment = "SELECT message LIKE '% set to ' || (SELECT value FROM sa_overrides)
         FROM events WHERE kind = 'sa.settings_updated' ORDER BY sequence DESC";
    assert_eq!(number(&copy, is_of_one_moment).await, 1);
    let has_record = async || table(&daemon, "audit --limit 100").await.contains("BackUpDatabase");
    eventually("its audit record", async || has_record().await.then_some(())).await;

    daemon.kill().await;
    daemon.restart().await;
    table(&daemon, &format!("listener create later {}", private_address())).await;
    assert_eq!(echo(&daemon.api(), &address).await.unwrap(), "3-1");
    daemon.kill().await;
    fs::copy(&copy, database(&daemon)).unwrap();
    let refused = daemon.run_again().await;
    refused.failed(1, "weft.db-wal is the log of the database that this one replaced");

    for name in ["weft.db", "weft.db-wal", "weft.db-shm"] {
        fs::rename(daemon.state_dir().join(name), daemon.folder().join(name)).unwrap();
    }
    fs::copy(&copy, database(&daemon)).unwrap();
    daemon.restart().await;
    assert_eq!(names(&daemon).await, ["echo"]);
    assert_eq!(echo(&daemon.api(), &address).await.unwrap(), "4-1");
    table(&daemon, "listener delete echo").await;
}

#[tokio::test]
async fn restoring_a_backup_invents_no_crash() {
    let (mut daemon, address) = (Daemon::start().await, private_address());
    table(&daemon, &format!("listener create echo {address} --echo")).await;
    let id = daemon.api().connect(target(&address)).await.unwrap().id;
    let (file, copy) = (database(&daemon), daemon.folder().join("copy.db"));
    let open = "SELECT count(*) FROM open_connections";
    eventually("both ends to be stored", async || (number(&file, open).await == 2).then_some(()))
        .await;
    table(&daemon, &format!("backup {}", copy.display())).await;
    assert_eq!(number(&file, open).await, 2);

    daemon.terminate().await;
    for name in ["weft.db-wal", "weft.db-shm"] {
        // A clean stop may have removed it.
        let _ = fs::remove_file(daemon.state_dir().join(name));
    }
    fs::copy(&copy, &file).unwrap();
    daemon.restart().await;
    assert_eq!(daemon.api().connection(&id).await.unwrap_err().code(), tonic::Code::NotFound);
}

#[tokio::test]
async fn a_backup_replaces_no_file_and_one_that_is_cut_short_leaves_none() {
    let mut daemon = Daemon::start().await;
    let folder = tempfile::tempdir().unwrap();
    let to = |name: &str| format!("backup {}", folder.path().join(name).display());
    ctl(&daemon, &format!("backup {}", database(&daemon).display())).await.failed(1, "it exists");
    ctl(&daemon, &to("absent/copy.db")).await.failed(1, "No such file");
    ctl(&daemon, "-o json backup -").await.failed(2, "name a file");

    let bulk = "INSERT INTO path_snapshots VALUES ('gone0:1', 0, 0, 9e18, zeroblob(8 << 20))";
    execute(&database(&daemon), bulk).await;
    // A client that does not read holds up no change, and one that has gone, no backup.
    let unread = daemon.node().back_up_database(BackUpDatabaseRequest {}).await.unwrap();
    table(&daemon, "sa set --depth 2").await;
    drop(unread);
    let piped = daemon.weftctl_command(&["backup", "-"]).output().await.unwrap();
    assert!(piped.status.success(), "{}", String::from_utf8_lossy(&piped.stderr));
    let copy = daemon.folder().join("piped.db");
    fs::write(&copy, piped.stdout).unwrap();
    assert_sound(&copy).await;
    assert_eq!(number(&copy, "SELECT count(*) FROM sa_overrides").await, 1);

    // The next waits for its turn, and so is under way at the kill.
    let _unread = daemon.node().back_up_database(BackUpDatabaseRequest {}).await.unwrap();
    let path = folder.path().join("copy.db");
    let mut waiting = daemon.weftctl_command(&["backup", path.to_str().unwrap()]);
    let count = || fs::read_dir(folder.path()).unwrap().count();
    let kill = async {
        eventually("a draft", async || (count() == 1).then_some(())).await;
        daemon.kill().await;
    };
    tokio::join!(crate::harness::run(&mut waiting), kill).0.failed(1, "weftd");
    assert_eq!(count(), 0);
}
