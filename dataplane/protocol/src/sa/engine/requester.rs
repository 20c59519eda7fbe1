//! Who makes SA queries, and how many each has made.

use std::collections::{BTreeMap, BTreeSet};

/// The size of the table: more than a node has cores, so that every rank of a job is listed.
///
/// Limit (Paths): Requesters in a port's statistics.
/// Past it: The one with the fewest queries is dropped.
const MAX_ROWS: usize = 1024;
/// Limit (Paths): Users in a port's `weft_sa_user_queries_total`.
/// Past it: The one that has been idle longest is dropped.
const MAX_USERS: usize = 32;

/// On whose behalf a query is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Requester {
    /// A client of a unix socket, by its credentials.
    Process {
        /// Its user.
        uid: u32,
        /// Its process.
        pid: u32,
    },
    /// A client on another node. For fair queueing it counts as a user of its own.
    Remote {
        /// What distinguishes it from others, such as a hash of its certificate's name.
        id: u32,
    },
    /// A client that cannot be identified, as over TCP.
    Anonymous,
    /// This process, for its own connections.
    Local,
    /// Never used.
    #[deprecated = "a check of a cached path is made for whoever asks for that path"]
    Refresh,
}

/// The load that one requester has put on a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RequesterLoad {
    /// Who it is.
    pub requester: Requester,
    /// The queries that it started.
    pub queries: u64,
    /// The MADs sent for those, retries included.
    pub mads_sent: u64,
    /// Its queries that are waiting in the queue now.
    pub waiting: usize,
}

/// The heaviest requesters, in a table of fixed size. A new requester replaces the row of lowest
/// rank and starts from that rank (the Space-Saving algorithm). So many light requesters do not
/// displace a heavy one, and one that is long gone is displaced eventually.
#[derive(Default)]
pub(super) struct RequesterStats {
    rows: BTreeMap<Requester, Row>,
    ranks: BTreeSet<(u64, Requester)>,
    /// Processes that are new in the table.
    pub(super) unnamed: Vec<Requester>,
    /// Each user's queries, the latest user last. Unlike sums of the rows, these never fall.
    pub(super) users: Vec<(Requester, u64)>,
}

#[derive(Default)]
struct Row {
    rank: u64,
    queries: u64,
    mads_sent: u64,
    command: Option<String>,
}

impl RequesterStats {
    pub(super) fn count_query(&mut self, requester: Requester) {
        self.count_for_user(requester);
        let mut rank = 0;
        if self.rows.len() == MAX_ROWS
            && !self.rows.contains_key(&requester)
            && let Some((lowest, displaced)) = self.ranks.pop_first()
        {
            self.rows.remove(&displaced);
            rank = lowest;
        }
        let row = self.rows.entry(requester).or_insert(Row { rank, ..Row::default() });
        self.ranks.remove(&(row.rank, requester));
        row.rank += 1;
        row.queries += 1;
        self.ranks.insert((row.rank, requester));
        let is_new = row.queries == 1 && matches!(requester, Requester::Process { .. });
        if is_new && self.unnamed.len() < MAX_ROWS {
            self.unnamed.push(requester);
        }
    }

    fn count_for_user(&mut self, requester: Requester) {
        let user = match requester {
            Requester::Process { uid, .. } => Requester::Process { uid, pid: 0 },
            Requester::Remote { .. } => Requester::Anonymous,
            other => other,
        };
        let known = self.users.iter().rposition(|it| it.0 == user);
        let queries = known.map_or(0, |at| self.users.remove(at).1);
        if self.users.len() == MAX_USERS {
            self.users.remove(0);
        }
        self.users.push((user, queries + 1));
    }

    pub(super) fn set_command(&mut self, requester: Requester, command: String) {
        self.rows.entry(requester).and_modify(|row| row.command = Some(command));
    }

    pub(super) fn command(&self, requester: Requester) -> Option<&str> {
        self.rows.get(&requester)?.command.as_deref()
    }

    pub(super) fn count_mad(&mut self, requester: Requester) {
        if let Some(row) = self.rows.get_mut(&requester) {
            row.mads_sent += 1;
        }
    }

    /// Heaviest first.
    pub(super) fn loads(&self, waiting: impl Fn(Requester) -> usize) -> Vec<RequesterLoad> {
        let load = |(&requester, row): (&Requester, &Row)| RequesterLoad {
            requester,
            queries: row.queries,
            mads_sent: row.mads_sent,
            waiting: waiting(requester),
        };
        let mut loads: Vec<_> = self.rows.iter().map(load).collect();
        loads.sort_by_key(|load| std::cmp::Reverse((load.mads_sent, load.queries)));
        loads
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(
        requester_stats: &mut RequesterStats,
        pids: impl IntoIterator<Item = u32>,
    ) -> Vec<RequesterLoad> {
        pids.into_iter()
            .for_each(|pid| requester_stats.count_query(Requester::Process { uid: 1, pid }));
        requester_stats.loads(|_| 0)
    }

    #[test]
    fn a_heavy_requester_outlasts_a_crowd_but_not_for_ever() {
        let mut requester_stats = RequesterStats::default();
        count(&mut requester_stats, [0; 20]);
        let loads = count(&mut requester_stats, 1..10_000);
        assert_eq!((loads.len(), loads[0].queries, loads[1].queries), (MAX_ROWS, 20, 1));
        assert_eq!(count(&mut requester_stats, 10_000..30_000)[0].queries, 1);
        assert_eq!(requester_stats.users, [(Requester::Process { uid: 1, pid: 0 }, 30_019)]);
    }

    #[test]
    fn a_user_that_goes_on_asking_keeps_its_count_among_a_crowd_of_others() {
        let (mut stats, user) =
            (RequesterStats::default(), |uid| Requester::Process { uid, pid: 0 });
        (1..=100).flat_map(|uid| [uid, 0]).for_each(|uid| stats.count_query(user(uid)));
        assert_eq!((stats.users.len(), stats.users.last()), (MAX_USERS, Some(&(user(0), 100))));
    }
}
