"""Two Soft-RoCE guests, driven over serial ports that no network fault can cut.

Guest N has rxe0 on eth0, at 192.0.2.N, and a management network on eth1, at 198.51.100.N.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Lock, Thread

from .lab import PATIENCE_SECONDS, Finished, Host, Lab, LabError, aliases_of, side_by_side

HERE = Path(__file__).parent
BOOT_SECONDS = 300
# The same as in roce-tests, which says why.
QEMU = {"LAB_CPU": "max,la57=off,erms=off,fsrm=off", "LAB_APPEND": "norandmaps init_on_alloc=0"}


@dataclass(frozen=True)
class Layout:
    mtus: tuple[int, int] = (1500, 1500)
    management: bool = True
    # More for each guest to do, before weftd starts.
    scripts: tuple[str, str] = ("", "")


LAYOUTS = {
    "usual": Layout(),
    "jumbo": Layout(mtus=(9000, 9000)),
    "one network": Layout(management=False),
    # The first guest has two RoCE ports in one subnet, and the second is their switch.
    "one subnet": Layout(
        management=False,
        scripts=(
            """echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
            echo 2 >/proc/sys/net/ipv4/conf/all/arp_announce
            ip address add 192.0.2.11/24 dev eth1 && ip link set eth1 up
            rdma link add rxe1 type rxe netdev eth1""",
            """rdma link delete rxe0 && ip address flush dev eth0 && ip link add br0 up type bridge
            ip link set eth0 master br0 && ip link set eth1 up master br0
            ip address add 192.0.2.2/24 dev br0 && rdma link add rxe0 type rxe netdev br0""",
        ),
    ),
}


class Guest(Host):
    def __init__(self, number: int, programs: Path, control: Path) -> None:
        super().__init__(f"host{number}", programs)
        self.number = number
        orders, replies = (control / f"{self.name}.{it}" for it in ("in", "out"))
        os.mkfifo(orders)
        os.mkfifo(replies)
        self.orders = open(os.open(orders, os.O_RDWR), "w")  # noqa: SIM115 (`Guests` closes it)
        self.numbers = itertools.count(1)
        self.lock = Lock()
        self.replies: defaultdict[int, SimpleQueue[Finished]] = defaultdict(SimpleQueue)
        self.reader = Thread(target=self.read, args=[replies], daemon=True)
        self.reader.start()

    def read(self, path: Path) -> None:
        with path.open() as lines:
            for line in lines:
                number, *finished = json.loads(line)
                self.queue(number).put(Finished(*finished))

    def queue(self, number: int) -> SimpleQueue[Finished]:
        with self.lock:
            return self.replies[number]

    def reply(self, number: int, seconds: float) -> Finished:
        deadline = time.monotonic() + seconds
        while self.reader.is_alive() and time.monotonic() < deadline:
            with suppress(Empty):
                return self.queue(number).get(timeout=1)
        raise LabError(f"{self.name} has stopped answering")

    def bash(self, script: str) -> Finished:
        with self.lock:
            number = next(self.numbers)
            print(json.dumps([number, script]), file=self.orders, flush=True)
        return self.reply(number, PATIENCE_SECONDS + 30)

    def prepare(self) -> None:
        self.reply(0, BOOT_SECONDS)
        # The guests would give out the same process ids, and `pid:N` is to name one job.
        self.run(f"""echo {self.number}0000 >/proc/sys/kernel/ns_last_pid
            if command -v weft-tracer; then
                start ../tracer weft-tracer
                until [ -S /run/weft-tracer/events.sock ]; do runs ../tracer; sleep 0.5; done
            fi""")

    def mend(self) -> None:
        """With a working network, the programs that are killed next can disconnect."""
        self.run("""ip link set eth0 up
            nft 'flush ruleset; add table ip faults; add table arp faults
                 add chain ip faults in { type filter hook prerouting priority 0; }
                 add chain arp faults in { type filter hook input priority 0; }'""")

    def clear(self) -> None:
        self.run("""set +f; shopt -s nullglob
            await_end() { for _ in {1..200}; do runs "$1" || return 0; sleep 0.1; done; false; }
            for path in /sys/class/nvme/*; do echo 1 >$path/delete_controller; done
            for path in /sys/kernel/config/nvmet/ports/1*; do
                rm -f $path/subsystems/disk
                rmdir $path ${path%/ports/1}/subsystems/disk{/namespaces/1,}
            done
            for file in *.pid; do
                signal KILL "${file%.pid}" 2>/dev/null || true
                await_end "${file%.pid}"
            done
            rm -rf ./*
            [ ! -e /sys/fs/cgroup/cold ] || rmdir /sys/fs/cgroup/cold
            for path in /sys/class/infiniband/*; do
                start removal rdma link delete "${path##*/}" && await_end removal
            done
            for name in br0 vlan7; do [ ! -e /sys/class/net/$name ] || ip link delete $name; done
            echo 0 >/proc/sys/net/ipv4/conf/all/arp_ignore
            echo 0 >/proc/sys/net/ipv4/conf/all/arp_announce""")

    def start(self, layout: Layout, nodes: str) -> None:
        own, other = self.number, 3 - self.number
        management = f"link set eth1 up\naddress add 198.51.100.{own}/24 dev eth1"
        # rdma_cm misses an ARP reply that comes before it has begun to wait, as it may here.
        self.run(f"""ip -batch - <<<'link set eth1 down
                address flush dev eth1
                {management if layout.management else ""}
                link set eth0 up mtu {layout.mtus[own - 1]}
                address flush dev eth0 scope global
                address add 192.0.2.{own}/24 dev eth0
                neighbour flush dev eth0 nud all
                neighbour replace 192.0.2.{other} dev eth0 lladdr 52:54:00:00:00:0{other} nud stale'
            rdma link add rxe0 type rxe netdev eth0
            {layout.scripts[own - 1]}
            echo --set mesh.peers={nodes} >flags && make_key right""")


