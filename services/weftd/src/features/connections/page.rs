//! Recent connections, and one of them explained.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use maud::{Markup, html};
use parking_lot::Mutex;
use weft::{Event, Id};
use weft_base::{
    error::Result,
    page::{
        self, Part, Reader, Section, View,
        table::{Column, Row, older, table},
        verdict::Trouble,
        widgets::{self, Tone, advice, ago, dot, empty, foreign, tile, word},
    },
    text::brief,
    time::{own_duration, own_time},
};
use weft_diagnosis::connection::{Facts, explain, setup_time, unexplained_at};
use weft_proto::v1::{
    Connection, ConnectionState, Direction, ExplainConnectionRequest, ExplainConnectionResponse,
    Explanation, ListConnectionsRequest, SetupStepKind, Stage, StageKind, StageOutcome,
    connection_service_client::ConnectionServiceClient,
};

use super::Connections;

/// The narrowest bar, in percent of its track.
const MIN_WIDTH: f64 = 0.8;

const PAGE_SIZE: i32 = 10;
/// These come first, so that successful connections do not hide them.
const LATEST_FAILURES: usize = 5;
/// For how long a failure is at the top of the page.
const RECENT: Duration = Duration::from_secs(15 * 60);

/// The values of the parameter `state`.
const STATES: [(&str, &[ConnectionState]); 4] = [
    ("", &[]),
    ("failed", &[ConnectionState::Failed]),
    (
        "open",
        &[ConnectionState::Connecting, ConnectionState::Established, ConnectionState::Closing],
    ),
    ("closed", &[ConnectionState::Closed]),
];
/// The parameters that change the list. The last is the page's token.
const FILTERS: [&str; 4] = ["state", "peer", "listener", "connections"];
const COLUMNS: [Column; 6] = [
    Column::Short("Id"),
    Column::Text("Peer"),
    Column::Text("Outcome"),
    Column::Short("Steps"),
    Column::Number("Set-up"),
    Column::Number("When"),
];

/// Some connections, and the token of the next page.
#[derive(Clone, Default)]
struct List {
    connections: Vec<ExplainConnectionResponse>,
    next_page_token: String,
}

pub(super) fn section(connections: &Connections) -> Option<Section> {
    // The API lists connections by their start, which would hide an old one that has just failed.
    let failed = Arc::new(Mutex::new(VecDeque::new()));
    let latest = failed.clone();
    connections.on_event(move |event| {
        if let Event::ConnectionEnded(info) = event
            && info.end.as_ref().is_some_and(|end| end.cause().is_failure())
        {
            let mut latest = latest.lock();
            latest.truncate(LATEST_FAILURES - 1);
            latest.push_front(info.id);
        }
    });
    page::section(move |reader| read(reader, failed.lock().clone()))
}

async fn read(reader: Reader, failed: VecDeque<Id>) -> Result<Part> {
    // These include the failures of earlier runs.
    let states = vec![ConnectionState::Failed.into()];
    let request =
        ListConnectionsRequest { page_size: LATEST_FAILURES as i32, states, ..Default::default() };
    let listed = list(&reader, request).await?.connections.into_iter();
    let mut failures = BTreeMap::from_iter(listed.map(|it| (id_of(&it).to_owned(), it)));
    for id in failed.iter().map(Id::to_string) {
        if !failures.contains_key(&id) {
            failures.extend(ask(&reader, &id).await.map(|it| (id, it)));
        }
    }
    let mut failures = Vec::from_iter(failures.into_values());
    failures.sort_by_key(|it| Reverse(it.connection.as_ref().and_then(|it| own_time(it.end_time))));
    failures.truncate(LATEST_FAILURES);
    let troubles = Vec::from_iter(failures.iter().filter_map(|it| trouble(it, &reader)));

    let request = ListConnectionsRequest { page_size: PAGE_SIZE, ..Default::default() };
    let mut first = list(&reader, request).await?;
    first.connections.retain(|it| failures.iter().all(|failure| id_of(failure) != id_of(it)));
    first.connections.splice(..0, failures);
    let (first, tile) =
        (Arc::new(first), tile("Open connections", reader.node.connection_count, None));
    let part = Part::for_view(tile, move |view| render(reader.clone(), first.clone(), view));
    Ok(part.with_troubles(troubles))
}

async fn list(reader: &Reader, request: ListConnectionsRequest) -> Result<List> {
    let mut client = ConnectionServiceClient::new(reader.api.clone());
    let page = client.list_connections(request).await?.into_inner();
    let mut connections = Vec::new();
    for connection in page.connections {
        // Only these need more than their own record.
        let asked = match unexplained_at(&connection) {
            Some(_) => ask(reader, &connection.id).await.ok(),
            None => None,
        };
        connections
            .push(asked.unwrap_or_else(|| explain(connection, reader.time, &Facts::default())));
    }
    Ok(List { connections, next_page_token: page.next_page_token })
}

async fn ask(reader: &Reader, id: &str) -> Result<ExplainConnectionResponse, String> {
    if id.parse::<Id>().is_err() {
        return Err(format!("That is not a connection id: “{id}”. An id looks like 3-17."));
    }
    let mut client = ConnectionServiceClient::new(reader.api.clone());
    let explained = client.explain_connection(ExplainConnectionRequest { id: id.into() }).await;
    explained.map(|it| it.into_inner()).map_err(|status| status.message().into())
}

