//! The status page: the cluster's verdict, the incidents, and the heat map.

use std::{sync::Arc, time::SystemTime};

use maud::{Markup, html};
use weft_base::{
    error::Result,
    page::{
        Part, Reader, View,
        table::{Column, PAGE_ROWS, Row, older, table},
        verdict::{Verdict, diagnosis, reason},
        widgets::{Tone, age, ago, badge, empty, foreign, number, section, tile},
    },
    text::counted,
    time::own_time,
};
use weft_client::text::subject;
use weft_proto::v1::{
    Diagnosis, GetIncidentRequest, Incident, ListIncidentsRequest, ListIncidentsResponse, Marking,
    incident_service_client::IncidentServiceClient,
};

use crate::{
    round::subject_of,
    watch::{Shared, State},
};

/// The open incidents that the verdict spells out.
const MAX_REASONS: usize = 5;
const COLUMNS: [Column; 5] = [
    Column::Short("Id"),
    Column::Short("Fault"),
    Column::Text("Subject"),
    Column::Number("Began"),
    Column::Number("Lasted"),
];

pub(crate) async fn read(reader: Reader, state: Shared) -> Result<Part> {
    let request = ListIncidentsRequest { since: Some(Default::default()), ..Default::default() };
    let mut open = list(&reader, request).await?.incidents;
    open.retain(|it| it.end_time.is_none());

    let state = state.lock();
    let (listed, marks) = (state.round.listed as u32, state.policy.marks());
    let unseen = listed.saturating_sub(state.round.seen.len() as u32);
    let tiles = html! {
        (tile("Nodes", listed, Some((unseen, "not seen"))))
        (tile("Open incidents", state.tracker.open().count() as u32, None))
        (tile("Marked nodes", marks.len() as u32, None))
        (tile("Budget for marks", state.budget as u32, None))
    };
    let verdict = verdict(&state, &open);
    let shared = Arc::new((reader, open, state.heat_map.section(marks)));
    let part = Part::for_view(tiles, move |view| {
        let shared = shared.clone();
        async move {
            let (reader, open, heat_map) = &*shared;
            let incidents = incidents(reader, open, &view).await;
            html! { (incidents) (heat_map) }
        }
    });
    Ok(part.with_verdict(verdict))
}

async fn list(reader: &Reader, request: ListIncidentsRequest) -> Result<ListIncidentsResponse> {
    let request = ListIncidentsRequest { page_size: PAGE_ROWS as i32, ..request };
    // A split names every node.
    let mut client =
        IncidentServiceClient::new(reader.api.clone()).max_decoding_message_size(usize::MAX);
    Ok(client.list_incidents(request).await?.into_inner())
}

fn verdict(state: &State, open: &[Incident]) -> Verdict {
    let (listed, seen) = (state.round.listed as u64, state.round.seen.len() as u64);
    let (tone, title) = match state.tracker.open().count() as u64 {
        1 => (Tone::Bad, "1 incident is open".into()),
        count @ 2.. => (Tone::Bad, format!("{} incidents are open", number(count))),
        0 if listed == 0 => (Tone::Idle, "No node has been asked yet".into()),
        0 if !state.round.sightings.is_empty() => {
            (Tone::Warn, "A fault has been seen, and is not yet an incident".into())
        }
        0 if seen < listed => (Tone::Warn, format!("Only {seen} of {listed} nodes gave results")),
        0 => (Tone::Good, format!("No fault is seen on {}", counted(listed, "node"))),
    };
    let body = html! {
        @for incident in open.iter().take(MAX_REASONS) {
            @if let Some(found) = &incident.diagnosis {
                @let heading = html! {
                    b { (about(found)) }
                    @if incident.marking() == Marking::Marked { " " (badge(Tone::Bad, "marked")) }
                };
                (reason(Tone::Bad, &found.id, heading, &found.summary, &found.next_step))
            }
        }
    };
    Verdict::new(tone, title, body)
}

