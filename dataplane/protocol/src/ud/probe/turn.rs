//! One peer's turn to be probed: finding it, keeping a session with it, and a path from each rail.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use fastrand::Rng;

use super::{
    Answer, Contact, Link, MeshConfig, ProbeTransport, Probing, RailGroups, Target,
    UnreachableCause,
    pairing::{Candidates, Pairing},
    path::{Answered, Mode, ProbePath, Search},
    problem::Problem,
    schedule::Member,
};
use crate::ud::{
    Failure, Identity,
    rail::{Rail, RailId, RemoteRail},
};

/// The wait before a silent or unreachable peer is looked up again. It doubles.
const MIN_RETRY: Duration = Duration::from_millis(500);
const MAX_RETRY: Duration = Duration::from_secs(4);

/// The steps of discovery. It runs at each turn, and again while the peer is silent, because the
/// peer may have moved or restarted.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    LookUp,
    LookingUp,
    Identify,
    Identifying,
    /// The peer's host has taken the connection, and the greeting is awaited.
    Connected,
    Contact,
    Done,
}

/// What the paths are built from. When it changes, the probes in flight are discarded.
#[derive(PartialEq)]
struct PathInputs {
    peer: Arc<str>,
    session: u32,
    epoch: u64,
    locals: Vec<Rail>,
    remotes: Vec<RemoteRail>,
}

/// Whether a peer can be probed.
pub(super) enum Reachability {
    Reached,
    Unreachable(Problem),
    Undecided,
}

pub(super) struct Turn {
    pub target: Target,
    /// After this time it sends nothing, and waits for its last results.
    pub ends: Instant,
    pub paths: Vec<ProbePath>,
    /// Whether it was given out of order, for a rail that no other peer answers.
    pub is_recall: bool,
    inputs: Option<PathInputs>,
    /// Whether the two nodes should have a path, and have none to probe.
    lacks_paths: bool,
    /// Pairs local rail `n` with the peer's rail `n + shift`, so that all of the peer's rails get
    /// probed.
    shift: usize,
    step: Step,
    /// The peer's identity, until a session is requested.
    identity: Option<Identity>,
    retry: Duration,
    not_before: Instant,
    /// The result of the last discovery.
    outcome: Option<Result<(), Problem>>,
    /// When the last dial began.
    dialled: Instant,
    /// When the last dial that has ended began, if the peer answered it.
    contacted: Option<Instant>,
    /// Whether the peer has shown a stall since the last round.
    has_seen_stall: bool,
    /// The probes that are sent until then are not lost if they go unanswered.
    pub stalled_until: Option<Instant>,
}

impl Turn {
    pub(super) fn new(now: Instant, target: Target) -> Self {
        Self {
            target,
            ends: now,
            paths: Vec::new(),
            is_recall: false,
            inputs: None,
            lacks_paths: false,
            shift: 0,
            step: Step::Done,
            identity: None,
            retry: MIN_RETRY,
            not_before: now,
            outcome: None,
            dialled: now,
            contacted: None,
            has_seen_stall: false,
            stalled_until: None,
        }
    }

    /// Begins a turn, which may directly follow the previous one.
    pub(super) fn begin(&mut self, ends: Instant, shift: usize) {
        (self.ends, self.shift, self.retry) = (ends, shift, MIN_RETRY);
        self.paths.iter_mut().for_each(|path| path.search = Search::default());
        if self.step == Step::Done {
            self.step = Step::LookUp;
        }
    }

    /// The name of the node that is being probed.
    pub(super) fn peer(&self) -> Option<&Arc<str>> {
        self.inputs.as_ref().map(|inputs| &inputs.peer)
    }

    pub(super) fn peer_has_rail(&self, label: u32) -> bool {
        self.inputs.iter().flat_map(|inputs| &inputs.remotes).any(|rail| rail.label == label)
    }

    /// A failed lookup keeps the last address, so that a DNS failure is not blamed on the peer.
    pub(super) fn handle_lookup(&mut self, member: &mut Member, found: Result<SocketAddr, String>) {
        if self.step != Step::LookingUp {
            return;
        }
        match found {
            Err(problem) if member.address.is_none() => {
                let problem = Problem::new(UnreachableCause::Unresolved, problem);
                return self.finish_discovery(Err(problem));
            }
            Err(_) => {}
            Ok(address) => member.address = Some(address),
        }
        self.step = Step::Identify;
    }

    pub(super) fn handle_connected(&mut self) {
        if self.step == Step::Identifying {
            self.step = Step::Connected;
        }
    }

