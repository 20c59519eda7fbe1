"""weft on Soft-RoCE, with a preload that simulates an adapter's costs."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .hosts import Command, Failure, wait_until
from .rows import Lab, Rig, Row, Sides, number_in, retried
from .weftd import Daemon, daemon

ACCEPTS = 1000
SIZES = [16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20]
BYTES_OF_EACH_SIZE = 16 << 20
# Twice the operations that are under way at once.
LEAST_COUNT = 32
# Both ends share the counted guest's one core.
SLEEP = ("--set", "worker.poll=sleep")


def preloaded(rig: Rig, log: Path | None = None) -> tuple[object, ...]:
    """A command that runs its arguments with an adapter's costs."""
    library = rig.compiled("adapter_costs", "-shared", "-fPIC")
    return ("env", f"LD_PRELOAD={library}", *([f"ADAPTER_LOG={log}"] if log else []))


def new_log(rig: Rig) -> Path:
    return Path(tempfile.mkdtemp(dir=rig.scratch), "calls")


def longest_turn_ms(log: Path) -> float:
    turns: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for thread, turn, call, microseconds, _ in map(str.split, log.read_text().splitlines()):
        if thread == "weft-worker":
            turns[turn][call] += int(microseconds)
    longest = max(turns.values(), key=Counter.total)
    print(f"the longest turn, in µs: {dict(longest)}", file=sys.stderr, flush=True)
    return longest.total() / 1000


def accepts_per_second(rig: Rig, port: int) -> float:
    """cmtime on the second guest sends all of its requests at once to a server on the first."""
    where = ["-s", rig.client.address, "-p", port]
    output = rig.server.run(Command(["cmtime", *where, "-c", ACCEPTS], patience_seconds=300))
    if "error" in output or "failure" in output:
        raise Failure(f"cmtime did not make every connection:\n{output[-2000:]}")
    return 1000 * ACCEPTS / number_in(output, r"^connect\s*:\s*(\d+\.\d\d)")


def cmtime_server(rig: Rig) -> float:
    port = next(rig.ports)

    def is_listening() -> bool:
        return f":{port} " in subprocess.check_output(["rdma", "res", "show", "cm_id"], text=True)

    server = Command(
        [*preloaded(rig, new_log(rig)), "cmtime", "-b", rig.client.address, "-p", port]
    )
    with rig.client.running(server):
        wait_until(is_listening, "cmtime")
        return accepts_per_second(rig, port)


@contextmanager
def probed(rig: Rig, log: Path) -> Iterator[Daemon]:
    """A daemon on the first guest, in a mesh with one on the second."""
    port = next(rig.ports)
    near, far = (f"{host.address}:{port}" for host in (rig.client, rig.server))
    mesh = ("--set", "messaging.allow_unauthenticated=true", "--set", f"mesh.peers={near},{far}")
    costs = preloaded(rig, log)
    with (
        daemon(
            rig, rig.client, "--name", "a", "--peer-listen", near, *mesh, through=costs
        ) as weftd,
        daemon(rig, rig.server, "--name", "b", "--peer-listen", far, *mesh),
    ):
        yield weftd


@dataclass(frozen=True)
class Flood:
    per_second: float
    longest_turn_ms: float
    lost_probes: float


def flood(rig: Rig) -> Flood:
    log, port = new_log(rig), next(rig.ports)
    with probed(rig, log) as weftd:
        answered = partial(weftd.total, "weft_probe_answered_total")
        lost = partial(weftd.total, "weft_probe_(?:lost|stalled)_total")
        weftd.ask("listener", "create", "in", f"{rig.client.address}:{port}", "--protocol", "raw")
        wait_until(lambda: answered() > 0, "the first probe")
        log.write_text("")
        before = lost()
        rate = accepts_per_second(rig, port)
        # A probe counts as lost after 5 s, in which 25 more are sent.
        enough = answered() + 30
        wait_until(lambda: answered() >= enough, "the last probes")
        return Flood(rate, longest_turn_ms(log), lost() - before)


def accept_rate(rig: Rig) -> Sides:
    peer = retried(partial(cmtime_server, rig))
    return Sides(lambda: flood(rig).per_second, {"`cmtime`": peer})


@contextmanager
def echoing(rig: Rig) -> Iterator[str]:
    """The address of a listener whose clients may write to `data`."""
    address = f"{rig.server.address}:{next(rig.ports)}"
    with daemon(rig, rig.server, *SLEEP, through=preloaded(rig)) as server:
        server.ask("listener", "create", "echo", address, "--echo")
        server.ask("region", "create", "data", max(SIZES))
        server.ask("region", "grant", "data", "--listener", "echo", "--rights", "write", "--public")
        yield address


