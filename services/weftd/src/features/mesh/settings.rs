//! The settings of the probe mesh, and the file that lists its peers.

use std::{ops::RangeInclusive, path::PathBuf, time::Duration};

use weft::messaging::{RailGroups, RailName};
use weft_base::{
    settings::{ConfigError, Input, MAX_PRINTED_BYTES, parse},
    text::clip,
};
use weft_client::{
    host::{Host, add_hosts},
    hostfile, hostlist,
    text::counted,
};

/// As many as `messaging.max_peers` allows by default.
///
/// Limit (The mesh): Hosts in the mesh.
/// Past it: The setting is refused.
pub(super) const MAX_PEERS: usize = 65_536;
const MESH_REFRESH: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_hours(24);
const MESH_INTERVAL: RangeInclusive<Duration> = Duration::from_millis(10)..=Duration::from_mins(1);
const MESH_TIMEOUT: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_mins(1);
const MESH_WINDOW: RangeInclusive<Duration> = Duration::from_secs(2)..=Duration::from_hours(1);

weft_base::settings! {
    pub(crate) struct Settings {
        /// The nodes of the [probe mesh](../mesh.md), as host lists. The default port is that of
        /// `messaging.listen`.
        "mesh.peers" => mesh_peers: Vec<Host> = "off", hosts, OnReload;
        /// A [host file](../mesh.md#host-files) with more of them.
        "mesh.peers_file" => mesh_peers_file: Option<PathBuf> = "off", parse::or_off(parse::path), OnReload;
        /// A `NAME[:PORT]`, each of whose addresses is one more.
        "mesh.peers_dns" => mesh_peers_dns: Option<Host> = "off", parse::or_off(host), OnReload;
        /// How often that file and that name are read again.
        "mesh.refresh" => mesh_refresh: Duration = "30s", parse::duration(MESH_REFRESH), OnReload;
        /// How many peers are probed at a time, up to 64.
        "mesh.fan_out" => mesh_fan_out: usize = "8", parse::integer(1..=64), OnReload;
        /// The time between probes from one rail to one peer.
        "mesh.interval" => mesh_interval: Duration = "200ms", parse::duration(MESH_INTERVAL), OnReload;
        /// How long until an unanswered probe is lost.
        "mesh.timeout" => mesh_timeout: Duration = "5s", parse::duration(MESH_TIMEOUT), OnReload;
        /// How long results are kept.
        "mesh.window" => mesh_window: Duration = "1m", parse::duration(MESH_WINDOW), OnReload;
        /// Which [rails](../mesh.md#rails) reach each other. `"auto"` finds that by probing.
        "mesh.rail_groups" => mesh_rail_groups: RailGroups = "auto", rail_groups, OnReload;
    }
}

fn hosts(input: &Input) -> Result<Vec<Host>, String> {
    let mut hosts = Vec::new();
    parse::words(input, "off")
        .into_iter()
        .try_for_each(|list| add_hosts(list, &mut hosts, MAX_PEERS))?;
    Ok(hosts)
}

fn host(input: &Input) -> Result<Host, String> {
    <[Host; 1]>::try_from(hosts(input)?).map(|[host]| host).or(Err("expected one name".into()))
}

/// For the file of a node whose own messaging is on `port`.
pub(crate) fn file_reader(port: u16) -> hostfile::Reader {
    hostfile::Reader { usual_port: port, max_hosts: MAX_PEERS }
}

/// Commas or the items of a list set groups apart, and spaces the rails of a group.
fn rail_groups(input: &Input) -> Result<RailGroups, String> {
    let rail = |name: &str| match name.contains(':') {
        true => name.parse().map(RailName::Verbs).map_err(|error| format!("{name:?}: {error}")),
        false => parse::interface(name).map(RailName::Interface),
    };
    let words = parse::words(input, "separate");
    match words[..] {
        [word] if word.eq_ignore_ascii_case("auto") => return Ok(RailGroups::Auto),
        [word] if word.eq_ignore_ascii_case("one") => return Ok(RailGroups::One),
        _ => {}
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
    pub(crate) fn describe_peers_file(&self, port: u16) -> Result<Option<String>, String> {
        let Some(path) = &self.mesh_peers_file.value else { return Ok(None) };
        if !path.exists() || path.metadata().is_ok_and(|file| file.is_file() && file.len() == 0) {
            return Ok(Some("mesh.peers_file has not been written yet".into()));
        }

        let hosts: Vec<_> = file_reader(port).read(path)?.iter().map(Host::to_string).collect();
        let (count, list) =
            (counted(hosts.len() as u64, "host"), hostlist::fold(hosts.iter().map(String::as_str)));
        Ok(Some(clip(format!("mesh.peers_file has {count}: {list}"), MAX_PRINTED_BYTES)))
    }

    pub(crate) fn check(&self, has_messaging: bool) -> Result<(), ConfigError> {
        match self.has_mesh() && !has_messaging {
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
        assert_eq!(rail_groups(&"auto".into()), Ok(RailGroups::Auto));
        assert!(rail_groups(&"a:x".into()).is_err());
    }
}
