//! Who is calling, and what they may do. See docs/security.md.

mod accounts;
mod addresses;
pub(crate) mod budget;
pub mod caller;
pub(crate) mod client;
mod grants;
pub(crate) mod identify;
mod limits;
mod page;
mod permission;
mod settings;
mod tls;
mod tls_files;

use std::{
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use parking_lot::Mutex;
use prometheus::IntCounterVec;
use strum::VariantNames;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::timeout,
};

use self::{
    accounts::Accounts,
    client::Client,
    limits::{CallerLimits, CallerPermit},
    tls::{HandshakeFailure, Tls},
};
use crate::{
    audit::Audit,
    connection_limit::ConnectionLimit,
    error::{ApiError, failure},
    event_kinds,
    events::Events,
    metrics, reasons,
    settings::Live,
    telemetry::{Metrics, metrics::Snapshot},
};

pub(crate) use self::{addresses::GrpcAddress, page::HttpClient};
pub use self::{caller::Caller, permission::Permission, settings::Settings};

/// How soon an open call notices that an issuer has expired, or that the clock was set.
const RECHECK_INTERVAL: Duration = Duration::from_secs(60);
/// Limits the connections of all unauthorised callers together, since one user can have many uids.
///
/// Limit (gRPC connections): Connections of all callers that have no permission (or a quarter of
/// the open-file limit, if lower).
/// Past it: The oldest is closed.
const MAX_UNAUTHORISED: usize = 64;

reasons! {
    pub(crate) enum AccessReason {
        /// The caller has not been [granted](../security.md#permissions) that permission.
        NotPermitted = "NOT_PERMITTED", PermissionDenied;
        /// The caller's certificate has expired or lost its authority since it connected, or the
        /// kernel does not know its socket on loopback. weftd closes the connection.
        NotAuthenticated = "NOT_AUTHENTICATED", Unauthenticated;
        /// The caller, or all callers together, have [too many
        /// connections](limits.md#grpc-connections). weftd closes this one.
        TooManyClients = "TOO_MANY_CLIENTS", ResourceExhausted;
    }
}

event_kinds! {
    pub(crate) enum AccessEvent {
        /// gRPC or the status page is served beyond loopback without TLS.
        InsecureRemote = "access.insecure_remote", Warning;
        /// A grant names a user or a group that the node does not know.
        UnknownName = "access.unknown_name", Warning;
        /// Users who have a grant cannot reach the unix socket.
        SocketMode = "access.socket_mode", Warning;
    }
}

metrics! {
    /// Calls that were refused or cut off, by the permission that they need.
    ACCESS_DENIED: counter "weft_access_denied_total" [permission];
    /// Failed handshakes: `no_certificate`, `expired`, `untrusted`, `protocol` (such as no TLS),
    /// `abandoned` by the client, `timed_out`, or `displaced` by newer ones.
    TLS_HANDSHAKES_FAILED: counter "weft_tls_handshakes_failed_total" [cause];
    /// When the `server` certificate, and the last `client_ca`, expire.
    TLS_CERTIFICATE_EXPIRY_TIMESTAMP_SECONDS: gauge "weft_tls_certificate_expiry_timestamp_seconds" [certificate];
}

/// Checks callers against the current settings.
pub struct Access {
    pub(crate) settings: Live<Settings>,
    node_name: String,
    tls: Mutex<BuiltTls>,
    accounts: Accounts,
    caller_limits: CallerLimits,
    unauthorised: ConnectionLimit,
    pub(crate) audit: Audit,
    denials: IntCounterVec,
    failed_handshakes: IntCounterVec,
}

struct BuiltTls {
    from: Arc<Settings>,
    tls: Option<Arc<Tls>>,
}

impl Access {
    pub fn start(
        settings: Live<Settings>,
        node_name: &str,
        audit: Audit,
        events: &Events,
        metrics: &Metrics,
    ) -> anyhow::Result<Arc<Self>> {
        let (from, causes) = (settings.get(), HandshakeFailure::VARIANTS.iter().map(|&it| [it]));
        let access = Arc::new(Self {
            settings: settings.clone(),
            node_name: node_name.into(),
            tls: Mutex::new(BuiltTls { tls: from.tls()?.map(Arc::new), from }),
            accounts: Accounts::new(),
            caller_limits: CallerLimits::new(),
            unauthorised: ConnectionLimit::new(MAX_UNAUTHORISED),
            audit,
            denials: metrics.counters(ACCESS_DENIED, Permission::ALL.map(|it| [it.name()]))?,
            failed_handshakes: metrics.counters(TLS_HANDSHAKES_FAILED, causes)?,
        });
        if access.tls().is_some() {
            let access = access.clone();
            metrics.add_source("tls", move || std::future::ready(access.expiry_metrics()));
        }
        tokio::spawn(warn_of_settings(settings, events.clone()));
        Ok(access)
    }

