//! What the prober learns of its peers apart from probes: their names, their words and their absence.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use super::Prober;
use crate::ud::{
    Failure, Identity,
    bootstrap::Introduction,
    probe::{
        ProbeTransport, Standings, Target, UnreachableCause,
        problem::Problem,
        turn::{Reachability, Turn},
    },
};

/// Far more than a cluster has.
///
/// Limit (The mesh): Names of peers' rails.
/// Past it: Further rails are shown by a hash.
const MAX_RAIL_NAMES: usize = 4096;

impl Prober {
    pub(in crate::ud) fn handle_lookup(
        &mut self,
        target: &Target,
        found: Result<SocketAddr, String>,
    ) {
        let turn = self.turns.iter_mut().find(|turn| turn.target == *target);
        if let Some((turn, member)) = turn.zip(self.schedule.members.get_mut(target)) {
            turn.handle_lookup(member, found);
        }
    }

    /// The host at `address` has taken the connection that asks who is there.
    pub(in crate::ud) fn handle_connected(&mut self, address: SocketAddr) {
        let is_there = |turn: &&mut Turn| {
            self.schedule.members.get(&turn.target).is_some_and(|it| it.address == Some(address))
        };
        self.turns.iter_mut().filter(is_there).for_each(Turn::handle_connected);
    }

    pub(in crate::ud) fn handle_identity(
        &mut self,
        address: SocketAddr,
        identity: Result<Identity, Failure>,
    ) {
        if let Ok(Identity { name, epoch, .. }) = &identity {
            self.departures.handle_sighting(name, *epoch);
        }
        for turn in &mut self.turns {
            let of_peer = identity.as_ref().ok().filter(|it| turn.peer() == Some(&it.name));
            for path in &mut turn.paths {
                path.host_check.handle_identity(address, of_peer, path.local.address);
            }
            let member = self.schedule.members.get_mut(&turn.target);
            if let Some(member) = member.filter(|member| member.address == Some(address)) {
                turn.handle_identity(member, &identity);
            }
        }
    }

    /// What to tell `peer` at a contact.
    pub(in crate::ud) fn standings(&self, peer: &str) -> Standings {
        self.health.standings(peer)
    }

    /// What a peer has told at a contact that began at `since`.
    pub(in crate::ud) fn handle_introduction(
        &mut self,
        since: Instant,
        peer: &Arc<str>,
        Introduction { epoch, rail_names, standings, .. }: &Introduction<'_>,
    ) {
        self.departures.handle_sighting(peer, *epoch);
        let room = MAX_RAIL_NAMES.saturating_sub(self.rail_names.len());
        self.rail_names.extend(rail_names.iter().take(room).map(|it| (it.label(), it.clone())));
        let works = |rail| standings.iter().any(|(label, it)| *label == rail && it.sound > 0);
        for turn in &self.turns {
            let member = self.schedule.members.get_mut(&turn.target);
            if let Some(member) = member.filter(|member| member.name.as_ref() == Some(peer)) {
                member.pairs.forget_moved(*epoch, works);
            }
        }
        self.health.handle_report(since, peer.clone(), standings.clone());
    }

    /// A peer has said that its daemon stops.
    pub(in crate::ud) fn handle_departure(
        &mut self,
        now: Instant,
        peer: (&Arc<str>, u64),
        address: SocketAddr,
    ) {
        self.departures.insert(now, peer, address);
    }

    pub(super) fn note_reachability(
        &mut self,
        now: Instant,
        index: usize,
        transport: &mut impl ProbeTransport,
    ) {
        let turn = &self.turns[index];
        let Some(member) = self.schedule.members.get(&turn.target) else { return };
        let mut problem = match turn.reachability(member, transport) {
            Reachability::Unreachable(problem) if !member.is_self => problem,
            Reachability::Undecided => return,
            _ => return self.window.clear_problem(&turn.target),
        };
        let has_left = self.departures.find(now, member).is_some();
        if has_left && problem.cause != UnreachableCause::WrongKey {
            let text = "it said goodbye, and has not come back";
            problem = Problem::new(UnreachableCause::Left, text);
        } else if turn.is_stalled(now) && matches!(problem.failure, Some(Failure::Silent(_))) {
            problem.cause = UnreachableCause::Stalled;
        }
        if let Some((name, failure)) = member.name.as_ref().zip(problem.failure.as_ref())
            && problem.cause.is_fault()
        {
            transport.report_unreachable(now, name, failure);
        }
        self.window.set_problem(now, &turn.target, problem);
    }
}
