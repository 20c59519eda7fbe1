//! Stands in for ibacm: serves its socket, and keeps what its files say in force.

mod metrics;
mod routes;

use std::{future::ready, io::ErrorKind, sync::Arc};

use anyhow::anyhow;
use tokio::task::spawn_blocking;
use weft::{
    acm::{Config, Dismissal, Limits, Names, Server},
    sa::{Requester, Sa},
};

use crate::{
    config::{AcmFiles, Settings},
    daemon::Daemon,
    events::{Events, Severity},
    text::Escaped,
};

/// Puts the hosts and address files in force, and logs each notice once.
pub(crate) struct Directory {
    names: Names,
    notices: Vec<String>,
}

impl Directory {
    pub(crate) fn new(files: AcmFiles) -> Self {
        let mut directory = Self { names: Names::default(), notices: Vec::new() };
        directory.replace(files);
        directory
    }

    pub(crate) fn names(&self) -> Names {
        self.names.clone()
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

/// Serves the socket and preloads routes, each only if it is configured, until the daemon stops.
pub(crate) async fn start(daemon: &Daemon, engines: &Sa) -> anyhow::Result<()> {
    let settings = daemon.settings.borrow().clone();
    if let Some(socket) = &settings.acm_socket.value {
        let mut config = Config::new(socket);
        config.tcp_port = settings.acm_tcp_port.value;
        config.links = settings.acm_links.value;
        config.limits = limits(&settings);
        let server = Arc::new(bind(daemon, engines, config).await?);

        let tcp = server.tcp_port().map(|port| format!(" and 127.0.0.1:{port}"));
        let (socket, tcp) = (socket.display(), tcp.unwrap_or_default());
        let message = format!("serving ibacm's clients on {socket}{tcp}");
        daemon.events.record(Severity::Info, "acm.started", "", message);
        // The server's files are removed when it is dropped, so the metrics must not keep it.
        let source = Arc::downgrade(&server);
        let read = move || ready(source.upgrade().map(|server| metrics::read(&server.stats())));
        daemon.metrics.add_source("acm", read);
        daemon.tasks.spawn(maintain(server, daemon.clone()));
    }
    routes::start(daemon, engines).await;
    Ok(())
}

async fn bind(daemon: &Daemon, engines: &Sa, config: Config) -> anyhow::Result<Server> {
    let (engines, names, events) = (engines.clone(), daemon.names.clone(), daemon.events.clone());
    let on_dismissal = move |client, why| record_dismissal(&events, client, why);
    let started = spawn_blocking(move || Server::start(&engines, names, &config, on_dismissal));
    started.await?.map_err(|error| {
        let remedy = match error.kind() {
            ErrorKind::AddrInUse => "; if that is ibacm, stop ibacm.socket and ibacm.service first",
            _ => " (see --acm-socket)",
        };
        anyhow!("cannot serve ibacm's clients: {error}{remedy}")
    })
}

/// Follows SIGHUP, and drops the server when the daemon stops.
async fn maintain(server: Arc<Server>, mut daemon: Daemon) {
    loop {
        tokio::select! {
            () = daemon.stopping.cancelled() => return,
            Ok(()) = daemon.settings.changed() => {
                server.set_limits(limits(&daemon.settings.borrow_and_update()));
            }
        }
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
    events.record(Severity::Warning, "acm.client_dismissed", "", message);
}
