//! Stock programs, as `weftctl job` sees them. Clients run on this host, and servers on the other.

use std::process::Stdio;

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::process::Child;
use weft_proto::v1::*;

use super::{drop_rejects, here, there};
use crate::{
    harness::{
        Collector, Daemon, attribute, binary, command, eventually,
        peer::{self, HERE, Remote, THERE},
        run,
    },
    page::page_with,
};

const NVME_TARGET: &str = "modprobe -a null_blk nvmet_rdma
    mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
    cd /sys/kernel/config/nvmet; mkdir subsystems/disk subsystems/disk/namespaces/1 ports/1
    echo 1 >subsystems/disk/attr_allow_any_host
    echo -n /dev/nullb0 >subsystems/disk/namespaces/1/device_path
    echo 1 >subsystems/disk/namespaces/1/enable
    cd ports/1; echo rdma >addr_trtype; echo ipv4 >addr_adrfam; echo 192.0.2.2 >addr_traddr
    echo 4420 >addr_trsvcid; ln -s /sys/kernel/config/nvmet/subsystems/disk subsystems/";
const NO_NVME_TARGET: &str = "cd /sys/kernel/config/nvmet; rm ports/1/subsystems/disk
    rmdir ports/1 subsystems/disk/namespaces/1 subsystems/disk";

/// A weftd on each host.
struct Hosts {
    near: Daemon,
    /// Gets the spans of `near`.
    collector: Collector,
    nodes: String,
    _far: Remote,
}

impl Hosts {
    async fn start() -> Self {
        let near = Daemon::builder().args(["--name", "host1", "--grpc", "127.0.0.1:7460"]);
        let collector = Collector::start().await;
        let near =
            near.args(["--otlp", &collector.url]).set("access.insecure_remote", "all").start();
        let (near, (_far, address, _)) = tokio::join!(near, peer::daemon());
        Self { near, collector, nodes: format!("127.0.0.1:7460,{address}"), _far }
    }

    /// Waits for a verdict from both hosts that is `wanted`, and gives it with the exit status.
    async fn explain(
        &self,
        job: &str,
        wanted: impl Fn(&ExplainJobResponse) -> bool,
    ) -> (ExplainJobResponse, i32) {
        let ask = async || {
            let mut weftctl = command(binary("weftctl"));
            let done =
                run(weftctl.args(["--nodes", &self.nodes, "-o", "json", "job", "explain", job]))
                    .await;
            let response: ExplainJobResponse = serde_json::from_str(&done.stdout).ok()?;
            println!("{job}: {:?}", response.diagnosis);
            wanted(&response).then_some((response, done.code?))
        };
        eventually(&format!("the verdict on {job}"), ask).await
    }

    /// Waits until the job is healthy and is joined to `server`, and gives its own part.
    async fn joined(&self, job: &str, server: &str) -> Job {
        let is_joined = |it: &ExplainJobResponse| {
            let mut facts = it.diagnosis.iter().flat_map(|it| &it.evidence);
            id(it) == "healthy"
                && facts.any(|it| it.node == "host2" && it.fact.starts_with(&format!("{server} ")))
        };
        let (mut response, status) = self.explain(job, is_joined).await;
        assert_eq!(status, 0);
        response.reports.swap_remove(0).job.unwrap()
    }

    async fn blames(&self, job: &str, cause: &str, culprit: (&str, &str)) {
        let (response, status) = self.explain(job, |it| id(it) == cause).await;
        let subject = response.diagnosis.unwrap().subject.unwrap();
        assert_eq!((status, (&*subject.node, &*subject.job)), (1, culprit));
    }
}

fn id(response: &ExplainJobResponse) -> &str {
    response.diagnosis.as_ref().map_or("", |it| &it.id)
}

/// A program on this host, and its name as a job.
fn client(line: &str) -> (Child, String) {
    let mut bash = command("bash");
    let child = bash
        .args(["-c", &format!("exec nice -n 19 env {line}")])
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let name = format!("pid:{}", child.id().unwrap());
    (child, name)
}

