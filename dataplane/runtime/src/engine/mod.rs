//! A worker's state and event loop. Each turn sends what was posted, reads the transports, decides
//! the new requests, fires the timers, and serves each connection that has work. Messaging and the
//! busy-polled socket come last.

mod bindings;
mod connections;
mod entry;
mod fast_path;
mod interfaces;
mod listeners;
mod regions;
mod requests;
mod scheduler;
mod timers;
mod unread;
mod waiters;

use std::{
    collections::BTreeMap,
    io,
    os::fd::{AsFd, BorrowedFd},
    rc::Rc,
    time::{Duration, Instant},
};

use weft_protocol::endpoint::ReceiveBudget;

pub(crate) use self::scheduler::{Scheduler, SharedConnection};
use self::{
    connections::Connections,
    fast_path::FastPath,
    listeners::Listener,
    regions::Regions,
    requests::Requests,
    timers::{Timer, Timers},
};
use crate::{
    Authentication, Connection, Error, Id, PollMode, Stats, WorkerConfig,
    error::Result,
    event::Publisher,
    messaging::{self, Messenger},
    transport::{Context, Notice, Stacks, Token},
};

/// Readiness events read in one turn.
const EVENT_BATCH: usize = 1024;

pub(crate) struct Engine {
    run: u32,
    max_connections: usize,
    keepalive: Option<Duration>,
    pub(crate) authentication: Authentication,
    poll: mio::Poll,
    readiness: mio::Events,
    /// Whether the worker polls before it sleeps.
    polls: bool,
    fast_path: Option<FastPath>,
    context: Rc<Context>,
    pub(crate) scheduler: Rc<Scheduler>,
    timers: Timers,
    budget: ReceiveBudget,
    listeners: BTreeMap<u64, Listener>,
    last_listener: u64,
    binding_check: Option<Instant>,
    requests: Requests,
    connections: Connections,
    regions: Regions,
    stacks: Stacks,
    pub(crate) messenger: Option<Messenger>,
    pub(crate) events: Publisher,
    /// The totals of ended connections. Live ones are added when the totals are read.
    stats: Stats,
    draining: bool,
}

impl Engine {
    pub(crate) fn new(config: &WorkerConfig) -> io::Result<Self> {
        let poll = mio::Poll::new()?;
        let context = Context::new(&poll, config.sa.clone())?;
        Ok(Self {
            run: config.run,
            max_connections: config.max_connections,
            keepalive: config.keepalive,
            authentication: config.authentication.clone(),
            poll,
            readiness: mio::Events::with_capacity(EVENT_BATCH),
            polls: config.poll != PollMode::Sleep,
            fast_path: None,
            stacks: Stacks::new(&context),
            messenger: None,
            context,
            scheduler: Rc::default(),
            timers: Timers::new(Instant::now()),
            budget: ReceiveBudget::new(config.receive_budget, config.receive_buffer),
            listeners: BTreeMap::new(),
            last_listener: 0,
            binding_check: None,
            requests: Requests::default(),
            connections: Connections::new(config.receive_budget),
            regions: Regions::new(config.region_memory),
            events: Publisher::new(),
            stats: Stats::default(),
            draining: false,
        })
    }

    pub(crate) fn start_messaging(&mut self, config: &messaging::Config) -> Result<Messenger> {
        if self.messenger.is_some() {
            return Err(Error::Limit { what: "messenger", limit: 1 });
        }
        let messenger = Messenger::start(self.context.clone(), self.scheduler.clone(), config)?;
        Ok(self.messenger.insert(messenger).clone())
    }

