//! What would be slow on an adapter. A preload simulates its costs and lists the calls, so these tests
//! count and do not time.

use std::{collections::HashMap, fs, time::Duration};

use futures_util::future::join_all;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tempfile::TempDir;
use weft_proto::v1::{grant::Grantee, *};

use super::{assert_echoes, here, listener, target};
use crate::harness::{
    ALL_RIGHTS, Api, Builder, Daemon, compile, eventually, in_time, noise,
    peer::{self, HERE, THERE},
};

const WORKER: &str = "weft-worker";

#[derive(Debug)]
struct Call {
    thread: String,
    turn: u64,
    name: String,
    microseconds: u64,
    bytes: usize,
}

struct Preload(TempDir);

impl Preload {
    async fn build() -> Self {
        peer::require_host("host1");
        let folder = tempfile::tempdir().unwrap();
        compile("../bench/compare/adapter_costs.c", &folder.path().join("costs.so"), &[]).await;
        Self(folder)
    }

    fn daemon(&self) -> Builder {
        let [library, log] = ["costs.so", "log"].map(|name| self.0.path().join(name));
        Daemon::builder().env("LD_PRELOAD", library).env("ADAPTER_LOG", log)
    }

    fn calls(&self) -> Vec<Call> {
        let log = fs::read_to_string(self.0.path().join("log")).unwrap();
        let parse = |line: &str| {
            let words: Vec<_> = line.split(' ').collect();
            Call {
                thread: words[0].into(),
                turn: words[1].parse().unwrap(),
                name: words[2].into(),
                microseconds: words[3].parse().unwrap(),
                bytes: words[4].parse().unwrap(),
            }
        };
        log.lines().map(parse).collect()
    }

    fn count(&self, name: &str) -> usize {
        self.calls().iter().filter(|call| call.name == name).count()
    }

    #[track_caller]
    fn assert_turns_are_short(&self) {
        let mut turns = HashMap::<_, Vec<_>>::new();
        for call in self.calls().into_iter().filter(|call| call.thread == WORKER) {
            turns.entry(call.turn).or_default().push(call);
        }
        let cost = |calls: &&Vec<Call>| calls.iter().map(|call| call.microseconds).sum::<u64>();
        let longest = turns.values().max_by_key(cost).unwrap();
        let names: Vec<_> = longest.iter().map(|call| &call.name).collect();
        assert!(cost(&longest) <= 10_000, "one turn had {} calls: {names:?}", names.len());
    }
}

