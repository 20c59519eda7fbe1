//! Reads from one report what is wrong with a node's paths now, and what is seen to be well.
//!
//! Loss is at least 8 probes and 0.5% within the window, and is over after 50 answers in a row. A
//! path is slow at four times the lowest median that its rail has had, and 20 ms more. The subject
//! is the rail if most of its peers are affected, and otherwise the peer.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use weft_client::text::{brief, counted, three_figures};
use weft_protocol::ud::{
    MeshReport, PathEvidence, PathReport, RailName, RailReport, UnreachableCause,
};

use super::verdict::{CLEARING_RESULTS, MIN_LOST};
use crate::{Id, mesh::THRESHOLD};

const MIN_SLOWDOWN: u32 = 4;
const MIN_DELAY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Link,
    Contact,
    Loss,
    BlackHole,
    Delay,
}

/// Without a peer, it is about most peers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub kind: Kind,
    pub rail: Option<RailName>,
    pub peer: Option<Arc<str>>,
}

pub(super) enum Sign {
    Bad(Id, String),
    /// Too little to begin an episode, and enough to keep one going.
    Doubtful,
    Good,
}

/// A place without a sign is one of which nothing is known now.
pub(super) type Signs = BTreeMap<Place, Sign>;

pub(super) fn read_contacts(report: &MeshReport, signs: &mut Signs) {
    let place =
        |peer: Option<&Arc<str>>| Place { kind: Kind::Contact, rail: None, peer: peer.cloned() };
    for path in report.rails.iter().flat_map(|rail| &rail.evidence.paths).filter(|it| !it.is_silent)
    {
        signs.extend([Some(&path.peer), None].map(|peer| (place(peer), Sign::Good)));
    }
    // A peer that has never answered may not have started yet.
    let faults = report.unreachable.iter().filter(|it| it.is_current && it.cause.is_fault());
    let faults: Vec<_> = faults.filter_map(|it| Some((it.name.as_ref()?, it))).collect();
    for (name, peer) in &faults {
        let id = match peer.cause {
            UnreachableCause::Silent => Id::PeerUnreachable,
            UnreachableCause::NotListening => Id::PeerNotListening,
            UnreachableCause::WrongKey => Id::PeerWrongKey,
            _ => Id::Unknown,
        };
        let text = format!("{name} cannot be probed: {}", peer.problem);
        signs.insert(place(Some(name)), Sign::Bad(id, text));
    }
    let silent = faults.iter().filter(|(_, it)| it.cause == UnreachableCause::Silent).count();
    if report.is_cut_off && silent > 1 {
        let text = format!("no probe is answered, and the hosts of {silent} peers are silent");
        signs.insert(place(None), Sign::Bad(Id::PeerUnreachable, text));
    }
}

/// One rail's paths that are being probed.
pub(super) struct RailView<'a> {
    name: &'a RailName,
    paths: Vec<(&'a PathEvidence, &'a PathReport)>,
}

