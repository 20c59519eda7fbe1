//! The calls about peers and messages, without their wrappers.

use bytes::Bytes;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming, transport::Channel};
use weft_proto::v1::{
    messaging_service_client::MessagingServiceClient, node_service_client::NodeServiceClient, *,
};

use super::{Api, TIMEOUT, eventually, in_time};

/// Bytes that differ for each length, and in which a misplaced fragment shows.
pub(crate) fn noise(length: usize) -> Bytes {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes.into()
}

impl Api {
    pub(crate) fn messaging(&self) -> MessagingServiceClient<Channel> {
        MessagingServiceClient::new(self.0.clone())
    }

    /// The node's own part in messaging.
    pub(crate) async fn messaging_status(&self) -> Messaging {
        let node = NodeServiceClient::new(self.0.clone()).get_node(GetNodeRequest {}).await;
        node.unwrap().into_inner().node.unwrap().messaging.unwrap()
    }

    pub(crate) async fn add_peer(&self, name: &str, address: &str) -> Result<Peer, Status> {
        let peer = Peer { name: name.into(), address: address.into(), ..Default::default() };
        self.create_peer(peer, "").await
    }

    pub(crate) async fn create_peer(&self, peer: Peer, request_id: &str) -> Result<Peer, Status> {
        let request = CreatePeerRequest { peer: Some(peer), request_id: request_id.into() };
        Ok(self.messaging().create_peer(request).await?.into_inner().peer.unwrap())
    }

    pub(crate) async fn peer(&self, name: &str) -> Result<Peer, Status> {
        let request = GetPeerRequest { name: name.into() };
        Ok(self.messaging().get_peer(request).await?.into_inner().peer.unwrap())
    }

    /// Waits until the peer is as `wanted`.
    pub(crate) async fn peer_when(&self, name: &str, wanted: impl Fn(&Peer) -> bool) -> Peer {
        eventually("a peer to change", async || self.peer(name).await.ok().filter(&wanted)).await
    }

    pub(crate) async fn delete_peer(&self, name: &str) -> Result<PeerCounters, Status> {
        let request = DeletePeerRequest { name: name.into() };
        Ok(self.messaging().delete_peer(request).await?.into_inner().counters.unwrap())
    }

    pub(crate) async fn ping(&self, name: &str) -> Result<PingPeerResponse, Status> {
        let timeout = Some(TIMEOUT.into());
        let request = PingPeerRequest { name: name.into(), timeout, ..Default::default() };
        Ok(self.messaging().ping_peer(request).await?.into_inner())
    }

    pub(crate) async fn probes(&self) -> Result<GetProbeResultsResponse, Status> {
        let mut probes = probe_service_client::ProbeServiceClient::new(self.0.clone());
        Ok(probes.get_probe_results(GetProbeResultsRequest {}).await?.into_inner())
    }

    /// Sends on channel 0, and gives the route.
    pub(crate) async fn send_message(
        &self,
        peer: &str,
        tag: u64,
        payload: impl Into<Bytes>,
    ) -> Result<Route, Status> {
        let first = SendMessageRequest { peer: peer.into(), tag, ..Default::default() };
        self.send_message_with(first, payload.into()).await
    }

    pub(crate) async fn send_message_with(
        &self,
        mut first: SendMessageRequest,
        payload: Bytes,
    ) -> Result<Route, Status> {
        first.length = Some(payload.len() as u64);
        first.timeout.get_or_insert(TIMEOUT.into());
        let chunks = payload.chunks(1 << 20).map(|chunk| payload.slice_ref(chunk));
        let chunks = chunks.map(|data| SendMessageRequest { data, ..Default::default() });
        let items: Vec<_> = [first].into_iter().chain(chunks).collect();
        let sent = self.messaging().send_message(tokio_stream::iter(items)).await?.into_inner();
        assert_eq!(sent.length, payload.len() as u64);
        Ok(sent.route.unwrap())
    }

    /// Consumes the next message on channel 0, and gives it whole.
    pub(crate) async fn receive_message(&self) -> Result<ReceiveMessagesResponse, Status> {
        self.receive_message_with(ReceiveMessagesRequest::default()).await
    }

    pub(crate) async fn receive_message_with(
        &self,
        mut request: ReceiveMessagesRequest,
    ) -> Result<ReceiveMessagesResponse, Status> {
        request.timeout.get_or_insert(TIMEOUT.into());
        let mut receiver = self.receiver(request).await?;
        let message = receiver.take().await?;
        assert_eq!(receiver.read().await?, None);
        Ok(message)
    }

    pub(crate) async fn receiver(
        &self,
        request: ReceiveMessagesRequest,
    ) -> Result<Receiver, Status> {
        let (items, stream) = mpsc::channel(1);
        items.send(request).await.unwrap();
        let chunks = self.messaging().receive_messages(ReceiverStream::new(stream)).await?;
        Ok(Receiver { items, chunks: chunks.into_inner() })
    }
}

/// A ReceiveMessages call. Dropping it cancels it.
pub(crate) struct Receiver {
    items: mpsc::Sender<ReceiveMessagesRequest>,
    chunks: Streaming<ReceiveMessagesResponse>,
}

impl Receiver {
    /// The next message, whole and not acknowledged, or `None` after the status OK.
    pub(crate) async fn read(&mut self) -> Result<Option<ReceiveMessagesResponse>, Status> {
        let Some(first) = in_time("a message", self.chunks.message()).await? else {
            return Ok(None);
        };
        let mut data = first.data.to_vec();
        while (data.len() as u64) < first.length {
            data.extend_from_slice(&in_time("a chunk", self.chunks.message()).await?.unwrap().data);
        }
        assert_eq!(data.len() as u64, first.length);
        Ok(Some(ReceiveMessagesResponse { data: data.into(), ..first }))
    }

    /// Reads the next message, and acknowledges it.
    pub(crate) async fn take(&mut self) -> Result<ReceiveMessagesResponse, Status> {
        let message = self.read().await?.expect("the call ended without a message");
        self.acknowledge().await;
        Ok(message)
    }

    /// If the call has ended, its status says why.
    pub(crate) async fn acknowledge(&self) {
        let item = ReceiveMessagesRequest { acknowledge: true, ..Default::default() };
        let _ = self.items.send(item).await;
    }
}
