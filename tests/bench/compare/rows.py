"""What a row of the table is, and how it is measured."""

import itertools
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from .hosts import Command, Failure, Host

LAB = Path(__file__).resolve().parents[2] / "lab"


class Lab(Enum):
    # A network namespace of its own, with loopback alone.
    LOOPBACK = "loopback"
    # Two emulated guests with Soft-RoCE.
    ROCE = "roce"
    # One such guest with one core, whose clock counts instructions, whatever this machine's load.
    COUNTED = "counted"


@dataclass
class Rig:
    """What a row runs on. Whatever it enters in `stack` lasts until the row is done."""

    programs: Path
    # Holds the peers that were built for this run.
    peers: Path
    scratch: Path
    client: Host
    server: Host
    stack: ExitStack = field(default_factory=ExitStack)
    # Below the ephemeral range. A fresh one for each run, since a used one lingers.
    ports: Iterator[int] = field(default_factory=lambda: itertools.count(20000))

    def compiled(self, name: str, *libraries: str) -> Path:
        """The program of one of this folder's C files."""
        program = self.peers / name
        if not program.exists():
            source = Path(__file__).with_name(f"{name}.c")
            subprocess.run(["cc", "-O2", source, "-o", program, *libraries], check=True)
        return program

    def client_of(self, server: Command, port: int, client: Command) -> str:
        """Runs `client` once `server` listens on that TCP port, and gives its output."""
        with self.server.running(server) as pid:
            self.server.processes.wait_for_port(pid, port)
            return self.run_against(pid, client)

    def run_against(self, server_pid: int, client: Command) -> str:
        try:
            return self.client.run(client)
        except Failure as failure:
            said = self.server.processes.output(server_pid)[-2000:]
            raise Failure(f"{failure}\nIts server said:\n{said}") from None


Run = Callable[[], float]


@dataclass(frozen=True)
class Sides:
    """One run of each. The ratio is of weft's best placement to the best of the `peers`."""

    weft: Run
    peers: dict[str, Run]
    # The best of these is only shown.
    others: dict[str, Run] = field(default_factory=dict)
    # weft on other cores, where its peers have that choice too.
    placements: dict[str, Run] = field(default_factory=dict)


@dataclass(frozen=True)
class Row:
    name: str
    work: str
    unit: str
    # For weft's figure over the peer's.
    target: float
    prepare: Callable[[Rig], Sides]
    # For tests/setup.
    needs: tuple[str, ...] = ()
    lab: Lab = Lab.LOOPBACK
    lower_is_better: bool = False
    # The target is for weft's figure itself, so the row needs no peer.
    absolute: bool = False
    # Of each side. A row whose runs are short and scattered needs more for a steady median.
    runs: int = 5


@dataclass(frozen=True)
class Samples:
    weft: dict[str, list[float]]
    peers: dict[str, list[float]]
    others: dict[str, list[float]]


def measure(row: Row, rig: Rig, runs: int | None) -> Samples:
    with rig.stack:
        sides = row.prepare(rig)
        own = {"weft": sides.weft} | sides.placements
        everyone = own | sides.peers | sides.others
        figures: dict[str, list[float]] = {name: [] for name in everyone}
        for _ in range(runs or row.runs):
            for name, run in everyone.items():
                figures[name].append(run())
            latest = ", ".join(f"{name} {each[-1]:.6g}" for name, each in figures.items())
            print(f"{row.name}: {latest} {row.unit}", file=sys.stderr, flush=True)
    groups = (own, sides.peers, sides.others)
    return Samples(*({name: figures[name] for name in group} for group in groups))


def retried(run: Run) -> Run:
    """For a peer that sometimes crashes or hangs. Such a run is repeated, and not counted."""

    def again() -> float:
        for _ in range(4):
            try:
                return run()
            except Failure as failure:
                print(f"Running a peer again: {failure}", file=sys.stderr, flush=True)
        return run()

    return again


def number_in(output: str, pattern: str) -> float:
    """The pattern's first group, in the last line that has it."""
    found = re.findall(pattern, output, re.MULTILINE)
    if not found:
        raise Failure(f"nothing matches {pattern!r} in:\n{output[-2000:]}")
    return float(found[-1])
