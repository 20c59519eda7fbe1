//! Sorts a port's counter files by what they mean.

use std::collections::BTreeMap;

/// PortXmitData and PortRcvData count octets divided by four, summed over the link's lanes.
const BYTES_PER_WORD: u64 = 4;

/// The counters of faults: InfiniBand's own, then those of mlx5, Soft-RoCE, bnxt_re and irdma.
const ERRORS: &[&str] = &[
    "VL15_dropped",
    "excessive_buffer_overrun_errors",
    "link_downed",
    "link_error_recovery",
    "local_link_integrity_errors",
    "port_rcv_constraint_errors",
    "port_rcv_errors",
    "port_rcv_remote_physical_errors",
    "port_rcv_switch_relay_errors",
    "port_xmit_constraint_errors",
    "port_xmit_discards",
    "symbol_error",
    "duplicate_request",
    "implied_nak_seq_err",
    "local_ack_timeout_err",
    "out_of_buffer",
    "out_of_sequence",
    "packet_seq_err",
    "req_cqe_error",
    "req_remote_access_errors",
    "req_remote_invalid_request",
    "req_rnr_retries_exceeded",
    "req_transport_retries_exceeded",
    "resp_cqe_error",
    "resp_local_length_error",
    "resp_remote_access_errors",
    "rnr_nak_retry_err",
    "rx_icrc_encapsulated",
    "completer_retry_err",
    "out_of_seq_request",
    "rcvd_rnr_err",
    "rcvd_seq_err",
    "retry_exceeded_err",
    "retry_rnr_exceeded_err",
    "send_err",
    "send_rnr_err",
    "bad_resp_err",
    "dup_req",
    "local_protection_err",
    "local_qp_op_err",
    "max_retry_exceeded",
    "missing_resp",
    "oos_drop_count",
    "recoverable_errors",
    "remote_access_err",
    "remote_invalid_req_err",
    "remote_op_err",
    "rnr_naks_rcvd",
    "rx_out_of_buffer",
    "rx_roce_discards",
    "rx_roce_errors",
    "seq_err_naks_rcvd",
    "to_retransmits",
    "tx_roce_discards",
    "tx_roce_errors",
    "unrecoverable_err",
    "ip4InDiscards",
    "ip4InTruncatedPkts",
    "ip6InDiscards",
    "ip6InTruncatedPkts",
    "rxVlanErrors",
];

/// A port's totals, for every program on the node. No file counts in two of these.
#[derive(Debug, Default, PartialEq)]
pub struct Counters {
    pub sent_bytes: Option<u64>,
    pub received_bytes: Option<u64>,
    pub sent_packets: Option<u64>,
    pub received_packets: Option<u64>,
    pub errors: BTreeMap<String, u64>,
    pub others: BTreeMap<String, u64>,
}

impl Counters {
    /// From the files in `counters` and in `hw_counters`. The first win where both have a name.
    pub(crate) fn new(standard: BTreeMap<String, u64>, driver: BTreeMap<String, u64>) -> Self {
        // `lifespan` is a setting, and some drivers list how many objects they have now.
        let counts = |(name, _): &(String, u64)| name != "lifespan" && !name.starts_with("active_");
        // A port with standard counters must not switch to its driver's when one read fails.
        let has_standard = !standard.is_empty();
        let mut files: BTreeMap<_, _> = driver.into_iter().filter(counts).chain(standard).collect();
        let mut take = |standard: &str, scale: u64, drivers: &[&str]| match has_standard {
            true => Some(files.remove(standard)?.wrapping_mul(scale)),
            false => drivers.iter().find_map(|&name| files.remove(name)),
        };
        let sent_bytes = take("port_xmit_data", BYTES_PER_WORD, &["tx_bytes"]);
        let received_bytes = take("port_rcv_data", BYTES_PER_WORD, &["rx_bytes"]);
        let sent_packets = take("port_xmit_packets", 1, &["tx_pkts", "sent_pkts"]);
        let received_packets = take("port_rcv_packets", 1, &["rx_pkts", "rcvd_pkts"]);
        let (errors, others) = files.into_iter().partition(|(name, _)| ERRORS.contains(&&**name));
        Self { sent_bytes, received_bytes, sent_packets, received_packets, errors, others }
    }
}
