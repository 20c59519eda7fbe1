//! Mutual TLS towards a daemon on TCP.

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
        crypto::{CryptoProvider, ring},
        pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
        sign::{CertifiedKey, SingleCertAndKey},
    },
};
use tonic::transport::Identity;

use crate::text_file;

/// How long to wait for the server to refuse the client's certificate. weftd sends its first frame
/// at once, which ends the wait, but a proxy in front of it may not.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(5);

/// A client's certificate and key, and the authorities that it trusts. It is cheap to clone.
#[derive(Clone)]
pub struct Tls {
    connector: TlsConnector,
    server_name: Option<String>,
}

/// One of the three PEM files that [`Tls::load`] reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum File {
    Ca,
    Cert,
    Key,
}

/// Why [`Tls::load`] failed. The caller knows which flag or setting named the file.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// The path is PEM text. It may be a private key, so it is not quoted.
    #[error("expected the path of a file, not what it holds")]
    NotAPath(File),
    #[error("{}: {problem}", path.display())]
    Unusable { file: File, path: PathBuf, problem: String },
}

/// Why the handshake with a daemon failed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{kind} ({detail})")]
pub struct HandshakeError {
    pub kind: HandshakeErrorKind,
    detail: String,
}

/// In these messages, "it" is the daemon.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HandshakeErrorKind {
    #[error("no certificate can have that name")]
    InvalidServerName,
    #[error("its certificate is not signed by a trusted authority")]
    ServerUntrusted,
    #[error("its certificate is for another name")]
    ServerNameMismatch,
    #[error("its certificate is not valid")]
    ServerInvalid,
    #[error("your certificate has expired, or is not valid yet")]
    ClientExpired,
    #[error("it does not trust the signer of your certificate")]
    ClientUntrusted,
    #[error("it refused your certificate")]
    ClientRefused,
    #[error("it does not answer in TLS")]
    NotTls,
    #[error("TLS failed")]
    Other,
}

impl Tls {
    /// Reads the trusted authorities, the client's certificate chain and its key. A daemon's
    /// certificate must have `server_name`, or else the host that was dialled.
    pub fn load(
        ca: &Path,
        cert: &Path,
        key: &Path,
        server_name: Option<String>,
    ) -> Result<Self, LoadError> {
        let roots = load_authorities(ca)?;
        let own = Arc::new(SingleCertAndKey::from(certified_key(cert, key)?));
        let mut config = ClientConfig::builder_with_provider(provider().into())
            .with_safe_default_protocol_versions()
            .map_err(|error| File::Key.unusable(key, error))?
            .with_root_certificates(roots)
            .with_client_cert_resolver(own);
        config.alpn_protocols = vec![b"h2".into()];
        Ok(Self { connector: Arc::new(config).into(), server_name })
    }

    /// An error wraps a [`HandshakeError`], since that is how one passes through tonic.
    pub(crate) async fn handshake(
        &self,
        socket: TcpStream,
        host: &str,
    ) -> io::Result<TlsStream<TcpStream>> {
        let without_zone = host.split('%').next().unwrap_or(host);
        let name = self.server_name.as_deref().unwrap_or(without_zone);
        let name = ServerName::try_from(name.to_owned()).map_err(|_| {
            let kind = HandshakeErrorKind::InvalidServerName;
            io::Error::other(HandshakeError { kind, detail: format!("{name:?}") })
        })?;
        let mut stream = self.connector.connect(name, socket).await.map_err(classify)?;
        // In TLS 1.3, a server refuses the client's certificate only after the handshake.
        if let Ok(Err(error)) = timeout(REFUSAL_TIMEOUT, stream.fill_buf()).await {
            return Err(classify(error));
        }
        Ok(stream)
    }
}

/// Reads a bundle of trusted authorities.
pub fn load_authorities(ca: &Path) -> Result<RootCertStore, LoadError> {
    let mut roots = RootCertStore::empty();
    for authority in File::Ca.certificates(ca)? {
        roots.add(authority).map_err(|error| File::Ca.unusable(ca, error))?;
    }
    Ok(roots)
}

/// Reads a certificate chain and its key, for a channel that tonic dials itself.
pub fn load_identity(cert: &Path, key: &Path) -> Result<Identity, LoadError> {
    // tonic's own errors do not say which file is at fault.
    certified_key(cert, key)?;
    Ok(Identity::from_pem(File::Cert.read(cert)?, File::Key.read(key)?))
}

fn certified_key(cert: &Path, key: &Path) -> Result<CertifiedKey, LoadError> {
    let chain = File::Cert.certificates(cert)?;
    let secret = PrivateKeyDer::from_pem_slice(File::Key.read(key)?.as_bytes())
        .map_err(|_| File::Key.unusable(key, "it holds no unencrypted private key in PEM form"))?;
    CertifiedKey::from_der(chain, secret, &provider()).map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => {
            File::Key.unusable(key, format!("it is not the key of {}", cert.display()))
        }
        rustls::Error::InvalidCertificate(_) => File::Cert.unusable(cert, error),
        _ => File::Key.unusable(key, error),
    })
}

#[allow(deprecated, reason = "ring builds without CMake; the manual says what it lacks")]
fn provider() -> CryptoProvider {
    ring::default_provider()
}

impl File {
    fn unusable(self, path: &Path, problem: impl Display) -> LoadError {
        LoadError::Unusable { file: self, path: path.into(), problem: problem.to_string() }
    }

    fn read(self, path: &Path) -> Result<String, LoadError> {
        if text_file::looks_like_pem(&path.to_string_lossy()) {
            return Err(LoadError::NotAPath(self));
        }
        text_file::read_pem(path).map_err(|error| self.unusable(path, error))
    }

    fn certificates(self, path: &Path) -> Result<Vec<CertificateDer<'static>>, LoadError> {
        let all: Result<Vec<_>, _> =
            CertificateDer::pem_slice_iter(self.read(path)?.as_bytes()).collect();
        let all = all.ok().filter(|all| !all.is_empty());
        all.ok_or_else(|| self.unusable(path, "it holds no whole certificates in PEM form"))
    }
}

fn classify(error: io::Error) -> io::Error {
    use HandshakeErrorKind as Kind;
    use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage};
    let kind = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(InvalidCertificate(Fault::UnknownIssuer | Fault::BadSignature)) => {
            Kind::ServerUntrusted
        }
        Some(InvalidCertificate(Fault::NotValidForName | Fault::NotValidForNameContext { .. })) => {
            Kind::ServerNameMismatch
        }
        Some(InvalidCertificate(_)) => Kind::ServerInvalid,
        Some(AlertReceived(Alert::CertificateExpired)) => Kind::ClientExpired,
        Some(AlertReceived(Alert::UnknownCA | Alert::DecryptError)) => Kind::ClientUntrusted,
        Some(AlertReceived(_)) => Kind::ClientRefused,
        Some(InvalidMessage(_)) | None => Kind::NotTls,
        Some(_) => Kind::Other,
    };
    io::Error::other(HandshakeError { kind, detail: error.to_string() })
}
