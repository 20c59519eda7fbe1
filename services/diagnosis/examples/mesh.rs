//! Times the diagnosis of a simulated fleet, for `make bench`: `mesh NODES`.
//!
//! Each node has two rails. One node in 400 is dead, one in 400 has a lossy port, and
//! there are a slow port and one that drops large packets. So the faults grow with the fleet.

#[expect(dead_code, reason = "the tests use more kinds of fault")]
#[path = "../tests/fleets/fleet.rs"]
mod fleet;

use std::{env, error::Error, time::Instant};

use self::fleet::{Fleet, Kind, Scope};

fn main() -> Result<(), Box<dyn Error>> {
    let nodes: usize = env::args().nth(1).ok_or("usage: mesh NODES")?.parse()?;
    if nodes < 4000 {
        return Err("it takes at least 4,000 nodes".into());
    }
    let mut fleet = Fleet::new(nodes, 2, true, 0).with(Kind::Slow, Scope::Port((2, 0)), 30.0).with(
        Kind::DropsLarge,
        Scope::Port((3, 1)),
        30.0,
    );
    for node in (0..nodes / 400).map(|it| 400 * it) {
        fleet = fleet.with(Kind::Dead, Scope::Node(node), 30.0);
        fleet = fleet.with(Kind::Loss(0.2), Scope::Port((node + 1, 1)), 30.0);
    }
    let gathered = fleet.gather();
    let start = Instant::now();
    let (found, elapsed) = (gathered.diagnose().diagnoses.len(), start.elapsed());
    // Many ports that lose at one rate may share a link, and are one diagnosis.
    if found != nodes / 400 + 3 {
        return Err(format!("{found} diagnoses for {} faults", fleet.faults.len()).into());
    }
    println!("{found} faults in {} seconds", elapsed.as_secs_f64());
    Ok(())
}
