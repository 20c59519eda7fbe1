"""The rows that run on Soft-RoCE.

Packets are dropped where they arrive. Soft-RoCE would see a drop on the sender as an error, which
no adapter does.
"""

from .judge import Cause, cause
from .programs import (
    BEGIN_CONNECT,
    BEGIN_SEND,
    CONNECT,
    CONNECTED,
    LISTEN,
    RPING,
    SEND,
    SEND_LARGE,
    VLAN_GID,
    WRITE,
    WRITE_CM,
    explain_connection,
    running,
)
from .row import Question, Row, Step, answers, diagnose, every, holds, lossy, mesh, on, silent

BOTH = "host1 host2"
PEER = "192.0.2.2"
PATH = "path host1/rxe0:1 host2/rxe0:1"
PEER_PORT = "port host2/rxe0:1"
JOBS = (RPING, WRITE, WRITE_CM)
LIMITED = "prlimit --memlock=65536 setpriv --bounding-set=-ipc_lock"

BLOCKED = cause("path.roce_blocked", PATH, PEER_PORT)
BLACK_HOLE = cause("path.mtu", PATH)
CUT = cause("link.down", PEER_PORT)
LOSS = cause("path.loss", PATH, PEER_PORT)
NOT_LISTENING = cause("peer.not_listening", "program host2")
REJECTED = cause("peer.rejected", "program host2")
NO_ARP = cause("address.unresolved", PATH, PEER_PORT)
# A node that reaches nobody may itself be the one that is cut off.
UNREACHABLE = cause("peer.unreachable", "node host2", PATH)


def drop(hosts: str, matching: str) -> Step:
    return on(hosts, f"nft 'add rule ip faults in iifname eth0 {matching} counter drop'")


def ask_the_path(fault: Cause) -> list[Question]:
    return [mesh(fault), diagnose("host1", "host2", fault)]


def ask_the_jobs(*causes: Cause) -> list[Question]:
    return [job.explain(*causes) for job in JOBS]


BLOCK = drop("host2", "udp dport 4791")
IS_BLOCKED = every(
    holds("host2", "nft list ruleset | grep 'packets [1-9]'"), answers("host1", PEER)
)
SWALLOW = drop(BOTH, "meta length > 1500")
SWALLOWS = every(silent("host1", PEER, 4000), answers("host1", PEER))
CUT_LINK = on("host2", "ip link set eth0 down")
LOSE = drop("host2", "numgen random mod 100 < 5")

PATHS = [
    Row(
        "roce-mtu-mismatch",
        "The hosts' MTUs are 9,000 and 1,500; a connection must still echo 100 kB",
        ask_the_path(cause("path.mtu", PATH, PEER_PORT)),
        prepare=[LISTEN],
        inject=[on("host2", "ip link set eth0 mtu 1500")],
        meanwhile=[
            on("host1", f"{CONNECT}; {SEND_LARGE}; weftctl recv 1-1 --timeout 60s | cmp - large")
        ],
        witness=holds("host2", "ibv_devinfo | grep 'active_mtu.*1024'"),
        layout="jumbo",
    ),
    Row(
        "roce-black-hole",
        "The path drops frames over 1,500 bytes, between hosts at 9,000",
        [*ask_the_path(BLACK_HOLE), explain_connection(BLACK_HOLE)],
        prepare=CONNECTED,
        inject=[SWALLOW, BEGIN_SEND],
        witness=SWALLOWS,
        layout="jumbo",
    ),
    Row(
        "roce-blocked",
        "A firewall drops UDP port 4791",
        [*ask_the_path(BLOCKED), explain_connection(BLOCKED)],
        prepare=[LISTEN],
        inject=[BLOCK, BEGIN_CONNECT],
        witness=IS_BLOCKED,
    ),
    Row(
        "roce-link-down",
        "The peer's link goes down",
        [*ask_the_path(CUT), explain_connection(CUT)],
        prepare=CONNECTED,
        inject=[CUT_LINK, BEGIN_SEND],
        witness=silent("host1", PEER),
    ),
    Row(
        "roce-only-link-down",
        "The peer's link goes down, and there is no management network",
        [*ask_the_path(UNREACHABLE), explain_connection(UNREACHABLE)],
        prepare=CONNECTED,
        inject=[CUT_LINK, BEGIN_SEND],
        witness=silent("host1", PEER),
        layout="one network",
    ),
    Row(
        "roce-arp-flux",
        "A host with two ports in one subnet returns to Linux's default ARP settings",
        [
            mesh(
                flux := cause(
                    "host.arp_flux", "node host1", "port host1/rxe0:1", "port host1/rxe1:1"
                )
            ),
            diagnose("host2", "host1", flux),
        ],
        inject=[
            on("host1", "cd /proc/sys/net/ipv4/conf/all; echo 0 >arp_ignore; echo 0 >arp_announce"),
            on("host2", "ip neighbour flush dev br0"),
        ],
        witness=holds(
            "host2", "busybox arping -b -c 1 -w 2 -I br0 192.0.2.11 | grep -i '52:54:0*:0*:0*:0*1'"
        ),
        layout="one subnet",
    ),
    Row(
        "roce-own-address",
        "This node loses its address under an open connection",
        [
            *ask_the_path(gone := cause("address.changed", "port host1/rxe0:1")),
            explain_connection(gone),
        ],
        prepare=CONNECTED,
        inject=[on("host1", "ip address del 192.0.2.1/24 dev eth0"), BEGIN_SEND],
        witness=silent("host2", "192.0.2.1"),
    ),
    Row(
        "roce-loss",
        "The peer's port loses 5%",
        ask_the_path(LOSS),
        inject=[LOSE],
        witness=lossy("host1", PEER),
    ),
    Row(
        "roce-healthy",
        "A connection echoes 100 kB",
        [mesh(), diagnose("host1", "host2"), explain_connection()],
        prepare=CONNECTED,
        meanwhile=[on("host1", f"{SEND_LARGE}; weftctl recv 1-1 --timeout 60s | cmp - large")],
    ),
]

