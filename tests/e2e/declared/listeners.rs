//! Listeners that the file declares.

use std::net::TcpListener;

use nix::sys::signal::Signal;

use super::*;

fn echo(name: &str, address: &str) -> String {
    format!("[listeners.{name}]\naddress = '{address}'\necho = true\n")
}

#[tokio::test]
async fn listeners_follow_the_file_and_their_connections_stay() {
    let [first, second] = [private_address(), private_address()];
    let mut daemon = Daemon::builder().config(&echo("a", &first)).start().await;
    let api = daemon.api();
    let id = api.dial(&first).await.unwrap().id;
    let created = api.listener("a").await.unwrap();
    assert_eq!(created.source(), ResourceSource::File);

    let closed = echo("a", &first) + "policy = 'reject'\nreason = 'later'\n" + &echo("b", &second);
    daemon.reload_until(&closed, "listener.created").await;
    let changed = listener_when(&api, "a", |a| a.policy() == Policy::Reject).await;
    assert_eq!((changed.counters.unwrap().accepted, changed.create_time), (1, created.create_time));
    assert!(api.dial(&first).await.unwrap_err().message().contains("later"));
    listener_when(&api, "b", is_listening).await;

    let bad = daemon.reload(&(echo("a", &second) + "polcy = 'accept'")).await;
    assert_eq!(bad.kind, "settings.reload_failed");
    assert!(bad.message.contains("weftd.toml:4: ") && bad.message.ends_with("mean policy?"));
    api.dial(&second).await.unwrap();
    assert_eq!(api.listener("a").await.unwrap().address, first);

    daemon.reload_until(&(echo("a", &second) + &echo("b", &first)), "listener.updated").await;
    listener_when(&api, "a", |a| is_listening(a) && a.address == second).await;
    listener_when(&api, "b", |b| is_listening(b) && b.address == first).await;
    daemon.reload_until(&echo("a", &second), "listener.deleted").await;
    eventually("its port", async || TcpListener::bind(&first).ok()).await;
    api.assert_echo(&id, 1, "ping").await;

    restart_with(&mut daemon, &echo("a", &second)).await;
    assert_eq!(daemon.api().listener("a").await.unwrap().create_time, created.create_time);
    restart_with(&mut daemon, "").await;
    assert_eq!(daemon.api().all_listeners().await, []);
    let expected =
        ["created a", "updated a", "created b", "updated a", "updated b", "deleted b", "deleted a"];
    assert_eq!(changes(&daemon).await, expected.map(|change| format!("listener.{change}")));
    assert!(!daemon.log().contains("listener.degraded"));
}

#[tokio::test]
async fn a_picked_port_outlives_restarts_and_new_rules_but_not_a_new_address() {
    // The ports of an address of its own, which no other test's connection can take meanwhile.
    let own = private_address().rsplit_once(':').unwrap().0.to_owned();
    let file = echo("a", &format!("{own}:0"));
    let mut daemon = Daemon::builder().config(&file).start().await;
    let picked = daemon.api().listener("a").await.unwrap().address;
    for file in [file.clone(), format!("{file}backlog = 7")] {
        restart_with(&mut daemon, &file).await;
        assert_eq!(listener_when(&daemon.api(), "a", is_listening).await.address, picked);
    }
    let (api, fixed) = (daemon.api(), private_address());
    daemon.reload_until(&echo("a", &fixed), "listener.updated").await;
    listener_when(&api, "a", |a| is_listening(a) && a.address == fixed).await;
}

#[tokio::test]
async fn a_reload_is_announced_once_its_listeners_listen() {
    let daemon = Daemon::builder().config("").start().await;
    let reloaded = daemon.reload(&echo("a", "127.0.0.1:0")).await;
    assert!(is_listening(&daemon.api().listener("a").await.unwrap()));
    let created = daemon.event(|event| event.kind == "listener.created").await;
    assert!(created.sequence < reloaded.sequence, "{created:?} came after {reloaded:?}");
}

#[tokio::test]
async fn the_api_cannot_delete_one_and_overrides_it_until_it_is_reset() {
    let address = private_address();
    let file = |backlog: u32| echo("a", &address) + &format!("backlog = {backlog}");
    let mut daemon = Daemon::builder().config(&file(5)).start().await;
    assert_declared_on_line(&daemon.api().delete("a").await.unwrap_err(), 2);
    daemon.weftctl(&["listener", "delete", "a"]).await.failed(1, "--policy reject");
    daemon.weftctl(&["listener", "create", "a", "127.0.0.1:0"]).await.failed(1, "already");

    daemon.weftctl(&["listener", "update", "a", "--policy", "reject"]).await.succeeded();
    let event = daemon.reload_until(&file(6), "listener.updated").await;
    assert!(event.message.ends_with("the API overrides the file in policy"), "{event:?}");
    restart_with(&mut daemon, &file(7)).await;
    let api = daemon.api();
    let drained = api.listener("a").await.unwrap();
    assert_eq!((drained.backlog, drained.overridden_fields), (7, vec!["policy".to_owned()]));
    assert_eq!(error_reason(&api.dial(&address).await.unwrap_err()), "REJECTED");
    assert!(daemon.weftctl(&["listener", "list"]).await.succeeded().contains("file,overridden"));
    assert!(daemon.get("/").await.1.contains("from the file, with policy overridden"));

    let shown = daemon.weftctl(&["listener", "reset", "a"]).await.succeeded();
    assert!(shown.contains("accept") && !shown.contains("Overridden"), "{shown}");
    api.dial(&address).await.unwrap();
}

