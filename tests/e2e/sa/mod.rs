//! Path queries on the simulated subnet.

mod cache;
pub(crate) mod client;
mod clock;
mod settings;
mod snapshot;
pub(crate) mod storm;
mod telemetry;
mod weftctl;

use client::{Port, auto_depth, depth, lids, outcome, timeout};
use tonic::Code;
use weft_proto::v1::*;

use crate::{
    harness::{Builder, Daemon, bad_field, error_reason, eventually, in_time},
    messaging::assert_fails,
};

const SIM: &str = "sim0:1";

/// A busy machine must not turn the simulated SA's replies into timeouts.
fn simulating(hosts: u16) -> Builder {
    Daemon::builder().args(["--simulate-subnet", &hosts.to_string()]).set("sa.timeout", "60s")
}

#[tokio::test]
async fn a_host_resolves_by_lid_and_by_gid_and_others_have_no_path() {
    let daemon = simulating(16).start().await;
    let port = Port(&daemon, SIM);
    let status = port.status().await;
    assert_eq!((status.simulated, &*status.problem), (true, ""));
    assert_eq!((status.lid, &*status.gid, status.sm_lid), (1, "fe80::200:0:0:1", 1));

    let results = port.resolve(["16", "0x10", "FE80::200:0:0:10", "17", "fe80::1"]).await;
    let expected = Path {
        source_gid: status.gid,
        destination_gid: "fe80::200:0:0:10".into(),
        source_lid: 1,
        destination_lid: 16,
        pkey: 0xffff,
        mtu: 4096,
        rate_mbps: 200_000,
        rate_code: 17,
        packet_lifetime: 18,
        reversible: true,
        ..Path::default()
    };
    let (found, missing) = (Ok(&expected), Err(PathFailureCause::NoPath));
    let outcomes: Vec<_> = results.iter().map(outcome).collect();
    assert_eq!(outcomes, [found, found, found, missing, missing]);
    assert_ne!(results[0].flight_duration.unwrap(), Default::default());

    for (pkey, expected) in [(0x7fff, Ok(0xffff)), (0x8123, Err(PathFailureCause::NoPath))] {
        let request = ResolvePathsRequest { pkey: Some(pkey), ..port.request([2]) };
        assert_eq!(outcome(&port.call(request).await[0]).map(|path| path.pkey), expected);
    }
}

#[tokio::test]
async fn the_depth_changes_during_a_storm_and_no_caller_is_lost() {
    let daemon = simulating(200).start().await;
    let lids: Vec<_> = (1..=200).map(|lid| lid.to_string()).collect();
    storm::change_the_depth_during_a_storm(Port(&daemon, SIM), &lids).await;
}

#[tokio::test]
async fn a_call_larger_than_the_queue_is_answered_in_full_and_in_batches() {
    let daemon = simulating(5000).set("sa.queue_limit", "100").set("sa.depth", "32").start().await;
    let port = Port(&daemon, SIM);
    let mut stream = port.begin(1..=5000).await;
    let (mut responses, mut paths) = (0, 0);
    while let Some(response) = in_time("paths", stream.message()).await.unwrap() {
        responses += 1;
        paths += response.results.iter().filter(|result| outcome(result).is_ok()).count();
    }
    assert_eq!((paths, port.settled().await.queue_full), (5000, 0));
    assert!(responses < paths);
}

#[tokio::test]
async fn a_huge_call_starves_nobody_and_cancelling_it_drops_its_queries() {
    let daemon = simulating(16).set("sa.depth", "1").start().await;
    let port = Port(&daemon, SIM);
    // A call's window can be empty just as it is cancelled, when the daemon is short of time.
    let counters = eventually("a call to be cancelled while its queries wait", async || {
        let mut huge = port.begin(vec!["[2-11]"; 10_000]).await;
        in_time("the call to begin", huge.message()).await.unwrap();
        let busy = port.status().await;
        assert!(busy.queue_length <= 64, "{busy:?}");
        assert!(outcome(&port.ask_sa([3]).await[0]).is_ok());
        drop(huge);
        Some(port.settled().await).filter(|counters| counters.cancelled > 0)
    })
    .await;
    assert!(counters.queries < 100_000);
}

