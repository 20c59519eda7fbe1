//! One worker's rdma_cm event channel and open devices. It dispatches their events, and detects
//! removed devices.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet, HashMap},
    io,
    os::fd::{AsRawFd, RawFd},
    rc::{Rc, Weak},
    sync::Once,
    time::{Duration, Instant},
};

use mio::{Interest, unix::SourceFd};
use nix::libc::ENOENT;
use weft_host::{
    filter::{self, allowed_devices},
    netlink,
    sysfs::Sysfs,
};
use weft_protocol::endpoint::memory::Domain;
use weft_rdma::cm::{CmId, Event, EventChannel, EventKind};

use super::{
    acceptor::Listening,
    device::{OpenDevice, Owner},
    device_names,
    lingering::Lingering,
    mailbox::{Input, Mailbox},
    pacer::Pacer,
    pending_accept::LastLookup,
    routes::Routes,
    signal,
};
use crate::{
    End, EndCause, OutOfDescriptors, PortName,
    transport::{Context, Notice, Token},
};

/// The event sources in this stack's tokens. Each open device takes two of the numbers that follow.
const EVENT_CHANNEL: u64 = 0;
const HELPERS: u64 = 1;

/// Events read in one turn, so that a flood of requests cannot starve established connections.
const EVENT_BATCH: usize = 16;
/// Events read to find out why a call has failed, and in each round of a drain.
const CATCH_UP_BATCH: usize = 256;
/// While this many connections wait for the pacer, events stay in the kernel. Otherwise a long flood
/// would have every request time out in that queue.
const MAX_PACED: usize = 1024;
/// How often to check for what raises no event: a client that disconnects before its request is
/// decided, and a device whose removal waits for this process to close it.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Reactor {
    pub(super) context: Rc<Context>,
    pub(super) channel: EventChannel,
    pub(super) routes: Routes,
    pub(super) pacer: Rc<Pacer>,
    pub(super) outgoing: Owner,
    pub(super) lingering: Lingering,
    pub(super) last_lookup: LastLookup,
    pub(super) listeners: RefCell<HashMap<u64, Weak<Listening>>>,
    mailboxes: RefCell<HashMap<u64, Rc<Mailbox>>>,
    devices: RefCell<BTreeMap<u64, Rc<OpenDevice>>>,
    /// Removed devices, until their links have gone and their queue pairs have been destroyed.
    closing: RefCell<Vec<Rc<OpenDevice>>>,
    last_source: Cell<u64>,
    has_events: Cell<bool>,
    present: RefCell<BTreeSet<String>>,
    next_watch: Cell<Instant>,
}

impl Reactor {
    pub(super) fn open(context: Rc<Context>) -> Result<Rc<Self>, End> {
        let present = device_names()?;
        let no_device = |why: String| End::new(EndCause::NoDevice, why);
        let channel = open_channel().map_err(|error| match present.is_empty() {
            true => no_device("this node has no RDMA device".into()),
            false => or_out_of_descriptors(no_device(format!("rdma_cm cannot be used; is rdma_ucm loaded, and /dev/infiniband open to this user? {error}"))),
        })?;
        let routes = register(&context, channel.as_raw_fd(), EVENT_CHANNEL)
            .and_then(|()| {
                Routes::start(mio::Waker::new(&context.registry, Token::Verbs(HELPERS).into())?)
            })
            .map_err(|error| {
                or_out_of_descriptors(no_device(format!("rdma_cm cannot be used: {error}")))
            })?;
        Ok(Rc::new(Self {
            context,
            channel,
            routes,
            pacer: Rc::default(),
            outgoing: Owner::default(),
            lingering: Lingering::default(),
            last_lookup: LastLookup::default(),
            listeners: RefCell::default(),
            mailboxes: RefCell::default(),
            devices: RefCell::default(),
            closing: RefCell::default(),
            last_source: Cell::new(HELPERS),
            has_events: Cell::new(false),
            present: RefCell::new(present),
            next_watch: Cell::new(Instant::now() + WATCH_INTERVAL),
        }))
    }

