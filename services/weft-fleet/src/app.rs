//! Starts the service, and stops it in order.

use std::{
    future::ready,
    time::{Duration, SystemTime},
};

use anyhow::Context as _;
use nix::unistd::gethostname;
use tokio::{signal::unix::Signal, sync::watch, task::spawn_blocking, time::timeout};
use weft_base::{
    VERSION,
    access::Access,
    events::Events,
    feature::Context,
    grpc,
    health::Health,
    http,
    page::{Page, section},
    process,
    settings::{Applies, Group, Publisher, Sources},
    store::{Store, Writers},
    systemd::{self, Inherited},
    telemetry::{self, Metrics, Tracer, logs::Log},
    text,
    time::timestamp,
};
use weft_proto::v1::Node;

use crate::{
    api::Incidents,
    discovery,
    kubernetes::Cluster,
    metrics, page,
    settings::Settings,
    table::{SCHEMA, Table},
    watch::Watcher,
};

const STOP_TIMEOUT: Duration = Duration::from_secs(5);
/// A round that finds 65,536 nodes dead takes nine minutes.
const STUCK_AFTER: Duration = Duration::from_mins(15);

/// Serves until SIGTERM or SIGINT. An error is a failure to start.
pub(crate) async fn run(sources: Sources, settings: Settings, log: &Log) -> anyhow::Result<()> {
    let mut stop_signals = process::StopSignals::catch().context("cannot catch signals")?;
    let hangups = process::catch_hangups().context("cannot catch signals")?;
    let (publisher, metrics) = (Publisher::new(settings), Metrics::default());
    let (settings, live) = (publisher.get(), publisher.live());
    let (name, folder) = (gethostname()?.to_string_lossy().into_owned(), &settings.state_dir.value);
    log.trace(live.part(|it| &it.telemetry), &metrics);
    process::raise_file_limit();

    let (_lock, mut inherited) = (process::lock_state_folder(folder)?, Inherited::default());
    let sockets = grpc::Sockets::bind(&settings.access.grpc_listen.value, &mut inherited).await?;
    telemetry::process::export(&metrics);
    let health = Health::waiting_for("the database", Default::default);
    health.fail_on_panics();
    let (page, mut http_address) = (Page::default(), "off".to_owned());
    if let Some(address) = settings.access.http_listen.value {
        let unusable = || format!("cannot serve HTTP on {address} (see --http)");
        let listener = inherited.listen(address).await.with_context(unusable)?;
        let page = settings.access.http_status_page.value.then(|| page.clone());
        http_address =
            format!("on {}", http::serve(listener, health.clone(), metrics.clone(), page)?);
    }

    let (tracer, span_exporter) = Tracer::start(live.part(|it| &it.telemetry), &name, &metrics)?;
    let events = Events::new(&metrics)?;
    let store =
        Store::open(folder, &SCHEMA, live.part(|it| &it.store), events.clone(), &metrics).await?;
    let (writers, audit) = Writers::start(&store, &metrics)?;
    let (stopping, tasks) = Default::default();
    let context = Context { store, events, metrics, tracer, stopping, tasks };
    context.store.report_faults(&health, &context.stopping);
    context.store.expect_writes("incidents");
    let table = Table(context.store.clone());
    let watcher = Watcher::load(table.clone()).await?;
    let state = || watcher.state.clone();
    let (for_metrics, for_health, for_page) = (state(), state(), state());
    context.metrics.add_reading(move |snapshot| metrics::read(&for_metrics.lock(), snapshot));
    health.add_check("the watcher", move || {
        ready(for_health.lock().round_end.elapsed() < STUCK_AFTER)
    });

    let grpc_addresses = sockets.addresses().join(", ");
    let access =
        Access::start(live.part(|it| &it.access), &name, audit, &context.events, &context.metrics)?;
    let api = Incidents { table, state: state() }.into_api();
    let (server, routes) =
        grpc::Server::start(sockets, vec![api], access.clone(), health.clone(), &context).await?;
    let (version, start_time) = (VERSION.into(), Some(timestamp(SystemTime::now())));
    let sections = Vec::from_iter(section(move |reader| page::read(reader, for_page.clone())));
    page.attach_as(Node { name, version, start_time, ..Node::default() }, routes, sections, access);

    let mut cluster = None;
    if let Some(service) = settings.kubernetes_service.value.clone() {
        let cluster = cluster.insert(Cluster::connect(service).await?).clone();
        let (lease, taint) = (settings.kubernetes_lease.value, settings.kubernetes_taint.value);
        tokio::spawn(cluster.follow(lease, taint, state(), health.clone()));
    }
    let (directory, nodes) = watch::channel(Default::default());
    tokio::spawn(discovery::follow(live.clone(), cluster, directory, health.clone()));
    tokio::spawn(reload(sources, publisher, hangups));
    tokio::spawn(systemd::feed_watchdog(health.clone()));
    let started = format!(
        "weft-fleet {VERSION} started, with gRPC on {grpc_addresses} and HTTP {http_address}"
    );
    tracing::info!("{started}");
    health.set_ready();
    systemd::ready(&started).await;

    // The rounds run on this thread, so that a long diagnosis holds up no call.
    let signal = tokio::select! {
        signal = stop_signals.next() => signal,
        never = watcher.run(live, nodes) => match never {},
    };
    health.set_stopping();
    systemd::stopping(signal).await;
    server.announce_stop();
    context.stopping.cancel();
    let _ = timeout(STOP_TIMEOUT, server.drained()).await;
    let close = async {
        writers.finish().await;
        context.store.close().await;
    };
    let _ = tokio::join!(timeout(STOP_TIMEOUT, close), span_exporter.finish());
    Ok(())
}

async fn reload(sources: Sources, publisher: Publisher<Settings>, mut hangups: Signal) {
    while hangups.recv().await.is_some() {
        let (sources, mut running) = (sources.clone(), Settings::clone(&publisher.get()));
        let Ok(loaded) = spawn_blocking(move || Settings::load(&sources)).await else { continue };
        match loaded.and_then(|new| new.access.refuse_tls_change(&running.access).map(|()| new)) {
            Ok(new) => {
                for (key, _) in running.adopt(new).iter().filter(|it| it.1 == Applies::OnRestart) {
                    tracing::warn!("the new {key} needs a restart");
                }
                publisher.publish(running);
                tracing::info!("the settings were reloaded");
            }
            Err(error) => {
                tracing::warn!("the settings stay as they are: {}", text::line(&error.to_string()));
            }
        }
    }
}
