//! Replaces ibacm: serves its socket, and applies its files.

mod fd_store;
mod files;
mod metrics;
mod routes;

use std::{
    future::ready,
    io::ErrorKind,
    ops::RangeInclusive,
    os::{fd::OwnedFd, unix::net::UnixListener},
    path::PathBuf,
    sync::{Arc, Weak},
    time::Duration,
};

use anyhow::{Context as _, anyhow};
use tokio::task::spawn_blocking;
use weft::{
    acm::{Config, Dismissal, Limits, Names, Server},
    sa::{Requester, Sa},
};
use weft_base::{
    event_kinds,
    events::{Events, Severity, at},
    feature::Context,
    reference::Reference,
    settings::{Entry, Live, parse},
    systemd::{self, Inherited},
    text::Escaped,
};

pub(crate) use self::{
    fd_store::STORED_NAME,
    files::{AcmFiles, read_routes},
};

pub(crate) const REFERENCE: Reference = Reference {
    title: "ibacm's socket",
    metrics: &[metrics::METRICS],
    events: AcmEvent::ALL,
    ..Reference::EMPTY
};

/// The `FileDescriptorName` of the unix socket that systemd passes.
const SOCKET_NAME: &str = "ibacm";
const ACM_TIMEOUT: RangeInclusive<Duration> = Duration::from_millis(10)..=Duration::from_hours(1);

weft_base::settings! {
    pub(crate) struct Settings {
        /// The unix socket on which to [replace ibacm](../migrating-from-ibacm.md).
        "acm.socket" => acm_socket: Option<PathBuf> = "off", parse::or_off(parse::path), OnRestart;
        /// Also serves ibacm's clients on this port of 127.0.0.1, and writes the port to
        /// `ibacm-tcp.port` beside the socket.
        "acm.tcp_port" => acm_tcp_port: Option<u16> = "off", parse::or_off(parse::integer(0..=u16::MAX)), OnRestart;
        /// Makes the links `ibacm.sock` and `ibacm.port`, through which librdmacm finds the server.
        "acm.links" => acm_links: bool = "true", parse::boolean, OnRestart;
        /// How many of ibacm's clients may be connected.
        /// Three quarters of the open-file limit applies if it is lower, and one user may have
        /// seven eighths of the clients. A further client is closed.
        "acm.max_clients" => acm_max_clients: usize = "16384", parse::integer(1..=1_048_576), OnReload;
        /// How long a request may wait for its answer, and an answer for its reader.
        "acm.timeout" => acm_timeout: Duration = "30s", parse::duration(ACM_TIMEOUT), OnReload;
        /// The path of `ibacm_opts.cfg`.
        "acm.options" => acm_options: Option<PathBuf> = "off", parse::or_off(parse::path), OnReload;
        /// The path of `ibacm_addr.cfg`: the names of this node's ports.
        "acm.addresses" => acm_addresses: Option<PathBuf> = "off", parse::or_off(parse::path), OnReload;
        /// Uses that file's IP addresses too.
        "acm.addresses_include_ips" => acm_addresses_include_ips: bool = "false", parse::boolean, OnReload;
        /// The path of `ibacm_hosts.data`: the GIDs of names and IP addresses, for `weftctl path`
        /// too.
        "acm.hosts" => acm_hosts: Option<PathBuf> = "off", parse::or_off(parse::path), OnReload;
        /// The path of `ibacm_route.data`: paths to preload into the cache.
        "acm.routes" => acm_routes: Option<PathBuf> = "off", parse::or_off(parse::path), OnReload;
    }
}

event_kinds! {
    enum AcmEvent {
        /// ibacm's socket is served.
        Started = "acm.started", Info;
        /// Its clients' connections were closed. It is only information if systemd has them.
        Stopped = "acm.stopped", Warning;
        /// A client's connection was closed.
        ClientDismissed = "acm.client_dismissed", Warning;
        /// Paths were loaded from the route file.
        Preloaded = "acm.preloaded", Info;
        /// The route file gave no paths.
        PreloadFailed = "acm.preload_failed", Warning;
    }
}

/// Sets `acm.socket` to systemd's socket, so that enabling the socket unit is enough.
pub(crate) fn inherited_socket(inherited: &Inherited) -> Option<Entry> {
    let path = inherited.path_of(SOCKET_NAME)?;
    Some(Entry::flag("systemd's socket", "acm.socket", path.to_str()?.into()))
}

/// Applies the hosts and address files, and logs each notice once.
pub(crate) struct Directory {
    pub(crate) names: Names,
    notices: Vec<String>,
}

impl Directory {
    pub(crate) fn new(files: AcmFiles) -> Self {
        let mut directory = Self { names: Names::default(), notices: Vec::new() };
        directory.replace(files);
        directory
    }

