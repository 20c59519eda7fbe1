//! The flags of mutual TLS.

use std::path::PathBuf;

use weft_client::tls::{File, LoadError, Tls};

use crate::error::{Error, Result};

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
    /// The private key of --cert
    #[arg(id = "tls_key", long = "key", global = true, env = "WEFT_KEY", value_name = "FILE")]
    #[arg(help_heading = "Global options")]
    key: Option<PathBuf>,
    /// The name that the daemon's certificate must have [default: its host]
    #[arg(long, global = true, env = "WEFT_SERVER_NAME", value_name = "NAME")]
    #[arg(help_heading = "Global options")]
    server_name: Option<String>,
}

impl TlsFlags {
    pub(crate) fn load(&self) -> Result<Option<Tls>> {
        match (&self.ca, &self.cert, &self.key) {
            (None, None, None) => Ok(None),
            (Some(ca), Some(cert), Some(key)) => {
                Tls::load(ca, cert, key, self.server_name.clone()).map(Some).map_err(usage)
            }
            _ => Err(Error::Usage("TLS needs all of --ca, --cert and --key".into())),
        }
    }
}

fn usage(error: LoadError) -> Error {
    let flag = |file| match file {
        File::Ca => "--ca",
        File::Cert => "--cert",
        File::Key => "--key",
    };
    Error::Usage(match error {
        LoadError::NotAPath(file) => {
            format!("{} takes the path of a file, not what it holds", flag(file))
        }
        LoadError::Unusable { file, .. } => format!("{} {error}", flag(file)),
    })
}
