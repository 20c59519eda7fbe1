//! The users of this node, and their groups.

use std::ffi::CString;

use nix::unistd::{Uid, User, geteuid, getgrouplist};
use weft_host::process;

use crate::lookups::Lookups;

/// The most threads that one hung lookup source can block.
///
/// Limit (Threads and lookups): Concurrent lookups of a user's groups.
/// Past it: Further lookups wait.
const MAX_LOOKUPS: usize = 4;

/// A user, as they were when they connected.
pub struct LocalUser {
    pub uid: u32,
    pub pid: Option<u32>,
    pub(super) name: Option<String>,
    pub(super) groups: Vec<u32>,
    /// Root, or the daemon's own user.
    pub(super) is_privileged: bool,
}

pub(super) struct Accounts {
    /// Separate from `directory`, so that root can connect while a directory server hangs.
    pub(super) kernel: Lookups,
    directory: Lookups,
    own_uid: Option<u32>,
}

impl Accounts {
    pub(super) fn new() -> Self {
        let own_uid = Some(geteuid().as_raw()).filter(|&uid| !process::is_overflow_uid(uid));
        Self { kernel: Lookups::new(MAX_LOOKUPS), directory: Lookups::new(MAX_LOOKUPS), own_uid }
    }

    /// The user with these peer credentials.
    pub(super) fn user(&self, uid: u32, gid: Option<u32>, pid: Option<u32>) -> LocalUser {
        let is_privileged = uid == 0 || Some(uid) == self.own_uid;
        LocalUser { uid, pid, name: None, groups: gid.into_iter().collect(), is_privileged }
    }

    /// Adds the user's name and other groups.
    pub(super) async fn look_up(&self, user: &mut LocalUser) {
        let LocalUser { uid, pid, is_privileged: false, .. } = *user else { return };
        let (of_process, account) = tokio::join!(
            self.kernel.run(move || process::groups(pid?, uid)),
            self.directory.run(move || name_and_groups(uid)),
        );
        user.groups.extend(of_process.flatten().unwrap_or_default());
        if let Some((name, groups)) = account.flatten() {
            user.name = Some(name);
            user.groups.extend(groups);
        }
    }
}

fn name_and_groups(uid: u32) -> Option<(String, Vec<u32>)> {
    let user = User::from_uid(Uid::from_raw(uid)).ok()??;
    let groups = getgrouplist(&CString::new(user.name.as_str()).ok()?, user.gid).ok()?;
    Some((user.name, groups.iter().map(|gid| gid.as_raw()).collect()))
}
