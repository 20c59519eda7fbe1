//! A port's counters, sorted by what they mean.

mod reader;
mod retries;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

/// PortXmitData and PortRcvData count octets divided by four, summed over the link's lanes.
const BYTES_PER_WORD: u64 = 4;

/// A counter whose name ends so counts faults, whatever its driver.
const ERROR_ENDINGS: &[&str] = &["_err", "_error", "_errors", "Errors", "_discards", "Discards"];

/// The other counters of faults.
const ERRORS: &[&str] = &[
    // InfiniBand
    "VL15_dropped",
    "link_downed",
    "link_error_recovery",
    // mlx5
    "duplicate_request",
    "out_of_buffer",
    "out_of_sequence",
    "req_remote_invalid_request",
    "req_rnr_retries_exceeded",
    "req_transport_retries_exceeded",
    "rx_icrc_encapsulated",
    // Soft-RoCE
    "out_of_seq_request",
    // bnxt_re
    "dup_req",
    "max_retry_exceeded",
    "missing_resp",
    "oos_drop_count",
    "rnr_naks_rcvd",
    "rx_out_of_buffer",
    "seq_err_naks_rcvd",
    "to_retransmits",
    // irdma
    "ip4InTruncatedPkts",
    "ip6InTruncatedPkts",
    // EFA
    "impaired_remote_conn_events",
    "retrans_timeout_events",
    "rx_drops",
    "unresponsive_remote_events",
    // Ethernet interfaces
    "carrier_down_count",
    "fec_uncorrectable_blocks",
    "link_down_events",
];

/// The width in bits of the files in `counters`, which stop at their maximum. The last four have
/// 64 bits on most adapters, and are then never seen at this maximum.
const WIDTHS: &[(&str, u32)] = &[
    ("excessive_buffer_overrun_errors", 4),
    ("local_link_integrity_errors", 4),
    ("link_downed", 8),
    ("link_error_recovery", 8),
    ("port_rcv_constraint_errors", 8),
    ("port_xmit_constraint_errors", 8),
    ("VL15_dropped", 16),
    ("port_rcv_errors", 16),
    ("port_rcv_remote_physical_errors", 16),
    ("port_rcv_switch_relay_errors", 16),
    ("port_xmit_discards", 16),
    ("symbol_error", 16),
    ("port_xmit_wait", 32),
    ("port_rcv_data", 32),
    ("port_rcv_packets", 32),
    ("port_xmit_data", 32),
    ("port_xmit_packets", 32),
];

/// Counters by name. `None` is one that has been read before, and cannot be now.
type Values = BTreeMap<String, Option<u64>>;

/// A port's totals, for every program on the node. No file counts in two of these.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Counters {
    pub sent_bytes: Option<u64>,
    pub received_bytes: Option<u64>,
    pub sent_packets: Option<u64>,
    pub received_packets: Option<u64>,
    pub errors: BTreeMap<String, u64>,
    pub others: BTreeMap<String, u64>,
    /// The files that have stopped at their maximum.
    pub saturated: BTreeSet<String>,
    /// How many files, or netlink requests, gave no value.
    pub unreadable: usize,
    /// How long the kernel reuses a reading of the driver's counters.
    pub lifespan: Option<Duration>,
    /// On Ethernet a link's faults are counted here, and not by the RDMA device.
    pub interfaces: Vec<InterfaceCounters>,
}

/// The Ethernet interface under a port, or one member of its bond.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct InterfaceCounters {
    pub name: String,
    pub has_carrier: Option<bool>,
    /// Such as `carrier_down_count` and `rx_crc_errors`.
    pub errors: BTreeMap<String, u64>,
    pub others: BTreeMap<String, u64>,
}

