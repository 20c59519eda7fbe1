"""Servers of ibacm's socket, the fabric that they ask, and their clients."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .hosts import PATIENCE_SECONDS, Command, Failure, wait_until
from .rows import LAB, Rig, number_in
from .weftd import Daemon, daemon

NEEDS = ("rdma", "ibacm")
SOCKET_NAME = "ibacm-unix.sock"
HOST = "h5"
# A server is still busy with its start when it first answers, and the shortest runs take 0.1 s.
SETTLING_SECONDS = 0.2


@dataclass(frozen=True)
class Counters:
    queries: int
    hits: int


@dataclass(frozen=True)
class Server:
    rig: Rig
    socket: Path

    def clients(self, count: int, requests: int, lids: range, window: int = 1) -> Command:
        program = self.rig.compiled("acm_client")
        return Command([program, self.socket, count, window, requests, lids.start, len(lids)])

    def serves(self, count: int) -> int:
        """How many of that many clients it serves at once."""
        output = self.rig.client.run(self.clients(count, count, range(1, 2)))
        return int(number_in(output, r"(\d+) clients served"))

    def rate(self, count: int, requests: int, lids: range) -> float:
        output = self.rig.client.run(self.clients(count, requests, lids))
        return number_in(output, r"(\d+) per second")

    def acme_rate(self, requests: int, lid: int) -> float:
        start = time.perf_counter()
        self._acme("-f", "l", "-d", lid, "-C", requests)
        return requests / (time.perf_counter() - start)

    @contextmanager
    def expecting(self, *, queries: int = 0, hits: int = 0) -> Iterator[None]:
        """Checks the server's own counts: just so many queries, and at least the hits."""
        before = self._counters()
        yield
        after = self._counters()
        found = Counters(after.queries - before.queries, after.hits - before.hits)
        if found.queries != queries or found.hits < hits:
            raise Failure(f"expected {Counters(queries, hits)}, and the server counted {found}")

    def _counters(self) -> Counters:
        row = self._acme("-P")
        return Counters(int(number_in(row, r",(\d+),\d+$")), int(number_in(row, r",(\d+)$")))

    def _acme(self, *words: object) -> str:
        # A host would see its end too late to time it.
        argv = [str(word) for word in ("ib_acme", "-S", self.socket, *words)]
        done = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
        if done.returncode != 0 or "failed" in done.stdout:
            raise Failure(f"{argv} failed:\n{done.stdout}{done.stderr}")
        return done.stdout


def ready(rig: Rig, folder: Path) -> Server:
    server = Server(rig, folder / SOCKET_NAME)
    wait_until(lambda: server.serves(1) == 1, "the first path")
    time.sleep(SETTLING_SECONDS)
    return server


@contextmanager
def weftd(
    rig: Rig, *flags: object, through: tuple[object, ...] = ()
) -> Iterator[tuple[Daemon, Server]]:
    folder = Path(tempfile.mkdtemp(dir=rig.scratch))
    socket = ("--acm-socket", folder / SOCKET_NAME)
    with daemon(rig, rig.server, *socket, *flags, through=through) as started:
        yield started, ready(rig, folder)


class Fabric:
    """OpenSM and 1,024 simulated hosts, until the row is done. It has one server at a time."""

    def __init__(self, rig: Rig) -> None:
        self.rig, self.folder = rig, Path(tempfile.mkdtemp(dir=rig.scratch))
        rig.stack.callback(self._script, "down")
        self._script("up", 16, 32, 32)

    @contextmanager
    def weftd(self, depth: int | None = None) -> Iterator[tuple[Daemon, Server]]:
        flags = ("--set", f"sa.depth={depth}") if depth else ()
        through = (LAB / "ib-fabric", self.folder, "run", HOST)
        with weftd(self.rig, *flags, through=through) as both:
            yield both

    @contextmanager
    def ibacm(self, depth: int | None = None) -> Iterator[Server]:
        folder = Path(tempfile.mkdtemp(dir=self.rig.scratch))
        options, addresses = folder / "options", folder / "addresses"
        options.write_text("log_file /run/ibacm.log\n" + (f"sa_depth {depth}\n" if depth else ""))
        addresses.write_text(f"{HOST} ibsim0 1 default\n")
        command = Command([LAB / "ibacm", self.folder, HOST, folder, options, addresses])
        with self.rig.server.running(command):
            yield ready(self.rig, folder)
        # It dies without giving up its place at the simulator, which is the one after OpenSM's.
        self._script("console", "X 1")

    def _script(self, *words: object) -> None:
        self.rig.server.run(Command([LAB / "ib-fabric", self.folder, *words]))
