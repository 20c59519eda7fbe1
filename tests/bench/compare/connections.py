"""Connections, against UCX and rdma-core's own programs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from . import ucx
from .hosts import Command, Failure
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
        # A run of under a second understates its rate.
        count = 2_000_000 if version.tuning else 300_000
        return version.perftest(rig, "tag_bw", 64, count).messages_per_second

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


def bare_rdma_cm(rig: Rig, count: int) -> float:
    program = rig.compiled("cm_floor", "-lrdmacm", "-libverbs")
    where = [rig.server.address, next(rig.ports), count]
    with rig.server.running(Command([program, "server", *where])) as pid:
        rig.server.processes.wait_for_text(pid, "listening")
        output = rig.run_against(pid, Command([program, "client", *where]))
    return 1e6 / number_in(output, r"([\d.]+) us each")


def roce_connect(rig: Rig) -> Sides:
    debian = ucx.Ucx(ucx.DEBIAN)
    return Sides(
        lambda: bench(rig, "connect", "--count", 100)["perSecond"],
        {
            "bare rdma_cm": lambda: bare_rdma_cm(rig, 100),
            debian.name: retried(lambda: debian.connections_per_second(rig, ucx.OVER_VERBS, 30)),
        },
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
        rate = number_in(output, rf"^\s*{size}\s+{count}\s+\S+\s+(\S+)") * MIB / 1e6
        if rate == 0:
            raise Failure(f"ib_send_bw could not time its run:\n{output}")
        return rate

    # weft's window, and its own default.
    depths = (16, 128)
    return Sides(weft, {f"`ib_send_bw -t {it}`": retried(partial(peer, it)) for it in depths})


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
    Row("tcp-rate", "Tagged 64 bytes, one way; TCP", "/s", 5, tcp_rate, ("ucx",), runs=9),
    Row("tcp-bandwidth", "Tagged 1 MiB, one way; TCP", "MB/s", 1, tcp_bandwidth, ("ucx",), runs=15),
    Row(
        "roce-connect",
        "Connect, echo 8 bytes, close; RC, emulated",
        "/s",
        0.8,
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