SET_UP = [
    Row(
        "job-not-listening",
        "Nobody listens",
        [it(NOT_LISTENING) for it in (RPING.explain, WRITE_CM.explain, explain_connection)],
        inject=[RPING.connect(), WRITE_CM.connect(), BEGIN_CONNECT],
        witness=every(RPING.says("REJECTED, error 8"), WRITE_CM.says("Unexpected CM event")),
    ),
    Row(
        "job-rejected",
        "The server rejects the request",
        [it(REJECTED) for it in (RPING.explain, WRITE_CM.explain, explain_connection)],
        prepare=[
            on(
                "host2",
                """weftctl listener create own 192.0.2.2:7471 --policy reject
                for port in 7174 18517; do
                    weftctl listener create raw$port 192.0.2.2:$port --protocol raw --policy reject
                done""",
            )
        ],
        inject=[RPING.connect(), WRITE_CM.connect(), BEGIN_CONNECT],
        witness=every(RPING.says("REJECTED, error 28"), WRITE_CM.says("Unexpected CM event")),
    ),
    Row(
        "job-no-arp",
        "The peer does not answer ARP",
        [*ask_the_jobs(NO_ARP), explain_connection(NO_ARP)],
        prepare=[LISTEN, *(job.serve() for job in JOBS)],
        inject=[
            on("host2", "nft 'add rule arp faults in iifname eth0 drop'"),
            on("host1", "ip neighbour flush dev eth0"),
            *(job.connect() for job in JOBS),
            BEGIN_CONNECT,
        ],
        witness=every(RPING.says("ADDR_ERROR"), WRITE.says("Failed to modify QP")),
    ),
    Row(
        "job-memlock",
        "The client may lock 64 KiB",
        ask_the_jobs(cause("job.memlock", "program host1")),
        prepare=[job.serve() for job in JOBS],
        inject=[job.connect(through=LIMITED) for job in JOBS],
        witness=every(RPING.says("reg_mr"), WRITE.says("MR"), WRITE_CM.says("MR")),
    ),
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
]

RUNNING = [
    Row(
        "job-blocked",
        "A firewall begins to drop UDP port 4791",
        ask_the_jobs(BLOCKED),
        prepare=running(*JOBS),
        inject=[BLOCK],
        witness=IS_BLOCKED,
    ),
    Row(
        "job-link-down",
        "The peer's link goes down",
        ask_the_jobs(CUT),
        prepare=running(*JOBS),
        inject=[CUT_LINK],
        witness=silent("host1", PEER),
    ),
    Row(
        "job-black-hole",
        "The path begins to drop frames over 1,500 bytes",
        ask_the_jobs(BLACK_HOLE),
        prepare=running(*JOBS),
        inject=[SWALLOW],
        witness=SWALLOWS,
        layout="jumbo",
    ),
    Row(
        "job-loss",
        "The peer's port loses 5%",
        ask_the_jobs(LOSS),
        prepare=running(*JOBS),
        inject=[LOSE],
        witness=every(
            holds("host2", "nft list ruleset | grep 'packets [1-9]'"), lossy("host1", PEER)
        ),
    ),
    Row(
        "job-peer-killed",
        "The server is killed",
        ask_the_jobs(cause("peer.exited", "program host2")),
        prepare=running(*JOBS),
        inject=[on("host2", "; ".join(f"signal KILL {job.name}" for job in JOBS))],
        witness=holds("host2", " && ".join(f"! runs {job.name}" for job in JOBS)),
    ),
    # RDMA writes need nothing of the server's process, so ib_write_bw would not notice.
    Row(
        "job-peer-stopped",
        "The server is stopped",
        [job.explain(cause("peer.not_receiving", "program host2")) for job in (RPING, SEND)],
        prepare=running(RPING, SEND),
        inject=[on("host2", f"signal STOP {RPING.name}; signal STOP {SEND.name}")],
        witness=holds("host2", f"state {RPING.name} | grep ^T && state {SEND.name} | grep ^T"),
    ),
]

LINGER = "-n 50 --wait_destroy=900"

CONTROLS = [
    Row("job-running", "The jobs run", [*ask_the_jobs(), mesh()], prepare=running(*JOBS)),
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
]

ROWS = PATHS + SET_UP + RUNNING + CONTROLS
