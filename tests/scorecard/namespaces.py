"""A cluster in network namespaces, which need no privilege and lead nowhere but to each other.

Node N has `ethR` at 10.0.R.N, cabled to the port `nNrR` of the host `switch`. Network 0 is for
management, and the operator sits on it at the switch. Networks 1 and 2 are the rails.
"""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .lab import PATIENCE_SECONDS, Finished, Host, Lab, LabError, aliases_of, side_by_side

NETWORKS = range(3)
DEFAULT_FAN_OUT = 8


@dataclass(frozen=True)
class Layout:
    nodes: int = 8
    # The rails share one switch and one subnet, and the hosts' ARP settings suit that.
    one_subnet: bool = False


LAYOUTS = {"usual": Layout(), "large": Layout(nodes=16), "one subnet": Layout(one_subnet=True)}


class Namespace(Host):
    """Its first process ends when its input is closed, and the kernel then ends all the others."""

    def __init__(self, name: str, programs: Path, folder: Path, owner: "Namespace | None") -> None:
        super().__init__(name, programs)
        self.folder = folder / name
        self.folder.mkdir()
        own = ["--net", "--mount", "--uts", "--pid", "--fork"]
        if owner:
            enter = ["nsenter", f"--target={owner.pid}", "--user", "--preserve-credentials"]
            command = [*enter, "unshare", *own, "--mount-proc"]
        else:
            # The switch keeps this machine's /proc, through which it finds the hosts.
            command = ["unshare", "--map-root-user", *own]
        script = f"""busybox hostname {name} && mount -t sysfs none /sys &&
            mount --bind '{folder}/hosts' /etc/hosts && ip link set lo up && echo && cat; exit"""
        self.holder = subprocess.Popen(
            [*command, "bash", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.pid: int = self.holder.pid
        if not self.holder.stdout or not self.holder.stdout.readline():
            raise LabError("cannot make a network namespace")

    def close(self) -> None:
        self.holder.communicate(timeout=PATIENCE_SECONDS)

    def bash(self, script: str) -> Finished:
        spaces = ["--user", "--net", "--mount", "--uts", "--preserve-credentials"]
        spaces += [f"--pid=/proc/{self.pid}/ns/pid_for_children", f"--wdns={self.folder}"]
        command = ["nsenter", f"--target={self.pid}", *spaces, "bash", "-c", script]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            return Finished(124, "", f"it took over {PATIENCE_SECONDS} s")
        return Finished(done.returncode, done.stdout, done.stderr)


def cable(switch: Namespace, host: Namespace, number: int, layout: Layout) -> None:
    plugs = addresses = ""
    for network in NETWORKS:
        port, mtu = f"n{number}r{network}", 9000 if network else 1500
        shared = layout.one_subnet and network > 0
        plugs += f"""link add {port} up mtu {mtu} master br{1 if shared else network} type veth \
            peer name eth{network} mtu {mtu} netns /proc/{host.pid}/ns/net\n"""
        addresses += f"""address add 10.0.{network}.{number}/{16 if shared else 24} dev eth{network}
            link set eth{network} up\n"""
    switch.run(f"ip -batch - <<<'{plugs}'")
    host.run(f"""ip -batch - <<<'{addresses}'
        for name in all eth0 eth1 eth2; do echo 0 >/proc/sys/net/ipv4/conf/$name/rp_filter; done
        echo {int(layout.one_subnet)} >/proc/sys/net/ipv4/conf/all/arp_ignore
        echo {2 * layout.one_subnet} >/proc/sys/net/ipv4/conf/all/arp_announce
        echo --set mesh.interfaces=eth1,eth2 --set mesh.peers=n[1-{layout.nodes}] >flags
        make_key right""")


@contextmanager
def cluster(programs: Path, layout_name: str) -> Iterator[Lab]:
    layout = LAYOUTS[layout_name]
    numbers = range(1, layout.nodes + 1)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="scorecard")))
        (folder / "hosts").write_text("".join(f"10.0.0.{it} n{it}\n" for it in numbers))
        switch = Namespace("switch", programs, folder, None)
        stack.callback(switch.close)
        switch.run("""for number in 0 1 2; do ip link add br$number up type bridge; done
            ip link set br0 address 2:0:0:0:0:fe && ip address add 10.0.0.254/24 dev br0
            nft 'add table bridge faults
                 add chain bridge faults forward { type filter hook forward priority 0; }'""")
        hosts: dict[str, Host] = {}
        aliases: dict[str, str] = {}
        for number in numbers:
            host = hosts[f"n{number}"] = Namespace(f"n{number}", programs, folder, switch)
            stack.callback(host.close)
            cable(switch, host, number, layout)
            aliases |= aliases_of(host.name, *(f"10.0.{it}.{number}" for it in NETWORKS))
        side_by_side(partial(host.run, "start_weftd") for host in hosts.values())
        lab = Lab({**hosts, "switch": switch}, switch, f"n[1-{layout.nodes}]", aliases)
        lab.await_mesh(2 * min(layout.nodes - 1, DEFAULT_FAN_OUT))
        yield lab
