//! The table of a run's figures.

use std::{
    io::{self, Write},
    time::Duration,
};

use super::{Soak, footprint::Footprint};

/// `processes` has a heading for each, and its footprint at each rest.
pub(super) fn print(soak: &Soak, took: Duration, processes: &[(String, Vec<Footprint>)]) {
    let (transport, seed) = (soak.plan.transport, soak.plan.seed);
    let mut lines = vec![format!("\nA soak on {transport:?} for {took:.0?}, with the seed {seed}")];
    let tally = soak.tally.0.borrow();
    lines.extend(tally.iter().map(|(name, count)| format!("  {name:<52}{count:>8}")));
    for (heading, readings) in processes {
        let last = readings.last().unwrap();
        lines.push(format!("{heading}, at each rest"));
        let mut row = |name: String, read: &dyn Fn(&Footprint) -> u64| {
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
