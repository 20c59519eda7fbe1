//! Starts the daemon, and stops it in order.

mod api;
pub(crate) mod check;
mod credentials;
pub(crate) mod features;
pub(crate) mod flags;
#[cfg(feature = "rdma")]
mod heap;
mod reload;
pub(crate) mod settings;

use std::time::Duration;

use anyhow::Context as _;
use futures_util::future::join_all;
use tokio::{
    sync::mpsc,
    time::{Instant, timeout, timeout_at},
};
use weft_base::{
    VERSION,
    access::Access,
    event_kinds,
    events::{Events, Severity, at},
    feature::{Context, Feature},
    grpc,
    health::Health,
    http,
    page::Page,
    process,
    reference::Reference,
    settings::{Publisher, Sources},
    store::{Store, Writers},
    systemd::{self, Inherited},
    telemetry::{self, Metrics, Tracer, logs::Log},
};

use self::{
    api::{SettingsApi, SettingsReason},
    features::Claimed,
    reload::Reloader,
    settings::Settings,
};
use crate::{
    dataplane,
    features::{
        connections::ConnectionEvent,
        ibacm::{self, AcmFiles},
    },
    schema::SCHEMA,
};

/// This is separate, so that history is saved even after a late drain.
///
/// Limit (The database): Time to save the history at shutdown, after `shutdown.timeout`.
/// Past it: The rest is not saved.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
/// The features' share of `FLUSH_TIMEOUT`. The rest is for the last events.
const FINISH_TIMEOUT: Duration = Duration::from_secs(4);

const DAEMON_REFERENCE: Reference = Reference {
    title: "The daemon",
    calls: SettingsApi::rules,
    reasons: SettingsReason::ALL,
    events: DaemonEvent::ALL,
    ..Reference::EMPTY
};

event_kinds! {
    enum DaemonEvent {
        /// weftd has started.
        Started = "daemon.started", Info;
        /// weftd has stopped. It is a warning if its drain was cut short.
        Stopped = "daemon.stopped", Info;
        /// A reload has ended. It is a warning if some changes need a restart.
        Reloaded = "settings.reloaded", Info;
        /// New TLS files or cluster keys are in use.
        CredentialsReloaded = "credentials.reloaded", Info;
        /// Such files have changed, and cannot be used.
        CredentialsReloadFailed = "credentials.reload_failed", Warning;
    }
}

