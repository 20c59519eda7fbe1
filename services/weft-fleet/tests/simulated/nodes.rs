//! Simulated daemons, which serve probe results and jobs on loopback.

#[expect(dead_code, reason = "the diagnosis's own tests use more of it")]
#[path = "../../../diagnosis/tests/fleets/fleet.rs"]
mod fleet;

use std::{net::SocketAddr, sync::Arc, time::SystemTime};

use parking_lot::Mutex;
use tonic::{
    Request, Response, Status,
    transport::{Server, server::TcpIncoming},
};
use weft_client::time::timestamp;
use weft_proto::v1::{
    job_service_server::{JobService, JobServiceServer},
    probe_service_server::{ProbeService, ProbeServiceServer},
    *,
};

pub(crate) use self::fleet::{Fleet, Kind, Scope};

/// What one daemon answers.
#[derive(Clone, Default)]
pub(crate) struct Node(pub(crate) Arc<Mutex<(GetProbeResultsResponse, Vec<Job>)>>);

impl Node {
    pub(crate) fn serve(
        &self,
        mut server: Server,
        address: SocketAddr,
    ) -> std::io::Result<SocketAddr> {
        let incoming = TcpIncoming::bind(address)?.with_nodelay(Some(true));
        let (address, probes) = (incoming.local_addr()?, ProbeServiceServer::new(self.clone()));
        let router = server.add_service(probes).add_service(JobServiceServer::new(self.clone()));
        tokio::spawn(router.serve_with_incoming(incoming));
        Ok(address)
    }

    fn report(&self, job: Option<Job>) -> JobReport {
        let (node, time) = (self.0.lock().0.node.clone(), Some(timestamp(SystemTime::now())));
        JobReport { node, time, job, ..Default::default() }
    }
}

/// Gives each node its part of a fleet with two rails and these faults.
pub(crate) fn simulate(nodes: &[Node], faults: impl IntoIterator<Item = (Kind, Scope)>) {
    let with = |fleet: Fleet, (kind, scope)| fleet.with(kind, scope, 90.0);
    let gathered = faults.into_iter().fold(Fleet::new(nodes.len(), 2, true, 0), with).gather();
    nodes.iter().zip(gathered.nodes).for_each(|(node, results)| node.0.lock().0 = results);
}

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl ProbeService for Node {
    async fn get_probe_results(
        &self,
        _: Request<GetProbeResultsRequest>,
    ) -> Reply<GetProbeResultsResponse> {
        Ok(self.0.lock().0.clone().into())
    }
}

#[tonic::async_trait]
impl JobService for Node {
    async fn list_jobs(&self, _: Request<ListJobsRequest>) -> Reply<ListJobsResponse> {
        Ok(ListJobsResponse { jobs: self.0.lock().1.clone(), ..Default::default() }.into())
    }

    async fn get_job(&self, _: Request<GetJobRequest>) -> Reply<GetJobResponse> {
        Err(Status::unimplemented("weft-fleet does not call it"))
    }

    async fn explain_job(&self, request: Request<ExplainJobRequest>) -> Reply<ExplainJobResponse> {
        let job = self.0.lock().1.iter().find(|it| it.name == request.get_ref().job).cloned();
        let reports = vec![self.report(Some(job.ok_or(Status::not_found("no such job"))?))];
        Ok(ExplainJobResponse { reports, diagnosis: None }.into())
    }

    async fn find_peer_jobs(&self, _: Request<FindPeerJobsRequest>) -> Reply<FindPeerJobsResponse> {
        Ok(FindPeerJobsResponse { report: Some(self.report(None)) }.into())
    }
}
