"""Paths, against ibacm. Each run has a fresh server, and both ask the same OpenSM."""

from collections.abc import Callable
from functools import partial

from . import acm
from .acm import Fabric, Server
from .hosts import Failure, on_one_core
from .rows import Rig, Row, Run, Sides, number_in
from .weftd import Daemon

LIDS = range(51, 1051)
CROWD = 5000
Work = Callable[[Server], float]
OnFabric = Callable[[Fabric], float]


def from_ibacm(work: Work, depth: int | None, fabric: Fabric) -> float:
    with fabric.ibacm(depth) as server:
        return work(server)


def placed(rig: Rig, weft: OnFabric, peer: str, ibacm: OnFabric) -> Sides:
    """Where waking an idle core is slow, a server does best on one, with its clients and fabric."""
    spread = Fabric(rig)
    with on_one_core():
        beside = Fabric(rig)
    own, other = (on_one_core()(partial(run, beside)) for run in (weft, ibacm))
    peers: dict[str, Run] = {peer: partial(ibacm, spread), f"{peer}, on one core": other}
    return Sides(partial(weft, spread), peers, placements={"On one core": own})


def through_the_socket(rig: Rig, work: Work, depth: int | None = None) -> Sides:
    def weft(fabric: Fabric) -> float:
        with fabric.weftd(depth) as (_, server):
            return work(server)

    return placed(rig, weft, "ibacm", partial(from_ibacm, work, depth))


def cold(server: Server, clients: int = 8) -> float:
    with server.expecting(queries=len(LIDS)):
        return server.rate(clients, len(LIDS), LIDS)


def cached_for_one(server: Server, requests: int = 30_000) -> float:
    cold(server)
    with server.expecting(hits=requests):
        return server.acme_rate(requests, LIDS[0])


def cached_for_many(server: Server, requests: int = 100_000) -> float:
    cold(server)
    with server.expecting(hits=requests):
        return server.rate(64, requests, LIDS)


def crowd(rig: Rig) -> Sides:
    def weft() -> float:
        # ibsim's library takes descriptors from 1024 up for its own, so weftd cannot use it here.
        with acm.weftd(rig, "--simulate-subnet", 16) as (_, server):
            return server.serves(CROWD)

    return Sides(
        weft, {"ibacm": partial(from_ibacm, lambda it: it.serves(CROWD), None, Fabric(rig))}
    )


def resolve(weftd: Daemon, *, rounds: int = 1, cached: bool) -> float:
    """weftctl's own timing of one call, which asks for every LID so many times."""
    lists, total = [f"{LIDS[0]}-{LIDS[-1]}"] * rounds, rounds * len(LIDS)
    summary = weftd.host.run(weftd.weftctl("path", "resolve", *lists, "--summary"))
    if f": 0 failed, {total if cached else 0} from the cache" not in summary:
        raise Failure(f"the paths were not all {'cached' if cached else 'cold'}: {summary}")
    return number_in(summary, r"(\d+) per second")


def cold_call(rig: Rig) -> Sides:
    def weft(fabric: Fabric) -> float:
        with fabric.weftd() as (weftd, _):
            return resolve(weftd, cached=False)

    return placed(
        rig, weft, "ibacm, one client", partial(from_ibacm, partial(cold, clients=1), None)
    )


def cached_call(rig: Rig) -> Sides:
    def weft(fabric: Fabric) -> float:
        with fabric.weftd() as (weftd, _):
            resolve(weftd, cached=False)
            return resolve(weftd, rounds=100, cached=True)

    return placed(rig, weft, "ibacm, `ib_acme`", partial(from_ibacm, cached_for_one, None))


def row(name: str, work: str, target: float, prepare: Callable[[Rig], Sides]) -> Row:
    return Row(name, f"{work}; simulated fabric", "/s", target, prepare, acm.NEEDS, runs=15)


ROWS = [
    row(
        "path-cached-1",
        "Cached resolves through the ibacm socket, `ib_acme`",
        1,
        partial(through_the_socket, work=cached_for_one),
    ),
    row(
        "path-cached-64",
        "Cached resolves through the ibacm socket, 64 clients",
        1,
        partial(through_the_socket, work=cached_for_many),
    ),
    Row(
        "path-clients",
        f"Clients of the ibacm socket served at once, of {CROWD:,}; simulated",
        "clients",
        CROWD,
        crowd,
        acm.NEEDS,
        absolute=True,
    ),
    row(
        "path-cold-default",
        "1,000 cold paths from OpenSM, 8 clients, each side's defaults",
        1.5,
        partial(through_the_socket, work=cold),
    ),
    row(
        "path-cold-depth",
        "1,000 cold paths from OpenSM, 8 clients, both at depth 8",
        1,
        partial(through_the_socket, work=cold, depth=8),
    ),
    row("path-call-cold", "1,000 cold paths from OpenSM in one `ResolvePaths`", 3, cold_call),
    row(
        "path-call-cached",
        "1,000 cached paths, 100 times each, in one `ResolvePaths`",
        10,
        cached_call,
    ),
]
