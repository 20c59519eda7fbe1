//! Settings: the defaults, then the TOML file, `WEFT_*` variables and flags.
//!
//! Each part of a service defines its own with [`settings!`](crate::settings!), and the service joins them.

mod declared;
mod file;
mod group;
mod input;
mod live;
pub mod parse;
mod settled;
mod suggest;

use std::{
    collections::HashMap,
    ffi::{OsStr, OsString},
    fmt::Display,
    path::PathBuf,
};

use weft_client::text::excerpt;

use crate::text::clip;

pub use self::{
    declared::{Declaration, Declared, Placed, Table},
    group::{Applies, Definition, Group, Row, Setting},
    input::Input,
    live::{Live, Publisher},
    settled::once_settled,
    suggest::{nearest, unknown_key},
};

/// A peer's name has up to 253 bytes.
///
/// Limit (Files): Length of a key, including its table's name.
/// Past it: The file is refused.
const MAX_KEY_BYTES: usize = 512;
/// Limit (Files): Length of a setting that `weftd --check` prints.
/// Past it: The setting is truncated.
pub const MAX_PRINTED_BYTES: usize = 64 << 10;

/// Where a value came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Default,
    /// Another program's file, which the setting with this key names.
    Imported(&'static str),
    File,
    Environment,
    Flag,
}

impl From<Source> for weft_proto::v1::SettingSource {
    fn from(source: Source) -> Self {
        match source {
            Source::Default => Self::Default,
            Source::Imported(_) => Self::AcmOptions,
            Source::File => Self::File,
            Source::Environment => Self::Environment,
            Source::Flag => Self::Flag,
        }
    }
}

/// One value, as it was given.
#[derive(Clone)]
pub struct Entry {
    /// `FILE:LINE`, a variable or a flag.
    pub place: String,
    /// Dotted, as in `sa.depth`.
    pub key: String,
    pub input: Input,
    pub source: Source,
}

impl Entry {
    pub fn flag(flag: &str, key: &str, input: Input) -> Self {
        Self { place: flag.into(), key: key.into(), input, source: Source::Flag }
    }
}

/// Why the settings cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct ConfigError {
    place: String,
    problem: String,
}

impl ConfigError {
    pub fn new(place: impl Display, problem: impl Display) -> Self {
        Self { place: excerpt(&place.to_string()), problem: excerpt(&problem.to_string()) }
    }
}

/// Everything that can override a default.
#[derive(Clone, Default)]
pub struct Sources {
    pub file: Option<PathBuf>,
    pub variables: HashMap<OsString, OsString>,
    pub flags: Vec<Entry>,
}

impl Sources {
    /// As if each pair had been given with `--set`.
    pub fn of_flags(pairs: &[(&str, &str)]) -> Self {
        let flags = pairs.iter().map(|&(key, value)| Entry::flag("--set", key, value.into()));
        Self { flags: flags.collect(), ..Self::default() }
    }

    /// Loads the settings. A bad value is an error even if overridden.
    pub fn load<S: Group>(&self) -> Result<S, ConfigError> {
        let mut settings =
            S::defaults().map_err(|problem| ConfigError::new("the defaults", problem))?;
        if let Some(path) = &self.file {
            for entry in file::read(path, &S::tables())? {
                apply(&mut settings, &entry)?;
            }
        }
        // Other programs have WEFT_* variables too, so those that name no setting are left alone.
        for key in S::keys() {
            let place = variable_for(key);
            if let Some(value) = self.variables.get(OsStr::new(&place)).filter(|v| !v.is_empty()) {
                let text = value.to_str().ok_or_else(|| ConfigError::new(&place, "not UTF-8"))?;
                let (key, input) = (key.into(), text.into());
                apply(&mut settings, &Entry { place, key, input, source: Source::Environment })?;
            }
        }
        self.flags.iter().try_for_each(|flag| apply(&mut settings, flag))?;
        settings.finish()?;
        Ok(settings)
    }

    /// A notice for each variable that is ignored, and was probably meant for a setting.
    pub fn misspelt_variables<S: Group>(&self) -> Vec<String> {
        let keys = S::keys();
        self.variables.keys().filter_map(|name| suggest::misspelt_variable(name, &keys)).collect()
    }
}

/// Gives one setting a value. The error for an unknown key suggests a known one.
pub fn apply<S: Group>(settings: &mut S, entry: &Entry) -> Result<(), ConfigError> {
    let Entry { place, key, source, .. } = entry;
    check_key_length(key).map_err(|problem| ConfigError::new(place, problem))?;
    if *source != Source::File && S::tables().iter().any(|table| table.rest_of(key).is_some()) {
        return Err(ConfigError::new(place, format!("{key} can be set only in the file")));
    }
    let problem = match settings.set(entry) {
        Some(Ok(())) => return Ok(()),
        Some(Err(problem)) => format!("{key}: {problem}"),
        None => match suggest::with_nearest_table(key, &S::tables())
            .as_deref()
            .or_else(|| suggest::closest_key(key, &S::keys()))
        {
            Some(known) => format!("there is no setting {key}; did you mean {known}?"),
            None => {
                format!("there is no setting {key}; `{} --check` lists them all", crate::program())
            }
        },
    };
    Err(ConfigError::new(place, problem))
}

/// A valid configuration file, with each value's source as a comment.
pub fn print(settings: &impl Group) -> String {
    let line = |Row { key, input, source }| {
        let source = match source {
            Source::Default => "default".into(),
            Source::Imported(setting) => setting.into(),
            Source::File => "file".into(),
            Source::Environment => variable_for(key),
            Source::Flag => "flag".into(),
        };
        // A clipped line is invalid TOML, so it cannot be mistaken for the whole value.
        format!("{:<48} # {source}\n", clip(format!("{key} = {input}"), MAX_PRINTED_BYTES))
    };
    settings.rows().into_iter().map(line).collect()
}

/// Parses the value of `--set`.
pub fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE, such as sa.depth=8")?;
    Ok((key.trim().into(), value.trim().into()))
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
