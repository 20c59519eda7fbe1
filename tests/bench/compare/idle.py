"""What weft takes from a node on which it has nothing to do."""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import api
from .api import expect
from .hosts import Command, wait_until
from .rows import Rig, Row, Sides, number_in
from .watching import adapter, wait_for_job
from .weftd import Daemon, daemon

# One more than the mesh probes at a time, so that the node has all of its load.
NODES = 9
RAILS = 8
QUEUE_PAIRS = 1000
SCRAPE_SECONDS = 15
# Of one run.
SCRAPES = 2
OWN_CORE, OTHER_CORE = 0, 1
LOOP = "sum(range(1_000_000_000)); print(open('/proc/self/schedstat').read())"


@dataclass(frozen=True)
class Node:
    weftd: Daemon
    pids: list[int]
    # A command that runs its arguments in the node's network.
    enter: tuple[object, ...] = ()

    def scrape(self) -> None:
        url = f"http://127.0.0.1:{self.weftd.http_port()}/metrics"
        fetch = Command([*self.enter, "busybox", "wget", "-qO-", url], core=OTHER_CORE)
        expect("weft_build_info" in self.weftd.host.run(fetch), "a scrape gave no metrics")

    def per_second(self, count: Callable[[int], float]) -> float:
        start, before = time.monotonic(), sum(map(count, self.pids))
        for _ in range(SCRAPES):
            self.scrape()
            time.sleep(SCRAPE_SECONDS)
        return (sum(map(count, self.pids)) - before) / (time.monotonic() - start)

    def core_percent(self) -> float:
        # The id of a process's clock, as clock_getcpuclockid makes it. /proc has only whole ticks.
        return 100 * self.per_second(lambda pid: time.clock_gettime(~pid << 3 | 2))

    def wake_ups(self) -> float:
        def count(pid: int) -> float:
            threads = (it.read_text() for it in Path(f"/proc/{pid}/task").glob("*/status"))
            return sum(number_in(it, r"^voluntary_ctxt_switches:\s*(\d+)") for it in threads)

        return self.per_second(count)

    def mebibytes(self) -> float:
        self.core_percent()
        files = (Path(f"/proc/{pid}/status").read_text() for pid in self.pids)
        return sum(number_in(it, r"^VmRSS:\s*(\d+)") for it in files) / 1024

    def loop_delay_percent(self) -> float:
        """The loop's wait for its core. On a shared host, its whole time varies by more."""
        host, cores = self.weftd.host, sorted(os.sched_getaffinity(0))
        for pid in self.pids:
            host.run(Command(["taskset", "--all-tasks", "-cp", cores[OWN_CORE], pid]))
        output = host.run(Command([sys.executable, "-c", LOOP], core=OWN_CORE))
        running, waiting, _ = map(int, output.split())
        return 100 * waiting / running


def network(rig: Rig, number: int) -> tuple[object, ...]:
    """Makes a namespace with a cable to each bridge."""
    holder = Command(["unshare", "--net", "sh", "-c", "echo made && exec sleep infinity"])
    pid = rig.stack.enter_context(rig.client.running(holder))
    rig.client.processes.wait_for_text(pid, "made")
    enter = ("nsenter", f"--net=/proc/{pid}/ns/net")
    cables, addresses = "", "ip link set lo up\necho 1 >/proc/sys/net/ipv4/conf/all/arp_ignore\n"
    for rail in range(RAILS):
        cables += (
            f"ip link add c{pid}-{rail} up master br{rail} type veth peer eth{rail} netns {pid}\n"
        )
        addresses += f"ip link set eth{rail} up\n"
        addresses += f"ip address add 10.0.{rail}.{number}/24 dev eth{rail}\n"
    rig.client.run(Command(["sh", "-ec", cables]))
    rig.client.run(Command([*enter, "sh", "-ec", addresses]))
    return enter


