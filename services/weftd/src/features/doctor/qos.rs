//! Judges whether PFC covers a RoCE port's traffic. It does no I/O.
//!
//! A port without PFC is not at fault, since many RoCE fabrics run without it.

use weft::PortName;
use weft_base::findings::Report;
use weft_host::netlink::dcb::Dcb;

weft_base::findings! {
    pub(super) enum QosFinding {
        /// PFC is on, and the port's RoCE packets have a priority that it does not cover.
        Uncovered = "qos.pfc_unused", Warning, "make the adapter trust DSCP, and map RoCE's DSCP to a priority with PFC; see `dcb app` or `mlnx_qos`";
    }
}

pub(super) struct Qos {
    pub(super) dcb: Dcb,
    /// The class that the driver forces on every queue pair. Otherwise each job chooses its own.
    pub(super) traffic_class: Option<u8>,
    /// Some of its GIDs are on a VLAN, whose tag can carry the priority.
    pub(super) has_vlan: bool,
}

impl Qos {
    pub(super) fn check(&self, report: &mut Report, port: &PortName) {
        let Dcb { lossless, priorities } = &self.dcb;
        let uncovered = match self.traffic_class {
            _ if lossless.is_empty() => None,
            _ if priorities.is_empty() => (!self.has_vlan && !lossless.contains(&0)).then(|| {
                "the adapter ignores DSCP and has no VLAN, so packets have priority 0".into()
            }),
            Some(class) => {
                let dscp = class >> 2;
                let priority = priorities.get(&dscp.into()).unwrap_or(&0);
                (!lossless.contains(priority)).then(|| {
                    format!("traffic class {class} is DSCP {dscp}, which has priority {priority}")
                })
            }
            None => (!priorities.values().any(|it| lossless.contains(it)))
                .then(|| "no DSCP has such a priority".into()),
        };
        match uncovered {
            Some(why) => report.find(
                QosFinding::Uncovered,
                port,
                format!("PFC is {}, and {why}", self.pfc()),
            ),
            None => report.pass(port, format!("PFC is {}", self.pfc())),
        }
    }

    /// What other nodes should have too.
    pub(super) fn profile(&self) -> [(&'static str, String); 3] {
        let Dcb { lossless, priorities } = &self.dcb;
        let covered = priorities.iter().filter(|(_, priority)| lossless.contains(priority));
        let trust = match priorities.is_empty() {
            true => "the VLAN tag".into(),
            false => format!("DSCP, with PFC for {:?}", Vec::from_iter(covered.map(|it| it.0))),
        };
        let class = self.traffic_class.map_or("not forced".into(), |class| class.to_string());
        [("PFC", self.pfc()), ("source of priorities", trust), ("traffic class", class)]
    }

    fn pfc(&self) -> String {
        match &self.dcb.lossless[..] {
            [] => "off".into(),
            [one] => format!("on for priority {one}"),
            several => format!("on for priorities {several:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_found(
        lossless: &[u8],
        map: &[(u16, u8)],
        traffic_class: Option<u8>,
        has_vlan: bool,
    ) -> bool {
        let dcb = Dcb { lossless: lossless.into(), priorities: map.iter().copied().collect() };
        let mut report = Report::default();
        Qos { dcb, traffic_class, has_vlan }.check(&mut report, &"a:1".parse().unwrap());
        !report.summary().is_empty()
    }

    #[test]
    fn pfc_that_no_roce_packet_can_get_is_found() {
        let map = [(0, 0), (26, 3), (40, 5)];
        assert!(is_found(&[3], &[], Some(106), false));
        assert!(is_found(&[3], &map, Some(160), false));
        assert!(is_found(&[4], &map, None, false));
    }

    #[test]
    fn lossy_roce_and_each_way_to_pfc_pass() {
        let map = [(0, 0), (26, 3)];
        assert!(!is_found(&[], &[], None, false) && !is_found(&[], &map, Some(106), false));
        assert!(!is_found(&[3], &map, Some(106), false) && !is_found(&[3], &map, None, false));
        assert!(!is_found(&[3], &[], None, true) && !is_found(&[0], &[], None, false));
    }
}
