//! Judges whether one of this node's rails is at fault.
//!
//! A scheduler may drain a node on this verdict. So a rail is blamed only if it fails with most of its
//! peers, while those peers, and the rails like it, fail with no one else.
//!
//! A rail is judged by its last 100 probes with each peer. It is losing when the median peer loses
//! 5%, so a few dead peers change nothing. The peers' reports must be at least 50 intervals newer
//! than the loss, and show loss with at most 1 in 200 of their other peers. A finding clears after
//! 50 answers in a row from every peer.

use std::{fmt, ops::Add, time::Instant};

use weft_client::text::counted;
use weft_protocol::ud::{
    MeshReport, PathEvidence, PeerStanding, RailName, RailReport, Results, Standing,
};

/// A peer with fewer results is left out.
const MIN_RESULTS: u32 = 10;
/// A loss has ended once this many results in a row are answers, with every peer.
pub(super) const CLEARING_RESULTS: u32 = 50;
/// Fewer lost probes than this prove nothing, whatever their share.
pub(super) const MIN_LOST: u32 = 8;
/// A rail is losing from this share on, and until it is below half of it.
const LOSS_THRESHOLD: f64 = 0.05;
/// A peer shows that the rail is sound if its run of answers would otherwise be this improbable.
const CHANCE: f64 = 1e-4;
/// The loss of a single peer may always be that peer's.
const MIN_WITNESSES: usize = 2;

/// A rail that fails with most of its peers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub rail: RailName,
    pub symptom: Symptom,
    pub fault: Fault,
    /// How many peers it is judged by.
    peers: usize,
    since: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Symptom {
    /// No peer answers any more.
    Silence,
    /// It loses this share with the median peer.
    Loss { percent: u8 },
    /// Small probes pass, and none that is longer than `passing_size`.
    BlackHole { passing_size: u16, full_size: u16 },
}

/// Where the fault is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// In this node or its link, since the peers lose nothing with others.
    ThisNode,
    /// Beyond this node's link, since some peer answers every probe.
    Elsewhere,
    /// It is not known, since other nodes lose probes too.
    Shared,
    /// It is not known, since too few peers have reported on their other peers.
    Unknown,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let peers = counted(self.peers as u64, "peer");
        match self.symptom {
            Symptom::Silence => write!(f, "no probe to {peers} is answered"),
            Symptom::Loss { percent } => {
                write!(f, "it loses {percent}% of its probes (the median over {peers})")
            }
            Symptom::BlackHole { passing_size, full_size } => write!(
                f,
                "probes of {full_size} bytes are lost with {peers}, and those of {passing_size} pass"
            ),
        }?;
        f.write_str(match self.fault {
            Fault::ThisNode => "; they report no loss with other nodes",
            Fault::Elsewhere => "; some answer every probe",
            Fault::Shared => "; other nodes lose probes too",
            Fault::Unknown => "; too few peers have shown that they are healthy",
        })
    }
}

/// Keeps the verdicts, since each depends on how long it has stood.
#[derive(Default)]
pub struct Judge(Vec<Verdict>);

impl Judge {
    pub fn verdicts(&self) -> &[Verdict] {
        &self.0
    }

    /// Call it every few seconds.
    pub fn review(&mut self, report: &MeshReport) {
        let before = |rail: &RailReport| self.0.iter().find(|verdict| verdict.rail == rail.name);
        self.0 = report.rails.iter().filter_map(|rail| judge(report, rail, before(rail))).collect();
    }
}

/// What a rail suffers, the paths that show it, and whether another shows that the rail is sound.
struct Finding<'a> {
    symptom: Symptom,
    paths: Vec<&'a PathEvidence>,
    has_clean_path: bool,
}

fn judge(report: &MeshReport, rail: &RailReport, before: Option<&Verdict>) -> Option<Verdict> {
    let paths = &rail.evidence.paths;
    let had_hole = before.is_some_and(|it| matches!(it.symptom, Symptom::BlackHole { .. }));
    // The turns may all be too new to have results.
    let is_pending = |path: &PathEvidence| match path.is_silent {
        true => path.results.count() < MIN_RESULTS,
        false => had_hole && path.passing_size.is_none(),
    };
    if !paths.is_empty() && paths.iter().all(is_pending) {
        return before.cloned();
    }
    let finding = loss(paths, before.is_some() && !had_hole).or_else(|| black_hole(paths))?;
    let has_hole = matches!(finding.symptom, Symptom::BlackHole { .. });
    let since = before.filter(|_| had_hole == has_hole).map_or(report.time, |it| it.since);
    // A peer needs time to see a shared fault too. A passing loss has also cleared by then.
    let fault = fault(rail, &finding, since + report.interval * CLEARING_RESULTS);
    let (symptom, peers) = (finding.symptom, finding.paths.len());
    Some(Verdict { rail: rail.name.clone(), symptom, fault, peers, since })
}

/// Loss with a minority of the peers is theirs.
fn loss(paths: &[PathEvidence], was_losing: bool) -> Option<Finding<'_>> {
    let mut paths: Vec<_> = paths.iter().filter(|it| it.results.count() >= MIN_RESULTS).collect();
    paths.sort_by(|a, b| share(a.results).total_cmp(&share(b.results)));
    let results: Vec<_> = paths.iter().map(|path| path.results).collect();
    let (symptom, has_clean_path) = loss_of_sorted(&results, was_losing)?;
    Some(Finding { symptom, paths, has_clean_path })
}