def as_in_the_chart(rig: Rig) -> Node:
    for rail in range(RAILS):
        rig.client.run(Command(["ip", "link", "add", f"br{rail}", "up", "type", "bridge"]))
        rig.stack.callback(rig.client.run, Command(["ip", "link", "delete", f"br{rail}"]))
    key, socket = rig.scratch / "idle.key", rig.scratch / "tracer.sock"
    key.write_text(f"1 {os.urandom(24).hex()}\n")
    key.chmod(0o600)
    # Here it may attach no probes, and still looks for the modules as it always does.
    command = Command([rig.programs / "weft-tracer"], {"WEFT_TRACER_SOCKET": str(socket)})
    tracer = rig.stack.enter_context(rig.client.running(command))

    def start(number: int, *more: str) -> Node:
        settings = (
            f"name=n{number}",
            f"messaging.key_file={key}",
            f"messaging.listen=10.0.0.{number}:7461",
            "messaging.ports=none",
            f"mesh.peers=10.0.0.[1-{NODES}]",
            f"mesh.interfaces={','.join(f'eth{rail}' for rail in range(RAILS))}",
            *more,
        )
        enter, flags = network(rig, number), (f"--set={it}" for it in settings)
        through, core = (adapter(rig, QUEUE_PAIRS), None) if more else ((), OTHER_CORE)
        started = daemon(rig, rig.client, *flags, core=core, through=(*enter, *through))
        weftd = rig.stack.enter_context(started)
        return Node(weftd, [weftd.pid, tracer], enter)

    for number in range(2, NODES + 1):
        start(number)
    node = start(1, f"jobs.tracer_socket={socket}")
    wait_for_job(node.weftd, QUEUE_PAIRS)

    def is_probing() -> bool:
        paths = node.weftd.ask("mesh")["nodes"][0].get("paths", [])
        probed = [it for it in paths if it.get("current") and int(it.get("answeredCount", 0)) > 25]
        time.sleep(1)
        return len(probed) == (NODES - 1) * RAILS

    wait_until(is_probing, "answers on every path")
    return node


def with_listeners(rig: Rig) -> Node:
    config = rig.scratch / "listeners.toml"
    table = '[listeners.l{0}]\naddress = "127.0.0.1:{0}"\n'
    config.write_text("".join(table.format(next(rig.ports)) for _ in range(1000)))
    weftd = rig.stack.enter_context(daemon(rig, rig.client, "--config", config))
    wait_until(lambda: weftd.ask("status")["node"].get("listenerCount") == 1000, "the listeners")
    return Node(weftd, [weftd.pid])


def with_connections(rig: Rig) -> Node:
    pair = api.connect(api.start(rig), api.start(rig), 19_000)
    rig.stack.callback(pair.expect_open)
    # Their records are stored, and the first keepalives go.
    time.sleep(SCRAPE_SECONDS)
    return Node(pair.server, [pair.server.pid])


def row(
    name: str,
    what: str,
    target: tuple[float, str],
    start: Callable[[Rig], Node],
    measure: Callable[[Node], float],
) -> Row:
    def prepare(rig: Rig) -> Sides:
        return Sides(partial(measure, start(rig)), {})

    limit, unit = target
    return Row(
        f"idle-{name}", what, unit, limit, prepare, lower_is_better=True, absolute=True, runs=3
    )


CHART = f"the mesh on {RAILS} UDP rails and {QUEUE_PAIRS:,} simulated queue pairs"
CORE = (0.5, "%")
ROWS = [
    row("cpu", f"Share of a core, with {CHART}", CORE, as_in_the_chart, Node.core_percent),
    row("wake-ups", "Wake-ups, with the same", (50, "/s"), as_in_the_chart, Node.wake_ups),
    row("memory", "Resident memory, with the same", (40, "MiB"), as_in_the_chart, Node.mebibytes),
    row(
        "loop",
        "The delay of a loop of fixed work on the core of that weft",
        CORE,
        as_in_the_chart,
        Node.loop_delay_percent,
    ),
    row(
        "listeners",
        "Share of a core, with 1,000 listeners",
        CORE,
        with_listeners,
        Node.core_percent,
    ),
    row(
        "connections",
        "Share of a core, with 19,000 connections; TCP",
        CORE,
        with_connections,
        Node.core_percent,
    ),
]
