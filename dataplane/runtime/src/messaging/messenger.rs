use std::{
    cell::{RefCell, RefMut},
    fmt,
    net::IpAddr,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use tokio::sync::oneshot;
use weft_protocol::ud::{Engine, MessageHeader};

use super::{
    CallError, ChannelStatus, Claim, Config, Event, Failure, Keyring, MeshConfig, MeshStatus,
    Message, NameConflict, PeerStatus, PingOptions, Pong, Purged, RailStatus, SendOptions, Sending,
    Status, Target, driver::Driver, operations::Waiting,
};
use crate::{Address, Error, Events, PortName, engine::Scheduler, transport::Context};

/// How long a stop waits to transmit its END packets. They are best effort, and never sent again.
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);

/// Limit (Messaging): Time that a shutdown waits for messages to be stored.
/// Past it: The sends of those messages fail.
const STORE_TIMEOUT: Duration = Duration::from_secs(1);
/// A purge lets the worker's other work run after this many messages.
const PURGE_BATCH: usize = 1024;

/// A worker's peers and inbox, for code that runs on it.
#[derive(Clone)]
pub struct Messenger {
    driver: Rc<RefCell<Driver>>,
    scheduler: Rc<Scheduler>,
}

impl Messenger {
    pub(crate) fn start(
        context: Rc<Context>,
        scheduler: Rc<Scheduler>,
        config: &Config,
    ) -> Result<Self, Error> {
        Ok(Self { driver: Rc::new(RefCell::new(Driver::start(context, config)?)), scheduler })
    }

    /// Where it listens, with the port that was bound.
    pub fn address(&self) -> Address {
        self.driver().streams.address().into()
    }

    /// Random, and different at each start.
    pub fn epoch(&self) -> u64 {
        self.driver().engine.epoch()
    }

    /// Adds a peer, or updates its address and port. `port` is the local port to try first. Nothing
    /// is dialled until it is needed, and a new address ends the peer's session.
    pub fn add_peer(
        &self,
        name: &str,
        address: Address,
        port: Option<PortName>,
    ) -> Result<(), CallError> {
        let address = self.check_peer_address(&address)?;
        self.change().engine.add_peer(Instant::now(), name, address, port)
    }

    /// Checks an address as [`Messenger::add_peer`] would, and changes nothing. Returns it as a
    /// socket address.
    pub fn check_peer_address(&self, address: &Address) -> Result<std::net::SocketAddr, CallError> {
        let is_whole =
            address.validate().is_ok() && address.port() != 0 && !address.ip().is_unspecified();
        let address =
            address.resolve().ok().filter(|_| is_whole).ok_or(CallError::InvalidAddress)?;
        match self.driver().needs_loopback() && !address.ip().is_loopback() {
            true => Err(CallError::NeedsKey),
            false => Ok(address),
        }
    }

    /// Asks the node at an address for its name, and makes it a learned peer unless it is a peer already.
    pub async fn meet(&self, address: &Address) -> Result<Result<Arc<str>, Failure>, CallError> {
        let (address, (caller, answer)) = (self.check_peer_address(address)?, oneshot::channel());
        self.driver().meetings.push((address, caller));
        self.change().engine.meet(Instant::now(), address);
        let name = answer.await.unwrap_or(Err(Failure::Stopped));
        if let Ok(name) = &name {
            self.change().engine.learn(Instant::now(), name, address)?;
        }
        Ok(name)
    }

    /// Starts first contact with a peer now, so that its first message need not wait for that.
    pub fn contact(&self, name: &str) -> Result<(), CallError> {
        self.change().engine.contact(Instant::now(), name)
    }

    /// Says goodbye to a peer, and fails its messages. Those that it sent stay in the inbox.
    pub fn remove_peer(&self, name: &str) -> Result<(), CallError> {
        self.change().engine.remove_peer(Instant::now(), name)
    }

    /// Describes one peer.
    pub fn peer(&self, name: &str) -> Option<PeerStatus> {
        self.driver().engine.peer(name)
    }

