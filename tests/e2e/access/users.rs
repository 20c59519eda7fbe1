//! Other users of the node, and callers without TLS.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt},
    process::Stdio,
};

use tempfile::TempDir;

use super::{findings, record};
use crate::harness::{Daemon, Finished, binary, command, eventually, run};

const NOBODY: &str = "--reuid 65534 --regid 40000 --clear-groups";

/// A folder that everyone can enter, with a weftctl that everyone can run.
struct SharedFolder(TempDir);

impl SharedFolder {
    async fn new() -> Self {
        let folder = TempDir::new().unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        run(command("install").arg(binary("weftctl")).arg(folder.path())).await.succeeded();
        Self(folder)
    }

    /// `who` is setpriv's flags.
    async fn weftctl(&self, who: &str, server: &str, words: &str) -> Finished {
        let mut setpriv = command("setpriv");
        setpriv.args(who.split(' ')).arg(self.0.path().join("weftctl")).current_dir(&self.0);
        run(setpriv.args(["-s", server]).args(words.split(' '))).await
    }
}

/// The HTTP response to a client that `wrapper` runs, as another user or in another network.
async fn fetch(wrapper: &str, address: &str, path: &str, host: &str) -> String {
    let script = r#"exec 3<>"/dev/tcp/${0/://}"; printf 'GET %s HTTP/1.0\r\nHost: %s\r\n\r\n' "$@" >&3; cat <&3"#;
    let mut words = wrapper.split(' ');
    let mut client = command(words.next().unwrap());
    client.args(words).args(["bash", "-ec", script, address, path, host]).current_dir("/");
    run(&mut client).await.succeeded()
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_unix_socket_admits_users_and_groups_as_they_are_granted() {
    let shared = SharedFolder::new().await;
    let path = shared.0.path().join("run/weft/weftd.sock");
    let socket = format!("unix:{}", path.display());
    let daemon = Daemon::builder().config("").args(["--grpc", &socket, "--simulate-subnet", "4"]);
    let daemon = daemon.start().await;
    let ask = async |who, words| shared.weftctl(who, &socket, words).await;
    let has_mode = async |mode| {
        eventually("the mode", async || {
            (path.metadata().unwrap().mode() & 0o777 == mode).then_some(())
        })
        .await
    };
    ask(NOBODY, "status").await.failed(1, "ask them for a grant");

    let grants = "[access]\nview = ['user:nobody', 'gid:40001']\nresolve = ['gid:40002']\n\
                  admin = ['group:daemon', 'group:no-such-group']";
    daemon.reload(grants).await;
    has_mode(0o666).await;
    eventually("the folder", async || (ask(NOBODY, "status").await.code == Some(0)).then_some(()))
        .await;
    ask(NOBODY, "path flush").await.failed(1, "uid:65534 (nobody, pid ");
    ask("--reuid 40000 --regid 40001 --clear-groups", "status").await.succeeded();
    let member = "--reuid 40000 --regid 40000 --groups 7,40002";
    ask(member, "path resolve 2").await.succeeded();
    ask(member, "status").await.failed(1, "add \"uid:40000\" to access.view");
    // Only the user database says that this user is in that group.
    ask("--reuid 1 --regid 40000 --clear-groups", "path flush").await.succeeded();
    let flush = record(&daemon, |it| it.call == "FlushPaths" && it.outcome == "OK").await;
    assert_eq!(flush.caller, "uid:1");
    assert!(findings(&daemon).await.contains(&"access.unknown_name".into()));
    // The harness's own socket is beside the state folder, which must stay as private as it was.
    assert_eq!(daemon.state_dir().metadata().unwrap().mode() & 0o777, 0o700);

    daemon.reload("").await;
    has_mode(0o600).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn loopback_knows_its_users_even_where_remote_callers_are_let_in() {
    let shared = SharedFolder::new().await;
    let daemon = Daemon::builder().config("").set("grpc.allow_insecure_remote", "true");
    let daemon = daemon.args(["--grpc", "127.0.0.1:0"]).start().await;
    let address = daemon.tcp_address().await;
    let ask = async |who, words| shared.weftctl(who, &address, words).await;
    ask("--reuid 0", "path flush").await.succeeded();
    ask(NOBODY, "status").await.failed(1, "uid:65534 (nobody) lacks the permission view");

    daemon.reload("access.view = ['uid:65534', 'group:daemon']").await;
    ask(NOBODY, "status").await.succeeded();
    ask(NOBODY, "path flush").await.failed(1, "lacks the permission admin");
    ask("--reuid 1", "status").await.succeeded();
    ask("--reuid 40000", "status").await.failed(1, "lacks the permission view");
}

#[tokio::test]
#[ignore = "needs root"]
async fn callers_beyond_loopback_have_view_alone_until_more_is_named() {
    const ADDRESS: &str = "192.0.2.1:7460";
    let set_up = r#"ip link set lo up && ip address add 192.0.2.1/32 dev lo && exec "$0" "$@""#;
    let daemon = Daemon::builder().prefix(["unshare", "--net", "sh", "-c", set_up]).config("");
    let daemon = daemon.set("grpc.allow_insecure_remote", "true");
    let daemon = daemon.args(["--http", "off", "--grpc", ADDRESS]).start().await;
    let ask = async |words: &[&str]| {
        let mut inside = command("nsenter");
        inside.arg(format!("--net=/proc/{}/ns/net", daemon.pid())).arg(binary("weftctl"));
        run(inside.args(["-s", ADDRESS]).args(words)).await
    };
    ask(&["status"]).await.succeeded();
    ask(&["path", "flush"]).await.failed(1, "access.insecure_remote leaves out admin");
    daemon.logged("anyone who can reach 192.0.2.1:7460 has view").await;
    assert!(findings(&daemon).await.contains(&"access.insecure_remote".into()));

    daemon.reload("access.insecure_remote = 'all'").await;
    ask(&["path", "flush"]).await.succeeded();
    let flush = record(&daemon, |it| it.call == "FlushPaths" && it.outcome == "OK").await;
    assert_eq!(flush.caller, "anonymous");
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_page_on_loopback_needs_view_and_metrics_and_health_need_nothing() {
    let daemon = Daemon::builder().args(["--name", "gpu017"]).config("").start().await;
    let address = daemon.describe().await.http_address;
    let get = async |path| fetch(&format!("setpriv {NOBODY}"), &address, path, &address).await;
    for path in ["/", "/?connection=1-1"] {
        let refusal = get(path).await;
        assert!(refusal.starts_with("HTTP/1.0 403") && !refusal.contains("gpu017"), "{refusal}");
        assert!(refusal.contains("uid:65534 (nobody) lacks the permission view"), "{refusal}");
    }
    assert_eq!(record(&daemon, |it| it.call == "StatusPage").await.caller, "uid:65534");
    for path in ["/metrics", "/healthz", "/readyz"] {
        assert!(get(path).await.starts_with("HTTP/1.0 200"), "{path}");
    }
    daemon.reload("access.view = ['user:nobody']").await;
    assert!(get("/").await.contains("gpu017"));
    daemon.reload("access.admin = ['user:nobody']").await;
    assert!(get("/").await.starts_with("HTTP/1.0 403"));
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_page_beyond_loopback_is_served_in_the_clear_only_by_consent() {
    const ADDRESS: &str = "192.0.2.1:9461";
    let set_up = r#"ip link set lo up && ip address add 192.0.2.1/32 dev lo && exec "$0" "$@""#;
    let folder = TempDir::new().unwrap();
    let (file, socket) = (folder.path().join("weftd.toml"), folder.path().join("weftd.sock"));
    // The harness would look for /readyz in its own network.
    let start = async |settings: &str| {
        fs::write(&file, settings).unwrap();
        let mut weftd = command("unshare");
        weftd.args(["--net", "sh", "-c", set_up]).arg(binary("weftd")).args(["--http", ADDRESS]);
        weftd.arg("--config").arg(&file).arg("--state-dir").arg(folder.path().join("state"));
        let server = format!("unix:{}", socket.display());
        let weftd = weftd.args(["--grpc", &server]).stderr(Stdio::null()).spawn().unwrap();
        let status = async || run(command(binary("weftctl")).args(["-s", &server, "status"])).await;
        eventually("weftd to start", async || (status().await.code == Some(0)).then_some(())).await;
        weftd
    };
    let open = "http.allow_insecure_remote = true";
    for (settings, page) in
        [("", "403"), (open, "200"), (&format!("{open}\naccess.insecure_remote = []"), "403")]
    {
        let mut weftd = start(settings).await;
        let inside = format!("nsenter --net=/proc/{}/ns/net", weftd.id().unwrap());
        let status = async |path, host| fetch(&inside, ADDRESS, path, host).await[9..12].to_owned();
        // gRPC answers a moment before the page does.
        eventually("the page", async || (status("/readyz", ADDRESS).await == "200").then_some(()))
            .await;
        assert_eq!(status("/", ADDRESS).await, page, "{settings}");
        assert_ne!(status("/", "other.example").await, "200", "{settings}");
        assert_eq!(status("/metrics", "other.example").await, "200", "{settings}");
        weftd.kill().await.unwrap();
    }
}