    /// Notices are not events: ibacm's sample file alone has more than their rate limit allows.
    pub(crate) fn replace(&mut self, files: AcmFiles) {
        self.names.replace(files.hosts, files.addresses);
        for notice in files.notices.iter().filter(|notice| !self.notices.contains(notice)) {
            tracing::info!("{}", Escaped(notice));
        }
        self.notices = files.notices;
    }
}

/// What systemd holds for the server.
pub(crate) struct Handover {
    listener: Option<UnixListener>,
    clients: Vec<OwnedFd>,
}

impl Handover {
    pub(crate) fn take(inherited: &mut Inherited, settings: &Settings) -> Self {
        let listener = settings.acm_socket.value.as_ref().and_then(|at| inherited.take_unix(at));
        Self { listener, clients: inherited.take_stored() }
    }
}

/// The server, if there is one. Dropping it removes the socket.
pub(crate) struct Acm {
    server: Option<Arc<Server>>,
    events: Events,
}

impl Acm {
    /// Serves the socket and preloads routes, each only if it is configured.
    pub(crate) async fn start(
        context: &Context,
        live: Live<Settings>,
        engines: &Sa,
        names: Names,
        Handover { listener, clients }: Handover,
    ) -> anyhow::Result<Self> {
        let (settings, has_inherited) = (live.get(), !clients.is_empty());
        let mut server = None;
        if let Some(socket) = &settings.acm_socket.value {
            let mut config = Config::new(socket);
            config.tcp_port = settings.acm_tcp_port.value;
            config.links = settings.acm_links.value;
            config.limits = limits(&settings);
            config.listener = listener;
            config.inherited = clients;
            let store = fd_store::FdStoreKeeper::open().context("cannot reach systemd's store")?;
            config.keeper = store.map(|store| Box::new(store) as _);
            let serving = serve(context, engines, names, config).await?;
            tokio::spawn(follow_settings(Arc::downgrade(&serving), live.clone()));
            server = Some(serving);
        } else if has_inherited && let Err(error) = fd_store::release().await {
            tracing::warn!("systemd still holds the connections of ibacm's clients: {error}");
        }
        routes::start(context, live, engines).await;
        Ok(Self { server, events: context.events.clone() })
    }

    /// Offers systemd every connection again, in case it has missed one. The SA's thread must still run.
    pub(crate) async fn stop(self) {
        let Some(server) = self.server else { return };
        let clients = server.close().await;
        let what = format!("the connections of ibacm's clients ({})", clients.len());
        let (severity, message) = match clients.len() {
            0 => return,
            _ if !systemd::is_listening() => (Severity::Warning, format!("closed {what}")),
            _ => match fd_store::keep(clients).await {
                Ok(()) => (Severity::Info, format!("offered {what} to systemd's store")),
                Err(error) => (Severity::Warning, format!("cannot give systemd {what}: {error}")),
            },
        };
        self.events.record(at(severity, AcmEvent::Stopped), "", message);
    }
}

async fn serve(
    context: &Context,
    engines: &Sa,
    names: Names,
    config: Config,
) -> anyhow::Result<Arc<Server>> {
    let mut message = format!("serving ibacm's clients on {}", config.socket.display());
    let inherited = config.inherited.len();
    let (engines, events) = (engines.clone(), context.events.clone());
    let on_dismissal = move |client, why| record_dismissal(&events, client, why);
    let started = spawn_blocking(move || Server::start(&engines, names, config, on_dismissal));
    let server = started.await?.map_err(|error| {
        let remedy = match error.kind() {
            ErrorKind::AddrInUse => "; if that is ibacm, stop ibacm.socket and ibacm.service first",
            _ => " (see --acm-socket)",
        };
        anyhow!("cannot serve ibacm's clients: {error}{remedy}")
    })?;
    let server = Arc::new(server);
    message.extend(server.tcp_port().map(|port| format!(" and 127.0.0.1:{port}")));
    message.extend((inherited > 0).then(|| format!(", with {inherited} from before the restart")));
    context.events.record(AcmEvent::Started, "", message);

    let source = Arc::downgrade(&server);
    let read = move || ready(source.upgrade().map(|server| metrics::read(&server.stats())));
    context.metrics.add_source("acm", read);

    Ok(server)
}

async fn follow_settings(server: Weak<Server>, mut live: Live<Settings>) {
    while let (settings, Some(server)) = (live.reloaded().await, server.upgrade()) {
        server.set_limits(limits(&settings));
    }
}

fn limits(settings: &Settings) -> Limits {
    let mut limits = Limits::default();
    limits.max_clients = settings.acm_max_clients.value;
    limits.timeout = settings.acm_timeout.value;
    limits
}

fn record_dismissal(events: &Events, client: Requester, why: Dismissal) {
    let client = match client {
        Requester::Process { uid, pid } => format!("process {pid} of user {uid}"),
        _ => "a TCP client".into(),
    };
    let message = format!("closed the ibacm connection of {client}: {why}");
    events.record(AcmEvent::ClientDismissed, "", message);
}
