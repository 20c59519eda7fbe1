//! What all of a node's peers share.

use std::{collections::VecDeque, sync::Arc};

use super::{
    Config, Counters, Event, Keyring, PeerChange, Rail, auth::Entropy, inbox::Inbox,
    receiver::MAX_SPAN,
};

/// For packets that arrive before their turn: the whole span of sixteen sessions.
pub(super) const EARLY_BUDGET: usize = 16 * MAX_SPAN as usize;

pub(super) struct Node {
    pub config: Config,
    pub rails: Vec<Rail>,
    pub keys: Keyring,
    pub entropy: Entropy,
    pub inbox: Inbox,
    /// The caller drains it after every call.
    pub events: VecDeque<Event>,
    pub counters: Counters,
    /// How many peers have been given room and are still sending.
    pub senders: usize,
    pub early_budget: usize,
    pub unsent_messages: usize,
    pub unsent_bytes: u64,
}

impl Node {
    pub(super) fn new(config: Config, keys: Keyring, seed: [u8; 32]) -> Self {
        Self {
            inbox: Inbox::new(config.inbox),
            config,
            rails: Vec::new(),
            keys,
            entropy: Entropy::new(seed),
            events: VecDeque::new(),
            counters: Counters::default(),
            senders: 0,
            early_budget: EARLY_BUDGET,
            unsent_messages: 0,
            unsent_bytes: 0,
        }
    }

    /// Each sender's share of the receive queue, so that an incast does not overrun it.
    pub(super) fn window(&self) -> u32 {
        self.config.receive_window / self.senders.max(1) as u32
    }

    pub(super) fn report(&mut self, name: &Arc<str>, change: PeerChange) {
        self.events.push_back(Event::Peer { name: name.clone(), change });
    }
}
