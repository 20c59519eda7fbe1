"""Messages in datagrams, against libfabric.

Both sides are counted as fi_pingpong counts: the time is the mean of half a round trip, and the
bytes are those of both ways, in millions.
"""

import json
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from .hosts import PATIENCE_SECONDS, Command, Failure
from .loss import DATAGRAM, losing
from .rows import LAB, Lab, Rig, Row, Run, Sides, number_in, retried
from .weftd import SPIN, daemon, seconds

SMALL = 64
MIB = 1 << 20
OVER_UDP = (*SPIN, "--set", f"messaging.udp_mtu={DATAGRAM}")


@dataclass(frozen=True)
class Fabric:
    provider: str
    endpoint: str
    env: dict[str, str] = field(default_factory=dict)

    def half_round_trip_us(
        self, rig: Rig, size: int, count: int, timeout: int = PATIENCE_SECONDS
    ) -> float:
        port = next(rig.ports)
        program = ["fi_pingpong", "-p", self.provider, "-e", self.endpoint, "-S", size, "-I", count]
        server = Command([*program, "-B", port], self.env, core=0)
        client = Command([*program, "-P", port, rig.server.address], self.env, 1, timeout)
        # The last columns are MB/sec, usec/xfer and Mxfers/sec.
        return number_in(rig.client_of(server, port, client), r"([\d.]+)\s+[\d.]+\s*$")


RELIABLE_UDP = Fabric("udp;ofi_rxd", "rdm")
BARE_UDP = Fabric("udp", "dgram")
RELIABLE_UD = Fabric("verbs;ofi_rxd", "rdm", {"FI_VERBS_GID_IDX": "1"})
# Looking for fewer packets at a time helps a small message.
EAGER = {"FI_OFI_RXD_SPIN_COUNT": "1"}
# A wide window helps without loss, and a narrow one with it.
WIDE, NARROW = ({"FI_OFI_RXD_MAX_UNACKED": packets} for packets in ("1024", "32"))


def default_and(
    tuning: dict[str, str], fabric: Fabric, run: Callable[[Fabric], float]
) -> dict[str, Run]:
    tuned = replace(fabric, env=fabric.env | tuning)
    settings = "".join(f" with `{name}={value}`" for name, value in tuning.items())
    return {
        "libfabric": retried(partial(run, fabric)),
        f"libfabric{settings}": retried(partial(run, tuned)),
    }


def half_round_trip_us(rig: Rig, size: int, count: int, route: str, *flags: object) -> float:
    """Runs `weftctl bench` between two fresh daemons, which are gone before a peer's turn."""
    near, far = (f"{host.address}:{next(rig.ports)}" for host in (rig.client, rig.server))
    echo = ("--set", "messaging.echo=true")
    with (
        daemon(rig, rig.server, "--name", "far", "--peer-listen", far, *echo, *flags, core=0),
        daemon(rig, rig.client, "--name", "near", "--peer-listen", near, *flags, core=1) as client,
    ):
        client.ask("peer", "add", "far", far)
        work = ["--size", size, "--count", count, "--duration", "1m"]
        result = client.ask("bench", "latency", "--peer", "far", *work)["result"]
    if result["route"]["kind"] != f"ROUTE_KIND_{route}":
        raise Failure(f"the messages took {result['route']}")
    return 1e6 * seconds(result["elapsed"]) / int(result["count"]) / 2


def udp_latency(rig: Rig) -> Sides:
    count = 40_000
    return Sides(
        partial(half_round_trip_us, rig, SMALL, count, "UDP", *OVER_UDP),
        {"Bare UDP": partial(BARE_UDP.half_round_trip_us, rig, SMALL, count)},
        default_and(EAGER, RELIABLE_UDP, lambda it: it.half_round_trip_us(rig, SMALL, count)),
    )


