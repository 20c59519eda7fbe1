//! weftctl against real daemons.

use std::{fs, io, process::Stdio};

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStdout},
};

use crate::harness::{Daemon, Finished, binary, command, eventually, in_time, run};

/// Clears the screen, starts a line of its own, and reverses what follows.
const HOSTILE: &str = "no\x1b[2J\n\u{9b}\u{202e}way";
const ESCAPED: &str = r"no\u{1b}[2J\n\u{9b}\u{202e}way";

pub(crate) async fn ctl(daemon: &Daemon, line: &str) -> Finished {
    daemon.weftctl(&line.split(' ').collect::<Vec<_>>()).await
}

pub(crate) async fn table(daemon: &Daemon, line: &str) -> String {
    ctl(daemon, line).await.succeeded()
}

pub(crate) async fn json(daemon: &Daemon, line: &str) -> Value {
    serde_json::from_str(&table(daemon, &format!("-o json {line}")).await).unwrap()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text")).to_owned()
}

/// Requires a line that starts with these words, however they are spaced.
#[track_caller]
pub(crate) fn assert_row(output: &str, start: &str) {
    let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ") + " ";
    assert!(
        output.lines().any(|line| words(line).starts_with(&words(start))),
        "no `{start}` in\n{output}"
    );
}

/// Creates a listener on a free port, and gives its address.
async fn listen(daemon: &Daemon, name_and_flags: &str) -> String {
    let created = json(daemon, &format!("listener create {name_and_flags} 127.0.0.1:0")).await;
    text(&created["listener"]["address"])
}

async fn connect(daemon: &Daemon, address_and_flags: &str) -> String {
    text(&json(daemon, &format!("connect {address_and_flags}")).await["connection"]["id"])
}

async fn waiting_request(daemon: &Daemon) -> Value {
    eventually("a request", async || json(daemon, "request list").await["requests"].get(0).cloned())
        .await
}

