//! TLS towards the collector, from OpenTelemetry's standard variables.

use std::path::Path;

use anyhow::{anyhow, bail, ensure};
use http::{Uri, uri::Scheme};
use tokio_rustls::rustls::RootCertStore;
use tonic::transport::ClientTlsConfig;
use weft_client::tls::{self, File, LoadError};

use super::variables::Variables;

/// `None` for an `http` endpoint. The files are read only once.
pub(super) fn config(
    endpoint: &Uri,
    variables: &Variables,
) -> anyhow::Result<Option<ClientTlsConfig>> {
    let names = [File::Ca, File::Cert, File::Key].map(|file| variable(file, variables));
    let [ca, cert, key] = names.each_ref().map(|name| variables.text(name).map(Path::new));
    if endpoint.scheme() != Some(&Scheme::HTTPS) {
        if ca.or(cert).or(key).is_some() {
            tracing::warn!("sending traces without TLS, as the endpoint does not begin with https");
        }
        return Ok(None);
    }
    let blame = |error: LoadError| {
        let (LoadError::NotAPath(file) | LoadError::Unusable { file, .. }) = error;
        anyhow!("{}: {error}", variable(file, variables))
    };
    let roots = match ca {
        Some(ca) => tls::load_authorities(ca).map_err(blame)?,
        None => system_roots()?,
    };
    // A URL has an IPv6 address in brackets, and a certificate does not.
    let host = endpoint.host().unwrap_or_default().trim_matches(['[', ']']);
    let config = ClientTlsConfig::new().domain_name(host).trust_anchors(roots.roots);
    Ok(Some(match (cert, key) {
        (None, None) => config,
        (Some(cert), Some(key)) => config.identity(tls::load_identity(cert, key).map_err(blame)?),
        _ => bail!("set both {} and {}, or neither", names[1], names[2]),
    }))
}

/// What to do about a failed export. The exporter gives rustls's error only as text.
pub(super) fn hint(error: &str) -> Option<&'static str> {
    ["UnknownIssuer", "BadSignature"].iter().any(|cause| error.contains(cause)).then_some(
        "no trusted authority signed the collector's certificate; set \
         OTEL_EXPORTER_OTLP_CERTIFICATE to the file of the one that did",
    )
}

fn variable(file: File, variables: &Variables) -> String {
    variables.for_traces(match file {
        File::Ca => "CERTIFICATE",
        File::Cert => "CLIENT_CERTIFICATE",
        File::Key => "CLIENT_KEY",
    })
}

fn system_roots() -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    ensure!(
        !roots.is_empty(),
        "this system has no root certificates: install ca-certificates, or set \
         OTEL_EXPORTER_OTLP_CERTIFICATE"
    );
    Ok(roots)
}
