"""What runs on the guests: stock RDMA programs, and a connection of weft's own.

Each client is on host1, and its server on host2.
"""

from dataclasses import dataclass

from .judge import Cause, Expected
from .row import Question, Step, Witness, holds, on

# Prints the index of the GID whose text begins so.
GID = "$(cd /sys/class/infiniband/rxe0/ports/1/gids && grep -l ^{} {{0..7}} 2>&- | head -n 1)"
IPV4_GID = GID.format("0000:0000:0000:0000:0000:ffff:c000")
VLAN_GID = GID.format("0000:0000:0000:0000:0000:ffff:cb00:7101")


@dataclass(frozen=True)
class Program:
    title: str
    # Of its files.
    name: str
    server: str
    client: str
    # Succeeds once the server listens.
    listens: str

    def serve(self, options: str = "") -> Step:
        # perftest polls without a pause, and a guest has one slow core.
        script = f"""start {self.name} nice -n 19 {self.server} {options}
            until {self.listens}; do runs {self.name} || {{ cat {self.name}.log >&2; exit 1; }}
                sleep 0.2
            done"""
        return on("host2", script)

    def connect(self, options: str = "", through: str = "") -> Step:
        return on("host1", f"start {self.name} nice -n 19 {through} {self.client} {options}")

    def await_traffic(self) -> Step:
        script = f"""numbers() {{
                rdma resource show qp | grep " pid $(<{self.name}.pid) " | grep -o 'rq-psn [0-9]*'
            }}
            while (($(for _ in 1 2 3; do numbers; sleep 0.3; done | sort -u | wc -l) < 3)); do
                runs {self.name} || {{ cat {self.name}.log >&2; exit 1; }}
            done"""
        return on("host2", script)

    def says(self, words: str) -> Witness:
        return holds("host1", f"grep -E '{words}' {self.name}.log")

    def explain(self, *causes: Cause) -> Question:
        script = f"weftctl --nodes $nodes -o json job explain pid:$(<{self.name}.pid)"
        return Question(f"job explain: {self.title}", "host1", script, Expected(causes))


def listens_on_rdma(port: int) -> str:
    return f"rdma resource show cm_id | grep LISTEN | grep -q :{port}"


def perftest(program: str, port: int) -> Program:
    """It exchanges its addresses over the management network, as NCCL does."""
    command = f"{program} -F -d rxe0 -p {port} -x {IPV4_GID}"
    listens = f"ss -Hltn sport = {port} | grep -q ."
    return Program(program, program, command, f"{command} 198.51.100.2", listens)


RPING = Program(
    "rping",
    "rping",
    "rping -s -a 192.0.2.2 -p 7174 -S 60000",
    "rping -c -a 192.0.2.2 -p 7174 -S 60000",
    listens_on_rdma(7174),
)
WRITE = perftest("ib_write_bw", 18515)
SEND = perftest("ib_send_bw", 18516)
WRITE_CM = Program(
    "ib_write_bw -R",
    "ib_write_bw_cm",
    "ib_write_bw -F -d rxe0 -p 18517 -R",
    "ib_write_bw -F -d rxe0 -p 18517 -R 192.0.2.2",
    listens_on_rdma(18517),
)


def running(*programs: Program) -> list[Step]:
    steps = []
    for program in programs:
        options = "" if program is RPING else "-D 900 -s 16384 -t 8"
        steps += [program.serve(options), program.connect(options)]
    return steps + [program.await_traffic() for program in programs]


LISTEN = on("host2", "weftctl listener create echo 192.0.2.2:7471 --echo")
CONNECT = "weftctl -o json connect 192.0.2.2:7471 --transport verbs"
CONNECTED = [LISTEN, on("host1", CONNECT)]
BEGIN_CONNECT = on("host1", f"{CONNECT} --no-wait")
# It is the first connection of a new daemon.
SEND_LARGE = "head -c 100000 /dev/zero >large && weftctl send 1-1 --file large"
BEGIN_SEND = on(
    "host1", "head -c 100000 /dev/zero >large; start send weftctl send 1-1 --file large"
)


def explain_connection(*causes: Cause) -> Question:
    script = "weftctl -o json connection explain 1-1"
    return Question("connection explain", "host1", script, Expected(causes))
