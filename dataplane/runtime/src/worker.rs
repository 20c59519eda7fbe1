//! The thread that owns every listener, connection and peer.
//!
//! A polling worker never calls `sched_yield`. Beside a job that spins on the same core, each such
//! call would cost it a time slice.

use std::{
    cell::RefCell,
    io,
    ops::RangeInclusive,
    os::fd::{AsFd, OwnedFd},
    pin::{Pin, pin},
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Wake, Waker},
    thread,
    time::{Duration, Instant},
};

use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::{mpsc, oneshot},
    task::{self, LocalSet},
};

use crate::{Authentication, Error, Node, engine::Engine, sa::Sa};

/// How long to keep polling after activity: longer than a round trip within a cluster, so that a
/// reply finds the worker awake.
const SPIN_AFTER_ACTIVITY: Duration = Duration::from_micros(200);
/// Each yield to tokio's timers and descriptors costs a system call, so a busy worker yields only
/// this often.
const RUNTIME_INTERVAL: Duration = Duration::from_micros(100);
/// Limit (Threads and lookups): Calls queued for the worker thread.
/// Past it: Further calls wait.
const JOB_QUEUE: usize = 1024;
const KEEPALIVE: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_hours(24);

/// What a worker does when it has no work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PollMode {
    /// Polls for a moment after activity, then sleeps.
    #[default]
    Adaptive,
    /// Sleeps at once: the least CPU.
    Sleep,
    /// Never sleeps: the least latency, for a whole core.
    Spin,
}

/// A worker's settings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WorkerConfig {
    /// The first part of every [`Id`](crate::Id). Give each worker, and each start, its own, and
    /// ids never repeat.
    pub run: u32,
    /// What to do when there is no work.
    pub poll: PollMode,
    /// The most connections that have not ended: 65,536 by default.
    pub max_connections: usize,
    /// How many bytes of unread messages one connection may borrow from the budget: 64 MiB by
    /// default. It always has 256 KiB of its own.
    pub receive_buffer: u64,
    /// How many all connections together may borrow: 256 MiB by default.
    pub receive_budget: u64,
    /// Where connections on InfiniBand get their paths. Without it, rdma_cm asks for each one.
    pub sa: Option<Sa>,
    /// The cluster keys that authenticate its connections: none by default.
    pub authentication: Authentication,
    /// A connection whose peer has been silent for this long ends: 30 s by default, and from 100 ms
    /// to a day. An idle peer is sent a PING after a third of that. A raw peer is probed by the
    /// transport instead, which may take far longer while data is in flight.
    pub keepalive: Option<Duration>,
    /// How many bytes all regions together may have: 1 GiB by default.
    pub region_memory: u64,
}

impl Default for WorkerConfig {
    fn default() -> Self {
        Self {
            run: 1,
            poll: PollMode::default(),
            max_connections: 65_536,
            receive_buffer: 64 << 20,
            receive_budget: 256 << 20,
            sa: None,
            authentication: Authentication::default(),
            keepalive: Some(Duration::from_secs(30)),
            region_memory: 1 << 30,
        }
    }
}

type Job = Box<dyn FnOnce(Node) + Send>;

/// A thread that owns listeners and connections. It stops, without draining, when the last clone of
/// this handle is dropped.
#[derive(Clone, Debug)]
pub struct Worker {
    jobs: mpsc::Sender<Job>,
}

impl Worker {
    /// Starts the thread. It opens no device until a listener or a connection needs one.
    pub fn start(config: WorkerConfig) -> Result<Self, Error> {
        if config.keepalive.is_some_and(|timeout| !KEEPALIVE.contains(&timeout)) {
            return Err(Error::invalid("keepalive", "must be from 100 ms to a day"));
        }
        let (jobs, queue) = mpsc::channel(JOB_QUEUE);
        let (report, started) = std::sync::mpsc::sync_channel(1);
        thread::Builder::new().name("weft-worker".into()).spawn(move || {
            let parts = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .and_then(|runtime| Ok((runtime, Engine::new(&config)?)));
            match parts {
                Ok((runtime, engine)) => {
                    let _ = report.send(Ok(()));
                    // After a failure the handles find the queue closed, and report that.
                    let _ = runtime.block_on(serve(engine, config.poll, queue));
                }
                Err(error) => drop(report.send(Err(error))),
            }
        })?;
        started.recv().map_err(|_| Error::Stopped)??;
        Ok(Self { jobs })
    }

