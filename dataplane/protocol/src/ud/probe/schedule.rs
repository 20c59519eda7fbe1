//! The listed nodes, and the order in which they are probed.
//!
//! A node probes `mesh.fan_out` peers at a time, in random order, each for about half of
//! `mesh.window`.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
};

use fastrand::Rng;

use super::{Target, pairing::KnownPairs};

/// What was last learned of a listed node.
#[derive(Default)]
pub(super) struct Member {
    pub address: Option<SocketAddr>,
    pub name: Option<Arc<str>>,
    pub is_self: bool,
    pub has_other_version: bool,
    pub pairs: KnownPairs,
}

/// Each node shuffles the list for itself, which spreads the load with no agreement and no clock.
#[derive(Default)]
pub(super) struct Schedule {
    pub members: BTreeMap<Target, Member>,
    order: Vec<Target>,
    next: usize,
    /// How many turns it has given.
    turns: usize,
}

/// After turns with this many peers, a rail has almost surely met one on its fabric, if that has a
/// tenth of the nodes.
const ENOUGH_TURNS: usize = 32;

impl Schedule {
    /// Returns whether the list has changed.
    pub(super) fn set(&mut self, mut targets: Vec<Target>, rng: &mut Rng) -> bool {
        targets.sort_unstable();
        targets.dedup();
        if self.members.keys().eq(&targets) {
            return false;
        }
        let mut keep =
            |target: &Target| (target.clone(), self.members.remove(target).unwrap_or_default());
        self.members = targets.iter().map(&mut keep).collect();
        rng.shuffle(&mut targets);
        (self.order, self.next) = (targets, 0);
        true
    }

    /// Maps the targets of `peers`, and of this node, to their names.
    pub(super) fn names(&self, peers: &BTreeSet<&str>) -> BTreeMap<Target, Arc<str>> {
        let named = self.members.iter().filter_map(|(target, member)| {
            let name = member.name.as_ref()?;
            (member.is_self || peers.contains(&**name)).then(|| (target.clone(), name.clone()))
        });
        named.collect()
    }

    pub(super) fn has_tried_enough(&self) -> bool {
        self.turns >= self.members.len().min(ENOUGH_TURNS)
    }

    /// Every peer has one turn before any has a second.
    pub(super) fn next(&mut self, is_busy: impl Fn(&Target) -> bool) -> Option<Target> {
        for _ in 0..self.order.len() {
            let target = &self.order[self.next];
            self.next = (self.next + 1) % self.order.len();
            if !is_busy(target) && self.members.get(target).is_some_and(|member| !member.is_self) {
                self.turns = self.turns.saturating_add(1);
                return Some(target.clone());
            }
        }
        None
    }
}
