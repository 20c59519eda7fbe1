//! `kill -9` at seeded random moments. `WEFT_CRASH_ROUNDS` and `WEFT_CRASH_SEED` vary them.

use std::{
    cell::Cell,
    collections::HashSet,
    env,
    net::TcpListener,
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use futures_util::future::join_all;
use sqlx::migrate::Migrator;
use tokio::sync::watch;

use super::{
    writer::{Kind, Writer, stored_audit},
    *,
};

pub(super) fn plan() -> (u64, Rng) {
    let read = |name, default| env::var(name).map_or(default, |text| text.parse().unwrap());
    let (rounds, seed) = (read("WEFT_CRASH_ROUNDS", 8), read("WEFT_CRASH_SEED", 1));
    (rounds, Rng::with_seed(seed))
}

/// tokio's timer would round it up to a millisecond.
pub(super) fn pause_within(limit: Duration, random: &mut Rng) {
    thread::sleep(limit.mul_f64(random.f64()));
}

fn writers(peers: &[String]) -> Vec<Writer> {
    let writers = [
        (Kind::Listener { address: private_address() }, "first"),
        (Kind::Listener { address: private_address() }, "second"),
        (Kind::DeclaredListener, "echo"),
        (Kind::Peer { addresses: peers.to_vec() }, "near"),
        (Kind::Peer { addresses: peers.to_vec() }, "far"),
        (Kind::SaSettings, ""),
        (Kind::SaSettings, "sim0:1"),
        (Kind::Paths, "sim0:1"),
    ];
    writers.map(|(kind, subject)| Writer { kind, subject, made: 0 }).into()
}

/// Runs every writer, and connections for the history, until the kill. Gives those connections' ids.
async fn kill_under_load(
    daemon: &mut Daemon,
    writers: &mut [Writer],
    random: &mut Rng,
) -> Vec<String> {
    let (api, acknowledged, is_killed) = (daemon.api(), watch::Sender::new(0), Cell::new(false));
    let address = api.listener("echo").await.unwrap().address;
    let changes = join_all(writers.iter_mut().map(async |writer| {
        loop {
            match writer.change(&api).await {
                Ok(()) => acknowledged.send_modify(|count| *count += 1),
                Err(status) => return assert!(is_killed.get(), "{writer:?}: {status:?}"),
            }
        }
    }));
    let connections = async {
        let mut ids = Vec::new();
        loop {
            match echo(&api, &address).await {
                Ok(id) => ids.push(id),
                Err(_) if is_killed.get() => return ids,
                Err(status) => panic!("an echo failed before the kill: {status:?}"),
            }
        }
    };
    let kill = async {
        let (enough, mut count) = (random.u32(1..=60), acknowledged.subscribe());
        in_time("changes", count.wait_for(|&count| count >= enough)).await.map(drop).unwrap();
        pause_within(Duration::from_millis(2), random);
        is_killed.set(true);
        daemon.kill().await;
    };
    tokio::join!(changes, connections, kill).1
}

#[tokio::test]
async fn no_acknowledged_change_is_lost_to_a_kill_under_load_or_while_starting() {
    let (rounds, mut random) = plan();
    let silent_peers = [(); 3].map(|()| TcpListener::bind(private_address()).unwrap());
    let peers = silent_peers.each_ref().map(|peer| peer.local_addr().unwrap().to_string());
    let [echo_address, filed_address] = [private_address(), private_address()];
    // It differs in each round, so that each start has changes of its own to store.
    let file = |round: u64| {
        format!(
            "listeners.echo = {{ address = '{echo_address}', echo = true }}
             listeners.filed = {{ address = '{filed_address}', backlog = {} }}
             peers.filed = '{}'",
            round % 1000 + 1,
            peers[round as usize % 3]
        )
    };
    let builder = Daemon::builder()
        .args(["--simulate-subnet", "8", "--peer-listen", &private_address()])
        .set("history.max_events", "100000000")
        .set("history.max_audit_records", "100000000")
        .config(&file(0));
    let began = Instant::now();
    let mut daemon = builder.start().await;
    let mut start_time = began.elapsed();

    let (mut writers, mut ids) = (writers(&peers), HashSet::new());
    let (mut killed_starts, mut unanswered) = (0, 0);
    for round in 1..=rounds {
        for id in kill_under_load(&mut daemon, &mut writers, &mut random).await {
            assert!(ids.insert(id), "an id was used twice");
        }
        fs::write(daemon.folder().join("weftd.toml"), file(round)).unwrap();
        while random.bool() {
            daemon.respawn();
            pause_within(start_time, &mut random);
            daemon.kill().await;
            killed_starts += 1;
        }
        let began = Instant::now();
        daemon.restart().await;
        start_time = start_time.min(began.elapsed());

        assert_sound(&database(&daemon)).await;
        let audit = stored_audit(&daemon).await;
        for writer in &mut writers {
            unanswered += u64::from(writer.verify(&daemon, &audit).await);
        }
        let api = daemon.api();
        assert_eq!(u64::from(api.listener("filed").await.unwrap().backlog), round % 1000 + 1);
        assert_eq!(api.peer("filed").await.unwrap().address, peers[round as usize % 3]);
    }
    let acknowledged = writers.iter().map(|writer| writer.made).sum::<u64>() - unanswered;
    println!(
        "{rounds} kills under load, and {killed_starts} while starting: {acknowledged} acknowledged \
         changes were kept, and {unanswered} more were made whole and never answered"
    );
}

async fn migrator() -> Migrator {
    let mut all = Vec::new();
    for service in ["base", "weftd"] {
        let folder = format!("{}/../services/{service}/migrations", env!("CARGO_MANIFEST_DIR"));
        all.extend(Migrator::new(Path::new(&folder)).await.unwrap().iter().cloned());
    }
    Migrator::with_migrations(all)
}

/// The files of a database that has had this many migrations, and has some events.
async fn as_of(migrator: &Migrator, migrations: u64, journal_mode: &str) -> Files {
    let folder = tempfile::tempdir().unwrap();
    if migrations > 0 {
        let file = folder.path().join("weft.db");
        let mut database = open(&file).await;
        let last = migrator.iter().nth(migrations as usize - 1).unwrap();
        migrator.run_to(last.version, &mut database).await.unwrap();
        database.close().await.unwrap();
        let events = format!(
            "PRAGMA journal_mode = {journal_mode};
             INSERT INTO events (time, severity, kind, subject, message)
             VALUES (1, 1, 'old', '', 'first'), (2, 1, 'old', '', 'second')"
        );
        execute(&file, &events).await;
    }
    Files::read(folder.path())
}

/// Reads a copy, so that the recovery is left to weftd.
async fn migrations_in(folder: &Path) -> u64 {
    let copy = tempfile::tempdir().unwrap();
    Files::read(folder).write(copy.path());
    let file = copy.path().join("weft.db");
    match number(&file, "SELECT count(*) FROM sqlite_schema").await {
        0 => 0,
        _ => number(&file, "SELECT count(*) FROM _sqlx_migrations").await,
    }
}

#[tokio::test]
async fn a_kill_during_creation_or_migration_leaves_the_old_format_or_the_new() {
    let (rounds, mut random) = plan();
    let migrator = migrator().await;
    let latest = migrator.iter().count() as u64;
    let mut daemon = Daemon::start().await;
    let (folder, mut window, mut cut_short) = (daemon.state_dir(), Duration::from_millis(10), 0);
    for round in 0..rounds {
        daemon.kill().await;
        let old = round % latest;
        // A restored backup has no write-ahead log at first.
        let journal_mode = if random.bool() { "WAL" } else { "DELETE" };
        as_of(&migrator, old, journal_mode).await.write(&folder);
        daemon.respawn();
        let began = Instant::now();
        while !["weft.tmp", "weft.db-journal", "weft.db-wal"]
            .iter()
            .any(|name| folder.join(name).exists())
        {
            assert!(began.elapsed() < TIMEOUT, "weftd never began to write");
            thread::sleep(Duration::from_micros(100));
        }
        pause_within(window, &mut random);
        daemon.kill().await;

        let found = migrations_in(&folder).await;
        assert!(found == old || found == latest, "{found} migrations after {old}");
        // This keeps the kills on both sides of the commit, whatever the machine's speed.
        window = window.mul_f64(if found == old { 1.1 } else { 0.8 });
        cut_short += u64::from(found == old);
        daemon.restart().await;
        assert_sound(&database(&daemon)).await;
        let kept = daemon.events().await.into_iter().filter(|event| event.kind == "old").count();
        assert_eq!(kept, if old > 0 { 2 } else { 0 });
        table(&daemon, "sa set --depth 2").await;
    }
    println!("{rounds} kills while migrating: {cut_short} before its commit, and the rest after");
}
