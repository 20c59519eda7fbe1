//! The table of a run's figures.

use std::{
    io::{self, Write},
    time::Duration,
};

use super::{Soak, Watched, usage::Usage};

pub(super) fn print(soak: &Soak, took: Duration, watched: &[Watched], readings: &[Vec<Usage>]) {
    let (transport, seed) = (soak.plan.transport, soak.plan.seed);
    let mut lines = vec![format!("\nA soak on {transport:?} for {took:.0?}, with the seed {seed}")];
    let tally = soak.tally.0.borrow();
    lines.extend(tally.iter().map(|(name, count)| format!("  {name:<52}{count:>8}")));
    for (watched, readings) in watched.iter().zip(readings) {
        let last = readings.last().unwrap();
        let cpu = last.metrics.value("weft_process_cpu_seconds_total", &[]).unwrap();
        let (name, ended) = (watched.node.name, last.rows.connections_ever);
        lines.push(format!("{name} at each rest, with {ended} connections and {cpu:.0} s of CPU"));
        let mut row = |name: String, read: &dyn Fn(&Usage) -> u64| {
            let cells: String = readings.iter().map(|it| format!("{:>7}", read(it))).collect();
            lines.push(format!("  {name:<24}{cells}"));
        };
        for name in last.counts.keys() {
            row(name.to_string(), &|reading| reading.counts[name]);
        }
        for name in last.sizes.keys() {
            row(format!("{name}, KiB"), &|reading| reading.sizes[name]);
        }
    }
    // Unlike `println!`, this is shown when the test passes.
    io::stdout().write_all((lines.join("\n") + "\n").as_bytes()).unwrap();
}
