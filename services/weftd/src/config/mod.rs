//! Settings: the defaults, then ibacm's options, the TOML file, `WEFT_*` variables and flags.

mod access;
mod acm;
mod declared;
mod file;
mod input;
mod keys;
mod listen;
pub(crate) mod mesh;
pub(crate) mod parse;
mod refresh;
mod reload;
pub(crate) mod settings;
mod suggest;
#[cfg(test)]
mod tests;
mod tls;
#[cfg(test)]
mod untidy_tests;

use std::{
    collections::HashMap,
    ffi::{OsStr, OsString},
    fmt::{self, Display},
    path::PathBuf,
};

pub(crate) use access::Grantee;
pub(crate) use acm::{AcmFiles, read_routes};
pub(crate) use declared::{Declared, Placed};
pub(crate) use input::Input;
pub(crate) use listen::GrpcAddress;
pub(crate) use refresh::refresh_credentials;
pub(crate) use reload::reload_on;
pub(crate) use settings::Settings;
pub(crate) use tls::PemFile;
use weft_client::text::excerpt;
use weft_proto::v1::SettingSource;

use self::{declared::Table, suggest::closest_key};
use crate::text::clip;

/// Of a dotted key. A peer's name has up to 253.
const MAX_KEY_BYTES: usize = 512;
/// Of one setting in the output of `--check`.
const MAX_PRINTED_BYTES: usize = 64 << 10;

/// A setting's value, and where it came from.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Setting<T> {
    pub(crate) value: T,
    pub(crate) source: SettingSource,
    input: Input,
}

impl<T> Setting<T> {
    fn new(
        input: Input,
        source: SettingSource,
        parse: impl Fn(&Input) -> Result<T, String>,
    ) -> Result<Self, String> {
        Ok(Self { value: parse(&input)?, source, input })
    }
}

/// A setting of any type, for display.
struct Slot<'a> {
    key: &'static str,
    input: &'a Input,
    source: SettingSource,
}

/// Why the settings cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{place}: {problem}")]
pub(crate) struct ConfigError {
    place: String,
    problem: String,
}

impl ConfigError {
    fn new(place: impl Display, problem: impl Display) -> Self {
        Self { place: excerpt(&place.to_string()), problem: excerpt(&problem.to_string()) }
    }
}

/// A value from the command line.
#[derive(Clone)]
pub(crate) struct Flag {
    pub(crate) name: &'static str,
    pub(crate) key: String,
    pub(crate) input: Input,
}

/// Everything that can override a default.
#[derive(Clone, Default)]
pub(crate) struct Sources {
    pub(crate) file: Option<PathBuf>,
    pub(crate) variables: HashMap<OsString, OsString>,
    pub(crate) flags: Vec<Flag>,
}

impl Sources {
    /// Reads the settings, and the files of ibacm that they name.
    pub(crate) fn load(&self) -> Result<(Settings, AcmFiles), ConfigError> {
        let mut settings = self.apply_layers()?;
        let files = AcmFiles::read(&mut settings)?;
        Ok((settings, files))
    }

    /// A notice for each variable that is ignored, and was probably meant for a setting.
    pub(crate) fn misspelt_variables(&self) -> impl Iterator<Item = String> {
        self.variables.keys().filter_map(|name| suggest::misspelt_variable(name))
    }

    /// A bad value is an error even where it is overridden.
    fn apply_layers(&self) -> Result<Settings, ConfigError> {
        let mut settings =
            Settings::defaults().map_err(|problem| ConfigError::new("the defaults", problem))?;
        if let Some(path) = &self.file {
            let mut entries = file::read(path)?;
            settings.declared = Declared::extract(&mut entries)?;
            for entry in entries {
                settings.apply(&entry.place, &entry.key, entry.input, SettingSource::File)?;
            }
        }
        // Other programs have WEFT_* variables too, so those that name no setting are left alone.
        for key in Settings::KEYS {
            let name = variable_for(key);
            if let Some(value) = self.variables.get(OsStr::new(&name)).filter(|v| !v.is_empty()) {
                let text = value.to_str().ok_or_else(|| ConfigError::new(&name, "not UTF-8"))?;
                settings.apply(&name, key, text.into(), SettingSource::Environment)?;
            }
        }
        for flag in &self.flags {
            settings.apply(flag.name, &flag.key, flag.input.clone(), SettingSource::Flag)?;
        }
        settings.tls()?;
        settings.refuse_exposed_grpc()?;
        settings.refuse_exposed_messaging()?;
        settings.refuse_mesh_without_messaging()?;
        settings.refuse_unusable_peers()?;
        Ok(settings)
    }
}

impl Settings {
    fn apply(
        &mut self,
        place: &str,
        key: &str,
        input: Input,
        source: SettingSource,
    ) -> Result<(), ConfigError> {
        check_key_length(key).map_err(|problem| ConfigError::new(place, problem))?;
        let problem = match self.set(key, input, source) {
            Some(Ok(())) => return Ok(()),
            Some(Err(problem)) => format!("{key}: {problem}"),
            None if Table::of(key).is_some() => format!("{key} can be set only in the file"),
            None => match Table::correct(key).as_deref().or_else(|| closest_key(key)) {
                Some(known) => format!("there is no setting {key}; did you mean {known}?"),
                None => format!("there is no setting {key}; `weftd --check` lists them all"),
            },
        };
        Err(ConfigError::new(place, problem))
    }

    /// An address beyond loopback that is served without TLS.
    fn exposed_grpc(&self) -> Option<&GrpcAddress> {
        let exposed = self.grpc_listen.value.iter().find(|address| {
            matches!(address, GrpcAddress::Tcp(tcp) if !tcp.ip().to_canonical().is_loopback())
        });
        exposed.filter(|_| !self.has_tls())
    }

    fn refuse_exposed_grpc(&self) -> Result<(), ConfigError> {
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
}

/// A valid configuration file, with each value's source as a comment.
impl Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.slots().into_iter().try_for_each(|Slot { key, input, source }| {
            let source: String = match source {
                SettingSource::AcmOptions => "acm.options".into(),
                SettingSource::File => "file".into(),
                SettingSource::Environment => variable_for(key),
                SettingSource::Flag => "flag".into(),
                _ => "default".into(),
            };
            write_setting(f, key, input, &source)
        })?;
        self.declared.fmt(f)
    }
}

/// A line that is cut is not valid TOML, so it cannot be taken for the whole value.
fn write_setting(
    f: &mut fmt::Formatter<'_>,
    key: &str,
    input: &Input,
    source: &str,
) -> fmt::Result {
    writeln!(f, "{:<48} # {source}", clip(format!("{key} = {input}"), MAX_PRINTED_BYTES))
}

fn check_key_length(key: &str) -> Result<(), String> {
    match key.len() {
        ..=MAX_KEY_BYTES => Ok(()),
        length => Err(format!(
            "a key has at most {MAX_KEY_BYTES} bytes with its table's name, and {} has {length}",
            clip(key.into(), 40)
        )),
    }
}

fn variable_for(key: &str) -> String {
    format!("WEFT_{}", key.replace('.', "_").to_ascii_uppercase())
}
