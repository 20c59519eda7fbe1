//! A certificate authority for one test.

use std::{
    fs,
    path::PathBuf,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SanType,
    date_time_ymd,
};
use tempfile::TempDir;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use super::{Builder, Daemon, TIMEOUT};

pub(crate) const YEAR: Duration = Duration::from_hours(365 * 24);

pub(crate) struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
}

/// The files of a certificate, its key and its authority.
#[derive(Clone)]
pub(crate) struct Issued {
    pub(crate) cert: PathBuf,
    pub(crate) key: PathBuf,
    pub(crate) ca: PathBuf,
}

impl Authority {
    pub(crate) fn new() -> Self {
        let (mut params, folder) = (CertificateParams::default(), TempDir::new().unwrap());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, folder.path().to_str().unwrap());
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        fs::write(folder.path().join("ca.crt"), issuer.pem()).unwrap();
        Self { issuer, folder }
    }

    /// For an IP address, a DNS name or a URI. Its common name is `common`.
    pub(crate) fn issue(&self, name: &str) -> Issued {
        self.issue_until(&[name], SystemTime::now() + YEAR)
    }

    /// Its life began a year before `end`, less an hour.
    pub(crate) fn issue_until(&self, names: &[&str], end: SystemTime) -> Issued {
        let mut params = CertificateParams::default();
        params.subject_alt_names.extend(names.iter().map(|&name| match name.parse() {
            Ok(ip) => SanType::IpAddress(ip),
            Err(_) if name.contains("://") => SanType::URI(name.try_into().unwrap()),
            Err(_) => SanType::DnsName(name.try_into().unwrap()),
        }));
        params.distinguished_name.push(DnType::CommonName, "common");
        params.not_after = date_time_ymd(1970, 1, 1) + end.duration_since(UNIX_EPOCH).unwrap();
        params.not_before = params.not_after - YEAR - Duration::from_hours(1);

        let (key, folder) = (KeyPair::generate().unwrap(), TempDir::new_in(&self.folder).unwrap());
        let folder = folder.keep();
        let issued = Issued::within(folder);
        fs::write(&issued.cert, params.signed_by(&key, &self.issuer).unwrap().pem()).unwrap();
        fs::write(&issued.key, key.serialize_pem()).unwrap();
        fs::write(&issued.ca, self.issuer.pem()).unwrap();
        issued
    }
}

impl Issued {
    pub(crate) fn within(folder: PathBuf) -> Self {
        Self {
            cert: folder.join("tls.crt"),
            key: folder.join("tls.key"),
            ca: folder.join("ca.crt"),
        }
    }

    /// Gives a daemon these as its own.
    pub(crate) fn serve(&self, daemon: Builder) -> Builder {
        daemon
            .set("grpc.tls.cert_file", self.cert.to_str().unwrap())
            .set("grpc.tls.key_file", self.key.to_str().unwrap())
            .set("grpc.tls.client_ca_file", self.ca.to_str().unwrap())
    }

    pub(crate) fn flags(&self) -> [&str; 6] {
        let [ca, cert, key] = [&self.ca, &self.cert, &self.key].map(|it| it.to_str().unwrap());
        ["--ca", ca, "--cert", cert, "--key", key]
    }

    /// A client that trusts the authority, and has no certificate.
    pub(crate) fn nameless_channel(&self, address: &str) -> Channel {
        channel(address, self.trust())
    }

    pub(crate) fn channel(&self, address: &str) -> Channel {
        let [cert, key] = [&self.cert, &self.key].map(|file| fs::read(file).unwrap());
        channel(address, self.trust().identity(Identity::from_pem(cert, key)))
    }

    fn trust(&self) -> ClientTlsConfig {
        ClientTlsConfig::new().ca_certificate(Certificate::from_pem(fs::read(&self.ca).unwrap()))
    }
}

fn channel(address: &str, tls: ClientTlsConfig) -> Channel {
    let endpoint = Endpoint::from_shared(format!("https://{address}")).unwrap();
    endpoint.tls_config(tls).unwrap().timeout(TIMEOUT).connect_lazy()
}

impl Daemon {
    /// The last of its gRPC addresses.
    pub(crate) async fn tcp_address(&self) -> String {
        self.describe().await.grpc_addresses.pop().unwrap()
    }
}
