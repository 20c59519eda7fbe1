//! Mutual TLS: the server's side of it, and what a client's certificate says.

use std::{
    fmt::{self, Display},
    io,
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, Weak},
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use parking_lot::Mutex;
use tokio_rustls::rustls::{
    self, CertificateError, RootCertStore, ServerConfig,
    crypto::ring,
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    server::{NoServerSessionStorage, WebPkiClientVerifier, danger::ClientCertVerifier},
};
use x509_parser::{extensions::GeneralName, parse_x509_certificate, time::ASN1Time};

use super::tls_files::PemFile;

/// How long a chain's verification is cached, so that a call costs no signature check.
const VERDICT_AGE: Duration = Duration::from_secs(10);

pub struct Files<'a> {
    pub cert: &'a PemFile,
    pub key: &'a PemFile,
    pub client_ca: &'a PemFile,
}

pub struct Tls {
    pub(super) for_grpc: Arc<ServerConfig>,
    pub(super) for_http: Arc<ServerConfig>,
    verifier: Arc<dyn ClientCertVerifier>,
    pub lifetimes: Vec<Lifetime>,
}

/// The validity period of the certificate that determines a file's expiry.
pub struct Lifetime {
    pub role: &'static str,
    pub path: PathBuf,
    pub start: SystemTime,
    pub end: SystemTime,
}

impl Display for Lifetime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (now, show) = (SystemTime::now(), humantime::format_rfc3339_seconds);
        match () {
            () if self.end < now => write!(f, "it expired at {}", show(self.end)),
            () if now < self.start => write!(f, "it is not valid until {}", show(self.start)),
            () => write!(f, "it is valid until {}", show(self.end)),
        }
    }
}

impl Tls {
    /// No error quotes a file, since any of them may hold a key by mistake.
    pub fn new(Files { cert, key, client_ca }: Files<'_>) -> Result<Self, String> {
        let (chain, authorities) = (certificates(cert)?, certificates(client_ca)?);
        let secret = PrivateKeyDer::from_pem_slice(&key.text)
            .map_err(|_| blame(key, "it holds no unencrypted private key in PEM form"))?;
        // A chain needs all of its certificates, and a bundle of authorities any one.
        let own = lifetimes("server", cert, &chain)?.into_iter().min_by_key(|it| it.end);
        let theirs = lifetimes("client_ca", client_ca, &authorities)?;
        let lifetimes = own.into_iter().chain(theirs.into_iter().max_by_key(|it| it.end)).collect();

        let mut roots = RootCertStore::empty();
        for authority in authorities {
            roots.add(authority).map_err(|error| blame(client_ca, error))?;
        }
        #[allow(deprecated, reason = "ring builds without CMake; the manual says what it lacks")]
        let provider = Arc::new(ring::default_provider());
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
            .build()
            .map_err(|error| blame(client_ca, error))?;
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?
            .with_client_cert_verifier(verifier.clone())
            .with_single_cert(chain, secret)
            .map_err(|error| match error {
                rustls::Error::InconsistentKeys(_) => {
                    blame(key, format_args!("it is not the key of {}", cert.path.display()))
                }
                rustls::Error::InvalidCertificate(_) => blame(cert, error),
                _ => blame(key, error),
            })?;
        // A resumed session would skip the check of the client's certificate.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        let [for_grpc, for_http] = ["h2", "http/1.1"].map(|protocol| {
            config.alpn_protocols = vec![protocol.into()];
            Arc::new(config.clone())
        });
        Ok(Self { for_grpc, for_http, verifier, lifetimes })
    }
}

fn blame(file: &PemFile, problem: impl Display) -> String {
    format!("{}: {problem}", file.path.display())
}

fn certificates(file: &PemFile) -> Result<Vec<CertificateDer<'static>>, String> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&file.text).collect();
    let all = all.ok().filter(|all| !all.is_empty());
    all.ok_or_else(|| blame(file, "it holds no whole certificates in PEM form"))
}

fn lifetimes(
    role: &'static str,
    file: &PemFile,
    certificates: &[CertificateDer<'_>],
) -> Result<Vec<Lifetime>, String> {
    let lifetime = |der: &CertificateDer<'_>| {
        let (_, parsed) =
            parse_x509_certificate(der).map_err(|_| blame(file, "a certificate is damaged"))?;
        let (start, end) = (time(parsed.validity.not_before), time(parsed.validity.not_after));
        Ok(Lifetime { role, path: file.path.clone(), start, end })
    };
    certificates.iter().map(lifetime).collect()
}

