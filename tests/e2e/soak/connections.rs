//! Connections that come and go in every way, and one on each link that stays until it fails.

use std::{convert::Infallible, time::Instant};

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::time::sleep;
use tonic::Status;
use weft_proto::v1::{grant::Grantee, watch_connection_requests_response::Change, *};

use super::{
    Soak, Watched,
    node::{ECHO_PORT, GATE_PORT, Link, Node, UNUSED_PORT},
};
use crate::harness::{ALL_RIGHTS, Api, error_metadata, error_reason, eventually, millis, noise};

const CLOSED: &str = "connections: echoed and closed";
const REGION: &str = "connections: put to a new region, and got it back";
const UNREAD: &str = "connections: closed with a message unread";
const FORCED: &str = "connections: closed by force in mid-message";
const ADMITTED: &str = "connections: admitted by hand";
const REJECTED: &str = "connections: rejected by hand";
const ABANDONED: &str = "connections: given up during set-up";
const UNHEARD: &str = "connections: nobody listening";
pub(super) const KINDS: [&str; 8] =
    [REGION, FORCED, UNHEARD, CLOSED, UNREAD, REJECTED, ABANDONED, ADMITTED];

/// The private data of a request that the gate is to reject.
const UNWELCOME: &[u8] = b"unwelcome";

impl Soak {
    pub(super) async fn use_connections(&self, link: &Link) {
        let place = self.links.iter().position(|other| std::ptr::eq(other, link)).unwrap();
        // The warm-up must use each gate. Clients then differ, so that all kinds are soon done.
        let churn = async |client: usize| {
            for kind in
                [&ADMITTED].into_iter().chain(KINDS.iter().cycle().skip(4 * place + 2 * client))
            {
                if !self.pause(link.pace()).await {
                    break;
                }
                self.session(link, kind).await;
            }
        };
        let stay = async {
            while self.pause(1).await {
                let (generation, api) = (link.from.generation(), link.from.api());
                let echo = async |id: &str| {
                    while self.pause(4).await {
                        let began = Instant::now();
                        self.echo(&api, id, self.payload()).await?;
                        link.echoed.set(Some(began));
                    }
                    Ok(())
                };
                if let Err(status) = self.with(link, &api, self.target(link, ECHO_PORT), echo).await
                {
                    self.tally.failure(&link.from, generation, &status);
                }
            }
        };
        let clients = if self.plan.is_brief() { 1 } else { 2 };
        tokio::join!(join_all((0..clients).map(churn)), stay);
    }

    /// A daemon remembers its last 4,096 connections, which a slow machine would still be making
    /// when memory is judged.
    pub(super) async fn fill_with_connections(&self, Watched { node, daemon }: Watched<'_>) {
        // An emulated host is quicker when it has only one end of each.
        let (target, count) = match self.plan.transport {
            Transport::Verbs => (&*self.nodes[1], 4200),
            _ => (node, 2100),
        };
        let address = target.address(ECHO_PORT);
        let transport = format!("--transport={:?}", self.plan.transport).to_lowercase();
        let bench = ["bench", "connect", &address, &transport, "--count=300"];
        let accepted = async || target.api().counters("echo", |_| true).await.accepted;
        while accepted().await < count {
            daemon.weftctl(&bench).await.succeeded();
        }
        node.tally.add("dialled", accepted().await);
    }

    pub(super) async fn until_the_largest_payload_is_echoed(&self) {
        let (link, payload) = (&self.links[0], noise(self.plan.largest_payload));
        let (generation, api) = (link.from.generation(), link.from.api());
        eventually("a large echo", async || {
            let echo = async |id: &str| self.echo(&api, id, payload.clone()).await;
            let echoed = self.with(link, &api, self.target(link, ECHO_PORT), echo).await;
            echoed.inspect_err(|status| self.tally.failure(&link.from, generation, status)).ok()
        })
        .await;
    }

