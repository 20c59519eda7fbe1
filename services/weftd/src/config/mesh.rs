//! The settings of the probe mesh, and the file that lists its peers.

use weft::messaging::{RailGroups, RailName};
pub(crate) use weft_client::host::Host;
use weft_client::{host::add_hosts, hostfile, hostlist, text::counted};

use super::{ConfigError, Input, MAX_PRINTED_BYTES, Settings};
use crate::text::clip;

/// As many as `messaging.max_peers` allows by default.
pub(crate) const MAX_PEERS: usize = 65_536;
/// The kernel's `IFNAMSIZ`, less the terminator.
const MAX_INTERFACE_NAME: usize = 15;
const MAX_INTERFACES: usize = 8;

fn words<'a>(input: &'a Input, none: &str) -> Vec<&'a str> {
    match input {
        Input::Text(text) if text.trim().eq_ignore_ascii_case(none) => Vec::new(),
        Input::Text(text) => vec![text.trim()],
        Input::List(items) => items.iter().map(|item| item.trim()).collect(),
    }
}

pub(super) fn hosts(input: &Input) -> Result<Vec<Host>, String> {
    let mut hosts = Vec::new();
    words(input, "off").into_iter().try_for_each(|list| add_hosts(list, &mut hosts, MAX_PEERS))?;
    Ok(hosts)
}

pub(super) fn host(input: &Input) -> Result<Host, String> {
    <[Host; 1]>::try_from(hosts(input)?).map(|[host]| host).or(Err("expected one name".into()))
}

/// For the file of a node whose own messaging is on `port`.
pub(crate) fn file_reader(port: u16) -> hostfile::Reader {
    hostfile::Reader { usual_port: port, max_hosts: MAX_PEERS }
}

pub(super) fn interface(name: &str) -> Result<String, String> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_graphic() && !b":/".contains(&byte));
    match is_plain && (1..=MAX_INTERFACE_NAME).contains(&name.len()) {
        true => Ok(name.into()),
        false => Err(format!("{name:?} is not the name of a network interface")),
    }
}

pub(super) fn interfaces(input: &Input) -> Result<Vec<String>, String> {
    let names = words(input, "none").into_iter().flat_map(|word| word.split(','));
    let mut names = names.map(|name| interface(name.trim())).collect::<Result<Vec<_>, _>>()?;
    names.sort();
    names.dedup();
    match names.len() {
        ..=MAX_INTERFACES => Ok(names),
        _ => Err(format!("expected at most {MAX_INTERFACES} interfaces")),
    }
}

/// Commas or the items of a list set groups apart, and spaces the rails of a group.
pub(super) fn rail_groups(input: &Input) -> Result<RailGroups, String> {
    let rail = |name: &str| match name.contains(':') {
        true => name.parse().map(RailName::Verbs).map_err(|error| format!("{name:?}: {error}")),
        false => interface(name).map(RailName::Interface),
    };
    let words = words(input, "separate");
    if matches!(words[..], [word] if word.eq_ignore_ascii_case("one")) {
        return Ok(RailGroups::One);
    }
    let groups = words.into_iter().flat_map(|word| word.split(','));
    let groups = groups.map(|group| group.split_whitespace().map(rail).collect());
    groups.collect::<Result<_, _>>().map(RailGroups::Listed)
}

impl Settings {
    /// Whether any setting names peers to probe.
    pub(crate) fn has_mesh(&self) -> bool {
        !self.mesh_peers.value.is_empty()
            || self.mesh_peers_file.value.is_some()
            || self.mesh_peers_dns.value.is_some()
    }

    /// What `mesh.peers_file` holds, for `--check`. A file that is missing or has no bytes is no
    /// fault, since something may write it later.
    pub(crate) fn describe_peers_file(&self) -> Result<Option<String>, String> {
        let Some(path) = &self.mesh_peers_file.value else { return Ok(None) };
        if !path.exists() || path.metadata().is_ok_and(|file| file.is_file() && file.len() == 0) {
            return Ok(Some("mesh.peers_file has not been written yet".into()));
        }
        let port = self.messaging_listen.value.map_or(0, |listen| listen.port());
        let hosts: Vec<_> = file_reader(port).read(path)?.iter().map(Host::to_string).collect();
        let (count, list) =
            (counted(hosts.len() as u64, "host"), hostlist::fold(hosts.iter().map(String::as_str)));
        Ok(Some(clip(format!("mesh.peers_file has {count}: {list}"), MAX_PRINTED_BYTES)))
    }

    pub(super) fn refuse_mesh_without_messaging(&self) -> Result<(), ConfigError> {
        match self.has_mesh() && self.messaging_listen.value.is_none() {
            true => Err(ConfigError::new("mesh", "probes need messaging; give --peer-listen")),
            false => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(hosts: Vec<Host>) -> Vec<String> {
        hosts.iter().map(|host| format!("{} {}", host.name, host.port.unwrap_or(0))).collect()
    }

    #[test]
    fn peers_are_host_lists_with_or_without_ports() {
        let list = ["gpu[01-02]:9, a", "[fd00::1]:8,fd00::2", "10.0.0.[1,3]"];
        assert_eq!(
            shown(hosts(&Input::List(list.map(str::to_owned).into())).unwrap()),
            ["gpu01 9", "gpu02 9", "a 0", "fd00::1 8", "fd00::2 0", "10.0.0.1 0", "10.0.0.3 0"]
        );
        assert_eq!(hosts(&"off".into()), Ok(Vec::new()));
        for bad in ["", "a:0", "a:b", "a/b", "gpu[1-", "gpu[0-65536]", "a 8", "a slots=8", ":1"] {
            assert!(hosts(&bad.into()).is_err(), "{bad}");
        }
    }

    #[test]
    fn groups_hold_ports_and_interfaces() {
        let port = |name: &str| RailName::Verbs(name.parse().unwrap());
        let groups = vec![vec![port("a:1"), port("b:1")], vec![RailName::Interface("eth1".into())]];
        assert_eq!(rail_groups(&"a:1 b:1, eth1".into()), Ok(RailGroups::Listed(groups)));
        assert_eq!(rail_groups(&"separate".into()), Ok(RailGroups::Listed(Vec::new())));
        assert_eq!(rail_groups(&"one".into()), Ok(RailGroups::One));
        assert!(rail_groups(&"a:x".into()).is_err());
    }
}
