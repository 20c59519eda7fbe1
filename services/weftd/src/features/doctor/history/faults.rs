//! What each port's fault counters have done in the last hour. It does no I/O and has no clock.
//!
//! Only a rise that weftd has seen counts, so what a reboot or a driver reload does to a link is
//! no fault.
//!
//! Errors do not count while a link goes down or trains, nor do losses of carrier in the node's
//! first five minutes. Where `link_downed` is stuck or missing, the falls that weftd sees are
//! counted.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use weft::PortName;
use weft_host::sysfs::{PortState, Reading};

const WINDOW_MINUTES: u64 = 60;
/// Setting an interface up takes its carrier away, several times on some nodes.
pub(super) const BOOT: Duration = Duration::from_mins(5);

const LINK_DOWNED: &str = "link_downed";
const CARRIER_LOSSES: &str = "carrier_down_count";
/// From ethtool, since Linux 6.2. Unlike the carrier, it does not count a change of the MTU or of the rings.
const LINK_DOWN_EVENTS: &str = "link_down_events";
/// Stands in where no counter of lost links can be read.
const SEEN_DOWN: &str = "state";

/// The counters of a bad cable, with the most that each may rise in an hour. 120 symbol errors is
/// the usual limit. Those of congestion and of other nodes' faults are left out.
pub(crate) const LIMITS: [(&str, u64); 5] = [
    ("symbol_error", 120),
    ("link_error_recovery", 10),
    ("local_link_integrity_errors", 2),
    ("port_rcv_errors", 1000),
    ("rx_crc_errors", 1000),
];

/// One of a port's counters, or of one of its interfaces.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Counter {
    pub(crate) name: &'static str,
    pub(crate) interface: Option<String>,
}

impl Counter {
    /// `None` for a counter that is not watched.
    pub(super) fn named(name: &str, interface: Option<String>) -> Option<Self> {
        Some(Self { name: names().chain([SEEN_DOWN]).find(|it| *it == name)?, interface })
    }

    /// mlx5 also drops the carrier when it is tuned, so this counter does not show that the link failed.
    pub(crate) fn is_carrier(&self) -> bool {
        self.name == CARRIER_LOSSES
    }

    pub(crate) fn counts_lost_links(&self) -> bool {
        [LINK_DOWNED, LINK_DOWN_EVENTS, CARRIER_LOSSES, SEEN_DOWN].contains(&self.name)
    }
}

/// What is known of one port's faults.
#[derive(Clone, Debug, Default)]
pub(crate) struct Recent {
    /// How far each counter has risen in the last hour, if it has.
    pub(crate) rises: BTreeMap<Counter, u64>,
    /// Those that have stopped at their maximum.
    pub(crate) saturated: Vec<&'static str>,
}

/// How far a counter rose in one minute of the node's uptime.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Rise {
    pub(super) port: PortName,
    pub(super) counter: Counter,
    pub(super) minute: u64,
    pub(super) amount: u64,
}

#[derive(Default)]
pub(super) struct Faults(BTreeMap<PortName, Watched>);

/// A port, from when it is first seen active.
#[derive(Default)]
struct Watched {
    was_active: bool,
    values: BTreeMap<Counter, u64>,
    /// For each counter, its rise in each minute that had one.
    rises: BTreeMap<Counter, VecDeque<(u64, u64)>>,
}

impl Faults {
    /// Goes on from the [`Self::rises`] of an earlier run in this boot.
    pub(super) fn restore(rises: Vec<Rise>) -> Self {
        let mut faults = Self::default();
        for Rise { port, counter, minute, amount } in rises {
            let watched = faults.0.entry(port).or_default();
            watched.rises.entry(counter).or_default().push_back((minute, amount));
        }
        faults
    }

    /// Those that still count, each counter's in their order.
    pub(super) fn rises(&self) -> Vec<Rise> {
        let mut all = Vec::new();
        for (port, watched) in &self.0 {
            for (counter, minutes) in &watched.rises {
                all.extend(minutes.iter().map(|&(minute, amount)| Rise {
                    port: port.clone(),
                    counter: counter.clone(),
                    minute,
                    amount,
                }));
            }
        }
        all
    }

    pub(super) fn observe(
        &mut self,
        uptime: Duration,
        readings: &[Reading],
    ) -> BTreeMap<PortName, Recent> {
        self.0.retain(|name, _| readings.iter().any(|it| it.link.name == *name));
        let observe = |reading: &Reading| {
            let name = &reading.link.name;
            if reading.link.state == PortState::Active {
                self.0.entry(name.clone()).or_default();
            }
            let rises = self.0.get_mut(name)?.observe(uptime, reading);
            let saturated = names().filter(|name| reading.counters.saturated.contains(*name));
            Some((name.clone(), Recent { rises, saturated: saturated.collect() }))
        };
        readings.iter().filter_map(observe).collect()
    }
}