class Guests:
    """They boot for the first row, and again after a row that broke them."""

    def __init__(self, programs: Path) -> None:
        self.programs = programs
        self.stack = ExitStack()
        self.guests: list[Guest] = []

    def boot(self) -> None:
        control = Path(self.stack.enter_context(tempfile.TemporaryDirectory(prefix="scorecard")))
        self.guests = [Guest(number, self.programs, control) for number in (1, 2)]
        for guest in self.guests:
            self.stack.callback(guest.orders.close)
        agent = f"python3 -I -B '{HERE}/agent.py' /run/scorecard/row {PATIENCE_SECONDS}"
        machines = subprocess.Popen(
            [HERE.parent / "lab/roce-vm", "--peer", agent, agent],
            env={**os.environ, **QEMU, "LAB_CONTROL": str(control), "LAB_TIMEOUT": "0"},
            stdout=sys.stderr,
        )
        self.stack.callback(machines.wait)
        self.stack.callback(machines.terminate)
        side_by_side(guest.prepare for guest in self.guests)

    def close(self) -> None:
        self.guests = []
        self.stack.close()

    def reset(self) -> None:
        if not self.guests:
            self.boot()
        side_by_side(guest.mend for guest in self.guests)
        side_by_side(guest.clear for guest in self.guests)

    @contextmanager
    def lab(self, layout_name: str) -> Iterator[Lab]:
        layout = LAYOUTS[layout_name]
        nodes = "198.51.100.[1-2]" if layout.management else "192.0.2.[1-2]"
        aliases = {"eth0": "rxe0:1", "rxe0": "rxe0:1"}
        for it in (1, 2):
            aliases |= aliases_of(f"host{it}", f"192.0.2.{it}", f"198.51.100.{it}")
        try:
            try:
                self.reset()
            except LabError:
                print("The guests could not be reset, and boot again.", file=sys.stderr)
                self.close()
                self.reset()
            side_by_side(partial(guest.start, layout, nodes) for guest in self.guests)
            side_by_side(partial(guest.run, "start_weftd") for guest in self.guests)
            lab = Lab({guest.name: guest for guest in self.guests}, self.guests[0], nodes, aliases)
            lab.await_mesh(1)
            yield lab
        except LabError:
            self.close()
            raise
