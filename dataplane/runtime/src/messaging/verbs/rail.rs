//! Moves the engine's packets through one port's UD queue pair.

use std::{rc::Rc, sync::Arc, time::Instant};

use nix::libc;
use weft_protocol::ud::{Engine, RailAddress, RailId};
use weft_rdma::{
    Error,
    verbs::{
        AddressHandle, Completion, CompletionQueue, Datagram, DatagramQueuePair, ProtectionDomain,
    },
};

use super::{
    addressing::Source,
    neighbours::Neighbours,
    resolver::Resolver,
    scan::{NO_DATAGRAMS, PortInfo},
    waker::FdWaker,
};
use crate::{
    QpNumber,
    sa::{self, Gid},
};

/// With the sends, 2.7 MiB of locked memory: two ports fit the usual limit of 8 MiB.
pub(super) const RECEIVES: usize = 512;
const SENDS: usize = 128;
/// Packets that are sent in one turn.
const SEND_BATCH: usize = 32;
/// Batches of completions that are read in one turn: more than the sends alone can fill.
const POLLS: usize = 4;

/// A packet that waits for its address handle. It is a copy, so that it keeps no send buffer.
struct Held {
    bytes: Box<[u8]>,
    qp: QpNumber,
    qkey: u32,
}

/// The address handles of one traffic class.
struct Class {
    neighbours: Neighbours<Rc<AddressHandle>, Held>,
    resolver: Resolver,
}

/// A rail must be closed after any of its methods fails.
pub(super) struct Rail {
    pub(super) id: RailId,
    pub(super) address: RailAddress,
    pub(super) queue_pair: DatagramQueuePair,
    /// That of messages, and then that of probes if it differs.
    classes: Vec<Class>,
    /// Whether the next completion wakes the worker.
    is_armed: bool,
    is_drained: bool,
    completed: Vec<Completion>,
    batch: Vec<Datagram>,
}

impl Rail {
    pub(super) fn open(
        id: RailId,
        info: &PortInfo,
        paths: Option<sa::Port>,
        waker: Arc<FdWaker>,
    ) -> Result<Self, String> {
        // A random Q_Key keeps out packets for an earlier queue pair of the same number. The top
        // bit is privileged.
        let qkey = fastrand::u32(1..1 << 31);
        let domain = ProtectionDomain::new(&info.device).map_err(why_unopened)?;
        let port = info.source.datagram_port(qkey);
        let queue_pair =
            DatagramQueuePair::new(&domain, port, (SENDS, RECEIVES)).map_err(why_unopened)?;
        let mut classes = vec![info.source.traffic_class, info.probe_class];
        classes.dedup();
        let class = |traffic_class| {
            let (domain, source) = (queue_pair.domain(), Source { traffic_class, ..info.source });
            let resolver = Resolver::new(domain.clone(), source, paths.clone(), waker.clone());
            Class { neighbours: Neighbours::new(), resolver }
        };
        Ok(Self {
            id,
            address: info.source.address(QpNumber(queue_pair.number()), qkey),
            classes: classes.into_iter().map(class).collect(),
            queue_pair,
            is_armed: false,
            is_drained: false,
            completed: Vec::new(),
            batch: Vec::new(),
        })
    }

    pub(super) fn completions(&self) -> &CompletionQueue {
        self.queue_pair.completions()
    }

    pub(super) fn handle_ready(&mut self) {
        if self.is_armed && self.completions().clear_wakeups() {
            self.is_armed = false;
        }
    }

    /// Takes the address handles that have been made.
    pub(super) fn handle_lookups(&mut self, now: Instant) {
        for Class { neighbours, resolver } in &mut self.classes {
            while let Some((gid, handle)) = resolver.poll() {
                neighbours.handle_lookup(now, gid, handle.map(Rc::new));
            }
        }
    }

