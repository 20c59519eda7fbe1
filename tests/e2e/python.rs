//! The Python example, against real daemons.

use std::{env, process::Stdio};

use weft_proto::v1::*;

use crate::{
    conformance::Pair,
    harness::{command, error_metadata, in_time},
};

#[tokio::test]
#[ignore = "needs Python's grpcio"]
async fn python_admits_the_ranks_of_a_job_and_tells_the_others_why_not() {
    let pair = Pair::start(Transport::Sockets).await;
    let listener = pair.listener(Policy::Manual);
    let target = pair.listen(listener.clone()).await;
    let rank = |job: &'static str, client_id| CreateConnectionRequest {
        private_data: job.into(),
        client_id,
        ..target.clone()
    };
    let early = pair.client.begin(rank("job-7", 0)).await;
    pair.server.requests(1).await;

    let python = env::var("WEFT_PYTHON").expect("`tests/run python` runs this");
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../proto/examples/python/admit.py");
    let mut admit = command(format!("{python}/bin/python"));
    admit.args([example, "--server", &pair.daemon.address(), &listener.name, "job-7=2"]);
    admit.env("PYTHONPATH", format!("{python}/api"));
    let admit = admit.stdout(Stdio::piped()).spawn().unwrap();

    pair.client.established(&early).await;
    pair.client.connect(rank("job-7", 1)).await.unwrap();
    for (request, reason) in [
        (rank("job-7", 2), "the job has 2 ranks, so there is no rank 2"),
        (rank("job-8", 0), "that job is not running here"),
    ] {
        let refused = pair.client.connect(request).await.unwrap_err();
        assert_eq!(error_metadata(&refused, "reject_reason").unwrap(), reason);
    }

    pair.server.delete(&listener.name).await.unwrap();
    let ended = in_time("the example to end", admit.wait_with_output()).await.unwrap();
    let log = String::from_utf8(ended.stdout).unwrap();
    assert_eq!(ended.status.code(), Some(1));
    assert_eq!([" accepted\n", " rejected: "].map(|word| log.matches(word).count()), [2, 2]);
}
