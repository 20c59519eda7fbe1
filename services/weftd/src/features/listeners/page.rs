//! The listeners' section of the status page.

use maud::{Markup, html};
use weft_base::{
    error::Result,
    page::{
        MAX_ROWS, Part, Reader,
        widgets::{Tone, badge, empty, first_of, foreign, number, section, source, tile, word},
    },
};
use weft_proto::v1::{
    BindingState, ListListenersRequest, Listener, ListenerState,
    listener_service_client::ListenerServiceClient,
};

pub(super) async fn read(reader: Reader) -> Result<Part> {
    let request = ListListenersRequest { page_size: MAX_ROWS, ..Default::default() };
    let page = ListenerServiceClient::new(reader.api).list_listeners(request).await?.into_inner();
    let degraded = page.listeners.iter().filter(|it| it.state() == ListenerState::Degraded).count();
    let total = reader.node.listener_count;
    Ok(Part::new(
        tile("Listeners", total, Some((degraded as u32, "degraded"))),
        listeners(&page.listeners, total),
    ))
}

fn listeners(shown: &[Listener], total: u32) -> Markup {
    if shown.is_empty() {
        return section("Listeners", "", empty("None. `weftctl listener create` opens one."));
    }
    let body = html! {
        div.card.table { table {
            thead { tr {
                th { "Name" } th { "State" } th.wide { "Address" } th.wide { "Bound on" } th { "Policy" }
                th.num.wide { "Waiting" } th.num.wide { "Accepted" } th.num.wide { "Rejected" }
            } }
            tbody { @for it in shown { (listener(it)) } }
        } }
    };
    section("Listeners", &first_of(shown.len(), total), body)
}

fn listener(listener: &Listener) -> Markup {
    let counters = listener.counters.unwrap_or_default();
    let tone = if listener.state() == ListenerState::Degraded { Tone::Bad } else { Tone::Good };
    let with = |state| listener.bindings.iter().filter(move |binding| binding.state() == state);
    let bound: Vec<_> =
        with(BindingState::Bound).map(|binding| word(binding.transport())).collect();
    html! {
        tr {
            td { b { (listener.name) } (source(listener.source(), &listener.overridden_fields)) span.note.narrow.mono { (listener.address) } }
            td.text {
                (badge(tone, &word(listener.state())))
                @for lost in with(BindingState::Lost) {
                    span.note { (word(lost.transport())) ": " (foreign(&lost.detail)) }
                }
            }
            td.mono.wide {
                (listener.address)
                @if let Some(it) = &listener.interface { span.note { "port " (it.port) " of " (it.name) } }
            }
            td.wide { (bound.join(", ")) }
            td.text {
                (word(listener.policy()))
                @if !listener.reject_reason.is_empty() {
                    span.note { "“" (foreign(&listener.reject_reason)) "”" }
                }
            }
            td.num.wide { (number(counters.pending)) }
            td.num.wide { (number(counters.accepted)) }
            td.num.wide { (number(counters.rejected)) }
        }
    }
}