impl<'a> RailView<'a> {
    pub(super) fn new(
        report: &'a MeshReport,
        rail: &'a RailReport,
        counts: impl Fn(&Arc<str>) -> bool,
    ) -> Self {
        let current =
            report.paths.iter().filter(|it| it.rail == rail.name.label() && it.probing.is_some());
        let evidence = |path: &'a PathReport| {
            Some((rail.evidence.paths.iter().find(|it| it.peer == path.peer)?, path))
        };
        let paths = current.filter(|path| counts(&path.peer)).filter_map(evidence).collect();
        Self { name: &rail.name, paths }
    }

    pub(super) fn read_loss(&self, signs: &mut Signs) {
        let is_losing = |path: &PathEvidence| path.results.lost_of_last(CLEARING_RESULTS) > 0;
        let sign = |paths: &[&(&PathEvidence, &PathReport)], whom: &str| {
            let lost: u64 = paths.iter().map(|(_, path)| path.tally.lost()).sum();
            let all = lost + paths.iter().map(|(_, path)| path.tally.answered).sum::<u64>();
            let share = lost as f64 / all as f64;
            if lost < MIN_LOST.into() || share < THRESHOLD {
                return Sign::Doubtful;
            }
            let text = match paths.iter().all(|(path, _)| path.is_silent) {
                true => format!("{} gets no answer from {whom}", self.name),
                false => {
                    let percent = three_figures(100.0 * share);
                    format!(
                        "{} lost {lost} of its last {all} probes ({percent}%) with {whom}",
                        self.name
                    )
                }
            };
            Sign::Bad(Id::PathLoss, text)
        };
        for both @ (path, _) in &self.paths {
            let sign = match is_losing(path) {
                true => sign(&[both], &path.peer),
                // A new turn has yet to show anything.
                false if path.results.count() < CLEARING_RESULTS => continue,
                false => Sign::Good,
            };
            signs.insert(self.place(Kind::Loss, Some(&path.peer)), sign);
        }
        let losing: Vec<_> = self.paths.iter().filter(|(path, _)| is_losing(path)).collect();
        self.read_whole(signs, Kind::Loss, (losing.len(), self.paths.len()), |whom| {
            sign(&losing, whom)
        });
    }

    pub(super) fn read_sizes(&self, signs: &mut Signs) {
        let sign = |path: &PathEvidence, whom: &str| {
            let (name, full, passing) = (self.name, path.full_size, path.passing_size?);
            let text = format!(
                "{name} loses probes of {full} bytes with {whom}, and those of {passing} pass"
            );
            Some(if passing < full { Sign::Bad(Id::PathMtu, text) } else { Sign::Good })
        };
        self.read_each(signs, Kind::BlackHole, |(path, _), whom| sign(path, whom));
    }

    /// `usual` is the rail's round trip when it is well.
    pub(super) fn read_delay(&self, usual: Duration, signs: &mut Signs) {
        let limit = (usual * MIN_SLOWDOWN).max(usual + MIN_DELAY);
        self.read_each(signs, Kind::Delay, |(_, path), whom| {
            let time = path.recent_round_trip?;
            let (name, shown, usual) = (self.name, brief(time), brief(usual));
            let text =
                format!("a round trip from {name} to {whom} takes {shown}, and {usual} is usual");
            Some(if time >= limit { Sign::Bad(Id::PathSlow, text) } else { Sign::Good })
        });
    }

    fn read_each(
        &self,
        signs: &mut Signs,
        kind: Kind,
        sign: impl Fn(&(&PathEvidence, &PathReport), &str) -> Option<Sign>,
    ) {
        let (mut bad, mut known) = (Vec::new(), 0);
        for both @ (path, _) in &self.paths {
            let Some(sign) = sign(both, &path.peer) else { continue };
            bad.extend(matches!(sign, Sign::Bad(..)).then_some(both));
            known += 1;
            signs.insert(self.place(kind, Some(&path.peer)), sign);
        }
        let example =
            |whom: &str| bad.first().and_then(|it| sign(it, whom)).unwrap_or(Sign::Doubtful);
        self.read_whole(signs, kind, (bad.len(), known), example);
    }

    /// The rail as a whole is bad if most of its paths are, and at least two.
    fn read_whole(
        &self,
        signs: &mut Signs,
        kind: Kind,
        (bad, known): (usize, usize),
        sign: impl Fn(&str) -> Sign,
    ) {
        let sign = match bad {
            _ if known == 0 => return,
            ..2 if bad < known => Sign::Good,
            2.. if 2 * bad > known => sign(&format!("{bad} of {}", counted(known as u64, "peer"))),
            _ => Sign::Doubtful,
        };
        signs.insert(self.place(kind, None), sign);
    }

    fn place(&self, kind: Kind, peer: Option<&Arc<str>>) -> Place {
        Place { kind, rail: Some(self.name.clone()), peer: peer.cloned() }
    }
}