    /// True if anything had completed. A queue pair that has failed shows it here, by flushing its receives.
    pub(super) fn poll(&mut self, now: Instant, engine: &mut Engine) -> Result<bool, String> {
        for batch in 0..POLLS {
            self.is_drained = !self.queue_pair.completions().poll(&mut self.completed);
            if self.is_drained {
                return Ok(batch > 0);
            }
            if self.completed.len() > 1 {
                let datagrams = self.completed.iter().filter_map(Completion::datagram);
                datagrams.for_each(|datagram| engine.preload(datagram));
            }
            for completion in self.completed.drain(..) {
                completion.result().map_err(failure)?;
                if let Some(datagram) = completion.datagram() {
                    engine.handle_datagram(now, self.id, datagram);
                }
            }
            self.queue_pair.refill().map_err(failure)?;
        }
        Ok(true)
    }

    /// True if it sent a full batch, so that more may wait. The engine writes straight into
    /// registered buffers.
    pub(super) fn transmit(&mut self, now: Instant, engine: &mut Engine) -> Result<bool, String> {
        let taken = (0..SEND_BATCH).take_while(|_| self.take_packet(now, engine).is_some()).count();
        for Class { neighbours, resolver } in &mut self.classes {
            while let Some(lookup) = neighbours.poll_lookup() {
                resolver.start(lookup);
            }
        }
        self.queue_pair.send(self.batch.drain(..)).map_err(failure)?;
        Ok(taken == SEND_BATCH)
    }

    pub(super) fn handle_silence(&mut self, now: Instant, address: RailAddress) {
        let Some((gid, ..)) = parts(address) else { return };
        for Class { neighbours, resolver } in &mut self.classes {
            neighbours.handle_silence(now, gid);
            resolver.doubt(gid);
        }
    }

    /// False if it must be polled once more first.
    pub(super) fn prepare_to_sleep(&mut self) -> bool {
        if !self.is_armed {
            self.completions().arm();
            (self.is_armed, self.is_drained) = (true, false);
        }
        self.is_drained
    }

    /// `None` if there is no packet, or no room for one.
    fn take_packet(&mut self, now: Instant, engine: &mut Engine) -> Option<()> {
        let mut buffer = self.queue_pair.send_buffer()?;
        let released = self.classes.iter_mut().find_map(|class| class.neighbours.poll_released());
        if let Some((destination, Held { bytes, qp, qkey })) = released {
            buffer[..bytes.len()].copy_from_slice(&bytes);
            let len = bytes.len();
            self.batch.push(Datagram { buffer, len, destination, qp_number: qp.0, qkey });
            return Some(());
        }
        let transmit = engine.poll_transmit(now, self.id, &mut buffer, 1)?;
        let ((gid, qp, qkey), len) = (parts(transmit.destination)?, transmit.length);
        let hold = || Held { bytes: buffer[..len].into(), qp, qkey };
        let Class { neighbours, resolver } =
            if transmit.is_probe { self.classes.last_mut()? } else { self.classes.first_mut()? };
        neighbours.handle_review(now, gid, resolver.review(now, gid));
        if let Some(destination) = neighbours.route(now, gid, hold) {
            self.batch.push(Datagram { buffer, len, destination, qp_number: qp.0, qkey });
        }
        Some(())
    }
}

fn parts(address: RailAddress) -> Option<(Gid, QpNumber, u32)> {
    match address {
        RailAddress::Roce { gid, qp, qkey } | RailAddress::InfiniBand { gid, qp, qkey, .. } => {
            Some((gid, qp, qkey))
        }
        RailAddress::Udp(_) => None,
    }
}

fn why_unopened(error: Error) -> String {
    match error.code() {
        Some(libc::EOPNOTSUPP | libc::ENOSYS) => format!("{NO_DATAGRAMS} ({error})"),
        _ => error.to_string(),
    }
}

fn failure(cause: impl std::fmt::Display) -> String {
    format!("its queue pair failed, and is being replaced: {cause}")
}
