// Writes each dashboard to ../grafana. With --check, it fails if a file there is out of date instead.

import { readFileSync, writeFileSync } from "node:fs";
import type { Dashboard } from "@grafana/schema";
import { connections } from "./connections";
import { fleet } from "./fleet";
import { jobs } from "./jobs";
import { mesh } from "./mesh";
import { messaging } from "./messaging";
import { node } from "./node";
import { paths } from "./paths";

/** One line for each panel, so that a change shows as the panels that it touches. */
function format({ panels = [], ...rest }: Dashboard): string {
  const fields = Object.entries(rest).map(([key, value]) => `  "${key}": ${JSON.stringify(value)},\n`);
  const lines = panels.map((panel) => `    ${JSON.stringify(panel)}`);
  return `{\n${fields.join("")}  "panels": [\n${lines.join(",\n")}\n  ]\n}\n`;
}

for (const dashboard of [fleet, node, jobs, connections, paths, messaging, mesh]) {
  const file = `../grafana/${dashboard.uid}.json`;
  if (!process.argv.includes("--check")) {
    writeFileSync(file, format(dashboard));
  } else if (readFileSync(file, "utf8") !== format(dashboard)) {
    console.error(`${file} is out of date: run \`make dashboards\``);
    process.exitCode = 1;
  }
}
