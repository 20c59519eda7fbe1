//! Mutual TLS towards a daemon on TCP, and its failures in plain words.

use std::{
    fmt::Display,
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use tokio::{io::AsyncBufReadExt, net::TcpStream, time::timeout};
use tokio_rustls::{
    TlsConnector,
    client::TlsStream,
    rustls::{
        self, AlertDescription as Alert, CertificateError as Fault, ClientConfig, RootCertStore,
        crypto::ring,
        pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    },
};
use weft_proto::text_file;

use crate::error::{Error, Result};

/// weftd speaks first, but a proxy in front of it may not.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(5);

/// The flags of TLS. A unix socket does without them.
#[derive(Debug, clap::Args)]
pub(crate) struct TlsFlags {
    /// Use TLS on TCP, and trust daemons that this authority has signed
    #[arg(id = "tls_ca", long = "ca", global = true, env = "WEFT_CA", value_name = "FILE")]
    #[arg(help_heading = "Global options")]
    ca: Option<PathBuf>,
    /// Your certificate, followed by any intermediate ones
    #[arg(id = "tls_cert", long = "cert", global = true, env = "WEFT_CERT", value_name = "FILE")]
    #[arg(help_heading = "Global options")]
    cert: Option<PathBuf>,
    /// Its private key
    #[arg(id = "tls_key", long = "key", global = true, env = "WEFT_KEY", value_name = "FILE")]
    #[arg(help_heading = "Global options")]
    key: Option<PathBuf>,
    /// The name that the daemon's certificate must have [default: its host]
    #[arg(long, global = true, env = "WEFT_SERVER_NAME", value_name = "NAME")]
    #[arg(help_heading = "Global options")]
    server_name: Option<String>,
}

#[derive(Clone)]
pub(crate) struct Tls {
    connector: TlsConnector,
    server_name: Option<String>,
}

/// Why TLS with a daemon failed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{problem}")]
pub(crate) struct Failure {
    problem: String,
    pub(crate) hint: &'static str,
}

impl TlsFlags {
    pub(crate) fn load(&self) -> Result<Option<Tls>> {
        let (ca, cert, key) = match (&self.ca, &self.cert, &self.key) {
            (None, None, None) => return Ok(None),
            (Some(ca), Some(cert), Some(key)) => (ca, cert, key),
            _ => return Err(Error::Usage("TLS needs all of --ca, --cert and --key".into())),
        };
        let mut roots = RootCertStore::empty();
        for authority in certificates("--ca", ca)? {
            roots.add(authority).map_err(|error| unusable("--ca", ca, error))?;
        }
        let chain = certificates("--cert", cert)?;
        let secret = PrivateKeyDer::from_pem_slice(&read("--key", key)?).map_err(|_| {
            unusable("--key", key, "it holds no unencrypted private key in PEM form")
        })?;
        #[allow(deprecated, reason = "ring builds without CMake; the manual says what it lacks")]
        let mut config = ClientConfig::builder_with_provider(ring::default_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|it| it.with_root_certificates(roots).with_client_auth_cert(chain, secret))
            .map_err(|error| match error {
                rustls::Error::InconsistentKeys(_) => {
                    unusable("--key", key, "it is not the key of --cert")
                }
                rustls::Error::InvalidCertificate(_) => unusable("--cert", cert, error),
                _ => unusable("--key", key, error),
            })?;
        config.alpn_protocols = vec![b"h2".into()];
        Ok(Some(Tls { connector: Arc::new(config).into(), server_name: self.server_name.clone() }))
    }
}

fn unusable(flag: &str, path: &Path, problem: impl Display) -> Error {
    Error::Usage(format!("{flag} {}: {problem}", path.display()))
}

fn read(flag: &str, path: &Path) -> Result<Vec<u8>> {
    if path.to_string_lossy().contains("-----BEGIN") {
        return Err(Error::Usage(format!("{flag} takes the path of a file, not what it holds")));
    }
    text_file::read_tidy(path).map(Into::into).map_err(|error| unusable(flag, path, error))
}

fn certificates(flag: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all: std::result::Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(&read(flag, path)?).collect();
    let all = all.ok().filter(|all| !all.is_empty());
    all.ok_or_else(|| unusable(flag, path, "it holds no whole certificates in PEM form"))
}

impl Tls {
    pub(crate) async fn secure(
        &self,
        socket: TcpStream,
        host: &str,
    ) -> io::Result<TlsStream<TcpStream>> {
        let without_zone = host.split('%').next().unwrap_or(host);
        let name = self.server_name.as_deref().unwrap_or(without_zone);
        let name = ServerName::try_from(name.to_owned()).map_err(|_| {
            let problem = format!("no certificate can have the name {name:?}");
            io::Error::other(Failure { problem, hint: "give its name with --server-name" })
        })?;
        let mut secured = self.connector.connect(name, socket).await.map_err(explain)?;
        // In TLS 1.3, the verdict on the client's certificate comes after the handshake.
        if let Ok(Err(error)) = timeout(VERDICT_TIMEOUT, secured.fill_buf()).await {
            return Err(explain(error));
        }
        Ok(secured)
    }
}

fn explain(error: io::Error) -> io::Error {
    use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage};
    let (problem, hint) = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(InvalidCertificate(Fault::UnknownIssuer | Fault::BadSignature)) => (
            "its certificate is not signed by --ca",
            "give the authority that signed the daemon's grpc.tls.cert_file",
        ),
        Some(InvalidCertificate(Fault::NotValidForName | Fault::NotValidForNameContext { .. })) => {
            (
                "its certificate is for another name",
                "use a name that it has in --server, or give one with --server-name",
            )
        }
        Some(InvalidCertificate(_)) => (
            "its certificate is not valid",
            "renew the daemon's grpc.tls.cert_file, and check this machine's clock",
        ),
        Some(AlertReceived(Alert::CertificateExpired)) => (
            "your certificate has expired, or is not valid yet",
            "renew --cert, and check that node's clock",
        ),
        Some(AlertReceived(Alert::UnknownCA | Alert::DecryptError)) => (
            "it does not trust the signer of your certificate",
            "use a --cert from an authority in the daemon's grpc.tls.client_ca_file",
        ),
        Some(AlertReceived(_)) => (
            "it refused your certificate",
            "--cert must be for client authentication; `weftctl audit` on that node says more",
        ),
        Some(InvalidMessage(_)) | None => (
            "it does not answer in TLS",
            "set grpc.tls.* for that daemon, or leave out --ca, --cert, --key and their variables",
        ),
        Some(_) => ("TLS failed", "check that --server names a weftd"),
    };
    io::Error::other(Failure { problem: format!("{problem} ({error})"), hint })
}
