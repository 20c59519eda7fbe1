//! Judges each link against its twins and its own past. It does no I/O.
//!
//! An error needs evidence that the link can do better: it has, or its twins do. A link that is
//! only slow may have been built so.

use std::collections::{BTreeMap, BTreeSet};

use weft_base::findings::Report;
use weft_host::{
    model::{Device, PcieLink, Port},
    sysfs::{Link, LinkLayer},
};

use super::{
    expect::{Expected, gigabits},
    history::{LIMITS, Recent, Record},
    inventory::Inventory,
};

/// A switch that restarts takes a link down once or twice.
const FLAPS: u64 = 3;

weft_base::findings! {
    pub(super) enum LinkFinding {
        /// A port that [has worked](../ports.md#a-ports-past) has no link.
        Lost = "port.lost", Error, "check the cable and the switch port; if the port is no longer used, add it to ports.ignore";
        /// The adapter of a port that has worked is not on the node.
        Missing = "port.missing", Error, "look for the adapter with `lspci` and in `dmesg`; if it was taken out, list the port in ports.ignore for one reload only, since another may have its name now";
        /// A RoCE port that has worked has no address that its peers can route to.
        AddressLost = "gid.lost", Error, "give the port's interface its IP address again; if the port is no longer used, add it to ports.ignore";
        /// A link is narrower or slower than it has been, or than most of its InfiniBand
        /// [twins](../ports.md#twins).
        Degraded = "port.degraded", Error, "reseat or replace the cable, and check the switch port; if this rate is meant, set expect.rate";
        /// A link has always been slower than its only twin, or than its twins on Ethernet.
        SlowerThanTwins = "port.slower_than_twins", Warning, "check the cable and the switch port; if this rate is meant, set expect.rate";
        /// A bond has fewer members with a link than it has had, or one is slower than another.
        BondDegraded = "port.bond_degraded", Error, "check that member's cable and switch port, and /proc/net/bonding";
        /// A member of a bond has no link, and the bond has never had more.
        BondIncomplete = "port.bond_incomplete", Warning, "check that member's cable and switch port, or take it out of the bond";
        /// A link has gone down 3 times in the last hour.
        Flapping = "port.flapping", Error, "reseat or replace the cable; this clears within an hour of the last flap";
        /// An interface has lost its carrier 3 times in the last hour, and its driver does not say whether
        /// the link went down.
        CarrierLost = "port.carrier_lost", Warning, "unless its MTU or rings were changed, check the cable and the switch port's log";
        /// A counter of a link's errors has [risen too far](../ports.md#flaps-and-errors) in the last
        /// hour.
        ErrorsRising = "port.errors_rising", Error, "clean, reseat or replace the cable; this clears within an hour of the last errors";
        /// A counter of a link's faults has stopped at its maximum, and shows no new ones.
        Saturated = "port.counter_saturated", Warning, "reset the port's counters with `perfquery -R`, and see whether it rises again";
        /// An adapter's PCIe link is narrower or slower than it has been, or than both its slot
        /// allows and its twins have.
        PcieDegraded = "pcie.degraded", Error, "reseat the adapter and its riser, and look for PCIe errors in `dmesg`";
        /// An adapter's PCIe link cannot carry its port's rate, and either its slot allows more or
        /// its twins have more.
        PcieNarrow = "pcie.narrow", Warning, "check the slot's lanes and generation in the BIOS, or reseat the adapter";
    }
}

pub(super) fn check(report: &mut Report, inventory: &Inventory, expected: &Expected) {
    let Inventory { past, .. } = inventory;
    let mut cards = BTreeSet::new();
    for device in inventory.open_devices().filter(|device| !inventory.is_for_guests(device)) {
        for port in device.ports.iter().filter(|port| expected.covers(&port.link.name)) {
            let (name, record) = (&port.link.name, past.records.present.get(&port.link.name));
            if let Some(recent) = past.recent.get(name) {
                check_counters(report, &port.link, recent);
            }
            if !port.is_active() {
                continue;
            }
            if port.bond().is_some() {
                check_bond(report, port, record);
            } else if !expected.has_rate() {
                let twins = inventory.node.twins(device, port);
                check_rate(report, &port.link, twins.map(|(_, twin)| &twin.link), record);
            }
            // The functions of a card share its link.
            if cards.insert(device.card().unwrap_or(&device.name)) {
                check_pcie(report, inventory, device, port, record.and_then(|it| it.pcie));
            }
        }
    }
    for Record { port, address, .. } in &past.records.missing {
        if let Some(address) = address.as_ref().filter(|_| expected.covers(port)) {
            let message = format!("it has worked, and there is no such port at PCI {address} now");
            report.find(LinkFinding::Missing, port, message);
        }
    }
}

