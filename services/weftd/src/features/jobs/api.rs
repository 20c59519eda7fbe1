//! JobService.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashSet},
    fmt,
    str::FromStr,
    sync::atomic::Ordering,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use tokio::{sync::oneshot, time::timeout};
use weft_base::{
    calls,
    error::{Result, failure, invalid, required},
    grpc::pagination::Page,
    time::{duration_from_proto, own_time, timestamp},
};
use weft_host::{filter, interfaces, owner::Processes};
use weft_proto::v1::*;

use super::{
    JobReason, Jobs,
    poller::Refresh,
    table::{Position, position},
    tracker::MAX_QUEUE_PAIRS,
};

/// Limit (Jobs): Time that a call waits for new readings.
/// Past it: The last readings are used.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(5);
/// Limit (Jobs): Queue pairs that are read again for one call.
/// Past it: The last readings are used.
const MAX_REFRESHED: usize = 256;
/// Limit (Jobs): Ended jobs in the answer of `FindPeerJobs`.
/// Past it: The latest are given.
const MAX_ENDED_PEERS: usize = 256;
const MAX_NAME_BYTES: usize = 1024;
const MAX_AGE: Duration = Duration::from_secs(100 * 365 * 86_400);

calls! {
    impl job_service_server::{JobService, JobServiceServer} for Jobs;

    list_jobs(ListJobsRequest) -> ListJobsResponse: View;
    get_job(GetJobRequest) -> GetJobResponse: View;
    explain_job(ExplainJobRequest) -> ExplainJobResponse: View;
    find_peer_jobs(FindPeerJobsRequest) -> FindPeerJobsResponse: View;
}

impl Jobs {
    async fn list_jobs(&self, request: ListJobsRequest) -> Result<ListJobsResponse> {
        let ListJobsRequest { ended, since, user, .. } = &request;
        let scope = ("jobs", ended, since.map(|it| (it.seconds, it.nanos)), user);
        let page = Page::<Token>::new(request.page_size, &request.page_token, scope)?;
        let before = page.after.as_ref().map_or((i64::MAX, String::new()), |it| it.0.clone());
        let ended_since = ago("since", *since)?.or(ended.then_some(UNIX_EPOCH));
        let mut jobs: Vec<_> = self.tracker.lock().summaries().collect();
        let held: HashSet<_> = jobs.iter().map(|job| job.id.clone()).collect();
        jobs.retain(|job| {
            let is_recent = |end| ended_since.is_some_and(|since| end >= since);
            position(job) < before
                && own_time(job.end_time).is_none_or(is_recent)
                && (user.is_empty()
                    || job.user == *user
                    || job.uid.is_some_and(|it| it.to_string() == *user))
        });
        if let Some(since) = ended_since {
            let stored = self.table.list(&before, since, user, page.limit() + held.len()).await?;
            jobs.extend(stored.into_iter().filter(|job| !held.contains(&job.id)));
        }
        jobs.sort_by_cached_key(|job| Reverse(position(job)));
        let next_page_token = page.finish(&mut jobs, |job| Token(position(job)));
        Ok(ListJobsResponse { jobs, next_page_token, blind_spots: self.blind_spots().0 })
    }

    async fn get_job(&self, request: GetJobRequest) -> Result<GetJobResponse> {
        let (name, pid) = parse(request.job)?;
        Ok(GetJobResponse {
            job: Some(self.find(&name, pid).await?.ok_or_else(|| not_found(&name))?),
        })
    }

    async fn explain_job(&self, request: ExplainJobRequest) -> Result<ExplainJobResponse> {
        let (name, pid) = parse(request.job)?;
        let open = self.tracker.lock().open_of(&name, pid);
        self.refresh(open).await;
        let mut job = self.find(&name, pid).await?;
        if job.as_ref().is_none_or(|job| job.end_time.is_some()) {
            job = self.or_running(job, &name, pid).await;
        }
        let reports =
            vec![JobReport { job: Some(job.ok_or_else(|| not_found(&name))?), ..self.report() }];
        Ok(ExplainJobResponse {
            diagnosis: Some(weft_diagnosis::job::explain(&reports, &[])),
            reports,
        })
    }

    async fn find_peer_jobs(&self, request: FindPeerJobsRequest) -> Result<FindPeerJobsResponse> {
        if request.queue_pairs.len() > MAX_QUEUE_PAIRS {
            return Err(invalid("queue_pairs", format_args!("must be at most {MAX_QUEUE_PAIRS}")));
        }
        let from = ago("since", request.since)?.unwrap_or(UNIX_EPOCH);
        let until = ago("until", request.until)?;
        let ends: HashSet<_> =
            request.queue_pairs.iter().map(|it| (it.peer_number, it.number)).collect();
        let is_wanted = |qp: &JobQueuePair| {
            ends.contains(&(qp.number, qp.peer_number))
                && own_time(qp.close_time).is_none_or(|closed| closed >= from)
                && until.is_none_or(|until| own_time(qp.create_time) <= Some(until))
        };
        let known = self.tracker.lock().having(is_wanted);
        let open =
            known.into_iter().flat_map(|job| job.queue_pairs).filter(|qp| qp.close_time.is_none());
        self.refresh(open.map(|qp| (qp.port, qp.number)).collect()).await;

        let mut peer_jobs = self.tracker.lock().having(is_wanted);
        let numbers: BTreeSet<_> = ends.iter().map(|&(number, _)| number).collect();
        let times = (from, until.unwrap_or_else(SystemTime::now));
        for mut job in self.table.having(&numbers, times, MAX_ENDED_PEERS).await? {
            job.queue_pairs.retain(is_wanted);
            if !job.queue_pairs.is_empty() && peer_jobs.iter().all(|held| held.id != job.id) {
                peer_jobs.push(job);
            }
        }
        Ok(FindPeerJobsResponse { report: Some(JobReport { peer_jobs, ..self.report() }) })
    }

