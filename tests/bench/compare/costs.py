"""weft on Soft-RoCE, with a preload that simulates an adapter's costs."""

import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .hosts import Command, Failure, wait_until
from .rows import Lab, Rig, Row, Sides, number_in, retried
from .weftd import Daemon, daemon

ACCEPTS = 1000


def preloaded(rig: Rig, log: Path | None = None) -> tuple[object, ...]:
    """A command that runs its arguments with an adapter's costs."""
    library = rig.compiled("adapter_costs", "-shared", "-fPIC")
    return ("env", f"LD_PRELOAD={library}", *([f"ADAPTER_LOG={log}"] if log else []))


def new_log(rig: Rig) -> Path:
    return Path(tempfile.mkdtemp(dir=rig.scratch), "calls")


def longest_turn_ms(log: Path) -> float:
    turns: Counter[str] = Counter()
    for thread, turn, _, microseconds, _ in map(str.split, log.read_text().splitlines()):
        if thread == "weft-worker":
            turns[turn] += int(microseconds)
    return max(turns.values()) / 1000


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
]
