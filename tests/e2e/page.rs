//! The status page, as text and in a browser.

use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use weft_proto::v1::*;

use crate::{
    harness::{Browser, Daemon, attempt_id, eventually},
    listeners::{listener, target},
};

const MARKUP: &str = "</p><script>document.title='run'</script><img src=/loaded>&amp;\u{202e}";

/// Opens a listener, and gives the request that connects to it.
async fn listen(
    daemon: &Daemon,
    name: &str,
    policy: Policy,
    reason: &str,
) -> CreateConnectionRequest {
    let (policy, reject_reason) = (policy.into(), reason.into());
    let listener = Listener { policy, reject_reason, ..listener(name, "127.0.0.1:0") };
    target(&daemon.api().listen(listener).await.unwrap().address)
}

async fn page_with(daemon: &Daemon, path: &str, text: &str) -> String {
    eventually(text, async || Some(daemon.get(path).await.1).filter(|page| page.contains(text)))
        .await
}

#[tokio::test]
async fn the_page_shows_each_part_of_the_node_and_keeps_a_failure_in_view() {
    let node = |name| Daemon::builder().args(["--name", name, "--peer-listen", "127.0.0.1:0"]);
    let peer = node("gpu018").start().await;
    let address = peer.api().messaging_status().await.address;
    let daemon = node("gpu017").args(["--simulate-subnet", "8"]).set("mesh.peers", &address);
    let daemon = daemon.start().await;
    let api = daemon.api();
    api.add_peer("gpu018", &address).await.unwrap();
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
        page_with(&daemon, &format!("/?connection={oldest}&paused"), "Established</h3>").await;
    assert!(page.contains("\"refresh\"") && !chosen.contains("\"refresh\""));
    page_with(&daemon, "/", "udp → udp").await;
    page_with(&daemon, "/?connection=9-9", "no record of a connection 9-9").await;
    let own_calls = [("method", "ListSaPorts"), ("code", "OK")];
    let counted = daemon.metrics().await.value("weft_grpc_requests_total", &own_calls);
    assert_eq!(counted.unwrap_or(0.0), 0.0);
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

#[tokio::test]
#[ignore = "needs Chromium"]
async fn chromium_refreshes_the_page_and_shows_a_reasons_markup_as_text() {
    let daemon = Daemon::start().await;
    let url = format!("http://{}/", daemon.describe().await.http_address);
    let mut browser = Browser::open(&url).await;
    let phone = json!({"width": 380, "height": 300, "deviceScaleFactor": 1, "mobile": false});
    browser.call("Emulation.setDeviceMetricsOverride", phone).await;
    browser.value("document.body.innerText.includes('None yet')").await;
    browser.value("scrollTo(0, 50), scrollY == 50").await;

    let shut = listen(&daemon, "shut", Policy::Reject, MARKUP).await;
    let id = attempt_id(&daemon.api().connect(shut).await.unwrap_err());
    let text = browser.value("document.querySelector('article') && document.body.innerText").await;
    let shown = MARKUP.replace('\u{202e}', r"\u{202e}");
    let count = text.as_str().unwrap().matches(&shown).count();
    assert_eq!(count, 2, "in the verdict and in the listener's row: {text}");
    assert_eq!(browser.value("document.querySelectorAll('script, img').length").await, 0);
    browser.value("scrollY > 0").await;
    let overflow = "document.documentElement.scrollWidth - document.documentElement.clientWidth";
    assert_eq!(browser.value(overflow).await, 0);
    let failed_bar = "document.querySelector('.waterfall rect.bad')?.getBoundingClientRect().width";
    assert!(browser.value(failed_bar).await.as_f64() > Some(0.0));

    browser.value("document.querySelector('td a').click(), true").await;
    browser.value(&format!("location.search == '?connection={id}'")).await;
    // A style that the policy does not allow would be reported here.
    assert_eq!(browser.events("Log.entryAdded"), [&Value::Null; 0]);
    let requests = browser.events("Network.requestWillBeSent");
    let own = |request: &&Value| {
        request["request"]["url"].as_str().unwrap().split('?').next() == Some(&url)
    };
    assert!(requests.len() >= 3 && requests.iter().all(own), "{requests:#?}");
}
