//! Listeners, when the database lets them down.

use prost::Message;
use sqlx::{
    ConnectOptions, Connection, Sqlite,
    query::Query,
    sqlite::{SqliteArguments, SqliteConnectOptions},
};

use super::*;

/// Runs a statement on the daemon's database, between two of its runs.
async fn restart_after(daemon: &mut Daemon, statement: Query<'_, Sqlite, SqliteArguments>) {
    assert!(daemon.terminate().await.success());
    let options = SqliteConnectOptions::new().filename(daemon.state_dir().join("weft.db"));
    let mut database = options.connect().await.unwrap();
    statement.execute(&mut database).await.unwrap();
    database.close().await.unwrap();
    daemon.restart().await;
}

#[tokio::test]
async fn a_listener_that_cannot_be_stored_gives_up_its_port_and_its_name() {
    let mut daemon = Daemon::start().await;
    let address = daemon.api().listen(listener("probe", "127.0.1.6:0")).await.unwrap().address;
    daemon.api().delete("probe").await.unwrap();
    let fault = sqlx::query(
        "CREATE TRIGGER fault BEFORE INSERT ON listeners WHEN NEW.request_id = 'doomed'
         BEGIN SELECT RAISE(ABORT, 'the disk hiccuped'); END",
    );
    restart_after(&mut daemon, fault).await;

    let (api, wanted) = (daemon.api(), listener("door", &address));
    let doomed =
        CreateListenerRequest { listener: Some(wanted.clone()), request_id: "doomed".into() };
    let failed = api.listeners().create_listener(doomed).await.unwrap_err();
    assert_fails(failed, Code::Internal, "DATABASE_FAILED", "the disk hiccuped");
    assert_eq!((api.all_listeners().await, daemon.describe().await.listener_count), (vec![], 0));
    assert_eq!(api.listen(wanted).await.unwrap().address, address);

    api.delete("absent").await.unwrap_err();
    assert_eq!(daemon.metrics().await.value("weft_store_writes_failed_total", &[]), Some(1.0));
}

#[tokio::test]
async fn a_stored_listener_that_cannot_be_used_is_reported_and_can_be_replaced() {
    let mut daemon = Daemon::start().await;
    let stored = daemon.api().listen(listener("future", "127.0.1.7:0")).await.unwrap();
    daemon.api().listen(listener("sound", "127.0.1.7:0")).await.unwrap();
    // As a later version might have left it.
    let record = Listener { protocol: 99, ..stored }.encode_to_vec();
    let update = sqlx::query("UPDATE listeners SET record = ? WHERE name = 'future'").bind(record);
    restart_after(&mut daemon, update).await;

    let event = daemon.event(|event| event.kind == "listener.unusable").await;
    assert!(event.subject == "future" && event.message.contains("protocol"), "{event:?}");
    let api = daemon.api();
    let states: Vec<_> = api.all_listeners().await.iter().map(Listener::state).collect();
    assert_eq!(states, [ListenerState::Degraded, ListenerState::Listening]);
    api.delete("future").await.unwrap();
    api.listen(listener("future", "127.0.1.7:0")).await.unwrap();
}
