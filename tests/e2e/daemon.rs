//! The daemon as a process: starting, settings, signals and its files.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
    path::{Path, PathBuf},
    process::Stdio,
};

use futures_util::future::join_all;
use nix::{
    sys::{signal::Signal, stat::Mode},
    unistd::{geteuid, mkfifo},
};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, UnixStream, unix::pipe},
    process::Command,
};
use tonic::Code;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use weft_proto::v1::{
    GetNodeRequest, Node, ReleaseRegionRequest, Severity, WatchEventsRequest, WriteRegionRequest,
    node_service_client::NodeServiceClient,
};

use crate::{
    conformance::assert_fails,
    harness::{Daemon, binary, command, eventually, in_time, run},
};

/// An ordinary user with an empty home. Root's defaults are the machine's real folders, so a test
/// that runs as root becomes `nobody`.
struct User {
    home: TempDir,
    uid: u32,
}

impl User {
    async fn new() -> Self {
        const NOBODY: u32 = 65534;
        let home = TempDir::new().unwrap();
        let uid = if geteuid().is_root() { NOBODY } else { geteuid().as_raw() };
        chown(&home, Some(uid), None).unwrap();
        // The build folder may be closed to this user. Copying in this process would let other
        // tests' children inherit the open file, and executing it would then fail.
        run(command("install").arg(binary("weftd")).arg(home.path())).await.succeeded();
        Self { home, uid }
    }

    fn weftd(&self) -> Command {
        let mut weftd = command(self.path("weftd"));
        weftd.uid(self.uid).env("HOME", self.home.path()).env_remove("XDG_STATE_HOME");
        weftd.env("XDG_RUNTIME_DIR", self.path("run")).env("WEFT_HTTP_LISTEN", "127.0.0.1:0");
        weftd
    }

    fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }
}

/// Asks on a new connection. `None` if none can be made.
async fn describe(address: String) -> Option<Node> {
    let mut client = NodeServiceClient::connect(address).await.ok()?;
    Some(client.get_node(GetNodeRequest {}).await.unwrap().into_inner().node.unwrap())
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().mode() & 0o777
}

#[tokio::test]
async fn with_no_flags_it_starts_for_an_ordinary_user_in_private_folders() {
    let user = User::new().await;
    let _weftd = user.weftd().stderr(Stdio::null()).spawn().unwrap();
    let socket = user.path("run/weft/weftd.sock");
    let address = format!("unix:{}", socket.display());
    let node = eventually("the socket", async || describe(address.clone()).await).await;

    assert_eq!(node.name, nix::unistd::gethostname().unwrap().to_str().unwrap());
    assert_eq!(node.grpc_addresses, [address]);
    assert_eq!((mode(&socket), mode(&user.path("run/weft"))), (0o600, 0o700));
    assert_eq!(mode(&user.path(".local/state/weft")), 0o700);
    assert!(user.path(".local/state/weft/weft.db").exists());
}

#[tokio::test]
async fn the_default_socket_is_not_put_where_others_can_write() {
    let user = User::new().await;
    let folder = user.path("run/weft");
    fs::create_dir_all(&folder).unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
    run(&mut user.weftd()).await.failed(1, "nobody else can write to");
}

#[tokio::test]
async fn every_address_is_served_and_reported_as_bound() {
    let args = ["--grpc", "127.0.0.1:0", "--http", "off", "--name", "gpu017"];
    let daemon = Daemon::builder().args(args).start().await;
    let node = daemon.describe().await;
    assert_eq!((node.name.as_str(), node.http_address.as_str()), ("gpu017", ""));
    assert_eq!(node.grpc_addresses[0], daemon.address());

    let over_tcp = describe(format!("http://{}", node.grpc_addresses[1])).await.unwrap();
    assert_eq!(over_tcp.start_time, node.start_time);
}

#[tokio::test]
async fn a_second_daemon_takes_nothing_from_the_first() {
    let first = Daemon::start().await;
    let mut second = command(binary("weftd"));
    second.arg("--state-dir").arg(first.state_dir());
    second.args(["--grpc", "127.0.0.1:0", "--http", "off"]);
    run(&mut second).await.failed(1, &format!("another weftd (pid {})", first.pid()));

    let second = Daemon::builder().args(["--grpc", &first.address()]);
    second.run().await.failed(1, "another process is serving there");
    let second = Daemon::builder().args(["--http", &first.describe().await.http_address]);
    second.run().await.failed(1, "cannot serve HTTP on 127.0.0.1:");

    describe(first.address()).await.unwrap();
}

#[tokio::test]
async fn a_file_in_the_place_of_the_socket_is_kept() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let daemon = Daemon::builder().args(["--grpc", &format!("unix:{}", file.path().display())]);
    daemon.run().await.failed(1, "not a socket");
    assert!(file.path().is_file());
}

