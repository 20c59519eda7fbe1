use tempfile::TempDir;
use tokio::sync::oneshot;

use super::*;
use crate::{events::Event, settings::Sources, telemetry::Metrics};

crate::event_kinds! {
    pub(super) enum TestEvent {
        /// Once.
        Happened = "test.happened", Info;
        /// Often.
        Flood = "test.flood", Warning;
    }
}

static SCHEMA: Schema = Schema { migrations: Migrator::DEFAULT, history: &[], after_backup: "" };

/// Opens a store in `folder`, with `settings` in place of the defaults.
pub(super) async fn open_with_events(
    folder: &TempDir,
    settings: &[(&str, &str)],
) -> (Store, Events, Metrics) {
    let settings = Live::fixed(Sources::of_flags(settings).load().unwrap());
    let metrics = Metrics::default();
    let events = Events::new(&metrics).unwrap();
    let store = Store::open(folder.path(), &SCHEMA, settings, events.clone(), &metrics).await;
    (store.unwrap(), events, metrics)
}

async fn open(folder: &TempDir, settings: &[(&str, &str)]) -> Store {
    open_with_events(folder, settings).await.0
}

fn event(subject: &str) -> Event {
    Event::new(TestEvent::Happened, subject, "'); DROP TABLE events; --")
}

async fn subjects(store: &Store) -> Vec<String> {
    let progress = store.events_after(0, "", 100).await.unwrap();
    progress.events.into_iter().map(|stored| stored.event.subject).collect()
}

/// Leaves a closed database on which `sql` has run.
async fn database_after(sql: &'static str) -> TempDir {
    let folder = TempDir::new().unwrap();
    let store = open(&folder, &[]).await;
    sqlx::raw_sql(sql).execute(&store.0.writer).await.unwrap();
    store.close().await;
    folder
}

#[tokio::test]
async fn each_start_has_its_own_run_and_commits_reach_the_disk() {
    let folder = TempDir::new().unwrap();
    for run in 1..=3 {
        let store = open(&folder, &[]).await;
        assert_eq!(store.run(), run);
        let modes = sqlx::query_as("SELECT * FROM pragma_journal_mode, pragma_synchronous");
        let modes: (String, u8) = modes.fetch_one(&store.0.writer).await.unwrap();
        assert_eq!(modes, ("wal".into(), 2));
        store.close().await;
    }
}

#[tokio::test]
async fn a_file_with_newer_migrations_opens() {
    let folder = database_after(
        "ALTER TABLE events ADD COLUMN author TEXT;
         INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time)
         VALUES (9999, 'authors', true, x'00', 0)",
    )
    .await;
    let store = open(&folder, &[]).await;
    store.append_events(&[event("a")]).await.unwrap();
    assert_eq!(subjects(&store).await, ["a"]);
}

#[tokio::test]
async fn a_change_outlives_its_caller_and_holds_up_changes_but_not_reads() {
    let folder = TempDir::new().unwrap();
    let store = open(&folder, &[]).await;
    let (began, has_begun) = oneshot::channel();
    let (resume, resumed) = oneshot::channel();
    let first = store.change(|change| async move {
        let transaction = change.begin().await?;
        began.send(()).unwrap();
        resumed.await.unwrap();
        transaction.commit(event("first")).await?;
        change.begin().await?.commit(event("still first")).await
    });
    tokio::select! {
        _ = first => unreachable!("it waits to be resumed"),
        _ = has_begun => {}
    }
    assert!(subjects(&store).await.is_empty());

    let second =
        store.change(|change| async move { change.begin().await?.commit(event("second")).await });
    let (second, ()) = tokio::join!(second, async { resume.send(()).unwrap() });
    second.unwrap();
    assert_eq!(subjects(&store).await, ["first", "still first", "second"]);
}

#[tokio::test]
async fn a_change_that_fails_leaves_nothing_and_a_full_disk_is_named() {
    let folder = TempDir::new().unwrap();
    let store = open(&folder, &[]).await;
    sqlx::query("PRAGMA max_page_count = 100").execute(&store.0.writer).await.unwrap();
    let grow = |bytes: u32| {
        store.change(move |change| async move {
            let mut transaction = change.begin().await?;
            sqlx::query("INSERT INTO meta VALUES ('small', 1)").execute(&mut *transaction).await?;
            let large = sqlx::query("INSERT INTO meta VALUES ('large', zeroblob(?))").bind(bytes);
            large.execute(&mut *transaction).await?;
            transaction.commit(event(&bytes.to_string())).await
        })
    };
    assert!(matches!(grow(1 << 20).await, Err(StoreError::Full)));
    grow(1).await.unwrap();
    assert_eq!(subjects(&store).await, ["1"]);
    store.close().await;
    assert!(matches!(grow(1).await, Err(StoreError::Closed)));
}

#[tokio::test]
async fn pruning_keeps_the_newest_and_a_watcher_learns_what_it_missed() {
    let folder = TempDir::new().unwrap();
    let store = open(&folder, &[("history.max_events", "3")]).await;
    store.append_events(&["a", "b", "c", "d", "e", "f"].map(event)).await.unwrap();
    assert_eq!(subjects(&store).await, ["d", "e", "f"]);

    let step = store.events_after(1, "", 2).await.unwrap();
    assert_eq!((step.missed, step.events.len(), step.position), (2, 2, 5));
    let step = store.events_after(3, "d", 2).await.unwrap();
    assert_eq!((step.missed, step.events.len(), step.position), (0, 1, 6));
    assert_eq!(*store.latest_event().borrow(), 6);
}
