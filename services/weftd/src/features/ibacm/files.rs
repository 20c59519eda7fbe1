//! Reads ibacm's files, and turns its options into settings.

use std::{
    fmt::{self, Display},
    fs::File,
    io::BufReader,
    path::{Path, PathBuf},
    time::Duration,
};

use humantime::format_duration;
use weft::sa::Gid;
use weft_base::{
    settings::{self, ConfigError, Entry, Group, Input, Source},
    text::Escaped,
};
use weft_client::text_file;
use weft_protocol::acm::files::{AddressFile, FileError, Given, HostsFile, OptionsFile, RouteFile};

use super::Settings;
use crate::features::paths::settings::{PATH_AGE, SA_DEPTH, SA_RETRIES, SA_TIMEOUT};

/// The files that give names to ports. Those that are not configured are empty.
#[derive(Debug, Default)]
pub(crate) struct AcmFiles {
    pub(crate) hosts: HostsFile,
    pub(crate) addresses: AddressFile,
    /// Notices for the operator, each with its file and line.
    pub(crate) notices: Vec<String>,
    /// The files that were not empty.
    pub(crate) filled: Vec<PathBuf>,
}

impl AcmFiles {
    /// Applies ibacm's options to the settings still at their defaults. `own` selects this feature's.
    pub(crate) fn read<S: Group>(
        all: &mut S,
        own: fn(&S) -> &Settings,
    ) -> Result<Self, ConfigError> {
        let (mut files, settings) = (Self::default(), own(all));
        if settings.acm_tcp_port.value.is_some() && settings.acm_socket.value.is_none() {
            let problem = "it needs acm.socket, beside which clients look for the port's number";
            return Err(ConfigError::new("acm.tcp_port", problem));
        }
        if let Some(path) = settings.acm_options.value.clone() {
            files.notices = Options::apply(&path, settings.acm_socket.value.is_some(), all)?;
        }
        let settings = own(all);
        if let Some(path) = &settings.acm_hosts.value {
            files.hosts = read(path, "hosts", HostsFile::read)?;
        }
        if let Some(path) = &settings.acm_addresses.value {
            files.addresses = read(path, "address", AddressFile::read)?;
            if !settings.acm_addresses_include_ips.value
                && files.addresses.remove_ip_addresses() > 0
            {
                files.notices.push(format!(
                    "{}: its IP addresses are ignored, as by ibacm, without \
                     `support_ips_in_addr_cfg 1` or acm.addresses_include_ips",
                    path.display()
                ));
            }
        }
        let is_filled = |path: &PathBuf| {
            path.is_file() && !text_file::read(path).is_ok_and(|text| text.trim().is_empty())
        };
        files.filled = settings.loaded_acm_files().filter(is_filled).collect();
        Ok(files)
    }
}

/// The notices, as comments of a configuration file.
impl Display for AcmFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.notices.iter().try_for_each(|notice| writeln!(f, "# {}", Escaped(notice)))
    }
}

impl Settings {
    /// The files read with the settings. The route file is read later, since the SA has its paths too.
    pub(crate) fn loaded_acm_files(&self) -> impl Iterator<Item = PathBuf> {
        let files = [&self.acm_options, &self.acm_addresses, &self.acm_hosts];
        files.into_iter().filter_map(|file| file.value.clone())
    }

    pub(crate) fn names_acm_files(&self) -> bool {
        let files = [&self.acm_options, &self.acm_addresses, &self.acm_hosts, &self.acm_routes];
        files.iter().any(|file| file.value.is_some())
    }
}

/// Checks the whole route file, and keeps the paths from `sources`.
pub(crate) fn read_routes(path: &Path, sources: &[Gid]) -> Result<RouteFile, ConfigError> {
    read(path, "route", |file| RouteFile::read(file, sources))
}

fn read<T>(
    path: &Path,
    kind: &str,
    parse: impl FnOnce(BufReader<File>) -> Result<T, FileError>,
) -> Result<T, ConfigError> {
    let file = File::open(path).map_err(|error| {
        ConfigError::new(path.display(), format!("cannot read ibacm's {kind} file: {error}"))
    })?;
    parse(BufReader::new(file))
        .map_err(|error| ConfigError::new(place(path, error.line), error.cause))
}

