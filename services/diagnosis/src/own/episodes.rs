//! Turns the signs of trouble into episodes, each with one start and one end.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use weft_client::text::brief;
use weft_protocol::ud::{MeshReport, RailName};

use super::troubles::{Kind, Place, RailView, Sign, Signs, read_contacts};
use crate::Id;

/// Trouble must last this long, so that its wider cause has time to show.
const CONFIRMATION: Duration = Duration::from_secs(4);
/// An episode ends once its place has been seen to be well for this long. Each relapse doubles that.
const RECOVERY: Duration = Duration::from_secs(10);
/// Loss is random, so a short run of answers may be chance.
const LOSS_RECOVERY: Duration = Duration::from_secs(30);
const MAX_DOUBLINGS: u32 = 5;
/// Limit (The mesh): Time since the last sign of a fault that the mesh's events follow.
/// Past it: The fault is forgotten.
const MEMORY: Duration = Duration::from_secs(3600);
/// Limit (The mesh): Faults that the mesh's events follow.
/// Past it: Further faults are not recorded.
const MAX_EPISODES: usize = 1024;
/// A longer gap between two reviews shows nothing of the time between them.
const MAX_STEP: Duration = Duration::from_secs(5);

/// What the host says is wrong with a rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outage {
    NoLink,
    NoAddress,
}

/// The start or the end of an episode.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub id: Id,
    pub has_ended: bool,
    /// The peer, or else the rail. Empty if it is about the whole node.
    pub subject: String,
    pub text: String,
}

struct Episode {
    since: Instant,
    last_bad: Instant,
    state: State,
    relapses: u32,
}

enum State {
    Suspected,
    Open { id: Id, text: String, well_for: Duration },
    Closed,
}

#[derive(Default)]
pub struct Episodes {
    episodes: BTreeMap<Place, Episode>,
    /// The lowest that each rail's median round trip has been.
    usual: BTreeMap<RailName, Duration>,
    /// When each peer, or each rail, was last out of use. What it lost then has its own episode.
    absent_peers: BTreeMap<Arc<str>, Instant>,
    absent_rails: BTreeMap<RailName, Instant>,
    last_review: Option<Instant>,
}

impl Episodes {
    /// Call it every few seconds, with the rails that have worked and now cannot.
    pub fn review(
        &mut self,
        report: &MeshReport,
        down: &BTreeMap<RailName, Outage>,
    ) -> Vec<Change> {
        let now = report.time;
        let step = now.saturating_duration_since(self.last_review.replace(now).unwrap_or(now));
        let signs = self.signs(report, down);
        self.episodes.retain(|place, episode| match episode.state {
            State::Suspected if episode.relapses == 0 => {
                matches!(signs.get(place), Some(Sign::Bad(..)))
            }
            _ => now < episode.last_bad + MEMORY,
        });
        // The whole comes before its parts, and hides those that are not open yet.
        let mut changes = Vec::new();
        for (place, sign) in signs {
            let whole = self.episodes.get(&Place { peer: None, ..place.clone() });
            let is_hidden = place.peer.is_some() && whole.is_some_and(Episode::is_active);
            let is_new = matches!(sign, Sign::Bad(..)) && self.episodes.len() < MAX_EPISODES;
            let is_open =
                self.episodes.get(&place).is_some_and(|it| matches!(it.state, State::Open { .. }));
            if is_hidden && !is_open {
                self.episodes.remove(&place);
                continue;
            }
            if is_new {
                let new = Episode { since: now, last_bad: now, state: State::Closed, relapses: 0 };
                self.episodes.entry(place.clone()).or_insert(new);
            }
            let Some(episode) = self.episodes.get_mut(&place) else { continue };
            changes.extend(episode.advance(now, step.min(MAX_STEP), sign).map(
                |(id, has_ended, text)| {
                    let rail = || place.rail.as_ref().map(RailName::to_string);
                    let subject = place.peer.as_deref().map(String::from).or_else(rail);
                    Change { id, has_ended, subject: subject.unwrap_or_default(), text }
                },
            ));
        }
        changes
    }

    fn signs(&mut self, report: &MeshReport, down: &BTreeMap<RailName, Outage>) -> Signs {
        let (now, mut signs) = (report.time, Signs::new());
        let unreachable = report.unreachable.iter().filter(|peer| peer.cause.is_fault());
        self.absent_peers.extend(unreachable.filter_map(|peer| Some((peer.name.clone()?, now))));
        self.absent_rails.extend(down.keys().map(|rail| (rail.clone(), now)));
        self.absent_peers.retain(|_, time| now < *time + report.window);
        self.absent_rails.retain(|_, time| now < *time + report.window);
        self.usual.retain(|name, _| report.rails.iter().any(|rail| rail.name == *name));
        read_contacts(report, &mut signs);
        for rail in &report.rails {
            let bad = |id, what| Sign::Bad(id, format!("{} has lost its {what}", rail.name));
            let link = match down.get(&rail.name) {
                Some(Outage::NoLink) => bad(Id::LinkDown, "link"),
                Some(Outage::NoAddress) => bad(Id::AddressChanged, "address"),
                None => Sign::Good,
            };
            signs.insert(
                Place { kind: Kind::Link, rail: Some(rail.name.clone()), peer: None },
                link,
            );
            let view = RailView::new(report, rail, |_| true);
            view.read_sizes(&mut signs);
            if let Some(time) = super::round_trip(report, rail) {
                let usual = self.usual.entry(rail.name.clone()).or_insert(time);
                *usual = time.min(*usual);
                view.read_delay(*usual, &mut signs);
            }
            if !self.absent_rails.contains_key(&rail.name) {
                RailView::new(report, rail, |peer| !self.absent_peers.contains_key(peer))
                    .read_loss(&mut signs);
            }
        }
        signs
    }
}

impl Episode {
    fn is_active(&self) -> bool {
        !matches!(self.state, State::Closed)
    }

    /// Returns the id, whether it has ended, and the text, if it has started or ended.
    fn advance(&mut self, now: Instant, step: Duration, sign: Sign) -> Option<(Id, bool, String)> {
        if matches!(sign, Sign::Bad(..)) {
            self.last_bad = now;
        }
        match (&mut self.state, sign) {
            (State::Closed, Sign::Bad(..)) => (self.state, self.since) = (State::Suspected, now),
            (State::Suspected, Sign::Bad(id, text)) if self.since + CONFIRMATION <= now => {
                self.state = State::Open { id, text: text.clone(), well_for: Duration::ZERO };
                return Some((id, false, text));
            }
            (State::Suspected, Sign::Doubtful | Sign::Good) => self.state = State::Closed,
            (State::Open { id, text, well_for }, Sign::Good) => {
                *well_for += step;
                let recovery = if *id == Id::PathLoss { LOSS_RECOVERY } else { RECOVERY };
                if *well_for >= recovery * (1 << self.relapses.min(MAX_DOUBLINGS)) {
                    let lasted = brief(self.last_bad.saturating_duration_since(self.since));
                    let end = (*id, true, format!("over, after {lasted}; it began as: {text}"));
                    (self.state, self.relapses) = (State::Closed, self.relapses.saturating_add(1));
                    return Some(end);
                }
            }
            (State::Open { well_for, .. }, _) => *well_for = Duration::ZERO,
            _ => {}
        }
        None
    }
}