fn check_rate<'a>(
    report: &mut Report,
    link: &Link,
    twins: impl Iterator<Item = &'a Link>,
    record: Option<&Record>,
) {
    let Some(rate) = link.rate_mbps else { return };
    let runs = format!("it runs at {}", describe_rate(link));
    if let Some(best) = record.and_then(|it| it.rate_mbps).filter(|&best| best > rate) {
        let message = format!("{runs}, and has run at {}", gigabits(best));
        return report.find(LinkFinding::Degraded, &link.name, message);
    }
    let mut by_rate = BTreeMap::<u32, Vec<&Link>>::new();
    for twin in twins {
        by_rate.entry(twin.rate_mbps.unwrap_or(0)).or_default().push(twin);
    }
    // Two fabrics can look like one from a node, so ports that share a rate are taken for another fabric's.
    if by_rate.contains_key(&rate) {
        return;
    }
    let faster = by_rate.iter().filter(|(its, _)| **its > rate).map(|(_, twins)| twins);
    let Some(usual) = faster.max_by_key(|twins| twins.len()) else { return };
    let kind = match link.layer {
        LinkLayer::InfiniBand if usual.len() > 1 => LinkFinding::Degraded,
        _ => LinkFinding::SlowerThanTwins,
    };
    let twins = match &usual[..] {
        [only] => format!("its twin {}", only.name),
        _ => format!("{} of its twins", usual.len()),
    };
    report.find(kind, &link.name, format!("{runs}, and {twins} at {}", describe_rate(usual[0])));
}

pub(super) fn describe_rate(link: &Link) -> String {
    let rate = link.rate_mbps.map_or("an unknown rate".into(), gigabits);
    match (link.lanes, &link.speed) {
        (Some(lanes), Some(speed)) => format!("{rate} ({lanes}X {speed})"),
        _ => rate,
    }
}

fn check_bond(report: &mut Report, port: &Port, record: Option<&Record>) {
    let Some((bond, members)) = port.bond() else { return };
    let (up, down): (Vec<_>, Vec<_>) = members.iter().partition(|member| member.is_up);
    let down = down.iter().map(|member| &*member.name).collect::<Vec<_>>().join(" and ");
    let (name, bond) = (&port.link.name, &bond.name);
    let rates = || up.iter().filter_map(|member| Some((member.rate_mbps?, &member.name)));
    if let Some(most) = record.map(|it| it.members).filter(|&most| most as usize > up.len()) {
        let which = if down.is_empty() { String::new() } else { format!(": {down} has none") };
        let message = format!("{} of {bond}'s {most} members has a link{which}", up.len());
        report.find(LinkFinding::BondDegraded, name, message);
    } else if let Some(((least, slow), (most, fast))) = rates().min().zip(rates().max())
        && least < most
    {
        let (least, most) = (gigabits(least), gigabits(most));
        let message = format!("in {bond}, {slow} runs at {least} and {fast} at {most}");
        report.find(LinkFinding::BondDegraded, name, message);
    } else if !down.is_empty() {
        report.find(LinkFinding::BondIncomplete, name, format!("in {bond}, {down} has no link"));
    }
}

fn check_counters(report: &mut Report, link: &Link, Recent { rises, saturated }: &Recent) {
    let on = |interface: &Option<String>| {
        interface.as_ref().map_or(String::new(), |it| format!(" on {it}"))
    };
    let flaps = rises.iter().filter(|(counter, _)| counter.counts_lost_links());
    let worst = flaps.filter(|it| *it.1 >= FLAPS).max_by_key(|it| (!it.0.is_carrier(), it.1));
    if let Some((counter, count)) = worst {
        let (kind, what) = match counter.is_carrier() {
            true => (LinkFinding::CarrierLost, "carrier"),
            false => (LinkFinding::Flapping, "link"),
        };
        let place = on(&counter.interface);
        report.find(
            kind,
            &link.name,
            format!("the {what}{place} has gone down {count} times in the last hour"),
        );
    }
    let excesses = rises.iter().filter_map(|(counter, rise)| {
        let (name, limit) = LIMITS.iter().find(|it| it.0 == counter.name && *rise > it.1)?;
        Some(format!("{name}{} has risen by {rise} (the limit is {limit})", on(&counter.interface)))
    });
    let excesses: Vec<_> = excesses.collect();
    if !excesses.is_empty() {
        let message = format!("in the last hour, {}", excesses.join(", and "));
        report.find(LinkFinding::ErrorsRising, &link.name, message);
    }
    if !saturated.is_empty() {
        let message = format!("stuck at the maximum: {}", saturated.join(", "));
        report.find(LinkFinding::Saturated, &link.name, message);
    }
}

