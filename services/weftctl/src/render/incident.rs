//! Incidents.

use weft_client::text::subject;
use weft_proto::v1::{
    GetIncidentResponse, GetMarkResponse, Incident, ListIncidentsResponse, Marking,
};

use super::{
    diagnosis::diagnosis,
    layout::{Table, fields, line, sections},
    value::{nonzero, time, word},
};

pub(crate) fn list(list: &ListIncidentsResponse) -> String {
    let row = |incident: &Incident| {
        let diagnosis = incident.diagnosis.clone().unwrap_or_default();
        let about = diagnosis.subject.as_ref().map(subject).filter(|it| !it.is_empty());
        [
            (">ID", incident.id.to_string()),
            ("START", time(incident.start_time)),
            ("END", end(incident)),
            ("DIAGNOSIS", diagnosis.id),
            ("SUBJECT", about.unwrap_or("the fabric".into())),
            (">JOBS", nonzero(incident.jobs.len() as u64)),
            ("MARKING", word::<Marking>(incident.marking)),
        ]
    };
    Table::from_iter(list.incidents.iter().map(row)).list("incidents", &list.next_page_token)
}

pub(crate) fn details(response: &GetIncidentResponse) -> String {
    let Some(incident) = &response.incident else { return String::new() };
    let head = fields([
        ("Incident", incident.id.to_string()),
        ("Start", time(incident.start_time)),
        ("End", end(incident)),
        ("Jobs", incident.jobs.join(", ")),
        ("Marking", word::<Marking>(incident.marking)),
    ]);
    sections([head, incident.diagnosis.as_ref().map(diagnosis).unwrap_or_default()])
}

pub(crate) fn mark(mark: &GetMarkResponse) -> String {
    if mark.reason.is_empty() { String::new() } else { line(&mark.reason) }
}

fn end(incident: &Incident) -> String {
    if incident.end_time.is_some() { time(incident.end_time) } else { "open".into() }
}
