"""weft's side: the shipped daemon, with its default settings unless a row says otherwise."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .hosts import Command, Host
from .rows import Rig

SPIN = ("--set", "worker.poll=spin")


@dataclass(frozen=True)
class Daemon:
    rig: Rig
    host: Host
    socket: Path
    pid: int

    def ask(self, *words: object) -> Any:  # noqa: ANN401 (it is JSON)
        weftctl = [self.rig.programs / "weftctl", "-s", f"unix:{self.socket}", "-o", "json"]
        return json.loads(self.host.run(Command([*weftctl, *words])) or "null")


@contextmanager
def daemon(
    rig: Rig, host: Host, *flags: object, core: int | None = None, through: tuple[object, ...] = ()
) -> Iterator[Daemon]:
    """`through` is a command that runs its arguments, such as one that enters a lab."""
    state = Path(tempfile.mkdtemp(dir=rig.scratch))
    socket = state / "weftd.sock"
    places = ["--state-dir", state, "--grpc", f"unix:{socket}", "--http", "127.0.0.1:0"]
    command = Command([*through, rig.programs / "weftd", *places, *flags], core=core)
    with host.running(command) as pid:
        host.processes.wait_for_text(pid, "HTTP on ")
        yield Daemon(rig, host, socket, pid)


def seconds(duration: str) -> float:
    """Reads a duration in protobuf's JSON form."""
    return float(duration.removesuffix("s"))
