"""The rows that ask about stock programs on Soft-RoCE."""

from collections.abc import Sequence

from .guest_rows import (
    BLACK_HOLE,
    BLOCK,
    BLOCKED,
    CUT,
    CUT_LINK,
    IS_BLOCKED,
    LOSE,
    LOSS,
    PATH,
    PEER,
    PEER_PORT,
    SWALLOW,
    SWALLOWS,
)
from .judge import Cause, cause
from .programs import (
    BEGIN_CONNECT,
    LISTEN,
    NVME,
    RPING,
    SEND,
    UCX,
    VLAN_GID,
    WRITE,
    WRITE_CM,
    Nvme,
    Program,
    explain_connection,
    running,
)
from .row import Question, Row, Witness, every, holds, lossy, mesh, on, silent

Jobs = Sequence[Program | Nvme]

LIMITED = "prlimit --memlock=65536 setpriv --bounding-set=-ipc_lock"
NOT_LISTENING = cause("peer.not_listening", "program host2")
REJECTED = cause("peer.rejected", "program host2")
NO_ARP = cause("address.unresolved", PATH, PEER_PORT)
NVME_FAILS = NVME.says("write error")
REJECT = """weftctl listener create own 192.0.2.2:7471 --policy reject
    for port in 7174 18517 7180 4420; do
        weftctl listener create raw$port 192.0.2.2:$port --protocol raw --policy reject
    done"""


def ask(jobs: Jobs, *causes: Cause) -> list[Question]:
    return [job.explain(*causes) for job in jobs]


def not_listening(prefix: str, jobs: Jobs, witness: Witness) -> Row:
    return Row(
        f"{prefix}-not-listening",
        "Nobody listens",
        [*ask(jobs, NOT_LISTENING), explain_connection(NOT_LISTENING)],
        inject=[*(job.connect() for job in jobs), BEGIN_CONNECT],
        witness=witness,
    )


def rejected(prefix: str, jobs: Jobs, witness: Witness) -> Row:
    return Row(
        f"{prefix}-rejected",
        "The server rejects the request",
        [*ask(jobs, REJECTED), explain_connection(REJECTED)],
        prepare=[on("host2", REJECT)],
        inject=[*(job.connect() for job in jobs), BEGIN_CONNECT],
        witness=witness,
    )


def no_arp(prefix: str, jobs: Jobs, witness: Witness) -> Row:
    return Row(
        f"{prefix}-no-arp",
        "The peer does not answer ARP",
        [*ask(jobs, NO_ARP), explain_connection(NO_ARP)],
        prepare=[LISTEN, *(job.serve() for job in jobs)],
        inject=[
            # The peer's own request would tell this host its address too.
            on("host1 host2", "nft 'add rule arp faults in iifname eth0 drop'"),
            on("host1", "ip neighbour flush dev eth0"),
            *(job.connect() for job in jobs),
            BEGIN_CONNECT,
        ],
        witness=witness,
    )


def memlock(prefix: str, jobs: Sequence[Program], witness: Witness) -> Row:
    return Row(
        f"{prefix}-memlock",
        "The client may lock 64 KiB",
        ask(jobs, cause("job.memlock", "program host1")),
        prepare=[job.serve() for job in jobs],
        inject=[job.connect(through=LIMITED) for job in jobs],
        witness=witness,
    )


def path_faults(prefix: str, jobs: Jobs) -> list[Row]:
    return [
        Row(
            f"{prefix}-blocked",
            "A firewall begins to drop UDP port 4791",
            ask(jobs, BLOCKED),
            prepare=running(*jobs),
            inject=[BLOCK],
            witness=IS_BLOCKED,
        ),
        Row(
            f"{prefix}-link-down",
            "The peer's link goes down",
            ask(jobs, CUT),
            prepare=running(*jobs),
            inject=[CUT_LINK],
            witness=silent("host1", PEER),
        ),
        Row(
            f"{prefix}-black-hole",
            "The path begins to drop frames over 1,500 bytes",
            ask(jobs, BLACK_HOLE),
            prepare=running(*jobs),
            inject=[SWALLOW],
            witness=SWALLOWS,
            layout="jumbo",
        ),
        Row(
            f"{prefix}-loss",
            "The peer's port loses 5%",
            ask(jobs, LOSS),
            prepare=running(*jobs),
            inject=[LOSE],
            witness=every(
                holds("host2", "nft list ruleset | grep 'packets [1-9]'"), lossy("host1", PEER)
            ),
        ),
        Row(f"{prefix}-running", "The jobs run", [*ask(jobs), mesh()], prepare=running(*jobs)),
    ]


def peer_killed(prefix: str, jobs: Sequence[Program]) -> Row:
    return Row(
        f"{prefix}-peer-killed",
        "The server is killed",
        ask(jobs, cause("peer.exited", "program host2")),
        prepare=running(*jobs),
        inject=[on("host2", "; ".join(f"signal KILL {job.name}" for job in jobs))],
        witness=holds("host2", " && ".join(f"! runs {job.name}" for job in jobs)),
    )


