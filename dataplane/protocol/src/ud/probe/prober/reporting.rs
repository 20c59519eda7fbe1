//! Puts the prober's counts into a report.

use std::time::Instant;

use super::{Prober, Totals};
use crate::ud::{
    probe::{
        MeshReport, PathReport, Probing, RailGroups, RailName, RailReport, Target, Unreachable,
        UnreachableCause, health::Observations, pairing::Presumption, problem::Problem, turn::Turn,
    },
    rail::{Rail, RailAddress},
};

/// With fewer silent hosts than this, the peers that were not tried may well be reachable.
const MIN_SILENT_HOSTS: usize = 3;

impl Prober {
    pub(in crate::ud) fn report(
        &self,
        now: Instant,
        usable: &[Rail],
        unusable: &[(RailName, String)],
    ) -> MeshReport {
        let seen = &self.observations(now, usable.iter().map(Rail::label).collect());
        let usable = usable.iter().map(|it| self.rail_report(now, seen, RailName::of(it), Ok(it)));
        let unusable =
            unusable.iter().map(|(name, why)| self.rail_report(now, seen, name.clone(), Err(why)));
        let rails: Vec<_> = usable.chain(unusable).collect();
        let own_names = rails.iter().map(|rail| (rail.name.label(), rail.name.clone()));
        let is_probed = |turn: &&Turn| now < turn.ends && !turn.is_idle();
        let (members, paths) = (|| self.schedule.members.values(), self.path_reports(now));
        MeshReport {
            time: now,
            interval: self.config.interval,
            window: self.config.window,
            listed_peers: self.listed_peers(),
            is_cut_off: self.is_cut_off(now),
            probed_peers: self.turns.iter().filter(is_probed).count(),
            other_version_peers: members().filter(|it| it.has_other_version).count(),
            rail_names: self.rail_names.clone().into_iter().chain(own_names).collect(),
            rails,
            names: self.schedule.names(&paths.iter().map(|path| &*path.peer).collect()),
            paths,
            unreachable: self
                .window
                .problems()
                .filter_map(|it| self.unreachable(now, it))
                .collect(),
            stall_time: self.window.stall_time(),
            uptime: now.saturating_duration_since(self.started),
        }
    }

    /// Set while this node's own network seems to be gone, so that no idle session can be trusted.
    pub(super) fn cut_off_since(&self, now: Instant) -> Option<Instant> {
        let silent = self.window.problems().filter(|(_, it)| it.cause == UnreachableCause::Silent);
        let is_cut_off = silent.count() >= MIN_SILENT_HOSTS && self.is_cut_off(now);
        now.checked_sub(self.config.timeout).filter(|_| is_cut_off)
    }

    fn path_reports(&self, now: Instant) -> Vec<PathReport> {
        let (mut reports, is_stalled) = (self.window.paths(), self.is_stalled(now));
        for turn in self.turns.iter().filter(|turn| now < turn.ends) {
            for path in turn.paths.iter().filter(|path| path.is_counted()) {
                let key = (turn.peer(), path.local.label(), path.remote.label);
                let found = reports
                    .binary_search_by(|it| (Some(&it.peer), it.rail, it.peer_rail).cmp(&key));
                let probing = if is_stalled { Probing::default() } else { turn.probing(now, path) };
                found.into_iter().for_each(|index| reports[index].probing = Some(probing));
            }
        }
        reports
    }

    fn is_cut_off(&self, now: Instant) -> bool {
        let faults = self.window.problems().filter(|(_, it)| it.cause.is_fault()).count();
        !self.totals.values().any(|totals| self.is_recent(now, totals.last_answered))
            && 2 * faults > self.listed_peers().min(self.config.fan_out)
    }

    fn listed_peers(&self) -> usize {
        self.schedule.members.values().filter(|member| !member.is_self).count()
    }

    fn is_recent(&self, now: Instant, time: Option<Instant>) -> bool {
        time.is_some_and(|time| now < time + self.config.timeout)
    }

    fn rail_report(
        &self,
        now: Instant,
        seen: &Observations<'_>,
        name: RailName,
        rail: Result<&Rail, &String>,
    ) -> RailReport {
        let Totals { sent, tally, heard, last_heard, last_answered } =
            self.totals.get(&name.label()).copied().unwrap_or_default();
        let reach = self.pairing.reaches.get(&name.label());
        let has_no_path = reach.is_some_and(|reach| {
            let is_found = self.config.groups == RailGroups::Auto && name != RailName::Udp;
            let has_failed = reach.rails.is_empty() && !self.is_recent(now, Some(reach.since));
            is_found && has_failed && reach.presumption == Presumption::Nothing
        });
        let paths = self.turns.iter().filter(|turn| now < turn.ends).flat_map(|turn| &turn.paths);
        let own = paths.filter(|path| path.local.label() == name.label());
        let mut counted = own.clone().filter(|path| path.is_counted()).peekable();
        let has_lost_address = rail.is_ok_and(|it| it.address.is_link_local())
            && counted.peek().is_some()
            && counted.all(|path| path.local.address.affinity(&path.remote.address).is_none());
        RailReport {
            address: rail.ok().map(|it| it.address.ip()),
            has_lost_address,
            is_silent: rail.is_err() || !own.clone().any(|path| path.is_answered()),
            reaches: reach.iter().flat_map(|reach| &reach.rails).copied().collect(),
            has_no_path: has_no_path && rail.is_ok(),
            evidence: self.health.evidence(seen, name.label()),
            name,
            problem: rail.err().cloned(),
            mtu: rail.map_or(0, |it| it.mtu),
            is_infiniband: rail
                .is_ok_and(|it| matches!(it.address, RailAddress::InfiniBand { .. })),
            sent,
            tally,
            heard,
            is_hearing: self.is_recent(now, last_heard),
            is_answered: self.is_recent(now, last_answered),
        }
    }

    fn unreachable(
        &self,
        now: Instant,
        (target, problem): (&Target, &Problem),
    ) -> Option<Unreachable> {
        let member = self.schedule.members.get(target);
        let (name, departure) = member.and_then(|it| self.departures.find(now, it)).unzip();
        // It may have come back, and failed, since its last turn.
        if problem.cause == UnreachableCause::Left && departure.is_none() {
            return None;
        }
        Some(Unreachable {
            target: target.clone(),
            name: name.cloned().or_else(|| member?.name.clone()),
            problem: problem.text.clone(),
            cause: problem.cause,
            is_current: self.turns.iter().any(|turn| now < turn.ends && turn.target == *target),
            last_heard: departure.map(|it| it.time),
            epoch: departure.map(|it| it.epoch),
        })
    }
}