fn loss_of_sorted(sorted: &[Results], was_losing: bool) -> Option<(Symptom, bool)> {
    let results = || sorted.iter().copied();
    // New turns have few results, and must not end a loss by chance.
    let weight = |it: Results| if was_losing { it.count() } else { 1 };
    let (total, mut below) = (results().map(weight).sum::<u32>(), 0);
    let median = results().find(|&it| {
        below += weight(it);
        2 * below >= total
    });
    let share = share(median?);
    let threshold = if was_losing { LOSS_THRESHOLD / 2.0 } else { LOSS_THRESHOLD };
    let has_ended = results().all(|it| it.lost_of_last(CLEARING_RESULTS) == 0);
    if share < threshold || results().map(Results::lost).sum::<u32>() < MIN_LOST || has_ended {
        return None;
    }
    // A turn that began after the fault ended is clean too, so the others must have lost meanwhile.
    let is_clean = |it: Results| {
        let losing = results().filter(|other| other.lost_of_last(it.count()) > 0).count();
        it.lost() == 0
            && (1.0 - share).powf(it.count().into()) < CHANCE
            && 2 * losing > sorted.len()
    };
    let symptom = match results().all(|it| it.lost_of_last(MIN_RESULTS) == MIN_RESULTS) {
        true => Symptom::Silence,
        false => Symptom::Loss { percent: (100.0 * share).round() as u8 },
    };
    Some((symptom, results().any(is_clean)))
}

fn share(results: Results) -> f64 {
    f64::from(results.lost()) / f64::from(results.count().max(1))
}

/// A peer whose full size fits through the hole shows nothing.
fn black_hole(all: &[PathEvidence]) -> Option<Finding<'_>> {
    let hole = |path: &PathEvidence| path.passing_size.filter(|&size| size < path.full_size);
    let paths: Vec<_> = all.iter().filter(|path| hole(path).is_some()).collect();
    let widest = paths.iter().max_by_key(|path| path.passing_size)?;
    let (passing_size, full_size) = (widest.passing_size?, widest.full_size);
    let clean = all.iter().filter(|path| path.passing_size > Some(passing_size)).count();
    let symptom = Symptom::BlackHole { passing_size, full_size };
    (paths.len() > clean).then_some(Finding { symptom, paths, has_clean_path: clean > 0 })
}

fn fault(rail: &RailReport, finding: &Finding<'_>, counts_from: Instant) -> Fault {
    let fresh = |said: &PeerStanding| (said.time >= counts_from).then_some(said.standing);
    let standings = || finding.paths.iter().filter_map(|path| fresh(path.standing.as_ref()?));
    let witnesses = standings().filter(|standing| standing.sound > 0).count();
    let probed = standings().fold(Standing::default(), Add::add);
    let namesakes = rail.evidence.namesakes.iter().filter_map(fresh);
    let namesakes = namesakes.fold(Standing::default(), Add::add);
    let arbiters: Vec<_> = rail.evidence.arbiters.iter().flatten().filter_map(fresh).collect();
    // A rail that has never worked may be on a fabric of its own, if there are several.
    let may_be_apart = rail.reaches.is_empty() && !(probed + namesakes).is_whole();
    if finding.has_clean_path {
        Fault::Elsewhere
    } else if !probed.has_no_loss()
        || !namesakes.has_no_loss()
        || arbiters.iter().any(|standing| standing.lossy > 0)
    {
        Fault::Shared
    } else if witnesses < MIN_WITNESSES
        || 2 * witnesses <= finding.paths.len()
        || may_be_apart
        || (arbiters.is_empty() && !rail.evidence.arbiters.is_empty())
    {
        Fault::Unknown
    } else {
        Fault::ThisNode
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `count` results, of which one in `period` is lost. 0 loses none.
    fn losing(count: u32, period: u32) -> Results {
        let mut results = Results::default();
        (1..=count).for_each(|number| results.push(number.is_multiple_of(period)));
        results
    }

    fn symptom(periods: &[u32], was_losing: bool) -> Option<(Symptom, bool)> {
        loss_of_sorted(&Vec::from_iter(periods.iter().map(|&it| losing(100, it))), was_losing)
    }

    #[test]
    fn dead_peers_and_slight_loss_are_not_this_nodes() {
        assert_eq!(symptom(&[10; 8], false), Some((Symptom::Loss { percent: 10 }, false)));
        assert_eq!(symptom(&[1; 8], false), Some((Symptom::Silence, false)));
        for periods in [&[][..], &[0, 1], &[0, 0, 0, 0, 1, 1, 1, 1], &[50, 50, 50, 1], &[25; 8]] {
            assert_eq!(symptom(periods, false), None, "{periods:?}");
        }
        assert!(symptom(&[0, 1, 1, 1, 1, 1, 1, 1], false).is_some_and(|(_, is_clean)| is_clean));
    }

    #[test]
    fn a_loss_does_not_flicker_at_the_threshold_and_ends_with_a_run_of_answers() {
        assert_eq!(symptom(&[25; 8], true), Some((Symptom::Loss { percent: 4 }, false)));
        let young = [[losing(12, 0); 4], [losing(100, 10); 4]].concat();
        assert_eq!(loss_of_sorted(&young, true), Some((Symptom::Loss { percent: 10 }, false)));

        let mut mended = [losing(100, 1); 8];
        for _ in 0..CLEARING_RESULTS {
            assert!(loss_of_sorted(&mended, true).is_some());
            mended.iter_mut().for_each(|results| results.push(false));
        }
        assert_eq!(loss_of_sorted(&mended, true), None);
    }
}
