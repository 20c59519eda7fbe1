//! Creates and serves connections, and keeps the recently ended ones.

use std::{
    collections::{BTreeMap, VecDeque},
    net::SocketAddr,
    rc::Rc,
    time::{Instant, SystemTime},
};

use weft_protocol::{
    endpoint::{self, Command, Credentials, Endpoint, Signal, memory::Domain},
    handshake::Request,
};

use super::{
    Engine, SharedConnection, Timer,
    bindings::is_local,
    entry::{Entry, Origin},
    regions::Domains,
    unread::Unread,
};
use crate::{
    ConnectOptions, Connection, ConnectionFilter, ConnectionInfo, End, Error, Event, Grantee,
    Handler, Id, OutOfDescriptors, Protocol, State, Stats,
    error::Result,
    options::split_transports,
    transport::{MAX_COPIED, Target, sockets::Inquiry},
};

/// An open connection's timer may be late by the keepalive timeout over this: under 0.5 s by default.
const KEEPALIVE_STEPS: u32 = 64;
/// Ended connections stay visible for long enough that a history writer can catch up.
const MAX_ENDED: usize = 4096;

/// Live connections, and some that have ended, by sequence number.
pub(super) struct Connections {
    all: BTreeMap<u64, Rc<SharedConnection>>,
    ended: VecDeque<u64>,
    /// Ended connections with unread messages. They are kept separately, so that churn does not
    /// evict them.
    pub(super) unread: Unread,
}

impl Connections {
    pub(super) fn new(receive_budget: u64) -> Self {
        Self { all: BTreeMap::new(), ended: VecDeque::new(), unread: Unread::new(receive_budget) }
    }

    pub(super) fn get(&self, sequence: u64) -> Option<&Rc<SharedConnection>> {
        self.all.get(&sequence)
    }

    pub(super) fn live(&self) -> impl Iterator<Item = &Rc<SharedConnection>> {
        self.all.values().filter(|connection| connection.entry().ended.is_none())
    }
}

impl Engine {
    pub(crate) fn connect(&mut self, now: Instant, options: ConnectOptions) -> Result<Connection> {
        options.validate()?;
        let transports = split_transports(&options.transports)?;
        let address =
            options.address.resolve().map_err(|why| match OutOfDescriptors::behind(&why) {
                Some(shortage) => shortage.into(),
                None => Error::invalid("address", format!("cannot be used: {why}")),
            })?;
        self.check_room(&None)?;

        let credentials = self.authentication.credentials(options.protocol)?;
        let request = Request {
            keyed: credentials.is_some(),
            one_way: options.one_way,
            client_id: options.client_id,
            trace: options.trace,
            private_data: options.private_data,
        };
        let source = options.source_ip.map(|ip| {
            // The source takes the peer's scope id, which a link-local address needs.
            let mut source: SocketAddr = address;
            source.set_ip(ip);
            source.set_port(0);
            source
        });
        if let Some(source) = source.filter(|&source| !is_local(source)) {
            return Err(Error::SourceNotLocal(source.ip()));
        }
        let target = Target {
            address,
            source,
            traffic_class: options.traffic_class,
            protocol: options.protocol,
            request: match options.protocol {
                Protocol::Weft => request.encode().to_vec(),
                Protocol::Raw => request.private_data.clone(),
            },
        };
        let origin = Origin {
            id: self.id(self.context.next_sequence()),
            listener: None,
            protocol: options.protocol,
            peer: options.address,
            request,
            created: SystemTime::now(),
        };
        let endpoint = Endpoint::connect(
            now,
            options.protocol,
            transports,
            options.timeout,
            self.endpoint_config(Domain::default(), credentials, &origin.request),
        );
        let mut entry = Entry::new(endpoint, origin);
        entry.target = Some(Box::new(target));
        Ok(self.insert_connection(entry))
    }

    pub(crate) fn connection(&self, id: Id) -> Option<Connection> {
        self.connections
            .get(id.sequence)
            .filter(|connection| connection.id == id)
            .cloned()
            .map(Connection)
    }

    pub(crate) fn connections(
        &self,
        filter: &ConnectionFilter,
        before: Option<Id>,
        limit: usize,
    ) -> Vec<ConnectionInfo> {
        let end = match before {
            Some(id) if id.run == self.run => id.sequence,
            Some(id) if id.run < self.run => 0,
            _ => u64::MAX,
        };
        let entries =
            self.connections.all.range(..end).rev().map(|(_, connection)| connection.entry());
        entries.filter(|entry| entry.passes(filter)).take(limit).map(|entry| entry.info()).collect()
    }

