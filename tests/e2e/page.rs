//! The status page, as text and in a browser.

use std::sync::{Arc, Mutex};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, copy_bidirectional},
    net::{TcpListener, TcpStream},
};
use weft_proto::v1::*;

use crate::harness::{Daemon, attempt_id, command, eventually, run};

const MARKUP: &str = "</p><script>document.title='run'</script><img src=/loaded>&amp;\u{202e}";
/// How Chromium writes that out when it is text.
const AS_TEXT: &str = r"&lt;/p&gt;&lt;script&gt;document.title='run'&lt;/script&gt;&lt;img src=/loaded&gt;&amp;amp;\u{202e}";

/// Opens a listener, and gives the request that connects to it.
async fn listen(
    daemon: &Daemon,
    name: &str,
    policy: Policy,
    reason: &str,
) -> CreateConnectionRequest {
    let listener = Listener {
        name: name.into(),
        address: "127.0.0.1:0".into(),
        policy: policy.into(),
        reject_reason: reason.into(),
        ..Default::default()
    };
    let address = daemon.api().listen(listener).await.unwrap().address;
    CreateConnectionRequest { address, ..Default::default() }
}

async fn page_with(daemon: &Daemon, path: &str, text: &str) -> String {
    eventually(text, async || Some(daemon.get(path).await.1).filter(|page| page.contains(text)))
        .await
}

#[tokio::test]
async fn the_page_shows_each_part_of_the_node_and_keeps_a_failure_in_view() {
    let node = |name| Daemon::builder().args(["--name", name, "--peer-listen", "127.0.0.1:0"]);
    let daemon = node("gpu017").args(["--simulate-subnet", "8"]);
    let (daemon, peer) = tokio::join!(daemon.start(), node("gpu018").start());
    let api = daemon.api();
    api.add_peer("gpu018", &peer.api().messaging_status().await.address).await.unwrap();
    api.ping("gpu018").await.unwrap();
    daemon.weftctl(&["path", "resolve", "2-8"]).await.succeeded();
    let shut = listen(&peer, "shut", Policy::Reject, "rack 7 is draining").await;
    api.connect(shut).await.unwrap_err();
    let open = listen(&daemon, "storage", Policy::Accept, "").await;
    let oldest = api.connect(open.clone()).await.unwrap().id;
    for _ in 0..10 {
        api.connect(open.clone()).await.unwrap();
    }

    let page = page_with(&daemon, "/", "Mean round trip<span class=\"dim\">peak ").await;
    for text in [
        "gpu017",
        "<b>storage",
        "<b>gpu018",
        ">connected<",
        ">simulated<",
        "rack 7 is draining",
        "<title>wire-up: ",
    ] {
        assert!(page.contains(text), "no {text} in {page}");
    }
    assert_eq!(page.matches("?connection=").count(), 11, "the ten newest, and the failure");
    let chosen =
        page_with(&daemon, &format!("/?connection={oldest}&paused"), "<h3>Established").await;
    assert!(page.contains("\"refresh\"") && !chosen.contains("\"refresh\""));
    page_with(&daemon, "/?connection=9-9", "no record of a connection 9-9").await;
    let own_calls = [("method", "ListSaPorts"), ("code", "OK")];
    assert_eq!(
        daemon.metrics().await.value("weft_grpc_requests_total", &own_calls).unwrap_or(0.0),
        0.0
    );
}

#[tokio::test]
async fn the_page_allows_no_script_and_can_be_turned_off_alone() {
    let off = Daemon::builder().set("http.status_page", "false");
    let (on, off) = tokio::join!(Daemon::start(), off.start());
    assert_eq!((off.get("/").await.0, off.get("/metrics").await.0), (404, 200));

    let address = on.describe().await.http_address;
    let ask = async |method: &str| {
        let (mut socket, mut response) =
            (TcpStream::connect(&address).await.unwrap(), String::new());
        socket.write_all(format!("{method} / HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
        socket.read_to_string(&mut response).await.unwrap();
        response
    };
    let head = ask("HEAD").await;
    assert!(
        head.contains("content-security-policy: default-src 'none'; style-src 'sha256-"),
        "{head}"
    );
    assert!(!head.contains("script-src") && ask("POST").await.starts_with("HTTP/1.0 405"));
}

/// Passes connections on to `server`, one request each, and keeps their first lines.
async fn overhear(server: String) -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, lines) = (listener.local_addr().unwrap(), Arc::new(Mutex::new(Vec::new())));
    let heard = lines.clone();
    tokio::spawn(async move {
        loop {
            let mut client = BufReader::new(listener.accept().await.unwrap().0);
            let (server, heard) = (server.clone(), heard.clone());
            tokio::spawn(async move {
                let mut line = String::new();
                if client.read_line(&mut line).await? > 0 {
                    heard.lock().unwrap().push(line.trim().to_owned());
                    let mut server = TcpStream::connect(server).await?;
                    server.write_all(format!("{line}Connection: close\r\n").as_bytes()).await?;
                    copy_bidirectional(&mut client, &mut server).await?;
                }
                std::io::Result::Ok(())
            });
        }
    });
    (format!("http://{address}/"), lines)
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn chromium_shows_a_reasons_markup_as_text_loads_nothing_else_and_refreshes() {
    let daemon = Daemon::start().await;
    let shut = listen(&daemon, "shut", Policy::Reject, MARKUP).await;
    let id = attempt_id(&daemon.api().connect(shut).await.unwrap_err());
    let (url, requests) = overhear(daemon.describe().await.http_address).await;

    let mut chromium = command("chromium");
    // Its sandbox cannot start as root, nor in most containers.
    chromium.args(["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"]);
    chromium
        .args(["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]);
    chromium.args(["--disable-background-networking", "--enable-logging=stderr"]);
    chromium.arg(format!("--user-data-dir={}", daemon.folder().join("chromium").display()));
    let shown = run(chromium.args(["--virtual-time-budget=12000", "--dump-dom", &url])).await;

    // It would complain there of a style that the policy does not allow.
    assert!(!shown.stderr.contains(":CONSOLE"), "{}", shown.stderr);
    let dom = shown.succeeded();
    assert_eq!(dom.matches(AS_TEXT).count(), 2, "in the verdict and in the listener's row: {dom}");
    assert!(!dom.contains("<script") && !dom.contains("<img"), "{dom}");
    assert!(dom.contains(" · weft</title>") && dom.contains(&format!("?connection={id}")), "{dom}");
    let requests = requests.lock().unwrap();
    assert!(
        requests.len() > 1 && requests.iter().all(|line| line == "GET / HTTP/1.1"),
        "{requests:?}"
    );
}
