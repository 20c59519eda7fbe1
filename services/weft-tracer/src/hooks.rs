//! The kernel functions that are watched, and what is copied from their arguments.

use crate::{
    btf::{Btf, Location},
    record::{Bytes, CGROUP_DEPTH, Kind, Number},
};

pub(crate) struct Hook {
    pub(crate) function: &'static str,
    pub(crate) module: &'static str,
    pub(crate) purpose: &'static str,
    pub(crate) kind: Kind,
    pub(crate) when: When,
    /// Only vendors' drivers have it, so its absence hides nothing.
    pub(crate) optional: bool,
    /// The path from the first argument to the owner's `task_struct`, unless the caller is the owner.
    owner: Option<&'static str>,
    reads: &'static [&'static [Read]],
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum When {
    Called,
    /// Called with a second argument that is not null.
    CalledWithSecond,
    Returned,
    /// It returned an error in place of a pointer.
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Field {
    Number(Number),
    Bytes(Bytes),
}

struct Read {
    field: Field,
    argument: u8,
    path: &'static str,
    /// Its offset and size, for a module without BTF. Only fields near the start of a structure
    /// have one, where the layout is the same from Linux 5.14 on.
    usual: Option<(u32, u32)>,
}

const fn number(field: Number, argument: u8, path: &'static str) -> Read {
    Read { field: Field::Number(field), argument, path, usual: None }
}

const fn bytes(field: Bytes, argument: u8, path: &'static str) -> Read {
    Read { field: Field::Bytes(field), argument, path, usual: None }
}

impl Read {
    const fn usually(self, offset: u32, size: u32) -> Self {
        Self { usual: Some((offset, size)), ..self }
    }
}

const QP: &[Read] =
    &[bytes(Bytes::Device, 0, "ib_qp.device.name"), number(Number::QpNumber, 0, "ib_qp.qp_num")];

const QP_CHANGE: &[Read] = &[
    number(Number::QpType, 0, "ib_qp.qp_type"),
    number(Number::Port, 0, "ib_qp.port"),
    bytes(Bytes::LocalGid, 0, "ib_qp.av_sgid_attr.gid"),
    number(Number::State, 1, "ib_qp_attr.qp_state").usually(0, 4),
    number(Number::Mtu, 1, "ib_qp_attr.path_mtu").usually(8, 4),
    number(Number::RqPsn, 1, "ib_qp_attr.rq_psn").usually(20, 4),
    number(Number::SqPsn, 1, "ib_qp_attr.sq_psn").usually(24, 4),
    number(Number::PeerQpNumber, 1, "ib_qp_attr.dest_qp_num").usually(28, 4),
    bytes(Bytes::PeerGid, 1, "ib_qp_attr.ah_attr.grh.dgid").usually(72, 16),
    number(Number::GidIndex, 1, "ib_qp_attr.ah_attr.grh.sgid_index").usually(92, 1),
    number(Number::TrafficClass, 1, "ib_qp_attr.ah_attr.grh.traffic_class").usually(94, 1),
    number(Number::ServiceLevel, 1, "ib_qp_attr.ah_attr.sl").usually(96, 1),
    number(Number::PathFlags, 1, "ib_qp_attr.ah_attr.ah_flags").usually(104, 1),
    number(Number::PathType, 1, "ib_qp_attr.ah_attr.type").usually(108, 4),
    number(Number::PeerLid, 1, "ib_qp_attr.ah_attr.ib.dlid").usually(112, 2),
    number(Number::Timeout, 1, "ib_qp_attr.timeout"),
    number(Number::RetryCount, 1, "ib_qp_attr.retry_cnt"),
    number(Number::RnrRetryCount, 1, "ib_qp_attr.rnr_retry"),
];

const QP_EVENT: &[Read] = &[
    bytes(Bytes::Device, 0, "ib_event.device.name"),
    number(Number::QpNumber, 0, "ib_event.element.qp.qp_num"),
    number(Number::Event, 0, "ib_event.event").usually(16, 4),
];

/// A `rdma_cm_id` is the first member of its `rdma_id_private`, so a pointer to one points to both.
const CM_ID: &[Read] = &[
    bytes(Bytes::Device, 0, "rdma_cm_id.device.name"),
    number(Number::Port, 0, "rdma_cm_id.port_num"),
    bytes(Bytes::LocalAddress, 0, "rdma_cm_id.route.addr.src_addr").usually(32, 128),
    bytes(Bytes::PeerAddress, 0, "rdma_cm_id.route.addr.dst_addr").usually(160, 128),
    bytes(Bytes::KernelOwner, 0, "rdma_id_private.res.kern_name"),
];
const CM_QP: &[Read] = &[number(Number::QpNumber, 0, "rdma_id_private.qp_num")];
const CM_NEW_QP: &[Read] = &[number(Number::QpNumber, 1, "rdma_conn_param.qp_num")];
const CM_EVENT: &[Read] = &[
    number(Number::Event, 1, "rdma_cm_event.event").usually(0, 4),
    number(Number::CmStatus, 1, "rdma_cm_event.status").usually(4, 4),
];

/// From the owner's `task_struct`.
const PROCESS: &[(Field, &str)] = &[
    (Field::Number(Number::Pid), "tgid"),
    (Field::Number(Number::Tid), "pid"),
    (Field::Number(Number::LeaderPid), "group_leader.pid"),
    (Field::Bytes(Bytes::Name), "group_leader.comm"),
    (Field::Number(Number::StartTime), "group_leader.start_boottime"),
    (Field::Number(Number::Uid), "real_cred.uid"),
    (Field::Number(Number::Capabilities), "real_cred.cap_effective"),
    (Field::Number(Number::UserNamespaceLevel), "real_cred.user_ns.level"),
    // RLIMIT_MEMLOCK.
    (Field::Number(Number::MemlockLimit), "signal.rlim.8.rlim_cur"),
    (Field::Number(Number::SignalFlags), "signal.flags"),
    (Field::Number(Number::ExitStatus), "signal.group_exit_code"),
    (Field::Number(Number::PinnedPages), "mm.pinned_vm"),
];

const QP_MODIFIED: Hook = Hook {
    function: "ib_modify_qp_with_udata",
    module: "ib_core",
    purpose: "changes to queue pairs",
    kind: Kind::QpModified,
    when: When::Returned,
    optional: false,
    owner: Some("ib_qp.res.task"),
    reads: &[QP, QP_CHANGE],
};

const REGISTRATION: Hook = Hook {
    function: "ib_umem_get",
    module: "ib_uverbs",
    purpose: "failed registrations",
    kind: Kind::RegistrationFailed,
    when: When::Failed,
    optional: false,
    owner: None,
    reads: &[&[bytes(Bytes::Device, 0, "ib_device.name")]],
};

const fn cm(function: &'static str, kind: Kind, when: When, reads: &'static [&[Read]]) -> Hook {
    let (module, purpose, owner) = ("rdma_cm", "rdma_cm's steps", Some("rdma_id_private.res.task"));
    Hook { function, module, purpose, kind, when, optional: false, owner, reads }
}

/// These are kprobes. An attached tracepoint or fentry program would keep its module from unloading.
pub(crate) const HOOKS: &[Hook] = &[
    QP_MODIFIED,
    // The kernel's own queue pairs come without the second argument.
    Hook {
        function: "ib_destroy_qp_user",
        purpose: "the ends of queue pairs",
        kind: Kind::QpDestroyed,
        when: When::CalledWithSecond,
        reads: &[QP],
        ..QP_MODIFIED
    },
    Hook {
        function: "ib_uverbs_qp_event_handler",
        module: "ib_uverbs",
        purpose: "errors on queue pairs",
        kind: Kind::QpEvent,
        when: When::Called,
        optional: false,
        owner: Some("ib_event.element.qp.res.task"),
        reads: &[QP_EVENT],
    },
    REGISTRATION,
    // With GPUDirect's peer memory, mlx5 calls this instead.
    Hook { function: "ib_umem_get_peer", optional: true, ..REGISTRATION },
    cm("cma_cm_event_handler", Kind::CmEvent, When::Called, &[CM_ID, CM_QP, CM_EVENT]),
    cm("rdma_connect_locked", Kind::CmConnect, When::Called, &[CM_ID, CM_NEW_QP]),
    // A client calls this too, without parameters, to finish its handshake.
    cm("rdma_accept", Kind::CmAccept, When::CalledWithSecond, &[CM_ID, CM_NEW_QP]),
    cm("rdma_reject", Kind::CmReject, When::Called, &[CM_ID]),
    cm("rdma_disconnect", Kind::CmDisconnect, When::Called, &[CM_ID, CM_QP]),
];

/// Where a copy starts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Source {
    Argument(u8),
    Owner,
}

