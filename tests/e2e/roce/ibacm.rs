//! librdmacm against weftd at ibacm's real paths, which only a guest can offer.

use std::{fs, process::Stdio};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::Child,
};
use weft_proto::v1::*;

use super::here;
use crate::{
    acm::{Site, gid, metric},
    harness::{
        Builder, Daemon, binary, command, eventually, in_time,
        peer::{self, HERE, THERE},
        run,
    },
};

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/lab/getaddrinfo.c");

fn in_ibacms_place() -> Builder {
    peer::require_host("host1");
    Daemon::builder().args(["--acm-socket", "/run/ibacm-unix.sock"])
}

/// One process that calls `rdma_getaddrinfo`.
struct Job(Child);

impl Job {
    async fn start(site: &Site) -> Self {
        let program = site.path("getaddrinfo");
        here(&format!("[ -e {program:?} ] || cc -o {program:?} {SOURCE:?} -lrdmacm")).await;
        Self(command(program).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    async fn route(&mut self, to: &str) -> Option<String> {
        self.0.stdin.as_mut().unwrap().write_all(format!("{to}\n").as_bytes()).await.unwrap();
        let mut lines = BufReader::new(self.0.stdout.as_mut().unwrap()).lines();
        in_time("rdma_getaddrinfo", lines.next_line()).await.unwrap()
    }

    async fn assert_has_route(&mut self) {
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

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn weftd_connects_over_verbs_while_it_serves_the_socket_that_librdmacm_asks() {
    let (_process, _, server) = peer::daemon().await;
    let listener = Listener {
        name: "echo".into(),
        address: format!("{THERE}:0"),
        echo: true,
        ..Default::default()
    };
    let target = CreateConnectionRequest {
        address: server.listen(listener).await.unwrap().address,
        transports: vec![Transport::Verbs.into()],
        ..Default::default()
    };
    let mut daemon = in_ibacms_place().start().await;
    let api = daemon.api();
    let id = api.connect(target).await.unwrap().id;
    api.send(&id, 1, "ping").await.unwrap();
    assert_eq!(api.receive(&id).await.unwrap(), (1, "ping".into()));
    assert_eq!(metric(&daemon, "weft_acm_resolves_total", &[("outcome", "no_source")]).await, 1);
    assert!(daemon.terminate().await.success());
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn a_job_keeps_its_connection_while_systemd_restarts_weftd() {
    let site = Site::new();
    let (folder, mut job) = (site.path("").display().to_string(), Job::start(&site).await);
    site.write("addresses", &format!("{HERE} sim0 1 default"));
    site.write("hosts", &format!("192.0.2.9 {}", gid(9)));
    let unit = format!(
        "[Unit]\nDefaultDependencies=no\nStartLimitIntervalSec=0\n\
         [Service]\nNotifyAccess=main\nFileDescriptorStoreMax=16384\n\
         StandardError=append:{folder}log\nWorkingDirectory={folder}\n\
         ExecStart={:?} --state-dir state --grpc unix:grpc --http off --simulate-subnet 16 \
         --acm-socket /run/ibacm-unix.sock --acm-addresses addresses --set acm.hosts=hosts \
         --set acm.addresses_include_ips=true\n",
        binary("weftd")
    );
    site.write("weftd.service", &unit);
    here("mkdir -p /run/systemd/system; mountpoint -q /sys/fs/cgroup || mount -t cgroup2 none /sys/fs/cgroup").await;
    let variables = [("XDG_RUNTIME_DIR", &folder), ("SYSTEMD_UNIT_PATH", &format!("{folder}:"))];
    let mut systemd = command("/lib/systemd/systemd");
    let _systemd =
        systemd.args(["--user", "--unit=weftd.service"]).envs(variables).spawn().unwrap();
    let systemctl = async |verb| {
        run(command("systemctl").args(["--user", verb, "weftd"]).envs(variables)).await.succeeded()
    };
    let logged = async |text| {
        let log = || fs::read_to_string(site.path("log")).unwrap_or_default();
        eventually(text, async || log().contains(text).then_some(())).await;
    };

    logged("daemon.started").await;
    for restarts in 0..6 {
        if restarts > 0 {
            systemctl("restart").await;
        }
        let (route, log) = (job.route("192.0.2.9").await, fs::read_to_string(site.path("log")));
        let expected = format!("LID 9, GID {}", gid(9));
        assert_eq!(
            route,
            Some(expected),
            "after {restarts} restarts, {:?}:\n{}",
            job.0.try_wait(),
            log.unwrap()
        );
    }
    logged("with 1 from before the restart").await;
    // A stop empties the store, so the job is not left waiting for a server that will not come.
    systemctl("stop").await;
    assert_ne!(job.route("192.0.2.9").await, Some(format!("LID 9, GID {}", gid(9))));
}
