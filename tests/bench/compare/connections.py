"""Connections, against UCX and rdma-core's own programs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from . import ucx
from .hosts import Command, wait_until
from .rows import Lab, Rig, Row, Run, Sides, number_in, retried
from .weftd import SPIN, daemon, seconds

MIB = 1 << 20


def bench(rig: Rig, *words: object, flags: tuple[str, ...] = ()) -> Any:  # noqa: ANN401
    """Runs `weftctl bench` between two fresh daemons, which are gone before a peer's turn."""
    address = f"{rig.server.address}:{next(rig.ports)}"
    transport = "sockets" if rig.client is rig.server else "verbs"
    with (
        daemon(rig, rig.server, *flags, core=0) as server,
        daemon(rig, rig.client, *flags, core=1) as client,
    ):
        server.ask("listener", "create", "echo", address, "--echo")
        return client.ask("bench", words[0], address, *words[1:], "--transport", transport)[
            "result"
        ]


def each_ucx(run: Callable[[ucx.Ucx], float], *tunings: dict[str, str]) -> dict[str, Run]:
    """Every version, at its defaults and with each tuning."""
    peers = (ucx.Ucx(it.prefix, tuning) for it in ucx.installed() for tuning in ({}, *tunings))
    return {peer.name: partial(run, peer) for peer in peers}


def tcp_connect(rig: Rig) -> Sides:
    return Sides(
        lambda: bench(rig, "connect", "--count", 5000)["perSecond"],
        each_ucx(lambda version: version.connections_per_second(rig, ucx.OVER_TCP, 500)),
    )


def tcp_latency(rig: Rig) -> Sides:
    def weft() -> float:
        result = bench(rig, "latency", "--count", 50_000, flags=SPIN)
        return 1e6 * seconds(result["elapsed"]) / int(result["count"]) / 2

    peers = each_ucx(lambda version: version.perftest(rig, "tag_lat", 8, 50_000).half_round_trip_us)
    return Sides(weft, peers)


def tcp_rate(rig: Rig) -> Sides:
    def peer(version: ucx.Ucx) -> float:
        return version.perftest(rig, "tag_bw", 64, 300_000).messages_per_second

    return Sides(
        lambda: bench(rig, "rate", "--one-way", "--duration", "1s")["perSecond"],
        each_ucx(peer, ucx.COALESCING),
    )


def tcp_bandwidth(rig: Rig) -> Sides:
    def peer(version: ucx.Ucx) -> float:
        return version.perftest(rig, "tag_bw", MIB, 3000).messages_per_second * MIB / 1e6

    return Sides(
        lambda: bench(rig, "bandwidth", "--one-way", "--count", 3000)["bytesPerSecond"] / 1e6,
        each_ucx(peer, ucx.PUTTING),
    )


def cmtime(rig: Rig, count: int) -> float:
    port = next(rig.ports)
    with rig.server.running(Command(["cmtime", "-p", port, "-b", rig.server.address])):
        listeners = Command(["rdma", "resource", "show", "cm_id"])
        wait_until(lambda: f":{port} " in rig.server.run(listeners), "cmtime")
        output = rig.client.run(
            Command(["cmtime", "-p", port, "-s", rig.server.address, "-c", count])
        )
    steps = (line.split(":")[1].split() for line in output.splitlines() if " : " in line)
    return count / sum(float(step[0]) / 1e3 for step in steps)


def roce_connect(rig: Rig) -> Sides:
    debian = ucx.Ucx(ucx.DEBIAN)
    return Sides(
        lambda: bench(rig, "connect", "--count", 100)["perSecond"],
        {debian.name: retried(lambda: debian.connections_per_second(rig, ucx.OVER_VERBS, 30))},
        {"`cmtime`, pipelined and without data": lambda: cmtime(rig, 100)},
    )


def roce_bandwidth(rig: Rig) -> Sides:
    size, count = 64 << 10, 300

    def weft() -> float:
        work = ["--one-way", "--size", size, "--count", count, "--duration", "1m"]
        return float(bench(rig, "bandwidth", *work)["bytesPerSecond"]) / 1e6

    def peer(depth: int) -> float:
        port = next(rig.ports)
        work = ["-s", size, "-n", count, "-t", depth]
        program = ["ib_send_bw", "-x", 1, "-F", "-N", *work, "-p", port]
        output = rig.client_of(Command(program), port, Command([*program, rig.server.address]))
        return number_in(output, rf"^\s*{size}\s+{count}\s+\S+\s+(\S+)") * MIB / 1e6

    # weft's window, and its own default.
    return Sides(weft, {f"`ib_send_bw -t {depth}`": partial(peer, depth) for depth in (16, 128)})


ROWS = [
    Row("tcp-connect", "Connect, echo 8 bytes, close; TCP", "/s", 5, tcp_connect, ("ucx",)),
    Row(
        "tcp-latency",
        "Tagged 8 bytes, half a round trip; TCP, both polling",
        "µs",
        1,
        tcp_latency,
        ("ucx",),
        lower_is_better=True,
    ),
    Row("tcp-rate", "Tagged 64 bytes, one way; TCP", "/s", 5, tcp_rate, ("ucx",)),
    Row("tcp-bandwidth", "Tagged 1 MiB, one way; TCP", "MB/s", 1, tcp_bandwidth, ("ucx",)),
    Row(
        "roce-connect",
        "Connect, echo 8 bytes, close; RC, emulated",
        "/s",
        3,
        roce_connect,
        ("ucx",),
        Lab.ROCE,
    ),
    Row(
        "roce-bandwidth",
        "64 KiB, one way; RC, emulated",
        "MB/s",
        0.9,
        roce_bandwidth,
        ("perftest",),
        Lab.ROCE,
    ),
]
