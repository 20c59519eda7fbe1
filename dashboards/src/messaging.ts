import { dashboard } from "./dashboard";
import { graph, rate, stat, table } from "./panels";

const headline = [
  stat("Connected peers", "short", "Peers with a session. Each end counts.", 'sum(weft_peers{state="connected"}) or vector(0)'),
  stat("On a fallback", "short", "Peers that are not on their best route.", "sum(weft_peers_on_fallback)", 1),
  stat("Rails down", "none", "Ports and sockets that cannot carry messages.", "sum(1 - weft_ud_rail_up)", 1),
  stat("Delivered", "ops", "Messages that reached their peer's inbox.", rate('weft_messages_sent_total{outcome="delivered"}')),
  stat(
    "Sent again",
    "percentunit",
    "The share of packets that were retransmits.",
    `${rate("weft_ud_retransmits_total")} / (${rate("weft_ud_packets_sent_total")} > 0)`,
    0.01,
  ),
];

const messages = [
  graph("Messages", "ops", "Ended messages, by outcome.", { "{{outcome}}": `${rate("weft_messages_sent_total", "outcome")} > 0` }),
  graph("Payload", "Bps", "The bytes of messages.", {
    delivered: rate("weft_messages_delivered_bytes_total"),
    received: rate("weft_messages_received_bytes_total"),
  }),
  graph("Fullest queues", "percentunit", "A full inbox holds its senders back, and a full outbox refuses messages.", {
    "{{instance}} inbox": "topk(5, weft_inbox_used_bytes / weft_inbox_limit_bytes)",
    "{{instance}} outbox": "topk(5, weft_outbox_used_bytes / weft_outbox_limit_bytes)",
  }),
];

const routes = [
  graph("Traffic by route", "Bps", "Bytes sent on each rail. Traffic on streams means that datagrams do not get through.", {
    "{{route}} {{port}}": `${rate("weft_ud_sent_bytes_total", "route, port")} > 0`,
  }),
  graph("Loss", "pps", "Packets sent again, waits that ran out, and packets that were not believed.", {
    retransmits: rate("weft_ud_retransmits_total"),
    timeouts: rate("weft_ud_timeouts_total"),
    "dropped as {{cause}}": rate("weft_ud_packets_dropped_total", "cause"),
  }),
  graph("Trouble with peers", "ops", "`weftctl peer list` shows each one's last error.", {
    "changed route": rate("weft_peer_route_changes_total"),
    lost: rate("weft_peers_lost_total"),
    "held back by a full inbox": rate("weft_inbox_pushbacks_total"),
  }),
];

const streams = [
  graph("Streams", "short", "Open TCP streams, and the pooled engines that wait for one.", {
    "{{lifetime}}": "sum by (lifetime) (weft_streams)",
    "idle engines": 'sum(weft_stream_pool_engines{state="idle"})',
  }),
  graph("Dials", "ops", "Refused callers usually have the wrong cluster key.", {
    dialled: rate("weft_stream_dials_total"),
    failed: rate("weft_stream_dials_failed_total"),
    "callers refused": rate("weft_stream_callers_refused_total"),
    "streams dropped": rate("weft_streams_dropped_total"),
  }),
  table(
    "Cluster keys",
    "none",
    "On how many nodes each key is, for following a rotation.",
    "nodes",
    "count by (id) (weft_cluster_key_info)",
  ),
];

export const messaging = dashboard({
  uid: "weft-messaging",
  title: "messaging",
  description: "Messages between nodes, and the rails and streams that carry them.",
  nodes: "many",
  sections: { Now: [headline], Messages: [messages], Routes: [routes], "First contact": [streams] },
});
