//! A request for a benchmark, checked and with its defaults filled in.

use std::{io, time::Duration};

use tokio::task::spawn_blocking;
use weft::{ConnectOptions, MAX_MESSAGE, Transport};
use weft_base::error::{Result, invalid, stopping};
use weft_proto::v1::{BenchmarkKind, CreateConnectionRequest, RunBenchmarkRequest};

use super::{echo::Payloads, meter::Limits};
use crate::{dataplane::fields, features::connections::Connections};

const DEFAULT_DURATION: Duration = Duration::from_secs(3);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Limit (Benchmarks): A benchmark's duration or timeout.
/// Past it: `INVALID_ARGUMENT`
const MAX_TIME: Duration = Duration::from_secs(600);
/// As many sends as may wait on a connection.
///
/// Limit (Benchmarks): Messages in a benchmark's window, which together may be as large as one
/// message.
/// Past it: `INVALID_ARGUMENT`
const MAX_WINDOW: u32 = 1024;
/// Each connection takes a row of the history on both nodes, which keep 100,000 by default.
const DEFAULT_CONNECTIONS: u64 = 1000;
/// Limit (Benchmarks): Connections of a benchmark.
/// Past it: `INVALID_ARGUMENT`
const MAX_CONNECTIONS: u64 = 100_000;
/// Tells the listener's owner what these connections are.
const PRIVATE_DATA: &str = "weft-bench";

pub(super) enum Target {
    Listener(Box<ConnectOptions>),
    Peer { name: String, transport: Option<Transport> },
}

pub(crate) struct Plan {
    pub(super) kind: BenchmarkKind,
    pub(super) target: Target,
    pub(super) one_way: bool,
    pub(super) payloads: Payloads,
    pub(super) window: u32,
    pub(super) limits: Limits,
    pub(super) timeout: Duration,
}

impl Plan {
    pub(crate) async fn new(
        connections: &Connections,
        request: RunBenchmarkRequest,
    ) -> Result<Self> {
        let kind = request.kind();
        let (size, window) = size_and_window(&request)?;
        if request.one_way && !matches!(kind, BenchmarkKind::Rate | BenchmarkKind::Bandwidth) {
            return Err(invalid("one_way", "is for rate and bandwidth alone"));
        }
        let duration = fields::duration("duration", request.duration, DEFAULT_DURATION, MAX_TIME)?;
        let limits = Limits { duration, count: count(&request)? };
        let timeout = fields::duration("timeout", request.timeout, DEFAULT_TIMEOUT, MAX_TIME)?;
        let transport = fields::choice("transport", request.transport)?;
        let target = match request.peer.is_empty() {
            true => listener(connections, &request, transport, timeout).await?,
            false => peer(&request, transport)?,
        };
        let payloads = spawn_blocking(move || Payloads::new(size)).await.map_err(|_| stopping())?;
        Ok(Self { kind, target, one_way: request.one_way, payloads, window, limits, timeout })
    }
}

async fn listener(
    connections: &Connections,
    request: &RunBenchmarkRequest,
    transport: Option<Transport>,
    timeout: Duration,
) -> Result<Target> {
    let create = CreateConnectionRequest {
        address: request.address.clone(),
        source_ip: request.source_ip.clone(),
        port: request.port.clone(),
        traffic_class: request.traffic_class,
        private_data: PRIVATE_DATA.into(),
        ..Default::default()
    };
    let mut connect = connections.connect_options(&create).await?;
    let transport = spawn_blocking(move || transport.unwrap_or_else(native_transport));
    connect.transports = vec![transport.await.map_err(|_| stopping())?];
    (connect.timeout, connect.one_way) = (timeout, request.one_way);
    Ok(Target::Listener(connect.into()))
}

fn peer(request: &RunBenchmarkRequest, transport: Option<Transport>) -> Result<Target> {
    if request.kind() == BenchmarkKind::Connect {
        return Err(invalid("kind", "must be latency, rate or bandwidth for a peer"));
    }
    let for_listeners = [
        ("address", !request.address.is_empty()),
        ("source_ip", !request.source_ip.is_empty()),
        ("port", !request.port.is_empty()),
        ("traffic_class", request.traffic_class.is_some()),
        ("one_way", request.one_way),
    ];
    match for_listeners.into_iter().find(|(_, is_set)| *is_set) {
        Some((field, _)) => Err(invalid(field, "is for a listener, and not for a peer")),
        None => Ok(Target::Peer { name: request.peer.clone(), transport }),
    }
}

/// Chooses verbs even if the devices are down or cannot be opened, so that the fault shows.
fn native_transport() -> Transport {
    match weft::ports() {
        Ok(ports) if ports.is_empty() => Transport::Sockets,
        Err(error) if error.kind() == io::ErrorKind::Unsupported => Transport::Sockets,
        _ => Transport::Verbs,
    }
}

fn size_and_window(request: &RunBenchmarkRequest) -> Result<(usize, u32)> {
    let (usual_size, usual_window) = match request.kind() {
        BenchmarkKind::Unspecified => return Err(invalid("kind", "is required")),
        BenchmarkKind::Connect | BenchmarkKind::Latency => (8, 1),
        BenchmarkKind::Rate => (64, 256),
        BenchmarkKind::Bandwidth => (1 << 20, 16),
    };
    let size = request.size.unwrap_or(usual_size);
    let widest = (MAX_MESSAGE as u64 / size.max(1)).min(MAX_WINDOW.into()) as u32;
    if widest == 0 {
        return Err(invalid("size", format_args!("may be at most {} MiB", MAX_MESSAGE >> 20)));
    }
    match request.window.unwrap_or(usual_window.min(widest)) {
        window if (1..=widest).contains(&window) => Ok((size as usize, window)),
        _ => Err(invalid("window", format_args!("must be 1 to {widest} at this size"))),
    }
}

fn count(request: &RunBenchmarkRequest) -> Result<u64> {
    match (request.kind(), request.count) {
        (_, Some(0)) => Err(invalid("count", "must be above 0")),
        (BenchmarkKind::Connect, Some(count)) if count > MAX_CONNECTIONS => {
            Err(invalid("count", format_args!("may be at most {MAX_CONNECTIONS} connections")))
        }
        (BenchmarkKind::Connect, count) => Ok(count.unwrap_or(DEFAULT_CONNECTIONS)),
        (_, count) => Ok(count.unwrap_or(u64::MAX)),
    }
}