impl Watched {
    fn observe(&mut self, uptime: Duration, reading: &Reading) -> BTreeMap<Counter, u64> {
        let (values, is_active) = (values(reading), reading.link.state == PortState::Active);
        // A counter that has fallen was reset.
        let rise = |(counter, value): (&Counter, &u64)| {
            Some((counter.clone(), value.checked_sub(*self.values.get(counter)?)?))
        };
        let mut rises: Vec<_> = values.iter().filter_map(rise).filter(|it| it.1 > 0).collect();
        let counts_lost_links = values.keys().any(Counter::counts_lost_links)
            && !reading.counters.saturated.contains(LINK_DOWNED);
        let is_recorded = rises.iter().any(|(counter, _)| counter.counts_lost_links());
        let has_fallen = self.was_active && reading.link.state == PortState::Down;
        if has_fallen && !counts_lost_links && !is_recorded {
            rises.push((Counter { name: SEEN_DOWN, interface: None }, 1));
        }
        // A link that goes down or trains makes errors by the thousand, however good its cable.
        if is_recorded || !(self.was_active && is_active) {
            rises.retain(|(counter, _)| counter.counts_lost_links());
        }
        if uptime < BOOT {
            rises
                .retain(|(counter, _)| ![CARRIER_LOSSES, LINK_DOWN_EVENTS].contains(&counter.name));
        }
        (self.was_active, self.values) = (is_active, values);

        let minute = uptime.as_secs() / 60;
        for (counter, rise) in rises {
            let minutes = self.rises.entry(counter).or_default();
            match minutes.back_mut() {
                Some((last, sum)) if *last == minute => *sum = sum.saturating_add(rise),
                _ => minutes.push_back((minute, rise)),
            }
        }
        self.rises.retain(|_, minutes| {
            minutes.retain(|(at, _)| at + WINDOW_MINUTES > minute);
            !minutes.is_empty()
        });
        let sum = |minutes: &VecDeque<(u64, u64)>| {
            minutes.iter().fold(0u64, |sum, (_, rise)| sum.saturating_add(*rise))
        };
        self.rises.iter().map(|(counter, minutes)| (counter.clone(), sum(minutes))).collect()
    }
}

fn names() -> impl Iterator<Item = &'static str> {
    [LINK_DOWNED, LINK_DOWN_EVENTS, CARRIER_LOSSES].into_iter().chain(LIMITS.map(|(name, _)| name))
}

fn values(Reading { counters, .. }: &Reading) -> BTreeMap<Counter, u64> {
    let interfaces = counters.interfaces.iter().map(|it| (Some(&it.name), &it.errors));
    let sources = interfaces.chain([(None, &counters.errors)]);
    let values = sources.flat_map(|(interface, errors)| {
        let is_outdone =
            move |name: &str| name == CARRIER_LOSSES && errors.contains_key(LINK_DOWN_EVENTS);
        names().filter(move |name| !is_outdone(name)).filter_map(move |name| {
            Some((Counter { name, interface: interface.cloned() }, *errors.get(name)?))
        })
    });
    values.collect()
}

#[cfg(test)]
mod tests {
    use weft_host::sysfs::Counters;

    use super::*;
    use crate::features::doctor::samples::adapter;

    /// Each step is a minute of uptime, whether the port is active, and its counters. Gives the
    /// rises that count after the last.
    fn rises<const N: usize>(
        names: [&str; N],
        steps: &[(u64, bool, [u64; N])],
    ) -> Vec<(&'static str, u64)> {
        let (mut faults, mut last) = (Faults::default(), BTreeMap::new());
        for &(minute, is_active, values) in steps {
            let mut link = adapter(0).ports.remove(0).link;
            link.state = if is_active { PortState::Active } else { PortState::Down };
            let errors: BTreeMap<_, _> = names.map(String::from).into_iter().zip(values).collect();
            let is_full = errors.get(LINK_DOWNED) == Some(&255);
            let saturated = is_full.then(|| LINK_DOWNED.to_owned()).into_iter().collect();
            let counters = Counters { errors, saturated, ..Counters::default() };
            last = faults.observe(Duration::from_mins(minute), &[Reading { link, counters }]);
        }
        let rises = last.into_values().flat_map(|recent| recent.rises);
        rises.map(|(counter, rise)| (counter.name, rise)).collect()
    }

    #[test]
    fn only_a_rise_within_the_hour_counts_and_a_reset_is_none() {
        let symbols = |steps: &[_]| rises(["symbol_error"], steps);
        assert_eq!(symbols(&[(0, true, [9000]), (1, true, [9000])]), []);
        let rising = [(0, true, [900]), (1, true, [1000]), (2, true, [0]), (30, true, [50])];
        assert_eq!(symbols(&rising), [("symbol_error", 150)]);
        assert_eq!(symbols(&[&rising[..], &[(61, true, [50])]].concat()), [("symbol_error", 50)]);
        assert_eq!(symbols(&[&rising[..], &[(90, true, [50])]].concat()), []);
    }

    #[test]
    fn the_errors_of_a_link_that_goes_down_or_trains_do_not_count() {
        let both = |steps: &[_]| rises([LINK_DOWNED, "symbol_error"], steps);
        assert_eq!(both(&[(0, true, [0, 0]), (1, true, [1, 5000])]), [(LINK_DOWNED, 1)]);
        let slowly = [(0, true, [0, 0]), (1, false, [1, 5000]), (2, true, [1, 9000])];
        assert_eq!(both(&slowly), [(LINK_DOWNED, 1)]);
    }

    #[test]
    fn what_a_link_does_while_the_node_starts_is_no_flap() {
        assert_eq!(rises([LINK_DOWNED], &[(0, false, [0]), (1, false, [3]), (2, true, [4])]), []);
        let carrier = [(1, true, [1]), (2, true, [5]), (20, true, [7])];
        assert_eq!(rises([CARRIER_LOSSES], &carrier), [(CARRIER_LOSSES, 2)]);
    }

    #[test]
    fn tuning_an_interface_drops_its_carrier_and_is_no_flap() {
        let steps = [(10, true, [1, 0]), (11, true, [5, 0]), (12, true, [6, 1])];
        assert_eq!(rises([CARRIER_LOSSES, LINK_DOWN_EVENTS], &steps), [(LINK_DOWN_EVENTS, 1)]);
    }

    #[test]
    fn a_port_whose_counter_is_stuck_is_still_seen_to_fall() {
        let steps = [(0, true, [255]), (1, false, [255]), (2, true, [255]), (3, false, [255])];
        assert_eq!(rises([LINK_DOWNED], &steps), [(SEEN_DOWN, 2)]);
    }
}