#[tokio::test]
async fn calls_that_are_not_read_hold_a_bounded_number_of_destinations() {
    let daemon = simulating(16).set("sa.depth", "1").start().await;
    let port = Port(&daemon, SIM);
    let mut unread = Vec::new();
    for _ in 0..5 {
        unread.push(port.begin(["[1-25000]"; 4]).await);
    }
    let one_more = async || daemon.sa().resolve_paths(port.request([2])).await;
    let status = one_more().await.unwrap_err();
    assert_fails(&status, Code::ResourceExhausted, "TOO_MANY_DESTINATIONS");
    unread.pop();
    eventually("the room to be given back", async || one_more().await.ok()).await;
}

#[tokio::test]
async fn more_calls_than_the_queue_holds_are_told_so() {
    let daemon = simulating(16).set("sa.queue_limit", "2").set("sa.depth", "1").start().await;
    let port = Port(&daemon, SIM);
    let calls = futures_util::future::join_all((0..8).map(|_| port.ask_sa(vec![2; 200]))).await;
    let failures: Vec<_> = calls.iter().flatten().filter_map(|r| outcome(r).err()).collect();
    assert!(!failures.is_empty());
    assert!(failures.iter().all(|&cause| cause == PathFailureCause::QueueFull));
    assert_eq!(port.settled().await.queue_full, failures.len() as u64);
}

#[tokio::test]
async fn a_bad_request_names_its_field_and_sends_nothing() {
    let daemon = simulating(16).start().await;
    let port = Port(&daemon, SIM);
    let refusal = async |request| daemon.sa().resolve_paths(request).await.unwrap_err();
    let padded = format!("{}2", "0".repeat(200));
    for (request, field) in [
        (port.request([""; 0]), "destinations"),
        (port.request(vec![2; 100_001]), "destinations"),
        (port.request(["2", "gpu[1-4000000000]"]), "destinations"),
        (port.request(["2", "3", "gpu[001"]), "destinations[2]"),
        (port.request(["[49150-49152]"]), "destinations[0]"),
        (ResolvePathsRequest { qos_class: 4096, ..port.request([2]) }, "qos_class"),
        (ResolvePathsRequest { traffic_class: 256, ..port.request([2]) }, "traffic_class"),
        (port.request(["0"]), "destinations[0]"),
        (port.request(["2", &padded]), "destinations[1]"),
        (ResolvePathsRequest { pkey: Some(0x8000), ..port.request([2]) }, "pkey"),
        (ResolvePathsRequest { pkey: Some(0x1_ffff), ..port.request([2]) }, "pkey"),
        (Port(&daemon, "sim0").request([2]), "port"),
    ] {
        assert_eq!(bad_field(&refusal(request).await), field);
    }
    let unknown = refusal(Port(&daemon, "sim0:2").request([2])).await;
    assert_fails(&unknown, Code::NotFound, "PORT_NOT_FOUND");
    assert!(unknown.message().contains(SIM), "{unknown:?}");
    assert_eq!(port.settled().await.queries, 0);
}

#[tokio::test]
async fn without_a_device_only_a_simulated_port_that_was_asked_for_is_used() {
    let daemon = Daemon::start().await;
    let listed = daemon.sa().list_sa_ports(ListSaPortsRequest {}).await.unwrap().into_inner();
    assert!(listed.ports.iter().all(|port| !port.simulated));
    if !listed.ports.is_empty() {
        return eprintln!("this machine has InfiniBand, whose SA the tests leave alone");
    }
    let request = Port(&daemon, "").request([2]);
    let status = daemon.sa().resolve_paths(request.clone()).await.unwrap_err();
    assert_fails(&status, Code::FailedPrecondition, "NO_DEVICE");
    assert!(status.message().contains("--simulate-subnet"), "{status:?}");

    let daemon = simulating(2).start().await;
    assert!(outcome(&Port(&daemon, SIM).call(request).await[0]).is_ok());
}

#[tokio::test]
async fn stopping_ends_a_storm_with_unavailable() {
    let mut daemon = simulating(16).start().await;
    let mut stream = Port(&daemon, SIM).begin(vec![2; 100_000]).await;
    in_time("paths", stream.message()).await.unwrap();
    let end = async {
        loop {
            match stream.message().await {
                Ok(response) => {
                    assert!(response.unwrap().results.iter().all(|r| outcome(r).is_ok()))
                }
                Err(status) => break status,
            }
        }
    };
    let (exit, status) = tokio::join!(daemon.terminate(), end);
    assert_eq!((exit.code(), &*error_reason(&status)), (Some(0), "STOPPING"));
}
