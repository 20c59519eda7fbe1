//! The files of mutual TLS. They are read with the settings, so a bad one fails the start or reload.

use std::{fmt, path::PathBuf, time::SystemTime};

use weft_client::text_file;

use super::{Settings, tls::Tls};
use crate::settings::{ConfigError, Input, parse};

#[derive(Clone, PartialEq)]
pub struct PemFile {
    pub path: PathBuf,
    pub text: Vec<u8>,
}

/// Omits the text, which may be a private key.
impl fmt::Debug for PemFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(f)
    }
}

pub(super) fn read(input: &Input) -> Result<PemFile, String> {
    if text_file::looks_like_pem(&input.to_string()) {
        return Err("expected the path of a file, not what it holds".into());
    }
    let path = parse::path(input)?;
    let text =
        text_file::read_pem(&path).map_err(|error| format!("{}: {error}", path.display()))?;
    Ok(PemFile { path, text: text.into() })
}

impl Settings {
    pub fn tls_files(&self) -> [Option<&PemFile>; 3] {
        [&self.grpc_tls_cert_file, &self.grpc_tls_key_file, &self.grpc_tls_client_ca_file]
            .map(|setting| setting.value.as_ref())
    }

    pub fn has_tls(&self) -> bool {
        self.grpc_tls_cert_file.value.is_some()
    }

    /// Cannot fail for the running settings.
    pub fn tls(&self) -> Result<Option<Tls>, ConfigError> {
        let tls = match self.tls_files() {
            [None, None, None] => return Ok(None),
            [Some(cert), Some(key), Some(client_ca)] => Tls::new(cert, key, client_ca),
            _ => Err("give all of cert_file, key_file and client_ca_file, or none".into()),
        };
        tls.map(Some).map_err(|problem| ConfigError::new("grpc.tls", problem))
    }

    /// Refuses a reload that would lock out or expose the clients of `running`.
    pub fn refuse_tls_change(&self, running: &Self) -> Result<(), ConfigError> {
        if self.has_tls() != running.has_tls() {
            return Err(ConfigError::new("grpc.tls", "restart weftd to turn TLS on or off"));
        }
        let Some(tls) = self.tls()?.filter(|_| self.tls_files() != running.tls_files()) else {
            return Ok(());
        };
        match tls.lifetimes.iter().find(|it| it.end < SystemTime::now()) {
            Some(it) => Err(ConfigError::new("grpc.tls", format!("{}: {it}", it.path.display()))),
            None => Ok(()),
        }
    }
}