#[tokio::test]
async fn the_soft_file_limit_is_raised() {
    let lowered = ["sh", "-c", r#"ulimit -Sn 128 && exec "$@""#, "sh"];
    let daemon = Daemon::builder().prefix(lowered).start().await;
    let limits = fs::read_to_string(format!("/proc/{}/limits", daemon.pid())).unwrap();
    let line = limits.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap();
    let limits: Vec<&str> = line.split_whitespace().collect();
    assert_eq!(limits[0], limits[1]);
}

#[tokio::test]
async fn memory_that_is_freed_in_the_middle_of_the_heap_goes_back_to_the_system() {
    const REGIONS: usize = 300;
    // Too small for a mapping of its own.
    const LENGTH: usize = 100 << 10;
    let daemon = Daemon::start().await;
    let (api, names) = (daemon.api(), (0..=REGIONS).map(|number| format!("r{number}")));
    for name in names.clone() {
        api.create_region(&name, LENGTH as u64, "cpu").await.unwrap();
        let (length, data) = (Some(LENGTH as u64), vec![1; LENGTH].into());
        let whole = WriteRegionRequest { name, offset: 0, length, data };
        api.transfers().write_region(tokio_stream::once(whole)).await.unwrap();
    }
    let most = daemon.anonymous_memory() - (REGIONS * LENGTH / 2) as u64;
    for name in names.take(REGIONS) {
        api.transfers().release_region(ReleaseRegionRequest { name }).await.unwrap();
    }
    eventually("memory to fall", async || (daemon.anonymous_memory() < most).then_some(())).await;
}

#[tokio::test]
async fn sigterm_ends_open_watches_and_exits_0() {
    // A watch that stayed open would outlast the test's patience.
    let mut daemon = Daemon::builder().set("shutdown.timeout", "1h").start().await;
    daemon.event(|event| event.kind == "daemon.started").await;
    let mut events =
        daemon.node().watch_events(WatchEventsRequest::default()).await.unwrap().into_inner();
    let mut health = HealthClient::new(daemon.channel());
    let mut health = health.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    assert_eq!(health.message().await.unwrap().unwrap().status(), ServingStatus::Serving);

    assert_eq!(daemon.terminate().await.code(), Some(0));
    assert_eq!(health.message().await.unwrap().unwrap().status(), ServingStatus::NotServing);
    for status in [events.message().await.unwrap_err(), health.message().await.unwrap_err()] {
        assert_fails(&status, Code::Unavailable, "STOPPING");
    }
    assert!(!daemon.folder().join("weftd.sock").exists());
}

/// A client that opens a channel and then answers nothing, which keeps a drain waiting.
async fn stalled_client(daemon: &Daemon) -> UnixStream {
    let mut client = UnixStream::connect(daemon.folder().join("weftd.sock")).await.unwrap();
    let preface_and_settings = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
    client.write_all(preface_and_settings).await.unwrap();
    in_time("the server's settings", client.read_u8()).await.unwrap();
    client
}

#[tokio::test]
async fn a_stalled_client_holds_the_exit_only_until_the_deadline() {
    let mut daemon = Daemon::builder().set("shutdown.timeout", "50ms").start().await;
    let _client = stalled_client(&daemon).await;
    assert_eq!(daemon.terminate().await.code(), Some(0));
    daemon.restart().await;
    let stopped = daemon.event(|event| event.kind == "daemon.stopped").await;
    assert!(stopped.message.contains("shutdown.timeout"), "{stopped:?}");
}

#[tokio::test]
async fn a_draining_daemon_is_alive_but_not_ready_and_a_second_signal_ends_it() {
    let mut daemon = Daemon::builder().set("shutdown.timeout", "1h").start().await;
    let _client = stalled_client(&daemon).await;
    daemon.signal(Signal::SIGINT);
    let stopping = (503, "stopping\n".to_owned());
    eventually("the drain", async || (daemon.get("/readyz").await == stopping).then_some(())).await;
    assert_eq!(daemon.get("/healthz").await.0, 200);
    assert_eq!(daemon.terminate().await.code(), Some(0));
}

#[tokio::test]
async fn a_collector_that_never_answers_does_not_keep_the_daemon_from_exiting() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    let mut daemon = Daemon::builder().args(["--otlp", &url]).start().await;
    let _export = in_time("an export", silent.accept()).await.unwrap();
    daemon.describe().await;
    assert_eq!(daemon.terminate().await.code(), Some(0));
    assert!(daemon.log().contains("did not take the last spans"));
}

