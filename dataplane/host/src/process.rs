//! This process's limits and usage, and what `/proc` says of other processes.

use std::{fs, io, os::unix::fs::MetadataExt, path::Path, time::Duration};

use nix::sys::{
    resource::{RLIM_INFINITY, Resource, UsageWho, getrlimit, getrusage},
    statvfs::statvfs,
    time::TimeValLike,
};

/// The soft limit, or `None` if unlimited.
pub fn limit(resource: Resource) -> Option<u64> {
    getrlimit(resource).ok().map(|(soft, _)| soft).filter(|&soft| soft != RLIM_INFINITY)
}

/// User and system time, of all threads.
pub fn cpu_time() -> Option<Duration> {
    let usage = getrusage(UsageWho::RUSAGE_SELF).ok()?;
    let micros = (usage.user_time() + usage.system_time()).num_microseconds();
    micros.try_into().ok().map(Duration::from_micros)
}

pub fn open_files() -> Option<u64> {
    const FOLDER: &str = "/proc/self/fd";
    // Since Linux 6.2 the folder's size is the count, which saves listing thousands of sockets.
    match fs::metadata(FOLDER).ok()?.len() {
        0 => Some(fs::read_dir(FOLDER).ok()?.count() as u64),
        count => Some(count),
    }
}

/// The free bytes that a non-root user may write on the disk of `folder`.
pub fn free_bytes(folder: &Path) -> io::Result<u64> {
    let disk = statvfs(folder)?;
    Ok(disk.blocks_available().saturating_mul(disk.fragment_size()))
}

/// False in a user namespace that maps only some uids.
pub fn sees_every_user() -> bool {
    let maps_all = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    fs::read_to_string("/proc/self/uid_map").ok().is_none_or(maps_all)
}

/// The text of `/proc/self/status`.
pub struct Status(String);

impl Status {
    pub fn read() -> Self {
        Self(fs::read_to_string("/proc/self/status").unwrap_or_default())
    }

    /// That of the daemon of this container: a process of this program and cgroup, which was started
    /// from outside. With the host's process ids, it is not process 1.
    pub fn of_first_instance() -> Option<Self> {
        let file = |pid: &str, name: &str| fs::read_to_string(format!("/proc/{pid}/{name}")).ok();
        let (own, cgroup) = (std::process::id(), file("self", "cgroup")?);
        let pids = fs::read_dir("/proc").ok()?.flatten();
        let pids = pids.filter_map(|it| it.file_name().into_string().ok());
        let is_here = |pid: &str| file(pid, "cgroup").is_some_and(|it| it == cgroup);
        let name = file("self", "comm");
        pids.filter(|pid| pid.parse().is_ok_and(|pid: u32| pid != own))
            .filter(|pid| file(pid, "comm") == name && is_here(pid))
            .filter_map(|pid| file(&pid, "status").map(Self))
            .find(|it| !it.field("PPid").is_some_and(is_here))
    }

    pub fn number(&self, field: &str) -> Option<u64> {
        self.field(field)?.parse().ok()
    }

    pub fn bytes(&self, field: &str) -> Option<u64> {
        self.number(field)?.checked_mul(1024)
    }

    /// CAP_IPC_LOCK lifts the limit on locked memory, but only in the initial user namespace.
    pub fn may_lock_any_memory(&self) -> bool {
        const CAP_IPC_LOCK: u64 = 1 << 14;
        let held = self.field("CapEff").and_then(|mask| u64::from_str_radix(mask, 16).ok());
        held.is_some_and(|held| held & CAP_IPC_LOCK != 0) && sees_every_user()
    }

    fn field(&self, name: &str) -> Option<&str> {
        let rest = self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
        rest.split_whitespace().next()
    }
}

/// A process's supplementary groups, which a scheduler or a container runtime may have set.
pub fn groups(pid: u32, uid: u32) -> Option<Vec<u32>> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let numbers = |field: &str| -> Option<Vec<u32>> {
        let line = status.lines().find_map(|line| line.strip_prefix(field))?;
        line.split_whitespace().map(|number| number.parse().ok()).collect()
    };
    // The pid may have been reused by another user, or have run a set-user-ID program.
    numbers("Groups:").filter(|_| numbers("Uid:") == Some(vec![uid; 4]))
}

/// Whether `uid` is the one that this user namespace shows for every unmapped user.
pub fn is_overflow_uid(uid: u32) -> bool {
    let overflow = fs::read_to_string("/proc/sys/kernel/overflowuid").unwrap_or_default();
    uid == overflow.trim().parse().unwrap_or(65534) && !sees_every_user()
}

/// The name of a process's program.
pub fn command(pid: u32, uid: u32) -> Option<String> {
    // The pid may have been reused by another user.
    fs::metadata(format!("/proc/{pid}")).ok().filter(|folder| folder.uid() == uid)?;
    let name = fs::read(format!("/proc/{pid}/comm")).ok()?;
    Some(String::from_utf8_lossy(name.strip_suffix(b"\n")?).into())
}

/// How long ago the node started.
pub fn uptime() -> Option<Duration> {
    let text = fs::read_to_string("/proc/uptime").ok()?;
    Some(Duration::from_secs(text.split_once('.')?.0.parse().ok()?))
}

/// It is new at each start of the kernel.
pub fn boot_id() -> Option<String> {
    Some(fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_groups_of_another_users_process_do_not_count() {
        let (pid, uid) = (std::process::id(), nix::unistd::geteuid().as_raw());
        assert!(groups(pid, uid).is_some());
        assert_eq!(groups(pid, uid + 1), None);
    }
}
