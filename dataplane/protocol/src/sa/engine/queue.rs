//! A fair queue of the queries that wait for a credit: round robin over users, and then over each
//! user's processes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{QueryId, Requester};

/// How many requesters may share one waiting query, in all and for one user. Every rank of a job
/// asks for the same paths, so a few of them are enough to represent it.
const MAX_SHARERS: usize = 16;
const MAX_SHARERS_PER_USER: usize = 4;
/// How many queries may wait in the single-requester queue. It bounds the work of moving them to
/// the fair queues.
const UNCONTESTED: usize = 64;

/// A uid, or a requester that has none and so counts as a user of its own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum User {
    Uid(u32),
    Other(Requester),
}

impl From<Requester> for User {
    fn from(requester: Requester) -> Self {
        match requester {
            Requester::Process { uid, .. } => Self::Uid(uid),
            other => Self::Other(other),
        }
    }
}

/// One requester's waiting queries, oldest first.
type RequesterQueue = BTreeSet<QueryId>;

pub(super) struct FairQueue<Q> {
    /// A fast path: while only one requester waits, its queries are kept here alone.
    uncontested: VecDeque<(QueryId, Requester, Q)>,
    /// Each query, and the requesters whose queues it is in.
    queries: BTreeMap<QueryId, (Q, Vec<Requester>)>,
    users: RoundRobin<User, RoundRobin<Requester, RequesterQueue>>,
}

impl<Q> FairQueue<Q> {
    pub(super) fn new() -> Self {
        Self {
            uncontested: VecDeque::new(),
            queries: BTreeMap::new(),
            users: RoundRobin::default(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.uncontested.len() + self.queries.len()
    }

    pub(super) fn waiting_for(&self, requester: Requester) -> usize {
        let uncontested = self.uncontested.iter().filter(|(_, holder, _)| *holder == requester);
        uncontested.count()
            + self.users.get(requester.into()).map_or(0, |processes| processes.load(requester))
    }

    pub(super) fn push(&mut self, id: QueryId, requester: Requester, query: Q) {
        let is_alone = self.queries.is_empty()
            && self.uncontested.front().is_none_or(|&(_, holder, _)| holder == requester);
        self.uncontested.push_back((id, requester, query));
        if !is_alone || self.uncontested.len() > UNCONTESTED {
            self.move_to_fair_queues();
        }
    }

    /// Adds a waiting query to this requester's queue too.
    pub(super) fn share(&mut self, id: QueryId, requester: Requester) {
        self.move_to_fair_queues();
        self.enqueue(id, requester);
    }

    fn move_to_fair_queues(&mut self) {
        while let Some((id, requester, query)) = self.uncontested.pop_front() {
            self.queries.insert(id, (query, Vec::new()));
            self.enqueue(id, requester);
        }
    }

    fn enqueue(&mut self, id: QueryId, requester: Requester) {
        let Some((_, holders)) = self.queries.get_mut(&id) else { return };
        let user = User::from(requester);
        let of_user = holders.iter().filter(|&&holder| User::from(holder) == user).count();
        if holders.len() < MAX_SHARERS
            && of_user < MAX_SHARERS_PER_USER
            && !holders.contains(&requester)
        {
            holders.push(requester);
            self.users.adjust(user, 1, |processes| {
                processes.adjust(requester, 1, |queue| _ = queue.insert(id));
            });
        }
    }

    /// Removes the next query in round-robin order.
    pub(super) fn pop(&mut self) -> Option<(QueryId, Q)> {
        if let Some((id, _, query)) = self.uncontested.pop_front() {
            return Some((id, query));
        }
        let id = *self.users.take_turn()?.take_turn()?.first()?;
        Some((id, self.remove(id)?))
    }

    pub(super) fn remove(&mut self, id: QueryId) -> Option<Q> {
        self.move_to_fair_queues();
        let (query, holders) = self.queries.remove(&id)?;
        holders.into_iter().for_each(|holder| self.dequeue(id, holder));
        Some(query)
    }

    /// Makes room for `newcomer` by evicting a heavier requester's query, if there is one. A shared
    /// query only leaves that requester's queue.
    pub(super) fn evict(&mut self, newcomer: Requester) -> Option<Q> {
        self.move_to_fair_queues();
        loop {
            let (id, heavy) = self.newest_of_heavier(newcomer)?;
            let (_, holders) = self.queries.get_mut(&id)?;
            if holders.len() == 1 {
                return self.remove(id);
            }
            holders.retain(|&holder| holder != heavy);
            self.dequeue(id, heavy);
        }
    }

    /// The newest query in the longest queue of the heaviest user, or else of the newcomer's own
    /// user.
    fn newest_of_heavier(&self, newcomer: Requester) -> Option<(QueryId, Requester)> {
        let user = User::from(newcomer);
        let (heavy, queue) = match self.users.heavier_than(self.users.load(user) + 1) {
            Some((_, processes)) => processes.heavier_than(0)?,
            None => self.users.get(user)?.heavier_than(self.waiting_for(newcomer) + 1)?,
        };
        Some((*queue.last()?, heavy))
    }

    fn dequeue(&mut self, id: QueryId, holder: Requester) {
        self.users.adjust(holder.into(), -1, |processes| {
            processes.adjust(holder, -1, |queue| _ = queue.remove(&id));
        });
    }
}

/// A round robin. A member joins at the back, and leaves when its load falls to zero.
struct RoundRobin<K, V> {
    members: BTreeMap<K, Member<V>>,
    by_turn: BTreeMap<u64, K>,
    by_load: BTreeSet<(usize, K)>,
    last_turn: u64,
}

struct Member<V> {
    turn: u64,
    load: usize,
    value: V,
}

impl<K, V> Default for RoundRobin<K, V> {
    fn default() -> Self {
        let (members, by_turn, by_load) = Default::default();
        Self { members, by_turn, by_load, last_turn: 0 }
    }
}

impl<K: Copy + Ord, V: Default> RoundRobin<K, V> {
    fn get(&self, key: K) -> Option<&V> {
        self.members.get(&key).map(|member| &member.value)
    }

    fn load(&self, key: K) -> usize {
        self.members.get(&key).map_or(0, |member| member.load)
    }

    /// The heaviest member, if its load is above `load`.
    fn heavier_than(&self, load: usize) -> Option<(K, &V)> {
        let &(_, key) = self.by_load.last().filter(|&&(heaviest, _)| heaviest > load)?;
        Some((key, self.get(key)?))
    }

    fn adjust(&mut self, key: K, load: isize, change: impl FnOnce(&mut V)) {
        let member = self.members.entry(key).or_insert_with(|| {
            self.last_turn += 1;
            self.by_turn.insert(self.last_turn, key);
            Member { turn: self.last_turn, load: 0, value: V::default() }
        });
        change(&mut member.value);
        self.by_load.remove(&(member.load, key));
        member.load = member.load.saturating_add_signed(load);
        if member.load > 0 {
            self.by_load.insert((member.load, key));
        } else {
            self.by_turn.remove(&member.turn);
            self.members.remove(&key);
        }
    }

    /// Returns the member at the front, and moves it to the back.
    fn take_turn(&mut self) -> Option<&mut V> {
        let (_, key) = self.by_turn.pop_first()?;
        let member = self.members.get_mut(&key)?;
        self.last_turn += 1;
        member.turn = self.last_turn;
        self.by_turn.insert(member.turn, key);
        Some(&mut member.value)
    }
}
