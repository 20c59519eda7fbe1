// What every dashboard has: its variables, links to the others, and a grid.

import * as grafana from "@grafana/schema";
import { datasource } from "./panels";

const GRID_WIDTH = 24;

interface Outline {
  uid: string;
  title: string;
  description: string;
  nodes: "one" | "many";
  /** Lines of panels under their headings. A line's panels share its width. */
  sections: Record<string, grafana.Panel[][]>;
}

export function dashboard({ uid, title, description, nodes, sections }: Outline): grafana.Dashboard {
  const several = { multi: true, includeAll: true, allValue: ".+", current: { text: "All", value: "$__all" } };
  const node: grafana.VariableModel = {
    type: "query",
    name: "node",
    label: "Node",
    datasource,
    query: "label_values(weft_build_info, instance)",
    refresh: grafana.VariableRefresh.onTimeRangeChanged,
    sort: grafana.VariableSort.naturalAsc,
    ...(nodes === "many" ? several : {}),
  };
  const source: grafana.VariableModel = { type: "datasource", name: "datasource", label: "Data source", query: "prometheus" };
  const plain = { icon: "dashboard", tooltip: "", asDropdown: false, targetBlank: false };
  return {
    uid,
    title: `weft: ${title}`,
    description,
    tags: ["weft"],
    schemaVersion: 39,
    time: { from: "now-1h", to: "now" },
    refresh: "30s",
    graphTooltip: grafana.DashboardCursorSync.Crosshair,
    links: [{ type: "dashboards", title: "weft", tags: ["weft"], includeVars: true, keepTime: true, ...plain }],
    templating: { list: [source, node] },
    panels: layOut(sections),
  };
}

function layOut(sections: Outline["sections"]): (grafana.Panel | grafana.RowPanel)[] {
  const panels: (grafana.Panel | grafana.RowPanel)[] = [];
  let y = 0;
  for (const [title, lines] of Object.entries(sections)) {
    panels.push({ type: "row", title, collapsed: false, panels: [], id: panels.length + 1, gridPos: { x: 0, y, w: GRID_WIDTH, h: 1 } });
    y += 1;
    for (const line of lines) {
      const edge = (index: number) => Math.round((index * GRID_WIDTH) / line.length);
      const h = line.every((panel) => panel.type === "stat") ? 4 : 8;
      for (const [index, panel] of line.entries()) {
        panels.push({ ...panel, id: panels.length + 1, gridPos: { x: edge(index), y, w: edge(index + 1) - edge(index), h } });
      }
      y += h;
    }
  }
  return panels;
}
