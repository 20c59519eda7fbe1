import { dashboard } from "./dashboard";
import { graph, quantile, rate, spread, stat } from "./panels";

const [HITS, MISSES, SHARED] = ["hits", "misses", "shared"].map((name) => rate(`weft_path_cache_${name}_total`));

const headline = [
  stat(
    "Ports without an SA",
    "none",
    "InfiniBand ports that cannot send queries, those without a cable included.",
    "sum(1 - weft_sa_port_up)",
  ),
  stat(
    "Simulated ports",
    "none",
    "Ports on a simulated subnet. Every panel here includes them.",
    'count(weft_sa_port_up{simulated="true"}) or vector(0)',
  ),
  stat("Load on the SA", "pps", "MADs sent by the chosen nodes.", rate("weft_sa_mads_sent_total")),
  stat("Timeouts", "ops", "Queries that the SA never answered.", rate('weft_sa_queries_total{outcome="timed_out"}'), 0.001),
  stat("Cache hits", "percentunit", "The share of lookups that a cached path answered.", `${HITS} / (${HITS} + ${MISSES} + ${SHARED} > 0)`),
  stat("SM changes", "none", "The most that one port saw in the last hour.", "round(max(increase(weft_sa_sm_changes_total[1h])))", 1),
];

const load = [
  graph("Queries", "ops", "Ended queries, by outcome.", { "{{outcome}}": `${rate("weft_sa_queries_total", "outcome")} > 0` }),
  graph("Busiest users", "ops", "The five users who start the most queries.", {
    "{{user}}": `topk(5, ${rate("weft_sa_user_queries_total", "user")} > 0)`,
  }),
  graph("Credits and queues", "short", "A queue with every credit in flight means that the depth sets the pace.", {
    depth: "sum(weft_sa_depth)",
    "in flight": "sum(weft_sa_in_flight)",
    waiting: "sum(weft_sa_queue_length)",
  }),
  graph("Signs of strain", "ops", "These rise when the SA is overloaded, or MADs are lost.", {
    retries: rate("weft_sa_retries_total"),
    "BUSY replies": rate("weft_sa_busy_replies_total"),
    "late or stray replies": rate("weft_sa_stray_replies_total"),
  }),
];

const times = [
  graph("Round trip", "s", "From a query's first send to its end: the SA's part.", spread("weft_sa_query_seconds")),
  graph("Wait for a credit", "s", "The wait before that send: the depth's part.", spread("weft_sa_queue_seconds")),
  graph("Slowest nodes", "s", "The five highest 99th percentiles of the round trip.", {
    "{{instance}}": `topk(5, ${quantile(0.99, "weft_sa_query_seconds", "instance")} > 0)`,
  }),
];

const cache = [
  graph("Lookups", "ops", "How lookups were answered. A stale path means that the SA did not answer its check in time.", {
    "from the cache": HITS,
    "no such path, from the cache": rate("weft_path_cache_negative_hits_total"),
    "joined a query": SHARED,
    "started a query": MISSES,
    "bypassed the cache": rate("weft_path_cache_bypasses_total"),
    "got a stale path": rate("weft_path_cache_stale_answers_total"),
  }),
  graph("Paths", "short", "What the caches hold.", {
    cached: "sum(weft_path_cache_paths)",
    "to be checked at their next use": "sum(weft_path_cache_due_paths)",
    "on disk": "sum(weft_path_cache_saved_paths)",
  }),
  graph("Upkeep", "ops", "Evictions mean that path_cache.max_paths is too low.", {
    checked: rate("weft_path_cache_refreshes_total"),
    "found wrong": rate("weft_path_cache_corrections_total"),
    invalidated: rate("weft_path_cache_invalidations_total"),
    evicted: rate("weft_path_cache_evictions_total"),
  }),
];

const ibacm = [
  graph("Clients", "short", "Processes connected to the ibacm socket.", { clients: "sum(weft_acm_clients)" }),
  graph("Resolves", "ops", "Answers by outcome, and clients that were turned away.", {
    "{{outcome}}": `${rate("weft_acm_resolves_total", "outcome")} > 0`,
    "clients dismissed": rate("weft_acm_clients_dismissed_total"),
    "bypasses over a user's limit": rate("weft_acm_bypasses_limited_total"),
  }),
  graph("Resolve time", "s", "How long jobs waited for their paths.", spread("weft_acm_resolve_seconds")),
];

export const paths = dashboard({
  uid: "weft-paths",
  title: "SA and paths",
  description: "Queries to the subnet administrator, the path cache, and the ibacm socket.",
  nodes: "many",
  sections: { Now: [headline], "The SA": [load, times], "The path cache": [cache], "The ibacm socket": [ibacm] },
});