    /// Whether unanswered probes must wait for their result, since the peer may prove to be stalled.
    pub(super) fn holds_results(&self) -> bool {
        self.step == Step::Connected
    }

    /// Call it at each round. A stall counts for `timeout` more, since a starved peer shows it only
    /// now and then. What fails while this node is stalled says nothing of the peer.
    pub(super) fn note_stalls(&mut self, now: Instant, timeout: Duration, is_stalled_here: bool) {
        if std::mem::take(&mut self.has_seen_stall) {
            self.stalled_until = Some(now + timeout);
        }
        self.outcome.take_if(|outcome| is_stalled_here && outcome.is_err());
    }

    pub(super) fn is_stalled(&self, now: Instant) -> bool {
        self.has_seen_stall || Some(now) <= self.stalled_until
    }

    /// Whether a probe has been unanswered for so long that the peer should be asked why.
    pub(super) fn is_overdue(&self, now: Instant, limit: Duration) -> bool {
        self.paths.iter().any(|path| path.has_waited(now, limit))
    }

    pub(super) fn handle_identity(
        &mut self,
        member: &mut Member,
        identity: &Result<Identity, Failure>,
    ) {
        if !matches!(self.step, Step::Identifying | Step::Connected) {
            return;
        }
        self.contacted = identity.is_ok().then_some(self.dialled);
        member.has_other_version = matches!(identity, Err(Failure::OtherVersion(_)));
        match identity {
            Ok(identity) => {
                self.has_seen_stall |= identity.is_stalled;
                (self.identity, self.step) = (Some(identity.clone()), Step::Contact);
            }
            Err(Failure::OtherVersion(_)) => {
                member.name = None;
                self.finish_discovery(Ok(()));
            }
            Err(failure) => {
                let problem = Problem::of(failure);
                self.has_seen_stall |= problem.cause == UnreachableCause::Stalled;
                self.finish_discovery(Err(problem));
            }
        }
    }

    /// Advances discovery as far as it can go without waiting. With `needs_contact` it is
    /// repeated, since each contact brings the peer's standings and shows a stall.
    pub(super) fn discover(
        &mut self,
        now: Instant,
        member: &mut Member,
        transport: &mut impl ProbeTransport,
        needs_contact: bool,
    ) {
        let is_failing = self.lacks_paths || self.paths.iter().any(ProbePath::is_silent);
        if self.inputs.is_some() && !is_failing && !needs_contact {
            self.retry = MIN_RETRY;
        } else if self.step == Step::Done && self.not_before <= now {
            // A report makes the path be looked up again, which is of no use if it never worked.
            let silent = self.paths.iter().filter(|it| it.mode == Mode::Expected && it.is_silent());
            silent.for_each(|path| transport.report_silence(path.local.id, path.remote.address));
            (self.step, self.retry) = (Step::LookUp, (2 * self.retry).min(MAX_RETRY));
        }
        if self.step != Step::Done {
            self.not_before = now + self.retry;
        }
        if self.step == Step::LookUp {
            self.step = Step::LookingUp;
            match self.target.literal_address() {
                Some(address) => self.handle_lookup(member, Ok(address)),
                None => transport.look_up(&self.target),
            }
        }
        match (self.step, member.address, self.identity.take()) {
            (Step::Identify, Some(address), _) => {
                (self.step, self.dialled) = (Step::Identifying, now);
                transport.identify(now, address);
            }
            (Step::Contact, Some(address), Some(identity)) => {
                let contact = transport.contact(now, &identity, address);
                for path in self.paths.iter_mut().filter(|path| path.is_silent()) {
                    let check = path.host_check.begin(now, path.remote.address, address.port());
                    check.into_iter().for_each(|address| transport.identify(now, address));
                }
                if member.name.as_ref().is_some_and(|name| *name != identity.name) {
                    member.pairs = Default::default();
                }
                // A disputed name is not kept, because it would select the other node's session.
                member.name =
                    matches!(contact, Contact::Begun | Contact::Itself).then_some(identity.name);
                match contact {
                    Contact::Begun => self.finish_discovery(Ok(())),
                    Contact::Itself => member.is_self = true,
                    Contact::Pending => self.step = Step::Identify,
                    Contact::Failed(problem) => {
                        self.finish_discovery(Err(Problem::new(UnreachableCause::Other, problem)));
                    }
                }
            }
            _ => {}
        }
    }

