use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::IpAddr,
    ops::Bound,
    time::Instant,
};

use super::{Policy, Rules};
use crate::{
    Id,
    handshake::{RejectCause, Rejection},
};

/// The answer to a connection request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Accept,
    Reject(Rejection),
}

/// How a request ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It became a connection.
    Accepted,
    /// It was refused.
    Rejected(Rejection),
    /// Its client disconnected first.
    Abandoned,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Accepted => f.write_str("accepted"),
            Self::Rejected(rejection) => rejection.fmt(f),
            Self::Abandoned => f.write_str("abandoned by its client"),
        }
    }
}

/// A listener's requests. Each one received is pending or has exactly one outcome.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RequestCounters {
    /// All that arrived.
    pub received: u64,
    /// Waiting for a decision now.
    pub pending: u64,
    /// Became connections.
    pub accepted: u64,
    /// Refused, for any cause.
    pub rejected: u64,
    /// Their clients disconnected first.
    pub abandoned: u64,
    /// Of the rejected, those that found the backlog full.
    pub backlog_full: u64,
    /// Of the rejected, those that expired.
    pub expired: u64,
    /// Of the rejected, those from outside the allow-list.
    pub not_allowed: u64,
}

struct Waiting<T> {
    request: T,
    client: IpAddr,
    expires: Instant,
}

/// Holds a listener's undecided requests, and applies its rules to them.
///
/// `T` is a request, which owns the means of answering it. It is returned only once, so it cannot
/// be answered twice.
pub struct Admission<T> {
    rules: Rules,
    /// While set, requests wait instead of being decided by the policy.
    paused: bool,
    waiting: BTreeMap<Id, Waiting<T>>,
    expiries: BTreeSet<(Instant, Id)>,
    counters: RequestCounters,
}

impl<T> Admission<T> {
    pub fn new(rules: Rules, paused: bool) -> Self {
        let counters = RequestCounters::default();
        Self { rules, paused, waiting: BTreeMap::new(), expiries: BTreeSet::new(), counters }
    }

    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    pub fn counters(&self) -> RequestCounters {
        let ended = self.counters.accepted + self.counters.rejected + self.counters.abandoned;
        let pending = self.waiting.len() as u64;
        RequestCounters { received: ended + pending, pending, ..self.counters }
    }

    /// Returns the request with its verdict, or `None` if it now waits.
    pub fn offer(
        &mut self,
        now: Instant,
        id: Id,
        client: IpAddr,
        request: T,
    ) -> Option<(T, Verdict)> {
        if let Some(verdict) = self.decide(client) {
            return Some((request, verdict));
        }
        if self.waiting.len() >= self.rules.backlog as usize {
            return Some((request, Verdict::Reject(RejectCause::BacklogFull.into())));
        }
        let expires = now + self.rules.decision_timeout;
        self.expiries.insert((expires, id));
        self.waiting.insert(id, Waiting { request, client, expires });
        None
    }

    /// Counts a request's outcome. The caller reports it, because accepting can still fail.
    pub fn record(&mut self, outcome: &Outcome) {
        match outcome {
            Outcome::Accepted => self.counters.accepted += 1,
            Outcome::Abandoned => self.counters.abandoned += 1,
            Outcome::Rejected(rejection) => {
                self.counters.rejected += 1;
                match rejection.cause {
                    RejectCause::BacklogFull => self.counters.backlog_full += 1,
                    RejectCause::Expired => self.counters.expired += 1,
                    RejectCause::NotAllowed => self.counters.not_allowed += 1,
                    _ => {}
                }
            }
        }
    }

    pub fn get(&self, id: Id) -> Option<&T> {
        self.waiting.get(&id).map(|waiting| &waiting.request)
    }

    /// The waiting requests that came after `after`, oldest first.
    pub fn waiting(&self, after: Option<Id>) -> impl Iterator<Item = &T> {
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        self.waiting.range((start, Bound::Unbounded)).map(|(_, waiting)| &waiting.request)
    }

    /// Removes a waiting request, for its owner's decision or because its client has disconnected.
    pub fn take(&mut self, id: Id) -> Option<T> {
        let waiting = self.waiting.remove(&id)?;
        self.expiries.remove(&(waiting.expires, id));
        Some(waiting.request)
    }

    /// Changes the rules, and returns the waiting requests that they decide. A smaller backlog or
    /// timeout applies to later requests only.
    pub fn set_rules(&mut self, rules: Rules) -> Vec<(T, Verdict)> {
        self.rules = rules;
        self.take_decided(Self::decide)
    }

    pub fn resume(&mut self) -> Vec<(T, Verdict)> {
        self.paused = false;
        self.take_decided(Self::decide)
    }

    pub fn close(&mut self) -> Vec<(T, Verdict)> {
        self.take_decided(|_, _| Some(Verdict::Reject(RejectCause::ListenerClosed.into())))
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.expiries.first().map(|(expires, _)| *expires)
    }

    pub fn poll_expired(&mut self, now: Instant) -> Option<(T, Verdict)> {
        let &(_, id) = self.expiries.first().filter(|(expires, _)| *expires <= now)?;
        Some((self.take(id)?, Verdict::Reject(RejectCause::Expired.into())))
    }

