// The three kinds of panel. Their queries are PromQL with two shorthands: each of weft's metrics is
// limited to the chosen nodes, and `[]` is Grafana's interval for rates.

import * as grafana from "@grafana/schema";
import type * as statPanel from "@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen";
import type * as tablePanel from "@grafana/schema/dist/esm/raw/composable/table/panelcfg/x/TablePanelCfg_types.gen";
import type * as graphPanel from "@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";

/** Grafana's names. It shows one that it does not know as a plain suffix, so only these are allowed. */
type Unit = "none" | "short" | "s" | "bytes" | "Bps" | "bps" | "pps" | "ops" | "percentunit";

/** Queries by their legends. */
type Queries = Record<string, string>;

export const datasource: grafana.DataSourceRef = { type: "prometheus", uid: "$datasource" };

function expand(query: string): string {
  const limit = (_: string, name: string, labels?: string) => `${name}{instance=~"$node"${labels ? `, ${labels}` : ""}}`;
  return query.replace(/\b(weft_\w+)(?:\{([^}]*)\})?/g, limit).replaceAll("[]", () => "[$__rate_interval]");
}

/** The rate of a counter, summed by some labels. */
export function rate(counter: string, by?: string): string {
  return `sum${by ? ` by (${by}) ` : ""}(rate(${counter}[]))`;
}

export function quantile(level: number, histogram: string, by?: string, labels?: string): string {
  return `histogram_quantile(${level}, ${rate(`${histogram}_bucket${labels ? `{${labels}}` : ""}`, by ? `le, ${by}` : "le")})`;
}

/** The median and the tail of a histogram. */
export function spread(histogram: string): Queries {
  return { median: quantile(0.5, histogram), "99th percentile": quantile(0.99, histogram) };
}

/** Lines over time. */
export function graph(title: string, unit: Unit, description: string, queries: Queries): grafana.Panel {
  const options = {
    legend: { showLegend: true, placement: "bottom", calcs: [] },
    tooltip: { mode: grafana.TooltipDisplayMode.Multi, sort: grafana.SortOrder.Descending },
  } satisfies graphPanel.Options;
  const custom = { fillOpacity: 10, showPoints: grafana.VisibilityMode.Auto } satisfies graphPanel.FieldConfig;
  const targets = Object.entries(queries).map(([legendFormat, query], index) => {
    return { refId: String.fromCharCode(65 + index), expr: expand(query), legendFormat };
  });
  const fieldConfig = { defaults: { unit, min: 0, noValue: "None", custom }, overrides: [] };
  return { type: "timeseries", title, description, datasource, targets, fieldConfig, options };
}

/** One number, which turns red from `alarm` up. */
export function stat(title: string, unit: Unit, description: string, query: string, alarm?: number): grafana.Panel {
  const options = { graphMode: grafana.BigValueGraphMode.None } satisfies Partial<statPanel.Options>;
  const calm: grafana.Threshold = { color: alarm === undefined ? "text" : "green", value: null };
  const steps = alarm === undefined ? [calm] : [calm, { color: "red", value: alarm }];
  const thresholds = { mode: grafana.ThresholdsMode.Absolute, steps };
  const targets = [{ refId: "A", expr: expand(query), instant: true }];
  return { type: "stat", title, description, datasource, targets, fieldConfig: { defaults: { unit, thresholds }, overrides: [] }, options };
}

/** A row for each series, with its labels as columns and the largest `value` first. A node links to its dashboard. */
export function table(title: string, unit: Unit, description: string, value: string, query: string): grafana.Panel {
  const options = { sortBy: [{ displayName: value, desc: true }] } satisfies Partial<tablePanel.Options>;
  const targets = [{ refId: "A", expr: expand(query), instant: true, format: "table" }];
  const columns = { excludeByName: { Time: true }, renameByName: { Value: value } };
  const url = `/d/weft-node?var-node=\${__value.raw}&\${datasource:queryparam}&\${__url_time_range}`;
  const overrides = [
    { matcher: { id: "byName", options: value }, properties: [{ id: "unit", value: unit }] },
    { matcher: { id: "byName", options: "instance" }, properties: [{ id: "links", value: [{ title: "Open the node", url }] }] },
  ];
  const fieldConfig = { defaults: { noValue: "None" }, overrides };
  const transformations = [{ id: "organize", options: columns }];
  return { type: "table", title, description, datasource, targets, fieldConfig, options, transformations };
}
