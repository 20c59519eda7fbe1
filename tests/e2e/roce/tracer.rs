//! weft-tracer's stream, while stock programs run.

use std::{fs, process::Stdio, time::SystemTime};

use prost::Message;
use tokio::{
    io::{AsyncReadExt, BufReader},
    net::UnixStream,
    process::Child,
};
use weft_proto::v1::{trace_event::Detail, trace_frame::Content, *};

use super::{drop_rejects, here};
use crate::harness::{
    binary, command, eventually, in_time,
    peer::{HERE, Remote, THERE, require_host},
};

const PEER_GID: &str = "::ffff:192.0.2.2";
const RTR: Option<u32> = Some(2);
const RTS: Option<u32> = Some(3);

struct Tracer {
    process: Child,
    stream: BufReader<UnixStream>,
    events: Vec<TraceEvent>,
    status: TracerStatus,
}

impl Tracer {
    /// `prefix` is the start of a shell command that ends by running its arguments.
    async fn start(prefix: &str) -> Self {
        require_host("host1");
        let line = format!("exec {prefix} {:?}", binary("weft-tracer"));
        let process = command("bash").args(["-ec", &line]).spawn().unwrap();
        let connect = async || UnixStream::connect("/run/weft-tracer/events.sock").await.ok();
        let stream = BufReader::new(eventually("the tracer's socket", connect).await);
        let mut tracer = Self { process, stream, events: vec![], status: TracerStatus::default() };
        tracer.read("a status").await;
        tracer
    }

    async fn read(&mut self, what: &str) {
        let latest = self.events.iter().rev().take(8).map(|event| format!("\n{event:?}"));
        let what = format!("{what}, after {:?}{}", self.status, latest.collect::<String>());
        let mut frame = vec![0; in_time(&what, self.stream.read_u32()).await.unwrap() as usize];
        self.stream.read_exact(&mut frame).await.unwrap();
        match TraceFrame::decode(&frame[..]).unwrap().content.unwrap() {
            Content::Status(status) => self.status = status,
            Content::Event(event) => self.events.push(event),
        }
    }

    fn all_hooks_are(&self, state: TraceHookState) -> bool {
        self.status.hooks.len() == 9 && self.status.hooks.iter().all(|it| it.state() == state)
    }

    /// Waits for the first event of the process `pid` that `pick` takes. 0 stands for no process.
    async fn find<T>(&mut self, pid: u32, pick: impl Fn(Detail) -> Option<T>) -> (TraceEvent, T) {
        loop {
            let own =
                self.events.iter().filter(|it| it.process.as_ref().map_or(0, |it| it.pid) == pid);
            if let Some(found) =
                { own }.find_map(|it| Some((it.clone(), pick(it.detail.clone()?)?)))
            {
                return found;
            }
            self.read(&format!("an event of {pid}")).await;
        }
    }

    async fn change(&mut self, pid: u32, state: Option<u32>) -> (TraceEvent, TraceQpModified) {
        let pick = |detail| match detail {
            Detail::QpModified(change) if change.state == state => Some(change),
            _ => None,
        };
        self.find(pid, pick).await
    }

    async fn step(&mut self, pid: u32, kind: TraceCmKind) -> (TraceEvent, TraceCmStep) {
        let pick = |detail| match detail {
            Detail::CmStep(step) if step.kind() == kind => Some(step),
            _ => None,
        };
        self.find(pid, pick).await
    }
}

fn spawn(line: &str) -> (u32, Child) {
    let mut bash = command("bash");
    let child = bash.args(["-ec", line]).stdout(Stdio::piped()).spawn().unwrap();
    (child.id().unwrap(), child)
}

/// Gives the process's id, and its output if it succeeded.
async fn job(line: &str) -> (u32, Option<String>) {
    let (pid, child) = spawn(line);
    let output = in_time(line, child.wait_with_output()).await.unwrap();
    (pid, output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into()))
}

