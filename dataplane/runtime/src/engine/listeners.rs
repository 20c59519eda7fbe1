//! Creating, changing and closing listeners.
//!
//! Waiting requests and the list of devices are polled each second. The kernel raises no event when
//! a client abandons a request, and may raise none when a device is removed.

use std::time::{Duration, Instant};

use weft_protocol::listener::{Admission, Verdict};

use super::{
    Engine, Timer, bindings::Bindings, interfaces::Interfaces, regions::Domains, requests::Request,
};
use crate::{
    BindErrorKind, Error, Event, Grantee, ListenerInfo, ListenerOptions, Protocol, Rules,
    Transport, error::Result,
};

/// Bounded because each listener has a metric label, and is checked every second.
///
/// Limit (Listeners and connections): Listeners.
/// Past it: `LIMIT_REACHED`. A configuration file with more is refused.
const MAX_LISTENERS: usize = 1024;
/// How often listeners check for addresses and devices that have gone or come back.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Listener {
    pub(super) name: String,
    pub(super) protocol: Protocol,
    pub(super) echo: bool,
    pub(super) domains: Domains,
    pub(super) admission: Admission<Request>,
    pub(super) timer: Option<Instant>,
    /// Set while the requests that its transports still held are being rejected.
    pub(super) closing: bool,
    bindings: Bindings,
}

impl Listener {
    fn info(&self) -> ListenerInfo {
        ListenerInfo {
            name: self.name.clone(),
            address: self.bindings.address.clone(),
            interface: self.bindings.interface.clone(),
            protocol: self.protocol,
            echo: self.echo,
            rules: self.admission.rules().clone(),
            bindings: self.bindings.describe(),
            counters: self.admission.counters(),
        }
    }
}

impl Engine {
    pub(crate) fn listen(
        &mut self,
        now: Instant,
        options: ListenerOptions,
    ) -> Result<ListenerInfo> {
        let key = self.reserve_listener(&options)?;
        let awaits_interface = options.interface.is_some() && options.address.port() != 0;
        let bindings = match Bindings::create(&mut self.stacks, key, &options) {
            Err(Error::Bind(error))
                if options.may_start_degraded
                    || (awaits_interface && error.kind == BindErrorKind::AddressNotLocal) =>
            {
                // Sockets need no device, so an unbound one counts as lost and not as skipped.
                Bindings::restore(&mut self.stacks, key, &options, &[Transport::Sockets])
            }
            bindings => bindings?,
        };
        Ok(self.insert_listener(now, key, options, bindings))
    }

    pub(crate) fn restore_listener(
        &mut self,
        now: Instant,
        options: ListenerOptions,
        were_bound: &[Transport],
    ) -> Result<ListenerInfo> {
        if options.address.port() == 0 {
            return Err(Error::invalid(
                "address",
                "must have the port that the listener was bound to",
            ));
        }
        let key = self.reserve_listener(&options)?;
        let bindings = Bindings::restore(&mut self.stacks, key, &options, were_bound);
        Ok(self.insert_listener(now, key, options, bindings))
    }

    pub(crate) fn resume_listener(&mut self, now: Instant, name: &str) -> Result<ListenerInfo> {
        self.change_admission(now, name, Admission::resume)
    }

    pub(crate) fn set_rules(
        &mut self,
        now: Instant,
        name: &str,
        rules: Rules,
    ) -> Result<ListenerInfo> {
        rules.validate()?;
        self.change_admission(now, name, |admission| admission.set_rules(rules))
    }

    pub(crate) fn close_listener(&mut self, now: Instant, name: &str) -> Result<ListenerInfo> {
        let (&key, listener) = self.find_listener_mut(name)?;
        listener.closing = true;
        listener.bindings.close(now);
        self.handle_notices(now);
        let last = self.change_admission(now, name, Admission::close)?;
        if let Some(listener) = self.listeners.remove(&key) {
            self.revoke_all(&Grantee::Listener(listener.name), &listener.domains);
        }
        self.events.publish(|| Event::ListenerClosed(last.clone().into()));
        Ok(last)
    }

    pub(crate) fn listener(&self, name: &str) -> Result<ListenerInfo> {
        self.find_listener(name).map(Listener::info)
    }

    pub(crate) fn listeners(&self) -> Vec<ListenerInfo> {
        let mut listeners: Vec<_> = self.listeners.values().map(Listener::info).collect();
        listeners.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        listeners
    }

    pub(super) fn find_listener(&self, name: &str) -> Result<&Listener> {
        let found = self.listeners.values().find(|listener| listener.name == name);
        found.ok_or_else(|| Error::UnknownListener(name.into()))
    }

    pub(super) fn check_bindings(&mut self, now: Instant) {
        let interfaces = Interfaces::default();
        for listener in self.listeners.values_mut() {
            if listener.bindings.check(&mut self.stacks, &interfaces) {
                self.events.publish(|| Event::BindingsChanged(listener.info().into()));
            }
        }
        let next = (!self.listeners.is_empty()).then_some(now + CHECK_INTERVAL);
        self.timers.set(Timer::CheckBindings, &mut self.binding_check, next);
    }

    fn find_listener_mut(&mut self, name: &str) -> Result<(&u64, &mut Listener)> {
        let found = self.listeners.iter_mut().find(|(_, listener)| listener.name == name);
        found.ok_or_else(|| Error::UnknownListener(name.into()))
    }

    fn reserve_listener(&mut self, options: &ListenerOptions) -> Result<u64> {
        options.validate()?;
        if self.draining {
            return Err(Error::Stopped);
        }
        if self.find_listener(&options.name).is_ok() {
            return Err(Error::NameTaken(options.name.clone()));
        }
        if self.listeners.len() >= MAX_LISTENERS {
            return Err(Error::Limit { what: "listeners", limit: MAX_LISTENERS });
        }
        self.last_listener += 1;
        Ok(self.last_listener)
    }

    fn insert_listener(
        &mut self,
        now: Instant,
        key: u64,
        options: ListenerOptions,
        bindings: Bindings,
    ) -> ListenerInfo {
        let ListenerOptions { name, protocol, echo, rules, paused, .. } = options;
        let admission = Admission::new(rules, paused);
        let listener = Listener {
            name,
            protocol,
            echo,
            domains: Domains::for_listener(),
            admission,
            timer: None,
            closing: false,
            bindings,
        };
        let next_check = self.binding_check.or(Some(now + CHECK_INTERVAL));
        self.timers.set(Timer::CheckBindings, &mut self.binding_check, next_check);
        self.listeners.entry(key).or_insert(listener).info()
    }

    /// Makes a change that may decide waiting requests, and answers those.
    fn change_admission(
        &mut self,
        now: Instant,
        name: &str,
        change: impl FnOnce(&mut Admission<Request>) -> Vec<(Request, Verdict)>,
    ) -> Result<ListenerInfo> {
        let (_, listener) = self.find_listener_mut(name)?;
        for (request, verdict) in change(&mut listener.admission) {
            self.answer(now, request, verdict);
        }
        self.listener(name)
    }
}
