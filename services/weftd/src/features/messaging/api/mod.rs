//! MessagingService.

mod receive;
mod send;

use tonic::Streaming;
use weft::messaging::{self, PingOptions};
use weft_base::{
    calls,
    error::{Result, invalid, required},
    grpc::pagination::Page,
    telemetry::context,
    time::duration_to_proto,
};
use weft_proto::v1::*;

use super::{
    convert,
    errors::{call_error, ping_error},
    observer::PeerEvent,
    spans::CallSpan,
};
use crate::{
    dataplane::{address, fields, payload::time_limit},
    features::messaging::Messaging,
};

calls! {
    impl messaging_service_server::{MessagingService, MessagingServiceServer} for Messaging;

    create_peer(CreatePeerRequest) -> CreatePeerResponse: Admin, audit |it| Some(it.peer.as_ref()?.name.clone());
    get_peer(GetPeerRequest) -> GetPeerResponse: View;
    list_peers(ListPeersRequest) -> ListPeersResponse: View;
    delete_peer(DeletePeerRequest) -> DeletePeerResponse: Admin, audit |it| Some(it.name.clone());
    ping_peer(PingPeerRequest) -> PingPeerResponse: Data;
    send_message(Streaming<SendMessageRequest>) -> SendMessageResponse: Data;
    receive_messages(Streaming<ReceiveMessagesRequest>) -> ReceiveMessagesResponse as ReceiveMessagesStream: Data;
    list_channels(ListChannelsRequest) -> ListChannelsResponse: View;
    purge_channel(PurgeChannelRequest) -> PurgeChannelResponse: Data, audit |it| Some(it.channel?.to_string());
}

impl Messaging {
    fn if_on<T>(&self, request: T) -> Result<T> {
        self.require().map(|()| request)
    }

    async fn create_peer(&self, request: CreatePeerRequest) -> Result<CreatePeerResponse> {
        let CreatePeerRequest { peer, request_id } = self.if_on(request)?;
        let peer = peer.ok_or_else(|| invalid("peer", "is required"))?;
        let request_id = fields::request_id(request_id)?;
        let address = address::resolve("peer.address", &peer.address).await?;
        let peer = Some(self.create(peer, address, request_id).await?);
        Ok(CreatePeerResponse { peer })
    }

    async fn get_peer(&self, request: GetPeerRequest) -> Result<GetPeerResponse> {
        let name = required("name", self.if_on(request)?.name)?;
        Ok(GetPeerResponse { peer: Some(self.peer(name).await?) })
    }

    async fn list_peers(&self, request: ListPeersRequest) -> Result<ListPeersResponse> {
        let ListPeersRequest { page_size, page_token } = self.if_on(request)?;
        let page = Page::<String>::new(page_size, &page_token, "peers")?;
        let mut peers = self.peers(page.after.clone().unwrap_or_default(), page.limit()).await?;
        let next_page_token = page.finish(&mut peers, |peer| peer.name.clone());
        Ok(ListPeersResponse { peers, next_page_token })
    }

    async fn delete_peer(&self, request: DeletePeerRequest) -> Result<DeletePeerResponse> {
        let name = required("name", self.if_on(request)?.name)?;
        let counters = Some(self.delete(name).await?);
        Ok(DeletePeerResponse { counters })
    }

    async fn ping_peer(&self, request: PingPeerRequest) -> Result<PingPeerResponse> {
        let trace = context::current();
        let request = self.if_on(request)?;
        let name = required("name", request.name)?;
        let mut options = PingOptions::default();
        options.route = request.route.map(rail).transpose()?;
        options.probe = request.probe;
        options.timeout = time_limit("timeout", request.timeout, options.timeout)?;

        self.look_up_declared(&name).await?;
        let span = CallSpan::begin(&self.context.tracer, trace, "weft.ping", &name);
        let pong = self.run(async move |messenger| {
            let ping = messenger.ping(&name, options).map_err(|error| call_error(&name, error))?;
            ping.await.map_err(|error| ping_error(&name, &error))
        });
        let pong = pong.await;
        span.end(pong.as_ref().map(|pong| &pong.route));
        let pong = pong?;
        Ok(PingPeerResponse {
            route: Some(convert::route(&pong.route)),
            round_trip: Some(duration_to_proto(pong.round_trip)),
            attempts: pong.attempts,
        })
    }

    async fn list_channels(&self, request: ListChannelsRequest) -> Result<ListChannelsResponse> {
        let ListChannelsRequest { page_size, page_token } = self.if_on(request)?;
        let page = Page::<u32>::new(page_size, &page_token, "channels")?;
        let (after, limit) = (page.after, page.limit());
        let mut channels = self.call(move |it| it.channels(after, limit)).await?;
        let next_page_token = page.finish(&mut channels, |it| it.channel);
        let channels = channels.into_iter().map(convert::channel).collect();
        Ok(ListChannelsResponse { channels, next_page_token })
    }

    async fn purge_channel(&self, request: PurgeChannelRequest) -> Result<PurgeChannelResponse> {
        let channel =
            self.if_on(request)?.channel.ok_or_else(|| invalid("channel", "is required"))?;
        let purged = self.run(async move |it| Ok(it.purge(channel).await)).await?;
        let (message_count, payload_bytes) = (purged.messages as u64, purged.bytes);
        let message = format!("purged messages: {message_count}, with {payload_bytes} bytes");
        self.context.events.record(PeerEvent::ChannelPurged, channel.to_string(), message);
        let may_return = purged.may_return;
        Ok(PurgeChannelResponse { message_count, payload_bytes, may_return })
    }
}

fn rail(route: Route) -> Result<messaging::Route> {
    match route.kind() {
        RouteKind::Udp if route.port.is_empty() => Ok(messaging::Route::Udp),
        RouteKind::Udp => Ok(messaging::Route::Interface(route.port.into())),
        RouteKind::Verbs => match route.port.trim().parse::<weft::PortName>() {
            Ok(port) => Ok(messaging::Route::Verbs(port.into())),
            Err(error) => Err(invalid("route.port", error)),
        },
        _ => Err(invalid("route", "must be UDP, or verbs with a port")),
    }
}
