"""Chooses rows, enters the lab of each, and prints the table."""

import argparse
import dataclasses
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from grpc import RpcError

from . import (
    connections,
    control,
    costs,
    datagrams,
    fleet,
    idle,
    incidents,
    paths,
    scaling,
    table,
    ucx,
    watching,
)
from .hosts import Failure, Host, Processes, second_guest, serve_as_agent
from .rows import LAB, Lab, Rig, Row, Samples, measure

ROWS = [
    row
    for module in (
        connections,
        costs,
        datagrams,
        paths,
        scaling,
        control,
        watching,
        idle,
        fleet,
        incidents,
    )
    for row in module.ROWS
]
# The emulator would count each byte that a string instruction copies.
COUNTING = ("LAB_ICOUNT=1", "LAB_CPU=max,erms=off,fsrm=off")
# Not /tmp, which is often in memory, where a commit costs nothing.
SCRATCH = os.environ.get("TMPDIR", "/var/tmp")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="compare",
        description="Exits 1 if a row fails to run, or misses its target.",
        epilog=f"rows: {' '.join(row.name for row in ROWS)}",
    )
    parser.add_argument("programs", type=Path, help="holds release builds of weft's programs")
    parser.add_argument("rows", nargs="*", help="names of rows, or their beginnings")
    parser.add_argument("--runs", type=int, help="of each side (default: 5 to 15, by the row)")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--agent", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()
    for name in arguments.rows:
        if not any(row.name.startswith(name) for row in ROWS):
            parser.error(f"no row begins with {name!r}; see --help")
    if arguments.runs is not None and arguments.runs < 1:
        parser.error("--runs must be at least 1")
    return arguments


def run_inside(rows: list[Row], programs: Path, runs: int | None, shared: Path) -> None:
    """Measures rows of the lab that this process is in, and leaves their samples in `shared`."""
    if rows[0].lab is Lab.ROCE:
        client, server = Host("192.0.2.1", Processes()), second_guest()
    elif rows[0].lab is Lab.COUNTED:
        client = server = Host("192.0.2.1", Processes())
    else:
        client = server = Host("127.0.0.1", Processes())
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory(prefix="weft-bench.", dir=SCRATCH) as scratch:
        rig = Rig(programs, shared, Path(scratch), client, server)
        for row in rows:
            try:
                samples = dataclasses.asdict(measure(row, rig, runs))
                (shared / f"{row.name}.json").write_text(json.dumps(samples))
            except (Failure, RpcError) as failure:
                print(f"{row.name}: {failure}", file=sys.stderr, flush=True)


def run_in_labs(rows: list[Row], programs: Path, runs: int | None, shared: Path) -> None:
    this = [sys.executable, "-B", "-m", "compare", str(programs)]
    for lab in Lab:
        names = [row.name for row in rows if row.lab is lab]
        inside = [*this, *names, f"--inside={shared}", *([f"--runs={runs}"] if runs else [])]
        agent = shlex.join([*this, "--agent"])
        command = {
            Lab.LOOPBACK: ["unshare", "--map-root-user", "--net", *inside],
            Lab.ROCE: [str(LAB / "roce-vm"), "--peer", agent, shlex.join(inside)],
            Lab.COUNTED: ["env", *COUNTING, str(LAB / "roce-vm"), shlex.join(inside)],
        }[lab]
        if names:
            env = {"LAB_TIMEOUT": "3600"} | os.environ | {"OUT": str(shared)}
            subprocess.run(command, env=env, cwd=LAB.parent / "bench", stdout=sys.stderr)


def compare(rows: list[Row], programs: Path, runs: int | None) -> bool:
    needs = {"network"} | {need for row in rows for need in row.needs}
    needs |= {"roce" for row in rows if row.lab is not Lab.LOOPBACK}
    subprocess.run([LAB.parent / "setup", *sorted(needs)], stdout=sys.stderr, check=True)
    with tempfile.TemporaryDirectory(prefix="weft-bench.") as folder:
        shared = Path(folder)
        for version in ucx.installed() if "ucx" in needs else []:
            version.build(shared)
        run_in_labs(rows, programs, runs, shared)
        print(table.HEADER)
        all_hold = True
        for row in rows:
            file = shared / f"{row.name}.json"
            samples = Samples(**json.loads(file.read_text())) if file.exists() else None
            print(table.line(row, samples) if samples else f"| `{row.name}` | failed to run |")
            all_hold &= samples is not None and table.holds(row, samples)
    return all_hold


def main() -> None:
    arguments = parse_arguments()
    programs = arguments.programs.resolve()
    if arguments.agent:
        serve_as_agent()
    elif arguments.inside:
        rows = [row for row in ROWS if row.name in arguments.rows]
        run_inside(rows, programs, arguments.runs, arguments.inside)
    else:
        rows = [row for row in ROWS if row.name.startswith(tuple(arguments.rows) or "")]
        sys.exit(0 if compare(rows, programs, arguments.runs) else 1)


main()
