//! The status page, as text and in a browser.

use futures_util::future::join_all;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use weft_proto::v1::*;

use crate::{
    fabric::lab::Fabric,
    harness::{Browser, Daemon, Guest, Sysfs, Watcher, attempt_id, eventually, millis, noise},
    listeners::{listener, target},
    mesh::network::incidents::is,
    messaging::{node, node_at, private_address},
    sa::client::Port,
    transfers::{Ends, MIB, from},
};

const MARKUP: &str = "</p><script>document.title='run'</script><img src=/loaded>&amp;\u{202e}";
/// Makes the page refresh every 100 ms, and not every 5 s.
const HURRY: &str = "const wait = setTimeout;
    setTimeout = (run, delay) => wait(run, delay == 5000 ? 100 : delay)";
const IDS: &str = "#connections td:first-child";

async fn url(daemon: &Daemon) -> String {
    format!("http://{}/", daemon.describe().await.http_address)
}

async fn open(daemon: &Daemon, query: &str) -> Browser {
    Browser::open(&(url(daemon).await + query), HURRY).await
}

/// Has `count` connections rejected, and gives their ids, the latest first.
async fn fail(daemon: &Daemon, count: usize) -> Vec<String> {
    let (shut, mut ids) = (listen(daemon, "shut", Policy::Reject, "draining").await, Vec::new());
    for _ in 0..count {
        ids.insert(0, attempt_id(&daemon.api().connect(shut.clone()).await.unwrap_err()));
    }
    ids
}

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

