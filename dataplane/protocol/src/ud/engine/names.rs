//! Keeps two nodes that have one name from being taken for each other.
//!
//! A peer is the process that answers at its address, and its epoch identifies that process. When
//! another address claims the name, the engine asks the peer's own address who is there. If the
//! claimant calls both before and after a different process answers, it is a second node and not a
//! restart.
//!
//! No stored id is used, because nodes that were cloned from one image would share it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Engine, streams::Role};
use crate::{
    stream::StreamProtocol,
    ud::{CallError, Event, Failure, Identity, NameConflict},
};

/// Limit (Messaging): Checks of whether a connecting node's name is already in use, running or
/// recent.
/// Past it: The connecting node tries again.
const MAX_CLAIMS: usize = 512;
const CLAIM_LIFE: Duration = Duration::from_secs(15);
/// Limit (Messaging): Name conflicts that are remembered.
/// Past it: The conflicting node is still refused, but no event is recorded.
const MAX_CONFLICTS: usize = 256;
/// Limit (Messaging): Time since a name conflict was last seen.
/// Past it: The conflict is forgotten.
const CONFLICT_LIFE: Duration = Duration::from_secs(300);

/// Whether a node is accepted as the peer that has its name.
pub(super) enum NameCheck {
    Granted,
    /// The check is in progress, and the node should call again.
    Pending,
    Denied(Arc<NameConflict>),
}

struct NameClaim {
    /// The address at which the peer is known.
    holder: SocketAddr,
    since: Instant,
    /// Whether another process of that name answered there.
    is_taken: Option<bool>,
}

#[derive(Default)]
pub(super) struct NameClaims {
    /// By the claimant's name and epoch.
    claims: BTreeMap<(Arc<str>, u64), NameClaim>,
    /// Each conflict with the time at which it was last seen.
    conflicts: Vec<(Arc<NameConflict>, Instant)>,
    /// The addresses that callers are asking about.
    meetings: BTreeSet<SocketAddr>,
}

impl Engine {
    /// The names that two addresses have claimed lately.
    pub fn name_conflicts(&self, now: Instant) -> Vec<Arc<NameConflict>> {
        let recent = self.claims.conflicts.iter().filter(|(_, seen)| now < *seen + CONFLICT_LIFE);
        recent.map(|(conflict, _)| conflict.clone()).collect()
    }

    /// Checks a process at `address` that has just given this name and epoch.
    pub(super) fn check_name(
        &mut self,
        now: Instant,
        (name, epoch): (&str, u64),
        address: SocketAddr,
    ) -> NameCheck {
        self.forget_conflicts(address, name);
        let Some(id) = self.names.get(name) else { return NameCheck::Granted };
        let peer = &self.peers[id.slot as usize];
        let (holder, key) = (peer.address, (peer.name.clone(), epoch));
        let claims = &mut self.claims.claims;
        if holder == address || peer.epoch == Some(epoch) {
            claims.remove(&key);
            self.claims.conflicts.retain(|(it, _)| it.both_answer || it.addresses[1] != address);
            return NameCheck::Granted;
        }
        claims.retain(|_, claim| now < claim.since + CLAIM_LIFE);
        let Some(claim) = claims.get(&key).filter(|claim| claim.holder == holder) else {
            if claims.len() < MAX_CLAIMS {
                claims.insert(key, NameClaim { holder, since: now, is_taken: None });
                self.identify(now, holder);
            }
            return NameCheck::Pending;
        };
        let Some(is_taken) = claim.is_taken else { return NameCheck::Pending };
        // Packets also prove that the peer is running, even if it cannot be dialled.
        let is_heard = peer.session.as_ref().is_some_and(|it| it.last_heard() > claim.since);
        let both_answer = is_taken || is_heard;
        if peer.learned && !both_answer {
            // A claimant that was recently in conflict is a second node, and not the peer at a new
            // address. The conflict is renewed only while the peer answers.
            let is_its = |(it, seen): &&(Arc<NameConflict>, Instant)| {
                *it.name == *name
                    && it.addresses == [holder, address]
                    && now < *seen + CONFLICT_LIFE
            };
            let known = self.claims.conflicts.iter().find(is_its);
            return known
                .map_or(NameCheck::Granted, |(conflict, _)| NameCheck::Denied(conflict.clone()));
        }
        let conflict = NameConflict { name: key.0, addresses: [holder, address], both_answer };
        NameCheck::Denied(self.note_conflict(now, conflict))
    }

