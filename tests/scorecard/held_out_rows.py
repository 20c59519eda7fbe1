"""Faults that were chosen, with their fair answers, without sight of the rules."""

from .judge import cause
from .namespace_rows import PATH, PORT, both_name, delay, drop, through
from .row import Row, answers, diagnose, every, holds, lossy, mesh, on, pause, pings, silent

TARGET = "10.0.1.3"
CUT_OFF = "path.loss address.unresolved"
OTHER_PORT = "port n3/eth2"
CABLES = [
    cause(CUT_OFF, "node n3", PORT, PATH),
    cause(CUT_OFF, "node n3", OTHER_PORT, "path n1/eth2 n3/eth2"),
]
# A true answer, which weft need not give.
MANAGEMENT = [cause("link.down", "port n3/eth0")]


def repeat(script: str) -> str:
    return f"start repeater bash -ec 'while true; do {script}; done'"


ROWS = [
    Row(
        "held-bit-errors",
        "A port loses 30% of large frames and 1% of small ones, as with bit errors",
        both_name("path.loss", PORT, PATH),
        inject=[drop(30, *through("n3r1", "meta length > 1500")), drop(1, *through("n3r1"))],
        witness=pings("n1", TARGET, "-c 100 -s 8000", lambda lost, _: 0.2 < lost < 0.9),
    ),
    Row(
        "held-bursts",
        "A port drops everything for 0.5 s in every 3 s",
        both_name("path.loss", PORT, PATH),
        inject=[
            on("switch", "nft 'add set bridge faults out { type ifname; }'"),
            drop(100, *through("@out")),
            on(
                "switch",
                repeat(
                    "nft add element bridge faults out { n3r1 }; sleep 0.5; "
                    "nft flush set bridge faults out; sleep 2.5"
                ),
            ),
        ],
        witness=lossy("n1", TARGET),
    ),
    Row(
        "held-flapping",
        "A port's carrier drops for 1 s in every 4 s",
        both_name("link.down path.loss", PORT, PATH),
        inject=[
            on("switch", repeat("ip link set n3r1 down; sleep 1; ip link set n3r1 up; sleep 3"))
        ],
        witness=holds("n3", "(($(</sys/class/net/eth1/carrier_up_count) > 2))"),
    ),
    Row(
        "held-congestion",
        "A port is limited to 10 Mb/s, and other traffic fills its queue",
        both_name("path.slow path.loss", PORT, PATH),
        inject=[
            on("switch", "tc qdisc add dev n3r1 root tbf rate 10mbit burst 20k latency 40ms"),
            on("n5", f"start load busybox ping -q -w 300 -i 0.004 -s 8000 {TARGET}"),
        ],
        witness=pings("n1", TARGET, "-c 20", lambda _, least: least >= 20),
    ),
    Row(
        "held-wrong-vlan",
        "A port keeps its carrier, and is moved out of its rail's network",
        both_name(CUT_OFF, PORT, PATH),
        inject=[on("switch", "ip link set n3r1 nomaster")],
        witness=silent("n1", TARGET),
    ),
    Row(
        "held-swapped-cables",
        "A host's two rail cables are swapped",
        [
            mesh(*CABLES),
            diagnose(
                "n1",
                "n3",
                cause(
                    CUT_OFF, "node n3", PORT, OTHER_PORT, "path n1 n3", PATH, "path n1/eth2 n3/eth2"
                ),
            ),
        ],
        inject=[on("switch", "ip link set n3r1 master br2; ip link set n3r2 master br1")],
        witness=every(silent("n1", TARGET), silent("n1", "10.0.2.3")),
    ),
    Row(
        "held-stale-neighbour",
        "One host has a wrong static ARP entry for another",
        [
            mesh(stale := cause(CUT_OFF, PATH, "port n1/eth1")),
            diagnose("n1", "n3", stale),
        ],
        inject=[on("n1", f"ip neighbour replace {TARGET} dev eth1 lladdr 2:0:0:0:0:99")],
        witness=every(silent("n1", TARGET), answers("n2", TARGET)),
    ),
    Row(
        "held-duplicate-ip",
        "Another machine takes a port's address, and announces it",
        both_name(f"{CUT_OFF} address.changed", PORT, PATH),
        inject=[
            on(
                "switch",
                f"""ip address add {TARGET}/24 dev br1
                {repeat(f"busybox arping -q -U -c 1 -I br1 {TARGET} || true; sleep 1")}""",
            )
        ],
        witness=holds(
            "n1",
            f"busybox ping -c 1 -W 1 {TARGET} && ! ip neighbour show {TARGET} | grep -f ../n3/mac",
        ),
        prepare=[on("n3", "cat /sys/class/net/eth1/address >mac")],
    ),
    Row(
        "held-host-firewall",
        "A host's firewall refuses UDP on one rail, and lets TCP and ping through",
        both_name("path.loss path.roce_blocked", PORT, PATH),
        inject=[
            on(
                "n3",
                """nft 'add table ip wall
                    add chain ip wall in { type filter hook input priority 0; }
                    add rule ip wall in iifname eth1 meta l4proto udp counter reject'""",
            )
        ],
        witness=every(
            holds("n3", "nft list ruleset | grep 'packets [1-9]'"), answers("n1", TARGET)
        ),
    ),
    Row(
        "held-management-down",
        "A host's management link goes down, and its rails still work",
        [
            mesh(parts=MANAGEMENT, may_be_unknown=True),
            diagnose("n1", "n3", parts=MANAGEMENT, may_be_unknown=True),
        ],
        inject=[on("switch", "ip link set n3r0 down")],
        meanwhile=[pause(20)],
        witness=every(silent("n1", "10.0.0.3"), answers("n1", TARGET)),
    ),
    Row(
        "held-reordering",
        "A port holds back one packet in four for 2 ms, and loses none",
        [
            mesh(parts=(late := [cause("path.slow", PORT, PATH)]), may_be_unknown=True),
            diagnose("n1", "n3", parts=late, may_be_unknown=True),
        ],
        inject=[delay("n3r1", 0.002, "numgen random mod 4 == 0")],
        witness=holds("switch", "(($(</sys/class/net/delay/statistics/rx_packets) > 50))"),
    ),
]
