//! Finds the ports and paths that a request names.

use futures_util::{StreamExt, TryStreamExt, stream};
use weft::{
    PortName,
    sa::{Destination, PKey, Port},
};
use weft_base::error::{ApiError, Result, failure, invalid};
use weft_proto::v1::PathFilter;

use super::{
    PathApi,
    destination::{self, Target},
};
use crate::{
    dataplane::errors::WorkerReason,
    features::paths::{PathReason, filter::Filter},
};

/// How many of a filter's names are looked up at once.
const LOOKUPS: usize = 64;

pub(super) fn port_name(field: &str, text: &str) -> Result<Option<PortName>> {
    (!text.is_empty()).then(|| text.parse()).transpose().map_err(|error| invalid(field, error))
}

impl PathApi {
    pub(super) fn named_port(&self, name: &PortName) -> Result<Port> {
        self.control.engines.port(name).ok_or_else(|| {
            let ports = self.control.engines.ports();
            let names: Vec<_> = ports.iter().map(|port| port.name().to_string()).collect();
            let known = if names.is_empty() { "none".into() } else { names.join(", ") };
            let message = format!("there is no InfiniBand port {name}; this node has {known}");
            failure(PathReason::PortNotFound, message, &[("port", &name.to_string())])
        })
    }

    /// A port that cannot query its SA still serves what it has cached.
    pub(super) fn source_port(&self, text: &str, no_cache: bool) -> Result<Port> {
        let port = match port_name("port", text)? {
            Some(name) => self.named_port(&name)?,
            None => self.control.engines.default_port().ok_or_else(no_device)?,
        };
        let problem = port.problem().filter(|_| no_cache || port.status().cache.paths == 0);
        let Some(problem) = problem else { return Ok(port) };
        let name = port.name().to_string();
        let message = format!("{name} cannot query its SA: {problem}");
        Err(failure(PathReason::PortUnusable, message, &[("port", &name)]))
    }

    pub(super) async fn filter(&self, filter: PathFilter) -> Result<Filter> {
        let port = port_name("filter.port", &filter.port)?;
        let pkey = filter.pkey.map(PKey::try_from).transpose();
        let pkey = pkey.map_err(|error| invalid("filter.pkey", error))?;
        let targets = destination::read("filter.destinations", &filter.destinations)?;
        if let Some(name) = &port {
            self.named_port(name)?;
        }
        let lookups = stream::iter(targets).map(|target| self.address(target));
        Ok(Filter { port, pkey, destinations: lookups.buffered(LOOKUPS).try_collect().await? })
    }

    async fn address(&self, target: Target) -> Result<Destination> {
        if let Some(address) = target.address {
            return Ok(address);
        }
        let gid = self.names.gid(&self.control.engines, target.name()).await;
        gid.map(Destination::Gid).map_err(|error| {
            failure(PathReason::NameNotFound, error.to_string(), &[("name", target.name())])
        })
    }
}

fn no_device() -> ApiError {
    let cause = if cfg!(feature = "rdma") {
        "this node has no InfiniBand port, and only InfiniBand has an SA"
    } else {
        "this weftd was built without RDMA"
    };
    let message = format!("{cause}; to rehearse, start weftd with --simulate-subnet HOSTS");
    failure(WorkerReason::NoDevice, message, &[])
}