    /// Rebuilds the paths, if the session with `peer` or either node's rails have changed.
    pub(super) fn update_paths(
        &mut self,
        peer: Option<&Arc<str>>,
        transport: &impl ProbeTransport,
        rng: &mut Rng,
    ) {
        let inputs = peer.and_then(|peer| match transport.link(peer) {
            Link::Up { session, epoch, rails } => {
                let (locals, remotes) = (transport.rails(), rails.to_vec());
                Some(PathInputs { peer: peer.clone(), session, epoch, locals, remotes })
            }
            Link::Down(_) => None,
        });
        if inputs == self.inputs {
            return;
        }
        (self.inputs, self.paths, self.lacks_paths) = (inputs, Vec::new(), false);
        let Some(PathInputs { locals, remotes, .. }) = &self.inputs else { return };
        let Some(&remote) = remotes.first() else { return };
        let path = |local: &Rail| ProbePath::new(local.clone(), remote, rng.u32(..));
        self.paths.extend(locals.iter().map(path));
    }

    /// Decides what each path probes in this round.
    pub(super) fn pair(
        &mut self,
        now: Instant,
        config: &MeshConfig,
        member: &Member,
        pairing: &mut Pairing,
    ) {
        let Some(PathInputs { remotes, .. }) = &self.inputs else { return };
        let is_alive = matches!(self.outcome, Some(Ok(())));
        let candidates = Candidates { remotes, known: &member.pairs, is_alive };
        for (index, path) in self.paths.iter_mut().enumerate() {
            pairing.note_rail(now, &path.local);
            pairing.choose(now, config, (path, index + self.shift), &candidates);
        }
        // Any other peer without a path is on a separate fabric.
        let expects_path = config.groups != RailGroups::Auto
            || !member.pairs.is_empty()
            || pairing.is_isolated
            || self.paths.is_empty();
        self.lacks_paths = expects_path && self.is_idle();
    }

    /// A connection that waits for its greeting may be to a stalled peer, whose silence says nothing.
    pub(super) fn probing(&self, now: Instant, path: &ProbePath) -> Probing {
        match self.is_stalled(now) || (self.holds_results() && self.contacted < path.waiting_since)
        {
            true => Probing::default(),
            false => path.probing(self.contacted),
        }
    }

    /// Whether it probes nothing.
    pub(super) fn is_idle(&self) -> bool {
        self.paths.iter().all(|path| path.mode == Mode::Idle)
    }

    /// Returns the label of `rail` too. `None` if the answer was not awaited.
    pub(super) fn handle_answer(
        &mut self,
        now: Instant,
        (rail, answer): (RailId, Answer),
        is_stalled_here: bool,
        member: &mut Member,
        pairing: &mut Pairing,
    ) -> Option<(u32, Answered)> {
        // Even a late answer shows a stall, or its end.
        self.has_seen_stall |= answer.is_stalled;
        if matches!(&self.outcome, Some(Err(it)) if it.cause == UnreachableCause::Stalled) {
            self.outcome = Some(Ok(()));
        }
        let PathInputs { epoch, remotes, .. } = self.inputs.as_ref()?;
        let path = self.paths.iter_mut().find(|path| path.local.id == rail)?;
        let answered = path.handle_answer(now, answer, is_stalled_here || answer.is_stalled)?;
        member.pairs.insert(rail, answered.peer_rail, *epoch);
        pairing.handle_answer(&path.local, (answered.peer_rail, remotes), &self.target);
        Some((path.local.label(), answered))
    }

    pub(super) fn reachability(
        &self,
        member: &Member,
        transport: &impl ProbeTransport,
    ) -> Reachability {
        let link = member.name.as_ref().map(|name| transport.link(name));
        match (&self.outcome, link) {
            _ if member.has_other_version => Reachability::Reached,
            _ if self.paths.iter().any(ProbePath::is_answered) => Reachability::Reached,
            (Some(Err(problem)), _) => Reachability::Unreachable(problem.clone()),
            (Some(Ok(())), Some(Link::Down(Some(failure)))) => {
                Reachability::Unreachable(Problem::of(failure))
            }
            (Some(Ok(())), _) if self.lacks_paths => {
                let text = "the two nodes have no usable rail in common";
                Reachability::Unreachable(Problem::new(UnreachableCause::Other, text))
            }
            (Some(Ok(())), Some(Link::Up { .. })) => Reachability::Reached,
            _ => Reachability::Undecided,
        }
    }

    fn finish_discovery(&mut self, outcome: Result<(), Problem>) {
        (self.step, self.outcome) = (Step::Done, Some(outcome));
    }
}