#[tokio::test]
async fn a_log_that_nobody_reads_costs_only_its_lines() {
    let folder = TempDir::new().unwrap();
    let pipe = folder.path().join("stderr");
    run(command("mkfifo").arg(&pipe)).await.succeeded();
    // Opened for reading too, it never closes.
    let daemon = Daemon::builder().prefix(["sh", "-c", r#"exec "$@" 2<>"$PIPE""#, "sh"]);
    let mut daemon = daemon.env("PIPE", pipe).set("log.level", "debug").start().await;
    eventually("lines to be dropped", async || {
        join_all((0..500).map(|_| daemon.describe())).await;
        daemon.metrics().await.value("weft_log_lines_dropped_total", &[]).filter(|&n| n > 0.0)
    })
    .await;
    assert_eq!(daemon.get("/healthz").await.0, 200);
    assert_eq!(daemon.terminate().await.code(), Some(0));
}

#[tokio::test]
async fn bad_settings_exit_2_and_say_where_and_why() {
    let weftd = || Daemon::builder().args(["--check"]);
    for (daemon, message) in [
        (
            weftd().config("[sa]\n\ndepht = 2"),
            "weftd.toml:3: there is no setting sa.depht; did you mean sa.depth?",
        ),
        (
            weftd().env("WEFT_SA_TIMEOUT", "2"),
            "WEFT_SA_TIMEOUT: sa.timeout: expected a duration with its unit",
        ),
        (
            Daemon::builder().set("sa.depth", "0"),
            "--set: sa.depth: expected auto, or a whole number from 1 to 1024",
        ),
        (weftd().args(["--set", "sa.depth"]), "expected KEY=VALUE"),
        (weftd().args(["--grpc", "0.0.0.0:0"]), "grpc.allow_insecure_remote = true"),
        (weftd().args(["--otlp", "127.0.0.1:4317"]), "--otlp: otlp.endpoint: expected a URL"),
        (weftd().args(["--config", "/no/such.toml"]), "/no/such.toml: No such file"),
    ] {
        daemon.run().await.failed(2, message);
    }
}

#[tokio::test]
async fn check_prints_each_setting_with_its_source() {
    let daemon = Daemon::builder().config("sa.depth = 4").env("WEFT_SA_RETRIES", "5");
    let printed = daemon.args(["--simulate-subnet", "6", "--check"]).run().await.succeeded();
    let printed = printed.split_whitespace().collect::<Vec<_>>().join(" ");
    for line in [
        "sa.timeout = \"2s\" # default",
        "sa.depth = 4 # file",
        "sa.retries = 5 # WEFT_SA_RETRIES",
        "simulated_subnet.hosts = 6 # flag",
    ] {
        assert!(printed.contains(line), "{line} in {printed}");
    }
}

#[tokio::test]
async fn sighup_applies_what_it_can_and_a_bad_file_changes_nothing() {
    let daemon = Daemon::builder().config("name = 'a'").start().await;
    let logged = async |since: usize, text: &str| {
        let found = async || {
            daemon.describe().await;
            daemon.log()[since..].contains(text).then_some(())
        };
        eventually(text, found).await;
    };
    let call = "GetNode ended with OK";
    daemon.reload("name = 'a'").await;
    logged(0, "settings.reloaded").await;
    assert!(!daemon.log().contains(call));

    let event = daemon.reload("name = 'b'\nlog.level = 'debug'").await;
    assert_eq!((event.kind.as_str(), event.severity()), ("settings.reloaded", Severity::Warning));
    assert!(
        event.message.ends_with("changed log.level; restart weftd to change name"),
        "{event:?}"
    );
    assert_eq!(daemon.describe().await.name, "a");
    logged(0, call).await;

    let event = daemon.reload("log.level = 'info'\n\"\\u001b[2J\\n\" = 0").await;
    assert_eq!(event.kind, "settings.reload_failed");
    assert!(event.message.contains("weftd.toml:2: there is no setting \x1b[2J\n"), "{event:?}");
    logged(0, r"there is no setting \u{1b}[2J\n").await;
    logged(daemon.log().len(), call).await;
}

#[tokio::test]
async fn a_sighup_during_the_start_reloads_once_weftd_is_up() {
    let mut daemon = Daemon::builder().config("").start().await;
    daemon.kill().await;
    // A FIFO holds weftd at its first reading of the file.
    let file = daemon.folder().join("weftd.toml");
    fs::remove_file(&file).unwrap();
    mkfifo(&file, Mode::S_IRWXU).unwrap();
    daemon.respawn();
    let open = async || pipe::OpenOptions::new().open_sender(&file).ok();
    let fifo = eventually("weftd to open its file", open).await;
    fs::remove_file(&file).unwrap();
    fs::write(&file, "sa.retries = 7").unwrap();
    daemon.signal(Signal::SIGHUP);
    drop(fifo);
    daemon.logged("reloaded the settings and changed sa.retries").await;
}

#[tokio::test]
async fn a_file_beyond_a_limit_is_refused_with_that_limit() {
    let lines = |count, line: fn(u32) -> String| (1..=count).map(line).collect::<String>();
    let listeners = |count| lines(count, |n| format!("listeners.l{n}.address = '127.0.0.1:{n}'\n"));
    let check = async |file: &str| Daemon::builder().config(file).args(["--check"]).run().await;
    let long_table = format!("[{}]\n{}", "a".repeat(1000), lines(20, |n| format!("k{n} = 1\n")));
    let peers = "messaging = { listen = '127.0.0.1:7', max_peers = 2 }\n[peers]\n".to_owned()
        + &lines(3, |n| format!("n{n} = 'n{n}:7461'\n"));
    for (file, limit) in [
        (long_table, "weftd.toml:1: a key has at most 512 bytes"),
        (format!("'{}' = 1", "a.".repeat(20_000)), "weftd.toml:1: a key has at most 512 bytes"),
        (format!("{}a = 1", "a.".repeat(20_000)), "nest at most 80 deep"),
        (format!("a = {}", "[".repeat(20_000)), "nest at most 80 deep"),
        (lines(6000, |n| format!("k{n}{} = 1\n", ".a".repeat(70))), "over 400000 tables"),
        (listeners(1025), "a node has at most 1024 listeners"),
        (peers, "3 peers are declared, and messaging.max_peers is 2"),
    ] {
        check(&file).await.failed(2, limit);
    }
    check(&listeners(1024)).await.succeeded();
    let flag = Daemon::builder().set(&"a.".repeat(20_000), "1");
    flag.run().await.failed(2, "--set: a key has at most 512 bytes");
}

#[tokio::test]
async fn usage_errors_and_check_escape_and_cut_what_they_quote() {
    let hostile = "a\r\n\x1b[2J\u{9b}\u{202e}z";
    let is_safe = |text: &str| !text.contains(['\r', '\x1b', '\u{9b}', '\u{202e}']);
    for value in [hostile.to_owned(), format!("{}{hostile}", "x".repeat(100_000))] {
        let flag = format!("--{value}");
        let file = format!("./{value}").replace('\n', "");
        for (program, words) in [
            ("weftd", &[&*flag][..]),
            ("weftd", &["--set", &value]),
            ("weftd", &["--check", "--name", &value]),
            ("weftd", &["--check", "--config", &value]),
            ("weftctl", &[&value]),
            ("weftctl", &["path", "resolve", &flag]),
            ("weftctl", &["--output", &value, "status"]),
            ("weftctl", &["--nodes", &value, "status"]),
            ("weftctl", &["--nodes", &file, "status"]),
            ("weftctl", &["--node-timeout", &value, "status"]),
            ("weftctl", &["--ca", &value, "--cert=c", "--key=k", "-s", "127.0.0.1:0", "status"]),
        ] {
            let refused = run(command(binary(program)).args(words)).await;
            let text = &refused.stderr;
            assert!(refused.code == Some(2) && is_safe(text) && text.len() < 4096, "{refused:?}");
            assert!(
                !text.contains("a\n") && text.contains("bytes cut") == (value != hostile),
                "{text}"
            );
        }
    }
    let grants =
        format!(r#"access.view = ["cert:a\u009b\u202e\nz", "cert:{}"]"#, "x".repeat(1 << 20));
    let printed = Daemon::builder().config(&grants).args(["--check"]).run().await.succeeded();
    assert!(is_safe(&printed) && printed.len() < 100_000, "{} bytes", printed.len());
    assert!(printed.contains(r#"["cert:a\u009B\u202E\u000Az", "cert:xxx"#));
}

#[tokio::test]
async fn check_shows_the_hosts_that_it_read_from_a_launchers_file() {
    let folder = TempDir::new().unwrap();
    let check = async |name: &str, text: &str| {
        let file = folder.path().join(name);
        fs::write(&file, text).unwrap();
        let daemon = Daemon::builder().args(["--check", "--peer-listen", "127.0.0.1:7461"]);
        daemon.set("mesh.peers_file", file.to_str().unwrap()).run().await
    };
    let genders = "n[1-2] compute,all\n";
    for (name, text) in [("a", "n1:8\r\nn2:8\r\n"), ("b", "n1 slots=8\nn2"), ("genders", genders)] {
        let printed = check(name, text).await.succeeded();
        assert!(printed.contains("# mesh.peers_file has 2 hosts: n[1-2]\n"), "{printed}");
    }
    check("c", genders).await.failed(2, "c:1: \"compute,all\" may be more hosts or the attributes");
}
