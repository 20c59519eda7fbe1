//! An open device: its completion queue, its protection domains and its queue pairs.
//!
//! A device has one completion queue. Each listener has a protection domain and a shared receive
//! queue on each device, and all outgoing connections share another such pair.
//!
//! Regions are in protection domains that hold nothing else: one for a listener's clients that
//! proved a key, one for its other clients, and one for each outgoing connection. Since a
//! listener's clients share a domain, one that uses its regions reads a rendezvous through a memory
//! window of type 2, which is bound to its own queue pair. On a device without such windows, or
//! before that client's first access, the listener sends it large messages by zero copy instead.

use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, VecDeque},
    os::fd::{AsRawFd, RawFd},
    rc::{Rc, Weak},
    sync::Arc,
    time::{Duration, Instant},
};

use weft_protocol::endpoint::{MAX_RAW_VERBS_MESSAGE, memory};
use weft_rdma::{
    Error,
    cm::KeptId,
    verbs::{
        AsyncEvent, Buffer, BufferPool, Completion, CompletionQueue, Device, Disposal,
        ProtectionDomain, QueuePair, Receives, SharedReceiveQueue, WorkKind,
    },
};

use super::{
    mailbox::{Input, Mailbox},
    pacer::Pacer,
    remote_domain::{Registrar, RemoteDomain},
    routes::Reporter,
    signal,
};
use crate::Protocol;

pub(super) const BUFFER_LEN: usize = MAX_RAW_VERBS_MESSAGE;
/// The depth of a domain's shared receive queue: 1 MiB. A peer's send window relies on it, so that
/// one connection alone never finds the queue empty.
///
/// Limit (Listeners and connections): Posted receives that a listener takes on each device.
/// Past it: The sender's device retries.
const SHARED_RECEIVES: usize = 64;
/// A raw connection has its own receive queue, because leaving buffers unposted is its only flow
/// control.
///
/// Limit (Listeners and connections): Posted receives that a raw connection takes.
/// Past it: The sender's device retries.
const RAW_RECEIVES: usize = 4;
/// The depth of each connection's receive queue on a device without shared ones. The completion
/// queue has room for 1,536 such connections.
///
/// Limit (Listeners and connections): Posted receives that a `weft` connection takes, on a device
/// without shared receive queues.
/// Past it: The sender's device retries.
const UNSHARED_RECEIVES: usize = 8;
/// While connections wait for the pacer, this many share one registration of their own receives.
const RECEIVE_POOLS_AT_ONCE: usize = 8;
pub(super) const SEND_DEPTH: usize = 32;
/// A domain's send buffers grow by `SEND_DEPTH` at a time, up to 32 MiB.
const MAX_SEND_BUFFERS: usize = 2048;
/// How long a queue pair is left to flush before it is destroyed: far longer than a flush takes.
/// One that is destroyed before its last completion leaks a shared receive buffer, and not every
/// device announces that completion.
const FLUSH_WAIT: Duration = Duration::from_millis(100);
/// Queue pairs are best created and destroyed while a peer is busy with a request or its answer.
/// This is how long a spare or a flushed one waits for such a moment.
const IDLE_WORK_DELAY: Duration = Duration::from_millis(100);

/// Identifies a domain's owner: a listener, or all outgoing connections.
pub(super) type Owner = Rc<()>;

/// A protection domain, with the buffers that its connections share. Peers have no remote access to
/// it.
pub(super) struct Domain {
    pub(super) protection: Arc<ProtectionDomain>,
    send_buffers: Rc<BufferPool>,
    /// False for a while after memory could not be locked. The pool then keeps its size.
    may_grow: Cell<bool>,
    shared_receives: RefCell<Option<Rc<SharedReceiveQueue>>>,
    /// Buffers for the next queue pairs that have their own receive queues.
    spare_receives: RefCell<Vec<Rc<BufferPool>>>,
}

impl Domain {
    /// A send buffer, unless the queue pair should wait for one. Half of the pool is kept for queue
    /// pairs that have none, so that peers that have stopped acknowledging cannot hold it all.
    fn send_buffer(&self, queue_pair: &QueuePair) -> Option<Buffer> {
        let has_none = queue_pair.sends_in_flight() == 0;
        self.unreserved_send_buffer()
            .or_else(|| has_none.then(|| self.send_buffers.take()).flatten())
    }

    /// A send buffer from the unreserved half of the pool.
    pub(super) fn unreserved_send_buffer(&self) -> Option<Buffer> {
        if self.is_scarce() { None } else { self.send_buffers.take() }
    }

