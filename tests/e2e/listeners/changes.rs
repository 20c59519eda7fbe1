//! Updates, decisions and deletions, and who hears of them.

use weft_proto::v1::watch_connection_requests_response::Change;

use super::*;

fn manual(name: &str) -> Listener {
    let (policy, decision_timeout) = (Policy::Manual.into(), millis(59_000));
    Listener { policy, decision_timeout, ..listener(name, "127.0.0.1:0") }
}

fn patient(address: &str) -> CreateConnectionRequest {
    CreateConnectionRequest { timeout: millis(100_000), ..target(address) }
}

#[tokio::test]
async fn an_update_without_a_mask_refuses_what_it_cannot_change() {
    let daemon = Daemon::start().await;
    let api = daemon.api();
    let created = api.listen(manual("door")).await.unwrap();
    let edited = || Listener { backlog: 7, ..created.clone() };
    for (field, listener) in [
        ("address", Listener { address: "127.0.0.2:0".into(), ..edited() }),
        ("transports", Listener { transports: vec![Transport::Sockets.into()], ..edited() }),
        ("protocol", Listener { protocol: Protocol::Raw.into(), ..edited() }),
        ("echo", Listener { echo: true, ..edited() }),
    ] {
        for mask in [&[][..], &["*"]] {
            let refused = api.update(listener.clone(), mask).await.unwrap_err();
            assert_eq!(bad_field(&refused), format!("listener.{field}"));
        }
    }
    assert_eq!(api.listener("door").await.unwrap(), created);

    assert_eq!(api.update(edited(), &[]).await.unwrap().backlog, 7);
    let masked = Listener { backlog: 8, echo: true, ..edited() };
    let masked = api.update(masked, &["backlog"]).await.unwrap();
    assert_eq!((masked.backlog, masked.echo), (8, false));
}

#[tokio::test]
async fn an_ipv4_mapped_network_admits_its_ipv4_clients() {
    let daemon = Daemon::start().await;
    let api = daemon.api();
    let allowed_networks = vec!["::ffff:127.0.0.8/125".into(), "::ffff:127.0.0.2".into()];
    let mapped = Listener { allowed_networks, ..listener("mapped", "127.0.0.1:0") };
    let created = api.listen(mapped).await.unwrap();
    assert_eq!(created.allowed_networks, ["127.0.0.8/29", "127.0.0.2/32"]);
    let from =
        |ip: &str| CreateConnectionRequest { source_ip: ip.into(), ..patient(&created.address) };
    api.connect(from("127.0.0.9")).await.unwrap();
    assert_eq!(error_reason(&api.connect(from("127.0.0.16")).await.unwrap_err()), "REJECTED");
}

#[tokio::test]
async fn each_of_an_operators_rejects_is_recorded_and_counted() {
    const REQUESTS: usize = 25;
    let (server, client) = tokio::join!(Daemon::start(), Daemon::start());
    let api = server.api();
    let address = api.listen(manual("door")).await.unwrap().address;
    for _ in 0..REQUESTS {
        client.api().begin(patient(&address)).await;
    }
    for (number, request) in (1..).zip(api.requests(REQUESTS).await) {
        api.reject(&request.id, &format!("number {number}")).await.unwrap();
    }
    server.event(|event| event.message.ends_with(&format!("number {REQUESTS}"))).await;
    let events = server.events().await;
    assert_eq!(events.iter().filter(|event| event.kind == "request.rejected").count(), REQUESTS);

    let labels = [("listener", "door"), ("outcome", "rejected")];
    let counted = server.metrics().await.value("weft_listener_requests_total", &labels);
    assert_eq!(counted, Some(REQUESTS as f64));
}

#[tokio::test]
async fn a_watch_of_one_listener_ends_with_it() {
    let daemon = Daemon::start().await;
    let api = daemon.api();
    let address = api.listen(manual("door")).await.unwrap().address;
    api.listen(manual("other")).await.unwrap();
    let request = WatchConnectionRequestsRequest { listener: "door".into() };
    let mut watch = api.listeners().watch_connection_requests(request).await.unwrap().into_inner();
    let mut next = async || {
        in_time("a change", watch.message()).await.map(|item| item.unwrap().change.unwrap())
    };
    assert!(matches!(next().await, Ok(Change::Synced(_))));

    api.delete("other").await.unwrap();
    api.begin(patient(&address)).await;
    assert!(matches!(next().await, Ok(Change::Pending(_))));
    api.delete("door").await.unwrap();
    assert!(matches!(next().await, Ok(Change::Ended(_))));
    assert_fails(next().await.unwrap_err(), Code::NotFound, "LISTENER_NOT_FOUND", "\"door\"");
}
