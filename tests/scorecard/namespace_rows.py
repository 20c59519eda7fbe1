"""The rows that run in namespaces. The faults are in the switch, where no host can see them."""

import sys
from pathlib import Path

from .judge import cause
from .row import (
    Question,
    Row,
    Step,
    answers,
    diagnose,
    every,
    holds,
    lossy,
    mesh,
    on,
    pause,
    pings,
    silent,
)

NODES = "n1 n2 n3 n4 n5 n6 n7 n8"
PORT = "port n3/eth1"
# Two nodes alone cannot tell which of them has the bad port.
PATH = "path n1/eth1 n3/eth1"
DEAD = range(4, 17)


def drop(percent: int, *matches: str) -> Step:
    chance = f"numgen random mod 100 <= {percent - 1}"
    rules = "".join(f"add rule bridge faults forward {it} {chance} drop\n" for it in matches)
    return on("switch", f"nft '{rules}'")


def through(ports: str, only: str = "") -> tuple[str, str]:
    return f"iifname {ports} {only}", f"oifname {ports} {only}"


def between(ports: str, others: str) -> tuple[str, str]:
    return f"iifname {ports} oifname {others}", f"iifname {others} oifname {ports}"


def links(state: str, *nodes: int) -> Step:
    script = "".join(f"link set n{node}r{it} {state}\n" for node in nodes for it in range(3))
    return on("switch", f"ip -batch - <<<'{script}'")


def delay(port: str, seconds: float, only: str = "") -> Step:
    """Delays the IP packets that enter the switch at a port of the first rail."""
    script = f"""ip tuntap add delay mode tap && ip link set delay up mtu 9000 master br1
        bridge link set dev delay learning off flood off mcast_flood off
        start delay '{sys.executable}' '{Path(__file__).with_name("delay.py")}' delay {seconds}
        until ip link show delay | grep -q LOWER_UP; do sleep 0.02; done
        nft 'add table netdev slow
             add chain netdev slow in {{ type filter hook ingress device {port} priority 0; }}
             add rule netdev slow in meta protocol ip {only} fwd to delay'"""
    return on("switch", script)


def both_name(ids: str, by_mesh: str, *by_diagnose: str) -> list[Question]:
    """The mesh's answer, and that of `diagnose n3` on n1, which may also be the same."""
    return [mesh(cause(ids, by_mesh)), diagnose("n1", "n3", cause(ids, by_mesh, *by_diagnose))]


