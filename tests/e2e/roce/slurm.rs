//! Jobs under a real Slurm.

use super::here;
use crate::harness::{
    Daemon, binary, command, eventually,
    peer::{THERE, require_host},
};

const LAB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/lab/slurm");

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn a_live_job_and_one_that_failed_at_once_are_found_by_their_slurm_ids() {
    require_host("host1");
    let daemon = Daemon::start().await;
    here(&format!("{LAB} start")).await;
    let says = async |words: &[&str], texts: &[&str]| {
        eventually(&format!("{words:?} to say {texts:?}"), async || {
            let said = daemon.weftctl(words).await.stdout;
            texts.iter().all(|text| said.contains(text)).then_some(())
        })
        .await;
    };
    says(&["doctor"], &["skipped  tracer: weft-tracer is not running"]).await;
    let _tracer = command(binary("weft-tracer")).spawn().unwrap();
    says(&["doctor", "--verbose"], &["weft-tracer is connected"]).await;

    let as_user = "cd /tmp; runuser -u lab --";
    here(&format!("{as_user} sbatch --output /dev/null --wrap 'srun rping -s -p 7178'")).await;
    here(&format!("{as_user} srun rping -c -a {THERE} -p 7179 || true")).await;
    says(&["job", "get", "slurm:1"], &["lab", "rping", ":7178"]).await;
    says(&["job", "explain", "slurm:2"], &["peer.not_listening"]).await;
    says(&["job", "list", "--ended", "--user", "lab"], &["slurm:1", "slurm:2"]).await;
}
