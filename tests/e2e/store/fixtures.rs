//! The databases that releases made, with what those releases said about them.

use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::Value;

use super::*;
use crate::harness::Namespace;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures");

/// Each command, with the fields of its answer that are not stored.
const QUESTIONS: [(&str, &[&str]); 7] = [
    ("listener list", &["bindings"]),
    ("peer list", &[]),
    ("sa status", &["cache", "counters", "requesters", "peakInFlight", "inFlight", "queueLength"]),
    ("path list", &["age", "due"]),
    ("connection list", &[]),
    ("events", &[]),
    ("audit", &[]),
];

/// Whether `now` has all that `then` had. It may have more fields, and more items.
fn covers(now: &Value, then: &Value, ignored: &[&str]) -> bool {
    match (now, then) {
        (Value::Object(_), Value::Object(then)) => then
            .iter()
            .all(|(key, then)| ignored.contains(&key.as_str()) || covers(&now[key], then, ignored)),
        (Value::Array(now), Value::Array(then)) => {
            then.iter().all(|then| now.iter().any(|now| covers(now, then, ignored)))
        }
        _ => now == then,
    }
}

async fn assert_every_table_has_rows(file: &Path) {
    let mut database = open(file).await;
    let tables = sqlx::query_scalar("SELECT name FROM sqlite_schema WHERE type = 'table'");
    let tables: Vec<String> = tables.fetch_all(&mut database).await.unwrap();
    database.close().await.unwrap();
    for table in tables {
        let rows = number(file, &format!("SELECT count(*) FROM {table}")).await;
        assert!(rows > 0, "tests/fixtures/make put nothing in {table}");
    }
}

async fn assert_opens_whole(fixture: &Path) {
    let read = |name: &str| fs::read_to_string(fixture.join(name)).unwrap();
    // There the ports that the database names are free.
    let network = Namespace::new("ip link set lo up").await;
    let builder = network.inside(Daemon::builder()).config(&read("weftd.toml"));
    let file = builder.state_dir().join("weft.db");
    fs::create_dir(builder.state_dir()).unwrap();
    fs::copy(fixture.join("weft.db"), &file).unwrap();
    assert_every_table_has_rows(&file).await;
    // A snapshot is dropped after a week.
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_nanos();
    execute(&file, &format!("UPDATE path_snapshots SET save_time = {now}")).await;
    let last_event = number(&file, "SELECT max(sequence) FROM events").await;

    let mut daemon = builder.start().await;
    daemon.event(|event| event.sequence > last_event && event.kind == "path_cache.restored").await;
    for (question, ignored) in QUESTIONS {
        let then = serde_json::from_str(&read(&(question.replace(' ', "-") + ".json"))).unwrap();
        let now = json(&daemon, question).await;
        assert!(covers(&now, &then, ignored), "`{question}` of {fixture:?} gives {now:#}");
    }
    table(&daemon, "listener delete manual").await;
    echo(&daemon.api(), &daemon.api().listener("declared").await.unwrap().address).await.unwrap();
    assert!(daemon.terminate().await.success());
    assert_sound(&file).await;
}

#[tokio::test]
#[ignore = "needs a network namespace"]
async fn the_database_of_every_release_opens_whole() {
    let folders = fs::read_dir(FIXTURES).unwrap().map(|entry| entry.unwrap().path());
    let fixtures: Vec<_> = folders.filter(|path| path.is_dir()).collect();
    assert!(!fixtures.is_empty());
    for fixture in fixtures {
        assert_opens_whole(&fixture).await;
    }
}
