"""What both labs offer: hosts that run shell scripts, and weftd on them."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

# For anything that should happen, on a machine that may be overloaded.
PATIENCE_SECONDS = 120

# Scripts run in the host's own folder, where NAME.pid and NAME.log belong to a started program.
PRELUDE = r"""
export WEFT_SERVER=unix:$PWD/weftd.sock
start() { "${@:2}" >"$1.log" 2>&1 </dev/null & echo $! >"$1.pid"; }
signal() { kill "-$1" "$(<"$2.pid")"; }
state() { local stat; read -r stat <"/proc/$(<"$1.pid")/stat" && echo "${stat##*) }"; }
runs() { [[ $(state "$1" 2>/dev/null) == [^Z]* ]]; }
await_end() { while runs "$1"; do sleep 0.05; done; }
make_key() { (umask 077 && echo "1 $1-0123456789abcdef0123456789abcdef" >key); }
start_weftd() {
    start weftd weftd --state-dir "$PWD/state" --cluster-key-file "$PWD/key" $(<flags) \
        --peer-listen 0.0.0.0:7461 \
        --grpc "$WEFT_SERVER" --grpc 0.0.0.0:7460 --set grpc.allow_insecure_remote=true
    until grep -qs 'HTTP on ' weftd.log; do
        runs weftd || { cat weftd.log >&2 && return 1; }
        sleep 0.2
    done
}
"""


class LabError(Exception):
    """The lab did not do as it was told, so the row says nothing about weft."""


@dataclass(frozen=True)
class Finished:
    status: int
    output: str
    errors: str


class Host(ABC):
    def __init__(self, name: str, programs: Path) -> None:
        self.name = name
        self.programs = programs

    @abstractmethod
    def bash(self, script: str) -> Finished:
        """Runs it in the host's folder, for at most `PATIENCE_SECONDS`."""

    def attempt(self, script: str) -> Finished:
        return self.bash(f"set -ef\nPATH='{self.programs}':$PATH{PRELUDE}{script}")

    def run(self, script: str) -> str:
        finished = self.attempt(script)
        if finished.status != 0:
            problem = finished.errors.strip() or f"status {finished.status}"
            raise LabError(f"on {self.name}, `{script.strip()}` failed: {problem}")
        return finished.output


@dataclass(frozen=True)
class Lab:
    hosts: Mapping[str, Host]
    # Where `weftctl --nodes` runs, and its list.
    operator: Host
    nodes: str
    aliases: Mapping[str, str]

    def await_mesh(self, paths: int) -> None:
        """Waits until each node has had answers on this many paths, and nothing is blamed."""

        def is_ready() -> bool:
            shown = self.operator.attempt(f"weftctl --nodes {self.nodes} -o json mesh")
            return shown.status == 0 and all(
                sum(int(it.get("answeredCount", 0)) >= 10 for it in node.get("paths", [])) >= paths
                for node in json.loads(shown.output)["nodes"]
            )

        wait_until("a healthy mesh", is_ready)

    def logs(self) -> str:
        """The last lines of each program that was started."""
        script = "set +f; for log in *.log; do echo $HOSTNAME $log; tail -n 25 $log; done"
        return "".join(host.attempt(script).output for host in self.hosts.values())


def aliases_of(node: str, *addresses: str) -> dict[str, str]:
    return {f"{it}{port}": node for it in (node, *addresses) for port in ("", ":7460", ":7461")}


def wait_until(what: str, holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds():
        if time.monotonic() > deadline:
            raise LabError(f"waited {PATIENCE_SECONDS} s for {what}")
        time.sleep(1)


def side_by_side(tasks: Iterable[Callable[[], T]]) -> list[T]:
    with ThreadPoolExecutor(max_workers=32) as pool:
        return [future.result() for future in [pool.submit(task) for task in tasks]]
