//! The other process: listeners and regions, and a handler that takes orders about them.

use std::collections::HashMap;

use weft::*;

pub(super) const HOST_VARIABLE: &str = "TARGET_HOST";
pub(super) const READY: &str = "the target is ready: ";
/// The handler for orders, and the tag of their answers.
pub(super) const ORDERS: u16 = 0;
pub(super) const ANSWER: u64 = u64::MAX;
pub(super) const REASON: &str = "closed for the night";
pub(super) const DATA_LEN: usize = 5 << 20;
/// The length of every other region.
pub(super) const SMALL_LEN: usize = 4096;

/// How to reach a target.
#[derive(Clone)]
pub(super) struct Directory {
    pub(super) pid: u32,
    listeners: HashMap<String, Address>,
}

impl Directory {
    pub(super) fn parse(line: &str) -> Self {
        let mut words = line.split_whitespace();
        let pid = words.next().unwrap().parse().unwrap();
        let listeners = words.filter_map(|word| word.split_once('='));
        Self {
            pid,
            listeners: listeners
                .map(|(name, address)| (name.into(), address.parse().unwrap()))
                .collect(),
        }
    }

    pub(super) fn address(&self, listener: &str) -> Address {
        self.listeners[listener].clone()
    }
}

pub(super) async fn serve(host: String) {
    let worker = Worker::start(WorkerConfig::default()).unwrap();
    let job = worker.run(async move |node| {
        let mut line = format!("{READY}{}", std::process::id());
        for name in ["main", "other", "echo", "raw", "cordon"] {
            let mut options = ListenerOptions::new(name, format!("{host}:0").parse().unwrap());
            match name {
                "echo" => options.echo = true,
                "raw" => (options.echo, options.protocol) = (true, Protocol::Raw),
                "cordon" => {
                    (options.rules.policy, options.rules.reject_reason) =
                        (Policy::Reject, REASON.into())
                }
                _ => {}
            }
            line += &format!(" {name}={}", node.listen(options).unwrap().address);
        }
        let atomics = if host == "127.0.0.1" { Atomics::Cpu } else { Atomics::Auto };
        let register = |name: &str, len, listeners: &[&str], rights| {
            let mut options = RegionOptions::new(name, len);
            options.atomics = if name == "on-the-cpu" { Atomics::Cpu } else { atomics.clone() };
            node.register(options).unwrap();
            for &listener in listeners {
                node.grant_public(name, &Grantee::Listener(listener.into()), rights).unwrap();
            }
        };
        register("data", DATA_LEN, &["main", "echo"], Rights::ALL);
        register("small", SMALL_LEN, &["main"], Rights::ALL);
        register("fleeting", SMALL_LEN, &["main"], Rights::ALL);
        register("on-the-cpu", SMALL_LEN, &["main"], Rights::ALL);
        register("read-only", SMALL_LEN, &["main"], Rights::READ);
        register("write-only", SMALL_LEN, &["main"], Rights::WRITE);
        register("private", SMALL_LEN, &["other"], Rights::ALL);
        // A handle keeps a released region's memory, so that it can be looked at.
        let regions: HashMap<_, _> = node
            .regions()
            .into_iter()
            .map(|info| (info.name.clone(), node.region(&info.name).unwrap()))
            .collect();
        let mut orders = node.handler(ORDERS).unwrap();
        println!("{line}");
        loop {
            let ActiveMessage { connection, payload, .. } = orders.receive().await;
            let answer = match str::from_utf8(&payload).unwrap().split_once(' ').unwrap() {
                ("read", name) => regions[name].read(0, regions[name].info().len).unwrap(),
                ("release", name) => node.release_region(name).unwrap().name.into(),
                ("register", name) => {
                    register(name, SMALL_LEN, &["main"], Rights::ALL);
                    Bytes::new()
                }
                ("put-back", name) => {
                    format!("{:?}", connection.region(name).put(0, "back").await).into()
                }
                ("call", handler) => {
                    connection
                        .send_active(handler.parse().unwrap(), payload.clone())
                        .await
                        .unwrap();
                    Bytes::new()
                }
                unknown => panic!("an unknown order: {unknown:?}"),
            };
            connection.send(ANSWER, answer).detach().unwrap();
        }
    });
    job.await.unwrap()
}
