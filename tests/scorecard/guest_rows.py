"""The faults of Soft-RoCE, and the rows that ask about the path.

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
    SEND_LARGE,
    explain_connection,
)
from .row import Question, Row, Step, answers, diagnose, every, holds, lossy, mesh, on, silent

BOTH = "host1 host2"
PEER = "192.0.2.2"
PATH = "path host1/rxe0:1 host2/rxe0:1"
PEER_PORT = "port host2/rxe0:1"

BLOCKED = cause("path.roce_blocked", PATH, PEER_PORT)
BLACK_HOLE = cause("path.mtu", PATH)
CUT = cause("link.down", PEER_PORT)
LOSS = cause("path.loss", PATH, PEER_PORT)
# A node that reaches nobody may itself be the one that is cut off.
UNREACHABLE = cause("peer.unreachable", "node host2", PATH)


def drop(hosts: str, matching: str) -> Step:
    return on(hosts, f"nft 'add rule ip faults in iifname eth0 {matching} counter drop'")


def ask_the_path(fault: Cause) -> list[Question]:
    return [mesh(fault), diagnose("host1", "host2", fault)]


BLOCK = drop("host2", "udp dport 4791")
IS_BLOCKED = every(
    holds("host2", "nft list ruleset | grep 'packets [1-9]'"), answers("host1", PEER)
)
SWALLOW = drop(BOTH, "meta length > 1500")
SWALLOWS = every(silent("host1", PEER, 4000), answers("host1", PEER))
CUT_LINK = on("host2", "ip link set eth0 down")
LOSE = drop("host2", "numgen random mod 100 < 5")
REFUSE_OWN_PACKETS = """nft 'add chain ip faults out { type filter hook output priority 0; }
        add rule ip faults out udp dport 4791 @th,104,24 1 drop'
    timeout 3 rping -c -a 192.0.2.2 || true
    nft flush chain ip faults out"""

ROWS = [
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
        "roce-queue-pair-1",
        "This node's firewall has briefly refused rdma_cm's packets, which stops its queue pair",
        [diagnose("host1", "host2", cause("host.error", "port host1/rxe0:1"))],
        inject=[on("host1", REFUSE_OWN_PACKETS)],
        witness=holds("host1", "rdma resource show qp | grep 'GSI state ERR'"),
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
