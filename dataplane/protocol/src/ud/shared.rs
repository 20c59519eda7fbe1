//! The state that all of a node's peers share.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use super::{
    Config, Counters, Event, Keyring, MAX_RAILS, PeerChange, Rail, RailId, Route, auth::Entropy,
    inbox::Inbox, intake::Incoming, outbox::Outgoing, queue_pool::QueuePool, receiver::MAX_SPAN,
};

/// The full span of sixteen sessions.
///
/// Limit (Messaging): Bytes of out-of-order packets that are buffered, from all peers.
/// Past it: Further packets are dropped, and retransmitted.
pub(super) const EARLY_BUDGET: usize = 16 * MAX_SPAN as usize;

pub(super) struct Shared {
    pub config: Config,
    pub rails: Vec<Rail>,
    /// By rail id. A removed rail keeps its entry, because events may still name it.
    routes: [Route; MAX_RAILS + 1],
    pub keys: Keyring,
    pub entropy: Entropy,
    pub inbox: Inbox,
    /// The engine's user drains this after every call, which bounds it.
    pub events: VecDeque<Event>,
    pub counters: Counters,
    /// Set while the mesh reaches no peer. Learned peers that have been quiet since then are lost.
    pub cut_off_since: Option<Instant>,
    /// How many peers have been given room and are still sending.
    pub senders: usize,
    pub early_budget: usize,
    pub unsent_messages: usize,
    pub unsent_bytes: u64,
    pub outgoing_queues: QueuePool<Outgoing>,
    pub incoming_queues: QueuePool<Incoming>,
}

impl Shared {
    pub(super) fn new(config: Config, keys: Keyring, seed: [u8; 32]) -> Self {
        Self {
            inbox: Inbox::new(&config),
            config,
            rails: Vec::new(),
            routes: Default::default(),
            keys,
            entropy: Entropy::new(seed),
            events: VecDeque::new(),
            counters: Counters::default(),
            cut_off_since: None,
            senders: 0,
            early_budget: EARLY_BUDGET,
            unsent_messages: 0,
            unsent_bytes: 0,
            outgoing_queues: QueuePool::default(),
            incoming_queues: QueuePool::default(),
        }
    }

    pub(super) fn set_rails(&mut self, rails: Vec<Rail>) {
        for rail in &rails {
            self.routes[usize::from(rail.id.0)] = match rail.port.clone() {
                Some(port) if rail.is_for_probes() => Route::Interface(port.device.into()),
                Some(port) => Route::Verbs(port.into()),
                None => Route::Udp,
            };
        }
        self.rails = rails;
    }

    pub(super) fn rail(&self, id: RailId) -> Option<&Rail> {
        self.rails.iter().find(|rail| rail.id == id)
    }

    pub(super) fn route(&self, rail: RailId) -> Route {
        self.routes[usize::from(rail.0)].clone()
    }

    /// Each sender's share of the receive queue, so that an incast does not overrun it.
    pub(super) fn window(&self) -> u32 {
        self.config.receive_window / self.senders.max(1) as u32
    }

    pub(super) fn report(&mut self, name: &Arc<str>, change: PeerChange) {
        self.events.push_back(Event::Peer { name: name.clone(), change });
    }
}
