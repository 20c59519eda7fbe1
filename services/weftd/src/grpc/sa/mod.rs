//! SaService: the SA's ports, their settings, and path queries.

mod convert;
mod resolve;

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use tonic::{Code, Request, Response, Status};
use weft::{
    PortName,
    sa::{Depth, PKey, Port},
};
use weft_proto::v1::{
    ListSaPortsRequest, ListSaPortsResponse, ResolvePathsRequest, ResolvePathsResponse, SaSettings,
    UpdateSaSettingsRequest, UpdateSaSettingsResponse, sa_depth,
    sa_service_server::{SaService, SaServiceServer},
};

use super::{
    error::{failure, invalid},
    mask::fields_to_update,
    observe::trace_context,
    stream::{Responses, until_stopping},
    time::duration_from_proto,
};
use crate::{
    config::settings::SA_TIMEOUT,
    daemon::Daemon,
    sa::{Field, SaControl, Value},
};

const TTL: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_secs(31_557_600);

pub(crate) struct Sa {
    daemon: Daemon,
    control: SaControl,
}

pub(crate) fn service(daemon: Daemon, control: SaControl) -> SaServiceServer<Sa> {
    SaServiceServer::new(Sa { daemon, control })
}

#[tonic::async_trait]
impl SaService for Sa {
    async fn list_sa_ports(
        &self,
        _: Request<ListSaPortsRequest>,
    ) -> Result<Response<ListSaPortsResponse>, Status> {
        let layers = self.control.layers();
        let layers = layers.borrow();
        let ports = self.control.engines.ports();
        Ok(Response::new(ListSaPortsResponse {
            ports: ports.iter().map(|port| convert::port(port, &layers)).collect(),
            node_settings: Some(convert::effective(&layers, &None)),
        }))
    }

    async fn update_sa_settings(
        &self,
        request: Request<UpdateSaSettingsRequest>,
    ) -> Result<Response<UpdateSaSettingsResponse>, Status> {
        let UpdateSaSettingsRequest { port, settings, update_mask, ttl } = request.into_inner();
        let scope = port_name(&port)?;
        let settings = settings.unwrap_or_default();
        let given = [
            (Field::Depth.name(), settings.depth.is_some()),
            (Field::Timeout.name(), settings.timeout.is_some()),
            (Field::Retries.name(), settings.retries.is_some()),
        ];
        let mut changes = BTreeMap::new();
        for name in fields_to_update(update_mask.as_ref(), &given)? {
            if let Some(field) = Field::named(name) {
                changes.insert(field, value(field, &settings)?);
            }
        }
        let ttl = ttl.map(|ttl| duration_from_proto("ttl", ttl, TTL)).transpose()?;
        let only_removes = changes.values().all(Option::is_none);
        if only_removes && ttl.is_some() {
            return Err(invalid("ttl", "there is no new value for it to apply to"));
        }
        let layers = self.control.layers();
        // A port that has been taken out of the node can still be rid of its overrides.
        if let Some(name) = &scope
            && !(only_removes && layers.borrow().exceptions().contains_key(name))
        {
            self.named_port(name)?;
        }

        self.control.update(scope.clone(), changes, ttl).await?;
        let effective = Some(convert::effective(&layers.borrow(), &scope));
        Ok(Response::new(UpdateSaSettingsResponse { effective }))
    }

    type ResolvePathsStream = Responses<ResolvePathsResponse>;

    async fn resolve_paths(
        &self,
        request: Request<ResolvePathsRequest>,
    ) -> Result<Response<Self::ResolvePathsStream>, Status> {
        let trace = trace_context(&request);
        let ResolvePathsRequest { destinations, port, pkey } = request.into_inner();
        let pkey = pkey.map(PKey::try_from).transpose().map_err(|error| invalid("pkey", error))?;
        let queries = resolve::queries(destinations, pkey)?;
        let port = self.source_port(&port)?;
        let responses = resolve::run(&self.daemon, self.control.layers(), port, queries, trace);
        Ok(Response::new(until_stopping(&self.daemon.stopping, responses)))
    }
}

impl Sa {
    fn named_port(&self, name: &PortName) -> Result<Port, Status> {
        self.control.engines.port(name).ok_or_else(|| {
            let ports = self.control.engines.ports();
            let names: Vec<_> = ports.iter().map(|port| port.name().to_string()).collect();
            let known = if names.is_empty() { "none".into() } else { names.join(", ") };
            let message = format!("there is no InfiniBand port {name}; this node has {known}");
            failure(Code::NotFound, "PORT_NOT_FOUND", message, &[("port", &name.to_string())])
        })
    }

    fn source_port(&self, text: &str) -> Result<Port, Status> {
        let port = match port_name(text)? {
            Some(name) => self.named_port(&name)?,
            None => self.control.engines.default_port().ok_or_else(no_device)?,
        };
        let Some(problem) = port.problem() else { return Ok(port) };
        let name = port.name().to_string();
        let message = format!("{name} cannot query its SA: {problem}");
        Err(failure(Code::FailedPrecondition, "PORT_UNUSABLE", message, &[("port", &name)]))
    }
}

fn no_device() -> Status {
    let cause = if cfg!(feature = "rdma") {
        "this node has no InfiniBand port, and only InfiniBand has an SA"
    } else {
        "this weftd was built without RDMA"
    };
    let message = format!("{cause}; to rehearse, start weftd with --simulate-subnet HOSTS");
    failure(Code::FailedPrecondition, "NO_DEVICE", message, &[])
}

fn port_name(text: &str) -> Result<Option<PortName>, Status> {
    (!text.is_empty()).then(|| text.parse()).transpose().map_err(|error| invalid("port", error))
}

/// The value that `settings` gives `field`, if any.
fn value(field: Field, settings: &SaSettings) -> Result<Option<Value>, Status> {
    let path = format!("settings.{}", field.name());
    let value = match field {
        Field::Depth => match settings.depth.map(|depth| depth.choice) {
            Some(Some(sa_depth::Choice::Fixed(depth))) => Some(Value::Depth(Depth::Fixed(depth))),
            Some(None) => return Err(invalid(&path, "give a fixed depth")),
            None => None,
        },
        Field::Timeout => {
            let timeout = settings.timeout.map(|time| duration_from_proto(&path, time, SA_TIMEOUT));
            timeout.transpose()?.map(Value::Timeout)
        }
        Field::Retries => settings.retries.map(Value::Retries),
    };
    value.map(Value::checked).transpose().map_err(|error| invalid(&path, error))
}
