//! What the doctor can find.

use weft_base::findings;

findings! {
    pub(super) enum Kind {
        /// The node has no RDMA device, so weft uses sockets.
        NoDevice = "device.none", Info, "if it has an adapter, load its driver; on Ethernet, `rdma link add` makes a Soft-RoCE device";
        /// The kernel offers no verbs for a device: `ib_uverbs` is not loaded.
        NoVerbs = "device.no_verbs", Warning, "load the ib_uverbs module";
        /// sysfs shows a device whose file is not in `/dev/infiniband`, as a pod sees its host's
        /// other devices.
        NoNode = "device.no_node", Warning, "in a container, pass the device in, unless it is meant for others; on a host, check udev";
        /// weftd may not read and write that file.
        NoAccess = "device.no_access", Warning, "let weftd's user read and write that file, with a udev rule or its group";
        /// The file opens, and libibverbs still does not offer the device.
        NoProvider = "device.no_provider", Warning, "install rdma-core's provider for it (ibverbs-providers), and try `ibv_devinfo`";
        /// A device is iWARP's, so weft uses sockets in its place.
        NoDatagrams = "device.no_datagrams", Warning, "switch it to RoCE if it can do that, or else add it to ports.ignore";
        /// weftd's own scan of the ports [has hung](../observability.md#health).
        DeviceStalled = "device.stalled", Error, "look for a hung adapter in `dmesg`; a restart of weftd would not help";
        /// `/dev/infiniband/rdma_cm` cannot be opened, so no connection can use verbs.
        NoRdmaCm = "device.no_rdma_cm", Error, "load the rdma_ucm module, and let weftd read and write that file";
        /// A port has no link, and [seems meant to have one](../ports.md#ports-that-are-down).
        PortDown = "port.down", Warning, "check the cable and the switch port, and on RoCE that the interface is up; if the port is not used, add it to ports.ignore";
        /// An InfiniBand link is up, and no subnet manager has configured it.
        NoSubnetManager = "port.no_sm", Warning, "start a subnet manager, or read its log for why it leaves this port out";
        /// A RoCE port's MTU is below 4096.
        SmallMtu = "port.small_mtu", Info, "for the most bandwidth, give the interface and the switches an MTU of 4200 or more";
        /// A RoCE port has no v2 GID, at any index.
        NoGid = "gid.missing", Warning, "give the port's interface an IP address; in a pod, attach that network or use the host's";
        /// A RoCE port has only link-local GIDs.
        LinkLocalGid = "gid.link_local_only", Warning, "give the port's interface an IP address that its peers can route to";
        /// An InfiniBand port is not in the default partition, where the SA is.
        NoDefaultPKey = "pkey.no_default", Warning, "add the port to the default partition in the subnet manager's partitions.conf";
        /// A port is a full member of no partition, or not of the one in `messaging.pkey`.
        LimitedPKey = "pkey.limited", Warning, "make the port a full member in partitions.conf, or correct messaging.pkey";
        /// A port is not in the partition that `messaging.pkey` names, so messaging does not use it.
        MissingPKey = "pkey.missing", Warning, "add the port to that partition in partitions.conf, leave it out of messaging.ports, or correct messaging.pkey";
        /// A port cannot send queries, for instance because it has no umad device.
        SaUnusable = "sa.unusable", Warning, "remove that cause; `weftctl sa status` shows when the port can be used";
        /// The SA said BUSY, or did not answer the doctor's query while it answered others.
        SaBusy = "sa.busy", Warning, "`weftctl sa status` shows who asks; lower sa.depth, or warm paths before a launch";
        /// The SA answered nothing. When a subnet manager dies, every node has this, so it is no error.
        SaUnreachable = "sa.unreachable", Warning, "check the subnet manager with `sminfo`, and the links to it";
        /// No port can be used, on a node that has devices or expects a rate or an MTU.
        NoUsablePort = "expect.any_port", Error, "fix the other findings, or set expect.ports = \"none\" to run on sockets";
        /// A port that the node needs has a link, and waits for a subnet manager, which may be dead.
        AwaitsManager = "expect.no_sm", Error, "start a subnet manager, or read its log for why it leaves this node out", undecided;
        /// A port in `expect.ports` is missing or cannot be used.
        ExpectedPort = "expect.port", Error, "fix the other findings, check the adapter with `lspci` and `dmesg`, or correct expect.ports";
        /// A port is slower than `expect.rate`, as when a link has lost lanes.
        ExpectedRate = "expect.rate", Error, "reseat or replace the cable, and check the switch port's speed and width";
        /// A port's MTU is below `expect.mtu`.
        ExpectedMtu = "expect.mtu", Error, "raise the MTU of the interface on RoCE, or of the switch port on InfiniBand";
        /// weftd may lock less than one port needs: 4 MiB, and 3 MiB more with messaging.
        MemlockTooLow = "memlock.too_low", Error, "raise it with `ulimit -l unlimited`, LimitMEMLOCK=infinity or the IPC_LOCK capability", undecided;
        /// weftd may lock less than 1 GiB.
        MemlockLimited = "memlock.limited", Warning, "raise it with `ulimit -l unlimited`, LimitMEMLOCK=infinity or the IPC_LOCK capability";
        /// 95% of the files that weftd may have are open.
        FilesExhausted = "files.exhausted", Error, "close connections, or raise the hard limit with `prlimit --nofile` or LimitNOFILE", undecided;
        /// weftd may open fewer files than `connections.max`.
        FilesLimited = "files.limited", Warning, "raise the hard limit with `ulimit -Hn` or LimitNOFILE, or lower connections.max";
        /// ibacm's port file, in `/run` or beside `acm.socket`, names a port on which nothing
        /// listens.
        StalePortFile = "acm.stale_port_file", Warning, "remove the file";
        /// The state folder or its database cannot be written.
        StateUnusable = "state.unusable", Error, "let weftd's user write there, or give another --state-dir", undecided;
        /// The database is damaged, or needs a newer weftd. A running daemon reports it only for
        /// the [history of a large file](../recovery.md#damage).
        StateDatabase = "state.database", Error, "do as the message says, before weftd next starts", undecided;
        /// The state folder's disk has less than 8 MiB free.
        StateFull = "state.full", Error, "make room on that disk, or lower history.max_connections and history.max_events";
        /// A write to that disk [has hung](../recovery.md#a-hung-disk).
        StateStalled = "state.stalled", Error, "look for a hung disk in `dmesg`; a restart of weftd would not help";
        /// That disk has less than 256 MiB free.
        StateLowSpace = "state.low_space", Warning, "make room on that disk, or lower history.max_connections and history.max_events";
        /// The state folder is on NFS, SMB, CephFS, Lustre, BeeGFS or GPFS.
        StateRemote = "state.remote", Warning, "put --state-dir on a local disk";
        /// The state folder is in memory.
        StateVolatile = "state.volatile", Info, "put --state-dir on a disk, unless the node is meant to start afresh";
        /// gRPC or the status page is served beyond loopback [without
        /// TLS](../security.md#without-tls), and gives permissions there.
        InsecureRemote = "access.insecure_remote", Warning, "set grpc.tls.*, or narrow it with access.insecure_remote";
        /// A grant names a user or a group that the node did not know when the settings were read.
        UnknownGrantee = "access.unknown_name", Warning, "correct the name, or send weftd SIGHUP once the node knows it";
        /// The daemon's certificate, or the last of its clients' authorities, has under 14 days and
        /// under a fifth of its life left.
        CertificateExpiring = "tls.expiring", Warning, "replace the file; weftd reloads it automatically";
        /// That certificate has expired, or is not valid yet.
        CertificateInvalid = "tls.invalid", Error, "replace the file, and check the node's clock", undecided;
        /// A part of weftd [does not answer, or has panicked](../observability.md#health).
        DaemonStuck = "daemon.stuck", Error, "read weftd's log, and restart it", undecided;
        /// The devices, the SA's ports or a disk could not be read within the timeout.
        Unfinished = "check.unfinished", Error, "look for a hung adapter or disk in `dmesg`; on a node that is only slow, allow more time", undecided;
    }
}
