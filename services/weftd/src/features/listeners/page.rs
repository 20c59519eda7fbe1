//! The listeners' section of the status page, and the requests that wait for a decision.

use std::time::SystemTime;

use maud::html;
use weft_base::{
    error::Result,
    page::{
        Part, Reader,
        table::{Column, MAX_ROWS, Row, paged},
        verdict::Trouble,
        widgets::{
            Tone, ago, badge, empty, first_of, foreign, number, section, source, tile, until, word,
        },
    },
};
use weft_proto::v1::{
    BindingState, ConnectionRequest, ListConnectionRequestsRequest, ListListenersRequest, Listener,
    ListenerState, listener_service_client::ListenerServiceClient,
};

const LISTENER_COLUMNS: [Column; 8] = [
    Column::Text("Name"),
    Column::Text("State"),
    Column::Text("Address"),
    Column::Short("Bound on"),
    Column::Text("Policy"),
    Column::Number("Waiting"),
    Column::Number("Accepted"),
    Column::Number("Rejected"),
];
const REQUEST_COLUMNS: [Column; 6] = [
    Column::Short("Id"),
    Column::Text("Client"),
    Column::Text("Listener"),
    Column::Short("Over"),
    Column::Number("Arrived"),
    Column::Number("Waits until"),
];

pub(super) async fn read(Reader { api, node, time, .. }: Reader) -> Result<Part> {
    let (mut client, page_size) = (ListenerServiceClient::new(api), MAX_ROWS as i32);
    let (mut all, mut next) = (Vec::new(), Some(String::new()));
    while let Some(page_token) = next {
        let request = ListListenersRequest { page_size, page_token };
        let page = client.list_listeners(request).await?.into_inner();
        all.extend(page.listeners);
        next = Some(page.next_page_token).filter(|token| !token.is_empty());
    }
    all.sort_by_key(|it| it.state() != ListenerState::Degraded);
    let degraded = &all[..all.partition_point(|it| it.state() == ListenerState::Degraded)];
    let listeners = Vec::from_iter(all.iter().map(listener));

    let request = ListConnectionRequestsRequest { page_size, ..Default::default() };
    let requests = client.list_connection_requests(request).await?.into_inner().requests;
    let requests = Vec::from_iter(requests.iter().map(|it| waiting(it, time)));
    let cut = first_of(requests.len(), node.pending_request_count);

    let tiles = html! {
        (tile("Waiting requests", node.pending_request_count, None))
        (tile("Listeners", all.len() as u32, Some((degraded.len() as u32, "degraded"))))
    };
    let part = Part::new(tiles, move |view| {
        let body = match listeners.is_empty() {
            true => empty("None. `weftctl listener create` opens one."),
            false => paged(view, "listeners", &LISTENER_COLUMNS, &listeners),
        };
        html! {
            @if !requests.is_empty() {
                (section("requests", "Waiting requests", &cut, paged(view, "requests", &REQUEST_COLUMNS, &requests)))
            }
            (section("listeners", "Listeners", "", body))
        }
    });
    Ok(part.with_troubles(degraded.iter().map(|it| Trouble {
        time: None,
        what: "listener degraded",
        name: it.name.clone(),
        why: lost_bindings(it).collect::<Vec<_>>().join("; "),
        link: ("listeners", String::new()),
    })))
}

fn lost_bindings(listener: &Listener) -> impl Iterator<Item = String> {
    let lost = listener.bindings.iter().filter(|it| it.state() == BindingState::Lost);
    lost.map(|it| format!("{}: {}", word(it.transport()), it.detail))
}

fn listener(listener: &Listener) -> Row {
    let counters = listener.counters.unwrap_or_default();
    let tone = if listener.state() == ListenerState::Degraded { Tone::Bad } else { Tone::Good };
    let bound = listener.bindings.iter().filter(|it| it.state() == BindingState::Bound);
    let cells = [
        html! { b { (listener.name) } (source(listener.source(), &listener.overridden_fields)) },
        html! {
            (badge(tone, &word(listener.state())))
            @for lost in lost_bindings(listener) { span.note { (foreign(&lost)) } }
        },
        html! {
            span.mono { (listener.address) }
            @if let Some(it) = &listener.interface { span.note { "port " (it.port) " of " (it.name) } }
        },
        html! { (Vec::from_iter(bound.map(|it| word(it.transport()))).join(", ")) },
        html! {
            (word(listener.policy()))
            @if !listener.reject_reason.is_empty() {
                span.note { "“" (foreign(&listener.reject_reason)) "”" }
            }
        },
        html! { (number(counters.pending)) },
        html! { (number(counters.accepted)) },
        html! { (number(counters.rejected)) },
    ];
    Row::new(&listener.name, cells)
}

fn waiting(request: &ConnectionRequest, now: SystemTime) -> Row {
    let cells = [
        html! { span.mono { (request.id) } },
        html! {
            span.mono { (request.client_address) }
            @if request.client_id != 0 { span.note { "client id " (request.client_id) } }
        },
        html! { (request.listener) },
        html! { (word(request.transport())) " " span.mono { (request.port) } },
        ago(request.create_time, now),
        until(request.expire_time, now),
    ];
    Row::new(&request.id, cells)
}