    pub(super) fn note_conflict(
        &mut self,
        now: Instant,
        conflict: NameConflict,
    ) -> Arc<NameConflict> {
        let conflicts = &mut self.claims.conflicts;
        conflicts.retain(|(_, seen)| now < *seen + CONFLICT_LIFE);
        let is_same = |known: &NameConflict| {
            (&known.name, known.both_answer) == (&conflict.name, conflict.both_answer)
                && conflict.addresses.iter().all(|it| known.addresses.contains(it))
        };
        if let Some((_, seen)) = conflicts.iter_mut().find(|(known, _)| is_same(known)) {
            *seen = now;
            return conflict.into();
        }
        let conflict = Arc::new(conflict);
        if conflicts.len() < MAX_CONFLICTS {
            conflicts.push((conflict.clone(), now));
            self.shared.events.push_back(Event::NameConflict(conflict.clone()));
        }
        conflict
    }

    /// Asks the node at an address for its name. An [`Event::Identified`] follows, which all that
    /// ask about one address at once share.
    pub fn meet(&mut self, now: Instant, address: SocketAddr) {
        if self.claims.meetings.insert(address) {
            self.identify(now, address);
        }
    }

    /// Makes a node that has just been identified a learned peer. One that is known stays where it
    /// is, unless it was learned and has no session.
    pub fn learn(&mut self, now: Instant, name: &str, at: SocketAddr) -> Result<(), CallError> {
        let id = self.find_or_insert(now, name, at)?;
        let peer = &mut self.peers[id.slot as usize];
        if peer.learned && peer.session.is_none() {
            peer.address = at;
        }
        Ok(())
    }

    /// Asks who is at an address. `handle_identity` follows.
    pub(super) fn identify(&mut self, now: Instant, address: SocketAddr) {
        let role = Role::Identifying { address };
        let stream = self.streams.dial(now, StreamProtocol::Bootstrap, address, role);
        self.send_greeting(now, stream, None);
    }

    /// An identity is only a hint, until first contact proves the cluster key.
    pub(super) fn handle_identity(
        &mut self,
        address: SocketAddr,
        identity: Result<Identity, Failure>,
    ) {
        if self.claims.meetings.remove(&address) {
            let result = identity.clone().map(|it| it.name);
            self.shared.events.push_back(Event::Identified { address, result });
        }
        let found = identity.as_ref().ok();
        if let Some(Identity { name, epoch, .. }) = found {
            self.forget_conflicts(address, name);
            let peer = self.names.get(name).map(|id| &mut self.peers[id.slot as usize]);
            peer.filter(|it| it.address == address)
                .into_iter()
                .for_each(|it| it.epoch = Some(*epoch));
        }
        for ((name, epoch), claim) in &mut self.claims.claims {
            if claim.holder == address {
                claim.is_taken =
                    Some(found.is_some_and(|it| it.name == *name && it.epoch != *epoch));
            }
        }
        if let Some(prober) = &mut self.prober {
            prober.handle_identity(address, identity);
        }
    }

    /// The node at `address` now has `name`, so its conflicts over other names have ended.
    fn forget_conflicts(&mut self, address: SocketAddr, name: &str) {
        let is_over = |it: &NameConflict| {
            *it.name != *name && it.addresses[usize::from(!it.both_answer)..].contains(&address)
        };
        self.claims.conflicts.retain(|(conflict, _)| !is_over(conflict));
    }
}