    /// A queue pair's own receive buffers. It also registers some for the `waiting` that follow.
    fn own_receives(&self, depth: usize, waiting: usize) -> Result<Rc<BufferPool>, Error> {
        let mut spare = self.spare_receives.borrow_mut();
        if spare.is_empty() && waiting >= RECEIVE_POOLS_AT_ONCE {
            let pools =
                BufferPool::several(&self.protection, BUFFER_LEN, depth, RECEIVE_POOLS_AT_ONCE);
            // Near the limit on locked memory, one pool may still fit.
            *spare = pools.unwrap_or_default();
        }
        let pool = spare.pop_if(|pool| pool.capacity() == depth);
        pool.map_or_else(|| BufferPool::new(&self.protection, BUFFER_LEN, depth), Ok)
    }

    fn is_scarce(&self) -> bool {
        self.send_buffers.in_use() >= self.send_buffers.capacity() / 2
    }

    fn should_grow(&self) -> bool {
        self.is_scarce() && self.may_grow.get() && self.send_buffers.capacity() < MAX_SEND_BUFFERS
    }
}

/// The latest connection set-up. While others follow it closely, a spare queue pair is created in
/// advance.
struct LatestSetup {
    until: Instant,
    domain: Weak<Domain>,
    spare: Option<QueuePair>,
}

struct Flushing {
    until: Instant,
    queue_pair: QueuePair,
    id: Option<KeptId>,
}

pub(super) struct OpenDevice {
    device: Arc<Device>,
    pub(super) pacer: Rc<Pacer>,
    registrar: Rc<Registrar>,
    completions: Rc<CompletionQueue>,
    armed: Cell<bool>,
    domains: RefCell<Vec<(Weak<()>, Rc<Domain>)>>,
    remote_domains: RefCell<Vec<Weak<RemoteDomain>>>,
    mailboxes: RefCell<HashMap<u32, Rc<Mailbox>>>,
    flushing: RefCell<VecDeque<Flushing>>,
    disposal: RefCell<Disposal>,
    latest: RefCell<Option<LatestSetup>>,
    starved: RefCell<Vec<Weak<Mailbox>>>,
    polled: RefCell<Vec<Completion>>,
}

impl OpenDevice {
    pub(super) fn new(device: Device, pacer: Rc<Pacer>, reporter: Reporter) -> Result<Self, Error> {
        let device = Arc::new(device.with_disposal_thread());
        let (armed, domains, remote_domains, mailboxes, flushing, starved, polled) =
            Default::default();
        Ok(Self {
            completions: CompletionQueue::new(&device)?,
            device,
            pacer,
            registrar: Registrar::new(reporter).into(),
            armed,
            domains,
            remote_domains,
            mailboxes,
            flushing,
            disposal: RefCell::default(),
            latest: RefCell::default(),
            starved,
            polled,
        })
    }

    pub(super) fn name(&self) -> &str {
        self.device.name()
    }

    pub(super) fn verbs(&self) -> &Device {
        &self.device
    }

    pub(super) fn has_atomics(&self) -> bool {
        self.device.has_atomics()
    }

    /// The descriptors for [`Self::handle_events`] and for [`Self::handle_wakeup`].
    pub(super) fn descriptors(&self) -> [RawFd; 2] {
        [self.device.as_raw_fd(), self.completions.as_raw_fd()]
    }

    pub(super) fn has_domain(&self, owner: &Owner) -> bool {
        self.domains.borrow().iter().any(|(other, _)| other.as_ptr() == Rc::as_ptr(owner))
    }

    /// Whether it has no queue pair left to destroy.
    pub(super) fn is_idle(&self) -> bool {
        self.flushing.borrow().is_empty() && !self.disposal.borrow().is_busy()
    }

    /// Makes a queue pair in the owner's domain, whose completions go to `mailbox`.
    pub(super) fn create_queue_pair(
        &self,
        owner: &Owner,
        protocol: Protocol,
        mailbox: &Rc<Mailbox>,
    ) -> Result<(QueuePair, Rc<Domain>), Error> {
        let domain = self.domain(owner)?;
        let spare = (protocol == Protocol::Weft).then(|| self.take_spare(&domain)).flatten();
        let queue_pair = spare.map_or_else(|| self.new_queue_pair(&domain, protocol), Ok)?;
        self.mailboxes.borrow_mut().insert(queue_pair.number(), mailbox.clone());
        Ok((queue_pair, domain))
    }

    /// Destroys flushed queue pairs and creates a spare one, while a connection in `domain` waits
    /// for its peer.
    pub(super) fn work_ahead(&self, domain: &Rc<Domain>, protocol: Protocol) {
        let now = Instant::now();
        self.destroy_flushed(now);
        // A raw queue pair has its own buffers, which are too costly to lock speculatively.
        if protocol == Protocol::Weft {
            let domain_ref = Rc::downgrade(domain);
            let follows = self.latest.take().is_some_and(|it| it.domain.ptr_eq(&domain_ref));
            // If this fails, the next connection tries again, and reports why.
            let spare = follows.then(|| self.new_queue_pair(domain, protocol).ok()).flatten();
            self.latest.replace(Some(LatestSetup {
                until: now + IDLE_WORK_DELAY,
                domain: domain_ref,
                spare,
            }));
        }
    }

