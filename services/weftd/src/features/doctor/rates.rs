//! Judges a link's rate, and a bond's members. It does no I/O.
//!
//! Two InfiniBand ports are on one fabric if they share the subnet prefix and the subnet manager's
//! LID, so two fabrics that share both look like one. Nothing on a node tells its Ethernet fabrics
//! apart.
//!
//! One lane or SDR is what a link that cannot train falls to, so it is always an error. A slower
//! InfiniBand port is one of the node's rails if its faster twins do not number 1, 2, 4 or 8. If a
//! port and all of its twins, at least two, fall to one rate, the fabric may have been changed.

use std::collections::BTreeMap;

use weft_base::findings::Report;
use weft_host::{
    model::{Device, Member, Port},
    sysfs::{Link, LinkLayer},
};

use super::{expect::gigabits, history::Record, inventory::Inventory, links::LinkFinding};

/// So many twins at a port's lower rate suggest that the fabric was changed, and no cable has failed.
const TWINS_FOR_A_NEW_RATE: usize = 2;

pub(super) fn check(report: &mut Report, inventory: &Inventory, device: &Device, port: &Port) {
    let (link, records) = (&port.link, &inventory.past.records);
    let Some(rate) = link.rate_mbps else { return };
    let mut by_rate = BTreeMap::<u32, Vec<&Link>>::new();
    for (_, twin) in inventory.node.twins(device, port) {
        by_rate.entry(twin.link.rate_mbps.unwrap_or(0)).or_default().push(&twin.link);
    }
    let (runs, record) =
        (format!("it runs at {}", describe_rate(link)), records.present.get(&link.name));
    if let Some(best) = record.and_then(|it| it.rate_mbps).filter(|&best| best > rate) {
        let message = format!("{runs}, and has run at {}", gigabits(best));
        let alike = by_rate.get(&rate).map_or(0, Vec::len);
        if by_rate.len() == 1 && alike >= TWINS_FOR_A_NEW_RATE && !is_fallback(link) {
            let message = format!("{message}; {alike} matching ports have the same rate");
            return report.find(LinkFinding::AllSlower, &link.name, message);
        }
        return report.find(LinkFinding::Degraded, &link.name, message);
    }
    // Two fabrics can look like one from a node, so ports that share a rate are taken for another fabric's.
    if by_rate.contains_key(&rate) && !is_fallback(link) {
        return;
    }
    let faster = by_rate.iter().filter(|(its, _)| **its > rate).map(|(_, twins)| twins);
    let Some(usual) = faster.max_by_key(|twins| twins.len()) else { return };
    // Nodes are built with 1, 2, 4 or 8 rails. Beside such a set, a port may be for storage. Rails
    // that have failed since still belong to the set.
    let has_been_usual = |it: &&Record| {
        it.rate_mbps == usual[0].rate_mbps && record.is_some_and(|own| own.hardware == it.hardware)
    };
    let recorded = records.present.values().chain(&records.missing).filter(has_been_usual);
    let completes_a_set = !recorded.count().max(usual.len()).is_power_of_two();
    let is_fault = link.layer == LinkLayer::InfiniBand && (is_fallback(link) || completes_a_set);
    let twins = match &usual[..] {
        [only] => format!("the matching port {}", only.name),
        _ => format!("{} matching ports", usual.len()),
    };
    let kind = if is_fault { LinkFinding::Degraded } else { LinkFinding::SlowerThanTwins };
    report.find(kind, &link.name, format!("{runs}, and {twins} at {}", describe_rate(usual[0])));
}

/// A link that cannot train falls back to one lane, or to SDR. No fabric is built so.
fn is_fallback(link: &Link) -> bool {
    link.lanes == Some(1) || link.speed.as_deref() == Some("SDR")
}

pub(super) fn describe_rate(link: &Link) -> String {
    let rate = link.rate_mbps.map_or("an unknown rate".into(), gigabits);
    match (link.lanes, &link.speed) {
        (Some(lanes), Some(speed)) => format!("{rate} ({lanes}X {speed})"),
        _ => rate,
    }
}