fn time(time: ASN1Time) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(time.timestamp().try_into().unwrap_or(0))
}

/// A client that has completed the handshake.
pub struct CertifiedClient {
    pub(super) address: SocketAddr,
    pub(super) expiry: SystemTime,
    names: Vec<Name>,
    own: CertificateDer<'static>,
    issuers: Vec<CertificateDer<'static>>,
    verified: Mutex<(Weak<Tls>, Instant)>,
}

struct Name {
    text: String,
    ignores_case: bool,
}

impl CertifiedClient {
    pub(super) fn new(
        address: SocketAddr,
        chain: &[CertificateDer<'static>],
        tls: &Arc<Tls>,
    ) -> Option<Self> {
        let (own, issuers) = chain.split_first()?;
        let (_, parsed) = parse_x509_certificate(own).ok()?;
        let exact = |text: &str| Name { text: text.into(), ignores_case: false };
        let alternatives = parsed.subject_alternative_name().ok()?;
        let mut names: Vec<_> = (alternatives.iter().flat_map(|it| &it.value.general_names))
            .filter_map(|name| match name {
                GeneralName::DNSName(text) => Some(Name { ignores_case: true, ..exact(text) }),
                GeneralName::URI(text) => Some(exact(text)),
                _ => None,
            })
            .collect();
        if names.is_empty() {
            names.extend(parsed.subject().iter_common_name().flat_map(|it| it.as_str()).map(exact));
        }
        Some(Self {
            address,
            // A certificate is valid through the second of `not_after`.
            expiry: time(parsed.validity.not_after) + Duration::from_secs(1),
            names,
            own: own.clone(),
            issuers: issuers.into(),
            verified: Mutex::new((Arc::downgrade(tls), Instant::now())),
        })
    }

    pub(super) fn name(&self) -> &str {
        self.names.first().map_or("", |name| &name.text)
    }

    pub(super) fn is_called(&self, wanted: &str) -> bool {
        self.names.iter().any(|Name { text, ignores_case }| {
            text == wanted || (*ignores_case && text.eq_ignore_ascii_case(wanted))
        })
    }

    /// Whether a handshake would still succeed, and if not, why.
    pub(super) fn verify(&self, tls: &Arc<Tls>) -> Result<(), String> {
        if self.expiry <= SystemTime::now() {
            return Err("its certificate has expired".into());
        }
        let mut verified = self.verified.lock();
        let (by, when) = &*verified;
        if by.as_ptr() != Arc::as_ptr(tls) || when.elapsed() > VERDICT_AGE {
            let verdict =
                tls.verifier.verify_client_cert(&self.own, &self.issuers, UnixTime::now());
            verdict.map_err(|error| format!("its certificate is no longer trusted: {error}"))?;
            *verified = (Arc::downgrade(tls), Instant::now());
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum HandshakeFailure {
    NoCertificate,
    Expired,
    Untrusted,
    Protocol,
    Abandoned,
    TimedOut,
    Displaced,
}

impl HandshakeFailure {
    pub(super) const ALL: [Self; 7] = [
        Self::NoCertificate,
        Self::Expired,
        Self::Untrusted,
        Self::Protocol,
        Self::Abandoned,
        Self::TimedOut,
        Self::Displaced,
    ];

    pub(super) fn of(error: &io::Error) -> Self {
        use CertificateError::{Expired, ExpiredContext, NotValidYet, NotValidYetContext};
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::NoCertificatesPresented) => Self::NoCertificate,
            Some(rustls::Error::InvalidCertificate(
                Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. },
            )) => Self::Expired,
            Some(rustls::Error::InvalidCertificate(_)) => Self::Untrusted,
            Some(rustls::Error::AlertReceived(_)) | None => Self::Abandoned,
            Some(_) => Self::Protocol,
        }
    }

    pub(super) fn is_about_certificate(self) -> bool {
        matches!(self, Self::NoCertificate | Self::Expired | Self::Untrusted)
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::NoCertificate => "no_certificate",
            Self::Expired => "expired",
            Self::Untrusted => "untrusted",
            Self::Protocol => "protocol",
            Self::Abandoned => "abandoned",
            Self::TimedOut => "timed_out",
            Self::Displaced => "displaced",
        }
    }
}
