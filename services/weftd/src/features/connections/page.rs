//! Recent connections, and one of them explained.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::OptionFuture;
use maud::{Markup, html};
use weft::Id;
use weft_base::{
    error::Result,
    page::{
        Part, Reader, View,
        widgets::{self, Tone, advice, age, dot, empty, foreign, tile, word},
    },
    text::brief,
    time::own_duration,
};
use weft_diagnosis::connection::{Facts, explain, setup_time, unexplained_at};
use weft_proto::v1::{
    Connection, ConnectionState, Direction, ExplainConnectionRequest, ExplainConnectionResponse,
    Explanation, ListConnectionsRequest, SetupStepKind, Stage, StageKind, StageOutcome,
    connection_service_client::ConnectionServiceClient,
};

/// The narrowest bar, in percent of its track.
const MIN_WIDTH: f64 = 0.8;

const NEWEST_CONNECTIONS: i32 = 10;
/// Recent failures are shown too, so that successful connections do not hide them.
const NEWEST_FAILURES: i32 = 5;

pub(super) async fn read(reader: Reader) -> Result<Part> {
    let mut client = ConnectionServiceClient::new(reader.api.clone());
    let mut by_id = BTreeMap::<Option<Id>, _>::new();
    for (page_size, states) in
        [(NEWEST_FAILURES, vec![ConnectionState::Failed.into()]), (NEWEST_CONNECTIONS, Vec::new())]
    {
        let request = ListConnectionsRequest { page_size, states, ..Default::default() };
        let page = client.list_connections(request).await?.into_inner();
        by_id.extend(page.connections.into_iter().map(|it| (it.id.parse().ok(), it)));
    }
    let mut newest = Vec::new();
    for connection in by_id.into_values().rev() {
        // Only these need more than their own record.
        let request = unexplained_at(&connection)
            .map(|_| ExplainConnectionRequest { id: connection.id.clone() });
        let asked = OptionFuture::from(request.map(|it| client.explain_connection(it))).await;
        let asked = asked.and_then(Result::ok).map(|it| it.into_inner());
        newest.push(asked.unwrap_or_else(|| explain(connection, reader.time, &Facts::default())));
    }
    let newest: Arc<[_]> = newest.into();
    let tiles = html! {
        (tile("Open connections", reader.node.connection_count, None))
        (tile("Undecided requests", reader.node.pending_request_count, None))
    };
    Ok(Part::for_view(tiles, move |view| render(reader.clone(), newest.clone(), view)))
}

/// Shows in full the connection that was chosen, or else the newest that failed, or else the newest.
async fn render(reader: Reader, newest: Arc<[ExplainConnectionResponse]>, view: View) -> Markup {
    let has_failed = |it: &&ExplainConnectionResponse| {
        it.connection.as_ref().is_some_and(|it| it.state() == ConnectionState::Failed)
    };
    let chosen = match view.connection {
        Some(id) => {
            let request = ExplainConnectionRequest { id: id.to_string() };
            let explained =
                ConnectionServiceClient::new(reader.api).explain_connection(request).await;
            Some(explained.map(|it| it.into_inner()))
        }
        None => newest.iter().find(has_failed).or(newest.first()).cloned().map(Ok),
    };
    let Some(chosen) = chosen else {
        let none = empty("None yet. `weftctl connect` makes one.");
        return widgets::section("Connections", "", none);
    };
    let chosen_id = chosen.as_ref().ok().and_then(|it| Some(it.connection.as_ref()?.id.as_str()));
    let body = html! {
        div.split {
            div.card.table {
                table {
                    thead { tr {
                        th { "Id" } th { "Peer" } th { "Outcome" } th.wide { "Steps" }
                        th.num { "Set-up" } th.num.wide { "Age" }
                    } }
                    tbody {
                        @for explained in newest.iter() {
                            @if let Some(connection) = &explained.connection {
                                tr.chosen[chosen_id == Some(&connection.id)] {
                                    (cells(connection, explained, view))
                                    td.num.wide.dim { (age(connection.create_time, reader.time)) }
                                }
                            }
                        }
                    }
                }
            }
            article.card {
                @match &chosen {
                    Ok(explained) => (details(explained)),
                    Err(why) => p.dim { (foreign(why.message())) },
                }
            }
        }
    };
    widgets::section("Connections", "the newest, and the latest failures", body)
}

