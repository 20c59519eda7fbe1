//! rdma_cm and a reliable connection, each end on a worker of its own.
//!
//! So a test needs no listener, and leaves nothing in the node's history, events or metrics.

use std::{
    net::{IpAddr, SocketAddr},
    time::Instant,
};

use bytes::Bytes;
use tokio::time::timeout_at;
use weft::{
    ConnectOptions, EndCause, Error, ListenerOptions, Node, PollMode, TagFilter, Transport, Worker,
    WorkerConfig,
};
use weft_proto::v1::{RailEnd, ReliableProgress, ReliableTest};

use super::Diagnoser;

/// Several packets at the largest MTU, and too small for a rendezvous.
const LARGE: usize = 12 << 10;

pub(super) fn worker(Diagnoser(shared): &Diagnoser) -> Result<Worker, Error> {
    let mut config = WorkerConfig::default();
    (config.poll, config.max_connections, config.receive_budget) = (PollMode::Sleep, 64, 1 << 20);
    config.authentication = shared.dataplane.authentication();
    config.sa = Some(shared.sa.clone());
    Worker::start(config)
}

/// Echoes at each end until the worker is dropped. The port is 0 for an end where it cannot.
pub(super) async fn listen(
    diagnoser: &Diagnoser,
    ends: Vec<RailEnd>,
) -> Result<(Worker, Vec<u16>), Error> {
    let worker = worker(diagnoser)?;
    let listen = async move |node: Node| {
        let listen = |(number, end): (usize, &RailEnd)| {
            let address = SocketAddr::new(end.address.parse().ok()?, 0).into();
            let mut options = ListenerOptions::new(number.to_string(), address);
            (options.transports, options.echo) = (vec![Transport::Verbs], true);
            Some(node.listen(options).ok()?.address.port())
        };
        ends.iter().enumerate().map(|end| listen(end).unwrap_or(0)).collect()
    };
    let ports = worker.run(listen).await?;
    Ok((worker, ports))
}

pub(super) async fn connect(
    worker: &Worker,
    (from, to): (IpAddr, SocketAddr),
    traffic_class: u8,
    deadline: Instant,
) -> ReliableTest {
    let mut options = ConnectOptions::new(to.into());
    (options.transports, options.source_ip) = (vec![Transport::Verbs], Some(from));
    options.traffic_class = Some(traffic_class).filter(|&class| class != 0);
    let attempt = worker.run(async move |node| {
        let mut progress = ReliableProgress::Unspecified;
        let attempt = timeout_at(deadline.into(), attempt(&node, options, &mut progress)).await;
        let problem = attempt.unwrap_or_else(|_| Err("no answer in time".into())).err();
        ReliableTest { progress: progress.into(), problem: problem.unwrap_or_default() }
    });
    // The worker may be waiting for a device.
    let attempt = timeout_at((deadline + SLACK).into(), attempt).await;
    attempt.map_or_else(|_| untried("this node's device is slow"), |it| it.unwrap_or_else(untried))
}

const SLACK: std::time::Duration = std::time::Duration::from_millis(200);

pub(super) fn untried(problem: impl ToString) -> ReliableTest {
    ReliableTest { problem: problem.to_string(), ..ReliableTest::default() }
}

async fn attempt(
    node: &Node,
    options: ConnectOptions,
    progress: &mut ReliableProgress,
) -> Result<(), String> {
    let connection = node.connect(options).map_err(|error| error.to_string())?;
    *progress = ReliableProgress::Unanswered;
    if let Err(end) = connection.established().await {
        *progress = match end.cause() {
            EndCause::Unreachable | EndCause::TimedOut => ReliableProgress::Unanswered,
            EndCause::PeerLost | EndCause::ProtocolError => ReliableProgress::Answered,
            // The network is not what stopped it.
            _ => ReliableProgress::Unspecified,
        };
        return Err(end.to_string());
    }
    *progress = ReliableProgress::Answered;
    for (size, reached) in
        [(64, ReliableProgress::SmallEchoed), (LARGE, ReliableProgress::LargeEchoed)]
    {
        let payload = Bytes::from(vec![0x5a; size]);
        connection.send(0, payload.clone()).await.map_err(|error| error.to_string())?;
        let echo = connection.receive(TagFilter::ANY).await.map_err(|error| error.to_string())?;
        if echo.payload != payload {
            return Err("what came back is not what was sent".into());
        }
        *progress = reached;
    }
    Ok(())
}
