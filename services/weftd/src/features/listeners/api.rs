//! ListenerService.

use std::collections::BTreeSet;

use weft::Address;
use weft_base::{
    calls,
    error::{ApiError, invalid, required},
    grpc::{
        mask::fields_to_update,
        pagination::Page,
        stream::{Responses, until_stopping},
    },
};
use weft_proto::v1::*;

use super::{Listeners, Spec, convert, overrides, table::StoredListener, watch};
use crate::{
    dataplane::{address, fields},
    features::connections,
};

calls! {
    impl listener_service_server::{ListenerService, ListenerServiceServer} for Listeners;

    create_listener(CreateListenerRequest) -> CreateListenerResponse: Admin, audit |it| Some(it.listener.as_ref()?.name.clone());
    get_listener(GetListenerRequest) -> GetListenerResponse: View;
    list_listeners(ListListenersRequest) -> ListListenersResponse: View;
    update_listener(UpdateListenerRequest) -> UpdateListenerResponse: Admin, audit |it| Some(it.listener.as_ref()?.name.clone());
    delete_listener(DeleteListenerRequest) -> DeleteListenerResponse: Admin, audit |it| Some(it.name.clone());
    list_connection_requests(ListConnectionRequestsRequest) -> ListConnectionRequestsResponse: Admit;
    watch_connection_requests(WatchConnectionRequestsRequest) -> WatchConnectionRequestsResponse as WatchConnectionRequestsStream: Admit;
    accept_connection_request(AcceptConnectionRequestRequest) -> AcceptConnectionRequestResponse: Admit, audit |it| Some(it.id.clone());
    reject_connection_request(RejectConnectionRequestRequest) -> RejectConnectionRequestResponse: Admit, audit |it| Some(it.id.clone());
}

impl Listeners {
    async fn create_listener(
        &self,
        request: CreateListenerRequest,
    ) -> Result<CreateListenerResponse, ApiError> {
        let CreateListenerRequest { listener, request_id } = request;
        let listener = listener.ok_or_else(|| invalid("listener", "is required"))?;
        let request_id = fields::request_id(request_id)?;
        if listener.interface.is_some() && !listener.address.is_empty() {
            return Err(invalid("listener.address", "cannot be given with an interface"));
        }
        let spec = Spec::from_proto(&listener)?;
        let options = spec.options(spec.site.address().resolve("listener.address").await?);
        let listener = Some(self.create(options, request_id, &listener).await?);
        Ok(CreateListenerResponse { listener })
    }

    async fn get_listener(
        &self,
        request: GetListenerRequest,
    ) -> Result<GetListenerResponse, ApiError> {
        let listener = Some(self.get(required("name", request.name)?).await?);
        Ok(GetListenerResponse { listener })
    }

    async fn list_listeners(
        &self,
        request: ListListenersRequest,
    ) -> Result<ListListenersResponse, ApiError> {
        let ListListenersRequest { page_size, page_token } = request;
        let page = Page::<String>::new(page_size, &page_token, "listeners")?;
        let mut listeners =
            self.list(page.after.as_deref().unwrap_or(""), page.limit() as u32).await?;
        let next_page_token = page.finish(&mut listeners, |listener| listener.name.clone());
        Ok(ListListenersResponse { listeners, next_page_token })
    }

    async fn update_listener(
        &self,
        request: UpdateListenerRequest,
    ) -> Result<UpdateListenerResponse, ApiError> {
        let UpdateListenerRequest { listener, update_mask, reset_to_file } = request;
        let new = listener.ok_or_else(|| invalid("listener", "is required"))?;
        let name = required("listener.name", new.name.clone())?;
        let fields = fields_to_update(
            update_mask.as_ref(),
            &[
                ("policy", reset_to_file || new.policy != 0),
                ("reject_reason", reset_to_file || !new.reject_reason.is_empty()),
                ("backlog", reset_to_file || new.backlog != 0),
                ("allowed_networks", reset_to_file || !new.allowed_networks.is_empty()),
                ("decision_timeout", reset_to_file || new.decision_timeout.is_some()),
            ],
        )?;
        // A mask that names fields says to ignore the others.
        let reads_all = update_mask.is_none_or(|mask| mask.paths.iter().all(|path| path == "*"));
        let address = match reads_all && !reset_to_file && !new.address.is_empty() {
            true => Some(address::resolve("listener.address", &new.address).await?),
            false => None,
        };
        let edit = move |old: &Listener, stored: &mut StoredListener| {
            if reset_to_file {
                return overrides::reset(stored, &fields);
            }
            if reads_all && let Some(field) = changed_immutable(old, &new, address) {
                let remedy = match stored.is_declared() {
                    true => "change it in the configuration file",
                    false => "delete the listener and create it again",
                };
                return Err(invalid(field, format_args!("cannot change; {remedy}")));
            }
            overrides::set(&mut stored.record, &new, &fields);
            Ok(())
        };
        let listener = Some(self.update(name, edit).await?);
        Ok(UpdateListenerResponse { listener })
    }

