//! The cluster's key file. It is read with the settings, so a bad one fails a start or a reload whole.

use std::{os::unix::fs::PermissionsExt, path::PathBuf};

use weft::messaging::Keyring;
use weft_client::text_file;

use super::{ConfigError, Input, Settings, parse};

/// Neither this nor its errors can print a secret.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct KeyFile {
    pub(crate) path: PathBuf,
    pub(crate) keys: Keyring,
    /// Every user of the node may read it.
    pub(crate) is_public: bool,
}

pub(super) fn read(input: &Input) -> Result<KeyFile, String> {
    let path = parse::path(input)?;
    let blame = |problem: &dyn ToString| format!("{}: {}", path.display(), problem.to_string());
    let text = text_file::read(&path).map_err(|error| blame(&error))?;
    let keys = text.parse().map_err(|error| blame(&error))?;
    let is_public = path.metadata().is_ok_and(|file| file.permissions().mode() & 0o004 != 0);
    Ok(KeyFile { path, keys, is_public })
}

impl Settings {
    pub(crate) fn cluster_keys(&self) -> Keyring {
        self.messaging_key_file.value.as_ref().map(|file| file.keys.clone()).unwrap_or_default()
    }

    pub(crate) fn describe_keys(&self) -> String {
        match self.cluster_keys().ids().collect::<Vec<_>>().as_slice() {
            [] => "without a cluster key".into(),
            [only] => format!("with cluster key {only}"),
            [preferred, other, ..] => {
                format!("with cluster keys {preferred} (preferred) and {other}")
            }
        }
    }

    pub(super) fn refuse_exposed_messaging(&self) -> Result<(), ConfigError> {
        let is_allowed =
            self.messaging_key_file.value.is_some() || self.messaging_allow_unauthenticated.value;
        let Some(address) = self.messaging_listen.value.filter(|_| !is_allowed) else {
            return Ok(());
        };
        let (key, exposed) = match self.messaging_ports.value.as_deref() {
            _ if !address.ip().to_canonical().is_loopback() => {
                ("messaging.listen", address.to_string())
            }
            Some([port, ..]) => ("messaging.ports", port.to_string()),
            _ => match self.mesh_interfaces.value.first() {
                Some(interface) => ("mesh.interfaces", interface.clone()),
                None => return Ok(()),
            },
        };
        let problem = format!(
            "anyone who can reach {exposed} could pose as any peer; give a cluster key with \
             --cluster-key-file, stay on loopback, or set messaging.allow_unauthenticated = true"
        );
        Err(ConfigError::new(key, problem))
    }
}
