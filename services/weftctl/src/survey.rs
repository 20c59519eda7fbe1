//! `survey`: measures every rail of a rack, with the daemons' own listeners and benchmarks.

use std::{collections::BTreeMap, io, time::Duration};

use tokio::signal::unix::{SignalKind, signal};
use weft_client::{
    Daemon,
    rpc::{answer, request_id},
    targets::Target,
    time::own_duration,
    tls::Tls,
};
use weft_diagnosis::{
    path::usable_ends,
    survey::{Limits, Port, Report, pairs, record},
};
use weft_proto::v1::{self, BenchmarkKind, Transport};

use crate::{
    command::bench,
    error::{Error, Result},
    fleet::Fleet,
    output::Output,
    parse,
    progress::Progress,
    render,
};

/// A bad port does badly with all of its peers, and a good one well with some.
const PEERS: usize = 3;
const ROUND_TRIPS: u64 = 200;

/// Measure every rail of the nodes, and name the ports that are slower than the rest
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl --nodes 'gpu[001-016]' survey
  weftctl --nodes 'gpu[001-016]' survey --min-bandwidth 90Gb/s --max-latency 10us

It fills the links, so run it on idle nodes. Exit status is 1 if there is a fault.")]
pub(crate) struct Survey {
    /// Also name each port that sends or receives less than this, such as 90Gb/s
    #[arg(long, value_name = "RATE", value_parser = parse::bit_rate)]
    min_bandwidth: Option<f64>,
    /// Also name each port whose round trip takes longer than this
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    max_latency: Option<Duration>,
    /// How long to send in each direction
    #[arg(long, value_parser = parse::duration, default_value = "1s")]
    duration: Duration,
    /// The size of each message that is sent for the bandwidth
    #[arg(long, value_parser = parse::size, default_value = "1MiB")]
    size: u64,
}

/// A node's end of one rail.
struct End {
    node: usize,
    rail: String,
    ip: String,
    transport: Transport,
    listener: String,
}

impl Survey {
    pub(crate) async fn run(&self, fleet: &Fleet, tls: Option<&Tls>, output: Output) -> Result<()> {
        let targets = fleet.targets();
        if targets.len() < 2 {
            return Err(Error::Usage("`survey` needs --nodes, with two nodes or more".into()));
        }
        let meet = async |it: &Target| {
            let daemon = Daemon::connect(Some(it.server.clone()), tls).await?;
            let node = answer(daemon.node().get_node(v1::GetNodeRequest {})).await?.node;
            Ok::<_, Error>((daemon, node.unwrap_or_default()))
        };
        let nodes = on_all(fleet, targets.iter().map(|it| (&*it.name, meet(it)))).await?;
        let find = |node: usize| ends_of(node, &nodes[node].0);
        let ends = targets.iter().enumerate().map(|(node, it)| (&*it.name, find(node)));
        let ends = Vec::from_iter(on_all(fleet, ends).await?.into_iter().flatten());
        let (daemons, names): (Vec<_>, Vec<_>) =
            nodes.into_iter().map(|it| (it.0, it.1.name)).unzip();

        let stop = interruption().map_err(Error::Start)?;
        let ports = tokio::select! {
            ports = self.measure(fleet, &daemons, &names, &ends) => ports,
            () = stop => Err(Error::SurveyInterrupted),
        };
        let delete = async |end: &End| {
            let request = v1::DeleteListenerRequest { name: end.listener.clone() };
            match daemons[end.node].listeners().delete_listener(request).await {
                Err(status) if status.code() != tonic::Code::NotFound => {
                    Err(Error::Client(status.into()))
                }
                _ => Ok(()),
            }
        };
        let deleted = on_all(fleet, ends.iter().map(|it| (&*names[it.node], delete(it)))).await;

        let ports = match ports {
            Ok(ports) => ports,
            Err(error) => return deleted.and(Err(error)),
        };
        let limits = Limits { bandwidth: self.min_bandwidth, latency: self.max_latency };
        let report = Report::new(&names, ports, limits);
        let shown =
            output.show(&render::survey::json(&report), |_| render::survey::report(&report));
        deleted?;
        if report.diagnoses.is_empty() {
            shown
        } else {
            Err(Error::SurveyFaults(report.diagnoses.len()))
        }
    }

