//! Chooses cached paths.

use std::{collections::HashSet, fmt};

use weft::{
    PortName,
    sa::{CachedPath, Destination, PKey, Port, Sa},
};

/// A path must match each part that is given.
pub(crate) struct Filter {
    pub(crate) port: Option<PortName>,
    /// Empty matches any destination.
    pub(crate) destinations: HashSet<Destination>,
    pub(crate) pkey: Option<PKey>,
}

impl Filter {
    /// The ports whose paths may match, by name.
    pub(crate) fn ports(&self, engines: &Sa) -> Vec<Port> {
        let mut ports = engines.ports();
        ports.retain(|port| self.port.as_ref().is_none_or(|name| name == port.name()));
        ports
    }

    /// How many of the port's cached paths match.
    pub(crate) fn count(&self, port: &Port) -> usize {
        const PAGE: usize = 4096;
        let (mut start, mut count) = (Some(0), 0);
        while let Some((paths, next)) = start.map(|start| port.cached_paths(start, PAGE)) {
            count += paths.iter().filter(|path| self.matches(path)).count();
            start = next;
        }
        count
    }

    /// Whether a path matches the destinations and the partition.
    pub(crate) fn matches(&self, CachedPath { path, .. }: &CachedPath) -> bool {
        let addresses =
            [Destination::Lid(path.destination_lid), Destination::Gid(path.destination_gid)];
        self.pkey.is_none_or(|pkey| pkey.partition() == path.pkey.partition())
            && (self.destinations.is_empty()
                || addresses.iter().any(|address| self.destinations.contains(address)))
    }
}

/// Completes "paths ...".
impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.port {
            Some(port) => write!(f, "from {port}")?,
            None => f.write_str("from any port")?,
        }
        match (self.destinations.iter().next(), self.destinations.len()) {
            (None, _) => {}
            (Some(only), 1) => write!(f, " to {only}")?,
            (_, count) => write!(f, " to {count} destinations")?,
        }
        self.pkey.map_or(Ok(()), |pkey| write!(f, " in partition {pkey}"))
    }
}