    /// `None` if TLS is off. Only a restart turns it on or off.
    fn tls(&self) -> Option<Arc<Tls>> {
        let mut built = self.tls.lock();
        let settings = self.settings.get();
        if !Arc::ptr_eq(&built.from, &settings) {
            if let Ok(Some(tls)) = settings.tls() {
                built.tls = Some(Arc::new(tls));
            }
            built.from = settings;
        }
        built.tls.clone()
    }

    fn receive(&self, io: impl AsyncRead + AsyncWrite + Send + 'static, caller: Caller) -> Client {
        let permit = self.caller_limits.take(&caller);
        self.new_client(io, caller, permit)
    }

    /// A caller without a permit counts as unauthorised, and stays connected to get its error.
    fn new_client(
        &self,
        io: impl AsyncRead + AsyncWrite + Send + 'static,
        caller: Caller,
        permit: Option<Arc<CallerPermit>>,
    ) -> Client {
        let settings = self.settings.get();
        let is_unauthorised =
            permit.is_none() || !Permission::ALL.into_iter().any(|it| caller.has(it, &settings));
        Client::new(io, caller, permit, is_unauthorised.then(|| self.unauthorised.acquire()))
    }

    pub(crate) fn check(&self, caller: &Caller, permission: Permission) -> Result<(), ApiError> {
        let doubt = match caller {
            Caller::Certified(client) => self.tls().and_then(|tls| client.verify(&tls).err()),
            Caller::Unknown(_) => Some("weftd cannot tell whose connection this is".into()),
            Caller::Local(_) | Caller::Insecure(_) => None,
        };
        let (reason, message) = match doubt {
            Some(why) => (AccessReason::NotAuthenticated, format!("{caller}: {why}")),
            None if caller.has(permission, &self.settings.get()) => return Ok(()),
            None => {
                let message = format!("{caller} lacks the permission {permission}");
                (AccessReason::NotPermitted, message)
            }
        };
        let metadata = [("caller", &*caller.name()), ("permission", permission.name())];
        Err(failure(reason, message, &metadata))
    }

    /// Waits until [`Self::check`] would fail.
    pub(crate) async fn revoked(&self, caller: &Caller, permission: Permission) -> ApiError {
        let mut live = self.settings.clone();
        loop {
            live.latest();
            if let Err(denial) = self.check(caller, permission) {
                return denial;
            }
            let left = caller.expiry().map_or(Duration::MAX, |expiry| {
                expiry.duration_since(SystemTime::now()).unwrap_or_default()
            });
            let _ = timeout(left.min(RECHECK_INTERVAL), live.reloaded()).await;
        }
    }

    pub(crate) fn count_denial(&self, permission: Permission) {
        self.denials.with_label_values(&[permission.name()]).inc();
    }

    fn count_failed_handshake(&self, failure: HandshakeFailure) {
        self.failed_handshakes.with_label_values(&[<&str>::from(failure)]).inc();
    }

    fn expiry_metrics(&self) -> Option<Snapshot> {
        let mut snapshot = Snapshot::default();
        for lifetime in &self.tls()?.lifetimes {
            let end = lifetime.end.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
            snapshot.add(TLS_CERTIFICATE_EXPIRY_TIMESTAMP_SECONDS, [lifetime.role], end);
        }
        Some(snapshot)
    }
}

async fn warn_of_settings(mut live: Live<Settings>, events: Events) {
    loop {
        let settings = live.latest();
        if let Some(message) = settings.describe_exposure() {
            events.record(AccessEvent::InsecureRemote, "", message);
        }
        for unknown in settings.unknown_grantees() {
            events.record(AccessEvent::UnknownName, "", unknown.to_string());
        }
        live.reloaded().await;
    }
}
