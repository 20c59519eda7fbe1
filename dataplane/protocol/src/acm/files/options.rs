use std::{collections::BTreeMap, io::BufRead, ops::RangeInclusive, time::Duration};

use super::{FileError, lines};

const DEFAULT_PORT: u16 = 6125;
const DEFAULT_HOSTS_FILE: &str = "/etc/rdma/ibacm_hosts.data";
const DEFAULT_ROUTE_FILE: &str = "/etc/rdma/ibacm_route.data";
/// ibacm itself has 28 options.
const MAX_NAMES: usize = 256;
/// ibacm reads numbers into an `int`.
const MAX: i64 = i32::MAX as i64;

const NO_MULTICAST: &str = "it belongs to ACM's multicast protocol, which weft does not speak";
const NO_PROVIDERS: &str = "weft has no providers";
const OWN_LOG: &str = "weftd logs to standard error, as log.level says";

/// The options that have no effect in weft, each with the reason.
const WITHOUT_EFFECT: [(&str, &str); 15] = [
    ("log_file", OWN_LOG),
    ("log_level", OWN_LOG),
    ("umad_debug_level", OWN_LOG),
    ("lock_file", "weftd locks its state folder"),
    ("addr_prot", "addresses come from the files and from the kernel"),
    ("addr_timeout", "addresses follow the files and the kernel's neighbour table"),
    ("route_prot", "paths always come from the SA"),
    ("loopback_prot", "paths to this node come from the SA too"),
    ("resolve_depth", NO_MULTICAST),
    ("send_depth", NO_MULTICAST),
    ("recv_depth", NO_MULTICAST),
    ("min_mtu", NO_MULTICAST),
    ("min_rate", NO_MULTICAST),
    ("provider", NO_PROVIDERS),
    ("provider_lib_path", NO_PROVIDERS),
];

/// A value, and the number of the line that sets it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Given<T> {
    pub line: usize,
    pub value: T,
}

/// A warning about a valid file.
pub type Notice = Given<String>;

/// The options of `ibacm_opts.cfg` that weft uses. `None` means that the file does not set one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OptionsFile {
    pub timeout: Option<Given<Duration>>,
    pub retries: Option<Given<u32>>,
    pub sa_depth: Option<Given<u32>>,
    /// An inner `None` means that routes never expire.
    pub route_timeout: Option<Given<Option<Duration>>>,
    /// Set only if `server_mode` uses TCP.
    pub tcp_port: Option<Given<u16>>,
    pub acme_plus_kernel_only: Option<Given<bool>>,
    pub support_ips_in_addr_cfg: Option<Given<bool>>,
    /// Set only if `addr_preload` is on.
    pub hosts_file: Option<Given<String>>,
    /// Set only if `route_preload` is on.
    pub route_file: Option<Given<String>>,
    /// At most one for each option, in line order.
    pub notices: Vec<Notice>,
}

impl OptionsFile {
    /// Reads lines of the form `NAME VALUE`. The last one for a name wins.
    pub fn read(source: impl BufRead) -> Result<Self, FileError> {
        let mut options = Options::read(source)?;
        let mut file = Self {
            timeout: options.take("timeout", |word| {
                number(word, 1..=MAX, "milliseconds").map(Duration::from_millis)
            })?,
            retries: options.take("retries", |word| number(word, 0..=MAX, "a number"))?,
            sa_depth: options.take("sa_depth", |word| number(word, 1..=MAX, "a number"))?,
            route_timeout: options.take("route_timeout", minutes)?,
            tcp_port: options.tcp_port()?,
            acme_plus_kernel_only: options.take("acme_plus_kernel_only", boolean)?,
            support_ips_in_addr_cfg: options.take("support_ips_in_addr_cfg", boolean)?,
            hosts_file: options.preload("addr", "acm_hosts", DEFAULT_HOSTS_FILE)?,
            route_file: options.preload("route", "opensm_full_v1", DEFAULT_ROUTE_FILE)?,
            notices: options.notices,
        };
        file.notices.extend(options.values.into_iter().filter_map(|(name, values)| {
            let value = match WITHOUT_EFFECT.iter().find(|(known, _)| *known == name) {
                Some((_, reason)) => format!("{name} has no effect: {reason}"),
                None => unknown(&name, &options.known),
            };
            Some(Notice { line: values.last()?.line, value })
        }));
        file.notices.sort_by_key(|notice| notice.line);
        Ok(file)
    }
}

/// The options that have been read and not yet parsed.
#[derive(Default)]
struct Options {
    values: BTreeMap<String, Vec<Given<String>>>,
    notices: Vec<Notice>,
    /// The names that have been looked up, for spelling suggestions.
    known: Vec<String>,
}

