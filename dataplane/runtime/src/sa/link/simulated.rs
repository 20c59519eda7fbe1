//! The simulated subnet, on a thread of its own: tokio's timers are too coarse for its round trip.

use std::{
    io,
    sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel},
    thread,
    time::{Duration, Instant},
};

use weft_protocol::sa::{
    Lid, Location, PKey, PortState, SaModel, SimulatedAgent, SimulatedSubnet, Transmit,
};

use super::{Arrival, Attachment, Link};
use crate::sa::driver::MadSink;

/// A request for each credit at the greatest depth, and a retry of each.
const SEND_QUEUE: usize = 2048;

struct Simulated {
    requests: SyncSender<Transmit>,
    thread: thread::JoinHandle<()>,
}

/// The first host is the local one, and runs the subnet manager too.
pub(in crate::sa) fn attachment() -> Attachment {
    let (lid, pkeys) = (Lid(1), [PKey::DEFAULT].into());
    let location = Location { state: PortState::Active, lid, sm_lid: lid, ..Location::default() };
    Attachment { location, gid: SimulatedSubnet::gid(lid), pkeys }
}

pub(in crate::sa) fn open(hosts: u16, sink: MadSink) -> io::Result<Box<dyn Link>> {
    let (requests, receiver) = sync_channel(SEND_QUEUE);
    let subnet = SimulatedSubnet::new(hosts, SaModel::default());
    let thread = thread::Builder::new()
        .name("weft-sa-sim".into())
        .spawn(move || serve(subnet, &receiver, &sink))?;
    Ok(Box::new(Simulated { requests, thread }))
}

impl Link for Simulated {
    fn send(&self, _: &Attachment, transmit: &Transmit) -> io::Result<()> {
        self.requests.try_send(transmit.clone()).map_err(io::Error::other)
    }

    fn is_broken(&self) -> bool {
        self.thread.is_finished()
    }
}

fn serve(mut subnet: SimulatedSubnet, requests: &Receiver<Transmit>, sink: &MadSink) {
    let mut agent = SimulatedAgent::default();
    loop {
        let due = subnet.poll_timeout().into_iter().chain(agent.poll_timeout()).min();
        match requests.recv_timeout(due.map_or(Duration::MAX, |due| due - Instant::now())) {
            Ok(transmit) => agent.send(&transmit),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        let now = Instant::now();
        while let Some(reply) = subnet.poll_reply(now) {
            if agent.handle_reply(&reply) {
                sink.deliver(Arrival { mad: reply.to_vec(), unanswered: false });
            }
        }
        while let Some(header) = agent.poll_unanswered(now) {
            sink.deliver(Arrival { mad: header.to_vec(), unanswered: true });
        }
        while let Some(request) = agent.poll_transmit(Instant::now()) {
            subnet.handle_request(Instant::now(), &request);
        }
    }
}
