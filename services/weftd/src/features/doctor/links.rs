//! Judges each link against its twins and its own past. It does no I/O.
//!
//! An error needs evidence that the link can do better: it has, or its twins do. A link that is
//! only slow may have been built so.

use std::collections::BTreeSet;

use weft_base::findings::{FindingKind, Report};
use weft_host::{
    model::{Device, PcieLink, Port},
    sysfs::Link,
};

use super::{
    expect::Expected,
    findings::Kind,
    history::{LIMITS, Recent, Record},
    inventory::Inventory,
    rates,
};

/// A switch that restarts takes a link down once or twice.
const FLAPS: u64 = 3;

weft_base::findings! {
    pub(super) enum LinkFinding {
        /// A port that [has worked](../ports.md#a-ports-past) has no link.
        Lost = "port.lost", Error, "enable it if it is disabled, or check the cable and the switch port; if the port is no longer used, add it to ports.ignore";
        /// The adapter of a port that has worked is not on the node.
        Missing = "port.missing", Error, "look for the adapter with `lspci` and in `dmesg`; if it was taken out, list the port in ports.ignore for one reload only, since another may have its name now";
        /// A RoCE port that has worked has no address that its peers can route to.
        AddressLost = "gid.lost", Error, "give the port's interface its IP address again; if the port is no longer used, add it to ports.ignore";
        /// An InfiniBand port that has worked has a link, and no subnet manager has configured it. The
        /// manager may be dead.
        Unconfigured = "port.unconfigured", Warning, "check that the subnet manager runs, and look for this port in its log", undecided;
        /// A link is narrower or slower than it has been, or than its InfiniBand
        /// [twins](../ports.md#twins) show that it should be.
        Degraded = "port.degraded", Error, "reseat or replace the cable, and check the switch port; if this rate is intended, set expect.rate";
        /// A port and all of its twins have fallen to one lower rate, which may be the fabric's new one.
        AllSlower = "port.all_slower", Warning, "check the switches' settings; if this rate is intended, set expect.rate", undecided;
        /// A link has always been slower than its twins, and may be on another fabric.
        SlowerThanTwins = "port.slower_than_twins", Warning, "check the cable and the switch port; if this rate is intended, set expect.rate";
        /// A bond has fewer working members than it has had, or one is slower than it has been.
        BondDegraded = "port.bond_degraded", Error, "check that member's cable and switch port, and /proc/net/bonding";
        /// A member of a bond does not work, or is slower than another, and the bond has never been better.
        BondIncomplete = "port.bond_incomplete", Warning, "check that member's cable and switch port, or take it out of the bond";
        /// A link has gone down 3 times in the last hour.
        Flapping = "port.flapping", Error, "reseat or replace the cable; this clears within an hour of the last flap";
        /// A port's interface has lost its carrier 3 times in the last hour, and its driver does not say whether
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

/// Makes the errors that a link's start would cause leave the verdict open.
pub(super) fn allow_for_start(report: &mut Report) {
    use LinkFinding::*;
    let of_links = [Lost, Missing, AddressLost, BondDegraded].map(FindingKind::from);
    let expected = [Kind::NoUsablePort, Kind::ExpectedPort].map(FindingKind::from);
    let may_pass = |id: &str| of_links.iter().chain(&expected).any(|kind| kind.id == id);
    for finding in report.0.findings.iter_mut().filter(|it| may_pass(&it.id)) {
        finding.undecided = true;
        finding.message += "; the node has just started, so it may still come up";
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
                // A member that stands by has no past of its own, and its partner is judged.
                if inventory.node.bond_partner(port).is_none() {
                    rates::check_bond(report, port, record, expected.has_rate());
                }
            } else if !expected.has_rate() {
                rates::check(report, inventory, device, port);
            }
            // The functions of a card share its link.
            if cards.insert(device.card().unwrap_or(&device.name)) {
                check_pcie(report, inventory, device, port, record.and_then(|it| it.pcie));
            }
        }
    }
    for Record { port, address, .. } in &past.records.missing {
        if let Some(address) = address.as_ref().filter(|_| expected.covers(port)) {
            let message =
                format!("it worked earlier, but there is no such port at PCI {address} now");
            report.find(LinkFinding::Missing, port, message);
        }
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
        (_, Some(_), Some(twin)) => {
            (LinkFinding::PcieDegraded, format!("matching adapters have {twin}"))
        }
        (_, Some(limit), _) if is_too_slow => {
            (LinkFinding::PcieNarrow, format!("its slot allows {limit}"))
        }
        (.., Some(twin)) if is_too_slow => {
            (LinkFinding::PcieNarrow, format!("matching adapters have {twin}"))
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
        samples::{adapter, at_rates, node, roce},
    };

    /// On a node without a past.
    fn judge(devices: impl IntoIterator<Item = Device>) -> Vec<String> {
        let (mut report, node) = (Report::default(), node(devices));
        check(&mut report, &Inventory { node, ..Inventory::default() }, &Expected::default());
        report.summary()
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
}
