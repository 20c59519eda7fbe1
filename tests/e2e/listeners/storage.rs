//! Listeners, when the database lets them down.

use prost::Message;

use super::*;
use crate::store::restart_after;

#[tokio::test]
async fn a_listener_that_cannot_be_stored_gives_up_its_port_and_its_name() {
    let mut daemon = Daemon::start().await;
    let address = daemon.api().listen(listener("probe", "127.0.1.6:0")).await.unwrap().address;
    daemon.api().delete("probe").await.unwrap();
    let fault = "CREATE TRIGGER fault BEFORE INSERT ON listeners WHEN NEW.request_id = 'doomed'
         BEGIN SELECT RAISE(ABORT, 'the disk hiccuped'); END";
    restart_after(&mut daemon, fault).await;

    let (api, wanted) = (daemon.api(), listener("door", &address));
    let failed = create(&daemon, wanted.clone(), "doomed").await.unwrap_err();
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
    let record: String = record.iter().map(|byte| format!("{byte:02x}")).collect();
    let update = format!("UPDATE listeners SET record = x'{record}' WHERE name = 'future'");
    restart_after(&mut daemon, &update).await;

    let event = daemon.event(|event| event.kind == "listener.unusable").await;
    assert!(event.subject == "future" && event.message.contains("protocol"), "{event:?}");
    let api = daemon.api();
    let states: Vec<_> = api.all_listeners().await.iter().map(Listener::state).collect();
    assert_eq!(states, [ListenerState::Degraded, ListenerState::Listening]);
    api.delete("future").await.unwrap();
    api.listen(listener("future", "127.0.1.7:0")).await.unwrap();
}