    async fn measure(
        &self,
        fleet: &Fleet,
        daemons: &[Daemon],
        names: &[String],
        ends: &[End],
    ) -> Result<Vec<Port>> {
        let listen = async |end: &End| {
            let address = if end.ip.contains(':') {
                format!("[{}]:0", end.ip)
            } else {
                format!("{}:0", end.ip)
            };
            let (name, transports) = (end.listener.clone(), vec![end.transport.into()]);
            let listener =
                Some(v1::Listener { name, address, transports, echo: true, ..Default::default() });
            let request = v1::CreateListenerRequest { listener, request_id: request_id() };
            let created = answer(daemons[end.node].listeners().create_listener(request)).await?;
            Ok(created.listener.unwrap_or_default().address)
        };
        let addresses = on_all(fleet, ends.iter().map(|it| (&*names[it.node], listen(it)))).await?;
        let one_way = async |from: usize, to: usize| {
            let (end, daemon) = (&ends[from], &daemons[ends[from].node]);
            let request = |kind: BenchmarkKind| v1::RunBenchmarkRequest {
                kind: kind.into(),
                address: addresses[to].clone(),
                transport: end.transport.into(),
                source_ip: end.ip.clone(),
                duration: Some(self.duration.into()),
                ..Default::default()
            };
            let latency = v1::RunBenchmarkRequest {
                count: Some(ROUND_TRIPS),
                ..request(BenchmarkKind::Latency)
            };
            let bandwidth = v1::RunBenchmarkRequest {
                one_way: true,
                size: Some(self.size),
                ..request(BenchmarkKind::Bandwidth)
            };
            let round_trip =
                bench::measure(daemon, latency, |_| {}).await?.round_trip.and_then(|it| it.p50);
            let bytes = bench::measure(daemon, bandwidth, |_| {}).await?.bytes_per_second;
            Ok::<_, Error>((8.0 * bytes, own_duration(round_trip)))
        };

        let mut rails = BTreeMap::<&str, Vec<usize>>::new();
        ends.iter()
            .enumerate()
            .for_each(|(index, end)| rails.entry(&end.rail).or_default().push(index));
        let mut ports = Vec::from_iter(ends.iter().map(|it| Port::new(&names[it.node], &it.rail)));
        // One rail at a time, since a node's rails share its weftd's worker.
        let rounds = rails.values().flat_map(|rail| (0..PEERS).map(|round| pairs(rail, round)));
        let rounds = Vec::from_iter(rounds.filter(|it| !it.is_empty()));
        let progress = Progress::new("Measuring");
        for (done, round) in rounds.iter().enumerate() {
            progress.set(done, rounds.len() as u32);
            for way in [round.clone(), round.iter().map(|&(a, b)| (b, a)).collect()] {
                let results =
                    fleet.fan_out().run(way.iter().map(|it| one_way(it.0, it.1)), |_| {}).await;
                for (&(from, to), result) in way.iter().zip(results) {
                    record(&mut ports, from, to, result.map_err(|error| error.to_string()));
                }
            }
        }
        Ok(ports)
    }
}

/// Runs each named job, and fails with every node on which one failed.
async fn on_all<'a, T>(
    fleet: &Fleet,
    jobs: impl Iterator<Item = (&'a str, impl Future<Output = Result<T>>)>,
) -> Result<Vec<T>> {
    let (names, jobs): (Vec<_>, Vec<_>) = jobs.unzip();
    crate::fleet::all_or_failures(names.into_iter().zip(fleet.fan_out().run(jobs, |_| {}).await))
}

async fn ends_of(node: usize, daemon: &Daemon) -> Result<Vec<End>> {
    let facts = answer(daemon.diagnosis().get_network(v1::GetNetworkRequest {})).await?.network;
    let prefix = format!("survey-{}", &request_id()[..8]);
    let end = |(number, own): (usize, v1::RailEnd)| {
        let (rail, transport) = match own.port.is_empty() {
            true => (own.interface, Transport::Sockets),
            false => (own.port, Transport::Verbs),
        };
        End { node, rail, ip: own.address, transport, listener: format!("{prefix}-{number}") }
    };
    Ok(usable_ends(&facts.unwrap_or_default()).into_iter().enumerate().map(end).collect())
}

/// Catches the signals from now on.
fn interruption() -> io::Result<impl Future<Output = ()>> {
    let [interrupt, terminate, hangup] =
        [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].map(signal);
    let (mut interrupt, mut terminate, mut hangup) = (interrupt?, terminate?, hangup?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}
