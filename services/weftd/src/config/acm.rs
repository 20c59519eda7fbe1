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
use weft_client::text_file;
use weft_proto::v1::SettingSource;
use weft_protocol::acm::files::{AddressFile, FileError, Given, HostsFile, OptionsFile, RouteFile};

use super::{
    ConfigError, Input, Settings,
    settings::{PATH_AGE, SA_DEPTH, SA_RETRIES, SA_TIMEOUT},
};
use crate::text::Escaped;

/// The files that give names to ports. Those that are not configured are empty.
#[derive(Debug, Default)]
pub(crate) struct AcmFiles {
    pub(crate) hosts: HostsFile,
    pub(crate) addresses: AddressFile,
    /// What the files' owner should know, each with its place.
    pub(crate) notices: Vec<String>,
}

impl AcmFiles {
    /// Gives ibacm's options to the settings that are still at their defaults.
    pub(super) fn read(settings: &mut Settings) -> Result<Self, ConfigError> {
        let mut files = Self::default();
        if settings.acm_tcp_port.value.is_some() && settings.acm_socket.value.is_none() {
            let problem = "it needs acm.socket, beside which clients look for the port's number";
            return Err(ConfigError::new("acm.tcp_port", problem));
        }
        if let Some(path) = settings.acm_options.value.clone() {
            files.notices = Options::apply(&path, settings)?;
        }
        if settings.path_cache_refresh_rate.source != SettingSource::Default {
            let notice = "path_cache.refresh_rate has no effect: a path is checked when it is used";
            files.notices.push(notice.into());
        }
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
        settings.filled_acm_files = settings.loaded_acm_files().filter(is_filled).collect();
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
    /// Those that are read with the settings. The route file is not, and the SA has its paths too.
    pub(super) fn loaded_acm_files(&self) -> impl Iterator<Item = PathBuf> {
        let files = [&self.acm_options, &self.acm_addresses, &self.acm_hosts];
        files.into_iter().filter_map(|file| file.value.clone())
    }

    pub(super) fn names_acm_files(&self) -> bool {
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
struct Options<'a> {
    path: &'a Path,
    settings: &'a mut Settings,
    notices: Vec<Given<String>>,
}

impl<'a> Options<'a> {
    fn apply(path: &'a Path, settings: &'a mut Settings) -> Result<Vec<String>, ConfigError> {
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
            // That is in the sample file too, so it is nobody's choice.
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
        let serving = options.settings.acm_socket.value.is_some();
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
        let slots = self.settings.slots();
        slots.iter().any(|slot| slot.key == key && slot.source == SettingSource::Default)
    }

    fn set(&mut self, key: &str, given: Option<Given<impl Display>>) -> Result<(), ConfigError> {
        let Some(Given { line, value }) = given.filter(|_| self.is_open(key)) else {
            return Ok(());
        };
        let input = Input::Text(value.to_string());
        self.settings.apply(&place(self.path, line), key, input, SettingSource::AcmOptions)
    }

    /// ibacm has no upper limits, and a file that it ran with must not be refused.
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

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::config::{Flag, Sources};

    /// The settings that differ from the defaults, and the notices. The file is called FILE.
    fn load(options: &str, flags: &[(&str, &str)]) -> Result<Vec<String>, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, options).unwrap();
        let path = file.path().to_str().unwrap();
        let flags = [&[("acm.options", path), ("acm.socket", "/s")], flags].concat();
        let flag =
            |(key, value): (&str, &str)| Flag { name: "", key: key.into(), input: value.into() };
        let sources =
            Sources { flags: flags.into_iter().map(flag).collect(), ..Sources::default() };
        let (settings, files) = sources.load().map_err(|e| e.to_string().replace(path, "FILE"))?;
        let slots = settings.slots().into_iter().filter(|s| s.source == SettingSource::AcmOptions);
        let values = slots.map(|slot| format!("{} = {}", slot.key, slot.input));
        Ok(values.chain(files.notices.iter().map(|notice| notice.replace(path, "FILE"))).collect())
    }

    #[test]
    fn each_option_becomes_its_setting() {
        let options = "timeout 1500\nretries 4\nsa_depth 8\nroute_timeout 90\nserver_mode loop\n\
            server_port 7000\nacme_plus_kernel_only yes\nsupport_ips_in_addr_cfg 1\n\
            addr_preload acm_hosts\naddr_data_file /dev/null\nroute_preload opensm_full_v1";
        assert_eq!(
            load(options, &[]).unwrap(),
            [
                "sa.depth = 8",
                "sa.timeout = \"1s 500ms\"",
                "sa.retries = 4",
                "path_cache.max_age = \"1h 30m\"",
                "acm.tcp_port = 7000",
                "acm.links = false",
                "acm.addresses_include_ips = true",
                "acm.hosts = \"/dev/null\"",
                "acm.routes = \"/etc/rdma/ibacm_route.data\"",
            ]
        );
    }

    #[test]
    fn any_other_source_overrides_an_option_and_silences_its_notice() {
        let flags = [("sa.depth", "auto"), ("sa.retries", "2"), ("path_cache.max_age", "1h")];
        assert_eq!(load("sa_depth 1\nretries 99\nroute_timeout -1", &flags), Ok(Vec::new()));
    }

    #[test]
    fn the_stock_route_timeout_and_the_refresh_rate_choose_nothing_and_say_so() {
        let found = load("route_timeout -1", &[("path_cache.refresh_rate", "5")]).unwrap();
        assert_eq!(found.len(), 2);
        assert!(found.iter().all(|line| line.contains("has no effect")), "{found:?}");
    }

    #[test]
    fn a_value_that_only_ibacm_allows_is_lowered_with_a_notice() {
        assert_eq!(
            load("timeout 90000\nroute_timeout 525600", &[]).unwrap(),
            [
                "sa.timeout = \"1m\"",
                "path_cache.max_age = \"30days\"",
                "FILE:1: 1m 30s is lowered to 1m, the most for sa.timeout",
                "FILE:2: 11months 30days 3h 50m 24s is lowered to 30days, the most for \
                 path_cache.max_age",
            ]
        );
    }

    #[test]
    fn nothing_is_served_without_a_socket() {
        let off = ("acm.socket", "off");
        assert_eq!(
            load("server_mode loop", &[off]).unwrap(),
            ["FILE: ibacm's clients are not served without --acm-socket"]
        );
        let error = load("", &[off, ("acm.tcp_port", "6125")]).unwrap_err();
        assert!(error.starts_with("acm.tcp_port: it needs acm.socket"), "{error}");
    }

    #[test]
    fn an_error_names_the_file_that_has_it() {
        assert_eq!(
            load("\r\nretries many\r\n", &[]).unwrap_err(),
            "FILE:2: retries: expected a number, from 0, not \"many\""
        );
        let error = load("addr_preload acm_hosts\naddr_data_file /no/such", &[]).unwrap_err();
        assert!(error.starts_with("/no/such: cannot read ibacm's hosts file: No such"), "{error}");
    }
}