impl Options {
    fn read(source: impl BufRead) -> Result<Self, FileError> {
        let mut options = Self::default();
        lines::for_each(source, |line, text| {
            let (name, value) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
            if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte)) {
                return Err(format!("expected `NAME VALUE`, not {text:?}"));
            }
            let values = options.values.entry(name.to_ascii_lowercase()).or_default();
            values.push(Given { line, value: value.trim().into() });
            if values.len().max(options.values.len()) > MAX_NAMES {
                return Err("this is too long for an options file".into());
            }
            Ok(())
        })?;
        Ok(options)
    }

    /// Parses an option and returns its last value. An invalid value is an error even if a later
    /// line replaces it.
    fn take<T>(
        &mut self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<Given<T>>, FileError> {
        self.known.push(name.into());
        let mut last = None;
        for Given { line, value } in self.values.remove(name).unwrap_or_default() {
            let value = parse(&value).map_err(|expected| FileError {
                line,
                cause: format!("{name}: expected {expected}, not {value:?}"),
            })?;
            last = Some(Given { line, value });
        }
        Ok(last)
    }

    fn tcp_port(&mut self) -> Result<Option<Given<u16>>, FileError> {
        let port = self.take("server_port", |word| number(word, 1..=65535, "a port"))?;
        let mode = self.take("server_mode", |word| one_of(word, &["unix", "loop", "open"]))?;
        let Some(Given { line, value }) = mode.filter(|mode| mode.value != "unix") else {
            return Ok(None);
        };
        if value == "open" {
            let value = "server_mode open is served as loop: other nodes cannot connect".into();
            self.notices.push(Notice { line, value });
        }
        Ok(Some(port.unwrap_or(Given { line, value: DEFAULT_PORT })))
    }

    /// The file that `KIND_preload` and `KIND_data_file` name together.
    fn preload(
        &mut self,
        kind: &str,
        format: &'static str,
        default: &str,
    ) -> Result<Option<Given<String>>, FileError> {
        let (switch, name) = (format!("{kind}_preload"), format!("{kind}_data_file"));
        let file = self.take(&name, |word| match word.split_whitespace().count() {
            1 => Ok(word.to_owned()),
            _ => Err("a path without spaces".into()),
        })?;
        let preload = self.take(&switch, |word| one_of(word, &["none", "no", format]))?;
        if let Some(Given { line, .. }) = preload.filter(|preload| preload.value == format) {
            return Ok(Some(file.unwrap_or(Given { line, value: default.into() })));
        }
        self.notices.extend(file.map(|Given { line, .. }| Notice {
            line,
            value: format!("{name} has no effect without `{switch} {format}`"),
        }));
        Ok(None)
    }
}

fn unknown(name: &str, known: &[String]) -> String {
    const MAX_EDIT_DISTANCE: usize = 2;
    let known = known.iter().map(String::as_str).chain(WITHOUT_EFFECT.map(|(name, _)| name));
    let distance = |known: &&str| strsim::damerau_levenshtein(known, name);
    // Names of very different length are skipped, because edit distance is slow on a 64 KiB line.
    let candidates = known.filter(|known| known.len().abs_diff(name.len()) <= MAX_EDIT_DISTANCE);
    let nearest =
        candidates.min_by_key(distance).filter(|known| distance(known) <= MAX_EDIT_DISTANCE);
    let hint = nearest.map(|known| format!("; did you mean {known}?")).unwrap_or_default();
    format!("{name:?} is not an option of ibacm, and is ignored{hint}")
}

fn number<T: TryFrom<i64>>(
    word: &str,
    range: RangeInclusive<i64>,
    what: &str,
) -> Result<T, String> {
    let number = word.parse().ok().filter(|number| range.contains(number));
    number.and_then(|number| T::try_from(number).ok()).ok_or_else(|| match *range.end() {
        MAX => format!("{what}, from {}", range.start()),
        end => format!("{what} from {} to {end}", range.start()),
    })
}

fn minutes(word: &str) -> Result<Option<Duration>, String> {
    match number::<u64>(word, 0..=MAX, "") {
        // ibacm's clock counts whole minutes, so 0 lasts for up to one.
        Ok(minutes) => Ok(Some(Duration::from_secs(60 * minutes.max(1)))),
        Err(_) if word == "-1" => Ok(None),
        Err(_) => Err("minutes, or -1 for never".into()),
    }
}

fn boolean(word: &str) -> Result<bool, String> {
    match word.to_ascii_lowercase().as_str() {
        "yes" | "true" => Ok(true),
        "no" | "false" => Ok(false),
        word => word.parse::<i64>().map(|n| n != 0).map_err(|_| "yes, no, 1 or 0".into()),
    }
}

fn one_of(word: &str, choices: &[&'static str]) -> Result<&'static str, String> {
    let choice = choices.iter().find(|choice| choice.eq_ignore_ascii_case(word));
    choice.copied().ok_or_else(|| format!("one of {}", choices.join(", ")))
}
