//! Serves a simulated fleet over mutual TLS, for `make bench`: `nodes COUNT PORT CA CERT KEY`.
//!
//! Node N is at 127.1.N/250+1.N%250+1. Each has two rails and a job, and one in 400 has a lossy port.

#[path = "../tests/simulated/nodes.rs"]
mod nodes;

use std::{env, fs, future::pending, net::SocketAddr};

use anyhow::bail;
use tonic::transport::{Certificate, Identity, Server, ServerTlsConfig};
use weft_proto::v1::{Job, JobState};

use self::nodes::{Kind, Node, Scope, simulate};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let [_, count, port, ca, cert, key] = &Vec::from_iter(env::args())[..] else {
        bail!("usage: nodes COUNT PORT CA CERT KEY");
    };
    weft_base::process::raise_file_limit();
    let tls = ServerTlsConfig::new()
        .identity(Identity::from_pem(fs::read(cert)?, fs::read(key)?))
        .client_ca_root(Certificate::from_pem(fs::read(ca)?));
    let nodes = Vec::from_iter((0..count.parse::<u16>()?).map(|_| Node::default()));
    simulate(
        &nodes,
        (0..nodes.len()).step_by(400).map(|it| (Kind::Loss(0.2), Scope::Port((it, 1)))),
    );
    for (number, node) in nodes.iter().enumerate() {
        let (name, state) = (format!("slurm:{}", number / 16), JobState::Running.into());
        node.0.lock().1.push(Job { name, state, open_queue_pairs: 64, ..Job::default() });
        let ip = [127, 1, u8::try_from(number / 250 + 1)?, u8::try_from(number % 250 + 1)?];
        node.serve(
            Server::builder().tls_config(tls.clone())?,
            SocketAddr::from((ip, port.parse()?)),
        )?;
    }
    pending().await
}
