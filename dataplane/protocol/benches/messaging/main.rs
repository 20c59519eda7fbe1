//! What the messaging engine costs, on the simulated network. Exits 1 if a figure is over its budget.
//!
//! With `--peers N`, it prints only what one message costs a node that has that many peers.

mod peers;
#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../../src/ud/simulation.rs"]
mod simulation;

use std::{
    alloc::System,
    process::ExitCode,
    time::{Duration, Instant},
};

use bytes::Bytes;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use weft_protocol::{
    PortName, QpNumber, sa, stream,
    ud::{self, Engine, MessageHeader, PeerState},
};

use self::simulation::{Network, address, name};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const MINUTE: Duration = Duration::from_secs(60);

/// Starts a host with the cluster key. All but the first have the first as a peer.
fn join(network: &mut Network, host: usize) {
    network.hosts[host].keys = format!("1 {:032}", 0).parse().expect("a valid key");
    network.start(host);
    if host > 0 {
        let add = |engine: &mut Engine, now| engine.add_peer(now, &name(0), address(0), None);
        network.call(host, add).expect("room");
    }
}

fn star(others: usize, ports: u8) -> Network {
    let mut network = Network::new(Instant::now(), 1, others + 1, ports);
    (0..=others).for_each(|host| join(&mut network, host));
    network
}

fn queue(engine: &mut Engine, now: Instant, to: &str, data: Bytes) {
    engine.send(now, to, MessageHeader::new(0, 0), vec![data], MINUTE).expect("room in the outbox");
}

fn send(network: &mut Network, from: usize, to: usize, data: &Bytes) {
    network.call(from, |engine, now| queue(engine, now, &name(to), data.clone()));
}

fn empty_inbox(engine: &mut Engine, now: Instant) -> usize {
    std::iter::from_fn(|| engine.receive(|| now, 0, None)).count()
}

/// The heap that one engine frees when it is dropped, after talking with every peer and falling idle.
fn bytes_for_an_idle_peer(peers: usize, ports: u8) -> f64 {
    let (mut network, data) = (star(peers, ports), Bytes::from(vec![0; 10_000]));
    for peer in 1..=peers {
        send(&mut network, peer, 0, &data);
        network.run(Duration::from_millis(1));
        assert_eq!(network.call(0, empty_inbox), 1);
        send(&mut network, 0, peer, &data);
    }
    network.run(2 * MINUTE);
    let engine = network.kill(0).expect("it runs");
    assert!(engine.status().peers.contains(&(PeerState::Connected, peers)));
    let region = Region::new(ALLOCATOR);
    drop(engine);
    region.change().bytes_deallocated as f64 / peers as f64
}

/// The time taken, as a multiple of what the data alone needs, and the share of packets sent again.
fn incast(senders: usize, messages: usize, length: usize) -> (f64, f64) {
    let (mut network, data) = (star(senders, 0), Bytes::from(vec![0; length]));
    (1..=senders).for_each(|host| {
        network.call(host, |engine, now| engine.contact(now, &name(0))).expect("a peer")
    });
    network.run(Duration::from_secs(1));
    let (began, mut arrived) = (network.now, 0);
    (0..messages * senders).for_each(|count| send(&mut network, 1 + count % senders, 0, &data));
    let finished = network.run_until(MINUTE, |network| {
        if !std::mem::take(&mut network.hosts[0].events).is_empty() {
            arrived += network.call(0, empty_inbox);
        }
        arrived == messages * senders
    });
    assert!(finished, "only {arrived} messages arrived");
    let packets = senders * messages * length.div_ceil(1472);
    let resent: u64 =
        (1..=senders).map(|host| network.engine(host).status().counters.retransmits).sum();
    let ideal = network.link.service * packets as u32;
    ((network.now - began).div_duration_f64(ideal), 100.0 * resent as f64 / packets as f64)
}

fn main() -> ExitCode {
    if let Some(count) = std::env::args().skip_while(|word| word != "--peers").nth(1) {
        let cost = peers::time_for_an_echo(count.parse().expect("a number of peers"));
        println!("{} ns", cost.as_nanos());
        return ExitCode::SUCCESS;
    }
    let (large, small) = (incast(1000, 1, 1 << 20), incast(1000, 100, 1000));
    let [udp, ports] = [0, 8].map(|ports| bytes_for_an_idle_peer(10_000, ports));
    let figures = [
        ("10,000 idle peers with UDP alone, each", udp, "B", 2048.0),
        ("10,000 idle peers with eight ports too, each", ports, "B", 2048.0),
        ("1,000 senders of 1 MiB: time over the ideal", large.0, "x", 1.25),
        ("1,000 senders of 1 MiB: packets sent again", large.1, "%", 5.0),
        ("1,000 senders of 100 kB in 1 kB: over the ideal", small.0, "x", 2.0),
    ];
    for (what, value, unit, budget) in figures {
        println!(
            "{what:48} {value:7.2} {unit:4} budget {budget:4}  {}",
            if value > budget { "OVER" } else { "ok" }
        );
    }
    ExitCode::from(u8::from(figures.iter().any(|&(_, value, _, budget)| value > budget)))
}
