//! ListenerService: listeners, and the requests that they hold.

mod watch;

use std::collections::BTreeSet;

use tonic::{Request, Response, Status};
use weft::Address;
use weft_proto::v1::{
    listener_service_server::{ListenerService, ListenerServiceServer},
    *,
};

use super::{
    address,
    error::{invalid, required},
    mask::fields_to_update,
    page::Page,
    stream::{Responses, until_stopping},
};
use crate::{
    daemon::Daemon,
    dataplane::{Dataplane, convert, overrides, parse},
    store::listeners::StoredListener,
};

pub(crate) struct Listeners {
    daemon: Daemon,
    dataplane: Dataplane,
}

pub(crate) fn service(daemon: Daemon, dataplane: Dataplane) -> ListenerServiceServer<Listeners> {
    ListenerServiceServer::new(Listeners { daemon, dataplane })
}

#[tonic::async_trait]
impl ListenerService for Listeners {
    async fn create_listener(
        &self,
        request: Request<CreateListenerRequest>,
    ) -> Result<Response<CreateListenerResponse>, Status> {
        let CreateListenerRequest { listener, request_id } = request.into_inner();
        let listener = listener.ok_or_else(|| invalid("listener", "is required"))?;
        let request_id = parse::request_id(request_id)?;
        let address = match &listener.interface {
            None => address::resolve("listener.address", &listener.address).await?,
            Some(interface) if listener.address.is_empty() => parse::wildcard(interface)?,
            Some(_) => {
                return Err(invalid("listener.address", "cannot be given with an interface"));
            }
        };
        let options = parse::listener(&listener, address)?;
        let listener = Some(self.dataplane.create_listener(options, request_id, &listener).await?);
        Ok(Response::new(CreateListenerResponse { listener }))
    }

    async fn get_listener(
        &self,
        request: Request<GetListenerRequest>,
    ) -> Result<Response<GetListenerResponse>, Status> {
        let listener =
            Some(self.dataplane.listener(required("name", request.into_inner().name)?).await?);
        Ok(Response::new(GetListenerResponse { listener }))
    }

    async fn list_listeners(
        &self,
        request: Request<ListListenersRequest>,
    ) -> Result<Response<ListListenersResponse>, Status> {
        let ListListenersRequest { page_size, page_token } = request.into_inner();
        let page = Page::<String>::new(page_size, &page_token, "listeners")?;
        let mut listeners = self
            .dataplane
            .listeners(page.after.as_deref().unwrap_or(""), page.limit() as u32)
            .await?;
        let next_page_token = page.finish(&mut listeners, |listener| listener.name.clone());
        Ok(Response::new(ListListenersResponse { listeners, next_page_token }))
    }

    async fn update_listener(
        &self,
        request: Request<UpdateListenerRequest>,
    ) -> Result<Response<UpdateListenerResponse>, Status> {
        let UpdateListenerRequest { listener, update_mask, reset_to_file } = request.into_inner();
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
        let listener = Some(self.dataplane.update_listener(name, edit).await?);
        Ok(Response::new(UpdateListenerResponse { listener }))
    }

    async fn delete_listener(
        &self,
        request: Request<DeleteListenerRequest>,
    ) -> Result<Response<DeleteListenerResponse>, Status> {
        let counters = Some(
            self.dataplane.delete_listener(required("name", request.into_inner().name)?).await?,
        );
        Ok(Response::new(DeleteListenerResponse { counters }))
    }

    async fn list_connection_requests(
        &self,
        request: Request<ListConnectionRequestsRequest>,
    ) -> Result<Response<ListConnectionRequestsResponse>, Status> {
        let ListConnectionRequestsRequest { listener, page_size, page_token } =
            request.into_inner();
        let page = Page::new(page_size, &page_token, ("requests", &listener))?;
        let (listener, after, limit) =
            (Some(listener).filter(|name| !name.is_empty()), page.after, page.limit());
        let mut requests = self
            .dataplane
            .call(move |node| node.requests(listener.as_deref(), after, limit))
            .await?;
        let next_page_token = page.finish(&mut requests, |request| request.id);
        let requests = requests.iter().map(|request| convert::request(request)).collect();
        Ok(Response::new(ListConnectionRequestsResponse { requests, next_page_token }))
    }

    type WatchConnectionRequestsStream = Responses<WatchConnectionRequestsResponse>;

    async fn watch_connection_requests(
        &self,
        request: Request<WatchConnectionRequestsRequest>,
    ) -> Result<Response<Self::WatchConnectionRequestsStream>, Status> {
        let listener = Some(request.into_inner().listener).filter(|name| !name.is_empty());
        let changes = watch::requests(&self.dataplane, listener).await?;
        Ok(Response::new(until_stopping(&self.daemon.stopping, changes)))
    }

    async fn accept_connection_request(
        &self,
        request: Request<AcceptConnectionRequestRequest>,
    ) -> Result<Response<AcceptConnectionRequestResponse>, Status> {
        let id = parse::id("id", &request.into_inner().id)?;
        let info = self.dataplane.call(move |node| Ok(node.accept(id)?.info())).await?;
        Ok(Response::new(AcceptConnectionRequestResponse {
            connection: Some(convert::connection(&info)),
        }))
    }

    async fn reject_connection_request(
        &self,
        request: Request<RejectConnectionRequestRequest>,
    ) -> Result<Response<RejectConnectionRequestResponse>, Status> {
        let RejectConnectionRequestRequest { id, reason } = request.into_inner();
        let id = parse::id("id", &id)?;
        self.dataplane.call(move |node| node.reject(id, &reason)).await?;
        Ok(Response::new(RejectConnectionRequestResponse {}))
    }
}

/// The first immutable field to which `new`, whose address is `address`, gives another value.
fn changed_immutable(
    old: &Listener,
    new: &Listener,
    address: Option<Address>,
) -> Option<&'static str> {
    // Port 0 asks for any port, which the bound one is.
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
