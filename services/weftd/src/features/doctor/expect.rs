//! Holds the ports to what the settings say to expect.

use std::collections::BTreeMap;

use weft::PortName;
use weft_base::{
    findings::Report,
    settings::{Input, parse},
};

use super::findings::Kind;

const MTUS: &[(&str, u32)] =
    &[("256", 256), ("512", 512), ("1024", 1024), ("2048", 2048), ("4096", 4096)];

weft_base::settings! {
    pub(crate) struct Settings {
        /// The ports that the [doctor](../doctor.md#what-to-expect) requires.
        "expect.ports" => expect_ports: Option<Vec<PortName>> = "auto", parse::ports, OnReload;
        /// Their least rate, such as `"200Gb/s"`.
        "expect.rate" => expect_rate: Option<u32> = "off", parse::or_off(megabits), OnReload;
        /// Their least MTU.
        "expect.mtu" => expect_mtu: Option<u32> = "off", parse::or_off(parse::one_of(MTUS)), OnReload;
    }
}

/// A link's rate, written in gigabits a second: as in sysfs, it may be `200 Gb/sec (4X HDR)`.
fn megabits(input: &Input) -> Result<u32, String> {
    let text = input.text()?;
    let text = text.split_once('(').map_or(text, |(rate, _width)| rate.trim_end());
    let units = ["Gb/s", "Gb/sec", "Gbit/s", "Gbps", "G"];
    let number = units.iter().find_map(|unit| text.strip_suffix(unit)).unwrap_or(text);
    let gigabits = number.trim().parse::<f64>().ok();
    let gigabits = gigabits.filter(|rate| (0.001..=100_000.0).contains(rate));
    Ok((gigabits.ok_or_else(|| input.expected("a rate such as 200Gb/s"))? * 1000.0).round() as u32)
}

pub(super) const NO_MANAGER: &str = "the link is up, and no subnet manager has configured it";

/// What the other checks made of each port.
pub(super) type Standings = BTreeMap<PortName, Standing>;

#[derive(Clone, Copy)]
pub(super) enum Standing {
    Usable {
        rate_mbps: Option<u32>,
        mtu: Option<u32>,
    },
    /// It can query its SA, and has no verbs.
    PathsOnly,
    Unusable(&'static str),
}

#[derive(Default)]
pub(super) struct Expected {
    /// `None` is any one port, if the node has some.
    ports: Option<Vec<PortName>>,
    rate_mbps: Option<u32>,
    mtu: Option<u32>,
}

impl Expected {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            ports: settings.expect_ports.value.clone(),
            rate_mbps: settings.expect_rate.value,
            mtu: settings.expect_mtu.value,
        }
    }

    /// Whether a fault of this port's link is the node's. A list of ports leaves the others out.
    pub(super) fn covers(&self, port: &PortName) -> bool {
        self.ports.as_ref().is_none_or(|ports| ports.contains(port))
    }

    /// A rate that is set takes the place of each port's twins and past.
    pub(super) fn has_rate(&self) -> bool {
        self.rate_mbps.is_some()
    }

    pub(super) fn check(&self, report: &mut Report, standings: &Standings) {
        let usable = standings.iter().filter(|(_, it)| matches!(it, Standing::Usable { .. }));
        let usable: Vec<_> = usable.map(|(name, _)| name.clone()).collect();
        let expects_a_link = self.rate_mbps.is_some() || self.mtu.is_some();
        if standings.is_empty() {
            report.find(Kind::NoDevice, "", "this node has no RDMA device, so weft uses sockets");
        }
        let serves_paths = standings.values().any(|it| matches!(it, Standing::PathsOnly));
        let needs_verbs = expects_a_link || !(standings.is_empty() || serves_paths);
        if self.ports.is_none() && usable.is_empty() && needs_verbs {
            let waits = standings.values().any(|it| matches!(it, Standing::Unusable(NO_MANAGER)));
            let kind = if waits { Kind::AwaitsManager } else { Kind::NoUsablePort };
            report.find(kind, "", "no RDMA port can be used");
        }
        for name in self.ports.as_ref().unwrap_or(&usable) {
            match standings.get(name).unwrap_or(&Standing::Unusable(
                "this node has no such port, or weft leaves it alone",
            )) {
                Standing::Unusable(why) => {
                    let kind =
                        if *why == NO_MANAGER { Kind::AwaitsManager } else { Kind::ExpectedPort };
                    report.find(kind, name, format!("it is expected, and {why}"));
                }
                Standing::PathsOnly => {
                    report.find(
                        Kind::ExpectedPort,
                        name,
                        "it is expected, and can only look up paths",
                    );
                }
                &Standing::Usable { rate_mbps, mtu } => {
                    if let Some(gap) = shortfall(rate_mbps, self.rate_mbps, gigabits) {
                        report.find(Kind::ExpectedRate, name, format!("its rate is {gap}"));
                    }
                    if let Some(gap) = shortfall(mtu, self.mtu, |mtu| mtu.to_string()) {
                        report.find(Kind::ExpectedMtu, name, format!("its MTU is {gap}"));
                    }
                }
            }
        }
    }
}

