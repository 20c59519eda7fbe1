//! Keeps the messenger probing the peers that the settings list.

mod convert;
mod doctor;
mod host;
mod metrics;
mod neighbours;
mod page;
mod peer_list;
mod routes;
mod sa;
pub(crate) mod settings;
mod watch;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::timeout;
use weft::{
    messaging::{MeshConfig, MeshStatus, RailName},
    sa::Sa,
};
use weft_base::{
    calls,
    error::{ApiError, failure},
    event_kinds,
    events::Events,
    feature::{Context, Feature, hook},
    page::section,
    reasons,
    reference::Reference,
    settings::Live,
    time::timestamp,
};
use weft_proto::v1;

use self::{
    convert::HostFacts, doctor::MeshFinding, peer_list::PeerList, routes::Routes, watch::Memory,
};
use crate::{
    dataplane::interface_changes::InterfaceChanges,
    features::{
        diagnose::{Diagnoser, PortHistory},
        messaging::Messaging,
    },
};

pub(crate) use self::settings::Settings;

pub(crate) const REFERENCE: Reference = Reference {
    title: "The probe mesh",
    calls: Mesh::rules,
    metrics: &[metrics::METRICS],
    reasons: MeshReason::ALL,
    events: MeshEvent::ALL,
    findings: &[MeshFinding::ALL],
};

reasons! {
    enum MeshReason {
        /// No setting lists the peers of the [probe mesh](../mesh.md).
        MeshOff = "MESH_OFF", FailedPrecondition;
    }
}

event_kinds! {
    enum MeshEvent {
        /// The list of the mesh's nodes has changed.
        PeersChanged = "mesh.peers_changed", Info;
        /// That list could not be read, so the last one stays.
        ListFailed = "mesh.list_failed", Warning;
        /// This node's [paths have gone bad](../mesh.md#events). The message begins with the diagnosis id.
        Trouble = "mesh.trouble", Warning;
        /// That trouble is over.
        Recovered = "mesh.recovered", Info;
    }
}

calls! {
    impl probe_service_server::{ProbeService, ProbeServiceServer} for Mesh;

    get_probe_results(v1::GetProbeResultsRequest) -> v1::GetProbeResultsResponse: View;
}

/// It is cheap to clone.
#[derive(Clone)]
struct Mesh {
    events: Events,
    settings: Live<Settings>,
    messaging: Messaging,
    sa: Sa,
    history: Arc<dyn PortHistory>,
    diagnoser: Diagnoser,
    /// Why the last refresh of the list failed.
    list_problem: Arc<Mutex<Option<String>>>,
    memory: Arc<Mutex<Memory>>,
    host_turn: Arc<tokio::sync::Mutex<()>>,
}

/// It does not wait for the list, which a name server can hold up.
pub(crate) fn start(
    context: &Context,
    settings: Live<Settings>,
    messaging: Messaging,
    sa: Sa,
    history: Arc<dyn PortHistory>,
    diagnoser: Diagnoser,
) -> Feature {
    let (events, (list_problem, memory, host_turn)) = (context.events.clone(), Default::default());
    let mesh = Mesh {
        events,
        settings,
        messaging,
        sa,
        history,
        diagnoser,
        list_problem,
        memory,
        host_turn,
    };
    if mesh.messaging.require().is_ok() {
        let source = mesh.clone();
        context.metrics.add_source("mesh", move || metrics::read(source.clone()));
        tokio::spawn(context.stopping.clone().run_until_cancelled_owned(mesh.clone().follow()));
        tokio::spawn(context.stopping.clone().run_until_cancelled_owned(mesh.clone().watch()));
    }
    Feature {
        doctor: Some(hook(&mesh, doctor::check)),
        api: Some(mesh.into_api()),
        section: section(page::read),
        ..Feature::default()
    }
}

impl Mesh {
    async fn get_probe_results(
        &self,
        _: v1::GetProbeResultsRequest,
    ) -> Result<v1::GetProbeResultsResponse, ApiError> {
        let settings = self.settings.get();
        if !settings.has_mesh() {
            let message = "the probe mesh is off, since no setting lists its peers";
            return Err(failure(MeshReason::MeshOff, message, &[]));
        }
        let results = match self.status().await? {
            Some(status) => self.results(&status).await?,
            None => Default::default(),
        };
        let (epoch, conflicts) =
            self.messaging.call(|it| (it.epoch(), it.name_conflicts())).await?;
        let shared = conflicts.iter().filter(|conflict| conflict.both_answer);
        Ok(v1::GetProbeResultsResponse {
            epoch,
            protocol_version: weft::messaging::VERSION.into(),
            shared_names: shared.map(|conflict| convert::shared_name(conflict)).collect(),
            node: self.messaging.name.to_string(),
            list_problem: self.list_problem.lock().clone().unwrap_or_default(),
            ..results
        })
    }

