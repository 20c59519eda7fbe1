//! What is recorded, and what never is.

use std::fs;

use tonic::Code;
use weft_proto::v1::{listener_service_client::ListenerServiceClient, *};

use super::{Secured, get_node, record, records};
use crate::{
    conformance::on_loopback,
    harness::{Authority, Daemon, Issued, eventually},
};

fn create(name: &str) -> CreateListenerRequest {
    CreateListenerRequest { listener: Some(on_loopback(name)), ..Default::default() }
}

#[tokio::test]
async fn a_change_is_on_the_disk_with_its_caller_before_the_call_returns() {
    let mut site = Secured::start(Daemon::builder().set("access.admin", "cert:ops")).await;
    ListenerServiceClient::new(site.client("ops")).create_listener(create("door")).await.unwrap();
    site.daemon.kill().await;
    site.daemon.restart().await;
    let [made] = records(&site.daemon).await.try_into().unwrap();
    assert_eq!(
        [made.caller, made.call, made.subject, made.outcome],
        ["cert:ops", "CreateListener", "door", "OK"]
    );
    assert!(made.request.contains(r#""address":"127.0.0.1:0""#), "{}", made.request);
}

#[tokio::test]
async fn a_value_that_has_no_json_form_does_not_hide_a_request() {
    let daemon = Daemon::start().await;
    let mut request = create("door");
    request.listener.as_mut().unwrap().state = 99;
    daemon.listeners().create_listener(request).await.unwrap();
    let [made] = records(&daemon).await.try_into().unwrap();
    assert!(made.request.contains("127.0.0.1:0"), "{made:?}");
}

#[tokio::test]
async fn failures_and_refusals_are_recorded_and_a_flood_of_them_pushes_out_no_change() {
    let daemon = Daemon::builder().set("access.admin", "cert:ops");
    let site = Secured::start(daemon.set("history.max_audit_records", "3")).await;
    let mut ops = ListenerServiceClient::new(site.client("ops"));
    ops.create_listener(create("door")).await.unwrap();
    ops.create_listener(create("door")).await.unwrap_err();
    let guest = site.client("guest");
    for _ in 0..100 {
        assert_eq!(get_node(&guest).await.unwrap_err().code(), Code::PermissionDenied);
    }
    let last = ListenerServiceClient::new(site.client("last")).create_listener(create("x")).await;
    last.unwrap_err();
    record(&site.daemon, |it| it.caller == "cert:last").await;

    let all = records(&site.daemon).await;
    let all: Vec<_> = all.iter().map(|it| [&*it.caller, &*it.call, &*it.outcome]).collect();
    let refused = ["cert:guest", "GetNode", "PERMISSION_DENIED"];
    assert_eq!(
        all,
        [
            ["cert:ops", "CreateListener", "OK"],
            ["cert:ops", "CreateListener", "ALREADY_EXISTS"],
            refused,
            refused,
            ["cert:last", "CreateListener", "PERMISSION_DENIED"],
        ]
    );
    let log = site.daemon.logged(r#"caller="cert:last""#).await;
    assert!(log.contains(r#"call=CreateListener subject="door" outcome=ALREADY_EXISTS"#), "{log}");
    assert!((10..100).contains(&log.matches(r#"caller="cert:guest""#).count()));
    let shown = site.daemon.weftctl(&["audit", "--caller", "cert:ops"]).await.succeeded();
    assert!(shown.contains("ALREADY_EXISTS") && !shown.contains("guest"), "{shown}");
}

#[tokio::test]
async fn keys_and_payloads_reach_no_log_answer_page_or_database() {
    const CLUSTER_KEY: &str = "hush-hush-hush-hush-hush-hush-hush";
    const PAYLOAD: &str = "psst-psst-ps";
    const PAYLOAD_IN_JSON: &str = "cHNzdC1wc3N0LXBz";
    let (authority, keys) = (Authority::new(), tempfile::NamedTempFile::new().unwrap());
    fs::write(&keys, format!("1 {CLUSTER_KEY}")).unwrap();
    let own = authority.issue("127.0.0.1");
    let pem = fs::read_to_string(&own.key).unwrap();
    let builder = || {
        let daemon = Daemon::builder().set("log.level", "trace").set("access.view", "cert:ops");
        let keys = keys.path().to_str().unwrap();
        daemon.args(["--peer-listen", "127.0.0.1:0", "--cluster-key-file", keys])
    };
    let mut seen = Vec::new();
    let muddled = Issued { cert: own.key.clone(), ..own.clone() };
    for (check, text) in [
        (own.serve(builder()), "grpc.tls.key_file"),
        (muddled.serve(builder()), "no whole certificates"),
        (builder().env("WEFT_GRPC_TLS_KEY_FILE", &pem), "not what it holds"),
    ] {
        let check = check.args(["--check"]).run().await;
        seen.push(check.stdout + &check.stderr);
        assert!(seen.last().unwrap().contains(text), "{seen:?}");
    }

    let mut site = Secured::start_with(builder(), &own, authority).await;
    let (daemon, api) = (&site.daemon, site.daemon.api());
    get_node(&site.client("ops")).await.unwrap();
    let address = api.listen(on_loopback("door")).await.unwrap().address;
    let request =
        CreateConnectionRequest { address, private_data: PAYLOAD.into(), ..Default::default() };
    api.send(&api.connect(request).await.unwrap().id, 0, PAYLOAD).await.unwrap();
    record(daemon, |it| it.call == "CreateConnection").await;
    fs::write(&keys, format!("{CLUSTER_KEY} 1")).unwrap();
    fs::write(&own.key, pem.replace("-----END", "!")).unwrap();
    eventually("both files to be refused", async || {
        let events = daemon.events().await;
        (events.iter().filter(|it| it.kind == "credentials.reload_failed").count() > 1)
            .then_some(())
    })
    .await;
    daemon.reload("").await;

    for words in [&["status"][..], &["doctor", "--verbose"], &["events"], &["audit"]] {
        let shown = daemon.weftctl(&[&["-o", "json"], words].concat()).await.stdout;
        assert!(shown.starts_with('{'), "{words:?}: {shown}");
        seen.push(shown);
    }
    seen.extend([daemon.get("/").await.1, daemon.metrics().await.0]);
    site.daemon.terminate().await;
    seen.push(site.daemon.log());
    let database = fs::read(site.daemon.state_dir().join("weft.db")).unwrap();
    let database = String::from_utf8_lossy(&database).into_owned();
    for secret in pem.lines().filter(|line| !line.starts_with('-')).chain([CLUSTER_KEY]) {
        assert_eq!(seen.iter().chain([&database]).find(|text| text.contains(secret)), None);
    }
    // A connection's history has its private data, and its audit record does not.
    for secret in [PAYLOAD, PAYLOAD_IN_JSON] {
        let is_page = |text: &&String| text.contains("<html");
        assert_eq!(seen.iter().filter(|it| !is_page(it)).find(|it| it.contains(secret)), None);
    }
}
