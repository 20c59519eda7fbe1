//! Which job a cgroup belongs to.

/// Services that start other people's programs, each of which is a job of its own.
const LAUNCHERS: &[&str] = &[
    "atd",
    "containerd",
    "cron",
    "crond",
    "docker",
    "getty",
    "lsfd",
    "pbs",
    "rc-local",
    "serial-getty",
    "slurmd",
    "ssh",
    "sshd",
];

/// The kubelet cuts the container's id short, so that a link's name is no longer than this.
const MAX_LINK_NAME: usize = 255;
/// So many digits of an id tell a node's containers apart.
const SHORT_ID: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Group<'a> {
    /// With its job id.
    Slurm(&'a str),
    /// A Slurm job whose folder has its SLUID, and not its id.
    Sluid(&'a str),
    /// The systemd driver writes `_` for each `-` of the UID.
    Pod {
        uid: &'a str,
        container: Option<&'a str>,
    },
    Unit(&'a str),
}

impl<'a> Group<'a> {
    /// From the text of `/proc/PID/cgroup`, or from one path. `None` for a process on its own.
    pub fn of(text: &'a str) -> Option<Self> {
        let path = |line: &'a str| match line.starts_with('/') {
            true => line,
            false => line.splitn(3, ':').nth(2).unwrap_or_default(),
        };
        // Under cgroup v1, one hierarchy has a Slurm job, and another has slurmd's unit.
        text.lines().filter_map(|line| Self::of_path(path(line))).min()
    }

    /// From inside a pod the path is relative, so only its last parts count.
    fn of_path(path: &'a str) -> Option<Self> {
        let parts: Vec<_> = path.split('/').collect();
        // Below this a user names the folders, and could pass for another's job.
        if parts.iter().any(|part| part.starts_with("user@")) {
            return None;
        }
        slurm(&parts).or_else(|| pod(&parts)).or_else(|| unit(&parts))
    }
}

fn slurm<'a>(parts: &[&'a str]) -> Option<Group<'a>> {
    let is_root =
        |it: &&str| it.ends_with("slurmstepd.scope") || it.split('_').next() == Some("slurm");
    let mut below = parts.iter().skip(parts.iter().position(is_root)? + 1);
    let folder = *below.find(|part| !part.starts_with("uid_"))?;
    if let Some(id) = folder.strip_prefix("job_") {
        return id.parse::<u32>().is_ok().then_some(Group::Slurm(id));
    }
    let is_base32 = |c: u8| c.is_ascii_digit() || c.is_ascii_uppercase();
    let sluid = folder.strip_prefix('s').filter(|it| it.len() == 13 && it.bytes().all(is_base32));
    sluid.map(|_| Group::Sluid(folder))
}

fn pod<'a>(parts: &[&'a str]) -> Option<Group<'a>> {
    let uid = |part: &'a str| {
        let uid = match part.strip_suffix(".slice") {
            Some(slice) => slice.rsplit_once("-pod")?.1,
            None => part.strip_prefix("pod")?,
        };
        let is_uid = uid.bytes().all(|c| c.is_ascii_hexdigit() || c == b'-' || c == b'_');
        (is_uid && matches!(uid.len(), 32 | 36)).then_some(uid)
    };
    let (at, uid) = parts.iter().enumerate().find_map(|(at, part)| Some((at, uid(part)?)))?;
    let id = parts.get(at + 1).and_then(|it| it.trim_end_matches(".scope").rsplit('-').next());
    Some(Group::Pod { uid, container: id.filter(|id| id.len() == 64) })
}

fn unit<'a>(parts: &[&'a str]) -> Option<Group<'a>> {
    let unit = *parts.iter().rfind(|part| part.ends_with(".service"))?;
    let template = unit.trim_end_matches(".service").split('@').next()?;
    (!LAUNCHERS.contains(&template)).then_some(Group::Unit(unit))
}

/// `NAMESPACE/NAME`, if `file` is the kubelet's link for that container's log.
pub fn pod_name(file: &str, container: &str) -> Option<String> {
    let (names, id) = file.strip_suffix(".log")?.rsplit_once('-')?;
    let is_cut = file.len() == MAX_LINK_NAME && id.len() >= SHORT_ID && container.starts_with(id);
    (id == container || is_cut).then_some(())?;
    let mut names = names.split('_');
    let (pod, namespace) = (names.next()?, names.next()?);
    Some(format!("{namespace}/{pod}"))
}

/// The job's id in the title of a slurmstepd, such as `slurmstepd: [4711.0]`.
pub fn slurm_id(title: &str) -> Option<u32> {
    title.strip_prefix("slurmstepd: [")?.split_once('.')?.0.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::{Group::*, *};

    #[test]
    fn each_schedulers_folders_name_its_job() {
        let (id, uid) = ("ab".repeat(32), "0f3e6a7c-1b2d-4c5e-8f90-a1b2c3d4e5f6");
        let escaped = uid.replace('-', "_");
        let container = Some(&*id);
        for (text, group) in [
            ("0::/system.slice/n1_slurmstepd.scope/job_2/step_0/user/task_0", Some(Slurm("2"))),
            ("/system.slice/slurmstepd.scope/s5K1KKYAYG5D00/step_0", Some(Sluid("s5K1KKYAYG5D00"))),
            (
                "1:name=systemd:/system.slice/a.service\n4:cpuset:/slurm/uid_7/job_31/step_0",
                Some(Slurm("31")),
            ),
            (
                &format!(
                    "0::/../../kubepods-burstable-pod{escaped}.slice/cri-containerd-{id}.scope"
                ),
                Some(Pod { uid: &escaped, container }),
            ),
            (&format!("0::/kubepods/burstable/pod{uid}/{id}"), Some(Pod { uid, container })),
            ("0::/system.slice/beegfs-meta.service", Some(Unit("beegfs-meta.service"))),
            ("0::/system.slice/system-sshd.slice/sshd@3-a:22.service", None),
            ("0::/system.slice/slurmstepd.scope/system", None),
            ("0::/user.slice/user-7.slice/session-3.scope", None),
            ("0::/user.slice/user-7.slice/user@7.service/slurmstepd.scope/job_2", None),
            ("0::/", None),
        ] {
            assert_eq!(Group::of(text), group, "{text}");
        }
    }

    #[test]
    fn names_come_from_the_kubelets_links_and_slurmstepds_title() {
        assert_eq!(pod_name("train-0_ml_main-abc.log", "abc").unwrap(), "ml/train-0");
        assert_eq!(pod_name("train-0_ml_main-abc.log", "abd"), None);
        assert_eq!(slurm_id("slurmstepd: [4711.batch]"), Some(4711));
    }

    #[test]
    fn a_long_name_is_found_while_its_link_has_enough_of_the_id() {
        let id = "0123456789abcdef".repeat(4);
        for (length, is_found) in [(178, true), (179, true), (230, true), (231, false)] {
            let pod = "p".repeat(length);
            let link = format!("{:.251}.log", format!("{pod}_ml_main-{id}"));
            assert_eq!(pod_name(&link, &id), is_found.then(|| format!("ml/{pod}")), "{length}");
            assert_eq!(pod_name(&link, &"f".repeat(64)), None);
        }
        assert_eq!(pod_name("train-0_ml_main-0123456789abcdef.log", &id), None);
    }
}
