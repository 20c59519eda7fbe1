//! weft-tracer, and short runs of rping beside the checked daemon. Their server is a raw listener of
//! the other daemon, whose echo rping takes for its server's go-ahead.

use std::{process::Stdio, time::UNIX_EPOCH};

use tokio::{process::Child, time::timeout};
use weft_proto::v1::{job_service_client::JobServiceClient, *};

use super::{
    Companion, Plan, Soak,
    footprint::{Footprint, over, select},
    node::{Node, UNUSED_PORT},
};
use crate::harness::{Daemon, TIMEOUT, binary, command, eventually};

const PORT: u16 = 7475;
const NORMAL: &str = "jobs: ended normally, and found healthy";
const REFUSED: &str = "jobs: refused, and found so";
const KILLED: &str = "jobs: killed, and found so";
const UNCHECKED: &str = "jobs: not checked";

pub(super) struct Jobs<'a> {
    daemon: &'a Daemon,
    tracer: Child,
    /// The server's addresses, on the rail that has no faults and on the one that has them.
    ips: [&'static str; 2],
    history: u64,
}

impl<'a> Jobs<'a> {
    /// Few enough to be pruned early in the run.
    pub(super) fn history(plan: &Plan) -> u64 {
        (plan.length.as_secs() / 12).clamp(4, 20)
    }

    pub(super) fn start_tracer() -> Child {
        command(binary("weft-tracer")).spawn().unwrap()
    }

    pub(super) async fn new(
        plan: &Plan,
        (daemon, tracer): (&'a Daemon, Child),
        server: &Node,
        ips: [&'static str; 2],
    ) -> Self {
        for (number, ip) in ips.iter().enumerate() {
            let listener = Listener {
                name: format!("jobs-{number}"),
                address: format!("{ip}:{PORT}"),
                protocol: Protocol::Raw.into(),
                policy: Policy::Accept.into(),
                echo: true,
                ..Default::default()
            };
            server.api().listen(listener).await.unwrap();
        }
        let jobs = Self { daemon, tracer, ips, history: Self::history(plan) };
        eventually("the tracer", async || jobs.list().await.blind_spots.is_empty().then_some(()))
            .await;
        jobs
    }

    /// For when a fault has just been mended: what it left behind must not be held against a job.
    pub(super) async fn run_on_the_mended_rail(&self, soak: &Soak) {
        let run = async || (self.run(soak, NORMAL, self.ips[1], true).await).then_some(());
        eventually("a job to end normally", run).await;
    }

    /// Says whether the job ended as `kind` intends. If so, and if `is_checked`, weftd must agree.
    async fn run(&self, soak: &Soak, kind: &str, ip: &str, is_checked: bool) -> bool {
        let port = if kind == REFUSED { UNUSED_PORT } else { PORT };
        let count =
            if kind == KILLED { String::new() } else { format!("-C {}", 1 + soak.below(20)) };
        let mut rping = command("rping");
        rping.args(format!("-c -a {ip} -p {port} {count}").split_whitespace());
        let mut rping = rping.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let name = format!("pid:{}", rping.id().unwrap());
        let run = async {
            if kind == KILLED {
                let is_connected = |it: &Job| it.name == name && !it.peers.is_empty();
                let is_listed = async || self.list().await.jobs.iter().any(is_connected);
                let due = async || {
                    (rping.try_wait().unwrap().is_some() || is_listed().await).then_some(())
                };
                eventually("a live job", due).await;
                // It may have failed by itself.
                let _ = rping.start_kill();
            }
            rping.wait_with_output().await.unwrap()
        };
        // rping waits for ever for an answer that a fault has lost, and is then killed.
        let ended = timeout(TIMEOUT / 8, run).await;
        let is_as_intended = ended.is_ok_and(|it| match kind {
            NORMAL => it.status.success(),
            REFUSED => String::from_utf8_lossy(&it.stderr).contains("REJECTED, error 8"),
            _ => it.status.code().is_none(),
        });
        if is_as_intended && is_checked {
            self.check(soak, kind, &name).await;
        }
        soak.tally.count(if is_as_intended && is_checked { kind } else { UNCHECKED });
        is_as_intended
    }

    /// On a busy host the tracer's events can come after the job's end, so the verdict may take a while.
    async fn check(&self, soak: &Soak, kind: &str, name: &str) {
        let is_it = |it: &Job| it.name == name && it.command == "rping";
        let listed = async || self.list().await.jobs.into_iter().find(is_it);
        let job = eventually(&format!("{name} to be listed"), listed).await.id;
        let read = async || {
            let mut client = JobServiceClient::new(self.daemon.channel());
            let job = client.get_job(GetJobRequest { job: job.clone() }).await;
            let job = job.unwrap().into_inner().job.unwrap();
            let verdict = (job.state(), &*job.diagnosis_id);
            let is_right = match kind {
                NORMAL => verdict == (JobState::Ended, "healthy"),
                REFUSED => verdict == (JobState::Failed, "peer.not_listening"),
                _ => job.end_time.is_some() && job.processes[0].exit_signal == 9,
            };
            ((), Vec::from_iter((!is_right).then(|| format!("{job:?}"))))
        };
        soak.until_in_order(kind, read).await;
        if kind == NORMAL {
            // Even a fault that was taken back has left an event.
            let event = self.daemon.events().await.into_iter().find(|it| it.subject == name);
            assert_eq!(event, None, "{name} ended normally");
        }
    }

    async fn list(&self) -> ListJobsResponse {
        let request = ListJobsRequest { ended: true, page_size: 1000, ..Default::default() };
        JobServiceClient::new(self.daemon.channel()).list_jobs(request).await.unwrap().into_inner()
    }
}

impl Companion for Jobs<'_> {
    const NAME: &'static str = "weft-tracer";
    const KINDS: &'static [&'static str] = &[NORMAL, REFUSED, KILLED];

    async fn work(&self, soak: &Soak) {
        for &kind in Self::KINDS.iter().cycle() {
            for (ip, is_checked) in self.ips.into_iter().zip([true, false]) {
                if !soak.pause(5).await {
                    return;
                }
                self.run(soak, kind, ip, is_checked).await;
            }
        }
    }

    async fn inspect(&self, _: &Soak) -> (Footprint, Vec<String>) {
        let ListJobsResponse { jobs, blind_spots: mut problems, .. } = self.list().await;
        let live = jobs.iter().filter(|it| it.end_time.is_none());
        problems.extend(live.map(|it| format!("a live job: {it:?}")));
        let rows = "SELECT count(*), count(end_time) FROM jobs";
        let (stored, ended): (u64, u64) = select(&self.daemon.state_dir(), rows).await;
        // A tenth as many failed jobs outlast the others.
        let limit = self.history + self.history / 10;
        problems.extend(over("jobs stored as live", stored - ended, 0));
        problems.extend(over("stored jobs", stored, limit));
        // weftd also lists the ended jobs that it keeps in memory, each for half a minute.
        let long_ago = UNIX_EPOCH.elapsed().unwrap().as_secs().cast_signed() - 60;
        let old = jobs.iter().filter(|it| it.end_time.is_some_and(|it| it.seconds < long_ago));
        problems.extend(over("listed jobs that ended a minute ago", old.count() as u64, limit));
        (Footprint::read(self.tracer.id().unwrap(), None), problems)
    }

    fn has_pruned(&self, soak: &Soak) -> bool {
        Self::KINDS.iter().map(|kind| soak.tally.get(kind)).sum::<u64>() > self.history
    }
}
