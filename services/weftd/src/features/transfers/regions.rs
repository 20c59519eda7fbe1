//! This node's own regions.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::timeout;
use tonic::Streaming;
use weft::{Atomics, Error, Node, RegionInfo};
use weft_base::{
    error::{ApiError, Result, failure, invalid},
    grpc::{pagination::Page, stream::Responses},
};
use weft_proto::v1::*;

use super::{TransferEvent, TransferReason, Transfers, convert, copy};
use crate::dataplane::{
    errors::{error_within, library_error, reused_request_id},
    fields,
    payload::{
        DEFAULT_TIMEOUT, download,
        upload::{Until, next_item, not_uploaded},
    },
};

const CHOICE_TIMEOUT: Duration = Duration::from_secs(10);

/// The request that created each region. Only the worker changes this, in step with the regions.
pub(super) type Origins = Arc<Mutex<HashMap<String, CreateRegionRequest>>>;

impl Transfers {
    pub(super) async fn create_region(
        &self,
        request: CreateRegionRequest,
    ) -> Result<CreateRegionResponse> {
        let region = request.region.clone().ok_or_else(|| invalid("region", "is required"))?;
        // Drop the output-only fields, which could be of any size.
        let region = Region { grants: Vec::new(), create_time: None, ..region };
        let mut options = convert::options(&region);
        if options.atomics == Atomics::Auto {
            options.atomics = self.choose_atomics().await?;
        }
        let request_id = fields::request_id(request.request_id)?;
        let request = CreateRegionRequest { region: Some(region), request_id };
        let (origins, events) = (self.origins.clone(), self.events.clone());
        let create = self.dataplane.run(async move |node| {
            let mut origins = origins.lock();
            let is_retry = |earlier: &&CreateRegionRequest| {
                !request.request_id.is_empty() && earlier.request_id == request.request_id
            };
            match origins.get(&options.name).filter(is_retry) {
                Some(earlier) if *earlier == request => return describe(&node, &options.name),
                Some(_) => return Err(reused_request_id("this region")),
                None => {}
            }
            let region = convert::region(&node.register(options).map_err(of_create)?.info());
            origins.insert(region.name.clone(), request);
            let message =
                format!("created: {} bytes, atomics by {}", region.length, region.atomics);
            events.record_decision(TransferEvent::RegionCreated, &region.name, message);
            Ok(region)
        });
        Ok(CreateRegionResponse { region: Some(create.await?) })
    }

    /// Off the worker, since it reads each port's state.
    async fn choose_atomics(&self) -> Result<Atomics> {
        match self.default_atomics.fresh(CHOICE_TIMEOUT).await.as_deref().map(|it| &it.value) {
            Some(Ok(atomics)) => Ok(atomics.clone()),
            // The worker meets the same shortage at once, and reports it.
            Some(Err(_)) => Ok(Atomics::Auto),
            None => Err(failure(
                TransferReason::DeviceHung,
                "an RDMA device does not answer, so name the one for the region's atomics",
                &[],
            )),
        }
    }

    pub(super) async fn get_region(&self, request: GetRegionRequest) -> Result<GetRegionResponse> {
        let region = self.dataplane.run(async move |node| describe(&node, &request.name)).await?;
        Ok(GetRegionResponse { region: Some(region) })
    }

    pub(super) async fn list_regions(
        &self,
        request: ListRegionsRequest,
    ) -> Result<ListRegionsResponse> {
        let page = Page::<String>::new(request.page_size, &request.page_token, "regions")?;
        let all = self.dataplane.call(|node| Ok(node.regions())).await?;
        let is_later = |info: &&RegionInfo| page.after.as_ref().is_none_or(|it| info.name > *it);
        let mut regions: Vec<_> =
            all.iter().filter(is_later).take(page.limit()).map(convert::region).collect();
        let next_page_token = page.finish(&mut regions, |region| region.name.clone());
        Ok(ListRegionsResponse { regions, next_page_token })
    }

    pub(super) async fn grant_region(
        &self,
        request: GrantRegionRequest,
    ) -> Result<GrantRegionResponse> {
        let grant = request.grant.unwrap_or_default();
        let (is_public, (grantee, rights)) = (grant.public, convert::parse_grant(grant)?);
        let events = self.events.clone();
        let grant = self.dataplane.run(async move |node| {
            let before = node.region(&request.name).map_err(library_error)?.info();
            let set = if is_public { Node::grant_public } else { Node::grant };
            let info = set(&node, &request.name, &grantee, rights).map_err(of_grant)?;
            if (&info.grants, &info.public) != (&before.grants, &before.public) {
                let (kind, message) = convert::tell_of_grant(&grantee, rights, is_public);
                events.record_decision(kind, &info.name, message);
            }
            Ok(info)
        });
        Ok(GrantRegionResponse { region: Some(convert::region(&grant.await?)) })
    }

    pub(super) async fn release_region(
        &self,
        request: ReleaseRegionRequest,
    ) -> Result<ReleaseRegionResponse> {
        let (origins, events) = (self.origins.clone(), self.events.clone());
        let release = self.dataplane.call(move |node| {
            let info = node.release_region(&request.name)?;
            origins.lock().remove(&info.name);
            events.record_decision(TransferEvent::RegionReleased, &info.name, "released".into());
            Ok(info)
        });
        Ok(ReleaseRegionResponse { region: Some(convert::region(&release.await?)) })
    }

    pub(super) async fn read_region(
        &self,
        request: ReadRegionRequest,
    ) -> Result<Responses<ReadRegionResponse>> {
        let (ReadRegionRequest { name, offset, length }, uploads) = (request, self.uploads.clone());
        let read = self.dataplane.run(async move |node| {
            let region = node.region(&name).map_err(library_error)?;
            let length =
                length.unwrap_or_else(|| (region.info().len as u64).saturating_sub(offset));
            let share = uploads.share(length)?;
            let payload = copy::read(region, offset as usize, length as usize).await;
            Ok((payload.map_err(library_error)?, share))
        });
        let (payload, share) = read.await?;
        Ok(download::serve(payload, share, |length, data| ReadRegionResponse { length, data }))
    }

    pub(super) async fn write_region(
        &self,
        mut items: Streaming<WriteRegionRequest>,
    ) -> Result<WriteRegionResponse> {
        let gather = async {
            let first = next_item(&mut items).await?.unwrap_or_default();
            let upload = self.uploads.begin(first.length)?;
            let payload = upload.gather(first.data, &mut items, |it| it.data, Until::EndOfStream);
            Ok::<_, ApiError>((first.name, first.offset as usize, payload.await?))
        };
        let (name, offset, payload) =
            timeout(DEFAULT_TIMEOUT, gather).await.map_err(not_uploaded)??;
        let length = payload.len() as u64;
        let write = self.dataplane.run(async move |node| {
            let region = node.region(&name).map_err(library_error)?;
            copy::write(region, offset, payload).await.map_err(library_error)
        });
        write.await?;
        Ok(WriteRegionResponse { length })
    }
}

fn describe(node: &Node, name: &str) -> Result<Region> {
    Ok(convert::region(&node.region(name).map_err(library_error)?.info()))
}

fn of_create(error: Error) -> ApiError {
    match error {
        Error::Invalid { field: "len", problem } => invalid("region.length", problem),
        error => error_within("region", error),
    }
}

fn of_grant(error: Error) -> ApiError {
    match error {
        Error::Invalid { .. } => invalid("grant", format_args!("the {error}")),
        error => library_error(error),
    }
}
