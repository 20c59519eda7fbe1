"""What stock programs lose while weftd and weft-tracer watch them, and what that costs weftd."""

import os
import re
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .api import expect
from .costs import preloaded
from .hosts import Command, wait_until
from .rows import Lab, Rig, Row, Sides, number_in
from .weftd import Daemon, daemon

MIB = 1 << 20
QUEUE_PAIRS = 10_000
QUERY_SECONDS = 0.0002
# weftd reads that many once in this time, while nothing goes wrong.
PERIOD_SECONDS = 200
KPROBES = Path("/sys/kernel/debug/kprobes/enabled")


def sides(work: Callable[[Rig], float], program: str, rig: Rig) -> Sides:
    """weft stays up for the row, so that its start does not count."""
    host = rig.client
    if not KPROBES.exists():
        host.run(Command(["mount", "-t", "debugfs", "debugfs", KPROBES.parents[1]]))
    tracer = rig.stack.enter_context(host.running(Command([rig.programs / "weft-tracer"])))
    host.processes.wait_for_text(tracer, "rdma_disconnect is attached")
    weftd = rig.stack.enter_context(daemon(rig, host))

    def switch(has_probes: bool, order: signal.Signals) -> None:
        KPROBES.write_text(str(int(has_probes)))
        for pid in (tracer, weftd.pid):
            os.kill(pid, order)

    def stopped(has_probes: bool) -> float:
        switch(has_probes, signal.SIGSTOP)
        try:
            return work(rig)
        finally:
            switch(True, signal.SIGCONT)
            # weft catches up, which is no part of the next run.
            time.sleep(1)

    def has_seen_it() -> bool:
        jobs = weftd.ask("job", "list", "--ended").get("jobs", [])
        return any(job["command"] == program and "peers" in job for job in jobs)

    work(rig)
    wait_until(has_seen_it, f"weftd to list {program}")
    unwatched, probed = partial(stopped, has_probes=False), partial(stopped, has_probes=True)
    return Sides(partial(work, rig), {"Unwatched": unwatched}, {"With only the probes": probed})


def cmtime(has_costs: bool, rig: Rig) -> float:
    count, port = 100, next(rig.ports)
    program = [*(preloaded(rig) if has_costs else ()), "cmtime", "-p", port, "-c", count]
    listeners = Command(["rdma", "resource", "show", "cm_id"])
    with rig.server.running(Command(program)) as pid:
        wait_until(lambda: f":{port} " in rig.server.run(listeners), "cmtime to listen")
        client = Command([*program, "-s", rig.server.address])
        output = rig.run_against(pid, client)
    steps = ("resolve addr", "resolve route", "create qp", "connect", "disconnect", "destroy")
    return 1e3 * count / sum(number_in(output, rf"^{step}\s*:\s*([\d.]+)") for step in steps)


def write_bandwidth(rig: Rig) -> float:
    size, count, port = 64 << 10, 2000, next(rig.ports)
    program = ["ib_write_bw", "-x", 1, "-F", "-N", "-s", size, "-n", count, "-t", 16, "-p", port]
    output = rig.client_of(Command(program), port, Command([*program, rig.server.address]))
    return number_in(output, rf"^\s*{size}\s+{count}\s+\S+\s+(\S+)") * MIB / 1e6


@dataclass(frozen=True)
class Cost:
    core_percent: float
    mebibytes: float
    adapter_percent: float


def adapter(rig: Rig, queue_pairs: int) -> tuple[object, ...]:
    """A command that runs its arguments beside a simulated adapter, on which a job is busy."""
    owner = rig.stack.enter_context(rig.client.running(Command(["sleep", "infinity"])))
    script = """mount -t tmpfs none /sys/class && mkdir -p /sys/class/infiniband/sim0/ports/1 &&
        echo 4: ACTIVE >/sys/class/infiniband/sim0/ports/1/state && exec env "$@" """
    return (
        *("unshare", "--mount", "sh", "-c", script, "sh"),
        f"LD_PRELOAD={rig.compiled('adapter', '-shared', '-fPIC')}",
        f"ADAPTER_OWNER={owner}",
        f"ADAPTER_QUEUE_PAIRS={queue_pairs}",
    )


def wait_for_job(weftd: Daemon, queue_pairs: int) -> None:
    def has_read_them() -> bool:
        jobs = weftd.ask("job", "list").get("jobs", [])
        return [job.get("openQueuePairs") for job in jobs] == [queue_pairs]

    wait_until(has_read_them, "weftd to list the job")


def beside_adapter(rig: Rig, queue_pairs: int) -> Daemon:
    weftd = rig.stack.enter_context(daemon(rig, rig.client, through=adapter(rig, queue_pairs)))
    wait_for_job(weftd, queue_pairs)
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


def watched_row(name: str, what: str, unit: str, work: Callable[[Rig], float], program: str) -> Row:
    what += ", on weft's core; counted"
    prepare = partial(sides, work, program)
    return Row(f"watched-{name}", what, unit, 0.97, prepare, ("perftest",), Lab.COUNTED)


ROWS = [
    many_row("many-cpu", "weftd's share of a core", "%", 1, lambda it: it.core_percent),
    many_row(
        "many-memory", "weftd's peak memory over that with one", "MiB", 20, lambda it: it.mebibytes
    ),
    many_row(
        "many-commands", "The adapter's time for commands", "%", 5, lambda it: it.adapter_percent
    ),
    watched_row("connect", "`cmtime`, 100 connections", "/s", partial(cmtime, False), "cmtime"),
    watched_row(
        "adapter", "The same, with an adapter's costs", "/s", partial(cmtime, True), "cmtime"
    ),
    watched_row("bandwidth", "`ib_write_bw`, 64 KiB", "MB/s", write_bandwidth, "ib_write_bw"),
]
