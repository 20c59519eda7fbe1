//! ProbeService: the mesh's results.

use tonic::{Request, Response, Status};
use weft_proto::v1::{
    GetProbeResultsRequest, GetProbeResultsResponse,
    probe_service_server::{ProbeService, ProbeServiceServer},
};

use crate::mesh::Mesh;

pub(crate) fn service(mesh: Mesh) -> ProbeServiceServer<Mesh> {
    ProbeServiceServer::new(mesh)
}

#[tonic::async_trait]
impl ProbeService for Mesh {
    async fn get_probe_results(
        &self,
        _: Request<GetProbeResultsRequest>,
    ) -> Result<Response<GetProbeResultsResponse>, Status> {
        self.results().await.map(Response::new)
    }
}