    fn take_spare(&self, domain: &Rc<Domain>) -> Option<QueuePair> {
        let mut latest = self.latest.borrow_mut();
        latest.as_mut().filter(|it| it.domain.as_ptr() == Rc::as_ptr(domain))?.spare.take()
    }

    fn new_queue_pair(&self, domain: &Domain, protocol: Protocol) -> Result<QueuePair, Error> {
        let mut shared = domain.shared_receives.borrow_mut();
        let own = |depth| {
            let buffers = domain.own_receives(depth, self.pacer.waiting())?;
            Ok::<_, Error>(Receives::Own { completions: &self.completions, buffers })
        };
        let receives = match (protocol, &mut *shared) {
            (Protocol::Raw, _) => own(RAW_RECEIVES)?,
            _ if !self.device.can_share_receives(SHARED_RECEIVES) => own(UNSHARED_RECEIVES)?,
            (Protocol::Weft, Some(queue)) => Receives::Shared(queue),
            (Protocol::Weft, absent) => Receives::Shared(absent.insert(SharedReceiveQueue::new(
                &domain.protection,
                &self.completions,
                BUFFER_LEN,
                SHARED_RECEIVES,
            )?)),
        };
        QueuePair::new(&domain.protection, SEND_DEPTH, receives)
    }

    /// Makes a queue pair for one-sided access, whose completions go to `mailbox`.
    pub(super) fn create_lane(
        &self,
        protection: &Arc<ProtectionDomain>,
        depth: usize,
        mailbox: &Rc<Mailbox>,
    ) -> Result<QueuePair, Error> {
        let queue_pair = QueuePair::new(protection, depth, Receives::Nothing(&self.completions))?;
        self.mailboxes.borrow_mut().insert(queue_pair.number(), mailbox.clone());
        Ok(queue_pair)
    }

    /// A remote-access domain that no other connection shares, and that has no regions.
    pub(super) fn private_remote_domain(&self) -> Result<Rc<RemoteDomain>, Error> {
        RemoteDomain::new(&self.device, self.registrar.clone(), memory::Domain::default())
            .map(Rc::new)
    }

    pub(super) fn remote_domain(&self, domain: &memory::Domain) -> Result<Rc<RemoteDomain>, Error> {
        if let Some(remote_domain) = self.find_remote_domain(domain) {
            return Ok(remote_domain);
        }
        let remote_domain =
            Rc::new(RemoteDomain::new(&self.device, self.registrar.clone(), domain.clone())?);
        let mut remote_domains = self.remote_domains.borrow_mut();
        remote_domains.retain(|remote_domain| remote_domain.strong_count() > 0);
        remote_domains.push(Rc::downgrade(&remote_domain));
        Ok(remote_domain)
    }

    pub(super) fn revoke(&self, domain: &memory::Domain, region: &str) {
        if let Some(remote_domain) = self.find_remote_domain(domain) {
            remote_domain.revoke(region);
        }
    }

    /// Stops a queue pair, and destroys it once its work has been flushed, and `id` with it.
    pub(super) fn destroy_after_flush(&self, queue_pair: QueuePair, id: Option<KeptId>) {
        self.mailboxes.borrow_mut().remove(&queue_pair.number());
        if queue_pair.flush().is_ok() {
            let until = Instant::now() + FLUSH_WAIT;
            self.flushing.borrow_mut().push_back(Flushing { until, queue_pair, id });
        }
    }

    /// A buffer, if the queue pair may post now. If not, its connection is woken when it may.
    pub(super) fn room_to_send(
        &self,
        queue_pair: &QueuePair,
        domain: &Domain,
        mailbox: &Rc<Mailbox>,
    ) -> Option<Buffer> {
        if queue_pair.can_send() && domain.should_grow() && self.pacer.admit(mailbox) {
            domain.may_grow.set(domain.send_buffers.grow().is_ok());
        }
        let buffer = queue_pair.can_send().then(|| domain.send_buffer(queue_pair)).flatten();
        // A queue pair with sends in flight is woken by their completions.
        if buffer.is_none() && queue_pair.sends_in_flight() == 0 {
            self.wake_later(mailbox);
        }
        buffer
    }

    /// Wakes the connection once a send has completed, or a region has been registered.
    pub(super) fn wake_later(&self, mailbox: &Rc<Mailbox>) {
        if !mailbox.starved.replace(true) {
            self.starved.borrow_mut().push(Rc::downgrade(mailbox));
        }
    }

