//! Runs one benchmark. It runs on the worker, with the library's public calls alone.

use std::{
    cell::Cell,
    ops::Deref,
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;
use tokio::{sync::mpsc, time::sleep};
use weft::{ConnectOptions, Connection, ConnectionInfo, Node};
use weft_base::{error::ApiError, time::duration_to_proto};
use weft_proto::v1::{BenchmarkKind, BenchmarkProgress, BenchmarkResult};

use super::{
    echo,
    meter::Meter,
    one_way,
    peer::Conversation,
    plan::{Plan, Target},
};
use crate::{
    dataplane::{enums::ProtoEnum, errors::library_error},
    features::connections::{
        convert,
        errors::{connect_error, transfer_error},
    },
};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

/// Dropping this future aborts its connections.
pub(crate) async fn run(
    node: Node,
    plan: Plan,
    progress: mpsc::Sender<BenchmarkProgress>,
) -> Result<BenchmarkResult, ApiError> {
    let bench = Bench { node, plan, progress };
    let (meter, target) = match (&bench.plan.target, bench.plan.kind) {
        (Target::Listener(options), BenchmarkKind::Connect) => bench.connections(options).await?,
        (Target::Listener(options), _) => bench.messages(options).await?,
        (Target::Peer { name, transport }, _) => {
            let peer = Conversation::begin(&bench.node, &bench.plan, name, *transport).await?;
            (bench.measure(async |meter| peer.exchange(meter).await).await?, peer.end().await?)
        }
    };
    Ok(result(&bench.plan, &meter, target))
}

struct Bench {
    node: Node,
    plan: Plan,
    progress: mpsc::Sender<BenchmarkProgress>,
}

impl Bench {
    async fn messages(
        &self,
        options: &ConnectOptions,
    ) -> Result<(Meter, BenchmarkResult), ApiError> {
        let connection = self.connect(options).await?;
        let meter = self.measure(async |meter| match self.plan.one_way {
            true => one_way::stream(&connection, &self.plan, meter).await,
            false => echo::exchange(&connection, &self.plan, meter, || meter.admit()).await,
        });
        let meter = meter.await?;
        connection.close().await;
        Ok((meter, describe(&connection.info())))
    }

    async fn connections(
        &self,
        options: &ConnectOptions,
    ) -> Result<(Meter, BenchmarkResult), ApiError> {
        let last = Cell::new(None);
        let one_after_another = async |meter: &Meter| {
            while let Some(number) = meter.admit() {
                last.set(Some(self.cycle(options, meter, number).await?));
            }
            Ok::<_, ApiError>(())
        };
        let meter = self.measure(async |meter| {
            try_join_all((0..self.plan.window).map(|_| one_after_another(meter))).await.map(drop)
        });
        let meter = meter.await?;
        Ok((meter, describe(&last.take().expect("a meter admits at least one").info())))
    }

    /// Connects, has one message echoed, and closes.
    async fn cycle(
        &self,
        options: &ConnectOptions,
        meter: &Meter,
        number: u64,
    ) -> Result<Owned, ApiError> {
        let start = Instant::now();
        let connection = self.connect(options).await?;
        meter.setup.record(start.elapsed());
        let mut only = Some(number);
        echo::exchange(&connection, &self.plan, meter, || only.take()).await?;
        let end = connection.close().await;
        if end.cause().is_failure() {
            return Err(transfer_error(connection.id(), weft::TransferError::Ended(end)));
        }
        meter.cycle.record(meter.tick() - start);
        Ok(connection)
    }

    async fn connect(&self, options: &ConnectOptions) -> Result<Owned, ApiError> {
        let connection = Owned(self.node.connect(options.clone()).map_err(library_error)?);
        match connection.established().await {
            Ok(()) => Ok(connection),
            Err(end) => {
                Err(connect_error(&convert::connection(&connection.info()), &convert::end(&end)))
            }
        }
    }

    /// Runs `work` twice: to warm up, and then to measure.
    async fn measure(
        &self,
        work: impl AsyncFn(&Meter) -> Result<(), ApiError>,
    ) -> Result<Meter, ApiError> {
        let warm_up = Meter::start(self.plan.limits.warm_up());
        let warming = || BenchmarkProgress { warming_up: true, ..Default::default() };
        self.reporting(work(&warm_up), warming).await?;
        let meter = Meter::start(self.plan.limits);
        self.reporting(work(&meter), || meter.progress()).await?;
        Ok(meter)
    }

    async fn reporting<T>(
        &self,
        work: impl Future<Output = T>,
        progress: impl Fn() -> BenchmarkProgress,
    ) -> T {
        let report = async {
            loop {
                // Skip this report if the caller is behind.
                let _ = self.progress.try_send(progress());
                sleep(PROGRESS_INTERVAL).await;
            }
        };
        tokio::select! {
            biased;
            done = work => done,
            never = report => never,
        }
    }
}

/// A connection that does not outlive its benchmark.
struct Owned(Connection);

impl Deref for Owned {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.0
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.0.abort();
        self.0.discard_unread();
    }
}

fn describe(connection: &ConnectionInfo) -> BenchmarkResult {
    BenchmarkResult {
        peer_address: connection.peer.to_string(),
        transport: connection.transport.number(),
        port: connection.port.as_ref().map(ToString::to_string).unwrap_or_default(),
        connection_id: connection.id.to_string(),
        ..Default::default()
    }
}

/// `target` has the fields about what was measured.
fn result(plan: &Plan, meter: &Meter, target: BenchmarkResult) -> BenchmarkResult {
    let (count, size) = (meter.count(), plan.payloads.size() as u64);
    let per_second = count as f64 / meter.elapsed().as_secs_f64();
    BenchmarkResult {
        kind: plan.kind.into(),
        size,
        window: plan.window,
        count,
        elapsed: Some(duration_to_proto(meter.elapsed())),
        per_second,
        bytes_per_second: per_second * size as f64,
        round_trip: meter.round_trip.percentiles(),
        setup: meter.setup.percentiles(),
        cycle: meter.cycle.percentiles(),
        one_way: plan.one_way,
        ..target
    }
}
