//! What the history keeps when it is full.

use super::*;

#[tokio::test]
async fn a_benchmark_does_not_push_the_newest_failures_out_of_the_history() {
    let mut daemon = Daemon::builder().set("history.max_connections", "30").start().await;
    let address = private_address();
    table(&daemon, &format!("listener create echo {address} --echo")).await;
    // The second run finds failures that the first one spared.
    for (failures, kept) in [(4, ["1-4", "1-3", "1-2"]), (1, ["2-1", "1-4", "1-3"])] {
        for _ in 0..failures {
            ctl(&daemon, &format!("connect {address} --transport verbs")).await.failed(1, "verbs");
        }
        table(&daemon, &format!("bench connect {address} --transport sockets --count 40")).await;
        daemon.terminate().await;
        daemon.restart().await;
        let all = daemon.api().settled().await;
        let failed = all.iter().filter(|it| it.state() == ConnectionState::Failed);
        assert_eq!(failed.map(|it| &it.id).collect::<Vec<_>>(), kept);
        assert_eq!(all.len(), 33);
    }
}
