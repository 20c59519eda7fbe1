"""What runs on the guests: stock RDMA programs, and a connection of weft's own.

Each client is on host1, and its server on host2.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from .judge import Cause, Expected
from .row import Question, Step, Witness, holds, on

# Prints the index of the GID whose text begins so.
GID = "$(cd /sys/class/infiniband/rxe0/ports/1/gids && grep -l ^{} {{0..7}} 2>&- | head -n 1)"
IPV4_GID = GID.format("0000:0000:0000:0000:0000:ffff:c000")
VLAN_GID = GID.format("0000:0000:0000:0000:0000:ffff:cb00:7101")
ENDLESS = "-D 900 -s 16384 -t 8"


@dataclass(frozen=True)
class Program:
    title: str
    # Of its files.
    name: str
    server: str
    client: str
    # Succeeds once the server listens.
    listens: str
    # Makes it send until it is stopped.
    endless: str = ""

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
        return explain_job(self.title, f"pid:$(<{self.name}.pid)", causes)

    def run(self) -> list[Step]:
        return [self.serve(self.endless), self.connect(self.endless)]


class Nvme:
    """The kernel's NVMe-oF client, and its target, which serves a disk that stores nothing."""

    TARGET = "/sys/kernel/config/nvmet"

    def serve(self) -> Step:
        script = f"""modprobe -a null_blk nvmet_rdma
            mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
            cd {self.TARGET}; mkdir subsystems/disk subsystems/disk/namespaces/1 ports/1
            echo 1 >subsystems/disk/attr_allow_any_host
            echo -n /dev/nullb0 >subsystems/disk/namespaces/1/device_path
            echo 1 >subsystems/disk/namespaces/1/enable
            cd ports/1; echo rdma >addr_trtype; echo ipv4 >addr_adrfam
            echo 192.0.2.2 >addr_traddr; echo 4420 >addr_trsvcid
            ln -s {self.TARGET}/subsystems/disk subsystems/"""
        return on("host2", script)

    def connect(self) -> Step:
        """It then writes five times a second."""
        script = """echo transport=rdma,traddr=192.0.2.2,trsvcid=4420,nqn=disk >/dev/nvme-fabrics
            until disk=$(compgen -G "/dev/nvme*n1"); do sleep 0.2; done
            while sleep 0.2; do head -c 16384 /dev/zero; done |
                dd of=$disk bs=16384 iflag=fullblock oflag=direct"""
        return on("host1", f"modprobe nvme_rdma; start nvme bash -ec '{script}'")

    def await_traffic(self) -> Step:
        script = """until grep -qE 'nvme[0-9]+n1 ([0-9]+ ){4}[1-9]' /proc/diskstats; do
                runs nvme || { cat nvme.log >&2; exit 1; }
                sleep 0.2
            done"""
        return on("host1", script)

    def says(self, words: str) -> Witness:
        return holds("host1", f"grep -E '{words}' nvme.log")

    def explain(self, *causes: Cause) -> Question:
        return explain_job("NVMe-oF", "kernel:nvme_rdma", causes)

    def run(self) -> list[Step]:
        return [self.serve(), self.connect()]


def explain_job(title: str, job: str, causes: Sequence[Cause]) -> Question:
    script = f"weftctl --nodes $nodes -o json job explain {job}"
    return Question(f"job explain: {title}", "host1", script, Expected(causes))


def listens_on_rdma(port: int) -> str:
    return f"rdma resource show cm_id | grep LISTEN | grep -q :{port}"


def perftest(program: str, port: int) -> Program:
    """It exchanges its addresses over the management network, as NCCL does."""
    command = f"{program} -F -d rxe0 -p {port} -x {IPV4_GID}"
    listens = f"ss -Hltn sport = {port} | grep -q ."
    return Program(program, program, command, f"{command} 198.51.100.2", listens, ENDLESS)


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
    ENDLESS,
)
IO_DEMO = (
    f"env UCX_TLS=rc_verbs UCX_SOCKADDR_TLS_PRIORITY=rdmacm UCX_IB_GID_INDEX={IPV4_GID} "
    "io_demo -p 7180 -d 16384:16384 -k 16384 -b 4"
)
UCX = Program(
    "UCX",
    "io_demo",
    IO_DEMO,
    f"{IO_DEMO} -o write -w 2 -c 1 -i 0 -t inf 192.0.2.2",
    listens_on_rdma(7180),
)
NVME = Nvme()


def running(*programs: Program | Nvme) -> list[Step]:
    steps = [step for program in programs for step in program.run()]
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