/// Has a listener hold `count` requests, and then accept them all at once.
async fn connect_at_once(client: &Api, server: &Api, host: &str, count: usize) {
    let gate = Listener { policy: Policy::Manual.into(), ..listener("gate", &format!("{host}:0")) };
    let gate = server.listen(gate).await.unwrap();
    let timeout = Some(crate::harness::TIMEOUT.into());
    let target = CreateConnectionRequest { timeout, ..target(&gate.address, Transport::Verbs) };
    let release = async {
        server.requests(count).await;
        let open = Listener { policy: Policy::Accept.into(), ..gate.clone() };
        server.update(open, &["policy"]).await.unwrap();
    };
    tokio::join!(join_all((0..count).map(|_| assert_echoes(client, target.clone()))), release);
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn no_turn_of_the_worker_waits_10_ms_for_accepts_connects_or_closes() {
    const COUNT: usize = 40;
    let preload = Preload::build().await;
    let (daemon, (process, _, far)) = tokio::join!(preload.daemon().start(), peer::daemon());
    let near = daemon.api();

    connect_at_once(&far, &near, HERE, COUNT).await;
    preload.assert_turns_are_short();
    connect_at_once(&near, &far, THERE, COUNT).await;
    preload.assert_turns_are_short();
    assert_eq!(preload.count("ibv_modify_qp"), 2 * COUNT * 3);

    drop(process);
    eventually("every queue pair to be destroyed", async || {
        (preload.count("ibv_destroy_qp") == preload.count("ibv_create_qp")).then_some(())
    })
    .await;
    preload.assert_turns_are_short();
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn a_flood_of_raw_accepts_shares_registrations_but_no_buffer() {
    const COUNT: usize = 24;
    let preload = Preload::build().await;
    let (daemon, (process, _, far)) = tokio::join!(preload.daemon().start(), peer::daemon());
    let (near, protocol) = (daemon.api(), Protocol::Raw.into());
    let gate = Listener { protocol, ..listener("gate", &format!("{HERE}:0")) };
    let gate = near.listen(Listener { policy: Policy::Manual.into(), ..gate }).await.unwrap();
    let timeout = Some(crate::harness::TIMEOUT.into());
    let raw =
        CreateConnectionRequest { protocol, timeout, ..target(&gate.address, Transport::Verbs) };
    let release = async {
        near.requests(COUNT).await;
        let open = Listener { policy: Policy::Accept.into(), ..gate.clone() };
        near.update(open, &["policy"]).await.unwrap();
    };
    let (all, ()) = tokio::join!(join_all((0..COUNT).map(|_| far.connect(raw.clone()))), release);
    let ids = Vec::from_iter(all.into_iter().map(|it| it.unwrap().id));
    assert!(preload.count("ibv_reg_mr") < COUNT * 2 / 3, "{:?}", preload.calls());

    // While the daemon is stopped, the connections' messages lie in their buffers at the same time.
    daemon.freeze().await;
    for id in &ids {
        far.send(id, 0, id.clone()).await.unwrap();
    }
    daemon.signal(Signal::SIGCONT);
    for id in &ids {
        assert_eq!(far.receive(id).await.unwrap().1, id);
    }

    drop(process);
    // The listener keeps its send buffers.
    eventually("the receive buffers to be freed", async || {
        (preload.count("ibv_dereg_mr") + 1 == preload.count("ibv_reg_mr")).then_some(())
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn the_worker_neither_registers_a_region_nor_closes_a_device() {
    const LEN: usize = 3 << 20;
    let preload = Preload::build().await;
    let (daemon, (_process, _, far)) = tokio::join!(preload.daemon().start(), peer::daemon());
    let near = daemon.api();
    let address = near.listen(listener("echo", &format!("{HERE}:0"))).await.unwrap().address;
    near.create_region("data", LEN as u64, "").await.unwrap();
    near.grant("data", Grantee::Listener("echo".into()), ALL_RIGHTS).await.unwrap();
    let put = async |_| {
        let id = far.connect(target(&address, Transport::Verbs)).await.unwrap().id;
        far.put(&id, "data", 0, "word").await.unwrap();
    };
    join_all((0..8).map(put)).await;
    let registrations = preload.calls().into_iter().filter(|call| call.bytes == LEN);
    assert_eq!(registrations.map(|call| call.thread).collect::<Vec<_>>(), ["weft-regions"]);

    // The removal waits for every process to close the device.
    let before = preload.calls().len();
    here("timeout 60 rdma link del rxe0").await;
    eventually("the device to close", async || {
        let closes =
            |call: &Call| call.name == "ibv_close_device" && call.thread == "weft-disposal";
        preload.calls()[before..].iter().any(closes).then_some(())
    })
    .await;
    let mut by_worker = preload.calls().split_off(before);
    by_worker.retain(|call| call.thread == WORKER && !call.name.ends_with("_qp"));
    assert!(by_worker.is_empty(), "{by_worker:?}");
    preload.assert_turns_are_short();
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn the_worker_destroys_nothing_of_a_rail_whose_device_is_removed() {
    let preload = Preload::build().await;
    let daemon = preload.daemon().args(["--peer-listen", &format!("{HERE}:0")]);
    let _daemon = daemon.set("messaging.allow_unauthenticated", "true").start().await;
    eventually("the rail", async || (preload.count("ibv_modify_qp") == 3).then_some(())).await;

    let before = preload.calls().len();
    here("timeout 60 rdma link del rxe0").await;
    let calls = preload.calls().split_off(before);
    assert!(calls.iter().any(|call| call.name == "ibv_destroy_qp"), "{calls:?}");
    let destroys = |call: &&Call| call.name.starts_with("ibv_de") || call.name.contains("close");
    assert!(calls.iter().filter(destroys).all(|call| call.thread != WORKER), "{calls:?}");
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn transfers_of_up_to_4_mib_register_nothing_and_need_little_locked_memory() {
    /// What a pool of send buffers tries to grow by.
    const CHUNK: usize = 512 << 10;
    let limited = ["prlimit", "--memlock=2000000", "setpriv", "--bounding-set=-ipc_lock"];
    let preload = Preload::build().await;
    let near = preload.daemon().prefix(limited).start();
    let (daemon, (_process, _, far)) = tokio::join!(near, peer::daemon());
    let near = daemon.api();
    let address = far.listen(listener("echo", &format!("{THERE}:0"))).await.unwrap().address;
    far.create_region("data", 5 << 20, "").await.unwrap();
    far.grant("data", Grantee::Listener("echo".into()), ALL_RIGHTS).await.unwrap();
    let id = assert_echoes(&near, target(&address, Transport::Verbs)).await.id;

    let before = preload.calls().len();
    for len in [(16 << 10) + 1, 100 << 10, 300 << 10, 4 << 20] {
        let payload = noise(len);
        near.send(&id, 0, payload.clone()).await.unwrap();
        assert!(near.receive(&id).await.unwrap().1 == payload, "a message of {len}");
        near.put(&id, "data", 1, payload.clone()).await.unwrap();
        let got = near.get(&id, "data", 1, Some(len as u64)).await.unwrap();
        assert!(got == payload, "a put and a get of {len}");

        let mut registrations = preload.calls().split_off(before);
        registrations.retain(|call| call.name == "ibv_reg_mr" && call.bytes != CHUNK);
        assert!(registrations.is_empty(), "{registrations:?}");
    }
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn a_burst_of_small_messages_to_a_worker_that_sleeps_is_never_retried() {
    peer::require_host("host1");
    let daemon = Daemon::start().await;
    let (api, pid) = (daemon.api(), Pid::from_raw(daemon.pid() as i32));
    let inbox = Listener { echo: false, ..listener("inbox", &format!("{HERE}:0")) };
    let address = api.listen(inbox).await.unwrap().address;
    let mut options = weft::ConnectOptions::new(address.parse().unwrap());
    options.transports = vec![weft::Transport::Verbs];
    let burst = async move |node: weft::Node| {
        let connection = node.connect(options).unwrap();
        connection.flush().await.unwrap();
        // Only 1,024 operations may wait, so the burst has two halves.
        for _ in 0..2 {
            kill(pid, Signal::SIGSTOP).unwrap();
            for _ in 0..1000 {
                connection.send(0, "12345678").detach().unwrap();
                // Messages that are posted in one turn would share a send.
                tokio::time::sleep(Duration::from_micros(1)).await;
            }
            kill(pid, Signal::SIGCONT).unwrap();
            connection.flush().await.unwrap();
        }
    };
    let worker = weft::Worker::start(weft::WorkerConfig::default()).unwrap();
    in_time("the burst", worker.run(burst)).await.unwrap();

    assert_eq!(api.settled().await[0].counters.unwrap().messages_received, 2000);
    let retries =
        here("cd /sys/class/infiniband/rxe0/ports/1/hw_counters; cat {send,rcvd}_rnr_err");
    assert_eq!(retries.await, "0\n0\n");
}
