//! Storms of path lookups, through gRPC and ibacm's socket, and the faults of the fabric.

use std::{cell::Cell, path::PathBuf};

use futures_util::future::join_all;
use weft_proto::v1::{PathFailureCause, PathResult};

use super::{Soak, Watched};
use crate::{
    acm::client::{Client, by_lid_from},
    fabric::{
        PORT,
        lab::{Fabric, gid},
    },
    harness::eventually,
    sa::client::{Port, outcome},
};

pub(super) const HOSTS: u32 = 64;
/// Where the subnet managers run, in turn.
const MANAGERS: [u32; 2] = [0, HOSTS - 1];
const FOUND: &str = "paths: found";
const FOUND_BY_ACM: &str = "paths: found for ibacm's clients";

pub(super) struct Paths<'a> {
    soak: &'a Soak,
    watched: Watched<'a>,
    fabric: &'a Fabric,
    acm_socket: PathBuf,
    /// Of each host. No fault moves them.
    lids: Vec<u32>,
    failovers: Cell<usize>,
}

impl<'a> Paths<'a> {
    pub(super) async fn new(
        soak: &'a Soak,
        watched: Watched<'a>,
        fabric: &'a Fabric,
        acm_socket: PathBuf,
    ) -> Self {
        let lid = |result: &PathResult| Some(outcome(result).ok()?.destination_lid);
        let lids = eventually("every host's LID", async || {
            watched.node.tally.add("lookups", HOSTS.into());
            Port(watched.daemon, PORT).ask_sa((0..HOSTS).map(gid)).await.iter().map(lid).collect()
        });
        Self { soak, watched, fabric, acm_socket, lids: lids.await, failovers: Cell::new(0) }
    }

    fn port(&self) -> Port<'a> {
        Port(self.watched.daemon, PORT)
    }

    pub(super) async fn storm(&self) {
        let over_grpc = async |_| {
            while self.soak.pause(12).await {
                self.resolve().await;
            }
        };
        let over_acm = async {
            while self.soak.pause(4).await {
                self.ask_as_librdmacm().await;
            }
        };
        tokio::join!(join_all((0..3).map(over_grpc)), over_acm);
    }

    /// Some of the hosts do not exist.
    async fn resolve(&self) {
        let hosts = [(); 16].map(|()| self.soak.below(HOSTS as usize + 4));
        self.watched.node.tally.add("lookups", hosts.len() as u64);
        let mut request = self.port().request(hosts.map(|host| gid(host as u32)));
        request.no_cache = self.soak.below(4) == 0;
        for (host, result) in hosts.iter().zip(self.port().call(request).await) {
            match outcome(&result) {
                Ok(path) => {
                    assert_eq!(Some(&path.destination_lid), self.lids.get(*host), "{result:?}");
                    self.soak.tally.count(FOUND);
                }
                Err(cause) => {
                    use PathFailureCause::{NoPath, SaError, TimedOut};
                    assert!(matches!(cause, NoPath | SaError | TimedOut), "{result:?}");
                    self.soak.tally.count(&format!("paths: {cause:?}"));
                }
            }
        }
    }

    async fn ask_as_librdmacm(&self) {
        let host = self.soak.below(self.lids.len());
        let request = by_lid_from(&gid(5), self.lids[host] as u16, 0);
        let reply = Client::connect(&self.acm_socket).ask(&request).await;
        self.watched.node.tally.count("lookups");
        self.watched.node.tally.count("acm resolves");
        if reply.lid().is_ok() {
            assert_eq!(reply.gid(), gid(host as u32));
            self.soak.tally.count(FOUND_BY_ACM);
        }
    }

    pub(super) async fn faults(&self) {
        self.fail_over().await;
        self.lose_replies().await;
    }

    /// Kills the subnet manager, and once that is felt starts one on another host.
    async fn fail_over(&self) {
        self.fabric.kill_master().await;
        let before = self.port().status().await.counters.unwrap().timed_out;
        self.port().until("silence", |port| port.counters.unwrap().timed_out > before).await;
        self.failovers.set(self.failovers.get() + 1);
        let host = MANAGERS[self.failovers.get() % 2];
        self.fabric.start_master(host).await;
        let lid = self.lids[host as usize];
        let before = self.port().until("the new manager", |port| port.sm_lid == lid).await;
        let answered = before.counters.unwrap().answered;
        self.port().until("its answers", |port| port.counters.unwrap().answered > answered).await;
        self.watched.node.tally.count("failovers");
        self.soak.tally.count("faults: SM failovers");
    }

    async fn lose_replies(&self) {
        self.fabric.console(r#"Error "h5"[1] 20"#).await;
        let before = self.port().status().await.counters.unwrap().retries;
        self.port().until("retries", |port| port.counters.unwrap().retries > before + 8).await;
        self.fabric.console(r#"Error "h5"[1] 0"#).await;
        self.soak.tally.until_more(&[FOUND]).await;
        self.soak.tally.until_more(&[FOUND_BY_ACM]).await;
        self.soak.tally.count("faults: SA replies lost");
    }
}
