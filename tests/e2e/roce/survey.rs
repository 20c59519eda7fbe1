//! `weftctl survey` on verbs.

use crate::{
    cli::assert_row,
    harness::{
        Daemon, binary, command,
        peer::{self, HERE, THERE},
        run,
    },
};

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn an_rdma_rail_is_found_and_measured_against_a_limit() {
    let flags = |name, ip| {
        format!("--name {name} --peer-listen {ip}:7461 --set messaging.allow_unauthenticated=true")
    };
    let near = Daemon::builder().args(flags("here", HERE).split(' ')).start().await;
    let (_far, address, _) = peer::daemon_with(&flags("there", THERE)).await;
    let mut weftctl = command(binary("weftctl"));
    weftctl.args(["--nodes", &format!("{},{address}", near.address())]);
    let finished =
        run(weftctl.args(["survey", "--size", "64KiB", "--min-bandwidth", "1Tb/s"])).await;
    assert_row(&finished.stdout, "path.slow: here rxe0:1 to there rxe0:1");
    assert_row(&finished.stdout, "- there: it receives at most");
    finished.failed(1, "the survey found 2 faults");
}
