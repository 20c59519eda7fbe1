//! Active messages, which go to the worker's handler with their id, whichever connection they come on.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap},
    fmt,
    rc::{Rc, Weak},
};

use bytes::Bytes;
use tokio::sync::Notify;

use crate::{Claim, Connection, Error, engine::SharedConnection};

/// The connections that may hold a message for one handler, by sequence number.
#[derive(Default)]
struct Candidates {
    connections: RefCell<BTreeMap<u64, Weak<SharedConnection>>>,
    arrived: Notify,
}

/// A worker's handlers, by id.
#[derive(Default)]
pub(crate) struct Handlers(RefCell<HashMap<u16, Weak<Candidates>>>);

impl Handlers {
    pub(crate) fn add(&self, id: u16) -> Result<Handler, Error> {
        let mut handlers = self.0.borrow_mut();
        handlers.retain(|_, candidates| candidates.strong_count() > 0);
        if handlers.contains_key(&id) {
            return Err(Error::HandlerTaken(id));
        }
        let candidates = Rc::default();
        handlers.insert(id, Rc::downgrade(&candidates));
        Ok(Handler { id, candidates, last_served: 0 })
    }

    pub(crate) fn wake(&self, id: u16, connection: &Rc<SharedConnection>) {
        if let Some(candidates) = self.0.borrow().get(&id).and_then(Weak::upgrade) {
            candidates
                .connections
                .borrow_mut()
                .insert(connection.id.sequence, Rc::downgrade(connection));
            candidates.arrived.notify_one();
        }
    }

    pub(crate) fn forget(&self, sequence: u64) {
        for candidates in self.0.borrow().values().filter_map(Weak::upgrade) {
            candidates.connections.borrow_mut().remove(&sequence);
        }
    }
}

/// A message for a [`Handler`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ActiveMessage {
    /// Where it came from, and so where to answer.
    pub connection: Connection,
    /// Its bytes.
    pub payload: Bytes,
}

/// Takes the active messages with one id, from all of a worker's connections in turn.
///
/// A message waits in its connection until a handler takes it, even while there is none, and holds
/// its sender back as an unread tagged message does.
///
/// ```
/// # include!("../doc/connected.rs");
/// # fn main() { with_connection(|node, client, _| async move {
/// let mut handler = node.handler(7)?;
/// client.send_active(7, "ping").await?;
///
/// let message = handler.receive().await;
/// assert_eq!(message.payload, "ping");
/// message.connection.send(1, "pong").await?;
/// assert_eq!(client.receive(1).await?.payload, "pong");
/// # Ok(()) }).unwrap() }
/// ```
pub struct Handler {
    id: u16,
    candidates: Rc<Candidates>,
    last_served: u64,
}

impl Handler {
    /// The next message. Each connection's come in order. Cancelling this consumes nothing.
    pub async fn receive(&mut self) -> ActiveMessage {
        let claim = self.claim().await;
        ActiveMessage { connection: claim.connection().clone(), payload: claim.consume().payload }
    }

    /// Like [`Self::receive`], but the message keeps its place until the claim is consumed.
    pub async fn claim(&mut self) -> Claim {
        loop {
            let Some((sequence, connection)) = self.next_candidate() else {
                self.candidates.arrived.notified().await;
                continue;
            };
            self.last_served = sequence;
            match connection.upgrade().and_then(|shared| Connection(shared).claim_active(self.id)) {
                Some(claim) => return claim,
                None => self.candidates.connections.borrow_mut().remove(&sequence),
            };
        }
    }

    fn next_candidate(&self) -> Option<(u64, Weak<SharedConnection>)> {
        let connections = self.candidates.connections.borrow();
        let next =
            connections.range(self.last_served + 1..).next().or(connections.first_key_value());
        next.map(|(&sequence, connection)| (sequence, connection.clone()))
    }
}

impl fmt::Debug for Handler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Handler({})", self.id)
    }
}
