//! Rates, from the totals in two samples. A total that has fallen was reset, and has no rate.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    time::Instant,
};

use weft_proto::v1;

/// How many readings a port's trend has.
pub(super) const TREND: usize = 16;

/// What the daemon said at one moment.
pub(super) struct Sample {
    pub time: Instant,
    pub node: v1::Node,
    pub sa_ports: Vec<v1::SaPort>,
    pub jobs: Vec<v1::Job>,
    pub live: Vec<v1::Connection>,
    pub failed: Vec<v1::Connection>,
}

/// Rates per second.
#[derive(Clone, Copy, Default)]
pub(super) struct Flow {
    pub sent: Option<f64>,
    pub received: Option<f64>,
}

impl Flow {
    pub(super) fn total(self) -> f64 {
        self.sent.unwrap_or(0.0) + self.received.unwrap_or(0.0)
    }
}

#[derive(Default)]
pub(super) struct PortRates {
    pub bytes: Flow,
    pub packets: Flow,
    /// Bytes each second in both directions, the latest last.
    pub trend: VecDeque<f64>,
    /// How much each error counter has risen while it was watched.
    pub new_errors: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct SaRates {
    pub queries: Option<f64>,
    pub retries: Option<f64>,
    pub timeouts: Option<f64>,
}

pub(super) struct View {
    pub sample: Sample,
    pub ports: HashMap<String, PortRates>,
    pub sa_ports: HashMap<String, SaRates>,
    /// Each connection's byte rates, by its id.
    pub connections: HashMap<String, Flow>,
    /// Why `sample` is out of date.
    pub problem: Option<String>,
}

impl View {
    pub(super) fn new(sample: Sample) -> Self {
        let (ports, sa_ports, connections, problem) = Default::default();
        Self { sample, ports, sa_ports, connections, problem }
    }

    pub(super) fn update(&mut self, sample: Sample) {
        let before = std::mem::replace(&mut self.sample, sample);
        let seconds = self.sample.time.saturating_duration_since(before.time).as_secs_f64();
        let rate = |old: u64, new: u64| rate(Some(old), Some(new), seconds);
        self.problem = None;

        let old: HashMap<_, _> =
            before.live.iter().filter_map(|it| Some((&it.id, it.counters?))).collect();
        let flows = self.sample.live.iter().filter_map(|connection| {
            let (old, new) = (old.get(&connection.id)?, connection.counters?);
            let sent = rate(old.bytes_sent, new.bytes_sent);
            let received = rate(old.bytes_received, new.bytes_received);
            Some((connection.id.clone(), Flow { sent, received }))
        });
        self.connections = flows.collect();

        let sa_ports = self.sample.sa_ports.iter().filter_map(|port| {
            let old = before.sa_ports.iter().find(|old| old.name == port.name)?.counters?;
            let new = port.counters?;
            let rates = SaRates {
                queries: rate(old.queries, new.queries),
                retries: rate(old.retries, new.retries),
                timeouts: rate(old.timed_out, new.timed_out),
            };
            Some((port.name.clone(), rates))
        });
        self.sa_ports = sa_ports.collect();

        let mut old_rates = std::mem::take(&mut self.ports);
        for port in &self.sample.node.ports {
            let mut rates = old_rates.remove(&port.name).unwrap_or_default();
            let old = before.node.ports.iter().find(|old| old.name == port.name);
            if let Some((old, new)) =
                old.and_then(|old| old.counters.as_ref()).zip(port.counters.as_ref())
            {
                rates.update(old, new);
            }
            self.ports.insert(port.name.clone(), rates);
        }
    }
}

impl PortRates {
    /// Uses the daemon's timestamps, since a slow device shows one reading more than once.
    fn update(&mut self, old: &v1::PortCounters, new: &v1::PortCounters) {
        let Some((from, to)) = old.read_time.zip(new.read_time).filter(|(from, to)| from != to)
        else {
            return;
        };
        let seconds = (to.seconds as f64 - from.seconds as f64)
            + (f64::from(to.nanos) - f64::from(from.nanos)) / 1e9;
        self.bytes = Flow {
            sent: rate(old.sent_bytes, new.sent_bytes, seconds),
            received: rate(old.received_bytes, new.received_bytes, seconds),
        };
        self.packets = Flow {
            sent: rate(old.sent_packets, new.sent_packets, seconds),
            received: rate(old.received_packets, new.received_packets, seconds),
        };
        if self.trend.len() == TREND {
            self.trend.pop_front();
        }
        self.trend.push_back(self.bytes.total());
        for (name, count) in &new.errors {
            if let Some(rise @ 1..) = old.errors.get(name).and_then(|old| count.checked_sub(*old)) {
                let total = self.new_errors.entry(name.clone()).or_default();
                *total = total.saturating_add(rise);
            }
        }
    }
}

fn rate(old: Option<u64>, new: Option<u64>, seconds: f64) -> Option<f64> {
    Some(new?.checked_sub(old?)? as f64 / seconds).filter(|_| seconds > 0.0)
}