fn check_pcie(
    report: &mut Report,
    inventory: &Inventory,
    device: &Device,
    port: &Port,
    best: Option<PcieLink>,
) {
    let Some((pci, link)) = device.pci.as_ref().and_then(|pci| Some((pci, pci.link?))) else {
        return;
    };
    let is_better = |other: &PcieLink| other.megabits() > link.megabits();
    let twins = inventory.node.twin_devices(device).filter(|twin| !twin.shares_card_with(device));
    let twins: Vec<_> = twins.filter_map(|twin| twin.pci.as_ref()?.link).collect();
    let better: Vec<_> = twins.iter().copied().filter(is_better).collect();
    let twin = better.first().filter(|_| better.len() * 2 > twins.len());
    let is_too_slow = port.link.rate_mbps.is_some_and(|rate| u64::from(rate) > link.megabits());
    let (kind, evidence) = match (best.filter(is_better), pci.limit().filter(is_better), twin) {
        (Some(best), ..) => (LinkFinding::PcieDegraded, format!("it has been {best}")),
        (_, Some(_), Some(twin)) => (LinkFinding::PcieDegraded, format!("its twins' is {twin}")),
        (_, Some(limit), _) if is_too_slow => {
            (LinkFinding::PcieNarrow, format!("its slot allows {limit}"))
        }
        (.., Some(twin)) if is_too_slow => {
            (LinkFinding::PcieNarrow, format!("its twins' is {twin}"))
        }
        _ => return report.pass(&device.name, format!("its PCIe link is {link}")),
    };
    report.find(kind, &device.name, format!("its PCIe link is {link}, and {evidence}"));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::features::doctor::{
        history::faults::Counter,
        samples::{adapter, bond, node, roce},
    };

    /// On a node without a past.
    fn judge(devices: impl IntoIterator<Item = Device>) -> Vec<String> {
        let (mut report, node) = (Report::default(), node(devices));
        check(&mut report, &Inventory { node, ..Inventory::default() }, &Expected::default());
        report.summary()
    }

    fn at_rates(make: fn(u8) -> Device, rates: &[u32]) -> Vec<Device> {
        let rated = |(number, rate): (u8, &u32)| {
            let mut device = make(number);
            device.ports[0].link.rate_mbps = Some(rate * 1000);
            device
        };
        (0..).zip(rates).map(rated).collect()
    }

    #[test]
    fn a_slow_port_is_an_error_only_if_most_of_its_fabric_says_so() {
        assert_eq!(judge(at_rates(adapter, &[200, 400, 400])), ["port.degraded mlx5_0:1"]);
        // Two storage ports, whose subnet has the default prefix and its manager at LID 1 too.
        assert!(judge(at_rates(adapter, &[200, 200, 400, 400, 400])).is_empty());
        assert_eq!(judge(at_rates(adapter, &[200, 400])), ["port.slower_than_twins mlx5_0:1"]);
        assert!(judge(at_rates(adapter, &[200, 200, 400])).is_empty());
        assert_eq!(judge(at_rates(roce, &[200, 400, 400])), ["port.slower_than_twins mlx5_0:1"]);
        assert!(judge(at_rates(roce, &[200, 200, 400, 400, 400])).is_empty());
    }

    #[test]
    fn a_lost_carrier_alone_does_not_show_that_the_link_flaps() {
        let judge = |name| {
            let (mut report, mut recent) = (Report::default(), Recent::default());
            recent.rises.insert(Counter { name, interface: Some("eth0".into()) }, FLAPS);
            check_counters(&mut report, &roce(0).ports[0].link, &recent);
            report.summary()
        };
        assert_eq!(judge("carrier_down_count"), ["port.carrier_lost mlx5_0:1"]);
        assert_eq!(judge("link_down_events"), ["port.flapping mlx5_0:1"]);
    }

    #[test]
    fn a_port_of_another_board_or_fabric_has_no_twin() {
        let mut devices = at_rates(adapter, &[100, 200, 400, 400]);
        devices[0].board = Some("other".into());
        devices[1].ports[0].link.sm_lid = Some(7);
        assert!(judge(devices).is_empty());
    }

    #[test]
    fn a_narrow_pcie_link_is_an_error_only_if_the_slot_and_the_twins_both_have_more() {
        let judge = |slot_lanes, rate, twins: usize| {
            let mut devices = at_rates(adapter, &vec![rate; twins + 1]);
            let pci = devices[0].pci.as_mut().unwrap();
            pci.link = Some(PcieLink { lanes: 8, speed: 32_000 });
            pci.slot_limit = Some(PcieLink { lanes: slot_lanes, speed: 32_000 });
            judge(devices)
        };
        assert_eq!(judge(16, 400, 2), ["pcie.degraded mlx5_0"]);
        assert_eq!(judge(16, 400, 0), ["pcie.narrow mlx5_0"]);
        assert_eq!(judge(8, 400, 2), ["pcie.narrow mlx5_0"]);
        assert!([judge(16, 200, 0), judge(8, 200, 2), judge(8, 400, 0)].concat().is_empty());
    }

    #[test]
    fn a_bond_that_was_never_whole_is_only_a_warning() {
        assert!(judge([bond(0, [true, true])]).is_empty());
        assert_eq!(judge([bond(0, [true, false])]), ["port.bond_incomplete mlx5_0:1"]);
    }
}