    /// The first `limit` peers whose names come after `after`, which may be empty.
    pub fn peers(&self, after: &str, limit: usize) -> Vec<PeerStatus> {
        self.driver().engine.peers(after).take(limit).collect()
    }

    /// Queues one message, made of `parts` in their order. A peer's messages on one channel
    /// arrive in the order of these calls.
    pub fn send(
        &self,
        peer: &str,
        options: SendOptions,
        parts: impl IntoIterator<Item = Bytes>,
    ) -> Result<Sending, CallError> {
        let SendOptions { channel, tag, timeout, trace } = options;
        let (header, parts) = (MessageHeader { channel, tag, trace }, parts.into_iter().collect());
        let mut driver = self.change();
        let id = driver.engine.send(Instant::now(), peer, header, parts, timeout)?;
        let (caller, outcome) = oneshot::channel();
        driver.sends.insert(id, caller);
        Ok(Sending { messenger: self.clone(), id, outcome: Some(outcome) })
    }

    /// Tests a peer, after first contact if need be.
    pub fn ping(
        &self,
        peer: &str,
        options: PingOptions,
    ) -> Result<impl Future<Output = Result<Pong, Failure>> + use<>, CallError> {
        let mut driver = self.change();
        let (id, (caller, answer)) =
            (driver.engine.ping(Instant::now(), peer, options)?, oneshot::channel());
        driver.pings.insert(id, caller);
        Ok(async { answer.await.unwrap_or(Err(Failure::Stopped)) })
    }

    /// Starts, changes or stops this node's probes, and looks at its `probe_interfaces` again. It
    /// answers other nodes' probes either way. The peers that it probes become learned peers.
    pub fn set_mesh(&self, config: Option<MeshConfig>) -> Result<(), Error> {
        let mut driver = self.change();
        if let Some(config) = &config {
            if let Some((field, range)) = config.violation() {
                return Err(Error::invalid(field, range));
            }
            let is_remote =
                |target: &Target| target.host.parse().is_ok_and(|ip: IpAddr| !ip.is_loopback());
            if driver.needs_loopback() && config.targets.iter().any(is_remote) {
                return Err(Error::invalid("targets", "must be on loopback without a cluster key"));
            }
        }
        let config = config.filter(|_| !driver.has_stopped);
        Ok(driver.set_mesh(Instant::now(), config)?)
    }

    /// What its probes have found. `None` unless it is probing.
    pub fn mesh(&self) -> Option<MeshStatus> {
        let driver = self.driver();
        let report = driver.engine.mesh(Instant::now())?;
        Some(driver.mesh.as_ref()?.status(report, |rail| driver.probe_class(rail)))
    }

    /// Waits for the channel's oldest message, or its oldest with this tag, and keeps it from other
    /// receivers. `None` once the messenger has stopped and has no such message. Cancelling this
    /// consumes nothing.
    pub async fn claim(&self, channel: u32, tag: Option<u64>) -> Option<Claim> {
        let message = self.wait_for((channel, tag), |engine| engine.claim(channel, tag)).await?;
        Some(Claim::new(self.clone(), message))
    }

    /// Claims a message and consumes it.
    pub async fn receive(&self, channel: u32, tag: Option<u64>) -> Option<Message> {
        let receive = |engine: &mut Engine| engine.receive(Instant::now, channel, tag);
        self.wait_for((channel, tag), receive).await.inspect(|_| drop(self.change()))
    }

    /// The first `limit` channels after `after` that hold messages or have senders waiting.
    pub fn channels(&self, after: Option<u32>, limit: usize) -> Vec<ChannelStatus> {
        self.driver().engine.channels(after).take(limit).collect()
    }

