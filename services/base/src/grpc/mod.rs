//! The gRPC server, and what its services share.

mod api;
mod gate;
mod health;
pub mod mask;
pub(crate) mod observe;
pub mod pagination;
mod socket_mode;
mod sockets;
pub mod stream;

use std::{collections::BTreeSet, io, sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, stream::BoxStream};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::service::Routes;
use tonic_health::pb::health_server::HealthServer;
use tonic_reflection::server::Builder;

use self::{
    gate::Gate,
    health::Checks,
    observe::Observer,
    sockets::{Socket, incoming_tcp},
};
use crate::{
    access::{
        Access, Permission,
        client::Client,
        identify::{identify_tcp, identify_unix},
    },
    feature::Context,
    health::Health,
};

pub use self::{
    api::{Api, Rule, describe},
    sockets::Sockets,
};
pub use crate::access::budget::MAX_ITEM;

/// Everything that the server offers, and the `google.rpc` messages in its errors.
const DESCRIPTOR_SETS: [&[u8]; 5] = [
    weft_proto::FILE_DESCRIPTOR_SET,
    tonic_types::pb::FILE_DESCRIPTOR_SET,
    tonic_health::pb::FILE_DESCRIPTOR_SET,
    tonic_reflection::pb::v1::FILE_DESCRIPTOR_SET,
    tonic_reflection::pb::v1alpha::FILE_DESCRIPTOR_SET,
];

/// Keepalive pings detect a client whose host is gone, so that its watches end.
///
/// Limit (gRPC connections): Time that a connection may be silent.
/// Past it: weftd sends an HTTP/2 ping.
const PING_INTERVAL: Duration = Duration::from_secs(60);
/// Limit (gRPC connections): Time to answer an HTTP/2 ping.
/// Past it: The connection is closed.
const PING_TIMEOUT: Duration = Duration::from_secs(20);
/// Limit (gRPC calls): Size of a call's headers.
/// Past it: HTTP status 431
const MAX_HEADER_BYTES: u32 = 16 << 10;
/// Lets a launcher have a call open for each of thousands of peers on one channel.
///
/// Limit (gRPC connections): Concurrent calls per connection.
/// Past it: The client waits.
const MAX_CALLS_PER_CHANNEL: u32 = 4096;

/// Serves on every socket until the daemon stops.
pub struct Server {
    listeners: TaskTracker,
    leaving: CancellationToken,
}

impl Server {
    /// Serves `apis`, with reflection and the standard health service beside them. It also gives the
    /// routes without their access checks, for the status page.
    pub async fn start(
        sockets: Sockets,
        apis: Vec<Api>,
        access: Arc<Access>,
        health: Health,
        context: &Context,
    ) -> anyhow::Result<(Self, Routes)> {
        let (mut routes, mut rules) = (Routes::default(), standard_rules());
        for api in apis {
            routes = (api.add_to)(routes);
            rules.extend(api.rules);
        }
        let reflection = || {
            // The descriptors also hold the services of weft's other programs.
            let builder = Builder::configure().include_reflection_service(false);
            let served = BTreeSet::from_iter(rules.iter().map(|rule| rule.service));
            let builder = served.into_iter().fold(builder, Builder::with_service_name);
            DESCRIPTOR_SETS.into_iter().fold(builder, Builder::register_encoded_file_descriptor_set)
        };
        let leaving = CancellationToken::new();
        let services = rules.iter().map(|rule| rule.service).collect();
        let routes = routes
            .add_service(HealthServer::new(Checks { health, services, leaving: leaving.clone() }))
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?)
            .prepare();

        let server = Self { listeners: TaskTracker::new(), leaving };
        let gate = Gate { routes: routes.clone(), access: access.clone() };
        let observer = Arc::new(Observer::new(gate, rules, context)?);
        for socket in sockets.0 {
            let clients = match socket {
                Socket::Unix(unix) => {
                    if let Some(file) = unix.file() {
                        file.follow(access.settings.clone(), context.events.clone()).await;
                    }
                    identify_unix(unix.incoming(), access.clone()).boxed()
                }
                Socket::Tcp(tcp, _) => identify_tcp(incoming_tcp(tcp), access.clone()).boxed(),
            };
            server.listeners.spawn(serve(clients, observer.clone(), context.stopping.clone()));
        }
        server.listeners.close();
        Ok((server, routes))
    }

    /// Reports NOT_SERVING to health watchers, while their streams are still open.
    pub fn announce_stop(&self) {
        self.leaving.cancel();
    }

    /// Returns once the daemon is stopping and every call has ended.
    pub async fn drained(&self) {
        self.listeners.wait().await;
    }
}

async fn serve(
    clients: BoxStream<'static, io::Result<Client>>,
    observer: Arc<Observer>,
    stopping: CancellationToken,
) {
    let service = tower::service_fn(move |request| observer.call(request).never_error());
    let served = tonic::transport::Server::builder()
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_TIMEOUT))
        .http2_max_header_list_size(MAX_HEADER_BYTES)
        .max_concurrent_streams(MAX_CALLS_PER_CHANNEL)
        .serve_with_incoming_shutdown(service, clients, stopping.cancelled());
    if let Err(error) = served.await {
        tracing::error!("the gRPC server failed: {error}");
    }
}

/// The rules of the health and reflection services.
pub(crate) fn standard_rules() -> Vec<Rule> {
    let calls = [
        ("grpc.health.v1.Health", "check"),
        ("grpc.health.v1.Health", "watch"),
        ("grpc.reflection.v1.ServerReflection", "server_reflection_info"),
        ("grpc.reflection.v1alpha.ServerReflection", "server_reflection_info"),
    ];
    calls.map(|(service, method)| Rule::new(service, method, Permission::View, None)).into()
}
