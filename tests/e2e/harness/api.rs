//! The calls about listeners and connections, without their wrappers.

use bytes::Bytes;
use pbjson_types::FieldMask;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming, transport::Channel};
use weft_proto::v1::{
    connection_service_client::ConnectionServiceClient,
    listener_service_client::ListenerServiceClient, transfer_service_client::TransferServiceClient,
    *,
};

use super::{TIMEOUT, eventually, in_time};

pub(crate) fn millis(count: u64) -> Option<pbjson_types::Duration> {
    Some(std::time::Duration::from_millis(count).into())
}

/// A daemon's API, wherever the daemon runs.
#[derive(Clone)]
pub(crate) struct Api(pub(crate) Channel);

impl Api {
    pub(crate) fn listeners(&self) -> ListenerServiceClient<Channel> {
        ListenerServiceClient::new(self.0.clone())
    }

    pub(crate) fn connections(&self) -> ConnectionServiceClient<Channel> {
        ConnectionServiceClient::new(self.0.clone())
    }

    pub(crate) fn transfers(&self) -> TransferServiceClient<Channel> {
        TransferServiceClient::new(self.0.clone())
    }

    pub(crate) async fn listen(&self, listener: Listener) -> Result<Listener, Status> {
        let request = CreateListenerRequest { listener: Some(listener), ..Default::default() };
        Ok(self.listeners().create_listener(request).await?.into_inner().listener.unwrap())
    }

    pub(crate) async fn listener(&self, name: &str) -> Result<Listener, Status> {
        let request = GetListenerRequest { name: name.into() };
        Ok(self.listeners().get_listener(request).await?.into_inner().listener.unwrap())
    }

    pub(crate) async fn all_listeners(&self) -> Vec<Listener> {
        let page = self.listeners().list_listeners(ListListenersRequest::default()).await;
        page.unwrap().into_inner().listeners
    }

    pub(crate) async fn update(
        &self,
        listener: Listener,
        fields: &[&str],
    ) -> Result<Listener, Status> {
        let update_mask =
            Some(FieldMask { paths: fields.iter().map(|&field| field.into()).collect() });
        let request =
            UpdateListenerRequest { listener: Some(listener), update_mask, reset_to_file: false };
        Ok(self.listeners().update_listener(request).await?.into_inner().listener.unwrap())
    }

    pub(crate) async fn delete(&self, name: &str) -> Result<ListenerCounters, Status> {
        let request = DeleteListenerRequest { name: name.into() };
        Ok(self.listeners().delete_listener(request).await?.into_inner().counters.unwrap())
    }

    /// Waits until the listener's counters are as `wanted`.
    pub(crate) async fn counters(
        &self,
        name: &str,
        wanted: impl Fn(&ListenerCounters) -> bool,
    ) -> ListenerCounters {
        eventually("a listener's counters", async || {
            self.listener(name).await.unwrap().counters.filter(&wanted)
        })
        .await
    }

    /// Waits until exactly `count` requests wait, which must fit one page.
    pub(crate) async fn requests(&self, count: usize) -> Vec<ConnectionRequest> {
        let request = ListConnectionRequestsRequest { page_size: 1000, ..Default::default() };
        eventually("requests", async || {
            let page = self.listeners().list_connection_requests(request.clone()).await.unwrap();
            Some(page.into_inner().requests).filter(|requests| requests.len() == count)
        })
        .await
    }

    pub(crate) async fn accept(&self, id: &str) -> Result<Connection, Status> {
        let request = AcceptConnectionRequestRequest { id: id.into() };
        let accepted = self.listeners().accept_connection_request(request).await?;
        Ok(accepted.into_inner().connection.unwrap())
    }

    pub(crate) async fn reject(&self, id: &str, reason: &str) -> Result<(), Status> {
        let request = RejectConnectionRequestRequest { id: id.into(), reason: reason.into() };
        self.listeners().reject_connection_request(request).await.map(drop)
    }

    pub(crate) async fn connect(
        &self,
        request: CreateConnectionRequest,
    ) -> Result<Connection, Status> {
        Ok(self.connections().create_connection(request).await?.into_inner().connection.unwrap())
    }

    /// Connects with every default.
    pub(crate) async fn dial(&self, address: &str) -> Result<Connection, Status> {
        self.connect(CreateConnectionRequest { address: address.into(), ..Default::default() })
            .await
    }

    /// Starts to connect, and gives the id.
    pub(crate) async fn begin(&self, request: CreateConnectionRequest) -> String {
        self.connect(CreateConnectionRequest { no_wait: true, ..request }).await.unwrap().id
    }

    pub(crate) async fn connection(&self, id: &str) -> Result<Connection, Status> {
        let request = GetConnectionRequest { id: id.into() };
        Ok(self.connections().get_connection(request).await?.into_inner().connection.unwrap())
    }

    /// Waits until the connection is as `wanted`.
    pub(crate) async fn until(&self, id: &str, wanted: impl Fn(&Connection) -> bool) -> Connection {
        eventually("a connection to change", async || {
            self.connection(id).await.ok().filter(&wanted)
        })
        .await
    }

