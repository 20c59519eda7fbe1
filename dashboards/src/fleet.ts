import { FAILED } from "./connections";
import { dashboard } from "./dashboard";
import { graph, rate, stat, table } from "./panels";

const PORT = "instance, device, port";
const WENT_DOWN = "weft_port_expected == 1 unless weft_port_state == 4";

const headline = [
  stat("Nodes", "none", "Daemons that answered their last scrape.", "count(weft_build_info)"),
  stat(
    "Nodes gone",
    "none",
    "Daemons that answered within the hour, and do not now.",
    "count(last_over_time(weft_build_info[1h]) unless on (instance) weft_build_info) or vector(0)",
    1,
  ),
  stat("Active ports", "none", "RDMA ports that carry traffic.", "sum(weft_port_state == bool 4)"),
  stat("Ports gone down", "none", "Ports that have worked, and are not active now.", `count(${WENT_DOWN}) or vector(0)`, 1),
  stat("Degraded listeners", "none", "Listeners that have lost a device or an address.", "sum(weft_listener_degraded) or vector(0)", 1),
  stat("Connections", "short", "Connections that have not ended. Each end counts.", "sum(weft_connections)"),
];

const sickPorts = [
  table(
    "Ports gone down",
    "none",
    "Ports that have worked. 0 is gone, 1 down, 2 initializing and 3 armed.",
    "state",
    `max by (${PORT}) ((weft_port_state or 0 * weft_port_expected) and (${WENT_DOWN}))`,
  ),
  table(
    "Port errors",
    "short",
    "The counters of faults that rose the most in the last hour.",
    "in an hour",
    `topk(20, sum by (${PORT}, counter) (increase(weft_port_errors_total[1h]) or increase(weft_port_interface_errors_total[1h])) > 0)`,
  ),
  table(
    "Saturated counters",
    "none",
    "Counters that have stopped at their maximum, and show nothing new until `perfquery -R`.",
    "saturated",
    `max by (${PORT}, counter) (weft_port_counter_saturated)`,
  ),
];

const sickNodes = [
  graph("Failed connections", "ops", "The ten nodes with the most failures, rejects aside.", {
    "{{instance}}": `topk(10, ${rate(`weft_connections_ended_total{${FAILED}}`, "instance")} > 0)`,
  }),
  graph("SA queues", "short", "The ten longest queues of path queries.", {
    "{{instance}}": "topk(10, max by (instance) (weft_sa_queue_length))",
  }),
  graph("Retransmits", "pps", "The ten nodes that send the most message packets again.", {
    "{{instance}}": `topk(10, ${rate("weft_ud_retransmits_total", "instance")})`,
  }),
];

const fabric = [
  graph("Traffic", "bps", "What all ports carry, for every program on the nodes.", {
    sent: `8 * ${rate("weft_port_sent_bytes_total")}`,
    received: `8 * ${rate("weft_port_received_bytes_total")}`,
  }),
  graph("Busiest ports", "percentunit", "What the ten busiest ports send, as a share of their rate.", {
    "{{instance}} {{device}}:{{port}}": "topk(10, rate(weft_port_sent_bytes_total[]) / (weft_port_rate_bytes_per_second > 0))",
  }),
];

const inventory = [
  table(
    "Link rates",
    "none",
    "Active ports by their rate in Gb/s. A rare slow one has lost lanes.",
    "ports",
    'count_values("rate", (weft_port_rate_bytes_per_second and weft_port_state == 4) * 8 / 1e9)',
  ),
  table(
    "Subnet managers",
    "none",
    "Active ports by their subnet manager's LID. Each subnet should have one.",
    "ports",
    'count_values("lid", weft_port_sm_lid and weft_port_state == 4)',
  ),
  table(
    "Firmware",
    "none",
    "Devices by their board and firmware. Each board should have one version.",
    "devices",
    "count by (board_id, firmware_version) (weft_device_info)",
  ),
  table("Versions", "none", "Daemons by their version.", "nodes", "count by (version) (weft_build_info)"),
];

export const fleet = dashboard({
  uid: "weft-fleet",
  title: "fleet",
  description: "Whether the fabric is well, and which nodes to look at.",
  nodes: "many",
  sections: { Now: [headline], "Where to look": [sickPorts, sickNodes], "The fabric": [fabric, inventory] },
});
