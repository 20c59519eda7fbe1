//! The users of this node, and their groups.

use std::{collections::HashMap, ffi::CString, fs, sync::Arc, time::Duration};

use nix::unistd::{Uid, User, geteuid, getgrouplist};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, task::spawn_blocking, time::timeout};

use crate::process;

/// Enough for every rank of a job, and keeps one user from taking all of the daemon's descriptors.
const MAX_CONNECTIONS_PER_USER: usize = 1024;
/// The most threads that one source which hangs can hold.
const MAX_LOOKUPS: usize = 4;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// What the kernel says of a connection's other end.
pub(super) struct Credentials {
    pub(super) uid: u32,
    pub(super) gid: Option<u32>,
    pub(super) pid: Option<u32>,
}

/// A user, as they were when they connected.
pub(crate) struct LocalUser {
    pub(crate) uid: u32,
    pub(crate) pid: Option<u32>,
    pub(super) name: Option<String>,
    pub(super) groups: Vec<u32>,
    /// Root, or the daemon's own user.
    pub(super) is_privileged: bool,
    /// Its count is the number of the user's connections.
    _seat: Arc<()>,
}

/// Runs what can block, a few at a time, and waits only so long.
pub(super) struct Lookups(Arc<Semaphore>);

impl Lookups {
    fn new() -> Self {
        Self(Arc::new(Semaphore::new(MAX_LOOKUPS)))
    }

    pub(super) async fn run<T: Send + 'static>(
        &self,
        lookup: impl FnOnce() -> Option<T> + Send + 'static,
    ) -> Option<T> {
        let run = async {
            let turn = self.0.clone().acquire_owned().await.ok()?;
            let lookup = move || {
                let _turn = turn;
                lookup()
            };
            spawn_blocking(lookup).await.ok()?
        };
        timeout(LOOKUP_TIMEOUT, run).await.ok()?
    }
}

pub(super) struct Accounts {
    /// Apart from the directory's, so that root gets in while that hangs.
    pub(super) kernel: Lookups,
    directory: Lookups,
    own_uid: Option<u32>,
    seats: Mutex<HashMap<u32, Arc<()>>>,
}

impl Accounts {
    pub(super) fn new() -> Self {
        let own_uid = Some(geteuid().as_raw()).filter(|&uid| !stands_for_strangers(uid));
        Self { kernel: Lookups::new(), directory: Lookups::new(), own_uid, seats: Mutex::default() }
    }

    /// `None` if the user has too many connections.
    pub(super) async fn identify(&self, peer: Credentials) -> Option<LocalUser> {
        let Credentials { uid, gid, pid } = peer;
        let is_privileged = uid == 0 || Some(uid) == self.own_uid;
        let _seat = if is_privileged { Arc::default() } else { self.seat(uid)? };
        let groups = gid.into_iter().collect();
        let mut user = LocalUser { uid, pid, name: None, groups, is_privileged, _seat };
        if !is_privileged {
            let (of_process, account) = tokio::join!(
                self.kernel.run(move || groups_of_process(pid?, uid)),
                self.directory.run(move || Account::find(uid)),
            );
            user.groups.extend(of_process.unwrap_or_default());
            if let Some(Account { name, groups }) = account {
                user.name = Some(name);
                user.groups.extend(groups);
            }
        }
        Some(user)
    }

    fn seat(&self, uid: u32) -> Option<Arc<()>> {
        let mut seats = self.seats.lock();
        seats.retain(|_, seat| Arc::strong_count(seat) > 1);
        let seat = seats.entry(uid).or_default();
        (Arc::strong_count(seat) <= MAX_CONNECTIONS_PER_USER).then(|| seat.clone())
    }
}

struct Account {
    name: String,
    groups: Vec<u32>,
}

impl Account {
    fn find(uid: u32) -> Option<Self> {
        let user = User::from_uid(Uid::from_raw(uid)).ok()??;
        let groups = getgrouplist(&CString::new(user.name.as_str()).ok()?, user.gid).ok()?;
        Some(Self { name: user.name, groups: groups.iter().map(|gid| gid.as_raw()).collect() })
    }
}

/// The supplementary groups, which a scheduler or a container runtime can set as it likes.
fn groups_of_process(pid: u32, uid: u32) -> Option<Vec<u32>> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let numbers = |field: &str| -> Option<Vec<u32>> {
        let line = status.lines().find_map(|line| line.strip_prefix(field))?;
        line.split_whitespace().map(|number| number.parse().ok()).collect()
    };
    // The pid may have gone to another user since, or have run a set-user-ID program.
    numbers("Groups:").filter(|_| numbers("Uid:") == Some(vec![uid; 4]))
}

/// In a user namespace, every user from outside it appears as one uid.
fn stands_for_strangers(uid: u32) -> bool {
    let overflow = fs::read_to_string("/proc/sys/kernel/overflowuid").unwrap_or_default();
    uid == overflow.trim().parse().unwrap_or(65534) && !process::sees_every_user()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_has_only_so_many_connections_and_costs_others_none() {
        let accounts = Accounts::new();
        let mut held: Vec<_> = (0..2000).filter_map(|_| accounts.seat(7)).collect();
        assert_eq!(held.len(), MAX_CONNECTIONS_PER_USER);
        assert!(accounts.seat(8).is_some());
        held.pop();
        assert!(accounts.seat(7).is_some());
    }

    #[test]
    fn the_groups_of_another_users_process_do_not_count() {
        let (pid, uid) = (std::process::id(), geteuid().as_raw());
        assert!(groups_of_process(pid, uid).is_some());
        assert_eq!(groups_of_process(pid, uid + 1), None);
    }
}
