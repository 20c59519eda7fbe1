//! `weftctl job` on a node where no program uses RDMA. roce/jobs.rs has the rest.

use crate::harness::Daemon;

#[tokio::test]
async fn only_a_fault_has_exit_status_1() {
    let daemon = Daemon::start().await;
    let list = daemon.weftctl(&["job", "list", "--since", "1h", "--user", "a'b"]).await.succeeded();
    assert!(list.starts_with("No jobs."), "{list}");
    daemon.weftctl(&["job", "explain", "slurm:4711"]).await.failed(3, "is not in the history");
    daemon.weftctl(&["job", "explain", "4711"]).await.failed(3, "pid:N, slurm:ID");

    let own = daemon.weftctl(&["job", "explain", &format!("pid:{}", std::process::id())]).await;
    // In a container, weftd cannot vouch for what it does not see.
    let (verdict, status) =
        if list.contains("hostPID") { ("unknown", 3) } else { ("job.no_rdma", 1) };
    assert!(own.stdout.starts_with(verdict) && own.code == Some(status), "{own:#?}");
}
