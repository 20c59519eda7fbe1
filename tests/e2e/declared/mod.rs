//! What the configuration file declares.

mod example;
mod listeners;
mod network;
mod peers;

use std::fs;

use sqlx::{ConnectOptions, Connection as _, sqlite::SqliteConnectOptions};
use tonic::{Code, Status};
use weft_proto::v1::*;

use crate::{
    conformance::assert_fails,
    harness::{Api, Daemon, TIMEOUT, error_metadata, error_reason, eventually},
    messaging::private_address,
};

async fn restart_with(daemon: &mut Daemon, text: &str) {
    daemon.kill().await;
    fs::write(daemon.folder().join("weftd.toml"), text).unwrap();
    daemon.restart().await;
}

async fn open_database(daemon: &Daemon) -> sqlx::SqliteConnection {
    let options = SqliteConnectOptions::new().filename(daemon.state_dir().join("weft.db"));
    options.busy_timeout(TIMEOUT).connect().await.unwrap()
}

/// Runs a statement on the daemon's database.
async fn execute(daemon: &Daemon, statement: &'static str) {
    let mut database = open_database(daemon).await;
    sqlx::query(statement).execute(&mut database).await.unwrap();
    database.close().await.unwrap();
}

/// The kind and the subject of each event that says it came from the file.
async fn changes(daemon: &Daemon) -> Vec<String> {
    let events = daemon.events().await.into_iter();
    let own = events.filter(|event| event.message.starts_with("from the file"));
    own.map(|event| format!("{} {}", event.kind, event.subject)).collect()
}

async fn listener_when(api: &Api, name: &str, wanted: impl Fn(&Listener) -> bool) -> Listener {
    eventually("a listener to change", async || api.listener(name).await.ok().filter(&wanted)).await
}

fn is_listening(listener: &Listener) -> bool {
    listener.state() == ListenerState::Listening
}

#[track_caller]
fn assert_declared_on_line(status: &Status, line: u32) {
    assert_fails(status, Code::FailedPrecondition, "DECLARED_IN_FILE");
    let place = error_metadata(status, "place").unwrap();
    assert!(place.ends_with(&format!("weftd.toml:{line}")), "{status:?}");
    assert!(status.message().contains(&place), "{status:?}");
}

#[tokio::test]
async fn a_ports_sa_settings_beat_the_nodes_and_yield_to_the_api() {
    let file = |depth: u32| format!("sa.depth = 9\n[sa.ports.'sim0:1']\ndepth = {depth}");
    let daemon = Daemon::builder().args(["--simulate-subnet", "4"]).config(&file(3)).start().await;
    let in_force = async || {
        let ports = daemon.sa().list_sa_ports(ListSaPortsRequest {}).await.unwrap().into_inner();
        let port = ports.ports.into_iter().find(|port| port.name == "sim0:1").unwrap();
        (port.depth, port.effective.unwrap().depth_origin.unwrap().source())
    };
    assert_eq!(in_force().await, (3, SettingSource::File));

    let event = daemon.reload_until(&file(5), "sa.settings_updated").await;
    assert_eq!(event.message, "SA settings of sim0:1: depth set to 5 from the file");
    assert_eq!(in_force().await, (5, SettingSource::File));

    daemon.weftctl(&["sa", "set", "--depth", "2"]).await.succeeded();
    let event = daemon.reload_until("sa.depth = 9", "sa.settings_updated").await;
    assert!(event.message.ends_with("set to 9 from the file, under an override"), "{event:?}");
    assert_eq!(in_force().await, (2, SettingSource::NodeOverride));
    daemon.weftctl(&["sa", "reset"]).await.succeeded();
    assert_eq!(in_force().await, (9, SettingSource::File));
}