    async fn session(&self, link: &Link, kind: &str) {
        if kind == REGION && link.to.restarts {
            return;
        }
        let (generation, api) = (link.from.generation(), link.from.api());
        let (plain, gate) = (self.target(link, ECHO_PORT), self.target(link, GATE_PORT));
        let target = match kind {
            ADMITTED => gate,
            REJECTED => CreateConnectionRequest { private_data: UNWELCOME.into(), ..gate },
            ABANDONED => CreateConnectionRequest { no_wait: true, ..gate },
            UNHEARD => self.target(link, UNUSED_PORT),
            _ => plain,
        };
        let work = async |id: &str| match kind {
            CLOSED | ADMITTED => self.echo(&api, id, self.payload()).await,
            REGION => self.use_region(&link.to, &api, id).await,
            UNREAD => {
                api.send(id, 0, "unread").await?;
                api.flush(id).await
            }
            FORCED => {
                let (sent, closed) =
                    tokio::join!(api.send(id, 0, self.payload()), api.close(id, true));
                drain(&api, id).await;
                closed.and(sent)
            }
            ABANDONED => api.close(id, true).await.map(drop),
            _ => panic!("{link}: connection {id} should have failed ({kind})"),
        };
        let is_as_meant = |status: &Status| {
            link.from.is_still(generation)
                && matches!(
                    (kind, &*error_reason(status)),
                    (REJECTED, "REJECTED") | (UNHEARD, "NOBODY_LISTENING") | (FORCED, "ABORTED")
                )
        };
        match self.with(link, &api, target, work).await {
            Err(status) if !is_as_meant(&status) => {
                self.tally.failure(&link.from, generation, &status)
            }
            _ => self.tally.count(kind),
        }
    }

    fn target(&self, link: &Link, port: u16) -> CreateConnectionRequest {
        CreateConnectionRequest {
            address: link.to.address(port),
            source_ip: link.from.ip.into(),
            transports: vec![self.plan.transport.into()],
            timeout: Some((self.plan.pause * 80).into()),
            request_id: self.new_name(),
            ..Default::default()
        }
    }

    /// Connects, does `work`, and closes.
    async fn with(
        &self,
        link: &Link,
        api: &Api,
        target: CreateConnectionRequest,
        work: impl AsyncFnOnce(&str) -> Result<(), Status>,
    ) -> Result<(), Status> {
        let generation = link.from.generation();
        let connected = api.connect(target).await;
        let is_attempt = |status| error_metadata(status, "connection_id").is_some();
        if link.from.is_still(generation) && connected.as_ref().err().is_none_or(is_attempt) {
            link.from.tally.count("dialled");
        }
        let id = connected?.id;
        let worked = work(&id).await;
        let closed = api.close(&id, false).await;
        worked.and(closed.and(api.discard(&id).await).map(drop))
    }

    /// Two messages, which must come back once each, whole and in order.
    async fn echo(&self, api: &Api, id: &str, first: Bytes) -> Result<(), Status> {
        let sent = [(1, first), (2, self.payload())];
        let exchange = async {
            for (tag, payload) in &sent {
                api.send(id, *tag, payload.clone()).await?;
            }
            for message in &sent {
                assert!(api.receive(id).await? == *message, "connection {id} gave a wrong echo");
                self.tally.count("echoes on connections");
            }
            Ok(())
        };
        let outcome = exchange.await;
        if outcome.is_err() {
            drain(api, id).await;
        }
        outcome
    }

    async fn use_region(&self, owner: &Node, api: &Api, id: &str) -> Result<(), Status> {
        let (owner, name, payload) = (owner.api(), self.new_name(), self.payload());
        owner.create_region(&name, payload.len() as u64 + 1, "cpu").await.unwrap();
        owner.grant(&name, Grantee::Listener("echo".into()), ALL_RIGHTS).await.unwrap();
        let access = async {
            api.put(id, &name, 1, payload.clone()).await?;
            api.flush(id).await?;
            let got = api.get(id, &name, 0, None).await?;
            assert!(got[1..] == payload, "region {name} was damaged");
            Ok(())
        };
        let outcome = access.await;
        owner.transfers().release_region(ReleaseRegionRequest { name }).await.unwrap();
        outcome
    }

    pub(super) async fn decide_requests(&self, node: &Node) {
        loop {
            let generation = node.generation();
            let Err(status) = self.watch_gate(node).await;
            assert!(!node.is_still(generation), "{}: {status:?}", node.name);
            sleep(self.plan.pause).await;
        }
    }

    async fn watch_gate(&self, node: &Node) -> Result<Infallible, Status> {
        let (generation, api) = (node.generation(), node.api());
        let request = WatchConnectionRequestsRequest { listener: "gate".into() };
        let mut changes = api.listeners().watch_connection_requests(request).await?.into_inner();
        loop {
            let item = changes.message().await?.ok_or(Status::unknown("the watch ended"))?;
            let Some(Change::Pending(request)) = item.change else { continue };
            let decided = match request.private_data == UNWELCOME {
                true => api.reject(&request.id, "as asked").await,
                false => api.accept(&request.id).await.map(drop),
            };
            if let Err(status) = decided {
                self.tally.failure(node, generation, &status);
            }
        }
    }
}

/// Takes what an ended connection holds, since a large message would keep its room for minutes.
async fn drain(api: &Api, id: &str) {
    let request =
        ReceiveRequest { connection_id: id.into(), timeout: millis(1000), ..Default::default() };
    while api.receive_with(request.clone()).await.is_ok() {}
}