    /// Removes a channel's messages, except those that are claimed or whose senders still wait.
    pub async fn purge(&self, channel: u32) -> Purged {
        let mut total = Purged::default();
        loop {
            let purged = self.change().engine.purge(Instant::now(), channel, PURGE_BATCH);
            total.messages += purged.messages;
            total.bytes += purged.bytes;
            total.may_return = !self.removals_written().await && total.messages > 0;
            if purged.messages < PURGE_BATCH {
                return total;
            }
            tokio::task::yield_now().await;
        }
    }

    /// The names that two addresses have claimed in the last five minutes.
    pub fn name_conflicts(&self) -> Vec<Arc<NameConflict>> {
        self.driver().engine.name_conflicts(Instant::now())
    }

    /// Replaces the cluster keys. A session goes on if both of its nodes still share one.
    pub fn set_keys(&self, keys: Keyring) -> Result<(), Error> {
        let mut driver = self.change();
        driver.config.check_keys(&keys)?;
        let is_trusting = keys.is_empty() && !driver.config.allow_unauthenticated;
        if is_trusting && driver.engine.peers("").any(|peer| !peer.address.ip().is_loopback()) {
            let problem = "must hold a cluster key for peers beyond loopback";
            return Err(Error::invalid("keys", problem));
        }
        driver.engine.set_keys(Instant::now(), keys);
        Ok(())
    }

    /// The ids of the cluster keys, the preferred one first.
    pub fn key_ids(&self) -> Vec<u8> {
        self.driver().engine.keys().ids().collect()
    }

    /// The rails in their order of preference, and then the ports that cannot be used.
    pub fn rails(&self) -> Vec<RailStatus> {
        self.driver().rails()
    }

    /// Its totals and load.
    pub fn status(&self) -> Status {
        self.driver().engine.status()
    }

    /// Subscribes to everything that happens from now on.
    pub fn events(&self) -> Events<Event> {
        self.driver().events.subscribe()
    }

    /// Takes no more messages to send, and gives those that it has `timeout` to end. Then it stores
    /// what has arrived, fails the rest and says goodbye to every peer. The inbox can still be read.
    pub async fn stop(&self, timeout: Duration) {
        let turned = self.change().stopping.get_or_insert_default().clone();
        self.driver().engine.refuse_calls();
        let wait = async |timeout, is_busy: fn(&Driver) -> bool| {
            let turns = async {
                while {
                    turned.notified().await;
                    is_busy(&self.driver())
                } {}
            };
            // Either way, the next step follows.
            let _ = tokio::time::timeout(timeout, turns).await;
        };
        wait(timeout, |driver| driver.engine.unsent_messages() > 0).await;
        self.change().engine.close_inbox(Instant::now());
        wait(STORE_TIMEOUT, |driver| driver.engine.storage().has_unwritten()).await;
        {
            let mut driver = self.change();
            driver.engine.stop(Instant::now());
            driver.has_stopped = true;
            driver.receivers.values().for_each(|receivers| receivers.notify_waiters());
        }
        wait(GOODBYE_TIMEOUT, Driver::has_transmit).await;
    }

    async fn wait_for(
        &self,
        filter: (u32, Option<u64>),
        take: impl Fn(&mut Engine) -> Option<Message>,
    ) -> Option<Message> {
        let mut waiting = None;
        loop {
            let message = take(&mut self.driver().engine);
            if message.is_some() || self.driver().has_stopped {
                return message;
            }
            // No other task runs between the check and the wait, so no arrival can be missed.
            waiting.get_or_insert_with(|| Waiting::new(self, filter)).woken().await;
        }
    }

    pub(crate) fn driver(&self) -> RefMut<'_, Driver> {
        self.driver.borrow_mut()
    }

    /// Borrows the driver for a change that may give it work. The worker does that work on its next
    /// turn, batched with whatever else is posted by then.
    pub(super) fn change(&self) -> RefMut<'_, Driver> {
        self.scheduler.wake();
        let mut driver = self.driver();
        driver.needs_flush = true;
        driver
    }
}

impl fmt::Debug for Messenger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Messenger").finish_non_exhaustive()
    }
}