    pub(super) fn handle_wakeup(&self) {
        self.completions.clear_wakeups();
        self.armed.set(false);
    }

    /// Handles the device's asynchronous events. Returns false if the device has failed.
    pub(super) fn handle_events(&self) -> bool {
        while let Some(event) = self.device.poll_event() {
            match event {
                AsyncEvent::Fatal => return false,
                AsyncEvent::QueuePairFailed { number, by_peer } => {
                    // Deliver completions first, because they report the cause more exactly.
                    self.dispatch_completions();
                    self.deliver(
                        number,
                        Input::PairFailed(number, signal::of_failed_pair(by_peer)),
                    );
                }
                AsyncEvent::Port(..) | AsyncEvent::Other => {}
            }
        }
        true
    }

    pub(super) fn poll(&self, now: Instant) {
        self.dispatch_completions();
        self.latest.borrow_mut().take_if(|latest| latest.until <= now);
        if self.destroy_deadline().is_some_and(|deadline| deadline <= now) {
            self.destroy_flushed(now);
        }
        if self.disposal.borrow_mut().collect() {
            self.wake_starved();
        }
    }

    fn destroy_deadline(&self) -> Option<Instant> {
        self.flushing.borrow().front().map(|first| first.until + IDLE_WORK_DELAY)
    }

    fn destroy_flushed(&self, now: Instant) {
        // Their last completions hold shared receive buffers.
        self.dispatch_completions();
        let mut flushing = self.flushing.borrow_mut();
        while let Some(due) = flushing.pop_front_if(|first| first.until <= now) {
            let is_in_background = self.disposal.borrow_mut().destroy(due.queue_pair, due.id);
            self.wake_starved();
            // The worker has waited for this one, so the rest are left for its next turns.
            if !is_in_background {
                break;
            }
        }
    }

    pub(super) fn prepare_to_sleep(&self) -> bool {
        let was_armed = self.armed.replace(true);
        if !was_armed {
            self.completions.arm();
        }
        was_armed
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        let spare_expiry = self.latest.borrow().as_ref().map(|latest| latest.until);
        let collection = self.disposal.borrow().is_busy().then(|| Instant::now() + IDLE_WORK_DELAY);
        [spare_expiry, collection, self.destroy_deadline()].into_iter().flatten().min()
    }

    /// Drops the domains of closed listeners, whose connections keep their own references, and lets
    /// the other pools try to grow again.
    pub(super) fn maintain_domains(&self) {
        let mut domains = self.domains.borrow_mut();
        domains.retain(|(owner, _)| owner.strong_count() > 0);
        domains.iter().for_each(|(_, domain)| domain.may_grow.set(true));
    }

    pub(super) fn free_spare_receives(&self) {
        self.domains.borrow().iter().for_each(|(_, domain)| drop(domain.spare_receives.take()));
    }

    fn find_remote_domain(&self, domain: &memory::Domain) -> Option<Rc<RemoteDomain>> {
        self.remote_domains
            .borrow()
            .iter()
            .filter_map(Weak::upgrade)
            .find(|remote_domain| remote_domain.domain == *domain)
    }

    fn domain(&self, owner: &Owner) -> Result<Rc<Domain>, Error> {
        self.maintain_domains();
        let mut domains = self.domains.borrow_mut();
        if let Some((_, domain)) =
            domains.iter().find(|(other, _)| other.as_ptr() == Rc::as_ptr(owner))
        {
            return Ok(domain.clone());
        }
        let protection = ProtectionDomain::new(&self.device)?;
        let send_buffers = BufferPool::new(&protection, BUFFER_LEN, SEND_DEPTH)?;
        let (shared_receives, spare_receives) = Default::default();
        let may_grow = Cell::new(true);
        let domain =
            Rc::new(Domain { protection, send_buffers, may_grow, shared_receives, spare_receives });
        domains.push((Rc::downgrade(owner), domain.clone()));
        Ok(domain)
    }

    /// Delivers every completion to its mailbox. The loop ends, because nothing is reposted until
    /// the completions are dropped.
    fn dispatch_completions(&self) {
        let mut polled = self.polled.borrow_mut();
        while self.completions.poll(&mut polled) {}
        if polled.iter().any(|completion| completion.kind == WorkKind::Send) {
            self.wake_starved();
        }
        for completion in polled.drain(..) {
            self.deliver(completion.qp_number, Input::Completion(completion));
        }
    }

    fn deliver(&self, qp_number: u32, input: Input) {
        if let Some(mailbox) = self.mailboxes.borrow().get(&qp_number) {
            mailbox.push(input);
        }
    }

    pub(super) fn wake_starved(&self) {
        for mailbox in self.starved.borrow_mut().drain(..).filter_map(|mailbox| mailbox.upgrade()) {
            mailbox.starved.set(false);
            mailbox.wake();
        }
    }
}
