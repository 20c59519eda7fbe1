"""weftctl and the diagnosis, from 4,000 nodes to 40,000."""

import resource
from collections.abc import Callable
from functools import partial

from . import api
from .api import expect
from .hosts import Command
from .rows import Rig, Row, Run, Sides, number_in

SMALL, LARGE = 4000, 40_000
# Ten times the nodes may cost this many times as much.
GROWTH = 15


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def nodes(rig: Rig, size: int) -> Run:
    """One daemon answers at every address. The lab's network has only loopback."""
    port = next(rig.ports)
    api.start(rig, "--grpc", f"0.0.0.0:{port}", "--set", "grpc.allow_insecure_remote=true")
    hosts = f"127.1.[1-{size // 250}].[1-250]:{port}"
    command = Command([rig.programs / "weftctl", "--nodes", hosts, "listener", "list"])

    def run() -> float:
        before = children_seconds()
        expect(f"({size} nodes)" in rig.client.run(command), "some daemons gave no answer")
        return children_seconds() - before

    return run


def diagnosis(rig: Rig, size: int) -> Run:
    command = Command([rig.programs / "examples" / "mesh", size])
    return lambda: number_in(rig.client.run(command), r"in (\S+) seconds")


def growth(measure: Callable[[Rig, int], Run], rig: Rig) -> Sides:
    return Sides(measure(rig, LARGE), {f"At {SMALL:,}": measure(rig, SMALL)})


MESH = f"The mesh's diagnosis of {LARGE:,} nodes with two rails and 202 faults; simulated"

ROWS = [
    Row(
        "fleet-nodes",
        f"Processor time of `weftctl --nodes` on {LARGE:,} loopback addresses",
        "s",
        GROWTH,
        partial(growth, nodes),
        lower_is_better=True,
        runs=3,
    ),
    Row("fleet-mesh-growth", MESH, "s", GROWTH, partial(growth, diagnosis), lower_is_better=True),
    Row(
        "fleet-mesh-time",
        MESH,
        "s",
        2,
        lambda rig: Sides(diagnosis(rig, LARGE), {}),
        lower_is_better=True,
        absolute=True,
    ),
]