    async fn delete_listener(
        &self,
        request: DeleteListenerRequest,
    ) -> Result<DeleteListenerResponse, ApiError> {
        let counters = self.delete(required("name", request.name)?).await?;
        Ok(DeleteListenerResponse { counters })
    }

    async fn list_connection_requests(
        &self,
        request: ListConnectionRequestsRequest,
    ) -> Result<ListConnectionRequestsResponse, ApiError> {
        let ListConnectionRequestsRequest { listener, page_size, page_token } = request;
        let page = Page::new(page_size, &page_token, ("requests", &listener))?;
        let (listener, after, limit) =
            (Some(listener).filter(|name| !name.is_empty()), page.after, page.limit());
        let mut requests = self
            .dataplane
            .call(move |node| node.requests(listener.as_deref(), after, limit))
            .await?;
        let next_page_token = page.finish(&mut requests, |request| request.id);
        let requests = requests.iter().map(|request| convert::request(request)).collect();
        Ok(ListConnectionRequestsResponse { requests, next_page_token })
    }

    async fn watch_connection_requests(
        &self,
        request: WatchConnectionRequestsRequest,
    ) -> Result<Responses<WatchConnectionRequestsResponse>, ApiError> {
        let listener = Some(request.listener).filter(|name| !name.is_empty());
        let changes = watch::requests(&self.dataplane, listener).await?;
        Ok(until_stopping(&self.context.stopping, changes))
    }

    async fn accept_connection_request(
        &self,
        request: AcceptConnectionRequestRequest,
    ) -> Result<AcceptConnectionRequestResponse, ApiError> {
        let id = fields::id("id", &request.id)?;
        let info = self.dataplane.call(move |node| Ok(node.accept(id)?.info())).await?;
        Ok(AcceptConnectionRequestResponse {
            connection: Some(connections::convert::connection(&info)),
        })
    }

    async fn reject_connection_request(
        &self,
        request: RejectConnectionRequestRequest,
    ) -> Result<RejectConnectionRequestResponse, ApiError> {
        let RejectConnectionRequestRequest { id, reason } = request;
        let id = fields::id("id", &id)?;
        self.dataplane.call(move |node| node.reject(id, &reason)).await?;
        Ok(RejectConnectionRequestResponse {})
    }
}

/// The first immutable field to which `new`, whose address is `address`, gives another value.
fn changed_immutable(
    old: &Listener,
    new: &Listener,
    address: Option<Address>,
) -> Option<&'static str> {
    // Port 0 means any port, so it matches the bound one.
    let is_bound = |address: Address| {
        old.address.parse().is_ok_and(|bound: Address| {
            address == bound || (address.port() == 0 && address.ip() == bound.ip())
        })
    };
    let transports = |listener: &Listener| BTreeSet::from_iter(listener.transports.clone());
    let is_followed = |new: &ListenerInterface| {
        old.interface.as_ref().is_some_and(|old| {
            old.name == new.name && old.ipv6 == new.ipv6 && [0, old.port].contains(&new.port)
        })
    };
    let changes = [
        ("listener.interface", !new.interface.as_ref().is_none_or(is_followed)),
        // An interface's address may have changed since the caller read it.
        ("listener.address", new.interface.is_none() && !address.is_none_or(is_bound)),
        ("listener.transports", !new.transports.is_empty() && transports(new) != transports(old)),
        ("listener.protocol", new.protocol != 0 && new.protocol != old.protocol),
        ("listener.echo", new.echo && !old.echo),
    ];
    changes.into_iter().find_map(|(field, changed)| changed.then_some(field))
}
