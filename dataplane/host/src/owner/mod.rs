//! From a thread to its process and its job. Nothing here reads a job's memory, environment or arguments.
//!
//! A pod's name comes from the links in `/var/log/containers`. It is lost if the names of the pod,
//! its namespace and its container have over 236 characters together. A Slurm cgroup that is named
//! by a SLUID gets its job id from slurmstepd's title.

pub mod cgroup;

use std::{fs, io, os::unix::fs::MetadataExt, path::PathBuf};

use self::cgroup::Group;
use crate::sysfs::names_in;

/// How far above a task its slurmstepd is looked for.
const MAX_ANCESTORS: usize = 32;
const CAP_IPC_LOCK: u64 = 1 << 14;
/// The inode that the kernel gives its first PID namespace.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// The root below which `proc`, `sys/fs/cgroup` and `var/log/containers` are read.
#[derive(Clone)]
pub struct Processes(pub PathBuf);

impl Default for Processes {
    fn default() -> Self {
        Self("/".into())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Process {
    pub pid: u32,
    /// With the pid, it names one process. It counts clock ticks since the node started.
    pub start_ticks: u64,
    pub command: String,
    pub uid: u32,
    /// Such as `slurm:4711`, or `pid:N` for a process on its own.
    pub job: String,
    /// Its container, if `job` is a pod whose name is not known yet.
    pub unnamed_container: Option<String>,
    /// `None` if it has no limit, or is exempt.
    pub memlock_limit: Option<u64>,
}

/// What `/proc/PID/stat` says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stat {
    pub command: String,
    pub parent: u32,
    pub start_ticks: u64,
    /// By a signal, and not by a debugger.
    pub is_stopped: bool,
    pub has_exited: bool,
}

impl Stat {
    pub fn parse(text: &str) -> Option<Self> {
        // The name may hold anything, brackets included.
        let (command, rest) = text.split_once('(')?.1.rsplit_once(')')?;
        let fields: Vec<_> = rest.split_whitespace().collect();
        let field = |number: usize| fields.get(number - 3).copied();
        Some(Self {
            command: command.into(),
            parent: field(4)?.parse().ok()?,
            start_ticks: field(22)?.parse().ok()?,
            is_stopped: field(3)? == "T",
            // The first thread of a live process is a zombie too, once it has ended.
            has_exited: matches!(field(3)?, "Z" | "X") && matches!(field(20)?, "0" | "1"),
        })
    }
}

impl Processes {
    /// `None` if it has gone. An error, such as running out of descriptors, says nothing about it.
    pub fn stat(&self, pid: u32) -> io::Result<Option<Stat>> {
        match self.read(pid, "stat") {
            Ok(text) => Ok(Stat::parse(&text).filter(|stat| !stat.has_exited)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) if error.raw_os_error() == Some(nix::libc::ESRCH) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Whether cgroup v2's freezer holds it, which its state does not show.
    pub fn is_frozen(&self, pid: u32) -> bool {
        let groups = self.read(pid, "cgroup").unwrap_or_default();
        let Some(path) = groups.lines().find_map(|line| line.strip_prefix("0::/")) else {
            return false;
        };
        let events = self.0.join("sys/fs/cgroup").join(path).join("cgroup.events");
        fs::read_to_string(events).is_ok_and(|text| word_after(&text, "frozen") == Some("1"))
    }

    /// The process that a thread belongs to.
    pub fn of_thread(&self, thread: u32) -> Option<Process> {
        let status = self.read(thread, "status").ok()?;
        let pid = word_after(&status, "Tgid:")?.parse().ok()?;
        let Stat { command, start_ticks, .. } = self.stat(pid).ok()??;
        let held = word_after(&status, "CapEff:").and_then(|it| u64::from_str_radix(it, 16).ok());
        let is_exempt = held.is_some_and(|held| held & CAP_IPC_LOCK != 0)
            && self.read(pid, "uid_map").ok().is_none_or(|map| map.contains("4294967295"));
        let limits = self.read(pid, "limits").unwrap_or_default();
        let limit = word_after(&limits, "Max locked memory").and_then(|it| it.parse().ok());
        let cgroup = self.read(thread, "cgroup").ok()?;
        Some(Process {
            start_ticks,
            command,
            uid: word_after(&status, "Uid:")?.parse().ok()?,
            memlock_limit: limit.filter(|_| !is_exempt),
            ..self.in_cgroup(pid, &cgroup)
        })
    }

    /// What a cgroup alone says of a process, which may have gone.
    pub fn in_cgroup(&self, pid: u32, cgroup: &str) -> Process {
        let job = self.job(pid, cgroup);
        let unnamed_container = match Group::of(cgroup) {
            Some(Group::Pod { container, .. }) if !job.contains('/') => container.map(Into::into),
            _ => None,
        };
        Process { pid, job, unnamed_container, ..Process::default() }
    }

    /// The name of the job of a process with this cgroup. The process may have gone.
    pub fn job(&self, pid: u32, cgroup: &str) -> String {
        match Group::of(cgroup) {
            Some(Group::Slurm(id)) => format!("slurm:{id}"),
            Some(Group::Sluid(sluid)) => match self.slurm_id(pid) {
                Some(id) => format!("slurm:{id}"),
                None => format!("slurm:{sluid}"),
            },
            Some(Group::Pod { uid, container }) => {
                let name = container.and_then(|container| self.pod_name(container));
                format!("pod:{}", name.unwrap_or_else(|| uid.replace('_', "-")))
            }
            Some(Group::Unit(unit)) => format!("unit:{unit}"),
            None => format!("pid:{pid}"),
        }
    }

    /// Any one process of the job with this name. It reads a file of every process.
    pub fn find(&self, job: &str) -> Option<Process> {
        let names = names_in(&self.0.join("proc")).ok()?;
        let mut pids = names.iter().filter_map(|name| name.parse().ok());
        let mut others = std::collections::HashSet::new();
        let is_its = |pid: &u32| {
            let Ok(cgroup) = self.read(*pid, "cgroup") else { return false };
            others.insert(cgroup.clone()) && self.job(*pid, &cgroup) == job
        };
        self.of_thread(pids.find(is_its)?)
    }

    /// Whether this process can see every other, and has the same ids for them as the kernel.
    pub fn sees_host(&self) -> bool {
        let namespace = fs::metadata(self.0.join("proc/self/ns/pid"));
        namespace.ok().is_none_or(|it| it.ino() == HOST_PID_NAMESPACE)
    }

    /// It differs after each start of the node.
    pub fn boot_id(&self) -> String {
        let id = fs::read_to_string(self.0.join("proc/sys/kernel/random/boot_id"));
        id.unwrap_or_default().trim().into()
    }

    /// The name of a user in `/etc/passwd`, or in a directory. It can wait for a server.
    pub fn user_name(uid: u32) -> Option<String> {
        Some(nix::unistd::User::from_uid(uid.into()).ok()??.name)
    }

    /// The kubelet makes the link that has it just after the container has started.
    pub fn pod_name(&self, container: &str) -> Option<String> {
        let files = names_in(&self.0.join("var/log/containers")).ok()?;
        files.iter().find_map(|file| cgroup::pod_name(file, container))
    }

    fn slurm_id(&self, mut pid: u32) -> Option<u32> {
        for _ in 0..MAX_ANCESTORS {
            let stat = self.stat(pid).ok()??;
            let is_roots =
                || word_after(&self.read(pid, "status").ok()?, "Uid:").map(|it| it == "0");
            if stat.command == "slurmstepd" && is_roots() == Some(true) {
                return cgroup::slurm_id(&self.read(pid, "cmdline").ok()?);
            }
            pid = stat.parent;
        }
        None
    }

    fn read(&self, pid: u32, file: &str) -> io::Result<String> {
        let bytes = fs::read(self.0.join(format!("proc/{pid}/{file}")))?;
        Ok(String::from_utf8_lossy(&bytes).into())
    }
}

fn word_after<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_leads_to_its_process_and_a_sluid_to_its_job_id() {
        let root = tempfile::tempdir().unwrap();
        let add = |thread: u32, pid: u32, parent: u32, name: &str, uid: u32| {
            let folder = root.path().join(format!("proc/{thread}"));
            fs::create_dir_all(&folder).unwrap();
            for (file, text) in [
                ("stat", format!("{thread} ({name}) S {parent} {}2 0 900", "0 ".repeat(15))),
                ("status", format!("Tgid:\t{pid}\nUid:\t{uid}\t0\nCapEff:\t0000\n")),
                ("cgroup", "0::/system.slice/slurmstepd.scope/s5K1KKYAYG5D00/step_0\n".into()),
                ("limits", "Max locked memory   65536   unlimited   bytes\n".into()),
                ("cmdline", format!("slurmstepd: [{pid}.0]\0")),
            ] {
                fs::write(folder.join(file), text).unwrap();
            }
        };
        add(4711, 4711, 1, "slurmstepd", 0);
        // A user's program can take any name and title.
        add(20, 20, 4711, "slurmstepd", 7);
        add(30, 30, 20, "a) T 1 (b", 7);
        add(31, 30, 20, "proxy", 7);
        let processes = Processes(root.path().into());
        let expected = Process {
            pid: 30,
            start_ticks: 900,
            command: "a) T 1 (b".into(),
            uid: 7,
            job: "slurm:4711".into(),
            unnamed_container: None,
            memlock_limit: Some(65_536),
        };
        assert_eq!(processes.of_thread(31), Some(expected));
        assert_eq!((processes.of_thread(32), processes.stat(32).unwrap()), (None, None));
        assert!(processes.find("slurm:4711").is_some() && processes.find("slurm:20").is_none());
    }
}
