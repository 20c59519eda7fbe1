//! The only file that knows every feature.

use std::{net::SocketAddr, sync::Arc, time::SystemTime};

use weft::{PortName, acm::Names};
use weft_base::{
    feature::{Context, Feature, hook},
    health::Health,
    reference::Reference,
    settings::Live,
};
use weft_host::sysfs::Sysfs;

use super::{
    DAEMON_REFERENCE,
    settings::{Settings, doctor_setup},
};
use crate::{
    dataplane::{self, Dataplane, payload::Uploads},
    features::{
        bench,
        connections::{self, Connections},
        diagnose::{self, Diagnoser},
        doctor::{self, Doctor},
        ibacm, jobs, listeners, mesh,
        messaging::{self, Messaging},
        node::{self, NodeApi},
        paths::{self, Paths},
        ports::{self, Ports},
        transfers,
    },
};

pub(crate) const REFERENCE: &[Reference] = &[
    DAEMON_REFERENCE,
    node::REFERENCE,
    doctor::REFERENCE,
    doctor::LINKS_REFERENCE,
    ports::REFERENCE,
    jobs::REFERENCE,
    dataplane::REFERENCE,
    listeners::REFERENCE,
    connections::REFERENCE,
    transfers::REFERENCE,
    messaging::REFERENCE,
    mesh::REFERENCE,
    diagnose::REFERENCE,
    bench::REFERENCE,
    paths::REFERENCE,
    ibacm::REFERENCE,
];

/// What the daemon has claimed or read before the features start.
pub(super) struct Claimed {
    pub(super) grpc_addresses: Vec<String>,
    pub(super) http_address: Option<SocketAddr>,
    pub(super) has_page: bool,
    pub(super) acm_sockets: ibacm::Handover,
    pub(super) names: Names,
}

/// Returns the features in status page order, and ibacm's server, which stops before them.
pub(super) async fn start(
    context: &Context,
    live: &Live<Settings>,
    health: &Health,
    claimed: Claimed,
) -> anyhow::Result<(Vec<Feature>, ibacm::Acm)> {
    let Claimed { grpc_addresses, http_address, has_page, acm_sockets, names } = claimed;
    let (settings, uploads) = (live.get(), Uploads::new());
    let sysfs = Sysfs(settings.sysfs.value.clone());

    let (sa, paths_feature) =
        Paths::start(context, live.part(|it| &it.paths), names.clone(), has_page).await?;
    // After the SA: ibsim's preload library fails if a scrape and the SA initialise it at once.
    let (ports, ports_feature) = Ports::start(&context.metrics, sysfs.clone());
    let acm =
        ibacm::Acm::start(context, live.part(|it| &it.ibacm), &sa, names, acm_sockets).await?;
    let (dataplane, dataplane_feature) =
        Dataplane::start(context, live.part(|it| &it.dataplane), sa.clone())?;
    let (name, own) = (&settings.name.value, live.part(|it| &it.messaging));
    let (messaging, messaging_feature) =
        Messaging::start(context, own, name, dataplane.clone(), uploads.clone()).await?;
    let setup = doctor_setup(live);

    let history = Arc::new(setup.clone());
    let parts = diagnose::Parts {
        dataplane: dataplane.clone(),
        messaging: messaging.clone(),
        sa: sa.clone(),
        sysfs: sysfs.clone(),
        history: history.clone(),
    };
    let (diagnoser, diagnose_feature) = Diagnoser::start(context, parts)?;
    let own = live.part(|it| &it.connections);
    let (connections, connections_feature) =
        Connections::start(context, own, dataplane.clone(), sysfs, diagnoser.clone()).await?;
    let mut features = vec![
        doctor::page::feature(),
        dataplane_feature,
        jobs::start(context, live.part(|it| &it.jobs), name, Sysfs::default(), diagnoser.clone())
            .await?,
        ports_feature,
        connections_feature,
        listeners::start(context, live.part(|it| &it.listeners), &connections).await,
        paths_feature,
        mesh::start(
            context,
            live.part(|it| &it.mesh),
            messaging.clone(),
            sa.clone(),
            history,
            diagnoser.clone(),
        ),
        messaging_feature,
        diagnose_feature,
        transfers::start(context.events.clone(), connections.clone(), uploads),
        bench::start(context.stopping.clone(), connections, messaging.clone(), diagnoser),
    ];

    let checks = features.iter_mut().filter_map(|feature| feature.doctor.take()).collect();
    setup.history.start(context).await?;
    setup.add_metrics(&context.metrics);
    features.push(follow_ignored(live, &sa, &setup));
    let doctor = Doctor::new(setup, sa, context.store.clone(), health.clone(), checks);
    let (context, start_time) = (context.clone(), SystemTime::now());
    let node = NodeApi {
        context,
        dataplane,
        messaging,
        ports,
        doctor,
        start_time,
        grpc_addresses,
        http_address,
    };
    features.push(Feature { api: Some(node.into_api()), ..Feature::default() });
    Ok((features, acm))
}

/// Applies `ports.ignore` at a reload. The other parts notice by themselves.
fn follow_ignored(live: &Live<Settings>, sa: &weft::sa::Sa, setup: &doctor::Setup) -> Feature {
    let parts = (live.part(|it| &it.ports), setup.sysfs.clone(), sa.clone(), setup.history.clone());
    let reloaded = hook(&parts, |(settings, sysfs, sa, history)| async move {
        settings.get().apply(sysfs);
        sa.rescan();
        history.forget_ignored();
    });
    Feature { reloaded: Some(reloaded), ..Feature::default() }
}

impl diagnose::PortHistory for doctor::Setup {
    fn has_worked(&self, port: &PortName) -> bool {
        self.history.has_worked(port)
    }

    fn missing(&self) -> Vec<String> {
        self.missing_ports()
    }
}
