"""Starts programs, on this machine or on the Soft-RoCE lab's second guest."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import IO, cast

# Long enough for the slowest run in an emulated guest.
PATIENCE_SECONDS = 120
AGENT_ADDRESS = ("192.0.2.2", 7999)
# The guests' cable joins nothing else, so this guards nothing.
AGENT_KEY = b"weft-bench"
TCP_LISTEN = "0A"


class Failure(Exception):
    """A run that gave no figure."""


@dataclass(frozen=True)
class Command:
    argv: Sequence[object]
    env: dict[str, str] = field(default_factory=dict)
    # The index of the one core that it may use, among those that this process may.
    core: int | None = None
    patience_seconds: int = PATIENCE_SECONDS


def wait_until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise Failure(f"gave up waiting for {what}")
        time.sleep(0.05)


@contextmanager
def on_one_core() -> Iterator[None]:
    """For this process, and those that it starts meanwhile."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


class Processes:
    """One machine's programs. It takes and gives plain values, so it can be called remotely."""

    def __init__(self) -> None:
        self.started: dict[int, tuple[subprocess.Popen[bytes], IO[bytes]]] = {}

    def start(self, command: Command) -> int:
        argv = [str(word) for word in command.argv]
        if command.core is not None:
            cores = sorted(os.sched_getaffinity(0))
            argv = ["taskset", "--cpu-list", str(cores[command.core % len(cores)]), *argv]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("WEFT_")}
        output = tempfile.TemporaryFile()  # noqa: SIM115 (`stop` closes it)
        process = subprocess.Popen(
            argv,
            env=inherited | command.env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        self.started[process.pid] = (process, output)
        return process.pid

    def output(self, pid: int) -> str:
        return os.pread(self.started[pid][1].fileno(), 1 << 26, 0).decode(errors="replace")

    def wait(self, pid: int, seconds: int = PATIENCE_SECONDS) -> str:
        """Gives its output, once it has succeeded."""
        process = self.started[pid][0]
        try:
            status: int | None = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        if status != 0:
            ending = "did not end" if status is None else f"exited with {status}"
            raise Failure(f"{process.args!r} {ending}:\n{self.output(pid)[-2000:]}")
        return self.output(pid)

    def wait_for_text(self, pid: int, text: str) -> None:
        wait_until(lambda: text in self._output_while_running(pid), repr(text))

    def wait_for_port(self, pid: int, port: int) -> None:
        def is_listening() -> bool:
            self._output_while_running(pid)
            tables = (Path("/proc/net", name).read_text() for name in ("tcp", "tcp6"))
            rows = (line.split() for table in tables for line in table.splitlines())
            return any(row[1].endswith(f":{port:04X}") and row[3] == TCP_LISTEN for row in rows)

        wait_until(is_listening, f"port {port}")

    def stop(self, pid: int) -> None:
        process, output = self.started.pop(pid)
        process.terminate()
        try:
            process.wait(15)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        output.close()

    def _output_while_running(self, pid: int) -> str:
        if self.started[pid][0].poll() is not None:
            raise Failure(f"a server ended early:\n{self.output(pid)[-2000:]}")
        return self.output(pid)


@dataclass(frozen=True)
class Host:
    address: str
    processes: Processes

    @contextmanager
    def running(self, command: Command) -> Iterator[int]:
        pid = self.processes.start(command)
        try:
            yield pid
        finally:
            self.processes.stop(pid)

    def run(self, command: Command) -> str:
        with self.running(command) as pid:
            return self.processes.wait(pid, command.patience_seconds)


class Agent(BaseManager):
    """Lets the first guest start programs on the second."""


def serve_as_agent() -> None:
    Agent.register("processes", Processes)
    Agent(AGENT_ADDRESS, AGENT_KEY).get_server().serve_forever()


def second_guest() -> Host:
    Agent.register("processes")
    agent = Agent(AGENT_ADDRESS, AGENT_KEY)

    def is_connected() -> bool:
        try:
            agent.connect()
        except OSError:
            return False
        return True

    wait_until(is_connected, "the second guest")
    return Host(AGENT_ADDRESS[0], cast(Processes, agent.processes()))  # type: ignore[attr-defined]
