//! `weftctl job` on a node where no program uses RDMA. roce/jobs.rs has the rest.

use crate::harness::Daemon;

#[tokio::test]
async fn an_answer_that_names_no_fault_has_exit_status_3() {
    let daemon = Daemon::start().await;
    let list = daemon.weftctl(&["job", "list", "--since", "1h", "--user", "a'b"]).await.succeeded();
    assert!(list.starts_with("No jobs."), "{list}");
    daemon.weftctl(&["job", "explain", "slurm:4711"]).await.failed(3, "is not in the history");
    daemon.weftctl(&["job", "explain", "4711"]).await.failed(3, "pid:N, slurm:ID");

    // It has only just started, so it may yet open a device.
    let young = daemon.weftctl(&["job", "explain", &format!("pid:{}", daemon.pid())]).await;
    assert!(young.stdout.starts_with("unknown") && young.code == Some(3), "{young:#?}");
}
