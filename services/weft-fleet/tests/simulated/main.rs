//! The real program, against simulated daemons. `tests/e2e` runs it against real ones.

#![allow(clippy::unwrap_used, reason = "a helper that panics fails its test, as it should")]

mod kubernetes;
mod nodes;

use std::{
    fs::{self, File},
    time::{Duration, Instant, SystemTime},
};

use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    process::{Child, Command},
};
use tonic::{Code, transport::Server};
use weft_client::{Daemon, time::timestamp};
use weft_proto::v1::*;

use self::nodes::{Kind, Node, Scope, simulate};

const QUICK: [&str; 5] = [
    "nodes.interval=100ms",
    "incidents.open_after=200ms",
    "incidents.end_after=500ms",
    "marks.after=500ms",
    "marks.release_after=500ms",
];

async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe().await {
            return value;
        }
        assert!(start.elapsed().as_secs() < 120, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// Healthy nodes, and their addresses.
fn start_nodes(count: usize) -> (Vec<Node>, Vec<String>) {
    let nodes = Vec::from_iter((0..count).map(|_| Node::default()));
    simulate(&nodes, []);
    let serve = |it: &Node| it.serve(Server::builder(), ([127, 0, 0, 1], 0).into()).unwrap();
    let addresses = nodes.iter().map(|it| serve(it).to_string()).collect();
    (nodes, addresses)
}

fn program(folder: &TempDir) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weft-fleet"));
    command.env_clear().kill_on_drop(true).arg("--state-dir").arg(folder.path());
    command.args(["--http", "127.0.0.1:0"]).args(QUICK.iter().flat_map(|it| ["--set", it]));
    command
}

struct Watcher {
    process: Child,
    api: Daemon,
    http: String,
}

impl Watcher {
    async fn start(folder: &TempDir, command: &mut Command) -> Self {
        let log = folder.path().join("log");
        let mut process = command.stderr(File::create(&log).unwrap()).spawn().unwrap();
        let http = eventually("the start", async || {
            let log = fs::read_to_string(&log).unwrap();
            assert_eq!(process.try_wait().unwrap(), None, "{log}");
            Some(log.split_once("HTTP on ")?.1.split_once(['\n', '"'])?.0.to_owned())
        });
        let (http, socket) =
            (http.await, weft_client::Server::Unix(folder.path().join("fleet.sock")));
        Self { process, api: Daemon::connect(Some(socket), None).await.unwrap(), http }
    }

    async fn list(&self, request: ListIncidentsRequest) -> ListIncidentsResponse {
        self.api.incidents().list_incidents(request).await.unwrap().into_inner()
    }

    async fn incident(&self, wanted: impl Fn(&Incident) -> bool) -> Incident {
        let all = async || self.list(Default::default()).await.incidents;
        eventually("an incident", async || all().await.into_iter().find(&wanted)).await
    }

    async fn mark(&self, node: &str) -> Result<String, Code> {
        let mark = self.api.incidents().get_mark(GetMarkRequest { node: node.into() }).await;
        mark.map(|it| it.into_inner().reason).map_err(|it| it.code())
    }

    /// Waits until the body at `path` has this text.
    async fn shows(&self, path: &str, text: &str) -> String {
        eventually(text, async || {
            let (mut socket, mut body) =
                (TcpStream::connect(&self.http).await.unwrap(), String::new());
            let request = format!("GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n");
            socket.write_all(request.as_bytes()).await.unwrap();
            socket.read_to_string(&mut body).await.unwrap();
            body.contains(text).then_some(body)
        })
        .await
    }
}

fn job(name: &str, device: &str) -> Job {
    let devices = vec![JobDevice { name: device.into(), ..Default::default() }];
    let (id, state) = ("0123456789ab".into(), JobState::Running.into());
    Job { id, name: name.into(), state, devices, open_queue_pairs: 1, ..Default::default() }
}

