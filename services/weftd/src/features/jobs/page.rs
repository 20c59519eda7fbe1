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
    Diagnosis, ExplainJobRequest, Job, JobState, ListJobsRequest,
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

/// A job without its queue pairs, of which it may have tens of thousands.
struct Explanation {
    job: Job,
    diagnosis: Diagnosis,
    stall_time: Option<Timestamp>,
}

type Explained = Result<Explanation, String>;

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
    let mut client =
        JobServiceClient::new(reader.api.clone()).max_decoding_message_size(usize::MAX);
    let call = timeout(EXPLAIN_TIMEOUT, client.explain_job(ExplainJobRequest { job: job.into() }));
    let answer = call.await.or(Err("its queue pairs could not be read in time"))?;
    let mut answer = answer.map_err(|status| status.message().to_owned())?.into_inner();
    let job = answer.reports.pop().and_then(|report| report.job).unwrap_or_default();
    Ok(Explanation {
        stall_time: stall_time(&job),
        job: Job { queue_pairs: Vec::new(), ..job },
        diagnosis: answer.diagnosis.unwrap_or_default(),
    })
}

fn is_in_trouble(job: &Job) -> bool {
    matches!(job.state(), JobState::Stalled | JobState::Failed)
}

fn trouble(job: &Job, explained: &Explained) -> Trouble {
    let explained = explained.as_ref().ok();
    Trouble {
        time: job.end_time.or(explained.and_then(|it| it.stall_time)).or(job.progress_time),
        what: if job.end_time.is_some() { "job failed" } else { "job stalled" },
        name: job.name.clone(),
        why: explained.map_or(&job.diagnosis_id, |it| &it.diagnosis.summary).clone(),
        link: ("job", job.id.clone()),
    }
}

/// When the first thing that still holds a job up began.
fn stall_time(job: &Job) -> Option<Timestamp> {
    let stalls =
        job.queue_pairs.iter().map(|qp| qp.stall.map_or(qp.error_time, |it| it.start_time));
    let failures = job.failures.iter().filter(|it| it.recover_time.is_none()).map(|it| it.time);
    let stops = job.processes.iter().map(|it| it.stop_time);
    stalls.chain(failures).chain(stops).flatten().min_by_key(|it| own_time(Some(*it)))
}

/// Explains the job that was chosen, or else the first that is in trouble.
async fn render(jobs: Arc<Jobs>, view: View) -> Markup {
    let Jobs { reader, listed, total, explained, blind_spots } = &*jobs;
    let asked = match view.get("job") {
        "" => None,
        job => Some(explain(reader, job).await),
    };
    let explained = asked.as_ref().or(explained.first());
    let chosen = explained.and_then(|it| it.as_ref().ok()).map(|it| &it.job);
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

fn details(Explanation { job, diagnosis: found, .. }: &Explanation, reader: &Reader) -> Markup {
    html! {
        h3 { (foreign(&job.name)) }
        (diagnosis(if is_fault(found) { Tone::Bad } else { Tone::Idle }, found, reader.time))
        p.dim.facts {
            "This node alone was asked. "
            code { "weftctl --nodes LIST job explain " (foreign(&job.name)) } " also asks its peers."
        }
    }
}
