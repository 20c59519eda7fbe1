"""What weft-fleet costs, with simulated nodes that it asks over mutual TLS."""

import http.client
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .api import expect
from .hosts import Command
from .rows import LAB, Rig, Row, Run, Sides, number_in

SMALL, LARGE = 400, 4000
# Ten times the nodes may cost this many times as much.
GROWTH = 15
# Four rounds.
RUN_SECONDS = 20


class Fleet:
    """A weft-fleet with the default settings, once it has found the loss."""

    def __init__(self, rig: Rig, size: int) -> None:
        folder, self.size = rig.scratch / f"fleet-{next(rig.ports)}", size
        for kind in ("node", "operator"):
            rig.client.run(Command([LAB / "../../deploy/credentials", folder, kind, kind]))
        ca, port, self.http = folder / "ca.pem", next(rig.ports), next(rig.ports)
        own = [folder / f"nodes/node.{part}" for part in ("pem", "key")]
        nodes = Command([rig.programs / "examples/nodes", size, port, ca, *own])
        rig.client.processes.wait_for_port(rig.stack.enter_context(rig.client.running(nodes)), port)
        hosts = folder / "hosts"
        hosts.write_text(
            "".join(f"127.1.{it // 250 + 1}.{it % 250 + 1}:{port}\n" for it in range(size))
        )
        flags = [
            f"--nodes={hosts}",
            f"--state-dir={folder}/state",
            f"--http=127.0.0.1:{self.http}",
            "--set=nodes.tls.server_name=node",
            f"--set=nodes.tls.ca_file={ca}",
            f"--set=nodes.tls.cert_file={folder}/operators/operator.pem",
            f"--set=nodes.tls.key_file={folder}/operators/operator.key",
        ]
        fleet = rig.client.running(Command([rig.programs / "weft-fleet", *flags]))
        self.pid = rig.stack.enter_context(fleet)
        rig.client.processes.wait_for_text(self.pid, "opened: path.loss")

    def metric(self, series: str) -> float:
        connection = http.client.HTTPConnection("127.0.0.1", self.http, timeout=60)
        connection.request("GET", "/metrics")
        return number_in(connection.getresponse().read().decode(), rf"^{series} (\S+)")

    def processor_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rsplit(")", 1)[1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def cores(self) -> float:
        rounds, before = self.metric("weft_fleet_rounds_total"), self.processor_seconds()
        time.sleep(RUN_SECONDS)
        used = self.processor_seconds() - before
        expect(self.metric("weft_fleet_rounds_total") >= rounds + 3, "it fell behind")
        expect(self.metric('weft_fleet_nodes{state="seen"}') == self.size, "it missed some nodes")
        return used / RUN_SECONDS

    def peak_mebibytes(self) -> float:
        self.cores()
        return number_in(Path(f"/proc/{self.pid}/status").read_text(), r"VmHWM:\s+(\d+)") / 1024


def sides(measure: Callable[[Fleet], float], smaller: bool, rig: Rig) -> Sides:
    def at(size: int) -> Run:
        return partial(measure, Fleet(rig, size))

    return Sides(at(LARGE), {f"At {SMALL}": at(SMALL)} if smaller else {})


ROWS = [
    Row(
        f"incidents-{name}{'-growth' if growth else ''}",
        f"{what} of weft-fleet with {LARGE:,} nodes; simulated",
        unit,
        GROWTH if growth else limit,
        partial(sides, measure, growth),
        lower_is_better=True,
        absolute=not growth,
        runs=3,
    )
    for name, what, unit, limit, measure in (
        ("cpu", "Processor time", "cores", 1, Fleet.cores),
        ("memory", "Peak memory", "MiB", 512, Fleet.peak_mebibytes),
    )
    for growth in (False, True)
]
