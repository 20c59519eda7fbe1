//! The handle that a worker's user holds on a connection.

use std::{fmt, future::poll_fn, rc::Rc, time::Instant};

use weft_protocol::endpoint::{Completion, MAX_PROXIES};

use crate::{
    ConnectionInfo, End, EndCause, Error, Id, Message, Operation, OperationId, OperationKind,
    Output, Payload, Pending, Proxy, ProxyId, RemoteRegion, Sending, TagFilter, TransferError,
    engine::SharedConnection, pending::failure, timing::TimingProxy,
};

/// A reliable, ordered link to one peer. The worker owns it: dropping this handle does not close it.
///
/// Operations are posted when they are called, even before the connection is established, and
/// complete in that order. A message never overtakes an access to memory, so it can announce a put:
///
/// ```
/// # use weft::{Grantee, RegionOptions, Rights};
/// # include!("../doc/connected.rs");
/// # fn main() { with_connection(|node, client, server| async move {
/// # let results = node.register(RegionOptions::new("results", 4096))?;
/// # node.grant("results", &Grantee::Listener("example".into()), Rights::WRITE)?;
/// client.region("results").put(0, "42").detach()?;
/// client.send(1, "done").detach()?;
/// client.flush().await?;
///
/// server.receive(1).await?;
/// assert_eq!(results.read(0, 2)?, "42");
/// # Ok(()) }).unwrap() }
/// ```
#[derive(Clone)]
pub struct Connection(pub(crate) Rc<SharedConnection>);

impl Connection {
    /// Its id.
    pub fn id(&self) -> Id {
        self.0.id
    }

    /// Describes it as it is now.
    pub fn info(&self) -> ConnectionInfo {
        self.0.entry().info()
    }

    /// Waits until it has been established, or has ended without that.
    pub async fn established(&self) -> Result<(), End> {
        self.0
            .wait_for(
                |entry| if entry.was_established() { Some(Ok(())) } else { entry.end().map(Err) },
            )
            .await
    }

    /// Waits until it has ended.
    pub async fn ended(&self) -> End {
        self.0.wait_for(|entry| entry.end()).await
    }

    /// Queues a message of up to 64 MiB. The future finishes when the transport has taken its last
    /// byte; [`Self::flush`] and [`Self::close`] confirm that the peer has it.
    pub fn send(&self, tag: u64, payload: impl Into<Payload>) -> Sending {
        self.post(Operation::Send { tag, payload: payload.into() }, |_| Some(()))
    }

    /// Queues a message of up to 128 KiB for the peer's [`Handler`](crate::Handler) with this id.
    pub fn send_active(&self, handler: u16, payload: impl Into<Payload>) -> Sending {
        self.post(Operation::SendActive { handler, payload: payload.into() }, |_| Some(()))
    }

    /// The peer's region with this name. The peer is not asked until it is used.
    pub fn region(&self, name: &str) -> RemoteRegion {
        RemoteRegion { connection: self.clone(), name: name.into() }
    }

    /// Finishes when every earlier operation has reached the peer. It fails with the first error of
    /// the operations that were [detached](Pending::detach) and that no flush has reported.
    pub fn flush(&self) -> Pending<()> {
        self.post(Operation::Flush, |_| Some(()))
    }

    /// Holds later operations back until every earlier one has completed.
    pub fn fence(&self) -> Result<(), TransferError> {
        self.post(Operation::Fence, |_| Some(())).detach()
    }

    /// Finishes when the peer's worker answers, without waiting for other operations.
    pub fn check(&self) -> Pending<()> {
        self.post(Operation::Check, |_| Some(()))
    }

    /// Fails every operation that has not begun with [`TransferError::Cancelled`], and counts them.
    pub fn purge(&self) -> usize {
        self.0.update(|endpoint| endpoint.purge())
    }

    /// Puts a proxy in front of the connection's lanes and earlier proxies, for every later operation.
    ///
    /// It runs inside the worker's event loop, so it must neither block nor panic. It must be
    /// `Send` so that it cannot hold a handle and re-enter the worker.
    ///
    /// ```
    /// # use weft::{Operation, OperationId, Proxy, TransferError, Verdict};
    /// struct OnlyTag(u64);
    ///
    /// impl Proxy for OnlyTag {
    ///     fn post(&mut self, _: OperationId, operation: &mut Operation) -> Verdict {
    ///         match operation {
    ///             Operation::Send { tag, .. } if *tag != self.0 => Verdict::Refuse("wrong tag".into()),
    ///             _ => Verdict::Forward,
    ///         }
    ///     }
    /// }
    ///
    /// # include!("../doc/connected.rs");
    /// # fn main() { with_connection(|_, connection, _| async move {
    /// let proxy = connection.add_proxy(OnlyTag(1))?;
    /// assert!(matches!(connection.send(2, "no").await, Err(TransferError::Refused(_))));
    /// connection.remove_proxy(proxy);
    /// connection.send(2, "yes").await?;
    /// # Ok(()) }).unwrap() }
    /// ```
    pub fn add_proxy(&self, proxy: impl Proxy + Send + 'static) -> Result<ProxyId, Error> {
        self.add_boxed_proxy(Box::new(proxy))
    }