impl Counters {
    /// From the files in `counters`, `counters_ext` and `hw_counters`. The earlier folder wins
    /// where two have a name.
    fn new(mut standard: Values, mut extended: Values, mut driver: Values) -> Self {
        let lifespan = driver.remove("lifespan").flatten().map(Duration::from_millis);
        // Some drivers list how many objects they have now.
        driver.retain(|name, _| !name.starts_with("active_"));
        let is_saturated = |&&(name, bits): &&(&str, u32)| {
            standard.get(name) == Some(&Some((1 << bits) - 1))
                && !extended.contains_key(&format!("{name}_64"))
        };
        let saturated = WIDTHS.iter().filter(is_saturated).map(|it| it.0.to_owned()).collect();

        // A total keeps its source when one read fails, since another's value would be a jump.
        let mut take = |name: &str, scale: u64, drivers: &[&str]| match extended
            .remove(&format!("{name}_64"))
            .or(standard.remove(name))
        {
            Some(value) => Some(value?.wrapping_mul(scale)),
            None => drivers.iter().find_map(|&name| driver.remove(name))?,
        };
        let sent_bytes = take("port_xmit_data", BYTES_PER_WORD, &["tx_bytes"]);
        let received_bytes = take("port_rcv_data", BYTES_PER_WORD, &["rx_bytes"]);
        let sent_packets = take("port_xmit_packets", 1, &["tx_pkts", "sent_pkts"]);
        let received_packets = take("port_rcv_packets", 1, &["rx_pkts", "rcvd_pkts"]);
        let (errors, others) = split(driver.into_iter().chain(extended).chain(standard).collect());
        Self {
            sent_bytes,
            received_bytes,
            sent_packets,
            received_packets,
            errors,
            others,
            saturated,
            lifespan,
            ..Self::default()
        }
    }
}

/// The counters of faults, and the others.
fn split(values: Values) -> (BTreeMap<String, u64>, BTreeMap<String, u64>) {
    let known = values.into_iter().filter_map(|(name, value)| Some((name, value?)));
    known.partition(|(name, _)| is_error(name))
}

fn is_error(name: &str) -> bool {
    // Closing any queue pair flushes its receives.
    let is_flush = name.contains("flush");
    ERRORS.contains(&name) || !is_flush && ERROR_ENDINGS.iter().any(|end| name.ends_with(end))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values<const N: usize>(pairs: [(&str, Option<u64>); N]) -> Values {
        pairs.into_iter().map(|(name, value)| (name.into(), value)).collect()
    }

    #[test]
    fn a_counter_is_saturated_only_at_the_maximum_of_its_own_width() {
        let standard = values([
            ("local_link_integrity_errors", Some(15)),
            ("link_error_recovery", Some(255)),
            ("symbol_error", Some(65_535)),
            ("port_xmit_packets", Some(u32::MAX.into())),
            ("port_rcv_errors", Some(255)),
            ("port_rcv_packets", Some(1 << 32)),
        ]);
        // Soft-RoCE has a 64-bit counter of this name.
        let driver = values([("link_downed", Some(255))]);
        assert_eq!(
            Vec::from_iter(Counters::new(standard, Values::new(), driver).saturated),
            [
                "link_error_recovery",
                "local_link_integrity_errors",
                "port_xmit_packets",
                "symbol_error"
            ]
        );
    }

    #[test]
    fn traffic_comes_from_the_widest_source_and_from_no_other_when_that_fails() {
        let sent = |extended| {
            let standard = values([("port_xmit_data", Some(u32::MAX.into()))]);
            let counters = Counters::new(standard, extended, values([("tx_bytes", Some(1))]));
            assert!(!counters.others.keys().any(|name| name.starts_with("port_xmit_data")));
            (counters.sent_bytes, counters.saturated.len())
        };
        assert_eq!(sent(values([("port_xmit_data_64", Some(1 << 40))])), (Some(4 << 40), 0));
        assert_eq!(sent(values([("port_xmit_data_64", None)])), (None, 0));
        assert_eq!(sent(values([])), (Some(4 * u64::from(u32::MAX)), 1));
    }

    #[test]
    fn faults_are_told_from_ordinary_events() {
        let faults = "rx_drops rdma_read_wr_err rdma_write_wr_err retrans_timeout_events \
            unresponsive_remote_events impaired_remote_conn_events port_xmit_discards \
            res_rx_pci_err req_cqe_error ip4InDiscards rxVlanErrors rx_crc_errors";
        let events = "req_cqe_flush_error resp_cqe_flush_error retrans_pkts port_xmit_wait \
            np_cnp_sent fec_corrected_blocks rx_pause_frames";
        faults.split(' ').for_each(|name| assert!(is_error(name), "{name}"));
        events.split(' ').for_each(|name| assert!(!is_error(name), "{name}"));
    }
}
