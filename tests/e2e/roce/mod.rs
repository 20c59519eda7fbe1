//! What only the Soft-RoCE lab can show. These run on its first host.
//!
//! `tests/lab/roce-tests` resets both hosts' processes, network and devices after each test.

mod container;
mod costs;
mod devices;
mod diagnose;
mod faults;
mod ibacm;
mod impairment;
mod jobs;
mod messaging;
mod mtu;
mod node;
mod slurm;
mod stock;
mod stored;
mod survey;
mod systemd;
mod tracer;

pub(crate) use impairment::{Host, Impairment};
use weft_proto::v1::{Connection, CreateConnectionRequest, Listener, Transport};

use crate::{
    harness::{
        Api, command,
        peer::{self, Remote},
        run,
    },
    listeners,
};

/// The cluster key's file, on both hosts.
pub(crate) const KEY: &str = "/tmp/cluster.key";

/// Runs a shell command on this host, which must be the lab's.
pub(crate) async fn here(line: &str) -> String {
    peer::require_host("host1");
    run(command("bash").args(["-ec", line])).await.succeeded()
}

async fn there(script: &str) -> String {
    let (status, output) = Remote::run(&format!("set -e; {}", script.replace('\n', ";"))).await;
    assert_eq!(status, 0, "{script}: {output}");
    output
}

/// With `-R`, perftest's client connects twice, and fails if its server does not listen again yet.
/// When the reject is lost, the kernel repeats the request.
async fn drop_rejects() {
    // To queue pair 1, with the attribute ConnectReject.
    here(
        "nft 'add table ip cm; add chain ip cm in { type filter hook input priority 0; }
          add rule ip cm in udp dport 4791 @th,104,24 1 @th,352,16 0x12 drop'",
    )
    .await;
}

fn listener(name: &str, address: &str) -> Listener {
    Listener { echo: true, ..listeners::listener(name, address) }
}

fn target(address: &str, transport: Transport) -> CreateConnectionRequest {
    CreateConnectionRequest { transports: vec![transport.into()], ..listeners::target(address) }
}

async fn assert_echoes(api: &Api, target: CreateConnectionRequest) -> Connection {
    let connection = api.connect(target).await.unwrap();
    api.send(&connection.id, 1, "ping").await.unwrap();
    assert_eq!(api.receive(&connection.id).await.unwrap(), (1, "ping".into()));
    connection
}

/// The device rxe1 on each host's eth1, at 203.0.113.1 and 203.0.113.2, and a cluster key.
pub(crate) struct SecondRail(());

impl SecondRail {
    /// `mtus` are those of eth1, here and there.
    pub(crate) async fn set_up(mtus: [u32; 2]) -> Self {
        let [near, far] = [1, 2].map(|host: usize| {
            format!(
                "echo 1 {secret} >{KEY}; chmod 600 {KEY}
                 ip link set eth1 mtu {mtu} up; ip address replace 203.0.113.{host}/24 dev eth1
                 [ -e /sys/class/infiniband/rxe1 ] || rdma link add rxe1 type rxe netdev eth1",
                secret = "0123456789abcdef".repeat(4),
                mtu = mtus[host - 1],
            )
        });
        tokio::join!(here(&near), there(&far));
        Self(())
    }
}
