"""UCX, in every version that is installed."""

import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from .hosts import Command
from .rows import Rig, number_in

OVER_TCP = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo", "UCX_SOCKADDR_TLS_PRIORITY": "tcp"}
OVER_VERBS = {
    "UCX_TLS": "rc_verbs",
    "UCX_IB_GID_INDEX": "1",
    "UCX_SOCKADDR_TLS_PRIORITY": "rdmacm",
}
# Nagle's algorithm lets small messages share a packet, as weft's share a write.
COALESCING = {"UCX_TCP_NODELAY": "n"}
# Over TCP, newer versions choose a much slower way for large messages.
PUTTING = {"UCX_RNDV_SCHEME": "put_zcopy"}
DEBIAN = Path("/usr")


@dataclass(frozen=True)
class Totals:
    half_round_trip_us: float
    messages_per_second: float


@dataclass(frozen=True)
class Ucx:
    prefix: Path
    # Settings for `perftest`, beyond its defaults.
    tuning: dict[str, str] = field(default_factory=dict)

    @property
    def version(self) -> str:
        header = (self.prefix / "include/ucp/api/ucp_version.h").read_text()
        major, minor = (number_in(header, rf"UCP_API_{p}\s+(\d+)") for p in ("MAJOR", "MINOR"))
        return f"{major:.0f}.{minor:.0f}"

    @property
    def name(self) -> str:
        settings = "".join(f" with `{name}={value}`" for name, value in self.tuning.items())
        return f"UCX {self.version}{settings}"

    def connect_program(self, folder: Path) -> Path:
        return folder / f"ucx_connect-{self.version}"

    def build(self, folder: Path) -> None:
        source, libraries = Path(__file__).with_name("ucx_connect.c"), self.prefix / "lib"
        paths = [f"-I{self.prefix}/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
        output = f"-o{self.connect_program(folder)}"
        subprocess.run(["cc", "-O2", source, output, *paths, "-lucp", "-lucs"], check=True)

    def connections_per_second(self, rig: Rig, env: dict[str, str], count: int) -> float:
        program, port = self.connect_program(rig.peers), next(rig.ports)
        where = [rig.server.address, port, count]
        with rig.server.running(Command([program, "server", *where], env)) as pid:
            rig.server.processes.wait_for_text(pid, "listening")
            output = rig.run_against(pid, Command([program, "client", *where], env))
        return 1e6 / number_in(output, r"([\d.]+) us each")

    def perftest(self, rig: Rig, test: str, size: int, count: int) -> Totals:
        port = next(rig.ports)
        program = [self.prefix / "bin/ucx_perftest", "-p", port]
        work = [rig.server.address, "-t", test, "-s", size, "-n", count, "-w", count // 10]
        env = OVER_TCP | self.tuning
        server = Command(program, env, core=0)
        output = rig.client_of(server, port, Command([*program, *work], env, core=1))
        # After the count come the median, the recent mean and the overall mean.
        latency = number_in(output, r"^Final:(?:\s+\S+){3}\s+(\S+)")
        # The latency has too few digits to give the rate, which is the last column.
        return Totals(latency, number_in(output, r"^Final:.*\s(\d+)\s*$"))


def installed() -> list[Ucx]:
    prefixes = [DEBIAN, Path(os.environ.get("WEFT_UCX", "/nonexistent"))]
    return [Ucx(prefix) for prefix in prefixes if (prefix / "bin/ucx_perftest").exists()]