fn cells(connection: &Connection, explained: &ExplainConnectionResponse, view: View) -> Markup {
    let link = View { connection: connection.id.parse().ok(), ..view }.link();
    let title = explained.verdict.as_ref().map_or("", |verdict| &verdict.title);
    let steps = explained.stages.iter().filter(|stage| stage.kind() == StageKind::Setup);
    html! {
        td { a.mono href=(link) { (connection.id) } }
        td.peer {
            span.dim { (way(connection)) " " } span.mono { (connection.peer_address) }
            span.dim.wide { " " (word(connection.transport())) }
        }
        td.outcome { (dot(tone(connection))) (title) }
        td.wide { svg.track.mini role="img" { @for bar in bars(steps) { (bar.draw()) } } }
        td.num { (brief(setup_time(&explained.stages))) }
    }
}

fn details(explained: &ExplainConnectionResponse) -> Markup {
    let Some(connection) = &explained.connection else { return html! {} };
    let verdict = explained.verdict.clone().unwrap_or_default();
    html! {
        h3 { (dot(tone(connection))) (verdict.title) }
        p.dim.facts {
            span.mono { (connection.id) } " " (way(connection)) " "
            span.mono { (connection.peer_address) } " over " (word(connection.transport()))
            @if !connection.port.is_empty() { " on " span.mono { (connection.port) } }
            @if !connection.listener.is_empty() { ", for the listener " (connection.listener) }
        }
        (finding(&verdict))
        div.waterfall {
            @for bar in bars(explained.stages.iter()) {
                span.failed[bar.stage.outcome() == StageOutcome::Failed] {
                    (bar.stage.label)
                    @if bar.stage.transport != connection.transport {
                        span.dim { " (" (word(bar.stage.transport())) ")" }
                    }
                }
                svg.track role="img" { (bar.draw()) }
                span.num { (brief(own_duration(bar.stage.duration))) }
            }
        }
        @for remark in &explained.remarks {
            div.remark { h4 { (remark.title) } (finding(remark)) }
        }
        @if !connection.trace_id.is_empty() {
            p.dim.facts { "Trace " span.mono { (connection.trace_id) } }
        }
    }
}

fn finding(finding: &Explanation) -> Markup {
    html! {
        p { (foreign(&finding.detail)) }
        @if !finding.next_step.is_empty() { p.next { b { "Next: " } (advice(&finding.next_step)) } }
    }
}

fn way(connection: &Connection) -> &'static str {
    if connection.direction() == Direction::Incoming { "from" } else { "to" }
}

fn tone(connection: &Connection) -> Tone {
    match connection.state() {
        ConnectionState::Established => Tone::Good,
        ConnectionState::Connecting | ConnectionState::Closing => Tone::Busy,
        ConnectionState::Failed => Tone::Bad,
        _ => Tone::Idle,
    }
}

/// A stage's position on its track, in percent.
struct Bar<'a> {
    stage: &'a Stage,
    start: f64,
    width: f64,
}

/// The open stage would dwarf the others, so it gets only the minimum width.
fn bars<'a>(stages: impl Iterator<Item = &'a Stage> + Clone) -> Vec<Bar<'a>> {
    let drawn =
        |stage: &Stage| own_duration(stage.duration.filter(|_| stage.kind() != StageKind::Open));
    let total = stages.clone().map(drawn).sum::<Duration>().max(Duration::from_nanos(1));
    let mut elapsed = 0.0;
    let place = |stage| {
        let (start, width) = (elapsed, 100.0 * drawn(stage).div_duration_f64(total));
        elapsed += width;
        Bar { stage, start: f64::min(start, 100.0 - MIN_WIDTH), width: width.max(MIN_WIDTH) }
    };
    stages.map(place).collect()
}

impl Bar<'_> {
    fn draw(&self) -> Markup {
        let stage = self.stage;
        let (class, note) = match (stage.outcome(), stage.kind(), stage.step()) {
            (StageOutcome::Failed, ..) => ("bad", ", failed"),
            (StageOutcome::FellBack, ..) => ("warn", ", and fell back"),
            (_, StageKind::Open, _) => ("good", ", not to scale"),
            (StageOutcome::Running, ..) => ("running", " so far"),
            (_, StageKind::Close, _) => ("idle", ""),
            (_, _, SetupStepKind::SaWait | SetupStepKind::SaRoundTrip) => ("delay", ""),
            (_, _, SetupStepKind::Request | SetupStepKind::Decision) => ("busy", ""),
            _ => ("link", ""),
        };
        let (start, width) = (format!("{:.2}%", self.start), format!("{:.2}%", self.width));
        html! {
            rect class=(class) x=(start) width=(width) height="100%" rx="2" {
                title { (stage.label) ": " (brief(own_duration(stage.duration))) (note) }
            }
        }
    }
}