    pub(crate) fn open_connections(&self) -> Vec<Id> {
        let open = self.connections.live().filter(|it| it.entry().was_established());
        open.map(|connection| connection.id).collect()
    }

    pub(crate) fn handler(&self, id: u16) -> Result<Handler> {
        let handler = self.scheduler.handlers.add(id)?;
        let holds_messages = |connection: &&Rc<SharedConnection>| {
            connection.entry().endpoint.counters().messages_unread > 0
        };
        for connection in self.connections.all.values().filter(holds_messages) {
            self.scheduler.handlers.wake(id, connection);
        }
        Ok(handler)
    }

    pub(crate) fn stats(&self) -> Stats {
        let mut stats = self.stats.clone();
        stats.receive_budget_used = self.budget.used();
        stats.ended_with_unread = self.connections.unread.connections() as u64;
        (stats.regions, stats.region_bytes) = (self.regions.count() as u64, self.regions.bytes());
        for connection in self.connections.live() {
            let Entry { endpoint, final_link_info, .. } = &*connection.entry();
            let stats = stats.on_mut(endpoint.setup().transport);
            stats.count_live(endpoint.state(), endpoint.counters());
            if let Some(link) = final_link_info {
                *stats.by_port.entry(link.port.clone()).or_default() += 1;
            }
        }
        stats
    }

    /// Checks the limits for one more connection of this listener, or an outgoing one for `None`.
    pub(super) fn check_room(&self, listener: &Option<String>) -> Result<()> {
        let (Connections { all, ended, unread }, limit) = (&self.connections, self.max_connections);
        if self.draining {
            return Err(Error::Stopped);
        }
        unread.check_room(listener)?;
        match unread.connections() {
            _ if all.len() - ended.len() < limit => Ok(()),
            0 => Err(Error::Limit { what: "connections", limit }),
            _ => Err(Error::Limit { what: "connections, live or with unread messages", limit }),
        }
    }

    pub(super) fn endpoint_config(
        &self,
        domain: Domain,
        credentials: Option<Credentials>,
        request: &Request,
    ) -> endpoint::Config {
        let (budget, keepalive) = (self.budget.clone(), self.keepalive);
        endpoint::Config {
            budget,
            domain,
            keepalive,
            credentials,
            max_eager: MAX_COPIED,
            one_way: request.one_way,
        }
    }

    pub(super) fn insert_connection(&mut self, entry: Entry) -> Connection {
        let connection = SharedConnection::new(entry.origin.id, entry, &self.scheduler);
        self.connections.all.insert(connection.id.sequence, connection.clone());
        connection.schedule();
        Connection(connection)
    }

    pub(super) fn handle_connection_timeout(&mut self, now: Instant, sequence: u64) {
        self.leave_fast_path_of(now, sequence);
        if let Some(connection) = self.connections.get(sequence).cloned() {
            connection.entry_mut().timer = None;
            // After a stall of this process, the input that the timer waits for may already be
            // there.
            if connection.notified.get() {
                self.serve(now, &connection);
            }
            connection.update(|endpoint| endpoint.handle_timeout(now));
        }
    }

    /// Carries out the endpoint's commands and pumps its link, until neither has more to do.
    pub(super) fn serve(&mut self, mut now: Instant, connection: &Rc<SharedConnection>) {
        let mut borrowed = connection.entry_mut();
        let entry = &mut *borrowed;
        if let Some(is_denied) = entry.inquiry.as_mut().and_then(|it| it.poll_is_denied()) {
            entry.inquiry = None;
            if is_denied {
                entry.endpoint.handle_signal(now, Signal::PeerLacksVerbs);
            }
        }
        let mut pumped = false;
        loop {
            // A step of the set-up may end right after a system call, and must include its time.
            if !entry.was_established() {
                now = Instant::now();
            }
            entry.note_closing();
            if let (Some(command), Some(link)) = (entry.endpoint.next_command(), &mut entry.link)
                && link.postpones(command)
            {
                break;
            }
            let result = match (entry.endpoint.poll_command(), &mut entry.link) {
                (Some(command), _) => {
                    pumped = false;
                    self.execute(now, command, connection, entry)
                }
                (None, Some(link)) if !pumped => {
                    pumped = true;
                    link.pump(now, connection.notified.take(), &mut entry.endpoint)
                }
                (None, _) => break,
            };
            if let Err(end) = result {
                entry.endpoint.handle_signal(now, Signal::Failed(end));
            }
        }
        connection.report(entry);
        // Thousands of ended connections are kept, so free their buffers.
        if entry.ended.is_some() {
            self.update_unread(entry);
            entry.endpoint.shrink();
            entry.waiters.close();
        }
        let keepalive = self.keepalive.filter(|_| entry.endpoint.state() == State::Established);
        self.timers.set_by(
            Timer::Connection(connection.id.sequence),
            &mut entry.timer,
            entry.endpoint.poll_timeout(),
            (now, keepalive.unwrap_or_default() / KEEPALIVE_STEPS),
        );
    }

