use std::{
    fmt,
    sync::{Arc, Mutex},
    time::Instant,
};

use tokio::sync::{Notify, mpsc, oneshot};
use weft_protocol::sa::{Completion, Counters, Engine, Gid, Lid, Outcome, Settings};

use super::{
    link::{Arrival, Attachment, Link},
    lock,
};
use crate::{Histogram, PortName};

/// Room for a reply to every credit. Beyond it, the link's thread waits.
pub(super) const ARRIVALS: usize = 1024;

/// Where a query's end is delivered.
pub(super) type Caller = oneshot::Sender<Completion<()>>;

/// A handle to one port's engine.
#[derive(Clone)]
pub struct Port(pub(super) Arc<Shared>);

/// Callers put their queries straight into the engine's bounded queue, so no second queue stands
/// before it and a status is always exact. `state` is never locked during I/O.
pub(super) struct Shared {
    name: PortName,
    simulated: bool,
    state: Mutex<State>,
    pub link: Mutex<Option<Box<dyn Link>>>,
    arrivals: mpsc::Sender<Arrival>,
    /// Tells the driver that there may be something to send.
    pub wake: Notify,
    doubt: Arc<Notify>,
}

pub(super) struct State {
    pub engine: Engine<Caller>,
    pub attachment: Attachment,
    pub problem: Option<String>,
    stopped: bool,
    queue_time: Histogram,
    flight_time: Histogram,
}

/// A port at one instant.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PortStatus {
    /// Why the port cannot be used, in plain words.
    pub problem: Option<String>,
    /// The port's LID.
    pub lid: Lid,
    /// The port's GID.
    pub gid: Gid,
    /// The subnet manager's LID.
    pub sm_lid: Lid,
    /// The service level for reaching the subnet manager.
    pub sm_sl: u8,
    /// Its settings.
    pub settings: Settings,
    /// The most queries that may be in flight.
    pub depth: usize,
    /// Queries in flight.
    pub in_flight: usize,
    /// The most that were in flight just after a query took a credit, since the depth last changed.
    pub peak_in_flight: usize,
    /// Queries waiting for a credit.
    pub queue_length: usize,
    /// Its work so far.
    pub counters: Counters,
    /// How long the queries that were sent, and have ended, waited for a credit.
    pub queue_time: Histogram,
    /// How long they took from their first send to their end.
    pub flight_time: Histogram,
}

impl Port {
    /// The port's name.
    pub fn name(&self) -> &PortName {
        &self.0.name
    }

    /// Whether this is the port of [`Config::simulated_hosts`](super::Config::simulated_hosts).
    pub fn is_simulated(&self) -> bool {
        self.0.simulated
    }

    /// The most queries that may be in flight now.
    pub fn depth(&self) -> usize {
        lock(&self.0.state).engine.depth()
    }

    /// Why the port cannot be used. Finding a problem has the port looked at again.
    pub fn problem(&self) -> Option<String> {
        lock(&self.0.state).problem.clone().inspect(|_| self.0.doubt.notify_one())
    }

    /// The port's addresses, settings and load.
    pub fn status(&self) -> PortStatus {
        let state = lock(&self.0.state);
        PortStatus {
            problem: state.problem.clone(),
            lid: state.attachment.lid,
            gid: state.attachment.gid,
            sm_lid: state.attachment.sm_lid,
            sm_sl: state.attachment.sm_sl,
            settings: state.engine.settings(),
            depth: state.engine.depth(),
            in_flight: state.engine.in_flight(),
            peak_in_flight: state.engine.peak_in_flight(),
            queue_length: state.engine.queue_length(),
            counters: state.engine.counters(),
            queue_time: state.queue_time.clone(),
            flight_time: state.flight_time.clone(),
        }
    }

    pub(super) fn new(
        name: PortName,
        simulated: bool,
        settings: Settings,
        queue_limit: usize,
        doubt: Arc<Notify>,
    ) -> (Self, mpsc::Receiver<Arrival>) {
        let (arrivals, receiver) = mpsc::channel(ARRIVALS);
        let state = Mutex::new(State {
            engine: Engine::new(settings, queue_limit),
            attachment: Attachment::default(),
            problem: Some("the port is being opened".into()),
            stopped: false,
            queue_time: Histogram::default(),
            flight_time: Histogram::default(),
        });
        let (link, wake) = Default::default();
        (Self(Arc::new(Shared { name, simulated, state, link, arrivals, wake, doubt })), receiver)
    }

    /// Changes the state, and delivers the end of every query that this ends.
    pub(super) fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = lock(&self.0.state);
        let result = change(&mut state);
        if state.stopped {
            state.engine.cancel_all(Instant::now());
        }
        let mut ended = Vec::new();
        while let Some(end) = state.engine.poll_completion() {
            if end.attempts > 0 {
                state.queue_time.record(end.queued);
                state.flight_time.record(end.flight);
            }
            ended.push(end);
        }
        // A caller's waker may run any code, so the lock goes first.
        drop(state);
        for Completion { context, outcome, submitted, queued, flight, attempts } in ended {
            if matches!(outcome, Outcome::TimedOut | Outcome::SendFailed(_)) {
                self.0.doubt.notify_one();
            }
            let end = Completion { context: (), outcome, submitted, queued, flight, attempts };
            let _ = context.send(end);
        }
        result
    }

    /// Records what the port looks like now. If it is fit for use and has no link, opens one.
    pub(super) fn attach(
        &self,
        attachment: Attachment,
        mut problem: Option<String>,
        open: impl FnOnce(mpsc::Sender<Arrival>) -> Result<Box<dyn Link>, String>,
    ) {
        if problem.is_none() && lock(&self.0.link).as_ref().is_none_or(|link| link.is_broken()) {
            self.close_link();
            match open(self.0.arrivals.clone()) {
                Ok(link) => *lock(&self.0.link) = Some(link),
                Err(error) => problem = Some(error),
            }
        }
        self.update(|state| (state.attachment, state.problem) = (attachment, problem));
    }

    /// Closes the port, until it is attached again.
    pub(super) fn detach(&self, problem: &str) {
        self.update(|state| state.problem = Some(problem.into()));
        self.close_link();
    }

    pub(super) fn stop(&self) {
        self.update(|state| state.stopped = true);
        self.detach("the SA engine has stopped");
    }

    fn close_link(&self) {
        // Closing waits for the link's thread, which may be waiting for the driver: hold no lock.
        let link = lock(&self.0.link).take();
        drop(link);
    }
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Port({})", self.0.name)
    }
}