#[tokio::test]
async fn an_empty_file_is_refused_on_a_reload() {
    let daemon = Daemon::builder().config(&echo("a", &private_address())).start().await;
    fs::write(daemon.folder().join("weftd.toml"), "").unwrap();
    daemon.signal(Signal::SIGHUP);
    let outcome = daemon.event(|event| event.kind.starts_with("settings.")).await;
    assert!(outcome.message.contains("weftd.toml: the file is empty"), "{outcome:?}");
    assert!(is_listening(&daemon.api().listener("a").await.unwrap()));
}

#[tokio::test]
async fn an_override_outlasts_a_half_written_file_at_a_reload_and_at_a_start() {
    let address = private_address();
    let (half, whole) =
        ("log.level = 'info'\n", format!("log.level = 'info'\n{}", echo("a", &address)));
    let mut daemon = Daemon::builder().config(&whole).start().await;
    let assert_rejects = async |daemon: &Daemon| {
        assert_eq!(error_reason(&daemon.api().dial(&address).await.unwrap_err()), "REJECTED");
    };
    daemon.weftctl(&["listener", "update", "a", "--policy", "reject"]).await.succeeded();
    daemon.reload_until(half, "listener.deleted").await;
    daemon.reload_until(&whole, "listener.created").await;
    assert_rejects(&daemon).await;
    restart_with(&mut daemon, "").await;
    restart_with(&mut daemon, &whole).await;
    assert_rejects(&daemon).await;

    // Each way of giving an override up holds.
    daemon.weftctl(&["listener", "reset", "a"]).await.succeeded();
    daemon.reload(half).await;
    daemon.reload(&whole).await;
    daemon.api().dial(&address).await.unwrap();
    daemon.weftctl(&["listener", "update", "a", "--policy", "reject"]).await.succeeded();
    daemon.reload(half).await;
    daemon.weftctl(&["listener", "delete", "a"]).await.succeeded();
    daemon.reload(&whole).await;
    daemon.api().dial(&address).await.unwrap();
}

#[tokio::test]
async fn one_that_cannot_bind_is_degraded_until_it_can() {
    let squatter = TcpListener::bind(private_address()).unwrap();
    let address = squatter.local_addr().unwrap().to_string();
    let file = echo("busy", &address) + &echo("named", "localhost:0");
    let daemon = Daemon::builder().config(&file).start().await;
    let api = daemon.api();
    assert_eq!(api.listener("busy").await.unwrap().state(), ListenerState::Degraded);
    assert_eq!(daemon.event(|event| event.kind == "listener.degraded").await.subject, "busy");
    drop(squatter);
    for name in ["busy", "named"] {
        let address = listener_when(&api, name, is_listening).await.address;
        api.assert_echo(&api.dial(&address).await.unwrap().id, 1, "ping").await;
    }
}

#[tokio::test]
async fn one_made_through_the_api_keeps_its_name_until_it_is_deleted() {
    let [made, declared] = [private_address(), private_address()];
    let mut daemon = Daemon::builder().config("").start().await;
    daemon.weftctl(&["listener", "create", "a", &made]).await.succeeded();
    daemon.weftctl(&["listener", "reset", "a"]).await.failed(1, "created through the API");
    daemon.reload_until(&echo("a", &declared), "listener.name_taken").await;
    for file in [String::new(), echo("a", &declared)] {
        restart_with(&mut daemon, &file).await;
        let kept = daemon.api().listener("a").await.unwrap();
        assert_eq!((kept.source(), &kept.address), (ResourceSource::Api, &made));
    }
    daemon.api().delete("a").await.unwrap();
    let successor = listener_when(&daemon.api(), "a", is_listening).await;
    assert_eq!((successor.source(), successor.address), (ResourceSource::File, declared));
}

#[tokio::test]
async fn a_change_that_cannot_be_stored_waits_and_is_retried() {
    let [old, new] = [private_address(), private_address()];
    let daemon = Daemon::builder().config(&echo("a", &old)).start().await;
    let fault = "CREATE TRIGGER fault BEFORE INSERT ON listeners
                 BEGIN SELECT RAISE(ABORT, 'the disk hiccuped'); END";
    execute(&daemon, fault).await;
    let event = daemon.reload_until(&echo("a", &new), "declared.failed").await;
    assert!(event.message.contains("the disk hiccuped"), "{event:?}");
    daemon.api().dial(&old).await.unwrap();
    execute(&daemon, "DROP TRIGGER fault").await;
    listener_when(&daemon.api(), "a", |a| is_listening(a) && a.address == new).await;
}
