//! Writes the manual's reference pages from the code's own tables.

use std::{fs, io, path::Path};

use crate::{
    access::{self, AccessEvent, AccessReason},
    audit,
    error::{CommonReason, Reason, code_name},
    events::{self, CommonEvent, EventKind, Severity},
    findings::FindingKind,
    grpc::{self, Rule},
    page::widgets::word,
    settings::{Applies, Definition},
    store::{self, StoreEvent},
    telemetry::{self, metrics::MetricDefinition},
};

/// What one feature adds to the reference.
pub struct Reference {
    pub title: &'static str,
    pub calls: fn() -> Vec<Rule>,
    pub metrics: &'static [&'static [MetricDefinition]],
    pub reasons: &'static [Reason],
    pub events: &'static [EventKind],
    pub findings: &'static [&'static [FindingKind]],
}

impl Reference {
    pub const EMPTY: Self =
        Self { title: "", calls: Vec::new, metrics: &[], reasons: &[], events: &[], findings: &[] };
}

/// The reference entries that every service has.
const SHARED: [Reference; 3] = [
    Reference {
        title: "Access and gRPC",
        calls: grpc::standard_rules,
        metrics: &[grpc::observe::METRICS, access::METRICS, audit::METRICS],
        reasons: AccessReason::ALL,
        events: AccessEvent::ALL,
        findings: &[],
    },
    Reference {
        title: "The store",
        metrics: &[store::metrics::METRICS, events::METRICS],
        events: StoreEvent::ALL,
        ..Reference::EMPTY
    },
    Reference {
        title: "General",
        metrics: &[
            telemetry::process::METRICS,
            telemetry::metrics::METRICS,
            telemetry::logs::METRICS,
            telemetry::traces::METRICS,
        ],
        reasons: CommonReason::ALL,
        events: CommonEvent::ALL,
        ..Reference::EMPTY
    },
];

struct Page {
    name: &'static str,
    title: &'static str,
    introduction: &'static str,
    columns: &'static str,
    rows: fn(&Reference) -> Vec<String>,
}

const PAGES: [Page; 5] = [
    Page {
        name: "calls",
        title: "gRPC calls",
        introduction: "Each call needs one [permission](../security.md#permissions). The [`.proto` files](../../proto/weft/v1) say what it does.",
        columns: "Call | Permission | Audited",
        rows: |feature| {
            let row = |rule: &Rule| {
                let audited = if rule.audit.is_some() { "yes" } else { "no" };
                format!("`{}/{}` | `{}` | {audited}", rule.service, rule.method, rule.permission)
            };
            (feature.calls)().iter().map(row).collect()
        },
    },
    Page {
        name: "errors",
        title: "Error reasons",
        introduction: "A call that fails gives one of these as its [reason](../api.md#errors).",
        columns: "Reason | Code | Cause",
        rows: |feature| {
            let row = |it: &Reason| format!("`{}` | {} |{}", it.name, code_name(it.code), it.cause);
            feature.reasons.iter().map(row).collect()
        },
    },
    Page {
        name: "events",
        title: "Events",
        introduction: "The kinds of [event](../observability.md#events), each with its usual severity.",
        columns: "Kind | Severity | Meaning",
        rows: |feature| {
            let row =
                |it: &EventKind| format!("`{}` | {} |{}", it.name, word(it.severity), it.meaning);
            feature.events.iter().map(row).collect()
        },
    },
    Page {
        name: "findings",
        title: "Findings",
        introduction: "What the [doctor](../doctor.md) can find. The last column is its [exit status](../doctor.md#exit-status) with that finding alone.",
        columns: "Id | Severity | Meaning | Exit",
        rows: |feature| {
            let row = |it: &FindingKind| {
                let exit =
                    if it.is_undecided { 3 } else { u8::from(it.severity == Severity::Error) };
                format!("`{}` | {} |{} | {exit}", it.id, word(it.severity), it.meaning)
            };
            feature.findings.iter().copied().flatten().map(row).collect()
        },
    },
    Page {
        name: "metrics",
        title: "Metrics",
        introduction: "The [metrics](../observability.md#metrics) at `/metrics`.",
        columns: "Metric | Type | Labels | Meaning",
        rows: |feature| {
            let row = |it: &MetricDefinition| {
                let labels: Vec<_> = it.labels.iter().map(|label| format!("`{label}`")).collect();
                format!("`{}` | {} | {} |{}", it.name, it.kind, labels.join(", "), it.help)
            };
            feature.metrics.iter().copied().flatten().map(row).collect()
        },
    },
];

/// Writes one Markdown file for each table. A diagnosis is its id and its meaning.
pub fn write(
    folder: &Path,
    settings: &[Definition],
    features: &[Reference],
    diagnoses: &[(&str, &str)],
) -> io::Result<()> {
    let write = |name: &str, title: &str, introduction: &str, tables: String| {
        let text = format!(
            "# {title}\n\n{introduction} `make reference` writes this page from the code.\n{tables}"
        );
        fs::write(folder.join(name).with_extension("md"), text)
    };
    for Page { name, title, introduction, columns, rows } in PAGES {
        let sections = features.iter().chain(&SHARED).map(|feature| match rows(feature) {
            rows if rows.is_empty() => String::new(),
            rows => format!("\n## {}\n{}", feature.title, table(columns, &rows)),
        });
        write(name, title, introduction, sections.collect())?;
    }
    let rows: Vec<_> = diagnoses.iter().map(|(id, meaning)| format!("`{id}` |{meaning}")).collect();
    let introduction = "The `id` of each [diagnosis](../diagnosis.md).";
    write("diagnoses", "Diagnoses", introduction, table("Id | Meaning", &rows))?;
    let row = |Definition { key, default, applies, meaning }: &Definition| {
        let applies = if *applies == Applies::OnReload { "reload" } else { "restart" };
        format!("`{key}` | {default} | {applies} |{meaning}")
    };
    let rows: Vec<_> = settings.iter().map(row).collect();
    let introduction = "[Configuration](../configuration.md) says how to give these.";
    write(
        "settings",
        "Settings",
        introduction,
        table("Key | Default | Applies on | Meaning", &rows),
    )
}

fn table(columns: &str, rows: &[String]) -> String {
    let rule = " --- |".repeat(columns.split('|').count());
    let rows: String = rows.iter().map(|row| format!("| {row} |\n")).collect();
    format!("\n| {columns} |\n|{rule}\n{rows}")
}
