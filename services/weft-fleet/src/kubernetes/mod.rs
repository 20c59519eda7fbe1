//! Finds the nodes through Kubernetes, and shows their marks there.

mod lease;
mod nodes;

use std::time::{Duration, Instant};

use anyhow::anyhow;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{Api, Client, api::ListParams};
use tokio::time::{sleep, timeout};
use weft_base::{health::Health, text};
use weft_client::targets::Target;

pub(crate) use self::nodes::Taint;
use self::{lease::Election, nodes::Nodes};
use crate::{discovery::target, watch::Shared};

const READ_TIMEOUT: Duration = Duration::from_mins(1);
/// How soon a Node that was deleted, or changed by hand, is noticed.
const REREAD: Duration = Duration::from_mins(10);
const WARNING: &str = "kubernetes";

#[derive(Clone)]
pub(crate) struct Cluster {
    client: Client,
    /// The headless Service of weftd's pods, in the client's own namespace.
    service: String,
}

impl Cluster {
    /// It takes `KUBECONFIG`, or else the pod's service account.
    pub(crate) async fn connect(service: String) -> anyhow::Result<Self> {
        // Its text already has its causes.
        let client =
            Client::try_default().await.map_err(|it| anyhow!("cannot use Kubernetes: {it}"))?;
        Ok(Self { client, service })
    }

    /// Every pod of the Service, ready or not. Its slices are far smaller than a list of the pods.
    pub(crate) async fn targets(&self) -> anyhow::Result<Vec<Target>> {
        let api = Api::<EndpointSlice>::default_namespaced(self.client.clone());
        let own =
            ListParams::default().labels(&format!("kubernetes.io/service-name={}", self.service));
        let mut slices = timeout(READ_TIMEOUT, api.list(&own)).await??.items;
        // With both kinds of address, each pod is in two slices.
        let kind = slices.iter().map(|it| it.address_type.clone()).min();
        slices.retain(|it| Some(&it.address_type) == kind.as_ref());
        let of_slice = |slice: EndpointSlice| {
            let grpc = slice.ports?.into_iter().find(|it| it.name.as_deref() == Some("grpc"))?;
            let port = u16::try_from(grpc.port?).ok()?;
            let addresses =
                slice.endpoints.into_iter().filter_map(|it| it.addresses.into_iter().next());
            Some(addresses.map(move |address| target(address, port)))
        };
        Ok(slices.into_iter().filter_map(of_slice).flatten().collect())
    }

    /// While this replica leads, it keeps the Nodes in step with the policy's marks.
    pub(crate) async fn follow(self, lease: Duration, taint: Taint, state: Shared, health: Health) {
        let election = Election::new(self.client.clone(), format!("{}-fleet", self.service), lease);
        let nodes = Nodes::new(self.client, taint);
        let mut writer = Writer { election, nodes, state, is_leader: false, read_at: None };
        loop {
            match writer.step(lease).await {
                Ok(()) => health.end_warning(WARNING),
                Err(error) => {
                    let problem =
                        text::line(&format!("cannot keep the marks in Kubernetes: {error}"));
                    tracing::warn!("{problem}");
                    health.warn(WARNING, problem);
                    // A write that failed may still have been made.
                    (writer.is_leader, writer.read_at) = (false, None);
                    sleep(lease / 2).await;
                }
            }
            sleep(lease / 6).await;
        }
    }
}

struct Writer {
    election: Election,
    nodes: Nodes,
    state: Shared,
    is_leader: bool,
    /// When the Nodes were last read, unless another replica may have written since.
    read_at: Option<Instant>,
}

impl Writer {
    async fn step(&mut self, lease: Duration) -> anyhow::Result<()> {
        if self.is_leader && self.read_at.is_none_or(|time| time.elapsed() > REREAD) {
            let marks = timeout(READ_TIMEOUT, self.nodes.read()).await??;
            self.state.lock().policy.restore(marks);
            self.read_at = Some(Instant::now());
        }
        // The writes end well before the lease that was renewed for them.
        timeout(lease / 2, async {
            let term = self.election.renew().await?;
            self.is_leader = term.is_some();
            self.read_at = self.read_at.filter(|_| term == Some(lease::Term::Kept));
            if self.read_at.is_some() {
                let marks = self.state.lock().policy.marks().clone();
                self.nodes.write(&marks).await?;
            }
            Ok(())
        })
        .await?
    }
}
