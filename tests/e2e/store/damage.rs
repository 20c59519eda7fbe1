//! Databases that weftd must refuse, and leave as they are.

use std::os::unix::fs::{FileExt, symlink};

use fastrand::Rng;

use super::*;
use crate::harness::{binary, command, error_reason, run};

const PAGE: usize = 4096;
const DAMAGED: &str = "the database is damaged; restore a backup";

type Damage = fn(&mut Vec<u8>);

fn middle_page(file: &mut [u8]) -> &mut [u8] {
    let start = file.len() / 2 / PAGE * PAGE;
    &mut file[start..start + PAGE]
}

/// A stopped daemon, most of whose database is events.
async fn with_history() -> Daemon {
    let mut daemon = Daemon::start().await;
    table(&daemon, &format!("listener create door {}", private_address())).await;
    daemon.terminate().await;
    let events =
        "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers LIMIT 2000)
         INSERT INTO events (time, severity, kind, subject, message)
         SELECT n, 1, 'filler', '', hex(zeroblob(200)) FROM numbers";
    execute(&database(&daemon), events).await;
    daemon
}

async fn assert_refused(daemon: &Daemon, what: &str, advice: &str) {
    let before = Files::read(&daemon.state_dir());
    let outcome = daemon.run_again().await;
    assert!(outcome.code == Some(1) && outcome.stderr.contains(advice), "{what}: {outcome:?}");
    assert!(Files::read(&daemon.state_dir()) == before, "{what}: the files were changed");
}

#[tokio::test]
async fn a_damaged_database_is_refused_with_advice_and_left_as_it_is() {
    let mut daemon = with_history().await;
    let folder = daemon.state_dir();
    let stopped = Files::read(&folder);
    daemon.restart().await;
    table(&daemon, "sa set --depth 2").await;
    daemon.kill().await;
    let killed = Files::read(&folder);
    assert!(!killed.0["weft.db-wal"].is_empty() && !stopped.0.contains_key("weft.db-wal"));

    let damages: [(&str, Damage); 9] = [
        ("its first bytes", |file| file[..8].fill(0)),
        ("its page size", |file| file[16..18].fill(0x33)),
        ("its versions", |file| file[18] = 9),
        ("a page of zeros", |file| middle_page(file).fill(0)),
        ("a page of noise", |file| Rng::with_seed(1).fill(middle_page(file))),
        ("half of it", |file| file.truncate(file.len() / 2 / PAGE * PAGE)),
        ("all but 100 bytes", |file| file.truncate(100)),
        ("an empty file", Vec::clear),
        ("text", |file| *file = b"name = \"alpha\"\n\n".repeat(512)),
    ];
    for (state, sound) in [("stopped", &stopped), ("killed", &killed)] {
        for (what, damage) in damages {
            let mut files = sound.clone();
            damage(files.0.get_mut("weft.db").unwrap());
            files.write(&folder);
            assert_refused(&daemon, &format!("{what}, when {state}"), DAMAGED).await;
        }
    }

    let mut files = stopped.clone();
    middle_page(files.0.get_mut("weft.db").unwrap()).fill(0);
    files.write(&folder);
    let mut check = command(binary("weftd"));
    let checked = run(check.arg("--check").arg("--state-dir").arg(&folder)).await;
    // The package's upgrade looks for this.
    assert!(checked.stderr.contains("state.database: "), "{checked:?}");
    checked.failed(1, DAMAGED);

    Files::default().write(&folder);
    execute(&database(&daemon), "CREATE TABLE recipes (name)").await;
    assert_refused(&daemon, "another program's database", DAMAGED).await;

    killed.write(&folder);
    fs::remove_file(database(&daemon)).unwrap();
    assert_refused(&daemon, "a log alone", "put it back, or move weft.db-wal away").await;

    let mut files = killed.clone();
    files.0.get_mut("weft.db-wal").unwrap()[..8].fill(0);
    files.write(&folder);
    assert_refused(&daemon, "its log's first bytes", DAMAGED).await;

    // A kill can cut the log anywhere, and that is no damage.
    for length in [0, 10, 32, 100, PAGE + 100, usize::MAX] {
        let mut files = killed.clone();
        files.0.get_mut("weft.db-wal").unwrap().truncate(length);
        files.write(&folder);
        daemon.restart().await;
        assert_eq!(names(&daemon).await, ["door"]);
        daemon.kill().await;
    }
}

#[tokio::test]
async fn another_versions_database_is_refused_even_if_only_its_log_says_so() {
    for (change, advice) in [
        ("PRAGMA user_version = 9999", "reads up to"),
        ("UPDATE _sqlx_migrations SET checksum = x'00' WHERE version = 2", "use the weftd that"),
    ] {
        let mut daemon = Daemon::start().await;
        execute(&database(&daemon), change).await;
        daemon.kill().await;
        assert!(daemon.state_dir().join("weft.db-wal").exists());
        assert_refused(&daemon, "in the log", advice).await;
        // Closing it folds the log in.
        assert_sound(&database(&daemon)).await;
        assert_refused(&daemon, "in the file", advice).await;
    }
}

#[tokio::test]
async fn a_link_to_the_database_is_never_replaced_and_its_log_is_found() {
    let builder = Daemon::builder();
    let (disk, away) = (builder.state_dir().join("disk"), builder.state_dir().join("away"));
    fs::create_dir_all(&disk).unwrap();
    symlink(disk.join("other.db"), builder.state_dir().join("weft.db")).unwrap();
    let mut daemon = builder.start().await;
    table(&daemon, &format!("listener create door {}", private_address())).await;
    daemon.kill().await;

    fs::rename(&disk, &away).unwrap();
    assert_refused(&daemon, "a disk that is not mounted", "cannot open the database").await;
    fs::rename(&away, &disk).unwrap();
    daemon.restart().await;
    assert_eq!(names(&daemon).await, ["door"]);

    execute(&database(&daemon), "PRAGMA user_version = 9999").await;
    daemon.kill().await;
    assert_refused(&daemon, "a newer format, in the log", "reads up to").await;
}

#[tokio::test]
async fn a_large_database_has_its_intent_checked_before_the_start_and_its_history_after() {
    let mut daemon = with_history().await;
    let path = database(&daemon);
    let bulk = "INSERT INTO path_snapshots VALUES ('gone0:1', 0, 0, 9e18, zeroblob(65 << 20))";
    execute(&path, bulk).await;
    let listeners = number(&path, "SELECT rootpage FROM sqlite_schema WHERE name = 'listeners'");
    let listeners = (listeners.await - 1) * PAGE as u64;
    let file = fs::File::options().read(true).write(true).open(&path).unwrap();
    let mut sound = [0; PAGE];
    file.read_exact_at(&mut sound, listeners).unwrap();
    file.write_all_at(&[0; PAGE], listeners).unwrap();
    assert_refused(&daemon, "its listeners", DAMAGED).await;

    file.write_all_at(&sound, listeners).unwrap();
    file.write_all_at(&[0; PAGE], 32 << 20).unwrap();
    daemon.restart().await;
    health_says(&daemon, Some(DAMAGED)).await;
    assert_eq!(found(&diagnose(&daemon).await, &["state.database"]).len(), 1);
    assert_eq!(error_reason(&daemon.api().delete("door").await.unwrap_err()), "DATABASE_DAMAGED");
    assert_eq!(names(&daemon).await, ["door"]);
    daemon.terminate().await;
    assert_refused(&daemon, "its history", DAMAGED).await;
}