/// A weftctl that goes on printing.
struct Watch {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Watch {
    fn start(daemon: &Daemon, line: &str) -> Self {
        let mut command = daemon.weftctl_command(&line.split(' ').collect::<Vec<_>>());
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Self { lines: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    async fn line(&mut self) -> String {
        in_time("a line", self.lines.next_line()).await.unwrap().unwrap()
    }

    async fn object(&mut self) -> Value {
        serde_json::from_str(&self.line().await).unwrap()
    }

    async fn assert_fails_with(self, error: &str) {
        let output = in_time("weftctl to exit", self.child.wait_with_output()).await.unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && stderr.contains(error), "{output:?}");
    }
}

#[tokio::test]
async fn an_operator_admits_a_client_moves_data_and_reads_the_record() {
    let (server, client) = tokio::join!(Daemon::start(), Daemon::start());
    let address = listen(&server, "door --policy manual --backlog 5 --decision-timeout 59s").await;
    assert_row(
        &table(&server, "listener list").await,
        &format!("door {address} listening sockets"),
    );

    let flags = "--no-wait --timeout 2m --client-id 0x2a --private-data job-7 --source 127.0.0.1";
    let near = connect(&client, &format!("{address} {flags}")).await;
    let far = text(&waiting_request(&server).await["id"]);
    assert!(table(&server, "request list --listener door").await.ends_with(" 42  job-7\n"));
    assert_row(&table(&server, "status").await, "Requests 1 waiting");
    table(&server, &format!("request accept {far}")).await;

    table(&client, &format!("send {near} --tag 0x101 --text first")).await;
    assert_eq!(
        table(&client, &format!("send {near} --tag 0x202 --text second")).await,
        "Sent 6 bytes.\n"
    );
    assert_eq!(table(&server, &format!("recv {far} --tag 0x200 --tag-mask 0xf00")).await, "second");
    let message = json(&server, &format!("recv {far}")).await;
    assert_eq!(message, json!({"tag": "257", "length": "5", "data": "Zmlyc3Q="}));
    ctl(&server, &format!("recv {far} --timeout 10ms")).await.failed(1, "raise --timeout");

    table(&client, &format!("connection close {near}")).await;
    let record = table(&client, &format!("connection get {near}")).await;
    for row in ["State closed", "Transport sockets", "Sent 2 messages, 11B", "tcp connect sockets"]
    {
        assert_row(&record, row);
    }
    assert_row(&record, &format!("Peer {address}"));
    assert_row(&record, &format!("Id at peer {far}"));
    ctl(&client, &format!("send {near} --text late")).await.failed(1, "hint: open a new");

    assert!(table(&server, "listener delete door").await.contains("1 accepted"));
    assert_eq!(table(&server, "listener list").await, "No listeners.\n");
}

#[tokio::test]
async fn files_and_pipes_get_a_payload_exactly() {
    let daemon = Daemon::start().await;
    let id = connect(&daemon, &listen(&daemon, "echo --echo").await).await;
    let path = daemon.folder().join("payload");
    let mut random = fastrand::Rng::with_seed(1);
    for (length, file) in [(0, "-"), ((5 << 20) + 1, "-"), (1 << 20, path.to_str().unwrap())] {
        let mut payload = vec![0; length];
        random.fill(&mut payload);
        fs::write(&path, &payload).unwrap();
        let mut send = daemon.weftctl_command(&["send", &id, "--file", file]);
        run(send.stdin(fs::File::open(&path).unwrap())).await.succeeded();
        let mut receive = daemon.weftctl_command(&["recv", &id]);
        let received = in_time("the echo", receive.output()).await.unwrap();
        assert!(received.status.success() && received.stdout == payload, "{length} bytes differ");
    }
    ctl(&daemon, &format!("send {id} --file /dev/zero")).await.failed(1, "at most 64 MiB");
}

#[tokio::test]
async fn a_rejected_client_reads_the_reason_and_no_terminal_obeys_it() {
    let (server, client) = tokio::join!(Daemon::start(), Daemon::start());
    let address = listen(&server, "door --policy manual --decision-timeout 59s").await;
    let arguments = ["connect", &address, "--timeout", "2m"];
    let (refusal, _) = tokio::join!(client.weftctl(&arguments), async {
        let id = text(&waiting_request(&server).await["id"]);
        server.weftctl(&["request", "reject", &id, "--reason", HOSTILE]).await.succeeded()
    });
    assert_eq!(refusal.stderr.lines().count(), 2, "{refusal:?}");
    let record = &json(&client, "connection list --state failed").await["connections"][0];
    let explain = format!("connection explain {}", text(&record["id"]));
    assert!(refusal.stderr.contains(&explain), "{refusal:?}");
    refusal.failed(1, ESCAPED);
    assert_eq!(record["end"]["rejectReason"], HOSTILE);

    let close = explain.replace("explain", "close");
    ctl(&client, &close).await.failed(1, "did not close cleanly");
    assert!(table(&client, &format!("{close} --force")).await.contains(ESCAPED));
    let get = explain.replace("explain", "get");
    assert!(table(&client, &get).await.contains(ESCAPED));
    let explained = table(&client, &explain).await;
    assert!(explained.split_whitespace().collect::<Vec<_>>().join(" ").contains(ESCAPED));
    assert_row(&explained, "wait for a decision sockets");
    assert_eq!(json(&client, &explain).await["verdict"]["title"], "Rejected by the operator");
    for line in [
        &get,
        &explain,
        &format!("-o json {explain}"),
        &format!("-o json {get}"),
        "events",
        "-o json events",
    ] {
        let output = table(&client, line).await;
        assert!(!output.contains(['\x1b', '\u{9b}', '\u{202e}']), "{output:?}");
    }
}

#[tokio::test]
async fn a_payload_is_escaped_on_a_terminal() {
    let daemon = Daemon::start().await;
    let id = connect(&daemon, &listen(&daemon, "echo --echo").await).await;
    daemon.weftctl(&["send", &id, "--text", HOSTILE]).await.succeeded();
    let mut script = command("script");
    script.args(["-qec", r#""$CTL" recv "$ID""#, "/dev/null"]).env("SHELL", "/bin/sh");
    script.env("CTL", binary("weftctl")).env("ID", id).env("WEFT_SERVER", daemon.address());
    assert_eq!(run(&mut script).await.succeeded(), "no\\u{1b}[2J\r\n\\u{9b}\\u{202e}way\r\n");
}

#[tokio::test]
async fn an_update_changes_what_it_names_and_nothing_else() {
    let daemon = Daemon::start().await;
    listen(&daemon, "door --backlog 5 --allow 10.0.0.0/8 --allow 127.0.0.0/8").await;
    let cordoned = table(&daemon, "listener update door --policy reject --reason upgrade").await;
    for row in ["Policy reject", "Reason upgrade", "Backlog 5", "Allow 10.0.0.0/8, 127.0.0.0/8"] {
        assert_row(&cordoned, row);
    }
    table(&daemon, "listener update door --allow any").await;
    let opened = table(&daemon, "listener get door").await;
    assert_row(&opened, "Allow any");
    assert_row(&opened, "Policy reject");
}

#[tokio::test]
async fn a_list_follows_every_page_and_obeys_its_filters() {
    const ATTEMPTS: usize = 1005;
    let (server, client) = tokio::join!(Daemon::start(), Daemon::start());
    let address = listen(&server, "shut --policy reject").await;
    for _ in 0..ATTEMPTS {
        client.api().dial(&address).await.unwrap_err();
    }
    connect(&client, &listen(&server, "open").await).await;
    for (daemon, flags, count, is_cut_short) in [
        (&client, "--direction outgoing", ATTEMPTS + 1, false),
        (&client, "--state failed,closed --transport sockets", ATTEMPTS, false),
        (&client, "--limit 1001", 1001, true),
        (&client, "--direction incoming", 0, false),
        (&client, "--peer 127.0.0.2", 0, false),
        (&server, "--listener open", 1, false),
        (&server, "--listener shut", 0, false),
    ] {
        let list = json(daemon, &format!("connection list {flags}")).await;
        assert_eq!(list["connections"].as_array().map_or(0, Vec::len), count, "{flags}");
        assert_eq!(list.get("nextPageToken").is_some(), is_cut_short, "{flags}");
    }
}

#[tokio::test]
async fn watches_print_a_line_for_each_item_until_the_daemon_goes() {
    let (mut server, client) = tokio::join!(Daemon::start(), Daemon::start());
    let address = listen(&server, "door --policy manual --decision-timeout 59s").await;
    let mut events = Watch::start(&server, "-o json events --follow --subject door");
    let mut requests = Watch::start(&server, "-o json request list --follow");
    assert_eq!(events.object().await["event"]["kind"], "listener.created");
    assert_eq!(requests.object().await, json!({"synced": {}}));

    connect(&client, &format!("{address} --no-wait --timeout 2m")).await;
    let id = text(&requests.object().await["pending"]["id"]);
    let mut rows = Watch::start(&server, "request list --follow");
    assert_row(&rows.line().await, "ID STATE LISTENER");
    assert_row(&rows.line().await, &format!("{id} waiting door"));
    table(&server, &format!("request reject {id}")).await;
    assert_eq!(requests.object().await["ended"]["id"], id);
    assert_row(&rows.line().await, &format!("{id} rejected (operator)"));

    server.terminate().await;
    requests.assert_fails_with("once weftd is back").await;
    server.restart().await;
    let mut events = Watch::start(&server, "events --follow");
    assert_row(&events.line().await, "TIME SEVERITY");
    server.kill().await;
    events.assert_fails_with("lost contact with weftd").await;
}

#[tokio::test]
async fn sa_settings_show_their_sources_and_paths_come_in_order() {
    let daemon = Daemon::builder().args(["--simulate-subnet", "64"]).set("sa.retries", "5");
    let daemon = daemon.start().await;
    assert_row(&table(&daemon, "sa set --depth 8").await, "depth 8 node override");
    table(&daemon, "sa set --port sim0:1 --timeout 9s --for 1h").await;
    let status = table(&daemon, "sa status").await;
    assert_row(&status, "node 8 (node override) 2s (default) 5 (flag)");
    assert_row(&status, "sim0:1 (simulated) 8 (node override) 9s (port override,");
    assert_row(&table(&daemon, "sa reset --port sim0:1").await, "timeout 2s default");

    let paths = json(&daemon, "path resolve 64 2-63 --port sim0:1").await;
    let results = paths["results"].as_array().unwrap().iter();
    let lids: Vec<_> = results.map(|result| result["path"]["destinationLid"].clone()).collect();
    assert_eq!(lids, [64].into_iter().chain(2..=63).collect::<Vec<_>>());

    let partly = ctl(&daemon, "path resolve 64-66 --port sim0:1").await;
    assert_row(&partly.stdout, "64 64");
    assert_row(&partly.stdout, "65 no path");
    assert_row(&partly.stdout, "3 paths from sim0:1 (simulated): 2 failed,");
    partly.failed(1, "2 of 3 paths did not resolve");
    let summary = table(&daemon, "path resolve 1-64 --port sim0:1 --summary").await;
    assert_eq!(summary.lines().count(), 1);
    assert!(!table(&daemon, "sa reset").await.contains("override"));
}

#[tokio::test]
async fn each_mistake_gets_its_exit_status_and_its_next_step() {
    let daemon = Daemon::builder().args(["--simulate-subnet", "4"]).start().await;
    let taken = listen(&daemon, "door").await;
    for (line, status, hint) in [
        ("listener create door 127.0.0.1:0", 1, "hint: `weftctl listener list`"),
        (&format!("listener create other {taken}"), 1, "hint: choose another port"),
        ("listener create other 127.0.0.1", 1, "hint: change ADDRESS"),
        ("listener create a/b 127.0.0.1:0", 1, "hint: change NAME"),
        ("listener create other 127.0.0.1:0 --transport verbs", 1, "--transport sockets"),
        ("listener update door --allow 10.0.0.0/40", 1, "hint: change --allow"),
        ("listener update door --decision-timeout 1m", 1, "hint: change --decision-timeout"),
        ("listener get other", 1, "hint: `weftctl listener list`"),
        ("request accept 9-9", 1, "hint: `weftctl request list`"),
        ("connection get 9-9", 1, "hint: `weftctl connection list`"),
        ("recv 9-9", 1, "hint: `weftctl connection list`"),
        (&format!("connect {taken} --private-data 0123456789abcdefg"), 1, "change --private-data"),
        ("sa set --depth 0", 1, "hint: change --depth"),
        ("sa set --depth 1 --port sim9:1", 1, "hint: `weftctl sa status`"),
        ("path resolve 1 gpu[1 --port sim0:1", 1, "hint: change LID|GID|NAME"),
        ("path list --pkey 0", 1, "hint: change --pkey"),
        ("path flush --port sim9:1", 1, "hint: `weftctl sa status`"),
        ("sa set --depth fast", 2, "a number, or auto"),
        (&format!("connect {taken} --source 203.0.113.9"), 1, "hint: give --source one of"),
        ("listener update door --backlog 0", 2, "0 is not in 1..=65536"),
        ("sa set --depth 1 --port=", 2, "a value is required for '--port"),
        ("sa reset --port=", 2, "a value is required for '--port"),
        ("path flush --port=", 2, "a value is required for '--port"),
        ("sa set --timeout 5", 2, "with its unit"),
        ("path resolve 9-2", 2, "from the lower to the higher"),
        ("-o json path resolve 1 --summary", 2, "no JSON form"),
    ] {
        let finished = ctl(&daemon, line).await;
        assert_eq!(finished.stdout, "", "{line}");
        finished.failed(status, hint);
    }
}

#[tokio::test]
async fn a_daemon_is_reached_over_tcp_and_its_absence_is_explained() {
    let mut daemon =
        Daemon::builder().args(["--name", "n1", "--grpc", "127.0.0.1:0"]).start().await;
    let addresses = daemon.describe().await.grpc_addresses;
    let tcp = addresses.iter().find(|address| !address.starts_with("unix:")).unwrap();
    let status = run(command(binary("weftctl")).env("WEFT_SERVER", tcp).arg("status")).await;
    assert_row(&status.succeeded(), "Node n1");

    daemon.kill().await;
    let absent = ctl(&daemon, "status").await;
    assert!(absent.stderr.contains(&daemon.address()), "{absent:?}");
    absent.failed(1, "start `weftd`");
    assert!(table(&daemon, "completions bash").await.contains("--decision-timeout"));
}

#[tokio::test]
async fn a_closed_pipe_is_an_error_only_for_a_message_which_stays_unread() {
    let daemon = Daemon::start().await;
    let id = connect(&daemon, &listen(&daemon, "echo --echo").await).await;
    table(&daemon, &format!("send {id} --text hello")).await;
    for (arguments, status) in
        [(&["events", "--follow"], 0), (&["completions", "zsh"], 0), (&["recv", &id], 1)]
    {
        // Another test's child can hold a copy of the reading end for a moment, until it executes.
        let (_, mut writer) = io::pipe().unwrap();
        eventually("the pipe to close", async || io::Write::write(&mut writer, b" ").err()).await;
        let mut command = daemon.weftctl_command(arguments);
        let child = command.stdout(writer).stderr(Stdio::piped()).spawn().unwrap();
        let output = in_time("weftctl to exit", child.wait_with_output()).await.unwrap();
        assert_eq!(output.status.code(), Some(status), "{output:?}");
        assert_eq!(output.stderr.is_empty(), status == 0, "{output:?}");
    }
    assert_eq!(table(&daemon, &format!("recv {id}")).await, "hello");
}

#[tokio::test]
async fn top_needs_a_terminal() {
    let mut weftctl = command(binary("weftctl"));
    run(weftctl.args(["-s", "unix:nowhere", "top"])).await.failed(2, "draws on a terminal");
}
