//! What operators and their programs ask of a daemon meanwhile. No fault may fail these.

use nix::sys::signal::Signal;
use tonic::transport::Endpoint;
use weft_proto::v1::*;

use super::{Soak, Watched, node::UNUSED_PORT};
use crate::harness::{Api, eventually, in_time, millis};

const LISTENER: &str = "calls: a new listener, watched, changed and deleted";
const PEER: &str = "calls: a new peer, pinged and deleted";
const READING: &str = "calls: history, events, page and health";
const RELOAD: &str = "calls: a reload, and the doctor";
pub(super) const KINDS: [&str; 4] = [LISTENER, PEER, READING, RELOAD];

impl Soak {
    pub(super) async fn make_calls(&self, watched: Watched<'_>) {
        for &kind in KINDS.iter().cycle() {
            if !self.pause(6).await {
                break;
            }
            // Each is a new client, which leaves without a goodbye.
            let channel = Endpoint::from_shared(watched.daemon.address()).unwrap().connect_lazy();
            let api = Api(channel);
            let calls = async {
                match kind {
                    LISTENER => self.change_a_listener(watched, &api).await,
                    PEER => self.change_a_peer(watched, &api).await,
                    READING => read(watched, &api).await,
                    _ => reload(watched).await,
                }
            };
            in_time(kind, calls).await;
            self.tally.count(kind);
        }
    }

    async fn change_a_listener(&self, watched: Watched<'_>, api: &Api) {
        let name = self.new_name();
        let watch = WatchEventsRequest { subject: name.clone(), after_sequence: None };
        let mut events = watched.daemon.node().watch_events(watch).await.unwrap().into_inner();
        let named = Listener { name: name.clone(), ..Default::default() };
        api.listen(Listener { address: watched.node.address(0), ..named.clone() }).await.unwrap();
        events.message().await.unwrap().unwrap();
        let watch = WatchConnectionRequestsRequest { listener: name.clone() };
        let _requests = api.listeners().watch_connection_requests(watch).await.unwrap();
        api.update(Listener { backlog: 7, ..named }, &["backlog"]).await.unwrap();
        api.delete(&name).await.unwrap();
    }

    async fn change_a_peer(&self, Watched { node, .. }: Watched<'_>, api: &Api) {
        let name = self.new_name();
        api.add_peer(&name, &node.address(UNUSED_PORT)).await.unwrap();
        let ping =
            PingPeerRequest { name: name.clone(), timeout: millis(20), ..Default::default() };
        self.tally.failure(
            node,
            node.generation(),
            &api.messaging().ping_peer(ping).await.unwrap_err(),
        );
        api.delete_peer(&name).await.unwrap();
    }
}

async fn read(Watched { daemon, .. }: Watched<'_>, api: &Api) {
    let newest = ListConnectionsRequest { page_size: 20, ..Default::default() };
    let page = api.connections().list_connections(newest).await.unwrap().into_inner();
    if let Some(connection) = page.connections.first() {
        api.explain(&connection.id).await.unwrap();
    }
    assert!(!daemon.events().await.is_empty());
    // Each has a deadline of its own, which a starved machine can miss.
    for path in ["/", "/healthz"] {
        eventually(path, async || (daemon.get(path).await.0 == 200).then_some(())).await;
    }
}

async fn reload(Watched { daemon, .. }: Watched<'_>) {
    daemon.signal(Signal::SIGHUP);
    daemon.node().diagnose(DiagnoseRequest::default()).await.unwrap();
}