fn place(path: &Path, line: usize) -> String {
    format!("{}:{line}", path.display())
}

/// An options file, as it is being applied.
struct Options<'a, S> {
    path: &'a Path,
    settings: &'a mut S,
    notices: Vec<Given<String>>,
}

impl<'a, S: Group> Options<'a, S> {
    fn apply(
        path: &'a Path,
        serving: bool,
        settings: &'a mut S,
    ) -> Result<Vec<String>, ConfigError> {
        let file = read(path, "options", OptionsFile::read)?;
        let mut options = Self { path, settings, notices: file.notices };
        let time = |time: Duration| format_duration(time).to_string();
        let number = |number: u32| number.to_string();

        options.set_up_to("sa.timeout", file.timeout, *SA_TIMEOUT.end(), time)?;
        options.set_up_to("sa.retries", file.retries, *SA_RETRIES.end(), number)?;
        // ibacm's sample file spells out this default, which turns off what weft does better.
        if let Some(Given { line, value: 1 }) = file.sa_depth {
            options.advise("sa.depth", line, "sa_depth 1 allows one query at a time");
        }
        options.set_up_to("sa.depth", file.sa_depth, *SA_DEPTH.end(), number)?;
        match file.route_timeout {
            // The sample file has this value too, so it is not a deliberate choice.
            Some(Given { line, value: None }) if options.is_open("path_cache.max_age") => {
                let value = "route_timeout -1 has no effect; if LIDs never move on this fabric, \
                             raise path_cache.max_age";
                options.notices.push(Given { line, value: value.into() });
            }
            Some(Given { line, value: Some(value) }) => {
                let age = Some(Given { line, value });
                options.set_up_to("path_cache.max_age", age, *PATH_AGE.end(), time)?;
            }
            _ => {}
        }
        let links = file.acme_plus_kernel_only.map(|only| Given { value: !only.value, ..only });
        options.set("acm.links", links)?;
        options.set("acm.addresses_include_ips", file.support_ips_in_addr_cfg)?;
        options.set("acm.hosts", file.hosts_file)?;
        options.set("acm.routes", file.route_file)?;

        options.set("acm.tcp_port", file.tcp_port.filter(|_| serving))?;

        options.notices.sort_by_key(|notice| notice.line);
        let placed = |notice: &Given<_>| format!("{}: {}", place(path, notice.line), notice.value);
        let mut notices: Vec<_> = options.notices.iter().map(placed).collect();
        if !serving {
            let path = path.display();
            notices.push(format!("{path}: ibacm's clients are not served without --acm-socket"));
        }
        Ok(notices)
    }

    fn is_open(&self, key: &str) -> bool {
        self.settings.rows().iter().any(|row| row.key == key && row.source == Source::Default)
    }

    fn set(&mut self, key: &str, given: Option<Given<impl Display>>) -> Result<(), ConfigError> {
        let Some(Given { line, value }) = given.filter(|_| self.is_open(key)) else {
            return Ok(());
        };
        let input = Input::Text(value.to_string());
        let (place, source) = (place(self.path, line), Source::Imported("acm.options"));
        settings::apply(self.settings, &Entry { place, key: key.into(), input, source })
    }

    /// Clamps a value to `most`. ibacm has no upper limits, and a file that it accepts must still work.
    fn set_up_to<T: Copy + Ord>(
        &mut self,
        key: &str,
        given: Option<Given<T>>,
        most: T,
        show: impl Fn(T) -> String,
    ) -> Result<(), ConfigError> {
        let Some(Given { line, value }) = given else { return Ok(()) };
        if value > most && self.is_open(key) {
            let value = format!("{} is lowered to {}, the most for {key}", show(value), show(most));
            self.notices.push(Given { line, value });
        }
        self.set(key, Some(Given { line, value: show(value.min(most)) }))
    }

    fn advise(&mut self, key: &str, line: usize, effect: &str) {
        if self.is_open(key) {
            let value = format!("{effect}; remove the line to get weft's default for {key}");
            self.notices.push(Given { line, value });
        }
    }
}
