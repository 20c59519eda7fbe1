//! `peer`.

use std::{num::NonZeroUsize, time::Duration};

use weft_client::{
    Daemon,
    rpc::{answer, pages, request_id, with_deadline},
};
use weft_proto::v1;

use crate::{error::Result, output::Output, parse, render::peer as render};

/// Add, inspect, ping and remove the nodes that this one exchanges messages with
#[derive(Debug, clap::Subcommand)]
#[command(after_help = "\
Examples:
  weftctl peer add gpu002 gpu002:7461
  weftctl peer list")]
pub(super) enum Command {
    /// Add a peer, which is kept across restarts, and contact it
    #[command(after_help = "\
Examples:
  weftctl peer add gpu002 gpu002:7461
  weftctl peer add gpu003 10.1.0.3:7461 --port mlx5_1:1")]
    Add {
        /// The name that `weftctl status` shows on that node
        name: String,
        /// Its --peer-listen address: HOST:PORT or [IPV6%SCOPE]:PORT
        address: String,
        /// This node's RDMA port to try first [default: try the ports in order]
        #[arg(long, value_name = "DEVICE:N")]
        port: Option<String>,
    },
    /// List the peers, and those that made contact themselves
    #[command(after_help = "Examples:\n  weftctl peer list")]
    List {
        /// Only the first N by name
        #[arg(long, value_name = "N")]
        limit: Option<NonZeroUsize>,
    },
    /// Show a peer, its route, each path to it and its last error
    #[command(after_help = "Examples:\n  weftctl peer get gpu002")]
    Get {
        /// The peer's name
        name: String,
    },
    /// Measure one round trip to a peer
    #[command(after_help = "\
Examples:
  weftctl peer ping gpu002
  weftctl peer ping gpu002 --port mlx5_1:1 --probe --timeout 100ms")]
    Ping {
        /// The peer's name
        name: String,
        /// Only over this rail: DEVICE:N, one of mesh.interfaces, or `udp` [default: the peer's route]
        #[arg(id = "route", long = "port", value_name = "RAIL")]
        port: Option<String>,
        /// Send it only once, so that a lost packet is a failure
        #[arg(long)]
        probe: bool,
        /// How long to wait for the answer
        #[arg(long, value_name = "DURATION", value_parser = parse::duration, default_value = "5s")]
        timeout: Duration,
    },
    /// Remove a peer, notify it, and fail the messages that are queued for it
    #[command(after_help = "Examples:\n  weftctl peer remove gpu002")]
    Remove {
        /// The peer's name
        name: String,
    },
}

impl Command {
    pub(super) async fn run(self, daemon: &Daemon, output: Output) -> Result<()> {
        let mut client = daemon.messaging();
        match self {
            Self::Add { name, address, port } => {
                let port = port.unwrap_or_default();
                let peer = Some(v1::Peer { name, address, port, ..Default::default() });
                let request = v1::CreatePeerRequest { peer, request_id: request_id() };
                let response = answer(client.create_peer(request)).await?;
                output.show(&response, |response| render::details(response.peer.as_ref()))
            }
            Self::List { limit } => {
                let fetch = async |page_size, page_token| {
                    client.list_peers(v1::ListPeersRequest { page_size, page_token }).await
                };
                let all = pages(limit, fetch, |it| (&mut it.peers, &mut it.next_page_token));
                output.show(&all.await?, render::list)
            }
            Self::Get { name } => {
                let response = answer(client.get_peer(v1::GetPeerRequest { name })).await?;
                output.show(&response, |response| render::details(response.peer.as_ref()))
            }
            Self::Ping { name, port, probe, timeout } => {
                let request = v1::PingPeerRequest {
                    name: name.clone(),
                    route: port.map(route),
                    probe,
                    timeout: Some(timeout.into()),
                };
                let response = with_deadline(timeout, client.ping_peer(request)).await?;
                output.show(response.get_ref(), |response| render::pong(&name, response))
            }
            Self::Remove { name } => {
                let request = v1::DeletePeerRequest { name: name.clone() };
                let response = answer(client.delete_peer(request)).await?;
                output.show(&response, |response| render::removed(&name, response))
            }
        }
    }
}

fn route(port: String) -> v1::Route {
    match port.as_str() {
        "udp" => v1::Route { kind: v1::RouteKind::Udp.into(), port: String::new() },
        name if !name.contains(':') => v1::Route { kind: v1::RouteKind::Udp.into(), port },
        _ => v1::Route { kind: v1::RouteKind::Verbs.into(), port },
    }
}
