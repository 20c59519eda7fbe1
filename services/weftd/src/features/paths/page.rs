//! Each port's SA queue and latency, and who causes its load.

use std::{
    cmp::Reverse,
    time::{Duration, SystemTime},
};

use maud::{Markup, html};
use weft_base::{
    error::ApiError,
    page::{
        Part, Reader,
        table::{Column, Row, table},
        widgets::{self, Tone, badge, foreign, number, tile, until},
    },
    text::brief,
};
use weft_proto::v1::{
    ListSaPortsRequest, SaPort, SaRequester, SaRequesterKind, sa_service_client::SaServiceClient,
};

use super::load::{INTERVAL, Load, Recorder};

/// A chart grows by whole minutes, until it has all that is kept.
const PER_MINUTE: usize = 60 / INTERVAL.as_secs() as usize;
const MAX_REQUESTERS: usize = 5;
const COLUMNS: [Column; 6] = [
    Column::Text("Asked by"),
    Column::Text("Program"),
    Column::Number("Pid"),
    Column::Number("Queued now"),
    Column::Number("Queries"),
    Column::Number("MADs sent"),
];

/// The section is empty on a node without InfiniBand.
pub(super) async fn read(reader: Reader, recorder: Recorder) -> Result<Part, ApiError> {
    let ports = SaServiceClient::new(reader.api)
        .list_sa_ports(ListSaPortsRequest {})
        .await?
        .into_inner()
        .ports;
    let (queued, loads) = (ports.iter().map(|port| port.queue_length).sum(), recorder.loads());
    let unusable = ports.iter().filter(|port| !port.problem.is_empty()).count() as u32;
    let body = html! {
        @for it in &ports { (port(it, loads.get(&it.name).map_or(&[], Vec::as_slice), reader.time)) }
    };
    let section = html! { @if !ports.is_empty() { (widgets::section("sa", "Subnet administrator", "", body)) } };
    Ok(Part::new(tile("Queued for the SA", queued, Some((unusable, "cannot ask"))), move |_| {
        section.clone()
    }))
}

fn port(port: &SaPort, loads: &[Load], now: SystemTime) -> Markup {
    let mut requesters = Vec::from_iter(&port.requesters);
    requesters.sort_by_key(|it| Reverse(it.waiting));
    let requesters = Vec::from_iter(requesters.into_iter().take(MAX_REQUESTERS).map(requester));
    let set = port.effective.unwrap_or_default();
    let origins = [
        ("Depth", set.depth_origin),
        ("Timeout", set.timeout_origin),
        ("Retries", set.retries_origin),
    ];
    let overrides = origins.into_iter().filter_map(|(name, origin)| {
        origin.filter(|it| it.expire_time.is_some()).map(|it| (name, it.expire_time))
    });
    let (counters, cache) = (port.counters.unwrap_or_default(), port.cache.unwrap_or_default());
    let count = |value: f64| number(value.ceil() as u64);
    let time = |seconds| brief(Duration::try_from_secs_f64(seconds).unwrap_or_default());
    let series = |value: fn(&Load) -> f64| loads.iter().map(value).collect::<Vec<_>>();
    html! {
        div.card.port data-key=(port.name) {
            h3 {
                span.mono { (port.name) }
                @if port.simulated { " " (badge(Tone::Warn, "simulated")) }
                @if !port.problem.is_empty() { " " (badge(Tone::Bad, "cannot ask")) }
            }
            @if !port.problem.is_empty() { p { (foreign(&port.problem)) } }
            dl {
                @for (label, value) in [
                    ("SM LID", port.sm_lid.to_string()),
                    ("In flight", format!("{} of {}", port.in_flight, port.depth)),
                    ("Queries", number(counters.queries)),
                    ("Retries", number(counters.retries)),
                    ("Timed out", number(counters.timed_out)),
                    ("Cached paths", number(cache.path_count)),
                ] {
                    div { dt { (label) } dd { (value) } }
                }
                @for (name, end) in overrides {
                    div { dt { (name) " overridden until" } dd { (until(end, now)) } }
                }
            }
            div.charts {
                (chart("Queries a second", "busy", &series(|it| it.queries_per_second), count))
                (chart("Queue length", "busy", &series(|it| it.queue_length), count))
                (chart("Mean wait", "delay", &series(|it| it.wait.as_secs_f64()), time))
                (chart("Mean round trip", "delay", &series(|it| it.round_trip.as_secs_f64()), time))
            }
            @if !requesters.is_empty() { (table(&COLUMNS, &requesters, None)) }
        }
    }
}

fn requester(it: &SaRequester) -> Row {
    let user = match it.uid {
        _ if !it.user.is_empty() => foreign(&it.user),
        Some(uid) => format!("uid {uid}"),
        None if it.kind() == SaRequesterKind::Local => "weftd itself".into(),
        None => "an unknown client".into(),
    };
    let cells = [
        html! { b { (user) } },
        html! { (foreign(&it.command)) },
        html! { @if it.pid > 0 { (it.pid) } },
        html! { (number(it.waiting)) },
        html! { (number(it.queries)) },
        html! { (number(it.mads_sent)) },
    ];
    Row::new(format!("{user} {}", it.pid), cells)
}

/// The newest value is at the right, and the peak reaches the top.
fn chart(title: &str, class: &str, values: &[f64], show: impl Fn(f64) -> String) -> Markup {
    let peak = values.iter().copied().fold(0.0, f64::max);
    let top = |value: f64| 100.0 - 96.0 * value / peak.max(f64::MIN_POSITIVE);
    let steps: String = values.iter().map(|&value| format!("V{:.0}h1", top(value))).collect();
    let width = values.len().max(1).next_multiple_of(PER_MINUTE);
    let outline = format!("M{},100{steps}V100", width - values.len());
    html! {
        figure {
            figcaption { (title) span.dim { @if peak > 0.0 { "peak " (show(peak)) } @else { "none" } } }
            svg.chart role="img" aria-label=(title) viewBox={ "0 0 " (width) " 100" } preserveAspectRatio="none" {
                path.grid d={ "M0,4H" (width) "M0,52H" (width) } {}
                path class=(class) d=(outline) {}
            }
            div.axis { span { (width / PER_MINUTE) " min ago" } span { "now" } }
        }
    }
}
