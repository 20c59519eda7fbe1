import { dashboard } from "./dashboard";
import { graph, quantile, rate, stat, table } from "./panels";

/** The ends that nobody chose. */
export const FAILED = 'cause!~"closed|peer_closed|aborted|rejected"';

const SETUP = "weft_connection_setup_seconds";

const headline = [
  stat("Established", "short", "Connections that carry data. Each end counts.", 'sum(weft_connections{state="established"})'),
  stat("New", "ops", "Outgoing connections that were established.", rate(`${SETUP}_count{direction="outgoing"}`)),
  stat("Failures", "ops", "Connections that failed, rejects aside.", rate(`weft_connections_ended_total{${FAILED}}`), 0.001),
  stat("Fallbacks", "ops", "Attempts that gave verbs up for sockets.", rate('weft_connection_fallbacks_total{transport="verbs"}'), 0.001),
  stat("Waiting requests", "short", "Requests that wait for a decision.", "sum(weft_listener_pending_requests) or vector(0)"),
];

const lives = [
  graph("Connections", "short", "Connections that have not ended.", {
    "{{transport}} {{state}}": "sum by (transport, state) (weft_connections) > 0",
  }),
  graph("Set-up time", "s", "As clients see it, the wait for a decision included.", {
    "{{transport}} median": `${quantile(0.5, SETUP, "transport", 'direction="outgoing"')} > 0`,
    "{{transport}} 99th percentile": `${quantile(0.99, SETUP, "transport", 'direction="outgoing"')} > 0`,
  }),
  graph("Why they ended", "ops", "`weftctl connection explain` tells the story of each.", {
    "{{transport}} {{cause}}": `${rate("weft_connections_ended_total", "transport, cause")} > 0`,
  }),
];

const listeners = [
  graph("Requests", "ops", "Ended requests, by listener.", {
    "{{listener}} {{outcome}}": `${rate("weft_listener_requests_total", "listener, outcome")} > 0`,
  }),
  graph("Why they were rejected", "ops", "Rejected requests, by cause.", {
    "{{cause}}": `${rate('weft_connection_requests_total{outcome="rejected"}', "cause")} > 0`,
  }),
  table("Bindings", "none", "On how many nodes each listener is bound.", "nodes", "sum by (listener, transport) (weft_listener_bound)"),
];

const transfers = [
  graph("Payload", "Bps", "The bytes of messages on connections.", {
    "{{transport}} sent": rate("weft_connection_sent_bytes_total", "transport"),
    "{{transport}} received": rate("weft_connection_received_bytes_total", "transport"),
  }),
  graph("Messages", "ops", "Messages sent, lost with their connections, and held up because a peer had no room.", {
    sent: rate("weft_connection_messages_sent_total"),
    "never sent": rate("weft_connection_messages_unsent_total"),
    "never read": rate("weft_connection_messages_dropped_total"),
    stalls: rate("weft_connection_credit_stalls_total"),
  }),
];

const queues = [
  graph("Waiting messages", "short", "Unread ones point to a slow receiver.", {
    "to be sent": "sum(weft_connection_messages_queued)",
    "to be read": "sum(weft_connection_messages_unread)",
  }),
  graph("Receive budget", "percentunit", "The share in use on the five fullest nodes.", {
    "{{instance}}": "topk(5, weft_connection_receive_budget_used_bytes / weft_connection_receive_budget_limit_bytes)",
  }),
];

const memory = [
  graph("Accesses", "ops", "Puts, gets and atomics on peers' regions, and those that a peer refused.", {
    "{{operation}}": rate("weft_connection_accesses_total", "operation"),
    denied: rate("weft_connection_accesses_denied_total"),
  }),
  graph("Bytes moved", "Bps", "What those puts and gets moved.", {
    "{{transport}} {{operation}}": rate("weft_connection_accessed_bytes_total", "transport, operation"),
  }),
  graph("Region memory", "percentunit", "The share of connections.region_memory in use on the five fullest nodes.", {
    "{{instance}}": "topk(5, weft_region_memory_used_bytes / (weft_region_memory_limit_bytes > 0))",
  }),
];

export const connections = dashboard({
  uid: "weft-connections",
  title: "connections",
  description: "How connections are set up, why they end, and what they carry.",
  nodes: "many",
  sections: {
    Now: [headline],
    "Set-up and ends": [lives],
    Listeners: [listeners],
    Transfers: [transfers, queues],
    "Remote memory": [memory],
  },
});