/// The open ones come first, however old they are. The chosen one, or else the first, is shown in full.
async fn incidents(reader: &Reader, open: &[Incident], view: &View) -> Markup {
    let page_token = view.get("incidents").to_owned();
    let mut shown = if page_token.is_empty() { open.to_vec() } else { Vec::new() };
    let page = list(reader, ListIncidentsRequest { page_token, ..Default::default() }).await;
    let chosen = match view.get("incident") {
        "" => None,
        id => Some(get(reader, id).await),
    };
    let listed = page.iter().flat_map(|page| &page.incidents);
    for incident in listed.chain(chosen.iter().flatten()) {
        if shown.iter().all(|it| it.id != incident.id) {
            shown.push(incident.clone());
        }
    }
    let chosen = chosen.or_else(|| shown.first().cloned().map(Ok));
    let chosen_id = chosen.iter().flatten().next().map(|it| it.id.to_string());
    let rows = Vec::from_iter(shown.iter().map(|it| row(it, view, reader.time)));
    let next_page_token = page.as_ref().map_or("", |it| &it.next_page_token);
    let body = html! {
        div.split {
            div {
                @match &page {
                    Err(why) => p.card.empty { (foreign(&why.to_string())) },
                    Ok(_) if rows.is_empty() => (empty("There has been no incident.")),
                    Ok(_) => (table(&COLUMNS, &rows, chosen_id.as_deref())),
                }
                (older(&view.with("incident", ""), "incidents", next_page_token))
            }
            @match &chosen {
                Some(Ok(incident)) => article.card #incident { (details(incident, reader.time)) },
                Some(Err(why)) => article.card #incident { p.dim { (foreign(why)) } },
                None => {}
            }
        }
    };
    section("incidents", "Incidents", "the open ones, then the latest", body)
}

async fn get(reader: &Reader, id: &str) -> Result<Incident, String> {
    let id = id.parse().map_err(|_| format!("That is not an incident's number: “{id}”."))?;
    let mut client = IncidentServiceClient::new(reader.api.clone());
    let found = client.get_incident(GetIncidentRequest { id }).await;
    Ok(found.map_err(|it| it.message().to_owned())?.into_inner().incident.unwrap_or_default())
}

fn about(diagnosis: &Diagnosis) -> String {
    let about = subject(&subject_of(diagnosis));
    if about.is_empty() { "the fabric".into() } else { foreign(&about) }
}

fn tone(incident: &Incident) -> Tone {
    if incident.end_time.is_some() { Tone::Idle } else { Tone::Bad }
}

fn row(incident: &Incident, view: &View, now: SystemTime) -> Row {
    let (found, id) = (incident.diagnosis.clone().unwrap_or_default(), incident.id.to_string());
    let marking = match incident.marking() {
        Marking::Unspecified => "",
        Marking::Pending => "not marked yet",
        Marking::Marked => "marked",
        Marking::Shared => "not marked: shared cause",
        Marking::OverBudget => "not marked: over budget",
        Marking::NotSeen => "not marked: not seen",
    };
    let cells = [
        html! { a.mono href=(view.link("incident", &id)) { (id) } },
        badge(tone(incident), &found.id),
        html! { b { (about(&found)) } @if !marking.is_empty() { span.note { (marking) } } },
        ago(incident.start_time, now),
        html! { @match own_time(incident.end_time) { Some(end) => (age(incident.start_time, end)), None => "still open" } },
    ];
    Row::new(id, cells)
}

fn details(incident: &Incident, now: SystemTime) -> Markup {
    html! {
        h3 { "Incident " (incident.id) }
        @if let Some(found) = &incident.diagnosis { (diagnosis(tone(incident), found, now)) }
        @if !incident.jobs.is_empty() { p.dim.facts { "Jobs: " (foreign(&incident.jobs.join(", "))) } }
    }
}