#[tokio::test]
async fn a_dead_port_is_one_incident_with_its_jobs_and_its_mark_outlives_a_kill() {
    let ((nodes, addresses), folder) = (start_nodes(12), TempDir::new().unwrap());
    nodes[5].0.lock().1 = vec![job("pod:ml/<b>", "mlx5_1"), job("slurm:2", "mlx5_0")];
    simulate(&nodes, [(Kind::LinkDown, Scope::Port((5, 1)))]);
    let hosts = folder.path().join("hosts");
    fs::write(&hosts, format!("\u{feff}{}\r\n\r\n", addresses.join("\r\n"))).unwrap();
    let mut fleet = Watcher::start(&folder, program(&folder).arg("--nodes").arg(&hosts)).await;

    let incident = fleet.incident(|it| it.marking() == Marking::Marked).await;
    assert_eq!(incident.jobs, ["pod:ml/<b>"]);
    let reason = Ok("link.down on mlx5_1:1 (incident 1)".to_owned());
    let marks = [fleet.mark("n5").await, fleet.mark("n4").await, fleet.mark("n99").await];
    assert_eq!(marks, [reason.clone(), Ok(String::new()), Err(Code::Unavailable)]);
    let series =
        r#"weft_fleet_incidents{diagnosis="link.down",kind="port",node="n5",port="mlx5_1:1"} 1"#;
    assert!(fleet.shows("/metrics", series).await.contains("weft_fleet_marked{node=\"n5\"} 1"));
    let page = fleet.shows("/", "pod:ml/&lt;b&gt;").await;
    assert_eq!(page.matches("class=\"num bad\"").count(), 1, "{page}");
    assert_eq!(page.matches("class=\"num good\"").count(), 23, "{page}");
    fleet.shows("/", "<h2>1 incident is open</h2>").await;
    fleet.shows("/?incident=banana", "That is not an incident").await;

    fleet.process.kill().await.unwrap();
    let mut slow = program(&folder);
    let mut fleet =
        Watcher::start(&folder, slow.args(["--set", "marks.after=1h", "--nodes"]).arg(&hosts))
            .await;
    assert_eq!(fleet.mark("n5").await, reason);
    simulate(&nodes, []);
    let ended = fleet.incident(|it| it.end_time.is_some()).await;
    assert_eq!(Incident { end_time: None, ..ended.clone() }, incident);
    eventually("the release", async || fleet.mark("n5").await.ok().filter(String::is_empty)).await;
    assert_eq!(fleet.list(Default::default()).await.incidents, [ended]);
    fleet.shows("/", "<h2>No fault is seen on 12 nodes</h2>").await;
    let open = ListIncidentsRequest { since: Some(Default::default()), ..Default::default() };
    assert_eq!(fleet.list(open).await.incidents, []);
    assert_eq!(fleet.process.try_wait().unwrap(), None);
}

#[tokio::test]
async fn failed_jobs_are_explained_and_the_history_is_paged_and_bounded() {
    let ((nodes, addresses), folder) = (start_nodes(3), TempDir::new().unwrap());
    let flags = ["--nodes", &addresses.join(","), "--set", "history.max_incidents=3"];
    let fleet = Watcher::start(&folder, program(&folder).args(flags)).await;
    for id in 1..=5 {
        let (name, time) = (format!("slurm:{id}"), Some(timestamp(SystemTime::now())));
        let kind = JobFailureKind::RegisterMemory.into();
        let failure =
            JobFailure { kind, time, code: 12, pid: 7, bytes: 1 << 30, ..Default::default() };
        nodes[1].0.lock().1 = vec![Job {
            state: JobState::Failed.into(),
            end_time: time,
            failures: vec![failure],
            processes: vec![JobProcess {
                pid: 7,
                memlock_limit: Some(65_536),
                ..Default::default()
            }],
            ..job(&name, "mlx5_0")
        }];
        let incident = fleet.incident(|it| it.id == id).await;
        assert_eq!((&*incident.diagnosis.unwrap().id, incident.jobs), ("job.memlock", vec![name]));
    }
    nodes[1].0.lock().1.clear();
    fleet.incident(|it| it.id == 5 && it.end_time.is_some()).await;

    let (mut ids, mut page_token) = (Vec::new(), String::new());
    for _ in 0..2 {
        let page = fleet.list(ListIncidentsRequest { page_size: 2, page_token, since: None }).await;
        ids.extend(page.incidents.iter().map(|it| it.id));
        page_token = page.next_page_token;
    }
    assert_eq!((ids, &*page_token), (vec![5, 4, 3], ""));
    for (id, code) in [(3, None), (2, Some(Code::NotFound)), (u64::MAX, Some(Code::NotFound))] {
        let found = fleet.api.incidents().get_incident(GetIncidentRequest { id }).await;
        assert_eq!(found.err().map(|it| it.code()), code, "{id}");
    }
}

#[tokio::test]
async fn nodes_come_from_dns_and_a_host_file_that_goes_keeps_its_nodes() {
    let ((_nodes, addresses), folder) = (start_nodes(3), TempDir::new().unwrap());
    let hosts = folder.path().join("hosts");
    fs::write(&hosts, addresses[..2].join("\n")).unwrap();
    let dns = format!("nodes.dns={}", addresses[2].replace("127.0.0.1", "localhost"));
    let fleet =
        Watcher::start(&folder, program(&folder).args(["--set", &dns, "--nodes"]).arg(&hosts))
            .await;
    fleet.shows("/metrics", "weft_fleet_nodes{state=\"seen\"} 3\n").await;
    fs::write(&hosts, "n[1-").unwrap();
    fleet.shows("/healthz", "warning: nodes.list: ").await;
    fleet.shows("/metrics", "weft_fleet_nodes{state=\"seen\"} 3\n").await;
}

#[tokio::test]
async fn bad_settings_are_refused_with_their_cause() {
    let folder = TempDir::new().unwrap();
    for (flags, cause) in [
        ("--check", "none is listed"),
        ("--nodes n[1-", "nodes.list: "),
        ("--nodes n1 --set marks.budget=5", "a number from 0 to 1"),
        ("--nodes n1 --set nodes.tls.ca_file=/ca.pem", "give all of"),
        ("--nodes n1 --set sa.depth=1", "`weft-fleet --check` lists them all"),
    ] {
        let output = program(&folder).args(flags.split(' ')).output().await.unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && said.contains(cause), "{flags}: {said}");
    }
}