def worst_size(log: Path, bytes_per_second: Callable[[int, int], float]) -> float:
    """The lowest ratio of a size's rate to that of a smaller size. `log` is the sender's."""

    def rate(size: int) -> float:
        log.write_text("")
        found = bytes_per_second(size, max(BYTES_OF_EACH_SIZE // size, LEAST_COUNT))
        if log.read_text().count(" ibv_reg_mr ") >= LEAST_COUNT // 2:
            raise Failure(f"operations of {size} bytes registered memory")
        return found

    rates = list(map(rate, SIZES))
    shown = (f"{size >> 10} KiB {rate / 1e6:.3g}" for size, rate in zip(SIZES, rates, strict=True))
    print(f"MB/s: {', '.join(shown)}", file=sys.stderr, flush=True)
    return min(rates[index] / max(rates[:index]) for index in range(1, len(rates)))


def message_sizes(rig: Rig) -> float:
    log = new_log(rig)
    with (
        echoing(rig) as address,
        daemon(rig, rig.client, *SLEEP, through=preloaded(rig, log)) as client,
    ):

        def rate(size: int, count: int) -> float:
            work = ["--one-way", "--size", size, "--count", count, "--duration", "100s"]
            found = client.ask("bench", "bandwidth", address, *work, "--transport", "verbs")
            return float(found["result"]["bytesPerSecond"])

        return worst_size(log, rate)


def put_sizes(rig: Rig) -> float:
    log = new_log(rig)
    with echoing(rig) as address:
        puts = [*preloaded(rig, log), rig.programs / "examples" / "puts", address, "data"]
        return worst_size(log, lambda *work: float(rig.client.run(Command([*puts, *work]))))


def burst_retries(rig: Rig) -> float:
    """The receiver is stopped for 200 ms at a time, and runs for 50 ms in between."""
    counter = Path("/sys/class/infiniband/rxe0/ports/1/hw_counters/send_rnr_err")
    address = f"{rig.client.address}:{next(rig.ports)}"
    work = ["--one-way", "--size", 8, "--count", 2000, "--window", 1, "--duration", "100s"]
    with (
        daemon(rig, rig.client, *SLEEP) as receiver,
        daemon(rig, rig.server) as sender,
        ThreadPoolExecutor() as threads,
    ):
        receiver.ask("listener", "create", "echo", address, "--echo")
        before = int(counter.read_text())
        burst = threads.submit(sender.ask, "bench", "rate", address, *work, "--transport", "verbs")
        while not burst.done():
            os.kill(receiver.pid, signal.SIGSTOP)
            time.sleep(0.2)
            os.kill(receiver.pid, signal.SIGCONT)
            time.sleep(0.05)
        if int(burst.result()["result"]["count"]) != 2000:
            raise Failure("the burst did not finish in time")
        return int(counter.read_text()) - before


def alone(run: Callable[[Rig], float]) -> Callable[[Rig], Sides]:
    return lambda rig: Sides(partial(run, rig), {})


def at_most(name: str, work: str, unit: str, target: float, run: Callable[[Rig], float]) -> Row:
    return Row(
        name,
        work,
        unit,
        target,
        alone(run),
        (),
        Lab.ROCE,
        lower_is_better=True,
        absolute=True,
        runs=3,
    )


def sizes(name: str, what: str, run: Callable[[Rig], float]) -> Row:
    work = f"{what} of 16 KiB to 4 MiB, the worst size's bytes a second; counted, simulated costs"
    # Equally fast sizes still differ a little, and the figure is the worst of ten ratios.
    unit = "of a smaller size's"
    return Row(name, work, unit, 0.97, alone(run), lab=Lab.COUNTED, absolute=True, runs=1)


FLOOD = f"{ACCEPTS:,} raw accepts at once; RC, emulated, simulated costs"
ROWS = [
    Row("costs-accept-rate", FLOOD, "/s", 0.8, accept_rate, lab=Lab.ROCE, runs=3),
    at_most(
        "costs-accept-turn",
        f"The worker's longest wait for the adapter in one turn, with {FLOOD}",
        "ms",
        10,
        lambda rig: flood(rig).longest_turn_ms,
    ),
    at_most(
        "costs-accept-probes",
        f"Probes that are lost or stalled, with {FLOOD}",
        "probes",
        0,
        lambda rig: flood(rig).lost_probes,
    ),
    sizes("costs-message-sizes", "Messages", message_sizes),
    sizes("costs-put-sizes", "Puts", put_sizes),
    at_most(
        "costs-burst",
        "Receiver-not-ready retries of 2,000 small messages to a worker that sleeps; RC, emulated",
        "retries",
        0,
        burst_retries,
    ),
]