    /// Removes a proxy from any position. The operations that it has forwarded continue. Returns
    /// false if it was not there.
    pub fn remove_proxy(&self, proxy: ProxyId) -> bool {
        self.0.entry_mut().endpoint.remove_proxy(proxy)
    }

    /// Adds or removes the proxy that fills [`ConnectionInfo::timings`]. Adding it resets the
    /// timings, unless it is on already.
    pub fn set_timing(&self, on: bool) -> Result<(), Error> {
        let current = self.0.entry().timing_proxy;
        match current {
            None if on => {
                let timing = Box::<TimingProxy>::default();
                let (timings, proxy) = (timing.timings.clone(), self.add_boxed_proxy(timing)?);
                let mut entry = self.0.entry_mut();
                (entry.timing_proxy, entry.timings) = (Some(proxy), Some(timings));
            }
            Some(proxy) if !on => {
                self.remove_proxy(proxy);
                self.0.entry_mut().timing_proxy = None;
            }
            _ => {}
        }
        Ok(())
    }

    /// Receives the oldest message that passes the filter. Cancelling this consumes nothing.
    pub async fn receive(&self, filter: impl Into<TagFilter>) -> Result<Message, TransferError> {
        self.claim(filter).await.map(Claim::consume)
    }

    /// Like [`Self::receive`], but the message keeps its place until the claim is consumed.
    pub async fn claim(&self, filter: impl Into<TagFilter>) -> Result<Claim, TransferError> {
        let filter = filter.into();
        let id = self.0.entry_mut().endpoint.receive(filter)?;
        self.0.entry_mut().waiters.expect(id, false);
        self.0.update(|_| ());
        let receive = PostedReceive { connection: self.clone(), id, consumed: false };
        match poll_fn(|context| self.0.entry_mut().waiters.poll(id, context)).await {
            Completion::Claimed(message) => Ok(Claim { message, receive }),
            other => Err(failure(other)),
        }
    }

    /// Finishes what is queued, closes, and waits for the end. [`EndCause::Closed`] means that a weft
    /// peer has every message.
    pub async fn close(&self) -> End {
        self.0.update(|endpoint| endpoint.close(Instant::now()));
        self.ended().await
    }

    /// Ends it at once, and fails whatever is queued.
    pub fn abort(&self) {
        self.0.update(|endpoint| endpoint.abort(Instant::now(), EndCause::Aborted.into()));
    }

    /// Once it has ended, drops the messages that no receive has claimed, and counts them.
    ///
    /// Nothing else drops them. While too many are unread, their listener refuses requests, or
    /// [`Node::connect`](crate::Node::connect) fails with [`Error::UnreadMessages`].
    pub fn discard_unread(&self) -> u64 {
        let count = self.0.update(|it| if it.end().is_some() { it.discard_unread() } else { 0 });
        self.0.entry_mut().discarded += count;
        count
    }

    #[inline]
    pub(crate) fn post<T>(
        &self,
        operation: Operation,
        convert: fn(Output) -> Option<T>,
    ) -> Pending<T> {
        let (kind, mut entry) = (operation.kind(), self.0.entry_mut());
        let posted = entry.endpoint.post(operation).map_err(Box::new);
        if let Ok(id) = posted {
            entry.waiters.expect(id, kind == OperationKind::Flush);
        }
        drop(entry);
        self.0.update(|_| ());
        Pending::new(self.clone(), posted, convert)
    }

    pub(crate) fn claim_active(self, handler: u16) -> Option<Claim> {
        let (id, message) = self.0.entry_mut().endpoint.claim_active(handler)?;
        Some(Claim { message, receive: PostedReceive { connection: self, id, consumed: false } })
    }

    fn add_boxed_proxy(&self, proxy: Box<dyn Proxy>) -> Result<ProxyId, Error> {
        let mut entry = self.0.entry_mut();
        entry.end().map_or(Ok(()), Err)?;
        entry
            .endpoint
            .add_proxy(proxy)
            .ok_or(Error::Limit { what: "proxies on this connection", limit: MAX_PROXIES })
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection({})", self.id())
    }
}

/// A message that no other receive can take. Dropping this returns it to its place.
#[derive(Debug)]
pub struct Claim {
    message: Message,
    receive: PostedReceive,
}

impl Claim {
    /// The message.
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// The connection that holds it.
    pub fn connection(&self) -> &Connection {
        &self.receive.connection
    }

    /// Removes the message from the connection, which frees its credit for the peer.
    pub fn consume(mut self) -> Message {
        self.receive.consumed = true;
        self.message
    }
}

/// Consumes or cancels its receive when it is dropped.
#[derive(Debug)]
struct PostedReceive {
    connection: Connection,
    id: OperationId,
    consumed: bool,
}

impl Drop for PostedReceive {
    fn drop(&mut self) {
        self.connection.0.entry_mut().waiters.forget(self.id);
        self.connection.0.update(|endpoint| match self.consumed {
            true => endpoint.consume(self.id),
            false => endpoint.cancel_receive(self.id),
        });
    }
}
