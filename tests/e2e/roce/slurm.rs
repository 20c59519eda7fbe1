//! Jobs and drains under a real Slurm.

use weft_proto::v1::Marking;

use super::here;
use crate::{
    harness::{
        Daemon, binary, command, eventually,
        peer::{THERE, require_host},
    },
    mesh::network::incidents::{Site, is},
};

const CHECK: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/slurm/slurm-health-check");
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

/// Slurm's one node is n1 of three daemons, each in a network namespace.
#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn a_node_is_drained_for_its_own_fault_alone_and_only_that_drain_is_undone() {
    here("modprobe -a veth bridge nf_tables").await;
    let site = Site::start_quick(3).await;
    let (programs, server) = (binary("weftctl").with_file_name(""), site.fleet.address());
    let settings = format!(
        "PATH={}:$PATH WEFT_SERVER={server} WEFT_NODE=n1 WEFT_TIMEOUT=60",
        programs.display()
    );
    here(&format!("echo '{settings}' >/etc/default/weft-slurm")).await;
    here(&format!("{LAB} start HealthCheckProgram={CHECK} HealthCheckInterval=3 Prolog={CHECK}"))
        .await;
    let state = async || here("sinfo --noheader --format '%T %E'").await;
    let becomes = async |text: &str| {
        eventually(text, async || state().await.starts_with(text).then_some(())).await;
    };
    let is_marked = async |node: &str, code: i32| {
        let mark = async || site.fleet.weftctl(&format!("incident mark {node}")).await.code;
        eventually("the mark", async || (mark().await == Some(code)).then_some(())).await;
    };
    let check =
        async || here(&format!("SLURMD_NODENAME=host1 {CHECK} && echo fit || echo unfit")).await;

    site.set_link("n2r1", "down").await;
    is_marked("n2", 1).await;
    assert_eq!([check().await, state().await], ["fit\n", "idle none\n"]);
    here("cd /tmp; runuser -u lab -- srun true").await;

    // The budget is one node.
    site.set_link("n1r1", "down").await;
    site.fleet
        .incident(|it| is(it, "link.down", "n1") && it.marking() == Marking::OverBudget)
        .await;
    assert_eq!([check().await, state().await], ["fit\n", "idle none\n"]);
    site.set_link("n2r1", "up").await;
    becomes("drained weft: link.down on eth1 (incident ").await;
    site.set_link("n1r1", "up").await;
    becomes("idle none").await;

    // With the health check off, the prolog drains the node, and the job goes back to the queue.
    here("echo '[ -n \"$SLURM_JOB_ID\" ] || exit 0' >>/etc/default/weft-slurm").await;
    site.set_link("n1r1", "down").await;
    is_marked("n1", 1).await;
    here("cd /tmp; runuser -u lab -- sbatch --output /dev/null --wrap true").await;
    becomes("drained weft: link.down").await;
    assert_eq!(here("squeue --noheader --format %T && scancel --user lab").await, "PENDING\n");
    here("sed -i '$d' /etc/default/weft-slurm").await;
    site.set_link("n1r1", "up").await;
    becomes("idle none").await;

    here("scontrol update NodeName=host1 State=DRAIN Reason='new fan'").await;
    site.set_link("n1r1", "down").await;
    is_marked("n1", 1).await;
    assert_eq!([check().await, state().await], ["unfit\n", "drained new fan\n"]);
    site.set_link("n1r1", "up").await;
    is_marked("n1", 0).await;
    assert_eq!([check().await, state().await], ["fit\n", "drained new fan\n"]);

    here("scontrol update NodeName=host1 State=RESUME").await;
    becomes("idle none").await;
    drop(site);
    assert_eq!([check().await, state().await], ["fit\n", "idle none\n"]);
}
