//! The ids of diagnoses. Users script against them, so none may be renamed.

use weft_proto::v1::Diagnosis;

macro_rules! ids {
    ($($(#[doc = $doc:literal])+ $variant:ident = $name:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Id {
            $($(#[doc = $doc])+ $variant,)+
        }

        impl Id {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }

            /// Its entry in the reference.
            pub const fn meaning(self) -> &'static str {
                match self {
                    $(Self::$variant => concat!($($doc),+),)+
                }
            }
        }
    };
}

ids! {
    /// The network is clear. A job that is idle or computing is healthy.
    Healthy = "healthy",
    /// The evidence does not decide.
    Unknown = "unknown",

    /// The peer's host answers, and nothing listens on that port.
    PeerNotListening = "peer.not_listening",
    /// The program at the other end refused the request.
    PeerRejected = "peer.rejected",
    /// The other end's process or queue pair has gone, and its host is well.
    PeerExited = "peer.exited",
    /// The other end is there and receives nothing, as when it is stopped or stuck.
    PeerNotReceiving = "peer.not_receiving",
    /// The peer's host answers on no network.
    PeerUnreachable = "peer.unreachable",
    /// Two nodes have no cluster key in common.
    PeerWrongKey = "peer.wrong_key",
    /// Several running nodes have one name.
    PeerNameShared = "peer.name_shared",
    /// The two ends do not speak the same protocol.
    PeerProtocol = "peer.protocol",

    /// A port has lost its link, or keeps losing it.
    LinkDown = "link.down",
    /// An address or a GID that was in use has gone away.
    AddressChanged = "address.changed",
    /// There is no route to an address, or ARP for it gets no answer or the wrong one.
    AddressUnresolved = "address.unresolved",

    /// Small packets pass and large ones do not, or the two ends' MTUs differ.
    PathMtu = "path.mtu",
    /// The host answers on that interface, and RoCE does not.
    PathRoceBlocked = "path.roce_blocked",
    /// A port, a pair of nodes or a rail loses packets.
    PathLoss = "path.loss",
    /// A port, a pair of nodes or a rail is much slower than others like it.
    PathSlow = "path.slow",

    /// Ports in one subnet answer ARP for each other.
    HostArpFlux = "host.arp_flux",
    /// A node lacked a resource, such as locked memory or a file descriptor, or its device failed a call.
    HostError = "host.error",
    /// No RDMA device of a node leads to the address, or it lacks one of `mesh.interfaces`.
    DeviceMissing = "device.missing",
    /// An RDMA device was removed, or failed.
    DeviceRemoved = "device.removed",
    /// A node's weftd crashed or was killed, or its host went down.
    DaemonCrashed = "daemon.crashed",

    /// The nodes fall into groups that cannot reach each other.
    FabricSplit = "fabric.split",
    /// InfiniBand's subnet administrator does not answer, so no new path can be found.
    SaUnreachable = "sa.unreachable",

    /// The job could not register memory, because of its own limit on locked memory.
    JobMemlock = "job.memlock",
    /// The job chose a GID that does not lead to its peer.
    JobWrongGid = "job.wrong_gid",
    /// The job has opened no RDMA device.
    JobNoRdma = "job.no_rdma",
    /// The kernel does not list the job's queue pairs, so weft cannot tell how it fares.
    JobNotVisible = "job.not_visible",
}

impl Id {
    /// `None` for an id of a later release.
    pub fn of(diagnosis: &Diagnosis) -> Option<Self> {
        Self::ALL.iter().copied().find(|id| id.name() == diagnosis.id)
    }

    /// Whether the diagnosis has this id.
    pub fn is(self, diagnosis: &Diagnosis) -> bool {
        self.name() == diagnosis.id
    }
}
