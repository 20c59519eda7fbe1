//! Walks every call that the daemon serves. The reference says what each must need.

use std::{
    collections::{BTreeMap, BTreeSet},
    error::Error,
    time::{Duration, SystemTime},
};

use futures_util::stream;
use prost::Message;
use prost_types::FileDescriptorSet;
use tonic::{
    Code, Request, Status,
    client::Grpc,
    transport::{Channel, Endpoint},
};
use tonic_prost::ProstCodec;

use super::{Secured, get_node, records};
use crate::harness::{
    Authority, Builder, Daemon, Issued, Watcher, error_metadata, error_reason, eventually,
};

const REFERENCE: &str = include_str!("../../../docs/reference/calls.md");
const PERMISSIONS: [&str; 5] = ["view", "resolve", "admit", "data", "admin"];

/// The path of each.
fn every_call() -> Vec<String> {
    let sets = [
        weft_proto::FILE_DESCRIPTOR_SET,
        tonic_health::pb::FILE_DESCRIPTOR_SET,
        tonic_reflection::pb::v1::FILE_DESCRIPTOR_SET,
        tonic_reflection::pb::v1alpha::FILE_DESCRIPTOR_SET,
    ];
    let mut calls = Vec::new();
    for file in sets.into_iter().flat_map(|set| FileDescriptorSet::decode(set).unwrap().file) {
        // That one is weft-fleet's.
        for service in file.service.iter().filter(|it| it.name() != "IncidentService") {
            let prefix = format!("/{}.{}", file.package(), service.name());
            calls.extend(service.method.iter().map(|method| format!("{prefix}/{}", method.name())));
        }
    }
    calls
}

struct Documented {
    permission: &'static str,
    is_audited: bool,
}

fn documented() -> BTreeMap<&'static str, Documented> {
    let rows = REFERENCE.lines().filter(|line| line.starts_with("| `"));
    let call = |row: &'static str| {
        let quoted: Vec<_> = row.split('`').collect();
        (quoted[1], Documented { permission: quoted[3], is_audited: row.ends_with("yes |") })
    };
    rows.map(call).collect()
}

/// A daemon that gives each permission to its `holder`.
async fn granting(holder: fn(&str) -> String) -> Secured {
    let grant = |daemon: Builder, name| daemon.set(&format!("access.{name}"), &holder(name));
    Secured::start(PERMISSIONS.into_iter().fold(Daemon::builder(), grant)).await
}

/// Sends a float in the first field, which no request has, so that no call waits or changes anything.
async fn attempt(channel: &Channel, call: &str) -> Result<(), Status> {
    let mut client = Grpc::new(channel.clone());
    client.ready().await.map_err(|error| Status::from_error(error.into()))?;
    let (request, codec) = (Request::new(stream::iter([1.0])), ProstCodec::<f32, ()>::default());
    client.streaming(request, call.parse().unwrap(), codec).await.map(drop)
}

/// The service's own complaints count too: about the float, or that it has no mesh to tell of.
fn reached_its_service(outcome: &Result<(), Status>) -> bool {
    outcome.as_ref().err().is_none_or(|status| {
        status.message().contains("failed to decode") || status.code() == Code::FailedPrecondition
    })
}

