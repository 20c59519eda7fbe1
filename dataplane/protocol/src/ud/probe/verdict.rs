//! Judges whether one of this node's rails is at fault. It works on counts alone.
//!
//! A scheduler may drain a node on this verdict. So a rail is blamed only if it loses probes with
//! most of its peers, while those peers, and the rails like it, lose none with anyone else.

use std::ops::Add;

/// A peer with fewer results is left out.
const MIN_RESULTS: u32 = 10;
/// The results that are judged. They span 20 s at the default interval.
const MAX_RESULTS: u32 = 100;
/// A loss has ended once this many results in a row are answers, with every peer.
pub(super) const CLEARING_RESULTS: u32 = 50;
/// Fewer lost probes than this prove nothing, whatever their share.
const MIN_LOST: u32 = 8;
/// A rail is losing from this share on, and until it is below half of it.
const LOSS_THRESHOLD: f64 = 0.05;
/// A peer shows that the rail is sound if its run of answers would otherwise be this improbable.
const CHANCE: f64 = 1e-4;
/// The loss of a single peer may always be that peer's.
const MIN_WITNESSES: usize = 2;
/// The peers are well if they have this many sound paths for each that is not. A switch that serves a
/// smaller share of the cluster cannot be told from this node's own link.
const SOUND_FOR_EACH_LOSSY: u32 = 200;

/// A rail that loses probes with most of its peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RailLoss {
    /// The share that it loses with the median peer.
    pub percent: u8,
    /// How many peers it is judged by.
    pub peers: usize,
    /// Whether none of them answers any more.
    pub is_total: bool,
    /// Where the fault is.
    pub cause: LossCause,
}

/// Where the fault is, when a rail loses probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LossCause {
    /// In this node or its link, since the peers lose nothing with others.
    ThisNode,
    /// Beyond this node's link, since some peer answers every probe.
    Elsewhere,
    /// It is not known, since the peers lose probes with others too.
    Shared,
    /// It is not known, since too few peers have reported on their other peers.
    Unknown,
}

/// The latest results of one path. Bit 0 is the newest, and is set for a loss.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Results {
    bits: u128,
    count: u32,
}

impl Results {
    pub(super) fn push(&mut self, is_lost: bool) {
        self.bits = self.bits << 1 | u128::from(is_lost);
        self.count = (self.count + 1).min(MAX_RESULTS);
    }

    pub(super) fn is_enough(self) -> bool {
        self.count >= MIN_RESULTS
    }

    pub(super) fn is_lossy(self) -> bool {
        is_lossy(self.lost().into(), self.count.into())
    }

    fn lost_of_last(self, count: u32) -> u32 {
        (self.bits & ((1 << count) - 1)).count_ones()
    }

    fn lost(self) -> u32 {
        self.lost_of_last(self.count)
    }

    fn share(self) -> f64 {
        f64::from(self.lost()) / f64::from(self.count.max(1))
    }
}

/// Whether a path loses more than stray probes.
pub(super) fn is_lossy(lost: u64, probes: u64) -> bool {
    lost >= 3 && lost as f64 >= probes as f64 * LOSS_THRESHOLD / 2.0
}

/// How a rail fares, in numbers of peers. Peers that cannot be contacted at all are left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::ud) struct Standing {
    pub sound: u32,
    pub lossy: u32,
    /// The peers that have a rail of its name, and to which it has found no path.
    pub unreached: u32,
}

impl Standing {
    fn has_no_loss(self) -> bool {
        self.lossy * SOUND_FOR_EACH_LOSSY <= self.sound
    }

    /// Whether it reaches every peer, which shows that the nodes are not on separate fabrics.
    pub(super) fn is_whole(self) -> bool {
        self.sound > 0 && (self.lossy + self.unreached) * SOUND_FOR_EACH_LOSSY <= self.sound
    }
}

impl Add for Standing {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            sound: self.sound + other.sound,
            lossy: self.lossy + other.lossy,
            unreached: self.unreached + other.unreached,
        }
    }
}

/// What is known of one rail. Every standing leaves this node out, and is newer than the loss.
#[derive(Default)]
pub(super) struct Evidence {
    /// The results with each peer that is being probed, and the standing of that peer's rail.
    pub peers: Vec<(Results, Option<Standing>)>,
    /// The sum over all peers' rails that have this one's name.
    pub namesakes: Standing,
    pub has_worked: bool,
    pub was_losing: bool,
}

/// `None` if the rail is not losing. Loss with a minority of the peers is theirs.
pub(super) fn judge(evidence: &Evidence) -> Option<RailLoss> {
    let mut peers: Vec<_> = evidence.peers.iter().filter(|(it, _)| it.is_enough()).collect();
    peers.sort_by(|a, b| a.0.share().total_cmp(&b.0.share()));
    let results = || peers.iter().map(|(results, _)| *results);
    // New turns have few results, and must not end a loss by chance.
    let weight = |it: Results| if evidence.was_losing { it.count } else { 1 };
    let (total, mut below) = (results().map(weight).sum::<u32>(), 0);
    let median = results().find(|&it| {
        below += weight(it);
        2 * below >= total
    });
    let share = median?.share();
    let threshold = if evidence.was_losing { LOSS_THRESHOLD / 2.0 } else { LOSS_THRESHOLD };
    let has_ended = results().all(|it| it.lost_of_last(CLEARING_RESULTS) == 0);
    if share < threshold || results().map(Results::lost).sum::<u32>() < MIN_LOST || has_ended {
        return None;
    }

    // A turn that began after the fault ended is clean too, so the others must have lost meanwhile.
    let is_clean = |it: Results| {
        let losing = results().filter(|other| other.lost_of_last(it.count) > 0).count();
        it.lost() == 0 && (1.0 - share).powf(it.count.into()) < CHANCE && 2 * losing > peers.len()
    };
    let standings = || peers.iter().filter_map(|(_, standing)| *standing);
    let witnesses = standings().filter(|standing| standing.sound > 0).count();
    let (probed, namesakes) = (standings().fold(Standing::default(), Add::add), evidence.namesakes);
    // A rail that has never worked may be on a fabric of its own, if there are several.
    let may_be_apart = !evidence.has_worked && !(probed + namesakes).is_whole();
    let cause = if results().any(is_clean) {
        LossCause::Elsewhere
    } else if !probed.has_no_loss() || !namesakes.has_no_loss() {
        LossCause::Shared
    } else if witnesses < MIN_WITNESSES || 2 * witnesses <= peers.len() || may_be_apart {
        LossCause::Unknown
    } else {
        LossCause::ThisNode
    };
    let is_total = results().all(|it| it.lost_of_last(MIN_RESULTS) == MIN_RESULTS);
    Some(RailLoss { percent: (100.0 * share).round() as u8, peers: peers.len(), is_total, cause })
}