    /// Waits until the connection's counters are as `wanted`.
    pub(crate) async fn traffic(
        &self,
        id: &str,
        wanted: impl Fn(ConnectionCounters) -> bool,
    ) -> ConnectionCounters {
        self.until(id, |connection| wanted(connection.counters.unwrap())).await.counters.unwrap()
    }

    pub(crate) async fn established(&self, id: &str) -> Connection {
        let settled =
            self.until(id, |connection| connection.state() != ConnectionState::Connecting).await;
        assert_eq!(settled.state(), ConnectionState::Established, "{settled:#?}");
        settled
    }

    pub(crate) async fn end(&self, id: &str) -> ConnectionEnd {
        self.until(id, |connection| connection.end_time.is_some()).await.end.unwrap()
    }

    /// Follows every page.
    pub(crate) async fn list(&self, mut request: ListConnectionsRequest) -> Vec<Connection> {
        let mut all = Vec::new();
        loop {
            let page =
                self.connections().list_connections(request.clone()).await.unwrap().into_inner();
            all.extend(page.connections);
            if page.next_page_token.is_empty() {
                return all;
            }
            request.page_token = page.next_page_token;
        }
    }

    /// Waits until no connection is still being set up, and gives them all, newest first.
    pub(crate) async fn settled(&self) -> Vec<Connection> {
        let states = vec![ConnectionState::Connecting.into()];
        let connecting = ListConnectionsRequest { states, page_size: 1, ..Default::default() };
        eventually("connections to settle", async || {
            let page = self.connections().list_connections(connecting.clone()).await.unwrap();
            page.into_inner().connections.is_empty().then_some(())
        })
        .await;
        self.list(ListConnectionsRequest { page_size: 1000, ..Default::default() }).await
    }

    pub(crate) async fn close(&self, id: &str, force: bool) -> Result<ConnectionEnd, Status> {
        let request = CloseConnectionRequest { id: id.into(), force };
        let closed = self.connections().close_connection(request).await?;
        Ok(closed.into_inner().connection.unwrap().end.unwrap())
    }

    pub(crate) async fn send(
        &self,
        id: &str,
        tag: u64,
        payload: impl Into<Bytes>,
    ) -> Result<(), Status> {
        self.send_within(TIMEOUT.as_millis() as u64, id, tag, payload.into()).await
    }

    pub(crate) async fn send_within(
        &self,
        ms: u64,
        id: &str,
        tag: u64,
        payload: Bytes,
    ) -> Result<(), Status> {
        let length = Some(payload.len() as u64);
        let first = SendRequest {
            connection_id: id.into(),
            tag,
            timeout: millis(ms),
            length,
            ..Default::default()
        };
        let chunks = payload
            .chunks(1 << 20)
            .map(|chunk| SendRequest { data: payload.slice_ref(chunk), ..Default::default() });
        let items: Vec<_> = [first].into_iter().chain(chunks).collect();
        let sent = self.transfers().send(tokio_stream::iter(items)).await?;
        assert_eq!(Some(sent.into_inner().length), length);
        Ok(())
    }

    pub(crate) async fn assert_echo(&self, id: &str, tag: u64, text: &'static str) {
        self.send(id, tag, text).await.unwrap();
        assert_eq!(self.receive(id).await.unwrap(), (tag, text.into()));
    }

    /// The tag and the payload of the next message.
    pub(crate) async fn receive(&self, id: &str) -> Result<(u64, Bytes), Status> {
        self.receive_with(ReceiveRequest { connection_id: id.into(), ..Default::default() }).await
    }

    pub(crate) async fn receive_with(
        &self,
        request: ReceiveRequest,
    ) -> Result<(u64, Bytes), Status> {
        let mut lease = self.begin_receive(request).await?;
        let message = lease.read().await?;
        lease.acknowledge().await?;
        Ok(message)
    }

    /// Returns once the daemon has a message for this call.
    pub(crate) async fn begin_receive(&self, mut request: ReceiveRequest) -> Result<Lease, Status> {
        request.timeout.get_or_insert(TIMEOUT.into());
        let (items, stream) = mpsc::channel(1);
        items.send(request).await.unwrap();
        let chunks = self.transfers().receive(ReceiverStream::new(stream)).await?.into_inner();
        Ok(Lease { items, chunks })
    }
}

/// A Receive call that has a message, and has not consumed it.
pub(crate) struct Lease {
    pub(crate) items: mpsc::Sender<ReceiveRequest>,
    pub(crate) chunks: Streaming<ReceiveResponse>,
}

impl Lease {
    pub(crate) async fn read(&mut self) -> Result<(u64, Bytes), Status> {
        let first = in_time("a chunk", self.chunks.message()).await?.unwrap();
        let mut payload = first.data.to_vec();
        while (payload.len() as u64) < first.length {
            payload
                .extend_from_slice(&in_time("a chunk", self.chunks.message()).await?.unwrap().data);
        }
        assert_eq!(payload.len() as u64, first.length);
        Ok((first.tag, payload.into()))
    }

    pub(crate) async fn acknowledge(mut self) -> Result<(), Status> {
        // If the call has ended, its status says why.
        let _ = self.items.send(ReceiveRequest { acknowledge: true, ..Default::default() }).await;
        assert_eq!(in_time("the status", self.chunks.message()).await?, None);
        Ok(())
    }
}
