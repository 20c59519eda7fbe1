"""What stock programs lose while weftd and weft-tracer watch them, and what that costs weftd."""

import re
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .api import expect
from .hosts import Command, wait_until
from .rows import Lab, Rig, Row, Sides, number_in, retried
from .weftd import Daemon, daemon

MIB = 1 << 20
QUEUE_PAIRS = 10_000
QUERY_SECONDS = 0.0002
# weftd reads that many once in this time, while nothing goes wrong.
PERIOD_SECONDS = 200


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


@dataclass(frozen=True)
class Cost:
    core_percent: float
    mebibytes: float
    adapter_percent: float


def beside_adapter(rig: Rig, queue_pairs: int) -> Daemon:
    """A daemon that has read the queue pairs of a simulated adapter once."""
    owner = rig.stack.enter_context(rig.client.running(Command(["sleep", "infinity"])))
    script = """mount -t tmpfs none /sys/class && mkdir -p /sys/class/infiniband/sim0/ports/1 &&
        echo 4: ACTIVE >/sys/class/infiniband/sim0/ports/1/state && exec env "$@" """
    through = (
        *("unshare", "--mount", "sh", "-c", script, "sh"),
        f"LD_PRELOAD={rig.compiled('adapter', '-shared', '-fPIC')}",
        f"ADAPTER_OWNER={owner}",
        f"ADAPTER_QUEUE_PAIRS={queue_pairs}",
    )
    weftd = rig.stack.enter_context(daemon(rig, rig.client, through=through))

    def has_read_them() -> bool:
        jobs = weftd.ask("job", "list").get("jobs", [])
        return [job.get("openQueuePairs") for job in jobs] == [queue_pairs]

    wait_until(has_read_them, "weftd to list the job")
    return weftd


def resident_bytes(weftd: Daemon) -> float:
    return 1024 * number_in(Path(f"/proc/{weftd.pid}/status").read_text(), r"^VmHWM:\s*(\d+)")


def cost_of_many(rig: Rig) -> Cost:
    few, many = beside_adapter(rig, 1), beside_adapter(rig, QUEUE_PAIRS)

    def queries() -> int:
        return int(re.findall(r"adapter: (\d+) queries", rig.client.processes.output(many.pid))[-1])

    start, used, asked = time.monotonic(), many.processor_seconds(), queries()
    time.sleep(PERIOD_SECONDS - 10)
    wait_until(lambda: queries() > asked, "the next reading")
    # What it then does with the reading counts too.
    time.sleep(2)
    percent = 100 / (time.monotonic() - start)
    used, asked = many.processor_seconds() - used, queries() - asked
    grown = resident_bytes(many) - resident_bytes(few)
    expect("progressTime" in many.ask("job", "list")["jobs"][0], "the job was not seen to move")
    return Cost(used * percent, grown / MIB, asked * QUERY_SECONDS * percent)


# One run gives the figures of three rows.
COSTS: list[Cost] = []


def many_row(name: str, what: str, unit: str, target: float, part: Callable[[Cost], float]) -> Row:
    def prepare(rig: Rig) -> Sides:
        if not COSTS:
            COSTS.append(cost_of_many(rig))
        return Sides(lambda: part(COSTS[0]), {})

    work = f"{what}, with {QUEUE_PAIRS:,} busy queue pairs; simulated adapter"
    return Row(name, work, unit, target, prepare, lower_is_better=True, absolute=True, runs=1)


ROWS = [
    many_row("many-cpu", "weftd's share of a core", "%", 1, lambda it: it.core_percent),
    many_row(
        "many-memory", "weftd's peak memory over that with one", "MiB", 20, lambda it: it.mebibytes
    ),
    many_row(
        "many-commands", "The adapter's time for commands", "%", 5, lambda it: it.adapter_percent
    ),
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
