//! The gRPC server, its services, and what they share.

pub(crate) mod address;
mod backup;
pub(crate) mod bench;
pub(crate) mod body;
pub(crate) mod connection;
pub(crate) mod error;
mod health;
pub(crate) mod listener;
pub(crate) mod mask;
pub(crate) mod messaging;
pub(crate) mod node;
pub(crate) mod observe;
pub(crate) mod page;
pub(crate) mod payload;
pub(crate) mod probe;
mod reach;
pub(crate) mod sa;
mod sockets;
pub(crate) mod stream;
pub(crate) mod time;
pub(crate) mod transfer;

use std::{sync::Arc, time::Duration};

use futures_util::Stream;
use observe::Observer;
use pbjson_types::FileDescriptorSet;
use prost::Message;
use sockets::Socket;
pub(crate) use sockets::Sockets;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::{service::Routes, transport::server::Connected};

use crate::{
    access::{Access, Gate, greet_tcp, greet_unix},
    daemon::Daemon,
};

/// Everything that the server offers, and the `google.rpc` messages in its errors.
const DESCRIPTOR_SETS: [&[u8]; 5] = [
    weft_proto::FILE_DESCRIPTOR_SET,
    tonic_types::pb::FILE_DESCRIPTOR_SET,
    tonic_health::pb::FILE_DESCRIPTOR_SET,
    tonic_reflection::pb::v1::FILE_DESCRIPTOR_SET,
    tonic_reflection::pb::v1alpha::FILE_DESCRIPTOR_SET,
];

/// Pings find a client whose machine has gone, so that its watches end.
const PING_INTERVAL: Duration = Duration::from_secs(60);
const PING_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_HEADER_BYTES: u32 = 16 << 10;
/// Lets a launcher have a call open for each of thousands of peers on one channel.
const MAX_CALLS_PER_CHANNEL: u32 = 4096;

/// Serves on every socket until the daemon stops.
pub(crate) struct Server {
    listeners: TaskTracker,
    leaving: CancellationToken,
}

impl Server {
    /// Serves `routes`, with reflection and the standard health service beside them.
    pub(crate) async fn start(
        sockets: Sockets,
        routes: Routes,
        access: Arc<Access>,
        daemon: &Daemon,
    ) -> anyhow::Result<Self> {
        let reflection = || {
            let builder = tonic_reflection::server::Builder::configure();
            DESCRIPTOR_SETS
                .into_iter()
                .fold(builder.include_reflection_service(false), |builder, set| {
                    builder.register_encoded_file_descriptor_set(set)
                })
        };
        let (methods, leaving) = (methods()?, CancellationToken::new());
        let services = methods.iter().map(|(service, _)| service.clone()).collect();
        let routes = routes
            .add_service(health::service(daemon.health.clone(), services, leaving.clone()))
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?);

        let server = Self { listeners: TaskTracker::new(), leaving };
        let gate = Gate::new(routes.prepare(), &methods, access.clone());
        let service = Observer::new(gate, methods, daemon)?;
        for socket in sockets {
            let (service, stopping) = (service.clone(), daemon.stopping.clone());
            match socket {
                Socket::Unix(unix) => {
                    if let Some(file) = unix.file() {
                        file.follow(daemon.settings.clone(), daemon.events.clone()).await;
                    }
                    let clients = greet_unix(unix.incoming(), access.clone());
                    server.listeners.spawn(serve(clients, service, stopping))
                }
                Socket::Tcp(tcp) => {
                    let clients = greet_tcp(tcp.incoming(), access.clone());
                    server.listeners.spawn(serve(clients, service, stopping))
                }
            };
        }
        server.listeners.close();
        Ok(server)
    }

    /// Tells the health service's watchers, while their streams are still open.
    pub(crate) fn announce_stop(&self) {
        self.leaving.cancel();
    }

    /// Returns once the daemon is stopping and every call has ended.
    pub(crate) async fn drained(&self) {
        self.listeners.wait().await;
    }
}

async fn serve<Io>(
    incoming: impl Stream<Item = std::io::Result<Io>>,
    service: Observer,
    stopping: CancellationToken,
) where
    Io: AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static,
{
    let served = tonic::transport::Server::builder()
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_TIMEOUT))
        .http2_max_header_list_size(MAX_HEADER_BYTES)
        .max_concurrent_streams(MAX_CALLS_PER_CHANNEL)
        .serve_with_incoming_shutdown(service, incoming, stopping.cancelled());
    if let Err(error) = served.await {
        tracing::error!("the gRPC server failed: {error}");
    }
}

/// Each method's full service name, and its own.
fn methods() -> Result<Vec<(String, String)>, prost::DecodeError> {
    let mut methods = Vec::new();
    for set in DESCRIPTOR_SETS {
        for file in FileDescriptorSet::decode(set)?.file {
            for service in &file.service {
                let name = format!("{}.{}", file.package(), service.name());
                methods.extend(
                    service.method.iter().map(|method| (name.clone(), method.name().into())),
                );
            }
        }
    }
    Ok(methods)
}