    fn decide(&self, client: IpAddr) -> Option<Verdict> {
        if !self.rules.allows(client) {
            return Some(Verdict::Reject(RejectCause::NotAllowed.into()));
        }
        match self.rules.policy {
            _ if self.paused => None,
            Policy::Manual => None,
            Policy::Accept => Some(Verdict::Accept),
            Policy::Reject => Some(Verdict::Reject(Rejection::new(
                RejectCause::Policy,
                &self.rules.reject_reason,
            ))),
        }
    }

    fn take_decided(
        &mut self,
        decide: impl Fn(&Self, IpAddr) -> Option<Verdict>,
    ) -> Vec<(T, Verdict)> {
        let verdicts: Vec<_> = self
            .waiting
            .iter()
            .filter_map(|(&id, waiting)| Some((id, decide(self, waiting.client)?)))
            .collect();
        verdicts.into_iter().filter_map(|(id, verdict)| Some((self.take(id)?, verdict))).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::{net::Ipv4Addr, time::Duration};

    use super::*;

    fn id(sequence: u64) -> Id {
        Id { run: 1, sequence }
    }

    fn rules(policy: Policy) -> Rules {
        Rules { policy, backlog: 2, reject_reason: "cordoned".into(), ..Rules::default() }
    }

    /// Request `n` comes from 192.0.2.`n`.
    fn offer(admission: &mut Admission<u64>, now: Instant, n: u64) -> Option<(u64, Verdict)> {
        admission.offer(now, id(n), Ipv4Addr::new(192, 0, 2, n as u8).into(), n)
    }

    fn reject(cause: RejectCause) -> Verdict {
        Verdict::Reject(cause.into())
    }

    #[test]
    fn the_backlog_bounds_only_what_waits() {
        let now = Instant::now();
        let mut manual = Admission::new(rules(Policy::Manual), false);
        assert_eq!([offer(&mut manual, now, 1), offer(&mut manual, now, 2)], [None, None]);
        assert_eq!(offer(&mut manual, now, 3), Some((3, reject(RejectCause::BacklogFull))));
        assert_eq!((manual.take(id(1)), manual.take(id(1))), (Some(1), None));
        assert_eq!(offer(&mut manual, now, 4), None);

        let mut open = Admission::new(rules(Policy::Accept), false);
        assert!((1..9).all(|n| offer(&mut open, now, n) == Some((n, Verdict::Accept))));
    }

    #[test]
    fn new_rules_apply_to_the_requests_that_wait() {
        let now = Instant::now();
        let mut admission = Admission::new(rules(Policy::Manual), false);
        offer(&mut admission, now, 1);
        offer(&mut admission, now, 2);
        let only_two = Rules {
            allowed_networks: vec!["192.0.2.2/32".parse().unwrap()],
            ..rules(Policy::Manual)
        };
        assert_eq!(admission.set_rules(only_two), [(1, reject(RejectCause::NotAllowed))]);
        let cordon = Verdict::Reject(Rejection::new(RejectCause::Policy, "cordoned"));
        assert_eq!(admission.set_rules(rules(Policy::Reject)), [(2, cordon)]);
        assert_eq!(admission.poll_timeout(), None);
    }

    #[test]
    fn a_paused_listener_admits_nothing_until_it_resumes() {
        let mut admission = Admission::new(rules(Policy::Accept), true);
        assert_eq!(offer(&mut admission, Instant::now(), 1), None);
        assert_eq!(admission.resume(), [(1, Verdict::Accept)]);
    }

    #[test]
    fn requests_expire_by_their_own_deadlines() {
        let start = Instant::now();
        let second = Duration::from_secs(1);
        let mut admission = Admission::new(rules(Policy::Manual), false);
        offer(&mut admission, start, 1);
        admission.set_rules(Rules { decision_timeout: second, ..rules(Policy::Manual) });
        offer(&mut admission, start, 2);
        assert_eq!(admission.poll_timeout(), Some(start + second));
        assert_eq!(admission.poll_expired(start + second / 2), None);
        assert_eq!(admission.poll_expired(start + second), Some((2, reject(RejectCause::Expired))));
        assert_eq!((admission.poll_expired(start + second), admission.take(id(2))), (None, None));
        assert_eq!(admission.poll_timeout(), Some(start + 30 * second));
    }

    #[test]
    fn every_request_is_handed_out_exactly_once() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut now = Instant::now();
            let mut admission = Admission::new(rules(Policy::Manual), random.bool());
            let (mut offered, mut handed_out) = (0, Vec::new());
            for _ in 0..100 {
                let decided = match random.u8(..8) {
                    0 => Vec::from_iter(
                        admission.take(id(random.u64(..=offered))).zip(Some(Verdict::Accept)),
                    ),
                    1 => admission.set_rules(rules(
                        [Policy::Manual, Policy::Accept, Policy::Reject][random.usize(..3)],
                    )),
                    2 => admission.resume(),
                    3 => {
                        now += Duration::from_secs(random.u64(..40));
                        std::iter::from_fn(|| admission.poll_expired(now)).collect()
                    }
                    _ => {
                        offered += 1;
                        Vec::from_iter(offer(&mut admission, now, offered))
                    }
                };
                handed_out.extend(decided.into_iter().map(|(n, _)| n));
                assert!(admission.counters().pending <= 2, "seed {seed}");
            }
            handed_out.extend(admission.close().into_iter().map(|(n, _)| n));
            handed_out.sort_unstable();
            assert_eq!(handed_out, Vec::from_iter(1..=offered), "seed {seed}");
        }
    }
}
