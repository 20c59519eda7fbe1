//! The doctor and the ports' series, with a real subnet manager.

use super::{
    PORT,
    lab::{Fabric, gid},
};
use crate::{
    doctor::{diagnose, diagnose_within, found},
    harness::eventually,
    limits::hold,
    metrics::whole_scrape,
    sa::client::Port,
};

#[tokio::test]
#[ignore = "needs the InfiniBand fabric lab"]
async fn the_doctor_tells_a_subnet_manager_that_answers_from_one_that_has_stalled() {
    let fabric = Fabric::up(2, 4, 4).await;
    let checked = fabric.builder().args(["--check"]).run().await.succeeded();
    assert!(checked.contains("# ok: ibsim0:1: the subnet manager at LID 1 answers"), "{checked}");

    let daemon = fabric.daemon().await;
    let on_the_fabric =
        async || found(&diagnose(&daemon).await, &["device.", "expect.", "pkey.", "sa."]);
    assert_eq!(on_the_fabric().await, ["device.no_verbs ibsim0"]);
    fabric.stall_subnet_manager().await;
    assert_eq!(found(&diagnose_within(&daemon, 300).await, &["sa."]), ["sa.unreachable ibsim0:1"]);
    fabric.resume_subnet_manager();
    assert_eq!(on_the_fabric().await, ["device.no_verbs ibsim0"]);

    let (port, metrics) = (Port(&daemon, PORT).status().await, whole_scrape(&daemon).await);
    let value = |name| metrics.value(name, &[("device", "ibsim0"), ("port", "1")]).unwrap();
    assert_eq!((value("weft_port_state"), value("weft_port_rate_bytes_per_second")), (4.0, 1.25e9));
    assert_eq!(
        [value("weft_port_lid"), value("weft_port_sm_lid")],
        [port.lid, port.sm_lid].map(f64::from)
    );
}

#[tokio::test]
#[ignore = "needs the InfiniBand fabric lab, and ptrace"]
async fn a_stuck_umad_thread_fails_the_health_check_until_it_goes_on() {
    let fabric = Fabric::up(2, 4, 4).await;
    let daemon = fabric.daemon().await;
    let held = hold(&daemon, "weft-sa-umad").await;
    let _asking = Port(&daemon, PORT).begin([gid(1)]).await;
    let fault = async || Some(daemon.get("/healthz").await).filter(|&(status, _)| status != 200);
    assert_eq!(eventually("a fault", fault).await.1, "a port's umad thread does not answer\n");
    drop(held);
    eventually("health", async || fault().await.is_none().then_some(())).await;
}