#[cfg(test)]
mod tests {
    use super::{LossCause::*, *};

    const WELL: Option<Standing> = Some(Standing { sound: 14, lossy: 0, unreached: 0 });

    /// A hundred results, of which one in `period` is lost. 0 loses none.
    fn losing(period: u32) -> Results {
        let mut results = Results::default();
        (1..=100_u32).for_each(|number| results.push(number.is_multiple_of(period)));
        results
    }

    fn evidence(periods: &[u32], standing: Option<Standing>) -> Evidence {
        let peers = periods.iter().map(|&period| (losing(period), standing)).collect();
        Evidence { peers, has_worked: true, ..Evidence::default() }
    }

    fn cause(evidence: &Evidence) -> Option<LossCause> {
        judge(evidence).map(|loss| loss.cause)
    }

    #[test]
    fn a_rail_is_blamed_if_it_loses_with_peers_that_are_well() {
        let tenth = RailLoss { percent: 10, peers: 8, is_total: false, cause: ThisNode };
        assert_eq!(judge(&evidence(&[10; 8], WELL)), Some(tenth));
        let all = RailLoss { percent: 100, is_total: true, ..tenth };
        assert_eq!(judge(&evidence(&[1; 8], WELL)), Some(all));
    }

    #[test]
    fn dead_peers_and_slight_loss_are_not_this_nodes() {
        for periods in [&[][..], &[0, 1], &[0, 0, 0, 0, 1, 1, 1, 1], &[50, 50, 50, 1], &[25; 8]] {
            assert_eq!(cause(&evidence(periods, WELL)), None, "{periods:?}");
        }
        assert_eq!(cause(&evidence(&[0, 1, 1, 1, 1, 1, 1, 1], WELL)), Some(Elsewhere));
    }

    #[test]
    fn a_rail_is_not_blamed_without_the_word_of_two_peers_and_of_most() {
        assert_eq!(cause(&evidence(&[1; 8], None)), Some(Unknown));
        assert_eq!(cause(&evidence(&[1], WELL)), Some(Unknown));
        assert_eq!(cause(&evidence(&[1; 8], Some(Standing::default()))), Some(Unknown));
        let mut half = evidence(&[1; 8], WELL);
        half.peers[..4].iter_mut().for_each(|(_, standing)| *standing = None);
        assert_eq!(cause(&half), Some(Unknown));
    }

    #[test]
    fn a_rail_is_not_blamed_for_what_a_switch_may_have_done() {
        let dead = Standing { lossy: 14, ..Standing::default() };
        assert_eq!(cause(&evidence(&[1; 8], Some(dead))), Some(Shared));
        let others_of_a_leaf = Standing { sound: 970, lossy: 30, unreached: 0 };
        let leaf = Evidence { namesakes: others_of_a_leaf, ..evidence(&[1; 8], WELL) };
        assert_eq!(cause(&leaf), Some(Shared));
        let one_other_port = Standing { sound: 999, lossy: 1, unreached: 0 };
        assert_eq!(cause(&Evidence { namesakes: one_other_port, ..leaf }), Some(ThisNode));
    }

    #[test]
    fn a_rail_that_never_worked_is_blamed_only_if_the_others_are_on_one_fabric() {
        let divided = Some(Standing { sound: 12, lossy: 0, unreached: 2 });
        let new = |standing| Evidence { has_worked: false, ..evidence(&[1; 8], standing) };
        assert_eq!(cause(&new(WELL)), Some(ThisNode));
        assert_eq!(cause(&new(divided)), Some(Unknown));
        assert_eq!(cause(&evidence(&[1; 8], divided)), Some(ThisNode));
    }

    #[test]
    fn a_verdict_does_not_flicker_at_the_threshold_and_ends_with_the_loss() {
        assert_eq!(
            cause(&Evidence { was_losing: true, ..evidence(&[25; 8], WELL) }),
            Some(ThisNode)
        );
        let mut young = Evidence { was_losing: true, ..evidence(&[10; 8], WELL) };
        young.peers[..4].fill((Results { bits: 0, count: 12 }, WELL));
        assert_eq!(cause(&young), Some(ThisNode));

        let mut mended = evidence(&[1; 8], WELL);
        mended.peers[0].0 = Results::default();
        for _ in 0..CLEARING_RESULTS {
            assert_eq!(cause(&mended), Some(ThisNode));
            mended.peers.iter_mut().for_each(|(results, _)| results.push(false));
        }
        assert_eq!(cause(&mended), None);
    }
}
