//! Limits each caller's connections, so that none can use up the daemon's descriptors.

use std::{collections::HashMap, hash::Hash, net::IpAddr, sync::Arc};

use parking_lot::Mutex;

use super::{
    Caller,
    budget::{Budget, Total},
};
use crate::process;

/// Enough for every rank of a job.
///
/// Limit (gRPC connections): Connections per caller (or a quarter of the open-file limit, if
/// lower).
/// Past it: `TOO_MANY_CLIENTS`. Root and weftd's user are exempt.
const MAX_CONNECTIONS_PER_CALLER: usize = 1024;
/// For all callers, since one person can have many uids, certificates or addresses.
///
/// Limit (gRPC connections): Connections of all callers (or half of the open-file limit, if lower).
/// Past it: `TOO_MANY_CLIENTS`. Root and weftd's user are exempt.
const MAX_CONNECTIONS: usize = 16_384;

/// Whose limits a connection counts against.
#[derive(PartialEq, Eq, Hash)]
enum Holder {
    /// Root and the daemon's user count per process, so that a runaway process locks out no other.
    Privileged {
        pid: Option<u32>,
    },
    User(u32),
    Certificate(String),
    Address(IpAddr),
}

impl Holder {
    fn of(caller: &Caller) -> Self {
        match caller {
            Caller::Local(user) if user.is_privileged => Self::Privileged { pid: user.pid },
            Caller::Local(user) => Self::User(user.uid),
            Caller::Certified(client) => Self::Certificate(client.name().into()),
            Caller::Insecure(address) | Caller::Unknown(address) => Self::Address(address.ip()),
        }
    }

    fn is_bounded(&self) -> bool {
        !matches!(self, Self::Privileged { .. })
    }
}

/// Shared by a caller's connections, so its reference count counts them.
pub(super) struct CallerPermit {
    pub(super) budget: Arc<Budget>,
}

pub(super) struct CallerLimits {
    for_one: usize,
    for_all: usize,
    taken: Mutex<HashMap<Holder, Arc<CallerPermit>>>,
    total: Arc<Total>,
}

impl CallerLimits {
    pub(super) fn new() -> Self {
        let share = process::share_of_files();
        Self {
            for_one: MAX_CONNECTIONS_PER_CALLER.min(share),
            for_all: MAX_CONNECTIONS.min(share.saturating_mul(2)),
            taken: Mutex::default(),
            total: Arc::default(),
        }
    }

    /// `None` if there are too many connections.
    pub(super) fn take(&self, caller: &Caller) -> Option<Arc<CallerPermit>> {
        let connections = |permit: &Arc<CallerPermit>| Arc::strong_count(permit) - 1;
        let (holder, mut taken) = (Holder::of(caller), self.taken.lock());
        taken.retain(|_, permit| connections(permit) > 0);
        let bounded = taken.iter().filter(|(holder, _)| holder.is_bounded());
        let all: usize = bounded.map(|(_, permit)| connections(permit)).sum();
        let own = taken.get(&holder).map_or(0, connections);
        let has_room = !holder.is_bounded() || (own < self.for_one && all < self.for_all);
        let budget = if holder.is_bounded() { Budget::ordinary } else { Budget::privileged };
        let new = || Arc::new(CallerPermit { budget: Arc::new(budget(&self.total)) });
        has_room.then(|| taken.entry(holder).or_insert_with(new).clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::access::accounts::LocalUser;

    #[test]
    fn callers_have_so_many_connections_each_and_in_all_and_root_always_has_one() {
        let caller_limits = CallerLimits { for_one: 3, for_all: 5, ..CallerLimits::new() };
        let take = |uid| {
            let (pid, name, groups) = Default::default();
            let user = Caller::Local(LocalUser { uid, pid, name, groups, is_privileged: uid == 0 });
            Vec::from_iter((0..9).filter_map(|_| caller_limits.take(&user)))
        };
        let held = [0, 7, 8, 9, 0].map(take);
        assert_eq!(held.each_ref().map(Vec::len), [9, 3, 2, 0, 9]);
        drop(held);
        assert_eq!(take(9).len(), 3);
    }
}
