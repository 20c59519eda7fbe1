//! The task on the SA's thread that joins one port's engine to its link and to the clock.

use std::{pin::pin, time::Instant};

use tokio::{sync::mpsc, time::sleep_until};
use weft_protocol::sa::is_smp;

use super::{
    Port,
    link::Arrival,
    lock,
    port::{ARRIVALS, State},
};

pub(super) async fn run(port: Port, mut arrivals: mpsc::Receiver<Arrival>) {
    let mut arrived = Vec::new();
    let mut timer = pin!(sleep_until(Instant::now().into()));
    loop {
        locate(&port);
        transmit(&port);
        let deadline = port.update(|state| state.poll_timeout());
        // Every reply puts the deadline off, so the timer is left to fire early.
        if let Some(deadline) = deadline.map(tokio::time::Instant::from_std)
            && (timer.is_elapsed() || deadline < timer.deadline())
        {
            timer.as_mut().reset(deadline);
        }
        // Replies come first, so that a stall of this thread does not turn them into timeouts.
        tokio::select! {
            biased;
            _ = arrivals.recv_many(&mut arrived, ARRIVALS) => {}
            () = port.0.wake.notified() => {}
            () = &mut timer, if deadline.is_some() => {}
        }
        port.update(|state| {
            let now = Instant::now();
            for Arrival { mad, unanswered } in arrived.drain(..) {
                if is_smp(&mad) {
                    state.locator.handle_reply(&mad);
                    state.follow_locator();
                } else if unanswered {
                    state.engine.handle_unanswered(now, &mad);
                } else {
                    state.engine.handle_reply(now, &mad);
                }
            }
            state.handle_timeout(now);
        });
    }
}

/// Starts whatever reading of the port is due.
fn locate(port: &Port) {
    let (probe, scan) = port.update(|State { engine, locator, .. }| {
        if engine.poll_doubt() {
            locator.handle_doubt();
        }
        (locator.poll_probe(Instant::now()), locator.poll_scan())
    });
    if let Some(smp) = probe
        && let Some(link) = &*lock(&port.0.link)
    {
        link.probe(&smp);
    }
    if scan {
        port.0.doubt.notify_one();
    }
}

/// Sends all that the credits allow. On a port with a problem, that fails every waiter.
fn transmit(port: &Port) {
    while let Some((transmit, route)) = port.update(|state| {
        let transmit = state.engine.poll_transmit(Instant::now())?;
        let problem = state.problem().map(str::to_owned);
        Some((transmit, problem.map_or_else(|| Ok(state.attachment.clone()), Err)))
    }) {
        let sent = route.and_then(|attachment| match &*lock(&port.0.link) {
            Some(link) => link.send(&attachment, &transmit).map_err(|error| error.to_string()),
            None => Err("the port is being opened again".into()),
        });
        port.update(|state| state.engine.handle_sent(Instant::now(), transmit.query, sent));
    }
}
