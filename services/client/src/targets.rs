//! The daemons that a host list or a host file names, as `--nodes` takes them.

use std::collections::HashSet;

use crate::{AddressError, DEFAULT_PORT, Server, host::Host, hostfile, hostlist};

/// Limit (weftctl): Nodes in `--nodes`.
/// Past it: A usage error
pub const MAX_TARGETS: usize = 65_536;

/// A daemon, with the name that the user gave it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub name: String,
    pub server: Server,
}

/// Why a list names no daemons. The text may quote a file, so escape it for a terminal.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(
        "{0:?} may give a port or, as a line of a host file, a count of processes; \
         leave a count out, or put a comma after a port"
    )]
    PortOrCount(String),
    #[error("it stands for too many names: the limit is {MAX_TARGETS}")]
    TooMany,
    #[error(transparent)]
    List(hostlist::Error),
    /// The text starts with the file or the line.
    #[error("{0}")]
    File(String),
    #[error("it names no host")]
    Empty,
    #[error("{0:?}: {1}")]
    Address(String, AddressError),
}

/// Each daemon of `list` once, in order.
///
/// `list` is a host list such as `gpu[001-128]`. As in Slurm, a value with a slash is the path of a
/// host file, which is read with blocking I/O. A value of several lines is a host file's text.
pub fn parse(list: &str) -> Result<Vec<Target>, Error> {
    let (mut names, mut seen) = (names(list.trim())?, HashSet::new());
    names.retain(|name| seen.insert(name.clone()));
    let target = |name: String| match name.parse() {
        Ok(server) => Ok(Target { name, server }),
        Err(error) => Err(Error::Address(name, error)),
    };
    names.into_iter().map(target).collect()
}

fn names(list: &str) -> Result<Vec<String>, Error> {
    // `"$(cat hosts)"` looks like a list if the file has one line.
    if hostfile::may_be_count(list) && !list.starts_with("unix:") {
        return Err(Error::PortOrCount(list.into()));
    }
    if list.contains("unix:") || !list.contains(['/', '\n']) {
        return hostlist::expand(list, MAX_TARGETS).map_err(|error| match error {
            hostlist::Error::TooMany => Error::TooMany,
            _ => Error::List(error),
        });
    }
    let reader = hostfile::Reader { usual_port: DEFAULT_PORT, max_hosts: MAX_TARGETS };
    let hosts = if list.contains('\n') {
        reader.parse(list, false).map_err(|(line, problem)| format!("line {line}: {problem}"))
    } else {
        reader.read(list.as_ref())
    };
    match hosts.map_err(Error::File)? {
        hosts if hosts.is_empty() => Err(Error::Empty),
        hosts => Ok(hosts.iter().map(Host::to_string).collect()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(list: &str) -> Vec<String> {
        parse(list).unwrap().into_iter().map(|target| target.name).collect()
    }

    #[test]
    fn a_repeated_name_counts_once() {
        assert_eq!(parsed("n2,n[1-3]"), ["n2", "n1", "n3"]);
    }

    #[test]
    fn one_line_of_a_host_file_does_not_turn_its_count_into_a_port() {
        assert_eq!(parse("n1:8\n"), Err(Error::PortOrCount("n1:8".into())));
        assert_eq!(parsed("n1:8\nn2:8"), ["n1", "n2"]);
        assert_eq!(parsed("n[1-2]:443"), ["n1:443", "n2:443"]);
        for (list, name) in [("n1:443,", "n1:443"), ("n1:7000", "n1:7000"), ("unix:8", "unix:8")] {
            assert_eq!(parsed(list), [name]);
        }
    }
}
