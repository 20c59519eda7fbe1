//! What this node's probes have found. Blame takes every node's results, and is `weftctl mesh`'s.

use maud::{Markup, html};
use weft_base::{
    error::{ApiError, Code},
    page::{
        Part, Reader,
        widgets::{self, Tone, badge, empty, foreign, number},
    },
    text::brief,
    time::own_duration,
};
use weft_proto::v1::{
    GetProbeResultsRequest, GetProbeResultsResponse, ProbePath,
    probe_service_client::ProbeServiceClient,
};

const MAX_PATHS: usize = 16;

/// Nothing while the mesh is off.
pub(super) async fn read(reader: Reader) -> Result<Part, ApiError> {
    let body = match ProbeServiceClient::new(reader.api)
        .get_probe_results(GetProbeResultsRequest {})
        .await
    {
        Err(off) if off.code() == Code::FailedPrecondition => html! {},
        results => section(results?.get_ref()),
    };
    Ok(Part::new(html! {}, body))
}

fn section(mesh: &GetProbeResultsResponse) -> Markup {
    let mut paths: Vec<_> = mesh.paths.iter().collect();
    let harm = |path: &ProbePath| loss(path) + f64::from(path.passing_size.min(1));
    paths.sort_by(|a, b| harm(b).total_cmp(&harm(a)));
    let problems = mesh.rails.iter().map(|rail| (rail.name.as_str(), &rail.problem));
    let unreachable = mesh.unreachable_peers.iter().take(MAX_PATHS);
    let problems: Vec<_> = problems
        .chain([("The list of peers", &mesh.list_problem)])
        .chain(unreachable.map(|peer| (peer.address.as_str(), &peer.problem)))
        .filter(|(_, problem)| !problem.is_empty())
        .collect();
    let body = html! {
        @if !problems.is_empty() {
            div.card {
                @for (subject, problem) in problems {
                    p.problem { (widgets::dot(Tone::Bad)) b { (foreign(subject)) } ": " (foreign(problem)) }
                }
            }
        }
        @if paths.is_empty() {
            (empty("No probe has ended yet."))
        } @else {
            div.card.table { table {
                thead { tr {
                    th { "Peer" } th { "Rails" } th { "Loss" } th.num.wide { "Answered" }
                    th.num.wide { "Lost out" } th.num.wide { "Lost back" } th.num.wide { "Lost either way" }
                    th.num { "Round trip" } th.num.wide { "Slowest" }
                } }
                tbody { @for it in paths.iter().take(MAX_PATHS) { (path(it)) } }
            } }
        }
    };
    let window = brief(own_duration(mesh.window));
    let note = match paths.len() {
        ..=MAX_PATHS => format!("the last {window}"),
        all => format!("the last {window}, on the worst {MAX_PATHS} of {all} paths"),
    };
    widgets::section("Probe mesh", &note, body)
}

fn loss(path: &ProbePath) -> f64 {
    let lost = path.lost_outbound_count + path.lost_returning_count + path.lost_unexplained_count;
    lost as f64 / (lost + path.answered_count).max(1) as f64
}

fn path(path: &ProbePath) -> Markup {
    let share = match loss(path) {
        _ if path.passing_size > 0 => {
            badge(Tone::Bad, &format!("over {} bytes", path.passing_size))
        }
        0.0 => badge(Tone::Good, "none"),
        share => badge(Tone::Bad, &format!("{:.1}%", 100.0 * share)),
    };
    let time = |time: Option<_>| html! { @if time.is_some() { (brief(own_duration(time))) } };
    html! {
        tr {
            td { b { (foreign(&path.peer)) } }
            td.mono.text { (foreign(&path.rail)) " → " (foreign(&path.peer_rail)) }
            td { (share) }
            @for count in [
                path.answered_count,
                path.lost_outbound_count,
                path.lost_returning_count,
                path.lost_unexplained_count,
            ] {
                td.num.wide { (number(count)) }
            }
            td.num { (time(path.mean_round_trip)) }
            td.num.wide { (time(path.max_round_trip)) }
        }
    }
}