    async fn find(&self, name: &str, pid: Option<u32>) -> Result<Option<Job>> {
        let held = self.tracker.lock().find(name, pid);
        Ok(if held.is_some() { held } else { self.table.find(name, pid).await? })
    }

    /// A job that has opened no device, if one runs under the name. A pid can have been used again
    /// since `ended`, while a Slurm job or a pod only goes on without RDMA.
    async fn or_running(&self, ended: Option<Job>, name: &str, pid: Option<u32>) -> Option<Job> {
        if ended.is_some() && pid.is_none() || !name.contains(':') {
            return ended;
        }
        let (files, wanted) = (Processes::default(), name.to_owned());
        let look = move || pid.map_or_else(|| files.find(&wanted), |pid| files.of_thread(pid));
        let Some(process) = self.lookups.run(look).await.flatten() else { return ended };
        let is_it =
            |it: &JobProcess| (it.pid, it.start_ticks) == (process.pid, process.start_ticks);
        if ended.as_ref().is_some_and(|job| job.processes.iter().any(is_it)) {
            return ended;
        }
        // It may be a thread of a job, or a launcher whose children use RDMA.
        let whole = self.tracker.lock().find(&process.job, Some(process.pid));
        // A clock tick is a hundredth of a second.
        let started = Duration::from_secs(process.start_ticks / 100);
        let age = weft_host::process::uptime().unwrap_or_default().saturating_sub(started);
        let weft_host::owner::Process { pid, start_ticks, command, uid, memlock_limit, .. } =
            process;
        let own = JobProcess {
            pid,
            start_ticks,
            command: command.clone(),
            memlock_limit,
            ..Default::default()
        };
        Some(whole.filter(|job| job.end_time.is_none()).unwrap_or(Job {
            name: name.into(),
            state: JobState::Running.into(),
            user: uid.to_string(),
            uid: Some(uid),
            command,
            processes: vec![own],
            start_time: SystemTime::now().checked_sub(age).map(timestamp),
            ..Job::default()
        }))
    }

    async fn refresh(&self, mut queue_pairs: Vec<(String, u32)>) {
        queue_pairs.truncate(MAX_REFRESHED);
        let (done, finished) = oneshot::channel();
        if self.refreshes.try_send(Refresh { queue_pairs, done }).is_ok() {
            let _ = timeout(REFRESH_TIMEOUT, finished).await;
        }
    }

    fn report(&self) -> JobReport {
        let (blind_spots, incomplete) = self.blind_spots();
        let addresses = interfaces::addresses().map(|(_, network)| network.addr());
        JobReport {
            node: self.node.to_string(),
            addresses: addresses.filter(|it| !it.is_loopback()).map(|it| it.to_string()).collect(),
            blind_spots,
            incomplete,
            unread_queue_pairs: self.unread.load(Ordering::Relaxed),
            uncounted_ports: self.tracker.lock().uncounted_ports(),
            time: Some(timestamp(SystemTime::now())),
            ..JobReport::default()
        }
    }

    /// What cannot be seen, and whether that can hide a whole job or its stall.
    fn blind_spots(&self) -> (Vec<String>, bool) {
        let mut spots = self.problems();
        if !self.sees_host {
            spots.push("weftd has a PID namespace of its own, so it sees no job outside that. Its pod needs hostPID".into());
        }
        if self.tracker.lock().has_overflowed(SystemTime::now()) {
            spots.push("the node has more jobs or queue pairs than weftd follows".into());
        }
        if !filter::ignored().is_empty() {
            spots.push("jobs are not followed on the ports that ports.ignore names".into());
        }
        let is_blind = !spots.is_empty();
        (spots.into_iter().chain(self.tracer.gaps()).collect(), is_blind)
    }
}

/// The name, and its pid if it is `pid:N`.
fn parse(job: String) -> Result<(String, Option<u32>)> {
    let name = required("job", job)?;
    let pid = name.strip_prefix("pid:").map(|it| it.parse().ok());
    let is_name = match name.split_once(':') {
        Some(("pid", _)) => pid.flatten().is_some(),
        Some((kind, rest)) => {
            ["slurm", "pod", "unit", "kernel"].contains(&kind) && !rest.is_empty()
        }
        None => name.len() == 12 && name.bytes().all(|it| it.is_ascii_hexdigit()),
    };
    if !is_name || name.len() > MAX_NAME_BYTES {
        let forms =
            "must be a job's id, pid:N, slurm:ID, pod:NAMESPACE/NAME, unit:NAME or kernel:MODULE";
        return Err(invalid("job", forms));
    }
    Ok((name, pid.flatten()))
}

fn not_found(name: &str) -> weft_base::error::ApiError {
    failure(JobReason::NotFound, format!("{name} is not running, and is not in the history"), &[])
}

fn ago(field: &str, age: Option<pbjson_types::Duration>) -> Result<Option<SystemTime>> {
    let age =
        age.map(|age| duration_from_proto(field, age, Duration::ZERO..=MAX_AGE)).transpose()?;
    Ok(age.map(|age| SystemTime::now().checked_sub(age).unwrap_or(UNIX_EPOCH)))
}

struct Token(Position);

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.0.0, self.0.1)
    }
}

impl FromStr for Token {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (start, id) = text.split_once(' ').ok_or(())?;
        Ok(Self((start.parse().map_err(drop)?, id.into())))
    }
}
