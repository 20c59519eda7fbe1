//! The calls about regions, remote memory and flow, without their wrappers.

use bytes::Bytes;
use futures_util::TryStreamExt;
use tonic::Status;
use weft_proto::v1::*;

use super::{Api, TIMEOUT};

pub(crate) const ALL_RIGHTS: Rights = Rights { read: true, write: true, atomic: true };

impl Api {
    pub(crate) async fn create_region(
        &self,
        name: &str,
        length: u64,
        atomics: &str,
    ) -> Result<Region, Status> {
        let (name, atomics) = (name.into(), atomics.into());
        let region = Some(Region { name, length, atomics, ..Default::default() });
        let request = CreateRegionRequest { region, ..Default::default() };
        Ok(self.transfers().create_region(request).await?.into_inner().region.unwrap())
    }

    /// To a listener it is public, since most tests have no cluster key.
    pub(crate) async fn grant(
        &self,
        name: &str,
        grantee: grant::Grantee,
        rights: Rights,
    ) -> Result<Region, Status> {
        let public = matches!(grantee, grant::Grantee::Listener(_));
        self.set_grant(name, Grant { grantee: Some(grantee), rights: Some(rights), public }).await
    }

    pub(crate) async fn set_grant(&self, name: &str, grant: Grant) -> Result<Region, Status> {
        let grant = Some(grant);
        let request = GrantRegionRequest { name: name.into(), grant };
        Ok(self.transfers().grant_region(request).await?.into_inner().region.unwrap())
    }

    /// All of one of its own regions.
    pub(crate) async fn read_region(&self, name: &str) -> Result<Vec<u8>, Status> {
        let request = ReadRegionRequest { name: name.into(), ..Default::default() };
        let items = self.transfers().read_region(request).await?.into_inner();
        items.map_ok(|item| item.data.to_vec()).try_concat().await
    }

    pub(crate) async fn put(
        &self,
        id: &str,
        region: &str,
        offset: u64,
        payload: impl Into<Bytes>,
    ) -> Result<(), Status> {
        let payload = payload.into();
        let first = PutRequest {
            connection_id: id.into(),
            region: region.into(),
            offset,
            length: Some(payload.len() as u64),
            timeout: Some(TIMEOUT.into()),
            ..Default::default()
        };
        let chunk = |chunk| PutRequest { data: payload.slice_ref(chunk), ..Default::default() };
        let items: Vec<_> = [first].into_iter().chain(payload.chunks(1 << 20).map(chunk)).collect();
        self.transfers().put(tokio_stream::iter(items)).await.map(drop)
    }

    pub(crate) async fn get(
        &self,
        id: &str,
        region: &str,
        offset: u64,
        length: Option<u64>,
    ) -> Result<Vec<u8>, Status> {
        let (connection_id, region, timeout) = (id.into(), region.into(), Some(TIMEOUT.into()));
        let request = GetRequest { connection_id, region, offset, length, timeout };
        let items = self.transfers().get(request).await?.into_inner();
        items.map_ok(|item| item.data.to_vec()).try_concat().await
    }

    pub(crate) async fn atomic(&self, request: AtomicRequest) -> Result<Option<u64>, Status> {
        Ok(self.transfers().atomic(request).await?.into_inner().previous)
    }

    pub(crate) async fn discard(&self, id: &str) -> Result<u64, Status> {
        let connections = Some(discard_unread_messages_request::Connections::Id(id.into()));
        let request = DiscardUnreadMessagesRequest { connections };
        Ok(self.connections().discard_unread_messages(request).await?.into_inner().messages)
    }

    pub(crate) async fn flush(&self, id: &str) -> Result<(), Status> {
        let request = FlushRequest { connection_id: id.into(), timeout: Some(TIMEOUT.into()) };
        self.transfers().flush(request).await.map(drop)
    }

    pub(crate) async fn check(&self, id: &str) -> Result<(), Status> {
        let request = CheckRequest { connection_id: id.into(), timeout: Some(TIMEOUT.into()) };
        self.transfers().check(request).await.map(drop)
    }

    pub(crate) async fn send_active(
        &self,
        id: &str,
        handler: u32,
        data: impl Into<Bytes>,
    ) -> Result<(), Status> {
        let (connection_id, data, timeout) = (id.into(), data.into(), Some(TIMEOUT.into()));
        let request = SendActiveRequest { connection_id, handler, data, timeout };
        self.transfers().send_active(request).await.map(drop)
    }

    /// Gives the message, and the status of the call that did or did not acknowledge it.
    pub(crate) async fn receive_active(
        &self,
        handler: u32,
        acknowledge: bool,
    ) -> (ReceiveActiveResponse, Result<(), Status>) {
        let timeout = Some(TIMEOUT.into());
        let request = ReceiveActiveRequest { handler, acknowledge, timeout, ..Default::default() };
        let call = self.transfers().receive_active(tokio_stream::once(request)).await;
        let mut items = call.unwrap().into_inner();
        (items.message().await.unwrap().unwrap(), items.message().await.map(drop))
    }
}
