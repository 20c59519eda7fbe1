//! What this node's probes have found. Blame takes every node's results, and is `weftctl mesh`'s.

use maud::html;
use weft_base::{
    error::{ApiError, Code},
    page::{
        Part, Reader,
        table::{Column, MAX_ROWS, Row, paged},
        widgets::{self, Tone, badge, empty, foreign, number},
    },
    text::brief,
    time::own_duration,
};
use weft_proto::v1::{
    GetProbeResultsRequest, GetProbeResultsResponse, ProbePath,
    probe_service_client::ProbeServiceClient,
};

const MAX_UNREACHABLE: usize = 16;
const COLUMNS: [Column; 9] = [
    Column::Text("Peer"),
    Column::Text("Rails"),
    Column::Short("Loss"),
    Column::Number("Answered"),
    Column::Number("Lost out"),
    Column::Number("Lost back"),
    Column::Number("Lost either way"),
    Column::Number("Round trip"),
    Column::Number("Slowest"),
];

/// Nothing while the mesh is off.
pub(super) async fn read(reader: Reader) -> Result<Part, ApiError> {
    match ProbeServiceClient::new(reader.api).get_probe_results(GetProbeResultsRequest {}).await {
        Err(off) if off.code() == Code::FailedPrecondition => Ok(Part::new(html! {}, |_| html! {})),
        results => Ok(part(results?.get_ref())),
    }
}

fn part(mesh: &GetProbeResultsResponse) -> Part {
    let mut paths: Vec<_> = mesh.paths.iter().collect();
    let harm = |path: &ProbePath| loss(path) + f64::from(path.passing_size.min(1));
    paths.sort_by(|a, b| harm(b).total_cmp(&harm(a)));
    let problems = mesh.rails.iter().map(|rail| (rail.name.as_str(), &rail.problem));
    let unreachable = mesh.unreachable_peers.iter().take(MAX_UNREACHABLE);
    let problems: Vec<_> = problems
        .chain([("The list of peers", &mesh.list_problem)])
        .chain(unreachable.map(|peer| (peer.address.as_str(), &peer.problem)))
        .filter(|(_, problem)| !problem.is_empty())
        .collect();
    let problems = html! {
        @if !problems.is_empty() {
            div.card {
                @for (subject, problem) in problems {
                    p.problem { (widgets::dot(Tone::Bad)) b { (foreign(subject)) } ": " (foreign(problem)) }
                }
            }
        }
    };
    let rows = Vec::from_iter(paths.iter().take(MAX_ROWS).map(|it| row(it)));
    let window = brief(own_duration(mesh.window));
    let note = match paths.len() {
        ..=MAX_ROWS => format!("the last {window}, the worst paths first"),
        all => format!("the last {window}, on the worst {MAX_ROWS} of {all} paths"),
    };
    Part::new(html! {}, move |view| {
        let paths = match rows.is_empty() {
            true => empty("No probe has ended yet."),
            false => paged(view, "mesh", &COLUMNS, &rows),
        };
        widgets::section("mesh", "Probe mesh", &note, html! { (problems) (paths) })
    })
}

fn loss(path: &ProbePath) -> f64 {
    let lost = path.lost_outbound_count + path.lost_returning_count + path.lost_unexplained_count;
    lost as f64 / (lost + path.answered_count).max(1) as f64
}

fn row(path: &ProbePath) -> Row {
    let share = match loss(path) {
        _ if path.passing_size > 0 => {
            badge(Tone::Bad, &format!("over {} bytes", path.passing_size))
        }
        0.0 => badge(Tone::Good, "no loss"),
        share => badge(Tone::Bad, &format!("{:.1}%", 100.0 * share)),
    };
    let time = |time: Option<_>| html! { @if time.is_some() { (brief(own_duration(time))) } };
    let cells = [
        html! { b { (foreign(&path.peer)) } },
        html! { span.mono { (foreign(&path.rail)) " → " (foreign(&path.peer_rail)) } },
        share,
        html! { (number(path.answered_count)) },
        html! { (number(path.lost_outbound_count)) },
        html! { (number(path.lost_returning_count)) },
        html! { (number(path.lost_unexplained_count)) },
        time(path.mean_round_trip),
        time(path.max_round_trip),
    ];
    Row::new(format!("{} {} {}", path.peer, path.rail, path.peer_rail), cells)
}