/// Serves until SIGTERM or SIGINT. An error is a failure to start.
pub(crate) async fn run(
    sources: Sources,
    settings: Settings,
    acm_files: AcmFiles,
    mut inherited: Inherited,
    log: &Log,
) -> anyhow::Result<()> {
    let mut stop_signals = process::StopSignals::catch().context("cannot catch signals")?;
    let hangups = process::catch_hangups().context("cannot catch signals")?;
    let (publisher, metrics) = (Publisher::new(settings), Metrics::default());
    let (settings, live) = (publisher.get(), publisher.live());
    let (name, folder) = (&settings.name.value, &settings.state_dir.value);
    log.trace(live.part(|it| &it.telemetry), &metrics);
    for notice in sources.misspelt_variables::<Settings>() {
        tracing::warn!("{notice}");
    }
    process::raise_file_limit();

    // Take the lock and the sockets before changing anything, since another process may hold them.
    let _lock = process::lock_state_folder(folder)?;
    let sockets = grpc::Sockets::bind(&settings.access.grpc_listen.value, &mut inherited).await?;
    telemetry::process::export(&metrics);
    let health = Health::waiting_for("the database", dataplane::stalls);
    health.fail_on_panics();
    let (mut page, mut http_address) = (None, None);
    if let Some(address) = settings.access.http_listen.value {
        let unusable = || format!("cannot serve HTTP on {address} (see --http)");
        let listener = inherited.listen(address).await.with_context(unusable)?;
        page = settings.access.http_status_page.value.then(Page::default);
        http_address = Some(http::serve(listener, health.clone(), metrics.clone(), page.clone())?);
    }
    let acm_sockets = ibacm::Handover::take(&mut inherited, &settings.ibacm);
    inherited.require_all_served()?;

    let (tracer, span_exporter) = Tracer::start(live.part(|it| &it.telemetry), name, &metrics)?;
    let events = Events::new(&metrics)?;
    let store =
        Store::open(folder, &SCHEMA, live.part(|it| &it.store), events.clone(), &metrics).await?;
    let (writers, audit) = Writers::start(&store, &metrics)?;
    let (stopping, tasks) = Default::default();
    let context = Context { store, events, metrics, tracer, stopping, tasks };
    context.store.report_faults(&health, &context.stopping);
    #[cfg(feature = "rdma")]
    tokio::spawn(heap::release_when_quiet());

    health.wait_for("the services to start");
    let grpc_addresses = sockets.addresses();
    let started = format!(
        "weftd {VERSION} started as {name}, with gRPC on {} and HTTP {}",
        grpc_addresses.join(", "),
        http_address.map_or("off".into(), |address| format!("on {address}")),
    );
    let (filled, directory) = (acm_files.filled.clone(), ibacm::Directory::new(acm_files));
    let claimed = Claimed {
        grpc_addresses,
        http_address,
        has_page: page.is_some(),
        acm_sockets,
        names: directory.names.clone(),
    };
    let (mut features, acm) = features::start(&context, &live, &health, claimed).await?;
    for (part, answers) in take(&mut features, |it| &mut it.health) {
        health.add_check(part, answers);
    }
    context.events.record(DaemonEvent::Started, "", started.clone());
    let access =
        Access::start(live.part(|it| &it.access), name, audit, &context.events, &context.metrics)?;
    let (mut apis, (reloads, calls)) = (take(&mut features, |it| &mut it.api), mpsc::channel(1));
    apis.push(SettingsApi { settings: live.clone(), reloads }.into_api());
    let (server, routes) =
        grpc::Server::start(sockets, apis, access.clone(), health.clone(), &context).await?;
    if let Some(page) = page {
        page.attach(routes, take(&mut features, |it| &mut it.section), access);
    }
    health.set_ready();
    systemd::ready(&started).await;
    tokio::spawn(systemd::feed_watchdog(health.clone()));
    credentials::follow_files(&publisher, &context.events);
    let (applied, events) = (take(&mut features, |it| &mut it.reloaded), context.events.clone());
    let reloader = Reloader { sources, publisher, directory, filled, applied, events };
    tokio::spawn(reloader.run(hangups, calls));

    let signal = stop_signals.next().await;
    health.set_stopping();
    systemd::stopping(signal).await;
    server.announce_stop();
    acm.stop().await;
    context.stopping.cancel();
    let drain = async {
        tokio::join!(server.drained(), join_all(take(&mut features, |it| &mut it.drain)));
        context.tasks.close();
        context.tasks.wait().await;
    };
    let (severity, how) = tokio::select! {
        drained = timeout(live.get().shutdown_timeout.value, drain) => match drained {
            Ok(()) => (Severity::Info, ""),
            Err(_) => (Severity::Warning, ", cutting off what shutdown.timeout left unfinished"),
        },
        _ = stop_signals.next() => (Severity::Warning, ", cutting the drain short on a second signal"),
    };

    // Finishing emits the last connections' spans, so the exporter stops after it.
    let deadline = Instant::now() + FLUSH_TIMEOUT;
    if timeout(FINISH_TIMEOUT, join_all(take(&mut features, |it| &mut it.finish))).await.is_err() {
        let message = "the last connections to end could not be stored in time";
        context.events.record(ConnectionEvent::HistoryDropped, "", message);
    }
    let save = async {
        let message = format!("weftd stopped on {signal}{how}");
        context.events.record(at(severity, DaemonEvent::Stopped), "", message);
        writers.finish().await;
        context.store.close().await;
    };
    let (saved, ()) = tokio::join!(timeout_at(deadline, save), span_exporter.finish());
    if saved.is_err() {
        tracing::warn!("the database did not close in time; the latest history may be missing");
    }
    Ok(())
}

/// Takes one part from every feature that has it.
fn take<T>(features: &mut [Feature], part: fn(&mut Feature) -> &mut Option<T>) -> Vec<T> {
    features.iter_mut().filter_map(|feature| part(feature).take()).collect()
}