pub(crate) enum Owner {
    Caller,
    /// The pointer at this location from the first argument.
    At(Location),
    Unknown,
}

/// A hook's fields, located in the running kernel.
pub(crate) struct Plan {
    pub(crate) owner: Owner,
    pub(crate) copies: Vec<(Field, Source, Location)>,
    /// The fields that could not be located, with their paths.
    pub(crate) unread: Vec<(Field, String)>,
}

impl Hook {
    /// `module` is `None` for a module without BTF. The kernel's description of the same structures
    /// is no substitute, since a vendor's modules have their own.
    pub(crate) fn plan(&self, kernel: &Btf<'_>, module: Option<&Btf<'_>>) -> Plan {
        let owner = match module.and_then(|btf| btf.locate(self.owner?)) {
            Some(location) => Owner::At(location),
            // These run in an interrupt or a kernel thread.
            None if matches!(self.kind, Kind::QpEvent | Kind::CmEvent) => Owner::Unknown,
            None => Owner::Caller,
        };
        let mut plan = Plan { owner, copies: Vec::new(), unread: Vec::new() };
        for read in self.reads.iter().copied().flatten() {
            let usual =
                read.usual.map(|(offset, size)| Location { offset, size, ..Location::default() });
            let location = module.map_or(usual, |btf| btf.locate(read.path));
            plan.add(read.field, Source::Argument(read.argument), read.path, location);
        }
        if matches!(plan.owner, Owner::Unknown) {
            plan.unread.push((Field::Number(Number::Pid), self.owner.unwrap_or_default().into()));
            return plan;
        }
        let cgroup = (0..CGROUP_DEPTH).map(|level| {
            let parents = "parent|__parent.".repeat(level.into());
            (Field::Bytes(Bytes::Cgroup(level)), format!("cgroups.dfl_cgrp.kn.{parents}name"))
        });
        for (field, path) in PROCESS.iter().map(|&(field, path)| (field, path.into())).chain(cgroup)
        {
            let path = format!("task_struct.{path}");
            plan.add(field, Source::Owner, &path, kernel.locate(&path));
        }
        plan
    }
}

impl Plan {
    fn add(&mut self, field: Field, source: Source, path: &str, location: Option<Location>) {
        match location.filter(|it| matches!(field, Field::Bytes(_)) || it.size <= 8) {
            Some(location) => self.copies.push((field, source, location)),
            None => self.unread.push((field, path.into())),
        }
    }
}
