//! Keeps the list of nodes, and the certificate for calling them, up to date.

use std::{collections::HashSet, net::ToSocketAddrs, sync::Arc};

use tokio::{sync::watch, time::timeout};
use weft_base::{health::Health, lookups::Lookups, settings::Live};
use weft_client::{
    DEFAULT_PORT, Server,
    host::Host,
    targets::{self, MAX_TARGETS, Target},
    tls::Tls,
};

use crate::{kubernetes::Cluster, settings::Settings};

const ROUNDS_PER_REFRESH: u32 = 6;
const WARNING: &str = "discovery";

#[derive(Clone, Default)]
pub(crate) struct Directory {
    pub(crate) targets: Arc<[Target]>,
    pub(crate) tls: Option<Tls>,
}

type Found = Result<Vec<Target>, String>;

/// A source that fails keeps what it last gave, so that an outage there does not empty the cluster.
pub(crate) async fn follow(
    mut live: Live<Settings>,
    cluster: Option<Cluster>,
    directory: watch::Sender<Directory>,
    health: Health,
) {
    let (lookups, mut tls) = (Lookups::new(4), None);
    let mut lists: [Vec<Target>; 3] = Default::default();
    loop {
        let settings = live.latest();
        let (listed, named, pods, loaded) = tokio::join!(
            blocking(&lookups, &settings, "nodes.list", listed),
            blocking(&lookups, &settings, "nodes.dns", named),
            pods(cluster.as_ref()),
            blocking(&lookups, &settings, "nodes.tls", |it| it.tls().map_err(|it| it.to_string())),
        );
        let mut problem = loaded.map(|new| tls = new).err();
        for (list, found) in lists.iter_mut().zip([listed, named, pods]) {
            problem = found.map(|new| *list = new).err().or(problem);
        }
        match problem.map(|it| weft_base::text::line(&it)) {
            Some(problem) => {
                tracing::warn!("keeping the nodes and the certificate as they were: {problem}");
                health.warn(WARNING, problem);
            }
            None => health.end_warning(WARNING),
        }
        let mut seen = HashSet::new();
        let targets = lists.iter().flatten().filter(|it| seen.insert(&it.server));
        let targets = targets.take(MAX_TARGETS).cloned().collect();
        directory.send_replace(Directory { targets, tls: tls.clone() });
        let _ = timeout(settings.nodes_interval.value * ROUNDS_PER_REFRESH, live.reloaded()).await;
    }
}

async fn blocking<T: Send + 'static>(
    lookups: &Lookups,
    settings: &Arc<Settings>,
    key: &str,
    read: fn(&Settings) -> Result<T, String>,
) -> Result<T, String> {
    let settings = settings.clone();
    let read = lookups.run(move || read(&settings)).await;
    read.unwrap_or_else(|| Err(format!("{key} could not be read in time")))
}

fn listed(settings: &Settings) -> Found {
    let Some(list) = &settings.nodes_list.value else { return Ok(Vec::new()) };
    targets::parse(list).map_err(|error| format!("nodes.list: {error}"))
}

fn named(settings: &Settings) -> Found {
    let Some(Host { name, port }) = &settings.nodes_dns.value else { return Ok(Vec::new()) };
    let found = (&**name, 0).to_socket_addrs().map_err(|error| format!("{name}: {error}"))?;
    let mut addresses = Vec::from_iter(found.map(|it| it.ip()));
    addresses.sort_unstable();
    // A node with both kinds of address counts once.
    let is_ipv4 = addresses.first().is_some_and(|it| it.is_ipv4());
    addresses.retain(|it| it.is_ipv4() == is_ipv4);
    Ok(addresses.iter().map(|it| target(it.to_string(), port.unwrap_or(DEFAULT_PORT))).collect())
}

async fn pods(cluster: Option<&Cluster>) -> Found {
    let Some(cluster) = cluster else { return Ok(Vec::new()) };
    cluster.targets().await.map_err(|error| format!("kubernetes.service: {error}"))
}

pub(crate) fn target(host: String, port: u16) -> Target {
    let server = Server::Tcp { host, port };
    Target { name: server.to_string(), server }
}
