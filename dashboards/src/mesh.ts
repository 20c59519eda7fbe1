import { dashboard } from "./dashboard";
import { graph, quantile, rate, spread, stat, table } from "./panels";

const RAIL = "instance, route, port";
const ROUND_TRIP = "weft_probe_round_trip_seconds";

/** The share of ended probes that were lost. */
function loss(by?: string): string {
  const lost = rate("weft_probe_lost_total", by);
  return `${lost} / (${lost} + ${rate("weft_probe_answered_total", by)} > 0)`;
}

const headline = [
  stat("Nodes probing", "none", "Daemons that have a list of peers.", 'count(weft_probe_peers{state="listed"} > 0) or vector(0)'),
  stat("Loss", "percentunit", "The share of all probes that were lost.", loss(), 0.001),
  stat("Round trip", "s", "The median, less the responder's own delay.", quantile(0.5, ROUND_TRIP)),
  stat("Rails down", "none", "Ports and sockets that cannot send probes.", "sum(1 - weft_probe_rail_up)", 1),
  stat("Stale lists", "none", "Nodes that could not refresh their list of peers.", "sum(1 - weft_probe_list_up)", 1),
];

const lost = [
  table(
    "Worst rails",
    "percentunit",
    "A sick rail loses probes to every peer, so it stands above the rest. `weftctl mesh` names the suspect.",
    "loss",
    `topk(20, max by (${RAIL}) (weft_probe_loss_ratio))`,
  ),
  graph("Loss by rail", "percentunit", "The ten rails that lose the most.", {
    "{{instance}} {{route}} {{port}}": `topk(10, ${loss(RAIL)})`,
  }),
  graph("Black holes", "percentunit", "The share of a rail's paths that lose full-size probes and pass small ones.", {
    "{{instance}} {{route}} {{port}}": `topk(10, max by (${RAIL}) (weft_probe_black_hole_ratio))`,
  }),
];

const probes = [
  graph("Where probes were lost", "pps", "On the way to the peer, on the way back, or unknown.", {
    "{{direction}}": rate("weft_probe_lost_total", "direction"),
  }),
  graph("Probes", "pps", "Sent, answered in time, and heard from other nodes.", {
    sent: rate("weft_probe_sent_total"),
    answered: rate("weft_probe_answered_total"),
    heard: rate("weft_probe_heard_total"),
  }),
  graph("Peers", "short", "The most that one node lists, probes now, and cannot reach.", {
    "{{state}}": "max by (state) (weft_probe_peers)",
  }),
];

const times = [
  graph("Round trip", "s", "Of all answered probes.", spread(ROUND_TRIP)),
  graph("Slowest rails", "s", "The ten highest 99th percentiles.", {
    "{{instance}} {{route}} {{port}}": `topk(10, ${quantile(0.99, ROUND_TRIP, RAIL)} > 0)`,
  }),
];

export const mesh = dashboard({
  uid: "weft-mesh",
  title: "mesh",
  description: "Loss and round trips between nodes, on every rail.",
  nodes: "many",
  sections: { Now: [headline], Loss: [lost, probes], Delay: [times] },
});