/// Starts a server on the other host, and waits until it listens on `port`, with rdma_cm or TCP.
async fn server(line: &str, port: u16) -> Remote {
    let listening =
        format!("{{ rdma resource show cm_id; ss -Hltn; }} | grep -q 'LISTEN.*:{port} '");
    let mut remote = Remote::start(&format!(
        "{line} & until {listening}; do sleep 0.1; done; echo READY; wait $!"
    ))
    .await;
    remote.read_past("READY").await;
    remote
}

/// The number after `label` on perftest's line about one end.
fn printed(output: &str, end: &str, label: &str) -> u32 {
    let line = output.lines().find(|line| line.contains(end)).expect(output);
    let value = line.split_whitespace().skip_while(|word| *word != label).nth(1).expect(line);
    u32::from_str_radix(value.trim_start_matches("0x"), 16).unwrap()
}

fn ipv4_gid_index() -> u32 {
    let gid =
        |index| fs::read_to_string(format!("/sys/class/infiniband/rxe0/ports/1/gids/{index}"));
    (0..8).find(|&index| gid(index).is_ok_and(|it| it.contains("ffff:c000:02"))).unwrap()
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn stock_programs_connections_have_the_right_peer_path_and_owner() {
    let mut tracer = Tracer::start("").await;
    assert!(tracer.all_hooks_are(TraceHookState::Attached), "{:#?}", tracer.status);

    drop_rejects().await;
    let index = ipv4_gid_index();
    let own_path = format!("-x {index} -m 512 -u 17 --tclass 96");
    for (flags, mtu, class) in [(own_path.as_str(), 512, 96), ("-R", 1024, 0)] {
        let line = format!("ib_write_bw -F -n 5 -s 4096 {flags}");
        let _server = server(&line, 18515).await;
        tracer.events.clear();
        let (pid, output) = job(&format!("exec {line} {THERE}")).await;
        let output = output.unwrap();
        let number = printed(&output, "local address", "QPN");
        let mut step = async |state| {
            let pick = |detail| match detail {
                Detail::QpModified(it) if (it.qp_number, it.state) == (number, state) => Some(it),
                _ => None,
            };
            tracer.find(pid, pick).await
        };
        let ((event, rtr), (_, rts)) = (step(RTR).await, step(RTS).await);
        assert_eq!((&*event.device, rtr.port, rtr.qp_type, rtr.error), ("rxe0", 1, 2, 0));
        assert_eq!(rtr.peer_qp_number, Some(printed(&output, "remote address", "QPN")));
        let path = TracePath {
            peer_gid: PEER_GID.into(),
            local_gid: format!("::ffff:{HERE}"),
            gid_index: Some(index),
            traffic_class: class,
            ..TracePath::default()
        };
        assert_eq!((rtr.path, rtr.mtu), (Some(path), Some(mtu)));
        assert_eq!((rts.retry_count, rts.rnr_retry_count), (Some(7), Some(7)));
        if flags != "-R" {
            assert_eq!(
                (rts.timeout, rts.sq_psn),
                (Some(17), Some(printed(&output, "local address", "PSN")))
            );
        }
    }

    // The server's side, and a process that dies with its queue pair.
    let (pid, mut rping) = spawn(&format!("exec rping -s -a {HERE} -p 7174"));
    eventually("rping to listen", async || {
        here("rdma resource show cm_id").await.contains(":7174").then_some(())
    })
    .await;
    let _client = Remote::start(&format!("exec rping -c -a {HERE} -p 7174")).await;
    let (_, request) = tracer.step(pid, TraceCmKind::ConnectRequest).await;
    let (_, accept) = tracer.step(pid, TraceCmKind::AcceptCalled).await;
    let (event, up) = tracer.step(pid, TraceCmKind::Established).await;
    let (_, rtr) = tracer.change(pid, RTR).await;
    assert_eq!(
        (request.id, accept.id, accept.qp_number, up.qp_number),
        (up.id, up.id, rtr.qp_number, rtr.qp_number)
    );
    assert_eq!((up.local_address, rtr.mtu), (format!("{HERE}:7174"), Some(1024)));
    assert!(up.peer_address.starts_with(THERE) && rtr.path.unwrap().peer_gid == PEER_GID);
    let (owner, stat) =
        (event.process.unwrap(), fs::read_to_string(format!("/proc/{pid}/stat")).unwrap());
    assert_eq!(owner.start_ticks.to_string(), stat.split(' ').nth(21).unwrap());
    assert_eq!((&*owner.name, owner.exit_status, owner.memlock_exempt), ("rping", None, true));
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
    assert!((now - 300..=now).contains(&event.time.unwrap().seconds));

    rping.kill().await.unwrap();
    let ended = Detail::QpDestroyed(TraceQpDestroyed { qp_number: rtr.qp_number });
    let (event, ()) = tracer.find(pid, |detail| (detail == ended).then_some(())).await;
    assert_eq!(event.process.unwrap().exit_status, Some(9));
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn programs_that_fail_at_once_leave_their_cause_and_their_owner() {
    let mut tracer = Tracer::start("").await;
    let (pid, _) = job(&format!("exec rping -c -a {THERE} -p 7175 -C 1")).await;
    let (_, call) = tracer.step(pid, TraceCmKind::ConnectCalled).await;
    let (_, reject) = tracer.step(pid, TraceCmKind::Rejected).await;
    assert_eq!(
        (reject.status, reject.id, reject.peer_address),
        (8, call.id, format!("{THERE}:7175"))
    );

    let (pid, _) = job(&format!(
        "mountpoint -q /sys/fs/cgroup || mount -t cgroup2 none /sys/fs/cgroup
         group=/sys/fs/cgroup/tracer.slice/job_7/step_0; mkdir -p $group; echo $$ >$group/cgroup.procs
         ulimit -l 64; exec setpriv --reuid 1234 rping -c -a {THERE} -S 60000 -C 1"
    ))
    .await;
    here("cd /sys/fs/cgroup; rmdir -p tracer.slice/job_7/step_0; cd /; umount /sys/fs/cgroup")
        .await;
    let failure =
        Detail::RegistrationFailed(TraceRegistrationFailed { size_bytes: 60000, error: 12 });
    let (event, ()) = tracer.find(pid, |detail| (detail == failure).then_some(())).await;
    let owner = event.process.unwrap();
    assert_eq!(
        (&*event.device, &*owner.cgroup, owner.uid),
        ("rxe0", "/tracer.slice/job_7/step_0", 1234)
    );
    assert_eq!((owner.memlock_limit_bytes, owner.memlock_exempt), (Some(65536), false));
    assert!((65536 - 60000..=65536).contains(&owner.pinned_bytes), "{owner:?}");

    // The first GID is a link-local IPv6 address, from which an IPv4 peer cannot be reached.
    let (pid, _server) = spawn("exec ibv_rc_pingpong -g 0");
    here("until ss -Hltn | grep -q :18515; do sleep 0.1; done").await;
    let _client =
        Remote::start(&format!("exec ibv_rc_pingpong -g {} {HERE}", ipv4_gid_index())).await;
    let (_, rtr) = tracer.change(pid, RTR).await;
    let path = TracePath { peer_gid: PEER_GID.into(), gid_index: Some(0), ..TracePath::default() };
    assert_eq!((rtr.error, rtr.path), (22, Some(path)));
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn it_pins_no_module_and_sigkill_leaves_no_probe_and_harms_no_job() {
    let kprobes = async || {
        here("unshare -m sh -c 'mount -t debugfs none /mnt && cat /mnt/kprobes/list'")
            .await
            .lines()
            .count()
    };
    let mut tracer = Tracer::start("").await;
    assert_eq!(kprobes().await, 11);
    let status =
        fs::read_to_string(format!("/proc/{}/status", tracer.process.id().unwrap())).unwrap();
    let kept = ["CapPrm:\t000000c000000000", "CapPrm:\t000000c000200000"];
    assert!(kept.iter().any(|line| status.contains(line)), "{status}");

    here("unload() { for it in /sys/module/$1/holders/*; do [ ! -e $it ] || unload ${it##*/}; done; rmmod $1; }
         rdma link delete rxe0; unload ib_core").await;
    while !tracer.all_hooks_are(TraceHookState::Waiting) {
        tracer.read("the hooks to go").await;
    }
    here("modprobe -a rdma_rxe rdma_ucm ib_umad; rdma link add rxe0 type rxe netdev eth0").await;
    while !tracer.all_hooks_are(TraceHookState::Attached) {
        tracer.read("the hooks to come back").await;
    }

    // A tracer that has stopped holds up no job, and counts what did not fit in the kernel's buffer.
    let (own, _cmtime) =
        (tracer.process.id().unwrap(), server("cmtime -p 7177 -c 300", 7177).await);
    here(&format!("kill -STOP {own}; cmtime -s {THERE} -p 7177 -c 300; kill -CONT {own}")).await;
    while tracer.status.dropped_event_count == 0 {
        tracer.read("the count of dropped events").await;
    }
    tracer.events.clear();

    let server = server("rping -s -p 7176", 7176).await;
    let (pid, mut client) = spawn(&format!("exec rping -c -a {THERE} -p 7176 -C 300 -V"));
    tracer.change(pid, RTS).await;
    tracer.process.kill().await.unwrap();
    assert!(in_time("rping", client.wait()).await.unwrap().success());
    drop(server);
    eventually("the probes to go", async || (kprobes().await == 0).then_some(())).await;
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn with_less_from_the_kernel_it_gives_less_and_says_why() {
    let tracer = Tracer::start("setpriv --bounding-set -all").await;
    assert!(
        tracer.status.hooks.iter().all(|it| it.problem.contains("CAP_BPF")),
        "{:#?}",
        tracer.status
    );
    { tracer.process }.kill().await.unwrap();

    // As with a vendor's modules.
    let hide =
        "for m in ib_core ib_uverbs rdma_cm; do mount --bind /dev/null /sys/kernel/btf/$m; done";
    let mut tracer = Tracer::start(&format!("unshare -m sh -ec '{hide}; exec $0'")).await;
    assert!(tracer.all_hooks_are(TraceHookState::Partial), "{:#?}", tracer.status);
    assert_eq!(tracer.status.hooks[0].problem, "ib_core has no BTF");

    let index = ipv4_gid_index();
    let line = format!("ib_write_bw -F -n 5 -s 4096 -x {index} -m 512 --tclass 96 -S 3");
    let _server = server(&line, 18515).await;
    let (pid, output) = job(&format!("exec {line} {THERE}")).await;
    let output = output.unwrap();
    let expected = TraceQpModified {
        state: RTR,
        peer_qp_number: Some(printed(&output, "remote address", "QPN")),
        rq_psn: Some(printed(&output, "remote address", "PSN")),
        path: Some(TracePath {
            peer_gid: PEER_GID.into(),
            gid_index: Some(index),
            traffic_class: 96,
            service_level: 3,
            ..TracePath::default()
        }),
        mtu: Some(512),
        ..TraceQpModified::default()
    };
    assert_eq!(tracer.change(pid, RTR).await.1, expected);

    let (pid, _) = job(&format!("exec rping -c -a {THERE} -p 7175 -C 1")).await;
    let (_, call) = tracer.step(pid, TraceCmKind::ConnectCalled).await;
    let (_, reject) = tracer.step(0, TraceCmKind::Rejected).await;
    assert_eq!(
        (reject.status, reject.id, reject.peer_address),
        (8, call.id, format!("{THERE}:7175"))
    );
}
