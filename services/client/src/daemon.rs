//! The gRPC clients of one daemon.

use tonic::transport::Channel;
use weft_proto::v1::{
    bench_service_client::BenchServiceClient, connection_service_client::ConnectionServiceClient,
    diagnosis_service_client::DiagnosisServiceClient,
    incident_service_client::IncidentServiceClient, job_service_client::JobServiceClient,
    listener_service_client::ListenerServiceClient,
    messaging_service_client::MessagingServiceClient, node_service_client::NodeServiceClient,
    probe_service_client::ProbeServiceClient, sa_service_client::SaServiceClient,
    settings_service_client::SettingsServiceClient, transfer_service_client::TransferServiceClient,
};

use crate::{Result, Server, tls::Tls};

/// A page of long allow-lists, rails or grants is over gRPC's usual 4 MiB.
const MAX_PAGE_BYTES: usize = 64 << 20;

/// A connection to one daemon. Its clones, and the clients that it gives, share the connection.
#[derive(Clone, Debug)]
pub struct Daemon(Channel);

impl Daemon {
    /// Connects to `server`. Without one, it tries the user's own socket and then the system's.
    /// A unix socket ignores `tls`.
    pub async fn connect(server: Option<Server>, tls: Option<&Tls>) -> Result<Self> {
        match server {
            Some(server) => server.open(tls).await.map(Self),
            None => Server::discover().await.map(Self),
        }
    }

    pub fn node(&self) -> NodeServiceClient<Channel> {
        NodeServiceClient::new(self.0.clone())
    }

    pub fn settings(&self) -> SettingsServiceClient<Channel> {
        SettingsServiceClient::new(self.0.clone()).max_decoding_message_size(MAX_PAGE_BYTES)
    }

    pub fn jobs(&self) -> JobServiceClient<Channel> {
        JobServiceClient::new(self.0.clone()).max_decoding_message_size(MAX_PAGE_BYTES)
    }

    pub fn listeners(&self) -> ListenerServiceClient<Channel> {
        ListenerServiceClient::new(self.0.clone()).max_decoding_message_size(MAX_PAGE_BYTES)
    }

    pub fn connections(&self) -> ConnectionServiceClient<Channel> {
        ConnectionServiceClient::new(self.0.clone())
    }

    pub fn transfers(&self) -> TransferServiceClient<Channel> {
        TransferServiceClient::new(self.0.clone()).max_decoding_message_size(MAX_PAGE_BYTES)
    }

    pub fn benchmarks(&self) -> BenchServiceClient<Channel> {
        BenchServiceClient::new(self.0.clone())
    }

    pub fn messaging(&self) -> MessagingServiceClient<Channel> {
        MessagingServiceClient::new(self.0.clone()).max_decoding_message_size(MAX_PAGE_BYTES)
    }

    pub fn probes(&self) -> ProbeServiceClient<Channel> {
        ProbeServiceClient::new(self.0.clone())
    }

    pub fn diagnosis(&self) -> DiagnosisServiceClient<Channel> {
        DiagnosisServiceClient::new(self.0.clone())
    }

    /// Only weft-fleet serves these.
    pub fn incidents(&self) -> IncidentServiceClient<Channel> {
        IncidentServiceClient::new(self.0.clone()).max_decoding_message_size(MAX_PAGE_BYTES)
    }

    pub fn sa(&self) -> SaServiceClient<Channel> {
        SaServiceClient::new(self.0.clone())
    }
}
