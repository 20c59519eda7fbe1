//! The status page: the latest incidents, and the heat map.

use std::time::SystemTime;

use maud::{Markup, html};
use weft_base::{
    error::Result,
    page::{
        Part, Reader,
        widgets::{self, Tone, age, badge, empty, foreign, tile},
    },
    time::own_time,
};
use weft_client::text::subject;
use weft_proto::v1::{
    Incident, ListIncidentsRequest, Marking, incident_service_client::IncidentServiceClient,
};

use crate::{round::subject_of, watch::Shared};

const MAX_ROWS: usize = 20;

pub(crate) async fn read(reader: Reader, state: Shared) -> Result<Part> {
    let mut client = IncidentServiceClient::new(reader.api);
    let mut incidents = Vec::new();
    // The open ones come first, however old they are.
    for since in [Some(Default::default()), None] {
        let request =
            ListIncidentsRequest { page_size: MAX_ROWS as i32, since, ..Default::default() };
        let page = client.list_incidents(request).await?.into_inner().incidents;
        incidents.extend(page.into_iter().filter(|it| it.end_time.is_none() == since.is_some()));
    }
    let list = html! {
        @if incidents.is_empty() {
            (empty("There has been no incident."))
        } @else {
            div.card.table { table {
                thead { tr {
                    th.num { "Id" } th { "Fault" } th { "Subject" } th.num { "Began" } th.num { "Lasted" }
                    th.wide { "Jobs" } th { "Node" }
                } }
                tbody { @for it in incidents.iter().take(MAX_ROWS) { (row(it, reader.time)) } }
            } }
        }
    };
    let state = state.lock();
    let (listed, marks) = (state.round.listed as u32, state.policy.marks());
    let unseen = listed.saturating_sub(state.round.seen.len() as u32);
    let tiles = html! {
        (tile("Nodes", listed, Some((unseen, "not seen"))))
        (tile("Open incidents", state.tracker.open().count() as u32, None))
        (tile("Marked nodes", marks.len() as u32, None))
        (tile("Budget for marks", state.budget as u32, None))
    };
    let body = html! {
        (widgets::section("Incidents", "the open ones, then the latest", list))
        (state.heat_map.section(marks))
    };
    Ok(Part::new(tiles, body))
}

fn row(incident: &Incident, now: SystemTime) -> Markup {
    let (diagnosis, end) =
        (incident.diagnosis.clone().unwrap_or_default(), own_time(incident.end_time));
    let about = Some(subject(&subject_of(&diagnosis))).filter(|it| !it.is_empty());
    html! {
        tr {
            td.num { (incident.id) }
            td { (badge(if end.is_some() { Tone::Idle } else { Tone::Bad }, &diagnosis.id)) }
            td.text {
                b { (foreign(about.as_deref().unwrap_or("the fabric"))) }
                span.note { (foreign(&diagnosis.summary)) }
            }
            td.num { (age(incident.start_time, now)) " ago" }
            td.num { @match end { Some(end) => (age(incident.start_time, end)), None => "open" } }
            td.text.wide {
                @if let Some(first) = incident.jobs.first() { (foreign(first)) }
                @if incident.jobs.len() > 1 { " and " (incident.jobs.len() - 1) " more" }
            }
            td { @match incident.marking() {
                Marking::Unspecified => "",
                Marking::Pending => "not marked yet",
                Marking::Marked => "marked",
                Marking::Shared => "not marked: shared cause",
                Marking::OverBudget => "not marked: over budget",
                Marking::NotSeen => "not marked: not seen",
            } }
        }
    }
}
