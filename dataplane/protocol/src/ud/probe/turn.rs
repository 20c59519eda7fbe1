//! One peer's turn to be probed: finding it, keeping a session with it, and a path from each rail.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use fastrand::Rng;

use super::{Contact, Link, ProbeTransport, RailGroups, Target, path::ProbePath, schedule::Member};
use crate::ud::{
    Failure, Identity,
    rail::{Rail, RemoteRail},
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
    Contact,
    Done,
}

/// What the paths are built from. When it changes, the probes in flight are discarded.
#[derive(PartialEq)]
struct PathInputs {
    peer: Arc<str>,
    session: u32,
    locals: Vec<Rail>,
    remotes: Vec<RemoteRail>,
}

/// Whether a peer can be probed.
pub(super) enum Reachability {
    Reached,
    Unreachable(String),
    Undecided,
}

pub(super) struct Turn {
    pub target: Target,
    /// After this time it sends nothing, and waits for its last results.
    pub ends: Instant,
    pub paths: Vec<ProbePath>,
    inputs: Option<PathInputs>,
    /// Pairs local rail `n` with the peer's rail `n + shift`, so that all of the peer's rails get
    /// probed.
    shift: usize,
    step: Step,
    /// The peer's identity, until a session is requested.
    identity: Option<Identity>,
    retry: Duration,
    not_before: Instant,
    /// The result of the last discovery.
    outcome: Option<Result<(), String>>,
}

impl Turn {
    pub(super) fn new(now: Instant, target: Target) -> Self {
        Self {
            target,
            ends: now,
            paths: Vec::new(),
            inputs: None,
            shift: 0,
            step: Step::Done,
            identity: None,
            retry: MIN_RETRY,
            not_before: now,
            outcome: None,
        }
    }

    /// Begins a turn, which may directly follow the previous one.
    pub(super) fn begin(&mut self, ends: Instant, shift: usize) {
        (self.ends, self.shift, self.retry) = (ends, shift, MIN_RETRY);
        if self.step == Step::Done {
            self.step = Step::LookUp;
        }
    }

    /// The name of the node that is being probed.
    pub(super) fn peer(&self) -> Option<&Arc<str>> {
        self.inputs.as_ref().map(|inputs| &inputs.peer)
    }

    /// A failed lookup keeps the last address, so that a DNS failure is not blamed on the peer.
    pub(super) fn handle_lookup(&mut self, member: &mut Member, found: Result<SocketAddr, String>) {
        if self.step != Step::LookingUp {
            return;
        }
        match found {
            Err(problem) if member.address.is_none() => return self.finish_discovery(Err(problem)),
            Err(_) => {}
            Ok(address) => member.address = Some(address),
        }
        self.step = Step::Identify;
    }

    pub(super) fn handle_identity(
        &mut self,
        member: &mut Member,
        identity: &Result<Identity, Failure>,
    ) {
        if self.step != Step::Identifying {
            return;
        }
        member.has_other_version = matches!(identity, Err(Failure::OtherVersion(_)));
        match identity {
            Ok(identity) => (self.identity, self.step) = (Some(identity.clone()), Step::Contact),
            Err(Failure::OtherVersion(_)) => {
                member.name = None;
                self.finish_discovery(Ok(()));
            }
            Err(failure) => self.finish_discovery(Err(failure.to_string())),
        }
    }

    /// Advances discovery as far as it can go without waiting.
    pub(super) fn discover(
        &mut self,
        now: Instant,
        member: &mut Member,
        transport: &mut impl ProbeTransport,
    ) {
        let needs_discovery = self.paths.is_empty() || self.paths.iter().any(ProbePath::is_silent);
        if !needs_discovery {
            self.retry = MIN_RETRY;
        } else if self.step == Step::Done && self.not_before <= now {
            let silent = self.paths.iter().filter(|path| path.is_silent());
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
                self.step = Step::Identifying;
                transport.identify(now, address);
            }
            (Step::Contact, Some(address), Some(identity)) => {
                let contact = transport.contact(now, &identity, address);
                // A disputed name is not kept, because it would select the other node's session.
                member.name =
                    matches!(contact, Contact::Begun | Contact::Itself).then_some(identity.name);
                match contact {
                    Contact::Begun => self.finish_discovery(Ok(())),
                    Contact::Itself => member.is_self = true,
                    Contact::Pending => self.step = Step::Identify,
                    Contact::Failed(problem) => self.finish_discovery(Err(problem)),
                }
            }
            _ => {}
        }
    }

    /// Rebuilds the paths from the session with `peer` and from both nodes' rails.
    pub(super) fn update_paths(
        &mut self,
        peer: Option<&Arc<str>>,
        transport: &impl ProbeTransport,
        groups: &RailGroups,
        rng: &mut Rng,
    ) {
        let inputs = peer.and_then(|peer| match transport.link(peer) {
            Link::Up { session, rails } => {
                let (locals, remotes) = (transport.rails(), rails.to_vec());
                Some(PathInputs { peer: peer.clone(), session, locals, remotes })
            }
            Link::Down(_) => None,
        });
        let mut old = std::mem::take(&mut self.paths);
        old.retain(|_| inputs == self.inputs);
        self.inputs = inputs;
        let Some(PathInputs { locals, remotes, .. }) = &self.inputs else { return };
        for (index, local) in locals.iter().enumerate() {
            let joined = || remotes.iter().filter(|remote| groups.joins(local, remote));
            let choice = (index + self.shift).checked_rem(joined().count());
            let Some(&remote) = choice.and_then(|choice| joined().nth(choice)) else { continue };
            let mut path = match old.iter().position(|path| path.local.id == local.id) {
                Some(position) => old.swap_remove(position),
                None => ProbePath::new(local.clone(), remote, rng.u32(..)),
            };
            path.remote = remote;
            self.paths.push(path);
        }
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
                Reachability::Unreachable(failure.to_string())
            }
            (Some(Ok(())), _) if self.inputs.is_some() && self.paths.is_empty() => {
                Reachability::Unreachable("the two nodes have no usable rail in common".into())
            }
            (Some(Ok(())), Some(Link::Up { .. })) => Reachability::Reached,
            _ => Reachability::Undecided,
        }
    }

    fn finish_discovery(&mut self, outcome: Result<(), String>) {
        (self.step, self.outcome) = (Step::Done, Some(outcome));
    }
}