    /// Does a bounded amount of work without blocking, and returns whether there was any traffic.
    /// It spins on a busy socket only if `jobs_wait` says that no task is ready to run.
    pub(crate) fn turn(&mut self, now: Instant, jobs_wait: impl Fn() -> bool) -> io::Result<bool> {
        // What was posted since the last turn goes out first.
        let mut sent = self.serve_scheduled();
        sent |= self.messenger.as_ref().is_some_and(|messenger| messenger.driver().flush());
        // Read the clock again, because a reply to what was just sent may be timed with it below.
        let now = if sent { Instant::now() } else { now };
        let mut had_input = self.poll_events(now)?;
        self.stacks.poll(now);
        had_input |= self.context.has_notices();
        self.handle_notices(now);
        while let Some(timer) = self.timers.pop_due(now) {
            match timer {
                Timer::Connection(sequence) => self.handle_connection_timeout(now, sequence),
                Timer::Listener(key) => self.expire_requests(now, key),
                Timer::CheckBindings => self.check_bindings(now),
            }
        }
        had_input |= self.serve_scheduled();
        // Busy sockets are polled last, so that no other work delays the answer to a message.
        let clock = |had_input| if had_input { Instant::now() } else { now };
        if let Some(messenger) = &self.messenger {
            had_input |= messenger.driver().turn(clock(had_input), !(had_input || jobs_wait()));
        }
        if self.fast_path.is_some() {
            had_input |= self.poll_fast_path(clock(had_input), !(had_input || jobs_wait()));
        }
        Ok(sent || had_input)
    }

    /// Dispatches epoll's events without blocking, and returns whether there were any.
    fn poll_events(&mut self, now: Instant) -> io::Result<bool> {
        match self.poll.poll(&mut self.readiness, Some(Duration::ZERO)) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(true),
            result => result?,
        }
        for event in &self.readiness {
            match ((event.token().0 as u64).into(), &self.messenger) {
                (Token::Messaging(token), Some(messenger)) => {
                    messenger.driver().handle_ready(token)
                }
                (token, _) => self.stacks.handle_ready(now, token),
            }
            if event.is_read_closed() || event.is_error() {
                self.context.note_hang_up();
            }
        }
        self.choose_fast_path(now);
        Ok(!self.readiness.is_empty())
    }

    /// Serves the scheduled connections, and returns whether there were any.
    fn serve_scheduled(&mut self) -> bool {
        let waiting = self.scheduler.waiting();
        for _ in 0..waiting {
            let Some(connection) = self.scheduler.next() else { break };
            // Read the clock for each, because a busy turn is long and set-up steps are timed with
            // it.
            self.serve(Instant::now(), &connection);
        }
        waiting > 0
    }

    /// False if there is work left, or a transport must be polled once more.
    pub(crate) fn prepare_to_sleep(&mut self, now: Instant) -> bool {
        !self.leave_fast_path(now)
            && self.stacks.prepare_to_sleep()
            && !self.context.has_notices()
            && self.scheduler.waiting() == 0
            && self.messenger.as_ref().is_none_or(|messenger| messenger.driver().prepare_to_sleep())
    }

    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        let messaging =
            self.messenger.as_ref().and_then(|messenger| messenger.driver().poll_timeout());
        [self.timers.next(), self.stacks.poll_timeout(), messaging].into_iter().flatten().min()
    }

    /// Closes every listener and begins to close every connection, which it returns.
    pub(crate) fn begin_drain(&mut self, now: Instant) -> Vec<Connection> {
        self.draining = true;
        for listener in self.listeners() {
            // It was listed a moment ago, so it is there.
            let _ = self.close_listener(now, &listener.name);
        }
        let connections: Vec<_> = self.connections.live().cloned().map(Connection).collect();
        connections
            .iter()
            .for_each(|connection| connection.0.update(|endpoint| endpoint.close(now)));
        connections
    }

    fn handle_notices(&mut self, now: Instant) {
        while let Some(notice) = self.context.next_notice() {
            match notice {
                Notice::Arrived(arrival) => self.handle_arrival(Instant::now(), arrival),
                Notice::Ready(sequence) => match self.connections.get(sequence) {
                    Some(connection) => connection.notify(),
                    None => self.check_request(sequence),
                },
                Notice::BindingsStale => self.check_bindings(now),
            }
        }
    }

    fn id(&self, sequence: u64) -> Id {
        Id { run: self.run, sequence }
    }
}

impl AsFd for Engine {
    /// Readable when any of the transports' descriptors is.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poll.registry().as_fd()
    }
}
