use std::{
    cell::{RefCell, RefMut},
    fmt,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    Authentication, ConnectOptions, Connection, ConnectionFilter, ConnectionInfo, Events, Grantee,
    Handler, Id, ListenerInfo, ListenerOptions, Region, RegionInfo, RegionOptions, RequestInfo,
    Rights, Rules, Stats, Transport,
    engine::Engine,
    error::Result,
    messaging::{self, Messenger},
};

/// A worker's listeners, requests, connections and regions, for code that runs on it.
#[derive(Clone)]
pub struct Node {
    engine: Rc<RefCell<Engine>>,
}

impl Node {
    pub(crate) fn new(engine: Rc<RefCell<Engine>>) -> Self {
        Self { engine }
    }

    /// Binds an address on every transport that can reach it, all on one port, or changes nothing.
    pub fn listen(&self, options: ListenerOptions) -> Result<ListenerInfo> {
        self.change().listen(Instant::now(), options)
    }

    /// Brings back a listener from an earlier run, in which it was bound on `were_bound`. Whatever
    /// cannot be bound now makes it degraded, and is tried again.
    pub fn restore_listener(
        &self,
        options: ListenerOptions,
        were_bound: &[Transport],
    ) -> Result<ListenerInfo> {
        self.change().restore_listener(Instant::now(), options, were_bound)
    }

    /// Lets a listener that was created paused apply its policy.
    pub fn resume_listener(&self, name: &str) -> Result<ListenerInfo> {
        self.change().resume_listener(Instant::now(), name)
    }

    /// Changes a listener's rules, and applies them to its waiting requests.
    pub fn set_rules(&self, name: &str, rules: Rules) -> Result<ListenerInfo> {
        self.change().set_rules(Instant::now(), name, rules)
    }

    /// Unbinds a listener and rejects its undecided requests. Its connections stay, and lose its grants.
    pub fn close_listener(&self, name: &str) -> Result<ListenerInfo> {
        self.change().close_listener(Instant::now(), name)
    }

    /// Describes one listener.
    pub fn listener(&self, name: &str) -> Result<ListenerInfo> {
        self.engine.borrow().listener(name)
    }

    /// Describes every listener, by name.
    pub fn listeners(&self) -> Vec<ListenerInfo> {
        self.engine.borrow().listeners()
    }

    /// The first `limit` waiting requests that came `after` an id, of one listener or of all.
    pub fn requests(
        &self,
        listener: Option<&str>,
        after: Option<Id>,
        limit: usize,
    ) -> Result<Vec<Arc<RequestInfo>>> {
        self.engine.borrow().requests(listener, after, limit)
    }

    /// Turns a waiting request into a connection with the same id. At the limit of connections, it
    /// fails and the request keeps waiting.
    pub fn accept(&self, request: Id) -> Result<Connection> {
        self.change().accept(Instant::now(), request)
    }

    /// Refuses a waiting request, and gives its client a reason of at most 128 bytes.
    pub fn reject(&self, request: Id, reason: &str) -> Result<()> {
        self.change().reject(Instant::now(), request, reason)
    }

    /// Starts to connect. The connection takes operations at once; [`Connection::established`] waits for it.
    pub fn connect(&self, options: ConnectOptions) -> Result<Connection> {
        self.change().connect(Instant::now(), options)
    }

    /// A live connection, one of the last 4,096 that ended, or an ended one that still holds messages.
    pub fn connection(&self, id: Id) -> Option<Connection> {
        self.engine.borrow().connection(id)
    }

    /// The newest `limit` such connections that came `before` an id and pass the filter.
    pub fn connections(
        &self,
        filter: &ConnectionFilter,
        before: Option<Id>,
        limit: usize,
    ) -> Vec<ConnectionInfo> {
        self.engine.borrow().connections(filter, before, limit)
    }

    /// The ids of the connections that were established and have not ended, oldest first.
    pub fn open_connections(&self) -> Vec<Id> {
        self.engine.borrow().open_connections()
    }

    /// Replaces the cluster keys, for connections that are set up from now on.
    pub fn set_authentication(&self, authentication: Authentication) {
        self.change().authentication = authentication;
    }

    /// Takes the active messages with this id, those that already wait included, until it is dropped.
    pub fn handler(&self, id: u16) -> Result<Handler> {
        self.engine.borrow().handler(id)
    }

    /// Allocates a region of zeros, which no peer can reach until it is granted.
    pub fn register(&self, options: RegionOptions) -> Result<Region> {
        self.change().register(options)
    }

    /// The region with this name.
    pub fn region(&self, name: &str) -> Result<Region> {
        self.engine.borrow().region(name)
    }

    /// Describes every region, by name.
    pub fn regions(&self) -> Vec<RegionInfo> {
        self.engine.borrow().regions()
    }

    /// Sets what a grantee's peers may do to a region. Once this returns they can do nothing else,
    /// and with [`Rights::NONE`] nothing at all.
    ///
    /// A grant to a listener is for the clients that prove a cluster key, so a worker that has no
    /// key refuses it with [`Error::GrantNeedsKey`](crate::Error::GrantNeedsKey).
    pub fn grant(&self, region: &str, grantee: &Grantee, rights: Rights) -> Result<RegionInfo> {
        self.change().grant(region, grantee, rights, false)
    }

    /// Like [`Self::grant`], for every client of a listener, whether or not it proves a cluster key.
    pub fn grant_public(
        &self,
        region: &str,
        grantee: &Grantee,
        rights: Rights,
    ) -> Result<RegionInfo> {
        self.change().grant(region, grantee, rights, true)
    }

    /// Revokes a region's grants, and frees its name. Once this returns, no peer can reach it.
    pub fn release_region(&self, name: &str) -> Result<RegionInfo> {
        self.change().release_region(name)
    }

    /// Binds `config.listen` on TCP and UDP, and opens a UD queue pair on each port. A worker does
    /// this at most once.
    pub fn start_messaging(&self, config: messaging::Config) -> Result<Messenger> {
        self.change().start_messaging(&config)
    }

    /// What [`Node::start_messaging`] returned.
    pub fn messenger(&self) -> Option<Messenger> {
        self.engine.borrow().messenger.clone()
    }

    /// Subscribes to everything that happens from now on. Nothing happens between two calls that no
    /// `await` separates, so a listing and a subscription together miss nothing and repeat nothing.
    pub fn events(&self) -> Events {
        self.engine.borrow().events.subscribe()
    }

    /// The worker's totals and load.
    pub fn stats(&self) -> Stats {
        self.engine.borrow().stats()
    }

    /// Closes every listener and connection, and takes no new ones. Connections that have not
    /// flushed within `timeout` are closed by force.
    pub async fn drain(&self, timeout: Duration) {
        let connections = self.change().begin_drain(Instant::now());
        let all_ended = async || {
            for connection in &connections {
                connection.ended().await;
            }
        };
        if tokio::time::timeout(timeout, all_ended()).await.is_err() {
            connections.iter().for_each(Connection::abort);
            all_ended().await;
        }
    }

    /// Borrows the engine and wakes it, because the change may give it work or a new deadline.
    fn change(&self) -> RefMut<'_, Engine> {
        let engine = self.engine.borrow_mut();
        engine.scheduler.wake();
        engine
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node").finish_non_exhaustive()
    }
}