def peer_stopped(prefix: str, jobs: Sequence[Program]) -> Row:
    return Row(
        f"{prefix}-peer-stopped",
        "The server is stopped",
        ask(jobs, cause("peer.not_receiving", "program host2")),
        prepare=running(*jobs),
        inject=[on("host2", "; ".join(f"signal STOP {job.name}" for job in jobs))],
        witness=holds("host2", " && ".join(f"state {job.name} | grep ^T" for job in jobs)),
    )


FREEZE = """mountpoint -q /sys/fs/cgroup || mount -t cgroup2 none /sys/fs/cgroup
    mkdir /sys/fs/cgroup/cold && cat rping.pid >/sys/fs/cgroup/cold/cgroup.procs
    echo 1 >/sys/fs/cgroup/cold/cgroup.freeze"""
LINGER = "-n 50 --wait_destroy=900"

TOOLS = (RPING, WRITE, WRITE_CM)

ROWS = [
    not_listening(
        "job",
        (RPING, WRITE_CM),
        every(RPING.says("REJECTED, error 8"), WRITE_CM.says("Unexpected CM event")),
    ),
    rejected(
        "job",
        (RPING, WRITE_CM),
        every(RPING.says("REJECTED, error 28"), WRITE_CM.says("Unexpected CM event")),
    ),
    no_arp("job", TOOLS, every(RPING.says("ADDR_ERROR"), WRITE.says("Failed to modify QP"))),
    memlock("job", TOOLS, every(RPING.says("reg_mr"), WRITE.says("MR"), WRITE_CM.says("MR"))),
    Row(
        "job-wrong-gid",
        "The client picks the GID of a VLAN that the server is not on",
        [WRITE.explain(cause("job.wrong_gid", "program host1"))],
        prepare=[
            on(
                "host1",
                """ip link add link eth0 name vlan7 up type vlan id 7
                ip address add 203.0.113.1/24 dev vlan7""",
            ),
            WRITE.serve(),
        ],
        inject=[WRITE.connect(f"-x {VLAN_GID}")],
        witness=WRITE.says("Failed to modify QP"),
    ),
    *path_faults("job", TOOLS),
    peer_killed("job", TOOLS),
    # RDMA writes need nothing of the server's process, so ib_write_bw would not notice.
    peer_stopped("job", (RPING, SEND)),
    Row(
        "job-peer-frozen",
        "The server's cgroup is frozen",
        [RPING.explain(cause("peer.not_receiving", "program host2"))],
        prepare=running(RPING),
        inject=[on("host2", FREEZE)],
        witness=holds("host2", "grep 'frozen 1' /sys/fs/cgroup/cold/cgroup.events"),
    ),
    Row(
        "job-device-removed",
        "The server's device is removed",
        ask((RPING, WRITE), cause("device.removed", PEER_PORT)),
        prepare=running(RPING, WRITE),
        inject=[on("host2", "start removal rdma link delete rxe0")],
        witness=holds("host2", "! rdma link show | grep rxe0"),
    ),
    Row(
        "job-wrong-network",
        "The client dials the server's management address",
        [RPING.explain(cause("device.missing", "path host1 host2"))],
        prepare=[RPING.serve()],
        inject=[RPING.connect("-a 198.51.100.2")],
        witness=RPING.says("ADDR_ERROR|No such device"),
    ),
    Row(
        "job-idle",
        "Both ends keep their queue pairs, and send nothing",
        [WRITE.explain(), WRITE_CM.explain()],
        prepare=[job.serve(LINGER) for job in (WRITE, WRITE_CM)],
        inject=[job.connect(LINGER, through="stdbuf -oL") for job in (WRITE, WRITE_CM)],
        witness=every(WRITE.says("Waiting 900"), WRITE_CM.says("Waiting 900")),
    ),
    Row(
        "job-ends",
        "The server ends normally, and the client stays",
        [WRITE.explain(), WRITE_CM.explain()],
        prepare=[job.serve("-n 50") for job in (WRITE, WRITE_CM)],
        inject=[job.connect(LINGER, through="stdbuf -oL") for job in (WRITE, WRITE_CM)],
        witness=every(
            WRITE.says("Waiting 900"),
            WRITE_CM.says("Waiting 900"),
            holds("host2", f"! runs {WRITE.name} && ! runs {WRITE_CM.name}"),
        ),
    ),
    # A guest's one core cannot run these beside the others.
    not_listening("ucx", (UCX, NVME), NVME_FAILS),
    rejected("ucx", (UCX, NVME), NVME_FAILS),
    no_arp("ucx", (UCX, NVME), NVME_FAILS),
    memlock("ucx", [UCX], UCX.says("ERROR")),
    *path_faults("ucx", (UCX, NVME)),
    peer_killed("ucx", [UCX]),
    peer_stopped("ucx", [UCX]),
]
