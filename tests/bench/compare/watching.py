"""What stock programs lose while weftd and weft-tracer watch them."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from .hosts import Command, wait_until
from .rows import Lab, Rig, Row, Sides, number_in, retried
from .weftd import daemon

MIB = 1 << 20


def watched(rig: Rig, work: Callable[[Rig], float]) -> float:
    with ExitStack() as stack:
        for host in (rig.client, rig.server):
            tracer = stack.enter_context(host.running(Command([rig.programs / "weft-tracer"])))
            host.processes.wait_for_text(tracer, "rdma_disconnect is attached")
            stack.enter_context(daemon(rig, host))
        return work(rig)


def sides(work: Callable[[Rig], float], rig: Rig) -> Sides:
    return Sides(retried(lambda: watched(rig, work)), {"Unwatched": retried(lambda: work(rig))})


def cmtime(rig: Rig) -> float:
    count, port = 200, next(rig.ports)
    listeners = Command(["rdma", "resource", "show", "cm_id"])
    with rig.server.running(Command(["cmtime", "-p", port, "-c", count])) as pid:
        wait_until(lambda: f":{port} " in rig.server.run(listeners), "cmtime to listen")
        client = Command(["cmtime", "-s", rig.server.address, "-p", port, "-c", count])
        output = rig.run_against(pid, client)
    steps = ("resolve addr", "resolve route", "create qp", "connect", "disconnect", "destroy")
    return 1e3 * count / sum(number_in(output, rf"^{step}\s*:\s*([\d.]+)") for step in steps)


def write_bandwidth(rig: Rig) -> float:
    size, count, port = 64 << 10, 300, next(rig.ports)
    program = ["ib_write_bw", "-x", 1, "-F", "-N", "-s", size, "-n", count, "-t", 16, "-p", port]
    output = rig.client_of(Command(program), port, Command([*program, rig.server.address]))
    return number_in(output, rf"^\s*{size}\s+{count}\s+\S+\s+(\S+)") * MIB / 1e6


ROWS = [
    Row(
        "watched-connect",
        "`cmtime`, 200 connections, with weft watching both ends; emulated",
        "/s",
        0.97,
        partial(sides, cmtime),
        lab=Lab.ROCE,
        runs=15,
    ),
    Row(
        "watched-bandwidth",
        "`ib_write_bw`, 64 KiB, with weft watching both ends; emulated",
        "MB/s",
        0.97,
        partial(sides, write_bandwidth),
        ("perftest",),
        Lab.ROCE,
        runs=15,
    ),
]