/// A program on the other host that listens on `port`, and its name as a job.
async fn server(line: &str, port: u16) -> (Remote, String) {
    let mut server = Remote::start(&format!("echo pid $$; exec nice -n 19 env {line}")).await;
    let name = format!("pid:{}", server.read_past("pid ").await);
    there(&format!("until (rdma resource show cm_id; ss -Hltn) | grep LISTEN | grep -q :{port}; do sleep 0.2; done")).await;
    (server, name)
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn stock_programs_and_nvme_have_their_owner_and_peer_and_a_killed_server_is_named() {
    peer::require_host("host1");
    let tracer = binary("weft-tracer");
    let _tracers =
        (command(&tracer).spawn().unwrap(), Remote::start(&format!("exec {tracer:?}")).await);
    let mut hosts = Hosts::start().await;
    let hooked = async || {
        let list = hosts.near.weftctl(&["job", "list"]).await.succeeded();
        (list == "No jobs.\n").then_some(())
    };
    eventually("the tracer", hooked).await;

    let (mut refused, short) = client(&format!("rping -c -a {THERE} -p 7000"));
    assert!(!refused.wait().await.unwrap().success());
    hosts.blames(&short, "peer.not_listening", ("host2", "")).await;
    let span = hosts.collector.span(|it| it.name == "weft.job.connect").await;
    assert_eq!(attribute(&span.attributes, "weft.job").unwrap(), short);
    assert_eq!(span.status.unwrap().message, "rejected");
    let page = page_with(&hosts.near, "/", ">job failed<").await;
    assert!(page.contains(&format!("<b>{short}</b>")), "{page}");
    page_with(&hosts.near, "/", "<p>Nothing listens on port 7000 ").await;

    drop_rejects().await;
    let write = "ib_write_bw -F -d rxe0 -x 1 -D 900 -s 4096 -t 4";
    for (program, line, to, port) in [
        ("ib_write_bw", write.to_owned(), THERE, 7100),
        ("ib_write_bw", format!("{write} -R"), THERE, 7200),
        ("rping", format!("rping -a {THERE}"), "-c", 7300),
    ] {
        let role = if program == "rping" { "-s" } else { "" };
        let (_server, far) = server(&format!("{line} -p {port} {role}"), port).await;
        let (_client, near) = client(&format!("{line} -p {port} {to}"));
        let moves = |it: &ExplainJobResponse| {
            it.reports[0].job.as_ref().is_some_and(|it| it.progress_time.is_some())
        };
        hosts.explain(&near, moves).await;
        let job = hosts.joined(&near, &far).await;
        assert_eq!(
            (&*job.command, &*job.user, &job.peers[..]),
            (program, "root", &[THERE.to_owned()][..])
        );
        assert!(
            job.queue_pairs.iter().any(|qp| qp.local_address == HERE && qp.mtu == 1024),
            "{job:#?}"
        );
        there(&far.replace("pid:", "kill -KILL ")).await;
        hosts.blames(&near, "peer.exited", ("host2", &far)).await;
    }

    there(NVME_TARGET).await;
    here(&format!("modprobe nvme_rdma; echo transport=rdma,traddr={THERE},trsvcid=4420,nqn=disk >/dev/nvme-fabrics")).await;
    let job = hosts.joined("kernel:nvme_rdma", "kernel:nvmet_rdma").await;
    assert!(
        job.queue_pairs.iter().all(|qp| (&*qp.peer_address, qp.peer_service) == (THERE, 4420)),
        "{job:#?}"
    );
    here("echo 1 >/sys/class/nvme/nvme0/delete_controller").await;
    there(NO_NVME_TARGET).await;

    // It stays connected, since UCX 1.13 can abort when it closes an endpoint on Soft-RoCE.
    let ucx = "UCX_TLS=rc_verbs UCX_IB_GID_INDEX=1 UCX_SOCKADDR_TLS_PRIORITY=rdmacm \
               io_demo -p 7004 -d 4096:4096 -k 4096 -b 4";
    let (_server, far) = server(ucx, 7004).await;
    let (mut writer, near) = client(&format!("{ucx} -o write -w 2 -c 1 -i 0 -t inf {THERE}"));
    let job = hosts.joined(&near, &far).await;
    assert_eq!((&*job.command, &job.peers[..]), ("io_demo", &[THERE.to_owned()][..]));
    writer.kill().await.unwrap();
    there(&far.replace("pid:", "kill -KILL ")).await;

    let brief = "ib_write_bw -F -d rxe0 -x 1 -n 5 -s 4096 -p 7008";
    let (_server, far) = server(brief, 7008).await;
    let (mut ended, near) = client(&format!("{brief} {THERE}"));
    assert!(ended.wait().await.unwrap().success());
    assert_eq!(hosts.joined(&near, &far).await.peers, [THERE]);

    hosts.near.kill().await;
    hosts.near.restart().await;
    hosts.blames(&short, "peer.not_listening", ("host2", "")).await;
    hosts.near.event(|it| it.kind == "job.failed" && it.subject == short).await;
    println!("{}", hosts.near.weftctl(&["job", "list", "--ended"]).await.succeeded());
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn without_the_tracer_a_stall_and_a_stopped_end_are_seen_and_a_job_outlives_a_restart() {
    let mut hosts = Hosts::start().await;
    let (_server, far) = server(&format!("rping -s -a {THERE} -p 7005"), 7005).await;
    let (client, near) = client(&format!("rping -c -a {THERE} -p 7005"));
    let job = hosts.joined(&near, &far).await;
    let list = hosts.near.weftctl(&["job", "list"]).await.succeeded();
    assert!(list.contains(THERE) && list.contains("weft-tracer is not running"), "{list}");
    let mut get = command(binary("weftctl"));
    let got = run(get.args(["--nodes", &hosts.nodes, "job", "get", &job.id])).await.succeeded();
    assert!(got.contains(&near), "{got}");
    let labels = [("name", &*near), ("user", "root")];
    for name in ["stalled", "queue_pairs", "registered_bytes", "progress_time_seconds"] {
        let value = async || hosts.near.metrics().await.value(&format!("weft_job_{name}"), &labels);
        assert_eq!(eventually("the job's series", value).await > 0.0, name != "stalled", "{name}");
    }

    let pid = Pid::from_raw(client.id().unwrap().cast_signed());
    kill(pid, Signal::SIGSTOP).unwrap();
    hosts.blames(&near, "peer.not_receiving", ("host1", &near)).await;
    kill(pid, Signal::SIGCONT).unwrap();
    hosts.near.terminate().await;
    hosts.near.restart().await;
    assert_eq!(hosts.joined(&near, &far).await.id, job.id);

    // Only one end of rping sends at a time, so a stall needs a program that always does.
    drop_rejects().await;
    let (_writes, far) =
        server("ib_write_bw -F -d rxe0 -p 7006 -R -D 900 -s 4096 -t 4", 7006).await;
    drop(client);
    let (_writer, near) =
        self::client(&format!("ib_write_bw -F -d rxe0 -p 7006 -R -D 900 -s 4096 -t 4 {THERE}"));
    let writes = |it: &ExplainJobResponse| {
        let qps = it.reports.iter().flat_map(|it| &it.job).flat_map(|job| &job.queue_pairs);
        qps.filter(|qp| qp.has_moved).count() == 2
            || it.diagnosis.iter().any(|it| it.summary.contains("moving"))
    };
    hosts.explain(&near, writes).await;
    hosts.joined(&near, &far).await;
    there("nft 'add table ip t; add chain ip t in { type filter hook input priority 0; }; add rule ip t in udp dport 4791 drop'").await;
    hosts.near.event(|it| it.kind == "job.stalled" && it.subject == near).await;
    assert_ne!(hosts.explain(&near, |_| true).await.1, 0);
    println!("{}", hosts.near.weftctl(&["job", "get", &near]).await.succeeded());
    there("nft delete table ip t").await;
    hosts.near.event(|it| it.kind == "job.recovered" && it.subject == near).await;
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn a_removed_device_is_named_while_a_job_still_holds_it() {
    let hosts = Hosts::start().await;
    let (_server, far) = server(&format!("rping -s -a {THERE} -p 7007"), 7007).await;
    let (_client, near) = client(&format!("rping -c -a {THERE} -p 7007"));
    hosts.joined(&near, &far).await;
    there(&far.replace("pid:", "kill -STOP ")).await;
    let _removal = Remote::start("exec rdma link delete rxe0").await;
    let (response, _) = hosts.explain(&near, |it| id(it) == "device.removed").await;
    let subject = response.diagnosis.unwrap().subject.unwrap();
    assert_eq!((&*subject.node, &*subject.port), ("host2", "rxe0:1"));
    there(&far.replace("pid:", "kill -KILL ")).await;
}