fn shortfall(found: Option<u32>, least: Option<u32>, show: fn(u32) -> String) -> Option<String> {
    let least = least.filter(|&least| found.is_none_or(|found| found < least))?;
    Some(format!("{}, and {} is expected", found.map_or("unknown".into(), show), show(least)))
}

pub(super) fn gigabits(megabits: u32) -> String {
    format!("{} Gb/s", f64::from(megabits) / 1000.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DOWN: Standing = Standing::Unusable("the link is down");
    const FAST: Standing = Standing::Usable { rate_mbps: Some(200_000), mtu: Some(4096) };
    const SLOW: Standing = Standing::Usable { rate_mbps: Some(50_000), mtu: Some(1024) };

    /// The ports are `p:1` and up.
    fn judge(expected: &Expected, ports: &[Standing]) -> Vec<String> {
        let names = (1..).map(|number| PortName { device: "p".into(), number });
        let mut report = Report::default();
        expected.check(&mut report, &names.zip(ports.iter().copied()).collect());
        report.summary()
    }

    #[test]
    fn by_default_one_usable_port_is_enough_and_so_is_no_device() {
        let any = Expected::default();
        assert!(judge(&any, &[DOWN, SLOW]).is_empty());
        assert!(judge(&any, &[DOWN, Standing::PathsOnly]).is_empty());
        assert_eq!(judge(&any, &[DOWN, DOWN]), ["expect.any_port"]);
        assert_eq!(judge(&any, &[]), ["device.none"]);
        assert!(judge(&Expected { ports: Some(Vec::new()), ..any }, &[DOWN]).is_empty());
    }

    #[test]
    fn a_port_that_waits_for_a_subnet_manager_is_not_taken_for_the_nodes_fault() {
        let waiting = Standing::Unusable(NO_MANAGER);
        assert_eq!(judge(&Expected::default(), &[DOWN, waiting]), ["expect.no_sm"]);
        let first = Expected { ports: Some(vec!["p:1".parse().unwrap()]), ..Expected::default() };
        assert_eq!(judge(&first, &[waiting, FAST]), ["expect.no_sm p:1"]);
    }

    #[test]
    fn expected_ports_must_be_there_and_reach_the_rate_and_the_mtu() {
        let any = Expected { ports: None, rate_mbps: Some(200_000), mtu: Some(4096) };
        assert_eq!(judge(&any, &[FAST, SLOW, DOWN]), ["expect.rate p:2", "expect.mtu p:2"]);
        assert_eq!(judge(&any, &[]), ["device.none", "expect.any_port"]);
        let ports = Some(["p:1", "p:3", "p:4"].map(|name| name.parse().unwrap()).into());
        assert_eq!(
            judge(&Expected { ports, ..any }, &[FAST, SLOW, DOWN]),
            ["expect.port p:3", "expect.port p:4"]
        );
    }
}
