//! Decides which devices a scan must read.
//!
//! libibumad reads every entry of a port's P_Key table, and on mlx5 each is a firmware command. So
//! the last reading is kept for a device whose events would report a change.

use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

use weft_rdma::umad::PortInfo;

/// The age at which a watched device is read all the same, in case it changed without an event.
const MAX_AGE: Duration = Duration::from_secs(600);
/// The same for a device without InfiniBand ports, which is not watched. It is below the interval
/// of idle scans, and keeps the frequent scans of a failover from reading it.
const MAX_ETHERNET_AGE: Duration = Duration::from_secs(10);
const MAX_THREADS: usize = 16;

pub(super) struct Device {
    pub name: String,
    /// Its events are being received.
    pub is_watched: bool,
    /// An event or a failure suggests that one of its ports has changed.
    pub is_suspect: bool,
}

struct Reading {
    ports: Vec<PortInfo>,
    /// `None` if it is good for one scan only.
    expiry: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Readings(BTreeMap<String, Reading>);

impl Readings {
    /// The ports of `devices`. It calls `read` for those that may have changed.
    pub(super) fn update(
        &mut self,
        now: Instant,
        devices: &[Device],
        read: impl Fn(&str) -> Vec<PortInfo> + Sync,
    ) -> Vec<PortInfo> {
        self.0.retain(|name, reading| {
            let device = devices.iter().find(|device| device.name == *name);
            reading.expiry.is_some_and(|expiry| now < expiry)
                && device.is_some_and(|it| {
                    !it.is_suspect && (it.is_watched || !has_infiniband(&reading.ports))
                })
        });
        let due: Vec<_> = devices.iter().filter(|it| !self.0.contains_key(&it.name)).collect();
        for (device, ports) in due.iter().zip(in_parallel(&due, |device| read(&device.name))) {
            let max_age = if has_infiniband(&ports) {
                device.is_watched.then_some(MAX_AGE)
            } else {
                (!ports.is_empty()).then_some(MAX_ETHERNET_AGE)
            };
            let expiry = max_age.map(|age| now + age);
            self.0.insert(device.name.clone(), Reading { ports, expiry });
        }
        self.0.values().flat_map(|reading| reading.ports.clone()).collect()
    }
}

fn has_infiniband(ports: &[PortInfo]) -> bool {
    ports.iter().any(|port| port.infiniband)
}

/// Maps `items` in order, on several threads, so that devices wait for their firmware side by side.
pub(super) fn in_parallel<T: Sync, R: Send>(items: &[T], map: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let run = |chunk: &[T]| chunk.iter().map(&map).collect::<Vec<_>>();
    if items.len() < 2 {
        return run(items);
    }
    thread::scope(|scope| {
        let spawn = |chunk| {
            let builder = thread::Builder::new().name("weft-sa-scan".into());
            builder.spawn_scoped(scope, move || run(chunk)).map_err(|_| chunk)
        };
        let threads: Vec<_> = items.chunks(items.len().div_ceil(MAX_THREADS)).map(spawn).collect();
        let results = threads.into_iter().flat_map(|thread| match thread {
            Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            // No thread could be started for these.
            Err(chunk) => run(chunk),
        });
        results.collect()
    })
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, Mutex};

    use weft_rdma::umad::PortState;

    use super::*;

    fn port(device: &str) -> PortInfo {
        PortInfo {
            device: device.into(),
            number: 1,
            infiniband: device == "ib",
            state: PortState::Active,
            lid: 7,
            lmc: 0,
            gid: [1; 16],
            sm_lid: 3,
            sm_sl: 0,
            pkeys: vec![0xffff],
        }
    }

    #[test]
    fn a_watched_device_is_read_again_only_for_a_reason() {
        let (mut readings, start) = (Readings::default(), Instant::now());
        for (second, is_watched, is_suspect, expected) in [
            (0, false, false, &["eth", "ib"][..]),
            // A change before the watching began raised no event.
            (1, true, false, &["ib"]),
            (2, true, false, &[]),
            (15, true, false, &["eth"]),
            (16, true, true, &["ib"]),
            (615, true, false, &["eth"]),
            (616, true, false, &["ib"]),
            (617, false, false, &["ib"]),
            (618, false, false, &["ib"]),
        ] {
            let devices = [
                Device { name: "eth".into(), is_watched: false, is_suspect: false },
                Device { name: "ib".into(), is_watched, is_suspect },
            ];
            let read = Mutex::new(Vec::new());
            let ports = readings.update(start + Duration::from_secs(second), &devices, |name| {
                read.lock().unwrap().push(name.to_owned());
                vec![port(name)]
            });
            let mut read = read.into_inner().unwrap();
            read.sort();
            assert_eq!(read, expected, "at {second} s");
            assert_eq!(ports, [port("eth"), port("ib")]);
        }
        assert_eq!(readings.update(start, &[], |name| vec![port(name)]), []);
    }

    #[test]
    fn devices_are_read_side_by_side_and_keep_their_order() {
        let (all_have_begun, numbers) = (Barrier::new(MAX_THREADS), Vec::from_iter(0..32));
        let mapped = in_parallel(&numbers, |&number| {
            all_have_begun.wait();
            number
        });
        assert_eq!(mapped, numbers);
    }
}
