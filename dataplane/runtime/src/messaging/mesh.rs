//! The parts of the probe mesh outside the engine: DNS lookups and round-trip histograms.

use std::{
    collections::HashMap,
    io,
    net::{SocketAddr, ToSocketAddrs},
    sync::mpsc::{Receiver, SyncSender, sync_channel},
    thread,
    time::Duration,
};

use weft_protocol::ud::Engine;

use super::{CallError, MeshReport, RailName, Target};
use crate::Histogram;

/// Twice the largest fan-out. The queue fills only if the name server does not answer.
const MAX_LOOKUPS: usize = 128;

/// A node's part in the probe mesh.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MeshStatus {
    /// What it has found.
    pub report: MeshReport,
    /// The round trips of each of the report's rails since probing began, in the same order.
    pub round_trips: Vec<Histogram>,
    /// The traffic class of each rail's probes, in the same order.
    pub traffic_classes: Vec<u8>,
}

pub(super) struct Mesh {
    lookups: SyncSender<Target>,
    found: Receiver<(Target, Result<SocketAddr, String>)>,
    /// By the rail's label.
    round_trips: HashMap<u32, Histogram>,
}

impl Mesh {
    /// Addresses of the same IP version as `listen` are preferred. The thread ends with this.
    pub(super) fn start(listen: SocketAddr) -> io::Result<Self> {
        let (lookups, asked) = sync_channel::<Target>(MAX_LOOKUPS);
        let (answers, found) = sync_channel(MAX_LOOKUPS);
        thread::Builder::new().name("weft-mesh-names".into()).spawn(move || {
            asked.iter().try_for_each(|target| {
                let address = look_up(&target, listen);
                answers.send((target, address))
            })
        })?;
        Ok(Self { lookups, found, round_trips: HashMap::new() })
    }

    pub(super) fn look_up(&self, target: Target, engine: &mut Engine) {
        if self.lookups.try_send(target.clone()).is_err() {
            engine.handle_lookup(&target, Err("this node's name server is not keeping up".into()));
        }
    }

    /// Lookups do not wake the worker. Their results are collected when the prober's timer fires.
    pub(super) fn deliver_lookups(&self, engine: &mut Engine, needs_loopback: bool) {
        for (target, found) in self.found.try_iter() {
            let found =
                found.and_then(|address| match needs_loopback && !address.ip().is_loopback() {
                    true => Err(CallError::NeedsKey.to_string()),
                    false => Ok(address),
                });
            engine.handle_lookup(&target, found);
        }
    }

    pub(super) fn record(&mut self, rail: u32, round_trip: Duration) {
        self.round_trips.entry(rail).or_default().record(round_trip);
    }

    pub(super) fn status(&self, report: MeshReport, class: impl Fn(&RailName) -> u8) -> MeshStatus {
        let of = |name: &RailName| self.round_trips.get(&name.label()).cloned().unwrap_or_default();
        let (round_trips, traffic_classes) =
            report.rails.iter().map(|rail| (of(&rail.name), class(&rail.name))).unzip();
        MeshStatus { report, round_trips, traffic_classes }
    }
}

fn look_up(target: &Target, listen: SocketAddr) -> Result<SocketAddr, String> {
    let found = (&*target.host, target.port).to_socket_addrs();
    let found = found.map_err(|error| format!("its name does not resolve: {error}"))?;
    let best = found.min_by_key(|address| address.is_ipv4() != listen.is_ipv4());
    best.ok_or_else(|| "its name has no address".into())
}
