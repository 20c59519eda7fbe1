//! Drives one port's engine with its link and the clock.
//!
//! A task on the SA's thread handles the deadlines and sends callers' queries. A reply is handled
//! on the link's own thread, which also sends the next query, so a queue drains without waking any
//! other thread.

use std::{
    pin::pin,
    sync::{Arc, Weak},
    time::Instant,
};

use tokio::time::sleep_until;
use weft_protocol::sa::{Requester, is_smp};

use super::{
    Port,
    link::Arrival,
    port::{Shared, State},
};

pub(super) async fn run(port: Port) {
    let mut timer = pin!(sleep_until(Instant::now().into()));
    loop {
        locate(&port);
        transmit(&port);
        let deadline = port.update(State::update_timer);
        if let Some(deadline) = deadline.map(Into::into).filter(|&new| new != timer.deadline()) {
            timer.as_mut().reset(deadline);
        }
        let has_fired = tokio::select! {
            biased;
            () = &mut timer, if deadline.is_some() => true,
            () = port.0.wake.notified() => false,
        };
        port.update(|state| {
            state.timer_deadline.take_if(|_| has_fired);
            state.handle_timeout(Instant::now());
        });
    }
}

/// Where a link delivers the MADs that it receives. The reference is weak, because the port owns
/// the link.
#[derive(Clone)]
pub(super) struct MadSink(Weak<Shared>);

impl MadSink {
    pub(super) fn of(port: &Port) -> Self {
        Self(Arc::downgrade(&port.0))
    }

    /// It may send, so a link must not call it from [`Link::send`](super::link::Link::send).
    pub(super) fn deliver(&self, Arrival { mad, unanswered }: Arrival) {
        let Some(port) = self.0.upgrade().map(Port) else { return };
        port.update(|state| {
            if is_smp(&mad) {
                state.locator.handle_reply(&mad);
                state.follow_locator();
            } else if unanswered {
                state.engine.handle_unanswered(Instant::now(), &mad);
            } else {
                state.engine.handle_reply(Instant::now(), &mad);
            }
        });
        transmit(&port);
        locate(&port);
        if port.update(|state| state.needs_earlier_timer()) {
            port.0.wake.notify_one();
        }
    }
}

/// Starts a probe or a scan of the port, if one is due.
fn locate(port: &Port) {
    let (probe, scan) = port.update(|State { engine, locator, .. }| {
        if engine.poll_sm_check() {
            locator.handle_sa_timeout();
        }
        (locator.poll_probe(Instant::now()), locator.poll_scan())
    });
    if let Some(smp) = probe
        && let Some(link) = &*port.link()
    {
        link.probe(&smp);
    }
    if scan {
        port.request_scan();
    }
}

/// Sends all that the credits allow. On an unusable port, each of those sends fails its query.
fn transmit(port: &Port) {
    while let Some((transmit, route, unnamed)) = port.update(|state| {
        let transmit = state.engine.poll_transmit(Instant::now())?;
        let problem = state.problem().map(str::to_owned);
        let route = problem.map_or_else(|| Ok(state.attachment.clone()), Err);
        Some((transmit, route, state.engine.take_unnamed()))
    }) {
        // A process waits for its answer, so before the send it is still there to be named.
        for requester in unnamed {
            if let Requester::Process { uid, pid } = requester
                && let Some(command) = weft_host::process::command(pid, uid)
            {
                port.update(|state| state.engine.set_command(requester, command));
            }
        }
        let sent = route.and_then(|attachment| match &*port.link() {
            Some(link) => link.send(&attachment, &transmit).map_err(|error| error.to_string()),
            None => Err("the port is being opened again".into()),
        });
        port.update(|state| state.engine.handle_sent(Instant::now(), transmit.query, sent));
    }
}
