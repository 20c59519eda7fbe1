//! SaService: the SA's ports, their settings, and their paths.

mod convert;
mod destination;
mod list;
mod requester;
mod resolve;
mod select;
mod span;
mod verify;
mod window;

use std::{collections::BTreeMap, ops::RangeInclusive, sync::Arc, time::Duration};

use tokio::sync::Semaphore;
use weft::{acm::Names, sa::Depth};
use weft_base::{
    calls,
    error::{ApiError, failure, invalid},
    feature::Context,
    grpc::{
        mask::fields_to_update,
        pagination::Page,
        stream::{Responses, until_stopping},
    },
    telemetry::context,
    time::duration_from_proto,
};
use weft_proto::v1::{
    FlushPathsRequest, FlushPathsResponse, ListPathsRequest, ListPathsResponse, ListSaPortsRequest,
    ListSaPortsResponse, ResolvePathsRequest, ResolvePathsResponse, SaSettings,
    UpdateSaSettingsRequest, UpdateSaSettingsResponse, VerifyPathsRequest, VerifyPathsResponse,
    sa_depth,
};

use self::{requester::Namer, select::port_name, span::Spans};
use super::{
    PathReason, Paths,
    layers::{Field, Value},
    settings::SA_TIMEOUT,
};

const TTL: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_secs(31_557_600);

pub(super) struct PathApi {
    context: Context,
    control: Paths,
    /// Gives the GIDs of names and IP addresses.
    names: Names,
    namer: Namer,
    verifications: Arc<Semaphore>,
    destinations: Arc<Semaphore>,
}

calls! {
    impl sa_service_server::{SaService, SaServiceServer} for PathApi;

    list_sa_ports(ListSaPortsRequest) -> ListSaPortsResponse: View;
    update_sa_settings(UpdateSaSettingsRequest) -> UpdateSaSettingsResponse: Admin, audit |it| Some(it.port.clone());
    resolve_paths(ResolvePathsRequest) -> ResolvePathsResponse as ResolvePathsStream: Resolve;
    list_paths(ListPathsRequest) -> ListPathsResponse: View;
    // Both need `admin`: they cause SA queries for every user's paths.
    verify_paths(VerifyPathsRequest) -> VerifyPathsResponse as VerifyPathsStream: Admin, audit |it| Some(it.filter.as_ref()?.port.clone());
    flush_paths(FlushPathsRequest) -> FlushPathsResponse: Admin, audit |it| Some(it.filter.as_ref()?.port.clone());
}

impl PathApi {
    pub(super) fn new(context: Context, control: Paths, names: Names) -> Self {
        let verifications = Arc::new(Semaphore::new(verify::MAX_CALLS));
        let destinations = Arc::new(Semaphore::new(resolve::MAX_OPEN_DESTINATIONS));
        Self { context, control, names, namer: Namer::default(), verifications, destinations }
    }

    async fn list_sa_ports(&self, _: ListSaPortsRequest) -> Result<ListSaPortsResponse, ApiError> {
        let mut response = {
            let (ports, layers) = (self.control.engines.ports(), self.control.layers());
            let layers = layers.borrow();
            ListSaPortsResponse {
                ports: ports.iter().map(|port| convert::port(port, &layers, &self.namer)).collect(),
                node_settings: Some(convert::effective(&layers, &None)),
            }
        };
        self.namer.name(&mut response.ports).await;
        Ok(response)
    }

    async fn update_sa_settings(
        &self,
        request: UpdateSaSettingsRequest,
    ) -> Result<UpdateSaSettingsResponse, ApiError> {
        let UpdateSaSettingsRequest { port, settings, update_mask, ttl } = request;
        let scope = port_name("port", &port)?;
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
        // Overrides can still be removed for a port that no longer exists.
        if let Some(name) = &scope
            && !(only_removes && layers.borrow().exceptions().contains_key(name))
        {
            self.named_port(name)?;
        }

        self.control.update(scope.clone(), changes, ttl).await?;
        let effective = Some(convert::effective(&layers.borrow(), &scope));
        Ok(UpdateSaSettingsResponse { effective })
    }

    async fn resolve_paths(
        &self,
        request: ResolvePathsRequest,
    ) -> Result<Responses<ResolvePathsResponse>, ApiError> {
        let (trace, requester) = (context::current(), self.namer.requester());
        let (targets, options) = resolve::read(&request)?;
        let port = self.source_port(&request.port, request.no_cache)?;
        let room = resolve::make_room(&self.destinations, &targets)?;
        let spans = Spans::new(&self.context.tracer, trace, &port, requester);
        let (names, engines) = (self.names.clone(), self.control.engines.clone());
        let call = resolve::Call { port, requester, options, names, engines, spans };
        let responses = call.run(&self.control, targets, room);
        Ok(until_stopping(&self.context.stopping, responses))
    }

    async fn list_paths(&self, request: ListPathsRequest) -> Result<ListPathsResponse, ApiError> {
        let ListPathsRequest { page_size, page_token, filter } = request;
        let filter = filter.unwrap_or_default();
        let page = Page::new(page_size, &page_token, ("paths", &filter))?;
        let filter = self.filter(filter).await?;
        Ok(list::page(&self.control.engines, &filter, &page).await)
    }

    async fn verify_paths(
        &self,
        request: VerifyPathsRequest,
    ) -> Result<Responses<VerifyPathsResponse>, ApiError> {
        let (trace, requester) = (context::current(), self.namer.requester());
        let filter = self.filter(request.filter.unwrap_or_default()).await?;
        let permit = self.verifications.clone().try_acquire_owned().map_err(|_| {
            let message = format!("{} verifications are running already", verify::MAX_CALLS);
            failure(PathReason::TooManyVerifications, message, &[])
        })?;
        let spans = |port: &_| Spans::new(&self.context.tracer, trace, port, requester);
        let responses = verify::run(&self.control, filter, requester, spans, permit).await;
        Ok(until_stopping(&self.context.stopping, responses))
    }

    async fn flush_paths(
        &self,
        request: FlushPathsRequest,
    ) -> Result<FlushPathsResponse, ApiError> {
        let filter = self.filter(request.filter.unwrap_or_default()).await?;
        let flushed_count = self.control.snapshots.flush(filter).await? as u64;
        Ok(FlushPathsResponse { flushed_count })
    }
}

/// The value that `settings` gives `field`, if any.
fn value(field: Field, settings: &SaSettings) -> Result<Option<Value>, ApiError> {
    let path = format!("settings.{}", field.name());
    let value = match field {
        Field::Depth => match settings.depth.map(|depth| depth.choice) {
            Some(Some(sa_depth::Choice::Fixed(depth))) => Some(Value::Depth(Depth::Fixed(depth))),
            Some(Some(sa_depth::Choice::Auto(_))) => Some(Value::Depth(Depth::Auto)),
            Some(None) => return Err(invalid(&path, "choose fixed or auto")),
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