def udp_loss(percent: int, peer_count: int, rig: Rig) -> Sides:
    def weft() -> float:
        with losing(rig.client, percent, "weft"):
            return MIB / half_round_trip_us(rig, MIB, 200, "UDP", *OVER_UDP)

    def peer(fabric: Fabric) -> float:
        with losing(rig.client, percent, "libfabric"):
            return MIB / fabric.half_round_trip_us(rig, MIB, peer_count, timeout=15)

    def floor() -> float:
        with losing(rig.client, percent, "bare UDP"):
            output = rig.client.run(Command([rig.compiled("udp_floor"), DATAGRAM, 100]))
        return MIB / number_in(output, r"([\d.]+) us")

    libfabric = default_and(NARROW if percent else WIDE, RELIABLE_UDP, peer)
    if percent:
        return Sides(weft, libfabric)
    return Sides(weft, {"Bare UDP": retried(floor)}, libfabric)


def udp_offload(rig: Rig) -> Sides:
    return Sides(
        lambda: MIB / half_round_trip_us(rig, MIB, 500, "UDP", *OVER_UDP),
        default_and(WIDE, RELIABLE_UDP, lambda it: MIB / it.half_round_trip_us(rig, MIB, 80)),
    )


def ud_latency(rig: Rig) -> Sides:
    count = 500

    def floor() -> float:
        port = next(rig.ports)
        program = ["ib_send_lat", "-c", "UD", "-x", 1, "-F", "-s", SMALL, "-n", count, "-p", port]
        output = rig.client_of(Command(program), port, Command([*program, rig.server.address]))
        # The least, the most and the median come before the mean.
        return number_in(output, rf"^\s*{SMALL}\s+{count}(?:\s+\S+){{3}}\s+(\S+)")

    open_to_all = ("--set", "messaging.allow_unauthenticated=true")
    return Sides(
        partial(half_round_trip_us, rig, SMALL, count, "VERBS", *open_to_all),
        default_and(EAGER, RELIABLE_UD, lambda it: it.half_round_trip_us(rig, SMALL, count)),
        {"Unreliable, `ib_send_lat`": floor},
    )


def many_peers(rig: Rig) -> Sides:
    build = ["cargo", "bench", "--quiet", "--frozen", "--no-run", "--message-format=json"]
    target = ["-p", "weft-protocol", "--bench", "messaging"]
    built = subprocess.run([*build, *target], cwd=LAB, stdout=subprocess.PIPE)
    if built.returncode != 0:
        raise Failure("the simulation did not build")
    [program] = filter(None, (json.loads(it).get("executable") for it in built.stdout.splitlines()))

    def cost(peers: int) -> float:
        output = rig.client.run(Command([program, "--peers", peers], core=1))
        return number_in(output, r"(\d+) ns") / 1e3

    smaller = {f"{peers:,} peers": partial(cost, peers) for peers in (100, 1000)}
    return Sides(partial(cost, 10_000), dict(smaller))


ROWS = [
    Row(
        "udp-latency",
        "Reliable 64 bytes, half a round trip; UDP, both polling",
        "µs",
        1.25,
        udp_latency,
        ("libfabric",),
        lower_is_better=True,
        runs=15,
    ),
    *(
        Row(
            f"udp-loss-{percent}",
            f"Reliable 1 MiB ping-pong at {percent}% loss; UDP in 1,472 bytes, both polling",
            "MB/s",
            3 if percent else 0.9,
            partial(udp_loss, percent, peer_count),
            ("libfabric",),
        )
        for percent, peer_count in [(0, 80), (1, 40), (5, 15)]
    ),
    Row(
        "udp-offload",
        "The same at 0%, with loopback's segmentation offload left on",
        "MB/s",
        3,
        udp_offload,
        ("libfabric",),
    ),
    Row(
        "ud-latency",
        "Reliable 64 bytes, half a round trip; UD, emulated",
        "µs",
        0.7,
        ud_latency,
        ("libfabric", "perftest"),
        Lab.ROCE,
        lower_is_better=True,
    ),
    Row(
        "scale-peers",
        "Echoing 64 bytes for each of 10,000 peers in turn; the engine alone, keyed, simulated",
        "µs",
        1.5,
        many_peers,
        lower_is_better=True,
    ),
]