/// With `has_rate`, the settings say how fast it must be.
pub(super) fn check_bond(
    report: &mut Report,
    port: &Port,
    record: Option<&Record>,
    has_rate: bool,
) {
    let Some((bond, members)) = port.bond() else { return };
    let (up, down): (Vec<_>, Vec<_>) = members.iter().partition(|member| member.is_up);
    let why = |member: &&Member| match member.is_left_out {
        true => format!("{} has a link, and LACP or the bond's monitor leaves it out", member.name),
        false => format!("{} has no link", member.name),
    };
    let down = down.iter().map(why).collect::<Vec<_>>().join(", and ");
    let (name, bond) = (&port.link.name, &bond.name);
    if let Some(most) = record.map(|it| it.members).filter(|&most| most as usize > up.len()) {
        let which = if down.is_empty() { String::new() } else { format!(": {down}") };
        let message = format!("{bond} has {} of its {most} members{which}", up.len());
        return report.find(LinkFinding::BondDegraded, name, message);
    }
    let rates = || up.iter().filter_map(|member| Some((member.rate_mbps?, &member.name)));
    if let Some(((least, slow), (most, fast))) =
        rates().min().zip(rates().max()).filter(|_| !has_rate)
    {
        let runs = format!("in {bond}, {slow} runs at {}", gigabits(least));
        if let Some(best) = record.and_then(|it| it.rate_mbps).filter(|&best| best > least) {
            let message = format!("{runs}, and every member has run at {}", gigabits(best));
            return report.find(LinkFinding::BondDegraded, name, message);
        } else if least < most {
            let message = format!("{runs} and {fast} at {}", gigabits(most));
            return report.find(LinkFinding::BondIncomplete, name, message);
        }
    }
    if !down.is_empty() {
        report.find(LinkFinding::BondIncomplete, name, format!("in {bond}, {down}"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::features::doctor::{
        expect::Expected,
        links,
        samples::{adapter, at_rates, bond, node, roce},
    };

    /// On a node without a past.
    fn judge(devices: impl IntoIterator<Item = Device>) -> Vec<String> {
        let (mut report, node) = (Report::default(), node(devices));
        links::check(
            &mut report,
            &Inventory { node, ..Inventory::default() },
            &Expected::default(),
        );
        report.summary()
    }

    #[test]
    fn a_port_that_was_always_slow_is_an_error_only_if_its_twins_lack_it() {
        let first_of = |make, rates: &[u32]| judge(at_rates(make, rates)).concat();
        assert_eq!(first_of(adapter, &[200, 400, 400, 400]), "port.degraded mlx5_0:1");
        for twins in [1, 2, 4, 8] {
            let rates = [vec![200], vec![400; twins]].concat();
            assert_eq!(first_of(adapter, &rates), "port.slower_than_twins mlx5_0:1");
        }
        // Two storage ports, whose subnet has the default prefix and its manager at LID 1 too.
        assert_eq!(first_of(adapter, &[200, 200, 400, 400, 400]), "");
        assert_eq!(first_of(roce, &[200, 400, 400, 400]), "port.slower_than_twins mlx5_0:1");
        assert_eq!(first_of(roce, &[200, 200, 400, 400, 400]), "");
    }

    #[test]
    fn ports_that_have_fallen_back_are_errors_however_many_they_are() {
        let mut devices = at_rates(adapter, &[10, 10, 400, 400]);
        devices[..2].iter_mut().for_each(|it| it.ports[0].link.speed = Some("SDR".into()));
        assert_eq!(judge(devices), ["port.degraded mlx5_0:1", "port.degraded mlx5_1:1"]);
    }

    #[test]
    fn a_port_of_another_board_or_fabric_has_no_twin() {
        let mut devices = at_rates(adapter, &[100, 200, 400, 400]);
        devices[0].board = Some("other".into());
        devices[1].ports[0].link.sm_lid = Some(7);
        assert!(judge(devices).is_empty());
    }

    #[test]
    fn a_bond_that_was_never_whole_is_only_a_warning() {
        assert!(judge([bond(0, [true, true])]).is_empty());
        assert_eq!(judge([bond(0, [true, false])]), ["port.bond_incomplete mlx5_0:1"]);
    }
}
