import { dashboard } from "./dashboard";
import { graph, stat, table } from "./panels";

const headline = [
  stat("Jobs", "none", "Live jobs, counted once on each of their nodes.", "sum(weft_jobs)"),
  stat("Stalled", "none", "Those that something holds up.", 'sum(weft_jobs{state="stalled"})', 1),
  stat("Without the tracer", "none", "Nodes that see no failed call and no short job.", "sum(1 - weft_tracer_up)", 1),
];

const trouble = [
  table(
    "Stalled jobs",
    "none",
    "`weftctl --nodes LIST job explain NAME` names the cause.",
    "nodes",
    "topk(20, sum by (name, user) (weft_job_stalled))",
  ),
  graph("Jobs by state", "short", "Live jobs, counted once on each of their nodes.", {
    "{{state}}": "sum by (state) (weft_jobs)",
  }),
];

const use = [
  graph("Queue pairs", "short", "The ten jobs that have the most open.", {
    "{{name}} {{user}}": "topk(10, sum by (name, user) (weft_job_queue_pairs))",
  }),
  graph("Registered memory", "bytes", "The ten jobs that have the most.", {
    "{{name}} {{user}}": "topk(10, sum by (name, user) (weft_job_registered_bytes))",
  }),
  graph("Idle for", "s", "Since any queue pair of the job moved. A job that computes is idle too.", {
    "{{name}} {{user}}": "topk(10, time() - max by (name, user) (weft_job_progress_time_seconds))",
  }),
];

export const jobs = dashboard({
  uid: "weft-jobs",
  title: "jobs",
  description: "The programs that use RDMA, and which of them are held up.",
  nodes: "many",
  sections: { Now: [headline], Trouble: [trouble], Use: [use] },
});