#[tokio::test]
async fn each_permission_opens_its_own_calls_and_no_others() {
    let site = granting(|permission| format!("cert:{permission}")).await;
    let (calls, documented) = (every_call(), documented());
    let names: BTreeSet<_> = calls.iter().map(|call| &call[1..]).collect();
    assert_eq!(names, documented.keys().copied().collect(), "served, and in the reference");

    for held in PERMISSIONS.into_iter().chain(["nothing"]) {
        let client = site.client(held);
        for call in &calls {
            let needed = documented[&call[1..]].permission;
            let outcome = attempt(&client, call).await;
            if needed == held {
                assert!(reached_its_service(&outcome), "{held} on {call}: {outcome:?}");
                continue;
            }
            let denial = outcome.expect_err(call);
            assert_eq!(denial.code(), Code::PermissionDenied, "{held} on {call}");
            assert_eq!(error_reason(&denial), "NOT_PERMITTED");
            assert_eq!(error_metadata(&denial, "permission").unwrap(), needed);
            assert_eq!(error_metadata(&denial, "caller").unwrap(), format!("cert:{held}"));
        }
    }
    let denied = site.daemon.metrics().await.value("weft_access_denied_total", &[]);
    assert_eq!(denied, Some((calls.len() * PERMISSIONS.len()) as f64));

    for call in &calls {
        let outcome = attempt(&site.daemon.channel(), call).await;
        assert!(reached_its_service(&outcome), "its own user on {call}: {outcome:?}");
    }
    let changes = documented.iter().filter(|(_, call)| call.is_audited);
    let changes: BTreeSet<_> =
        changes.map(|(name, _)| name.split_once('/').unwrap().1.to_owned()).collect();
    let audited = eventually("every change's record", async || {
        let own =
            records(&site.daemon).await.into_iter().filter(|it| it.caller.starts_with("uid:"));
        Some(own.map(|it| it.call).collect::<BTreeSet<_>>()).filter(|it| it.is_superset(&changes))
    });
    assert_eq!(audited.await, changes);
}

#[tokio::test]
async fn no_call_works_without_a_certificate_or_with_an_expired_or_a_foreign_one() {
    let site = granting(|_| "cert:ops".into()).await;
    let (good, stranger) = (site.authority.issue("ops"), Authority::new());
    let expired = site.authority.issue_until(&["ops"], SystemTime::now() - Duration::from_hours(1));
    let foreign = Issued { ca: good.ca.clone(), ..stranger.issue("ops") };
    let plain = Endpoint::from_shared(format!("http://{}", site.address)).unwrap();
    get_node(&good.channel(&site.address)).await.unwrap();

    let calls = every_call();
    let clients: [(&str, &dyn Fn() -> Channel); 4] = [
        ("no_certificate", &|| good.nameless_channel(&site.address)),
        ("expired", &|| expired.channel(&site.address)),
        ("untrusted", &|| foreign.channel(&site.address)),
        ("protocol", &|| plain.connect_lazy()),
    ];
    for (cause, client) in clients {
        for call in &calls {
            let failure = attempt(&client(), call).await.expect_err(call);
            assert!(failure.source().is_some(), "{cause}: {call} answered {failure:?}");
        }
        eventually(cause, async || {
            let metrics = site.daemon.metrics().await;
            let count = metrics.value("weft_tls_handshakes_failed_total", &[("cause", cause)])?;
            (count >= calls.len() as f64).then_some(())
        })
        .await;
    }
}

#[tokio::test]
async fn each_of_weft_fleets_calls_needs_view() {
    let (authority, node) = (Authority::new(), Daemon::start().await);
    let own = authority.issue("127.0.0.1");
    let [_, ca, _, cert, _, key] = own.flags();
    let settings = format!(
        "nodes.list={} grpc.listen=127.0.0.1:0 grpc.tls.client_ca_file={ca} grpc.tls.cert_file={cert} \
         grpc.tls.key_file={key} access.view=cert:view access.admin=cert:admin",
        node.address()
    );
    let fleet = Watcher::start(&[], &Vec::from_iter(settings.split(' '))).await;
    let log = fleet.log();
    let address = log.split_once("gRPC on ").unwrap().1.split(' ').next().unwrap();
    for call in ["ListIncidents", "GetIncident", "GetMark"] {
        let call = format!("/weft.v1.IncidentService/{call}");
        let outcome = attempt(&authority.issue("view").channel(address), &call).await;
        assert!(reached_its_service(&outcome), "{call}: {outcome:?}");
        let denial = attempt(&authority.issue("admin").channel(address), &call).await.unwrap_err();
        assert_eq!(error_metadata(&denial, "permission").unwrap(), "view", "{call}");
    }
    node.weftctl(&["incident", "list"]).await.failed(1, "only weft-fleet has incidents");
}