fn id_of(explained: &ExplainConnectionResponse) -> &str {
    explained.connection.as_ref().map_or("", |it| &it.id)
}

fn trouble(explained: &ExplainConnectionResponse, reader: &Reader) -> Option<Trouble> {
    let (connection, verdict) = (explained.connection.as_ref()?, explained.verdict.as_ref()?);
    let age = reader.time.duration_since(own_time(connection.end_time)?).unwrap_or_default();
    (age < RECENT).then(|| Trouble {
        time: connection.end_time,
        what: "connection failed",
        name: connection.id.clone(),
        why: format!("{} {}: {}", way(connection), connection.peer_address, verdict.title),
        link: ("connection", connection.id.clone()),
    })
}

async fn filtered(reader: &Reader, view: &View) -> Result<List, String> {
    let [state, peer_ip, listener, page_token] = FILTERS.map(|key| view.get(key).to_owned());
    let states = STATES.iter().find(|it| it.0 == state);
    let (_, states) = states.ok_or("That is not a state. Choose failed, open or closed.")?;
    let request = ListConnectionsRequest {
        page_size: PAGE_SIZE,
        states: states.iter().map(|&it| it.into()).collect(),
        peer_ip,
        listener,
        page_token,
        ..Default::default()
    };
    list(reader, request).await.map_err(|error| error.to_string())
}

/// Shows in full the connection that was chosen, or else the first of the list.
async fn render(reader: Reader, first: Arc<List>, view: View) -> Markup {
    let is_filtered = FILTERS.iter().any(|key| !view.get(key).is_empty());
    let list = if is_filtered { filtered(&reader, &view).await } else { Ok(List::clone(&first)) };
    let (List { mut connections, next_page_token }, problem) = match list {
        Ok(list) => (list, "No connection matches.".into()),
        Err(why) => (List::default(), why),
    };
    let chosen = match view.get("connection") {
        "" => connections.first().cloned().map(Ok),
        id => Some(ask(&reader, id).await),
    };
    if chosen.is_none() && !is_filtered {
        let none = empty("None yet. `weftctl connect` makes one.");
        return widgets::section("connections", "Connections", "", none);
    }
    let explained = chosen.as_ref().and_then(|it| it.as_ref().ok());
    // The chosen row stays, whatever has pushed it off this page.
    let kept = explained.filter(|it| connections.iter().all(|other| id_of(other) != id_of(it)));
    connections.extend(kept.cloned());
    let rows = Vec::from_iter(connections.iter().filter_map(|it| row(it, &view, &reader)));
    // Another list begins with no connection chosen.
    let unchosen = view.with("connection", "");
    let body = html! {
        (filters(&unchosen.with("connections", "")))
        div.split {
            div {
                @if rows.is_empty() {
                    p.card.empty { @if is_filtered { (foreign(&problem)) } @else { "None yet." } }
                } @else {
                    (table(&COLUMNS, &rows, explained.map(id_of)))
                }
                (older(&unchosen, "connections", &next_page_token))
            }
            @match &chosen {
                Some(Ok(explained)) => article.card #connection { (details(explained)) },
                Some(Err(why)) => article.card #connection { p.dim { (foreign(why)) } },
                None => {}
            }
        }
    };
    let note =
        if is_filtered { "the newest first" } else { "the latest failures, then the newest" };
    widgets::section("connections", "Connections", note, body)
}

fn filters(view: &View) -> Markup {
    html! {
        nav.filters {
            @for (state, _) in STATES {
                a href=(view.with("state", state).link("connections", ""))
                    aria-current=[(view.get("state") == state).then_some("true")] {
                    @if state.is_empty() { "all" } @else { (state) }
                }
            }
            form action="#connections" {
                @for (key, label) in [("peer", "Peer's IP address"), ("listener", "Listener")] {
                    input name=(key) value=(view.get(key)) placeholder=(label) aria-label=(label) data-key=(key);
                }
                button { "Filter" }
                (view.hidden_inputs(&["peer", "listener"]))
            }
        }
    }
}

fn row(explained: &ExplainConnectionResponse, view: &View, reader: &Reader) -> Option<Row> {
    let connection = explained.connection.as_ref()?;
    let title = explained.verdict.as_ref().map_or("", |verdict| &verdict.title);
    let steps = explained.stages.iter().filter(|stage| stage.kind() == StageKind::Setup);
    let cells = [
        html! { a.mono href=(view.link("connection", &connection.id)) { (connection.id) } },
        html! {
            span.dim { (way(connection)) " " } span.mono { (connection.peer_address) }
            span.dim { " " (word(connection.transport())) }
        },
        html! { span.outcome { (dot(tone(connection))) (title) } },
        html! { svg.track.mini role="img" { @for bar in bars(steps) { (bar.draw()) } } },
        html! { (brief(setup_time(&explained.stages))) },
        ago(connection.end_time.or(connection.create_time), reader.time),
    ];
    Some(Row::new(&connection.id, cells))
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
