//! Updates a port's link, engine and cache when its addresses or its subnet manager change.

use std::{mem, time::Instant};

use weft_protocol::sa::{Location, PortState, pkey_index};

use super::{
    Port,
    driver::MadSink,
    link::{Attachment, Link},
    port::State,
};

/// The result of scanning one port.
pub(super) struct ScanResult {
    pub attachment: Attachment,
    pub began: Instant,
    /// The port raises no events, so it must be probed for changes.
    pub needs_probes: bool,
}

impl ScanResult {
    pub(super) fn new(attachment: Attachment) -> Self {
        Self { attachment, began: Instant::now(), needs_probes: false }
    }
}

impl State {
    /// Why the port cannot be used.
    pub(super) fn problem(&self) -> Option<&str> {
        self.fault.as_deref().or(problem(self.attachment.location))
    }

    /// Adopts the location that a probe has found.
    pub(super) fn follow_locator(&mut self) {
        let location = self.locator.location();
        self.set_attachment(Attachment { location, ..self.attachment.clone() });
    }

    /// Tells the cache what has changed, and sends again whatever can no longer get its reply.
    pub(super) fn set_attachment(&mut self, new: Attachment) {
        let old = mem::replace(&mut self.attachment, new.clone());
        // An unconfigured port's addresses are meaningless: some adapters show the LID 65535.
        if problem(new.location).is_some() {
            return;
        }
        self.cache.set_local(&new.local());
        let sm_lid = new.location.sm_lid;
        let route = |at: &Attachment| (at.location, pkey_index(&at.pkeys));
        if self.last_sm_lid.replace(sm_lid).is_some_and(|last| last != sm_lid) {
            self.handle_sm_restart();
            self.engine.handle_sm_change(Instant::now());
        } else if route(&old) != route(&new) {
            self.engine.resend_all(Instant::now());
        }
    }

    pub(super) fn handle_sm_restart(&mut self) {
        self.cache.handle_sm_change(Instant::now());
        self.engine.handle_sm_restart();
    }
}

fn problem(location: Location) -> Option<&'static str> {
    match location.state {
        PortState::Down => Some("the link is down: check the cable and the switch port"),
        PortState::Active if location.sm_lid.0 != 0 => None,
        PortState::Active | PortState::Initializing => {
            Some("no subnet manager has configured the port: check that one is running")
        }
    }
}

impl Port {
    /// Records what a scan found. If the port is not down and has no link, opens one.
    pub(super) fn attach(
        &self,
        scan: ScanResult,
        open: impl FnOnce(MadSink) -> Result<Box<dyn Link>, String>,
    ) {
        let ScanResult { attachment, began, needs_probes } = scan;
        let (found, mut fault) = (attachment.location, None);
        let mut linked = self.link().as_ref().is_some_and(|link| !link.is_broken());
        if !linked && found.state != PortState::Down {
            self.set_link(None);
            match open(MadSink::of(self)) {
                Ok(link) => {
                    self.set_link(Some(link));
                    linked = true;
                }
                Err(error) => fault = problem(found).is_none().then_some(error),
            }
        }
        self.update(|state| {
            state.fault = fault;
            state.locator.set_probing(began, linked && needs_probes);
            state.locator.handle_scan(began, found);
            state.set_attachment(Attachment { location: state.locator.location(), ..attachment });
        });
        self.0.wake.notify_one();
    }

    /// Closes the port, until it is attached again.
    pub(super) fn detach(&self, fault: &str) {
        self.update(|state| {
            state.fault = Some(fault.into());
            state.locator.set_probing(Instant::now(), false);
        });
        self.set_link(None);
    }

    pub(super) fn stop(&self) {
        self.update(|state| state.stopped = true);
        self.detach("the SA engine has stopped");
    }
}