    async fn results(&self, status: &MeshStatus) -> Result<v1::GetProbeResultsResponse, ApiError> {
        let rails = status.report.rails.iter().map(|rail| rail.name.clone()).collect();
        let outages = self.outages(&status.report).await?;
        let read_routes = Routes::reader(&status.report);
        let addressing = move || {
            let links = weft_host::netlink::interfaces::all().unwrap_or_default();
            (host::with_arp_flux(rails, &links), read_routes(&links))
        };
        let (with_arp_flux, routes) = self.ask_host(addressing).await.unzip();
        let (history, diagnoser) = (self.history.clone(), self.diagnoser.clone());
        let window = status.report.window;
        let past = move || (history.missing(), diagnoser.losses(window));
        let (missing, losses) = self.ask_host(past).await.unzip();
        let host_unread = outages.is_none() || with_arp_flux.is_none() || missing.is_none();
        let host = HostFacts {
            outages: outages.unwrap_or_default(),
            with_arp_flux: with_arp_flux.unwrap_or_default(),
            routes: routes.unwrap_or_default(),
            problem_time: |rail: &RailName| self.memory.lock().problem_times.of(rail),
        };
        let mut results = convert::results(status, &host);
        let losses = losses.unwrap_or_default();
        for (rail, own) in results.rails.iter_mut().zip(&status.report.rails) {
            let memory = self.memory.lock();
            rail.sa_answers = memory.sa_answers(&status.report, &own.name);
            rail.link_loss_time = memory.link_losses.get(&own.name).copied().map(timestamp);
            let address_loss = memory.addresses.last_loss(&own.name, &losses.addresses);
            rail.address_loss_time = address_loss.map(timestamp);
            let drops = host.routes.interface(own).and_then(|it| losses.links.get(&it.name));
            rail.link_loss_count = drops.copied().unwrap_or(0);
        }
        for (path, own) in results.paths.iter_mut().zip(&status.report.paths) {
            path.silent_hardware_addresses = self.memory.lock().neighbours.of(own);
        }
        convert::add_missing(&mut results.rails, missing.unwrap_or_default());
        Ok(v1::GetProbeResultsResponse { host_unread, ..results })
    }

    async fn status(&self) -> Result<Option<MeshStatus>, ApiError> {
        self.messaging.run(async |messenger| Ok(messenger.mesh())).await
    }

    async fn follow(self) -> Result<(), ApiError> {
        let own = self.messaging.call(|messenger| messenger.address()).await?;
        let (mut changes, mut peer_list, mut listed) =
            (self.settings.clone(), PeerList::new(own.port(), own.ip().is_ipv4()), Vec::new());
        // Probes from an interface's old address, or of its old MTU, would look like a fault.
        let has_interfaces = !self.messaging.probe_interfaces().is_empty();
        let interfaces = has_interfaces.then(InterfaceChanges::open).and_then(Result::ok);
        loop {
            let settings = changes.latest();
            let problem = peer_list.refresh(&settings).await;
            let targets = peer_list.targets();
            let config =
                settings.has_mesh().then(|| config(&settings, MeshConfig::new(targets.clone())));
            let applied =
                self.messaging.run(async |messenger| Ok(messenger.set_mesh(config))).await?;
            if applied.is_ok() && targets != listed {
                let message =
                    format!("the mesh has {} nodes, and had {}", targets.len(), listed.len());
                self.events.record(MeshEvent::PeersChanged, "", message);
                listed = targets;
            }
            self.note(applied.err().map(|error| error.to_string()).or(problem));
            // A reload does not wait for the next refresh.
            let changed =
                async { interfaces.as_ref()?.next(Duration::from_millis(500)).await.ok() };
            tokio::select! {
                _ = timeout(settings.mesh_refresh.value, changes.reloaded()) => {}
                Some(()) = changed => {}
            }
        }
    }

    fn note(&self, problem: Option<String>) {
        let before = std::mem::replace(&mut *self.list_problem.lock(), problem.clone());
        if let Some(problem) = problem.filter(|problem| before.as_ref() != Some(problem)) {
            let message = format!("the mesh keeps the peers that it had: {problem}");
            self.events.record(MeshEvent::ListFailed, "", message);
        }
    }
}

fn config(settings: &Settings, mut config: MeshConfig) -> MeshConfig {
    config.fan_out = settings.mesh_fan_out.value;
    config.interval = settings.mesh_interval.value;
    config.timeout = settings.mesh_timeout.value;
    config.window = settings.mesh_window.value;
    config.groups.clone_from(&settings.mesh_rail_groups.value);
    config
}
