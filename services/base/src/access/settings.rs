//! The settings of listening addresses, TLS and grants.

use std::net::SocketAddr;

use nix::unistd::geteuid;
use weft_client::socket;

use super::{
    GrpcAddress, Permission, addresses,
    grants::{self, Grantee},
    tls_files::{self, PemFile},
};
use crate::settings::{ConfigError, Input, parse};

crate::settings! {
    pub struct Settings {
        /// Where to serve gRPC: a list of `unix:PATH` and addresses.
        "grpc.listen" => grpc_listen: Vec<GrpcAddress> = grpc_socket() => "see [Files](../configuration.md#files)", addresses::grpc_addresses, OnRestart;
        /// Allows gRPC beyond loopback [without TLS](../security.md#without-tls).
        "grpc.allow_insecure_remote" => grpc_allow_insecure_remote: bool = "false", parse::boolean, OnRestart;
        /// The daemon's PEM certificate chain, for [mutual TLS](../security.md#mutual-tls). Turning
        /// TLS on or off takes a restart.
        "grpc.tls.cert_file" => grpc_tls_cert_file: Option<PemFile> = "off", parse::or_off(tls_files::read), OnReload;
        /// Its private key.
        "grpc.tls.key_file" => grpc_tls_key_file: Option<PemFile> = "off", parse::or_off(tls_files::read), OnReload;
        /// The authorities that sign clients' certificates.
        "grpc.tls.client_ca_file" => grpc_tls_client_ca_file: Option<PemFile> = "off", parse::or_off(tls_files::read), OnReload;
        /// Who has the [permission](../security.md#permissions) `view`: a list of `user:NAME`,
        /// `uid:N`, `group:NAME`, `gid:N` and `cert:NAME`.
        "access.view" => access_view: Vec<Grantee> = Input::List(Vec::new()), grants::grantees, OnReload;
        /// Who has the permission `resolve`.
        "access.resolve" => access_resolve: Vec<Grantee> = Input::List(Vec::new()), grants::grantees, OnReload;
        /// Who has the permission `admit`.
        "access.admit" => access_admit: Vec<Grantee> = Input::List(Vec::new()), grants::grantees, OnReload;
        /// Who has the permission `data`.
        "access.data" => access_data: Vec<Grantee> = Input::List(Vec::new()), grants::grantees, OnReload;
        /// Who has the permission `admin`.
        "access.admin" => access_admin: Vec<Grantee> = Input::List(Vec::new()), grants::grantees, OnReload;
        /// The permissions of remote callers without TLS, such as `["view", "resolve"]` or `"all"`.
        "access.insecure_remote" => access_insecure_remote: Vec<Permission> = "view", grants::permissions, OnReload;
        /// Where to serve `/metrics`, `/healthz` and `/readyz`, or `"off"`.
        "http.listen" => http_listen: Option<SocketAddr> = "127.0.0.1:9460", parse::or_off(parse::address), OnRestart;
        /// Also serves the [status page](../status-page.md) there, to callers
        /// with `view`.
        "http.status_page" => http_status_page: bool = "true", parse::boolean, OnRestart;
        /// Serves the page beyond loopback [without TLS](../security.md#the-status-page).
        "http.allow_insecure_remote" => http_allow_insecure_remote: bool = "false", parse::boolean, OnReload;
        /// More names by which the page may be asked for without TLS, such as the node's full name.
        "http.host_names" => http_host_names: Vec<String> = Input::List(Vec::new()), addresses::host_names, OnReload;
    }
}

fn grpc_socket() -> Input {
    Input::List(vec![GrpcAddress::Unix(socket::default_path(geteuid().as_raw())).to_string()])
}

impl Settings {
    /// Refuses TLS files that cannot be used, and gRPC that anyone could call.
    pub fn check(&self) -> Result<(), ConfigError> {
        self.tls()?;
        match self.exposed_grpc() {
            Some(address) if !self.grpc_allow_insecure_remote.value => Err(ConfigError::new(
                "grpc.listen",
                format!(
                    "anyone who can reach {address} could call this daemon; set grpc.tls.*, use \
                     a unix socket or a loopback address, or set grpc.allow_insecure_remote = true"
                ),
            )),
            _ => Ok(()),
        }
    }

    /// An address beyond loopback that is served without TLS.
    pub(super) fn exposed_grpc(&self) -> Option<&GrpcAddress> {
        let exposed = self.grpc_listen.value.iter().find(|address| {
            matches!(address, GrpcAddress::Tcp(tcp) if !tcp.ip().to_canonical().is_loopback())
        });
        exposed.filter(|_| !self.has_tls())
    }
}
