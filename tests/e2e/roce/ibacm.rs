//! librdmacm against weftd at ibacm's real paths, which only a guest can offer.

use std::process::Stdio;

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::Child,
};

use super::here;
use crate::{
    acm::{Site, gid, metric},
    harness::{
        Builder, Daemon, command, compile, in_time,
        peer::{self, HERE, THERE},
    },
};

fn in_ibacms_place() -> Builder {
    peer::require_host("host1");
    Daemon::builder().args(["--acm-socket", "/run/ibacm-unix.sock"])
}

/// One process that calls `rdma_getaddrinfo`.
pub(super) struct Job(Child);

impl Job {
    pub(super) async fn start(site: &Site) -> Self {
        let program = site.path("getaddrinfo");
        if !program.exists() {
            compile("getaddrinfo.c", &program, &["-lrdmacm"]).await;
        }
        Self(command(program).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    pub(super) async fn route(&mut self, to: &str) -> Option<String> {
        self.0.stdin.as_mut().unwrap().write_all(format!("{to}\n").as_bytes()).await.unwrap();
        let mut lines = BufReader::new(self.0.stdout.as_mut().unwrap()).lines();
        in_time("rdma_getaddrinfo", lines.next_line()).await.unwrap()
    }

    pub(super) async fn assert_has_route(&mut self) {
        assert_eq!(self.route("192.0.2.9").await, Some(format!("LID 9, GID {}", gid(9))));
    }
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn rdma_getaddrinfo_gets_its_route_over_the_unix_socket_and_over_tcp() {
    let site = Site::new();
    for tcp_port in ["off", "6125"] {
        let builder = in_ibacms_place().args(["--simulate-subnet", "16"]);
        let (own, hosts) = (format!("{HERE} sim0 1 default"), format!("192.0.2.9 {}", gid(9)));
        let mut daemon =
            site.name(builder, &own, &hosts).set("acm.tcp_port", tcp_port).start().await;
        if tcp_port != "off" {
            here("rm /run/ibacm.sock").await;
        }
        let mut job = Job::start(&site).await;
        job.assert_has_route().await;
        assert_eq!(job.route(THERE).await.unwrap(), "no route");
        assert_eq!(metric(&daemon, "weft_acm_resolves_total", &[]).await, 2);
        assert!(daemon.terminate().await.success());
    }
}