    /// Why nothing can be bound, if the node has lost every device.
    pub(super) fn no_device_left(&self) -> Option<&'static str> {
        let still_none = || allowed_devices().is_ok_and(|now| now.is_empty());
        (self.present.borrow().is_empty() && still_none()).then(|| match has_excluded_device() {
            true => "every RDMA device of this node is ignored",
            false => "the node's last RDMA device was removed",
        })
    }

    pub(super) fn open_mailbox(&self, sequence: u64) -> Rc<Mailbox> {
        let mailbox = Mailbox::new(self.context.clone(), sequence);
        self.mailboxes.borrow_mut().insert(sequence, mailbox.clone());
        mailbox
    }

    pub(super) fn close_mailbox(&self, mailbox: &Mailbox) {
        self.mailboxes.borrow_mut().remove(&mailbox.sequence);
    }

    /// The device that an id is on, opened at first use.
    pub(super) fn device_of(&self, id: &CmId) -> Result<Rc<OpenDevice>, End> {
        check_port(id)?;
        let name = id.port().map(|(device, _)| device);
        let mut devices = self.devices.borrow_mut();
        if let Some(device) = devices.values().find(|device| Some(device.name()) == name.as_deref())
        {
            return Ok(device.clone());
        }
        let device = id
            .open_device()
            .and_then(|device| OpenDevice::new(device, self.pacer.clone(), self.routes.reporter()));
        let device = Rc::new(device.map_err(|error| or_out_of_descriptors(signal::local(error)))?);
        let first_source = self.last_source.get() + 1;
        for descriptor in device.descriptors() {
            self.last_source.update(|source| source + 1);
            register(&self.context, descriptor, self.last_source.get()).map_err(signal::local)?;
        }
        self.present.borrow_mut().extend(name);
        devices.insert(first_source, device.clone());
        Ok(device)
    }

    pub(super) fn revoke(&self, domain: &Domain, region: &str) {
        let (devices, closing) = (self.devices.borrow(), self.closing.borrow());
        devices.values().chain(&*closing).for_each(|device| device.revoke(domain, region));
    }

    pub(super) fn handle_ready(&self, source: u64) {
        match source {
            EVENT_CHANNEL => self.has_events.set(true),
            HELPERS => {
                for (sequence, end) in self.routes.failures() {
                    self.deliver(sequence, Input::Failed(end));
                }
                self.devices.borrow().values().for_each(|device| device.wake_starved());
            }
            _ => {
                if let Some(device) = self.devices.borrow().get(&(source - 1)) {
                    return device.handle_wakeup();
                }
                let device = self.devices.borrow().get(&source).cloned();
                if let Some(failed) = device.filter(|device| !device.handle_events()) {
                    self.remove_device(failed.name());
                }
            }
        }
    }

    pub(super) fn begin_turn(self: &Rc<Self>, now: Instant) {
        self.pacer.begin_turn();
        self.poll(now, if self.pacer.waiting() < MAX_PACED { EVENT_BATCH } else { 0 });
        self.closing.borrow_mut().retain(|device| {
            device.poll(now);
            Rc::strong_count(device) > 1 || !device.is_idle()
        });
    }

    fn poll(self: &Rc<Self>, now: Instant, max_events: usize) {
        let events = if self.has_events.get() { self.read_events(max_events) } else { Vec::new() };
        // Completions go first, so that a disconnect is never seen before the data that preceded
        // it.
        self.devices.borrow().values().for_each(|device| device.poll(now));
        events.into_iter().for_each(|event| self.dispatch(event));
        self.lingering.poll(now);
        if self.next_watch.get() <= now {
            self.next_watch.set(now + WATCH_INTERVAL);
            self.watch_devices();
            self.mailboxes
                .borrow()
                .values()
                .filter(|mailbox| mailbox.undecided.get())
                .for_each(|mailbox| mailbox.wake());
        }
    }

    /// Reads every event that the kernel holds. Listeners' backlogs are far below the loop's bound.
    pub(super) fn drain(self: &Rc<Self>, now: Instant) {
        self.has_events.set(true);
        for _ in 0..CATCH_UP_BATCH {
            if self.has_events.get() {
                self.poll(now, CATCH_UP_BATCH);
            }
        }
    }

    /// Looks at once for events, and for devices that have gone.
    pub(super) fn catch_up(self: &Rc<Self>, now: Instant) {
        self.has_events.set(true);
        self.poll(now, CATCH_UP_BATCH);
        let sources: Vec<_> = self.devices.borrow().keys().copied().collect();
        sources.into_iter().for_each(|source| self.handle_ready(source));
        self.notice_removals();
    }

    pub(super) fn prepare_to_sleep(&self) -> bool {
        let unarmed =
            self.devices.borrow().values().filter(|device| !device.prepare_to_sleep()).count();
        unarmed == 0 && !self.has_events.get() && self.pacer.waiting() == 0
    }

    pub(super) fn poll_timeout(&self) -> Instant {
        let (devices, closing) = (self.devices.borrow(), self.closing.borrow());
        devices
            .values()
            .chain(&*closing)
            .filter_map(|device| device.poll_timeout())
            .chain(self.lingering.poll_timeout())
            .fold(self.next_watch.get(), Instant::min)
    }

    fn read_events(&self, max_events: usize) -> Vec<Event> {
        let mut events = Vec::new();
        while events.len() < max_events {
            let Ok(Some(event)) = self.channel.poll() else {
                self.has_events.set(false);
                break;
            };
            events.push(self.adopt_request(event));
        }
        events
    }

    /// Gives a request's id its own token at once, since the next event may already be about it.
    fn adopt_request(&self, mut event: Event) -> Event {
        if let EventKind::ConnectRequest(id) = &mut event.kind {
            id.set_token(Token::Connection(self.context.next_sequence()).into());
        }
        event
    }

    fn dispatch(self: &Rc<Self>, event: Event) {
        let removed = matches!(event.kind, EventKind::DeviceRemoval);
        let device = match event.token.into() {
            Token::Listener(listener) => {
                let Some(listening) =
                    self.listeners.borrow().get(&listener).and_then(Weak::upgrade)
                else {
                    return;
                };
                listening.handle_event(self, event);
                listening.device.clone()
            }
            Token::Connection(sequence) => {
                self.deliver(sequence, Input::Cm(event));
                let mailboxes = self.mailboxes.borrow();
                mailboxes
                    .get(&sequence)
                    .filter(|_| removed)
                    .and_then(|mailbox| mailbox.device.borrow().clone())
            }
            Token::Verbs(_) | Token::Messaging(_) => None,
        };
        if let Some(name) = device.filter(|_| removed) {
            self.remove_device(&name);
        }
    }

    fn deliver(&self, sequence: u64, input: Input) {
        if let Some(mailbox) = self.mailboxes.borrow().get(&sequence) {
            mailbox.push(input);
        }
    }

    fn notice_removals(&self) {
        if let Ok(present) = allowed_devices() {
            let before = self.present.replace(present.clone());
            if before != present {
                self.channel.forget_devices();
            }
            before.difference(&present).for_each(|name| self.remove_device(name));
        }
    }

    fn watch_devices(&self) {
        self.notice_removals();
        for device in self.devices.borrow().values() {
            device.maintain_domains();
            if self.pacer.waiting() == 0 {
                device.free_spare_receives();
            }
        }
        // After a failed read, epoll does not report the events that the channel still has.
        self.has_events.set(true);
    }

    /// Ends everything on a device. Its disposal thread closes it after the last of its links has gone.
    fn remove_device(&self, name: &str) {
        self.devices.borrow_mut().retain(|_, device| {
            let is_removed = device.name() == name;
            self.closing.borrow_mut().extend(is_removed.then(|| device.clone()));
            !is_removed
        });
        for mailbox in self.mailboxes.borrow().values() {
            if mailbox.device.borrow_mut().take_if(|device| device == name).is_some() {
                mailbox.push(Input::Failed(End::new(EndCause::DeviceRemoved, name)));
            }
        }
        for listening in self.listeners.borrow().values().filter_map(Weak::upgrade) {
            if listening.device.as_deref() == Some(name) {
                listening.lose(format!("the RDMA device {name} was removed"));
            }
        }
        self.context.post(Notice::BindingsStale);
    }
}

