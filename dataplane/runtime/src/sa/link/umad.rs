//! A real port, through libibumad.
//!
//! A thread waits in `umad_recv`, because the descriptor need not be one that epoll accepts (ibsim's
//! is not). That call cannot be interrupted, so the thread makes it only while a reply may come, and
//! is parked otherwise.

use std::{
    io,
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use weft_protocol::sa::{
    CLASS, CLASS_VERSION, MAD_SIZE, PERMISSIVE_LID, PROBE_TIMEOUT, QKEY, QUEUE_PAIR, SMP_CLASS,
    SMP_CLASS_VERSION, Transmit, pkey_index,
};
use weft_rdma::{
    umad::{Address, Agent, GlobalAddress, Received},
    verbs::Device,
};

use super::{Arrival, Attachment, Link};
use crate::{
    Helper, PortName,
    helpers::{BusyMarker, Pulse},
    sa::{driver::MadSink, lock},
};

/// How long one `umad_recv` waits, and so how late the thread may notice that it is to stop.
const RECEIVE_SLICE: Duration = Duration::from_millis(100);
/// How long closing waits for outstanding replies. Under ibsim, one that arrives later is fatal.
const DRAIN: Duration = Duration::from_millis(500);

/// Directed-route SMPs use queue pair 0, which has no Q_Key.
const THIS_PORT: Address = Address {
    lid: PERMISSIVE_LID.0,
    service_level: 0,
    queue_pair: 0,
    qkey: 0,
    pkey_index: 0,
    global: None,
};
/// The GUID at which the SA of any subnet answers.
const SA_GUID: u64 = 0x0200_0000_0000_0002;

struct Umad {
    shared: Arc<Shared>,
    receiver: Option<JoinHandle<()>>,
    busy_marker: BusyMarker,
    needs_global_route: bool,
    /// That of the requests in the kernel. It is locked during a send, so that no request slips in
    /// on the wrong side of a cancellation.
    generation: Mutex<Option<u64>>,
}

struct Shared {
    agent: Agent,
    outstanding: Mutex<Outstanding>,
}

/// The replies that are outstanding. The kernel returns something for each send, and a simulator
/// may not.
struct Outstanding {
    count: usize,
    until: Instant,
    closing: bool,
}

pub(in crate::sa) fn open(name: &PortName, sink: MadSink) -> Result<Box<dyn Link>, String> {
    let mut agent = Agent::open(&name.device, name.number, CLASS, CLASS_VERSION)
        .map_err(|error| error.to_string())?;
    // A virtual function may refuse. Its probes then fail, and scans replace them.
    let _ = agent.add_class(SMP_CLASS, SMP_CLASS_VERSION);
    let outstanding = Mutex::new(Outstanding { count: 0, until: Instant::now(), closing: false });
    let shared = Arc::new(Shared { agent, outstanding });
    let pulse = Pulse::new(Helper::Umad);
    let busy_marker = pulse.busy_marker();
    let receiver = thread::Builder::new().name("weft-sa-umad".into()).spawn({
        let shared = shared.clone();
        move || shared.receive(&sink, &pulse)
    });
    let receiver = receiver.map_err(|error| format!("its thread cannot start: {error}"))?;
    // Only verbs report this. A port that they cannot open is assumed to need no global route.
    let port = Device::open_named(&name.device).and_then(|device| device.port(name.number));
    let needs_global_route = port.is_ok_and(|port| port.needs_global_route);
    Ok(Box::new(Umad {
        shared,
        receiver: Some(receiver),
        busy_marker,
        needs_global_route,
        generation: Mutex::new(None),
    }))
}

/// The SA's address. A virtual function shares its LID, so it needs a global route for the reply to
/// reach it.
fn sa_address(attachment: &Attachment, needs_global_route: bool) -> Address {
    let mut destination = attachment.gid.0;
    destination[8..].copy_from_slice(&SA_GUID.to_be_bytes());
    Address {
        lid: attachment.location.sm_lid.0,
        service_level: attachment.location.sm_sl,
        queue_pair: QUEUE_PAIR,
        qkey: QKEY,
        pkey_index: pkey_index(&attachment.pkeys),
        global: needs_global_route.then(|| GlobalAddress { destination, ..Default::default() }),
    }
}

impl Link for Umad {
    fn send(&self, attachment: &Attachment, transmit: &Transmit) -> io::Result<()> {
        let mut guard = lock(&self.generation);
        let generation = guard.get_or_insert(transmit.generation);
        if transmit.generation < *generation {
            // The engine has already given this attempt up.
            return Ok(());
        } else if transmit.generation > *generation {
            *generation = transmit.generation;
            self.shared.agent.cancel(CLASS)?;
        }
        self.send_to(
            &sa_address(attachment, self.needs_global_route),
            &transmit.mad,
            transmit.reply_window,
        )
    }

    fn probe(&self, smp: &[u8; MAD_SIZE]) {
        let _ = self.send_to(&THIS_PORT, smp, PROBE_TIMEOUT);
    }

    fn is_broken(&self) -> bool {
        self.receiver.as_ref().is_none_or(JoinHandle::is_finished)
            || !self.shared.agent.has_class(CLASS)
    }
}

impl Umad {
    fn send_to(
        &self,
        to: &Address,
        mad: &[u8; MAD_SIZE],
        reply_window: Duration,
    ) -> io::Result<()> {
        let receiver = self.receiver.as_ref().filter(|receiver| !receiver.is_finished());
        let receiver = receiver.ok_or_else(|| io::Error::other("the umad device has failed"))?;
        // Counted first, since the reply can come before the send returns.
        let mut outstanding = lock(&self.shared.outstanding);
        outstanding.count += 1;
        // Receive after a failed send too, because that is how a removed device is detected.
        outstanding.until = outstanding.until.max(Instant::now() + reply_window + DRAIN);
        self.busy_marker.mark_busy();
        drop(outstanding);
        receiver.thread().unpark();
        self.shared.agent.send(to, mad, reply_window).inspect_err(|_| self.shared.expect_one_less())
    }
}

impl Shared {
    /// Runs until the link closes or the device fails.
    fn receive(&self, sink: &MadSink, pulse: &Pulse) {
        while self.wait_until_outstanding(pulse) {
            pulse.beat();
            let arrival = match self.agent.receive(RECEIVE_SLICE) {
                Ok(Some(Received::Mad(mad))) => Arrival { mad, unanswered: false },
                Ok(Some(Received::Unanswered(mad))) => Arrival { mad, unanswered: true },
                Ok(None) => continue,
                Err(_) => return,
            };
            self.expect_one_less();
            sink.deliver(arrival);
        }
    }

    fn expect_one_less(&self) {
        let mut outstanding = lock(&self.outstanding);
        outstanding.count = outstanding.count.saturating_sub(1);
    }

    /// Parks until a reply may come. Returns false once the link is closing and none is
    /// outstanding.
    fn wait_until_outstanding(&self, pulse: &Pulse) -> bool {
        loop {
            let mut outstanding = lock(&self.outstanding);
            let open = Instant::now() < outstanding.until;
            if outstanding.closing {
                return open && outstanding.count > 0;
            } else if open {
                // Ignore the count here: a duplicate or a very late reply makes it wrong.
                return true;
            }
            outstanding.count = 0;
            pulse.rest();
            drop(outstanding);
            thread::park();
        }
    }
}

impl Drop for Umad {
    fn drop(&mut self) {
        let mut outstanding = lock(&self.shared.outstanding);
        (outstanding.closing, outstanding.until) = (true, Instant::now() + DRAIN);
        drop(outstanding);
        if let Some(receiver) = self.receiver.take() {
            receiver.thread().unpark();
            let _ = receiver.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use weft_protocol::sa::{Gid, Lid, Location, PKey};

    use super::*;

    /// ibsim checks neither the Q_Key nor the P_Key index.
    #[test]
    fn requests_go_to_the_subnet_managers_general_services_queue_pair() {
        let location = Location { lid: Lid(9), sm_lid: Lid(22), sm_sl: 3, ..Location::default() };
        let pkeys = [0x0123, 0x8456, 0x7fff].map(PKey).into();
        let attachment = Attachment { location, pkeys, ..Attachment::default() };
        let expected = Address {
            lid: 22,
            service_level: 3,
            queue_pair: 1,
            qkey: 0x8001_0000,
            pkey_index: 2,
            global: None,
        };
        assert_eq!(sa_address(&attachment, false), expected);
    }

    #[test]
    fn a_virtual_function_names_the_sa_by_its_well_known_gid() {
        let attachment = Attachment { gid: "fec0:0:0:7::9".parse().unwrap(), ..Default::default() };
        let route = sa_address(&attachment, true).global.unwrap();
        assert_eq!(Gid(route.destination).to_string(), "fec0::7:200:0:0:2");
    }
}
