import { dashboard } from "./dashboard";
import { graph, quantile, rate, stat } from "./panels";

const PORT = "{{device}}:{{port}}";

const headline = [
  stat("Up for", "s", "The time since weftd started.", "time() - weft_process_start_time_seconds"),
  stat("Active ports", "none", "RDMA ports that carry traffic.", "sum(weft_port_state == bool 4)"),
  stat("Hung devices", "none", "Devices whose files in sysfs do not answer.", "sum(1 - weft_device_up)", 1),
  stat("Stuck parts", "none", "Parts of weftd that gave no metrics in time.", "sum(1 - weft_metrics_source_up)", 1),
  stat("Connections", "short", "Connections that have not ended.", "sum(weft_connections)"),
  stat("Disk free", "bytes", "Room on the state folder's disk.", "weft_store_free_bytes"),
];

const traffic = [
  graph("Traffic", "bps", "What each port carries, for every program. Soft-RoCE counts no bytes.", {
    [`${PORT} sent`]: "8 * rate(weft_port_sent_bytes_total[])",
    [`${PORT} received`]: "8 * rate(weft_port_received_bytes_total[])",
  }),
  graph("Packets", "pps", "The same in packets.", {
    [`${PORT} sent`]: "rate(weft_port_packets_sent_total[])",
    [`${PORT} received`]: "rate(weft_port_packets_received_total[])",
  }),
];

const links = [
  graph("Link rate", "bps", "Each port's rate, and 0 while it is not active.", {
    [PORT]: "8 * weft_port_rate_bytes_per_second * (weft_port_state == bool 4)",
  }),
  graph("Errors", "ops", "The counters of faults that are rising.", {
    [`${PORT} {{counter}}`]: "rate(weft_port_errors_total[]) > 0",
    "{{interface}} {{counter}}": "rate(weft_port_interface_errors_total[]) > 0",
  }),
  graph("Congestion", "ops", "Ticks spent waiting for credit on InfiniBand, and congestion notices on RoCE.", {
    [`${PORT} {{counter}}`]: 'rate(weft_port_events_total{counter=~"port_xmit_wait|np_cnp_sent|rp_cnp_handled"}[]) > 0',
  }),
];

const api = [
  graph("Calls", "ops", "gRPC calls that ended, by method.", { "{{method}}": `${rate("weft_grpc_requests_total", "method")} > 0` }),
  graph("Failed calls", "ops", "Those that ended with an error.", {
    "{{method}} {{code}}": `${rate('weft_grpc_requests_total{code!~"OK|CANCELLED"}', "method, code")} > 0`,
  }),
  graph("Call time", "s", "The 99th percentile, without the calls that wait by design.", {
    "{{method}}": `${quantile(0.99, "weft_grpc_request_seconds", "method", 'method!~"Watch.*|Receive.*"')} > 0`,
  }),
];

const store = [
  graph("Write time", "s", "The 99th percentile of writes to the database.", {
    "{{kind}}": `${quantile(0.99, "weft_store_write_seconds", "kind")} > 0`,
  }),
  graph("Events", "ops", "Events by kind. `weftctl events` shows them.", { "{{kind}}": `${rate("weft_events_total", "kind")} > 0` }),
  graph("Lost telemetry", "ops", "What weftd could not store, log or export.", {
    "failed writes": rate("weft_store_writes_failed_total"),
    "connections missing from the history": rate("weft_history_dropped_total"),
    "log lines": rate("weft_log_lines_dropped_total"),
    spans: rate("weft_spans_dropped_total"),
  }),
];

const resources = [
  graph("Processor", "percentunit", "weftd's share of one core.", { weftd: rate("weft_process_cpu_seconds_total") }),
  graph("Memory and disk", "bytes", "Resident memory, the part pinned for devices, and the database.", {
    resident: "weft_process_resident_memory_bytes",
    locked: "weft_process_locked_memory_bytes",
    database: "weft_store_size_bytes",
  }),
  graph("Limits", "percentunit", "How much of each limit is in use.", {
    "open files": "weft_process_open_fds / weft_process_max_fds",
    "locked memory": "weft_process_locked_memory_bytes / weft_process_locked_memory_limit_bytes",
    connections: "sum(weft_connections) / sum(weft_connections_limit)",
  }),
];

export const node = dashboard({
  uid: "weft-node",
  title: "node",
  description: "One node's ports, and its daemon's API, store and process.",
  nodes: "one",
  sections: { Now: [headline], Ports: [traffic, links], "The API": [api], "The store and the process": [store, resources] },
});
