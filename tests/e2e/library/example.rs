use crate::harness::{binary, command, peer, run};

async fn assert_logs(host: &str, transport: &str) {
    let output =
        run(command(binary("examples/shared_log")).arg(format!("{host}:0"))).await.succeeded();
    assert_eq!(output.matches(&format!("is done, over {transport}\n")).count(), 4, "{output}");
    assert!(
        output.ends_with(
            &(1..=4).map(|number| format!("client {number} was here\n")).collect::<String>()
        ),
        "{output}"
    );
}

#[tokio::test]
async fn the_example_program_keeps_its_log() {
    assert_logs("127.0.0.1", "sockets").await;
}

mod roce {
    #[tokio::test]
    #[ignore = "needs the Soft-RoCE lab"]
    async fn the_example_program_keeps_its_log() {
        super::peer::require_host("host1");
        super::assert_logs(super::peer::HERE, "verbs").await;
    }
}
