//! The jobs' section of the status page: those in trouble first, and one of them explained.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use futures_util::future::join_all;
use maud::{Markup, html};
use pbjson_types::Timestamp;
use tokio::time::timeout;
use weft_base::{
    error::Result,
    page::{
        Part, Reader, View,
        table::{Column, MAX_ROWS, Row, page_of, table},
        verdict::{MAX_TROUBLES, Trouble, diagnosis},
        widgets::{Tone, advice, ago, badge, empty, first_of, foreign, section, tile, word},
    },
    text::brief,
    time::{duration_to_proto, own_time},
};
use weft_diagnosis::job::is_fault;
use weft_proto::v1::{
    ExplainJobRequest, ExplainJobResponse, Job, JobState, ListJobsRequest,
    job_service_client::JobServiceClient,
};

/// How long an ended job stays in the list.
const RECENT: Duration = Duration::from_secs(3600);
/// More than the live jobs and the default history.
const MAX_READ: usize = 10_000;
/// An explanation reads the device, which may be the thing that is stuck.
const EXPLAIN_TIMEOUT: Duration = Duration::from_secs(3);

const COLUMNS: [Column; 6] = [
    Column::Text("Job"),
    Column::Text("State"),
    Column::Text("Peers"),
    Column::Number("Queue pairs"),
    Column::Number("Last moved"),
    Column::Number("Started"),
];

type Explained = Result<ExplainJobResponse, String>;

struct Jobs {
    reader: Reader,
    /// Those in trouble come first.
    listed: Vec<Job>,
    total: u32,
    /// For the first of `listed`, if they are in trouble.
    explained: Vec<Explained>,
    blind_spots: Vec<String>,
}

pub(super) async fn read(reader: Reader) -> Result<Part> {
    let (mut listed, blind_spots) = list(&reader).await?;
    listed.sort_by_key(|job| {
        let end = own_time(job.end_time);
        Reverse((job.state() == JobState::Stalled, is_in_trouble(job), end.is_none(), end))
    });
    let live = listed.iter().filter(|job| job.end_time.is_none()).count() as u32;
    let stalled = listed.iter().filter(|job| job.state() == JobState::Stalled).count() as u32;
    let total = listed.len() as u32;
    listed.truncate(MAX_ROWS);
    listed.shrink_to_fit();

    let worst = listed.iter().take(MAX_TROUBLES).take_while(|job| is_in_trouble(job));
    let explained = join_all(worst.map(|job| explain(&reader, &job.id))).await;
    let troubles = Vec::from_iter(listed.iter().zip(&explained).map(|(job, it)| trouble(job, it)));
    let jobs = Arc::new(Jobs { reader, listed, total, explained, blind_spots });
    let tile = tile("Jobs", live, Some((stalled, "stalled")));
    Ok(Part::for_view(tile, move |view| render(jobs.clone(), view)).with_troubles(troubles))
}

/// The jobs, and the blind spots.
async fn list(reader: &Reader) -> Result<(Vec<Job>, Vec<String>)> {
    let (mut jobs, mut client) = (Vec::new(), JobServiceClient::new(reader.api.clone()));
    let since = Some(duration_to_proto(RECENT));
    let mut request = ListJobsRequest { page_size: MAX_ROWS as i32, since, ..Default::default() };
    loop {
        let page = client.list_jobs(request.clone()).await?.into_inner();
        jobs.extend(page.jobs);
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() || jobs.len() >= MAX_READ {
            return Ok((jobs, page.blind_spots));
        }
    }
}

async fn explain(reader: &Reader, job: &str) -> Explained {
    let mut client = JobServiceClient::new(reader.api.clone());
    let call = timeout(EXPLAIN_TIMEOUT, client.explain_job(ExplainJobRequest { job: job.into() }));
    let answer = call.await.or(Err("its queue pairs could not be read in time"))?;
    answer.map(|it| it.into_inner()).map_err(|status| status.message().into())
}

fn is_in_trouble(job: &Job) -> bool {
    matches!(job.state(), JobState::Stalled | JobState::Failed)
}

fn job_of(explained: &ExplainJobResponse) -> Option<&Job> {
    explained.reports.first()?.job.as_ref()
}