FAULTS = [
    Row(
        "port-loss",
        "A port loses 5% each way",
        both_name("path.loss", PORT, PATH),
        inject=[drop(5, *through("n3r1"))],
        witness=lossy("n1", "10.0.1.3"),
    ),
    Row(
        "one-way-loss",
        "A port loses 5% of what it should receive",
        both_name("path.loss", PORT, PATH),
        inject=[drop(5, "oifname n3r1")],
        witness=lossy("n1", "10.0.1.3"),
    ),
    Row(
        "node-loss",
        "Both rails of one node in 16 lose 5%",
        [
            mesh(
                cause("path.loss", "node n3"),
                parts=[cause("path.loss", PORT, "port n3/eth2")],
            )
        ],
        inject=[drop(5, *through("{ n3r1, n3r2 }"))],
        witness=every(lossy("n1", "10.0.1.3"), lossy("n1", "10.0.2.3")),
        layout="large",
    ),
    Row(
        "pair-loss",
        "Two ports lose 20% between them",
        both_name("path.loss", PATH),
        inject=[drop(20, *between("n1r1", "n3r1"))],
        witness=lossy("n1", "10.0.1.3"),
    ),
    Row(
        "rail-loss",
        "A whole rail loses 5%",
        both_name("path.loss", "rail eth1", PATH),
        inject=[drop(5, "ip daddr 10.0.1.0/24")],
        witness=lossy("n5", "10.0.1.6"),
    ),
    Row(
        "black-hole",
        "A switch port drops frames over 1,500 bytes, among hosts at 9,000",
        both_name("path.mtu", PORT, PATH),
        inject=[drop(100, *through("n3r1", "meta length > 1500"))],
        witness=every(silent("n1", "10.0.1.3", 8000), answers("n1", "10.0.1.3")),
    ),
    Row(
        "host-mtu",
        "One host's MTU falls from 9,000 to 1,500",
        both_name("path.mtu", PORT, PATH),
        inject=[on("n3", "ip link set eth1 mtu 1500")],
        witness=every(silent("n1", "10.0.1.3", 8000), answers("n1", "10.0.1.3")),
    ),
    Row(
        "slow-link",
        "A link adds 50 ms",
        both_name("path.slow", PORT, PATH),
        inject=[delay("n3r1", 0.05)],
        witness=pings("n1", "10.0.1.3", "-c 20", lambda _, least: least >= 50),
    ),
    Row(
        "link-down",
        "A port loses its carrier",
        both_name("link.down", PORT),
        inject=[on("switch", "ip link set n3r1 down")],
        witness=silent("n1", "10.0.1.3"),
    ),
    Row(
        "address-removed",
        "A port loses its address",
        both_name("address.changed", PORT),
        inject=[on("n3", "ip address flush dev eth1")],
        witness=silent("n1", "10.0.1.3"),
    ),
    Row(
        "wrong-netmask",
        "A port's netmask leaves out its peers",
        [mesh(cause("address.unresolved", PORT))],
        inject=[
            on("n3", "ip address add 10.0.1.3/32 dev eth1; ip address del 10.0.1.3/24 dev eth1")
        ],
        witness=holds("n3", "! ip route get 10.0.1.1"),
    ),
    Row(
        "dead-host",
        "A host loses power",
        both_name("peer.unreachable", "node n3"),
        inject=[links("down", 3), on("n3", "signal KILL weftd")],
        witness=silent("n1", "10.0.0.3"),
    ),
    Row(
        "most-dead",
        "13 of 16 hosts lose power",
        [mesh(*(cause("peer.unreachable", f"node n{it}") for it in DEAD))],
        inject=[links("down", *DEAD), on(" ".join(f"n{it}" for it in DEAD), "signal KILL weftd")],
        witness=every(silent("n1", "10.0.0.4"), silent("n1", "10.0.0.16")),
        layout="large",
    ),
    Row(
        "weftd-killed",
        "weftd is killed on a healthy host",
        both_name("peer.exited peer.not_listening", "program n3"),
        inject=[on("n3", "signal KILL weftd")],
        witness=every(holds("n3", "! runs weftd"), answers("n1", "10.0.0.3")),
    ),
    Row(
        "wrong-key",
        "A node restarts with another cluster key",
        both_name("peer.wrong_key", "program n3", "path n1 n3"),
        inject=[on("n3", "signal TERM weftd; await_end weftd; make_key wrong; start_weftd")],
        witness=holds("n3", "! cmp key ../n1/key"),
    ),
    Row(
        "split",
        "Both rails split, three nodes from five",
        [mesh(cause("fabric.split", "fabric n1,n2,n3 n4,n5,n6,n7,n8"))],
        inject=[
            drop(100, *between(f"{{ n1r{it}, n2r{it}, n3r{it} }}", f"{{ {others} }}"))
            for it in (1, 2)
            for others in [", ".join(f"n{node}r{it}" for node in range(4, 9))]
        ],
        witness=every(silent("n1", "10.0.1.4"), silent("n8", "10.0.2.3")),
    ),
    Row(
        "arp-flux",
        "A host with two ports in one subnet returns to Linux's default ARP settings",
        [
            mesh(flux := cause("host.arp_flux", "node n3", PORT, "port n3/eth2")),
            diagnose("n1", "n3", flux),
        ],
        inject=[
            on("n3", "cd /proc/sys/net/ipv4/conf/all; echo 0 >arp_ignore; echo 0 >arp_announce"),
            on(NODES, "ip neighbour flush to 10.0.1.3; ip neighbour flush to 10.0.2.3"),
        ],
        witness=holds(
            "n1",
            """for rail in 1 2; do busybox ping -c 1 -W 1 -I eth1 10.0.$rail.3; done
            ip neighbour show dev eth1 | grep -oP '[.]3 lladdr \\S+' | uniq -d | grep :""",
        ),
        layout="one subnet",
    ),
    Row(
        "two-faults",
        "One port loses 10%, and another node's port its carrier",
        [mesh(cause("path.loss", PORT), cause("link.down", "port n6/eth2"))],
        inject=[drop(10, *through("n3r1")), on("switch", "ip link set n6r2 down")],
        witness=every(lossy("n1", "10.0.1.3"), silent("n1", "10.0.2.6")),
    ),
]

# Unlike a cgroup's quota, signals need no privilege.
STARVE = """mkfifo never && start starver bash -c 'exec 3<>never; while kill -STOP $0; do
    read -t 0.399 -u 3; kill -CONT $0; read -t 0.001 -u 3; done' "$(<weftd.pid)" """

CONTROLS = [
    Row("idle", "Nothing happens", [mesh(), diagnose("n1", "n3")]),
    Row(
        "busy",
        "A healthy cluster carries traffic, with both rails in one subnet",
        [mesh(), diagnose("n1", "n3")],
        inject=[on("n1 n2", "start load busybox ping -q -w 300 -i 0.002 -s 8000 10.0.1.3")],
        witness=holds(
            "n3",
            """count=/sys/class/net/eth1/statistics/rx_bytes && before=$(<$count) && sleep 1
            (($(<$count) - before > 2000000))""",
        ),
        layout="one subnet",
    ),
    Row(
        "starved",
        "One weftd runs for 1 ms in every 400",
        [mesh(may_be_unknown=True), diagnose("n1", "n2")],
        inject=[on("n3", STARVE)],
        witness=holds(
            "n3", "(($(for _ in {1..20}; do state weftd; sleep 0.03; done | grep -c ^T) > 17))"
        ),
        meanwhile=[pause(10)],
    ),
    Row(
        "rolling-restart",
        "Each weftd in turn is stopped for 2 s",
        [mesh()],
        prepare=[on("n8", "cp weftd.pid first.pid")],
        meanwhile=[
            on(node, "signal TERM weftd; await_end weftd; sleep 2; start_weftd")
            for node in NODES.split()
        ],
        witness=holds("n8", "! runs first && runs weftd"),
    ),
    Row(
        "reboot",
        "weftd stops in order, the host's links go down for 25 s, and all comes back",
        [mesh(), diagnose("n1", "n2")],
        meanwhile=[
            on("n3", "signal TERM weftd; await_end weftd"),
            links("down", 3),
            pause(25),
            links("up", 3),
            on("n3", "start_weftd"),
        ],
        witness=holds("n3", "(($(</sys/class/net/eth1/carrier_up_count) > 1))"),
    ),
]

ROWS = FAULTS + CONTROLS
SHORT = ["port-loss", "black-hole", "link-down", "dead-host", "idle", "reboot"]
