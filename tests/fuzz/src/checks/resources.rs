//! RDMA netlink's objects, and the files that lead from a thread to its job.

use weft_host::{
    netlink::{
        Attributes, attribute,
        resources::{CmId, Context, CounterSet, Counts, Domain, QueuePair, Region, Resource},
    },
    owner::{
        Stat,
        cgroup::{self, Group},
    },
};

/// An entry and one attribute in it.
const LEAST_BYTES: usize = 8;

fn count<T: Resource + PartialEq + std::fmt::Debug>(input: &[u8]) -> usize {
    let all = T::parse(Attributes(input));
    assert!(all.len() <= input.len() / LEAST_BYTES, "{all:?}");
    // What a newer kernel adds changes nothing.
    let newer = [&attribute(999, [1, 2, 3]), input].concat();
    assert_eq!(T::parse(Attributes(&newer)), all);
    all.len()
}

fn objects(input: &[u8]) -> usize {
    let kinds = [
        count::<Counts>,
        count::<QueuePair>,
        count::<CmId>,
        count::<Context>,
        count::<Domain>,
        count::<Region>,
        count::<CounterSet>,
    ];
    kinds.iter().map(|count| count(input)).sum()
}

pub(super) fn check(input: &[u8]) {
    objects(input);
    let text = String::from_utf8_lossy(input);
    if let Some(
        Group::Slurm(name) | Group::Sluid(name) | Group::Pod { uid: name, .. } | Group::Unit(name),
    ) = Group::of(&text)
    {
        assert!(!name.is_empty() && !name.contains(['/', '\n']), "{name:?}");
    }
    assert!(Stat::parse(&text).is_none_or(|stat| text.contains(&stat.command)));
    assert!(cgroup::slurm_id(&text).is_none() || text.starts_with("slurmstepd"));
    assert!(cgroup::pod_name(&text, "ab").is_none_or(|name| name.len() < text.len()));
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let number = |kind, value: u32| attribute(kind, value.to_ne_bytes());
    let table = |kind, entry: &[Vec<u8>]| attribute(kind, attribute(kind + 1, entry.concat()));
    let named =
        |kind, name: &[u8]| table(kind, &[attribute(kind + 2, name), attribute(kind + 3, [1; 8])]);
    let address =
        |kind, family: u16| attribute(kind, [&family.to_ne_bytes()[..], &[7; 126]].concat());
    let (owner, state) = (number(28, 4711), attribute(27, [3]));
    let mut seeds = vec![
        [number(1, 0), attribute(2, *b"rxe0\0"), named(15, b"qp\0")].concat(),
        table(
            19,
            &[number(21, 17), number(24, 9), attribute(26, [2]), state.clone(), owner.clone()],
        ),
        table(30, &[state, address(33, 2), address(34, 10), attribute(29, *b"nvme_rdma\0")]),
        table(40, &[attribute(45, [1; 8]), owner.clone()]),
        table(46, &[number(60, 1), number(64, 2)]),
        table(77, &[number(79, 4), table(19, &[number(21, 17)]), named(80, b"packet_seq_err\0")]),
        table(86, &[number(64, 2), owner]),
    ];
    assert!(seeds.iter().all(|seed| objects(seed) == 1));
    seeds.extend(
        [
            "0::/system.slice/slurmstepd.scope/job_2/step_0\n3:cpuset:/slurm/uid_7/job_2\n",
            "0::/system.slice/slurmstepd.scope/s5K1KKYAYG5D00/step_0",
            "0::/kubepods/pod0f3e6a7c-1b2d-4c5e-8f90-a1b2c3d4e5f6/crio-ab.scope/a.service",
            "7 (a) b) S 1 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 1 0 900 0",
            "slurmstepd: [4711.0]",
            "train-0_ml_main-ab.log",
        ]
        .map(Vec::from),
    );
    seeds
}
