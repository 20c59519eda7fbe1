"""weft's side: the shipped daemon, with its default settings unless a row says otherwise."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from .hosts import PATIENCE_SECONDS, Command, Host
from .rows import Rig, number_in

SPIN = ("--set", "worker.poll=spin")


@dataclass(frozen=True)
class Daemon:
    rig: Rig
    host: Host
    socket: Path
    pid: int

    def weftctl(self, *words: object) -> Command:
        return Command([self.rig.programs / "weftctl", "-s", f"unix:{self.socket}", *words])

    def ask(self, *words: object) -> Any:  # noqa: ANN401 (it is JSON)
        return json.loads(self.host.run(self.weftctl("-o", "json", *words)) or "null")

    def http_port(self) -> int:
        output = self.host.processes.output(self.pid)
        return int(number_in(output, r"HTTP on 127\.0\.0\.1:(\d+)"))

    def metric(self, series: str) -> float:
        return number_in(self.scrape(), rf"^{re.escape(series)} (\S+)")

    def total(self, names: str) -> float:
        """The sum of every series whose name matches this pattern."""
        values = re.findall(rf"^{names}(?:{{.*}})? (\S+)", self.scrape(), re.MULTILINE)
        return sum(map(float, values))

    def scrape(self) -> str:
        """Only for a daemon on this machine, as is `processor_seconds`."""
        with closing(HTTPConnection("127.0.0.1", self.http_port(), PATIENCE_SECONDS)) as http:
            http.request("GET", "/metrics")
            return http.getresponse().read().decode()

    def processor_seconds(self) -> float:
        user, system = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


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