/// Refuses an id on a port that weft leaves alone. Having the id does not open its device.
pub(super) fn check_port(id: &CmId) -> Result<(), End> {
    match id.port().map(|(device, number)| PortName { device, number }) {
        // A refusal is checked again, since the last survey may be from before a reload.
        Some(port)
            if !filter::last().allows_port(&port) && !filter::current().allows_port(&port) =>
        {
            Err(End::new(EndCause::NoDevice, format!("{port} is ignored")))
        }
        _ => Ok(()),
    }
}

fn open_channel() -> Result<EventChannel, weft_rdma::Error> {
    static LOAD: Once = Once::new();
    EventChannel::new().or_else(|error| {
        if error.code() != Some(ENOENT) {
            return Err(error);
        }
        LOAD.call_once(netlink::rdma::load_rdma_cm);
        EventChannel::new()
    })
}

fn has_excluded_device() -> bool {
    let filter = filter::current();
    Sysfs::default().verbs_devices().is_ok_and(|all| all.iter().any(|it| !filter.allows(it)))
}

/// Replaces `end` if descriptors have run out, because rdma-core does not report that cause.
fn or_out_of_descriptors(end: End) -> End {
    OutOfDescriptors::check().map_or_else(End::from, |()| end)
}

fn register(context: &Context, descriptor: RawFd, source: u64) -> io::Result<()> {
    context.registry.register(
        &mut SourceFd(&descriptor),
        Token::Verbs(source).into(),
        Interest::READABLE,
    )
}