fn trouble(job: &Job, explained: &Explained) -> Trouble {
    let whole = explained.as_ref().ok().and_then(job_of).unwrap_or(job);
    let diagnosis = explained.as_ref().ok().and_then(|it| it.diagnosis.as_ref());
    Trouble {
        time: job.end_time.or_else(|| stall_time(whole)),
        what: if job.end_time.is_some() { "job failed" } else { "job stalled" },
        name: job.name.clone(),
        why: diagnosis.map_or(&job.diagnosis_id, |it| &it.summary).clone(),
        link: ("job", job.id.clone()),
    }
}

/// When the first thing that still holds a job up began.
fn stall_time(job: &Job) -> Option<Timestamp> {
    let stalls =
        job.queue_pairs.iter().map(|qp| qp.stall.map_or(qp.error_time, |it| it.start_time));
    let failures = job.failures.iter().filter(|it| it.recover_time.is_none()).map(|it| it.time);
    let stops = job.processes.iter().map(|it| it.stop_time);
    let first = stalls.chain(failures).chain(stops).flatten().min_by_key(|it| own_time(Some(*it)));
    first.or(job.progress_time)
}

/// Explains the job that was chosen, or else the first that is in trouble.
async fn render(jobs: Arc<Jobs>, view: View) -> Markup {
    let Jobs { reader, listed, total, explained, blind_spots } = &*jobs;
    let asked = match view.get("job") {
        "" => None,
        job => Some(explain(reader, job).await),
    };
    let explained = asked.as_ref().or(explained.first());
    let chosen = explained.and_then(|it| job_of(it.as_ref().ok()?));
    let (shown, pages) = page_of(&view, "jobs", listed);
    // The chosen row stays, whatever has pushed it off this page.
    let kept = chosen.filter(|it| {
        asked.is_some() && !it.id.is_empty() && shown.iter().all(|job| job.id != it.id)
    });
    let rows = Vec::from_iter(shown.iter().chain(kept).map(|job| row(job, &view, reader)));
    let body = html! {
        div.split {
            div {
                @if rows.is_empty() {
                    (empty("No other program has been seen to use RDMA."))
                } @else {
                    (table(&COLUMNS, &rows, chosen.map(|it| it.id.as_str()))) (pages)
                }
                @if !reader.node.ports.is_empty() || !reader.node.unopened_ports.is_empty() {
                    @for spot in blind_spots { p.note { (advice(spot)) } }
                }
            }
            @match explained {
                Some(Ok(explained)) => article.card #job { (details(explained, reader)) },
                Some(Err(why)) => article.card #job { p.dim { (foreign(why)) } },
                None => {}
            }
        }
    };
    let note = format!("live, or ended in the last {}", brief(RECENT));
    let cut = first_of(listed.len(), *total);
    section("jobs", "Jobs", if cut.is_empty() { &note } else { &cut }, body)
}

fn row(job: &Job, view: &View, reader: &Reader) -> Row {
    let tone = match job.state() {
        JobState::Running => Tone::Good,
        JobState::Stalled | JobState::Failed => Tone::Bad,
        _ => Tone::Idle,
    };
    let cells = [
        html! {
            a href=(view.link("job", &job.id)) { b { (foreign(&job.name)) } }
            span.note { (foreign(&job.command)) @if !job.user.is_empty() { " · " (foreign(&job.user)) } }
        },
        html! {
            (badge(tone, &word(job.state())))
            @if is_in_trouble(job) { span.note { (job.diagnosis_id) } }
        },
        html! {
            @if let Some(first) = job.peers.first() { span.mono { (foreign(first)) } }
            @if job.peers.len() > 1 { " and others" }
        },
        html! { (job.open_queue_pairs) },
        ago(job.progress_time, reader.time),
        ago(job.start_time, reader.time),
    ];
    Row::new(&job.id, cells)
}

fn details(explained: &ExplainJobResponse, reader: &Reader) -> Markup {
    let (Some(job), Some(found)) = (job_of(explained), &explained.diagnosis) else {
        return html! {};
    };
    html! {
        h3 { (foreign(&job.name)) }
        (diagnosis(if is_fault(found) { Tone::Bad } else { Tone::Idle }, found, reader.time))
        p.dim.facts {
            "This node alone was asked. "
            code { "weftctl --nodes LIST job explain " (foreign(&job.name)) } " also asks its peers."
        }
    }
}
