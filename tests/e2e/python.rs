//! The Python package and its example, against real daemons.

use std::{env, fs, path::PathBuf, process::Stdio, time::SystemTime};

use tempfile::TempDir;
use weft_proto::v1::*;

use crate::{
    conformance::Pair,
    harness::{Authority, YEAR, binary, command, error_metadata, in_time, run},
};

/// The virtual environment that `tests/setup python` makes.
fn environment() -> PathBuf {
    env::var_os("WEFT_PYTHON").expect("`tests/run python` runs this").into()
}

/// tests/python/test_wheel.py has the checks.
#[tokio::test]
#[ignore = "needs the wheel"]
async fn the_wheel_works_in_a_fresh_environment_outside_the_checkout() {
    let (tools, folder) = (environment(), TempDir::new().unwrap());
    let fresh = folder.path().join("fresh");
    let python = fresh.join("bin/python");
    let mut venv = command(tools.join("bin/python"));
    run(venv.args(["-m", "venv", "--without-pip"]).arg(&fresh)).await.succeeded();
    let mut pip = command(tools.join("bin/pip"));
    pip.arg("--python").arg(&python).args(["install", "--no-index", "--no-compile", "weft-api"]);
    run(pip.arg("--find-links").arg(tools.join("wheels"))).await.succeeded();

    let (ours, theirs) = (Authority::new(), Authority::new());
    for (name, issued) in [
        ("node", ours.issue_until(&["localhost", "::1"], SystemTime::now() + YEAR)),
        ("operator", ours.issue("operator")),
        ("stranger", theirs.issue("operator")),
    ] {
        fs::rename(issued.cert.parent().unwrap(), folder.path().join(name)).unwrap();
    }
    fs::write(folder.path().join("test_wheel.py"), include_str!("../python/test_wheel.py"))
        .unwrap();
    let mut checks = command(python);
    checks.args(["-I", "test_wheel.py"]).current_dir(&folder);
    run(checks.env("PROGRAMS", binary("weftd").parent().unwrap())).await.succeeded();
}

#[tokio::test]
#[ignore = "needs the wheel"]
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

    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../proto/examples/python/admit.py");
    let mut admit = command(environment().join("bin/python"));
    admit.args([example, "--server", &pair.daemon.address(), &listener.name, "job-7=2"]);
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