    /// Runs `job` on the worker, and waits for its result. Dropping this future cancels the job.
    ///
    /// The job shares the thread with all of the worker's traffic, so it must not block.
    pub async fn run<F, T>(&self, job: impl FnOnce(Node) -> F + Send + 'static) -> Result<T, Error>
    where
        F: Future<Output = T> + 'static,
        T: Send + 'static,
    {
        let (mut reply, result) = oneshot::channel();
        let start = move |node| {
            task::spawn_local(async move {
                tokio::select! {
                    biased;
                    () = reply.closed() => {}
                    value = async { job(node).await } => drop(reply.send(value)),
                }
            });
        };
        self.jobs.send(Box::new(start)).await.map_err(|_| Error::Stopped)?;
        result
            .await
            .map_err(|_| if self.jobs.is_closed() { Error::Stopped } else { Error::Panicked })
    }
}

async fn serve(engine: Engine, mode: PollMode, mut jobs: mpsc::Receiver<Job>) -> io::Result<()> {
    let engine = Rc::new(RefCell::new(engine));
    let local = LocalSet::new();
    let tasks = local.run_until(async {
        while let Some(job) = jobs.recv().await {
            job(Node::new(engine.clone()));
        }
    });
    drive(&engine, mode, pin!(tasks)).await
}

/// Alternates between the engine and the jobs' `tasks` until the last handle is dropped. When idle,
/// it sleeps on the engine's descriptor and its next deadline.
async fn drive(
    engine: &RefCell<Engine>,
    mode: PollMode,
    mut tasks: Pin<&mut impl Future<Output = ()>>,
) -> io::Result<()> {
    // A worker that never sleeps does not register the descriptor, which saves a wake-up for every
    // packet.
    let readiness = (mode != PollMode::Spin).then(|| watch(&engine.borrow())).transpose()?;
    let scheduler = engine.borrow().scheduler.clone();
    let woken = Arc::new(Woken(AtomicBool::new(true)));
    let waker = Waker::from(woken.clone());
    let (mut last_active, mut last_yield) = (Instant::now(), Instant::now());
    loop {
        let now = Instant::now();
        let active = engine.borrow_mut().turn(now, || woken.0.load(Ordering::Relaxed))?;
        if active {
            last_active = now;
        }
        if woken.take() && tasks.as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {
            return Ok(());
        }
        let keep_polling = match mode {
            PollMode::Adaptive => now - last_active < SPIN_AFTER_ACTIVITY,
            PollMode::Sleep => active,
            PollMode::Spin => true,
        };
        let may_sleep = !keep_polling && engine.borrow_mut().prepare_to_sleep(now);
        let Some(readiness) = readiness.as_ref().filter(|_| may_sleep) else {
            if now - last_yield > RUNTIME_INTERVAL {
                task::yield_now().await;
                last_yield = Instant::now();
            }
            continue;
        };
        let deadline = engine.borrow().poll_timeout();
        tokio::select! {
            () = tasks.as_mut() => return Ok(()),
            ready = readiness.readable() => ready?.clear_ready(),
            () = scheduler.woken() => {}
            () = tokio::time::sleep_until(deadline.unwrap_or(now).into()), if deadline.is_some() => {}
        }
        // The tasks now hold the runtime's waker, and must be given this one again.
        waker.wake_by_ref();
    }
}

/// Whether any task has something to do.
struct Woken(AtomicBool);

impl Woken {
    fn take(&self) -> bool {
        self.0.load(Ordering::Relaxed) && self.0.swap(false, Ordering::Acquire)
    }
}

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.store(true, Ordering::Release);
    }
}

fn watch(engine: &Engine) -> io::Result<AsyncFd<OwnedFd>> {
    #[allow(deprecated, reason = "it is unsound only for a descriptor that it does not own")]
    AsyncFd::with_interest(engine.as_fd().try_clone_to_owned()?, Interest::READABLE)
}
