//! Who may read the status page: callers with `view`, identified as for gRPC.

use std::{net::IpAddr, sync::Arc};

use http::{HeaderMap, StatusCode, header::HOST, uri::Authority};
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;
use weft_host::sockets::Ends;

use super::{
    Access, Caller, Permission, Settings,
    accounts::Credentials,
    identify::{self, ends_of},
};

/// The audit's name for a page request.
const CALL: &str = "StatusPage";

/// The other end of an HTTP connection.
#[derive(Clone)]
pub struct HttpClient(Origin);

#[derive(Clone)]
enum Origin {
    /// The user is looked up only for the page, so that scrapes and probes do not wait.
    Plain(Ends),
    Tls(Arc<Caller>),
}

impl HttpClient {
    pub fn plain(socket: &TcpStream) -> Option<Self> {
        ends_of(socket).map(|ends| Self(Origin::Plain(ends)))
    }
}

impl Access {
    /// Mutual TLS with gRPC's files. `None` if there are none, or the handshake fails.
    pub async fn secure_http(
        &self,
        socket: TcpStream,
    ) -> Option<(TlsStream<TcpStream>, HttpClient)> {
        let tls = self.tls()?;
        let (secured, caller) = identify::shake_hands(socket, &tls, &tls.for_http, self).await?;
        Some((secured, HttpClient(Origin::Tls(Arc::new(caller)))))
    }

    /// A refusal says what would let the client in.
    pub async fn admit_to_page(
        &self,
        client: &HttpClient,
        headers: &HeaderMap,
    ) -> Result<(), (StatusCode, String)> {
        let caller = match &client.0 {
            // The client has checked the name that it used against this node's certificate.
            Origin::Tls(caller) => caller.clone(),
            Origin::Plain(ends) => Arc::new(self.identify(*ends, headers).await?),
        };
        self.check(&caller, Permission::View).map_err(|denial| {
            self.count_denial(Permission::View);
            self.audit.deny(caller.audited(), CALL, &denial);
            let remedy = match *caller {
                Caller::Unknown(_) => String::new(),
                Caller::Insecure(_) => "; access.insecure_remote leaves it out".into(),
                _ => format!("; the page needs {:?} in access.view", caller.name()),
            };
            (StatusCode::FORBIDDEN, format!("{}{remedy}", denial.message()))
        })
    }

    async fn identify(
        &self,
        ends: Ends,
        headers: &HeaderMap,
    ) -> Result<Caller, (StatusCode, String)> {
        let settings = self.settings.get();
        if ends.is_exposed() && !settings.http_allow_insecure_remote.value {
            self.count_denial(Permission::View);
            let why = "beyond loopback, the status page needs https:// and a client certificate \
                       (see grpc.tls.*), or http.allow_insecure_remote = true";
            return Err((StatusCode::FORBIDDEN, why.into()));
        }
        let mut hosts = headers.get_all(HOST).iter();
        if !hosts
            .all(|host| is_own_host(host.as_bytes(), ends.is_exposed(), &self.node_name, &settings))
        {
            let why = "the Host header does not name this node; use its address, or add the name \
                       to http.host_names";
            return Err((StatusCode::MISDIRECTED_REQUEST, why.into()));
        }
        if ends.is_exposed() {
            return Ok(Caller::Insecure(ends.client));
        }
        let Some(uid) = self.accounts.kernel.run(move || ends.client_uid()).await.flatten() else {
            return Ok(Caller::Unknown(ends.client));
        };
        let mut user = self.accounts.user(Credentials { uid, gid: None, pid: None });
        self.accounts.look_up(&mut user).await;
        Ok(Caller::Local(user))
    }
}

/// Guards against DNS rebinding, by which a web site reads the page through a permitted user's browser.
/// Beyond loopback any IP address is accepted, since NAT may have changed it.
fn is_own_host(header: &[u8], is_exposed: bool, node_name: &str, settings: &Settings) -> bool {
    let Ok(authority) = Authority::try_from(header) else { return false };
    let host = authority.host().trim_matches(['[', ']']).trim_end_matches('.');
    let is_local = |ip: IpAddr| ip.to_canonical().is_loopback() || ip.is_unspecified();
    let listed = settings.http_host_names.value.iter().map(String::as_str);
    let mut names = ["localhost", node_name].into_iter().chain(listed);
    host.parse().is_ok_and(|ip| is_exposed || is_local(ip))
        || names.any(|name| name.eq_ignore_ascii_case(host))
}
