//! A weft-fleet that follows the daemons over the network that has the faults.

use tempfile::TempDir;

use super::{
    Companion, Plan, Soak,
    footprint::{Footprint, database_sizes, over, select},
    heap,
    node::Node,
};
use crate::harness::{Metrics, Watcher, eventually, http};

pub(super) const API_PORT: u16 = 7460;
const READING: &str = "calls: weft-fleet's incidents and page";
/// Short times, so that most faults open an incident, and some mark a node.
const SETTINGS: [&str; 6] = [
    "http.listen=127.0.0.1:0",
    "nodes.interval=200ms",
    "incidents.open_after=100ms",
    "incidents.end_after=500ms",
    "marks.after=100ms",
    "marks.release_after=100ms",
];
/// The database is so small that one more page can be over 5% of it, and its log fills slowly. So
/// both have fixed limits. SQLite starts the log again once a commit takes it past 1,000 pages.
const MAX_DATABASE_KIB: u64 = 256;
const MAX_LOG_KIB: u64 = 4200;

pub(super) struct Fleet {
    watcher: Watcher,
    meter: TempDir,
    nodes: usize,
    /// Few enough to be pruned early in the run.
    history: u64,
}

impl Fleet {
    pub(super) async fn start(plan: &Plan, ips: &[&str]) -> Self {
        let (meter, history) = (TempDir::new().unwrap(), 1 + plan.length.as_secs() / 30);
        let variables = heap::preload(meter.path()).await;
        let variables = variables.map(|(name, path)| format!("{name}={}", path.display()));
        let nodes = Vec::from_iter(ips.iter().map(|ip| format!("{ip}:{API_PORT}"))).join(",");
        let own = [format!("nodes.list={nodes}"), format!("history.max_incidents={history}")];
        let settings = Vec::from_iter(own.iter().map(String::as_str).chain(SETTINGS));
        let watcher = Watcher::start(&[&["env".into()], &variables[..]].concat(), &settings).await;
        Self { watcher, meter, nodes: ips.len(), history }
    }

    /// Waits until an open incident names this node, whose daemon is not running.
    pub(super) async fn until_missed(&self, node: &Node) {
        let names_it = |it: &weft_proto::v1::Incident| {
            let diagnosis = it.diagnosis.as_ref().unwrap();
            (&*diagnosis.id, &*diagnosis.subject.as_ref().unwrap().node)
                == ("peer.not_listening", node.name)
        };
        self.watcher.incident(|it| it.end_time.is_none() && names_it(it)).await;
    }

    async fn get(&self, path: &str) -> Option<String> {
        let (status, body) = http::get(&self.watcher.http_address(), path).await;
        (status == 200).then_some(body)
    }
}

impl Companion for Fleet {
    const NAME: &str = "weft-fleet";
    const KINDS: &[&str] = &[READING];

    async fn work(&self, soak: &Soak) {
        while soak.pause(12).await {
            self.watcher.incidents().await;
            // Each has a deadline of its own, which a starved machine can miss.
            for path in ["/", "/healthz"] {
                eventually(path, async || self.get(path).await).await;
            }
            soak.tally.count(READING);
        }
    }

    async fn inspect(&self, soak: &Soak) -> (Footprint, Vec<String>) {
        let metrics = Metrics(self.get("/metrics").await.unwrap());
        let mut footprint = Footprint::read(self.watcher.pid(), Some(&metrics));
        footprint.sizes.insert("heap in use", heap::bytes_in_use(self.meter.path()).await >> 10);

        let folder = self.watcher.state_dir();
        let rows =
            "SELECT count(*), coalesce(sum(is_open), 0), coalesce(max(id), 0) FROM incidents";
        let (kept, open, ever): (u64, u64, u64) = select(folder, rows).await;
        soak.tally.add("incidents", ever - soak.tally.get("incidents"));
        let [database, log] = database_sizes(folder).await;
        let sum = |name, labels| metrics.value(name, labels).unwrap_or(0.0) as u64;
        let unseen = self.nodes as u64 - sum("weft_fleet_nodes", &[("state", "seen")]);
        let limits = [
            ("nodes not seen", unseen, 0),
            ("open incidents", sum("weft_fleet_incidents", &[]), 0),
            ("incidents stored as open", open, 0),
            ("marked nodes", sum("weft_fleet_marked", &[]), 0),
            ("failed writes", sum("weft_store_writes_failed_total", &[]), 0),
            ("stored incidents", kept, self.history),
            ("incidents pruned early", ever.min(self.history).saturating_sub(kept), 0),
            ("KiB of database", database, MAX_DATABASE_KIB),
            ("KiB of the database's log", log, MAX_LOG_KIB),
        ];
        let problems =
            limits.into_iter().filter_map(|(name, count, limit)| over(name, count, limit));
        (footprint, problems.collect())
    }

    fn has_pruned(&self, soak: &Soak) -> bool {
        soak.tally.get("incidents") > self.history
    }
}