pub(crate) async fn page_with(daemon: &Daemon, path: &str, text: &str) -> String {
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
    assert_eq!(page.matches("\"mono\" href=").count(), 11, "the failure, and the ten newest");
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
async fn the_page_allows_only_its_own_script_and_can_be_turned_off_alone() {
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
    assert!(head.contains("; script-src 'sha256-") && !head.contains("unsafe-"), "{head}");
    assert!(ask("POST").await.starts_with("HTTP/1.0 405"));
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn chromium_refreshes_the_page_and_shows_a_reasons_markup_as_text() {
    let daemon = Daemon::start().await;
    let url = url(&daemon).await;
    let mut browser = Browser::open(&url, "").await;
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
    assert_eq!(browser.value("document.body.querySelectorAll('script, img').length").await, 0);
    browser.value("scrollY > 0").await;
    let failed_bar = "document.querySelector('.waterfall rect.bad')?.getBoundingClientRect().width";
    assert!(browser.value(failed_bar).await.as_f64() > Some(0.0));

    browser.click("#connections td a").await;
    browser
        .value(&format!("document.querySelector('#pause').search == '?connection={id}&paused'"))
        .await;
    // A style that the policy does not allow would be reported here.
    assert_eq!(browser.events("Log.entryAdded"), [&Value::Null; 0]);
    let requests = browser.events("Network.requestWillBeSent");
    let own = |request: &&Value| {
        request["request"]["url"].as_str().unwrap().split('?').next() == Some(&url)
    };
    assert!(requests.len() >= 3 && requests.iter().all(own), "{requests:#?}");
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn chromium_shows_the_verdict_and_its_findings_first() {
    let sysfs = Sysfs::h100();
    let daemon = sysfs.serve_with_verbs(Daemon::builder()).await.start().await;
    let mut browser = open(&daemon, "").await;
    browser.shows("main > :first-child h2", "This node is fit for jobs").await;
    browser.shows("#ports", "mlx5_2:1").await;
    assert_eq!(browser.texts(".bad").await, [""; 0], "a port without a cable is no fault");

    sysfs.set_link("mlx5_4", false);
    let verdict = browser.shows("main > .bad:first-child", "This node is at fault").await;
    assert!(["port.lost", "mlx5_4:1", "Next: "].iter().all(|it| verdict.contains(it)), "{verdict}");
    assert!(browser.shows("#ports tbody tr", "port.lost").await.contains("mlx5_4:1"));
    browser.value("document.title.includes('at fault')").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn chromium_shows_that_weftd_is_stopping() {
    let ends = Ends::start(Daemon::builder().set("shutdown.timeout", "1h")).await;
    let (near, far) = ends.connect().await;
    ends.receiver.api().send(&far, 0, noise(8 * MIB)).await.unwrap();
    let _unfinished = ends.sender.api().begin_receive(from(&near)).await.unwrap();
    let mut browser = open(&ends.sender, "").await;
    browser.shows("#verdict", "This node").await;
    ends.sender.signal(Signal::SIGTERM);
    browser.shows("#verdict.bad h2", "weftd is stopping").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn chromium_shows_the_latest_trouble_first_however_old_its_subject_is() {
    let idle = String::from_iter((0..55).map(|it| format!("peers.p{it} = '127.0.1.{it}:9'\n")));
    let near = node("near").config(&idle).set("messaging.peer_timeout", "1s");
    let (daemon, mut far) = tokio::join!(near.start(), Daemon::start());
    let api = daemon.api();
    let old = api.connect(listen(&far, "far", Policy::Accept, "").await).await.unwrap().id;
    let rejected = fail(&daemon, 12).await;
    api.add_peer("z", &private_address()).await.unwrap();
    api.ping("z").await.unwrap_err();
    api.peer_when("z", |it| it.state() == PeerState::Lost).await;
    far.kill().await;
    api.end(&old).await;

    let mut browser = open(&daemon, "").await;
    browser.shows("#trouble li", &old).await;
    let troubles = browser.texts("#trouble a").await;
    let place = |name: &str| troubles.iter().position(|it| it == name).unwrap();
    assert!(place("z") < place(&rejected[0]), "{troubles:?}");
    assert_eq!(browser.texts(IDS).await[..2], [old, rejected[0].clone()]);
    assert!(browser.shows("#peers tbody tr", "lost").await.starts_with('z'));
    browser.click("#peers [rel=next]").await;
    browser.shows("#peers .pages", "21 to 40 of 56").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn chromium_finds_an_old_failure_by_filters_and_pages() {
    let daemon = Daemon::start().await;
    let failed = fail(&daemon, 12).await;
    let storage = listen(&daemon, "storage", Policy::Accept, "").await;
    daemon.api().connect(storage).await.unwrap();
    let mut browser = open(&daemon, "").await;
    browser.click(".filters a[href*=failed]").await;
    browser.shows(".filters [aria-current]", "failed").await;
    assert_eq!(browser.texts(IDS).await, failed[..10]);
    browser.click("#connections [rel=next]").await;
    browser.shows("#connections .pages", "Newest").await;
    assert_eq!(browser.texts(IDS).await, failed[10..]);
    browser.click("#connections tbody tr:last-child td:last-child").await;
    browser.shows("#connection .mono", &failed[11]).await;

    browser.value("document.forms[0].listener.value = 'storage'").await;
    browser.click(".filters button").await;
    browser.shows("#connections", "No connection matches").await;
    browser.click(".filters a[href*=open]").await;
    browser.shows("#connection", "for the listener storage").await;
    assert_eq!(browser.texts(IDS).await.len(), 1);
    browser.value("history.back(), true").await;
    browser.shows("#connections", "No connection matches").await;
}

#[tokio::test]
#[ignore = "needs Chromium, and the InfiniBand fabric lab"]
async fn chromium_shows_who_waits_and_who_loads_a_real_sa_and_until_when() {
    let fabric = Fabric::up(1, 2, 4).await;
    let daemon = fabric.builder().start().await;
    let mut browser = open(&daemon, "").await;
    let (policy, decision_timeout) = (Policy::Manual.into(), millis(59_000));
    let gate = Listener { policy, decision_timeout, ..listener("gate", "127.0.0.1:0") };
    let gate = target(&daemon.api().listen(gate).await.unwrap().address);
    daemon.api().begin(CreateConnectionRequest { client_id: 4711, ..gate }).await;
    let request = daemon.api().requests(1).await.remove(0);
    daemon.weftctl(&["sa", "set", "--depth", "1", "--for", "1h"]).await.succeeded();
    Port(&daemon, "ibsim0:1").ask_sa(2..=6).await;

    let row = browser.shows("#requests tbody tr", &request.client_address).await;
    let end = request.expire_time.unwrap().seconds;
    let end = format!("{:02}:{:02}:{:02} UTC, in ", end / 3600 % 24, end / 60 % 60, end % 60);
    assert!(["4711", "gate", &end].iter().all(|it| row.contains(it)), "{end} in {row}");
    assert!(browser.shows("#sa dl", "Depth overridden until").await.contains(", in 5"));
    let own = format!("#sa [data-key$=' {}']", std::process::id());
    browser.shows(&format!("{own} [data-label=Queries]"), "5").await;
    browser.shows(&format!("{own} [data-label=Program]"), "e2e").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn chromium_keeps_the_selection_the_focus_and_a_paused_page() {
    let daemon = Daemon::start().await;
    let (api, failed) = (daemon.api(), fail(&daemon, 2).await);
    let storage = listen(&daemon, "storage", Policy::Accept, "").await;
    let picked = api.connect(storage.clone()).await.unwrap().id;
    let mut browser = open(&daemon, "").await;
    let row = |id: &str| format!("#connections [data-key='{id}']");
    browser.click(&format!("{} a", row(&picked))).await;
    browser.shows("#connection", "Established").await;
    let mut newest = String::new();
    for _ in 0..10 {
        newest = api.connect(storage.clone()).await.unwrap().id;
    }
    browser.shows(&row(&newest), "Established").await;
    assert_eq!(
        browser.value("document.activeElement.closest('.chosen').dataset.key").await,
        picked
    );

    let select = "getSelection().selectAllChildren(document.querySelector('#connections tbody'))";
    let selected = browser.value(&format!("{select}, String(getSelection())")).await;
    let hidden = api.connect(storage.clone()).await.unwrap().id;
    browser.shows("#listeners [data-key=storage] td:nth-child(7)", "12").await;
    browser.value("!!document.querySelector('#connections.held')").await;
    assert_eq!(browser.value("String(getSelection())").await, selected);
    browser.value("getSelection().empty(), true").await;
    browser.shows(&row(&hidden), "Established").await;

    browser.click("#pause").await;
    let (before, clock) = (browser.texts(IDS).await, browser.texts(".clock").await);
    let unseen = api.connect(storage).await.unwrap().id;
    page_with(&daemon, "/", &format!(">{unseen}<")).await;
    browser.click(&row(&failed[1])).await;
    browser.shows("#connection .mono", &failed[1]).await;
    browser.shows(".chosen a", &failed[1]).await;
    assert_eq!((browser.texts(IDS).await, browser.texts(".clock").await), (before, clock));
    browser.click("#pause").await;
    browser.shows(&row(&unseen), "Established").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn chromium_says_that_weftd_is_away_and_recovers_without_a_reload() {
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut daemon = Daemon::builder().args(["--http", &address.to_string()]).start().await;
    let mut browser = open(&daemon, "").await;
    browser.shows("#verdict", "This node").await;
    browser.value("window.isSameDocument = true").await;
    daemon.kill().await;
    assert!(browser.shows("#notice", "weftd does not answer").await.contains("is from 20"));
    browser
        .value("getComputedStyle(document.querySelector('main')).filter == 'grayscale(1)'")
        .await;
    daemon.restart().await;
    listen(&daemon, "back", Policy::Accept, "").await;
    browser.shows("#listeners", "back").await;
    assert_eq!(browser.texts("#notice").await, [""]);
    browser.value("window.isSameDocument").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn chromium_explains_no_other_connection_or_job_than_the_one_in_the_url() {
    let daemon = Daemon::start().await;
    fail(&daemon, 1).await;
    let mut browser = open(&daemon, "?connection=banana&job=%3Cb%3E&state=ripe").await;
    browser.shows("#connection", "That is not a connection id").await;
    browser.shows("#connections", "That is not a state").await;
    browser.shows("#job", "must be a job's id").await;
    assert_eq!(browser.texts(".waterfall, .chosen").await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn chromium_shows_every_cell_within_the_screen_however_long_a_name_is() {
    let (sysfs, long) = (Sysfs::h100(), "n".repeat(63));
    let daemon = sysfs.serve(node(&long)).start().await;
    let shut = listen(&daemon, &long, Policy::Reject, &"w".repeat(120)).await;
    daemon.api().connect(shut).await.unwrap_err();
    daemon.api().add_peer(&"p".repeat(253), &private_address()).await.unwrap();
    let mut browser = open(&daemon, "?paused").await;
    browser.shows("#connections td:last-child", "ago").await;
    let unreadable =
        "[...document.querySelectorAll('h1, p, time, input, td:not(:empty)')].filter(it => {
        const box = it.getBoundingClientRect();
        return it.textContent && !box.width || box.right > document.documentElement.clientWidth
    }).map(it => it.outerHTML)";
    for width in [320, 700, 1000, 1280] {
        let size = json!({"width": width, "height": 600, "deviceScaleFactor": 1, "mobile": false});
        browser.call("Emulation.setDeviceMetricsOverride", size).await;
        browser.value(&format!("innerWidth == {width}")).await;
        assert_eq!(browser.value(unreadable).await, json!([]), "at {width} pixels");
    }
}

#[tokio::test]
#[ignore = "needs Chromium, and the Soft-RoCE lab"]
async fn chromium_shows_a_real_port_a_verbs_connection_and_stock_jobs() {
    let guest = Guest::boot().await;
    for line in [
        "ip link set eth0 mtu 9000; weft-tracer &>/run/tracer.log &",
        "weftd --state-dir /run/state --grpc unix:/run/weft/weftd.sock &>/run/weftd.log &",
        "until [ \"$(weftctl job list)\" = 'No jobs.' ]; do sleep 0.5; done",
        "weftctl listener create storage 192.0.2.1:7471",
        "weftctl connect 192.0.2.1:7471 --transport verbs",
        "nice -n 19 rping -s -a 192.0.2.1 &>/dev/null &",
        "until rdma resource show cm_id | grep -q :7174; do sleep 0.2; done",
    ] {
        guest.run(line).await;
    }
    let rping = "nice -n 19 rping -c -a 192.0.2.1";
    let job = guest.run(&format!("{rping} &>/dev/null & printf pid:$!")).await;
    let mut browser = Browser::open(&guest.forward_http(9460).await, HURRY).await;
    browser.shows("#ports [data-key='rxe0:1']", "active").await;
    browser.shows("#ports [data-label=Sent]", "packets").await;
    assert!(!browser.texts("#ports th").await.contains(&"LID".into()));
    browser.shows("#connection", "over verbs on rxe0:1").await;
    let row = "#jobs tbody tr:has(.mono)";
    assert!(browser.shows(row, "rping · root").await.contains("running"));
    browser.shows(row, "192.0.2.1").await;
    browser.shows("#jobs", &job).await;
    browser.shows("#verdict.good h2", "This node is fit for jobs").await;
    browser.photograph("healthy").await;

    let refused = guest.run(&format!("{rping} -p 7000 &>/dev/null & printf pid:$!")).await;
    browser.shows("#trouble", "Nothing listens on port 7000").await;
    browser.click("#trouble a").await;
    assert!(browser.shows("#job", "peer.not_listening").await.contains(&refused));

    guest.run("ip link set eth0 down").await;
    assert!(browser.shows("#verdict.bad", "port.lost").await.contains("rxe0:1"));
    browser.shows("#ports [data-key='rxe0:1']", "down").await;
    browser.shows("#jobs tbody tr", "link.down").await;
    browser.photograph("sick").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn chromium_follows_an_incident_on_the_fleets_page_from_its_start_to_its_end() {
    let addresses = [(); 4].map(|()| private_address());
    let start = |(number, address): (u8, &String)| {
        let node = node_at(&format!("n{number}"), address).set("mesh.peers", &addresses.join(","));
        node.config("mesh = { interval = '50ms', window = '3s', timeout = '1s' }").start()
    };
    let mut daemons = join_all((1..).zip(&addresses).map(start)).await;
    let nodes = Vec::from_iter(daemons.iter().map(Daemon::address)).join(",");
    let settings = format!(
        "nodes.list={nodes} http.listen=127.0.0.1:0 nodes.interval=200ms \
         incidents.open_after=1s incidents.end_after=1s"
    );
    let fleet = Watcher::start(&[], &Vec::from_iter(settings.split(' '))).await;
    let mut browser = Browser::open(&format!("http://{}/", fleet.http_address()), HURRY).await;
    browser.shows("#verdict.good", "No fault is seen on 4 nodes").await;
    browser.shows("#probes [data-key=n4] .good", "0%").await;
    browser.photograph("fleet-healthy").await;

    daemons[3].kill().await;
    let id = fleet.incident(|it| is(it, "peer.not_listening", "n4")).await.id;
    assert!(browser.shows("#verdict.bad", "peer.not_listening").await.contains("n4"));
    let row = format!("#incidents [data-key='{id}']");
    browser.shows(&row, "still open").await;
    browser.shows("#probes [data-key=n4]", "cannot reach weftd").await;
    browser.click(&row).await;
    browser.value(&format!("location.search == '?incident={id}'")).await;
    let details = browser.shows("#incident", &format!("Incident {id}")).await;
    assert!(
        ["peer.not_listening", "n4", "Next: "].iter().all(|it| details.contains(it)),
        "{details}"
    );
    browser.photograph("fleet-sick").await;

    daemons[3].restart().await;
    browser.shows("#verdict.good", "No fault is seen on 4 nodes").await;
    browser.shows(&format!("{row} .idle"), "peer.not_listening").await;
    assert_eq!(browser.events("Log.entryAdded"), [&Value::Null; 0]);
}