    fn execute(
        &mut self,
        now: Instant,
        command: Command,
        connection: &SharedConnection,
        entry: &mut Entry,
    ) -> Result<(), End> {
        // Any command ends the step that an inquiry was about.
        entry.inquiry = None;
        match command {
            Command::Inquire => {
                // If the inquiry cannot start, the request just waits for its answer or its
                // deadline.
                let begin = |to| Inquiry::begin(&self.context, connection.id.sequence, to).ok();
                entry.inquiry = entry.target.as_deref().and_then(begin).map(Box::new);
            }
            Command::Dial { transport, timeout } => {
                if let Some((given_up, _)) = entry.endpoint.setup().fallbacks.last() {
                    self.stats.on_mut(*given_up).fallbacks += 1;
                }
                entry.link = None;
                let stack = self.stacks.get(transport);
                let dialled = entry
                    .target
                    .as_ref()
                    .map(|target| stack.dial(connection.id.sequence, target, timeout));
                entry.link = dialled.transpose()?;
                return Ok(());
            }
            Command::Announce => {
                self.announce(entry);
                connection.changed.notify_waiters();
            }
            Command::Release => {
                self.release(entry);
                connection.changed.notify_waiters();
            }
            _ => {}
        }
        entry.link.as_mut().map_or(Ok(()), |link| link.execute(now, command, &mut entry.endpoint))
    }

    fn announce(&mut self, entry: &mut Entry) {
        (entry.established, entry.final_link_info, entry.target) =
            (Some(SystemTime::now()), Some(entry.link_info()), None);
        let setup = entry.endpoint.setup();
        let histogram =
            self.stats.on_mut(setup.transport).setup.entry(entry.origin.direction()).or_default();
        histogram.record(setup.steps.iter().map(|step| step.duration).sum());
        self.events.publish(|| Event::ConnectionEstablished(entry.info().into()));
    }

    fn release(&mut self, entry: &mut Entry) {
        (entry.ended, entry.final_link_info, entry.target) =
            (Some(SystemTime::now()), Some(entry.link_info()), None);
        if let Some(mut link) = entry.link.take()
            && entry.endpoint.end().is_some_and(End::is_peer_silent)
        {
            link.note_silence();
        }
        if entry.origin.listener.is_none() {
            let domains = Domains::of_connection(entry.endpoint.domain());
            self.revoke_all(&Grantee::Connection(entry.origin.id), &domains);
        }
        let counters = entry.endpoint.counters();
        let stats = self.stats.on_mut(entry.endpoint.setup().transport);
        stats.count_transfers(counters);
        if let Some(end) = entry.endpoint.end() {
            *stats.ended.entry(end.cause()).or_default() += 1;
        }
        self.events.publish(|| Event::ConnectionEnded(entry.info().into()));
        self.keep_ended(entry);
    }

    fn keep_ended(&mut self, entry: &Entry) {
        let (connections, sequence) = (&mut self.connections, entry.origin.id.sequence);
        let bytes = entry.endpoint.unread_cost();
        if bytes > 0 || connections.unread.contains(sequence) {
            connections.unread.set(sequence, &entry.origin.listener, bytes);
        }
        if bytes == 0 {
            self.scheduler.handlers.forget(sequence);
            connections.ended.push_back(sequence);
            if connections.ended.len() > MAX_ENDED {
                connections.ended.pop_front().and_then(|oldest| connections.all.remove(&oldest));
            }
        }
    }

    /// Updates the accounts of an ended connection whose messages have been received or discarded.
    fn update_unread(&mut self, entry: &mut Entry) {
        let (connection, count) = (entry.origin.id, std::mem::take(&mut entry.discarded));
        if count > 0 {
            self.stats.messages_discarded += count;
            self.events.publish(|| Event::MessagesDiscarded { connection, count });
        }
        if self.connections.unread.contains(connection.sequence) {
            self.keep_ended(entry);
            if !self.connections.unread.contains(connection.sequence) {
                self.events.publish(|| Event::ConnectionEmptied(connection));
            }
        }
    }
}
