"""weft against itself, as it grows: the largest size, with the smaller ones as its peers."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from statistics import mean

from weft.v1 import connection_pb2, sa_pb2

from . import acm, api, history
from .api import expect, timed
from .hosts import PATIENCE_SECONDS, wait_until
from .rows import Rig, Row, Run, Sides, number_in
from .weftd import seconds

FEW = (100, 1000, 10_000)
MANY = (10_000, 100_000, 1_000_000)
# A subnet has under 50,000 LIDs, so each host is asked for in many traffic classes.
HOSTS = 10_000
# Enough to keep the simulated port busy.
DEPTH = 64


def row(name: str, work: str, sizes: Sequence[int], fill: Callable[[Rig, int], Run]) -> Row:
    """`fill` makes a daemon of one size, and gives what measures it, in seconds."""

    def prepare(rig: Rig) -> Sides:
        def in_microseconds(run: Run) -> Run:
            return lambda: 1e6 * run()

        *smaller, (_, largest) = [(size, in_microseconds(fill(rig, size))) for size in sizes]
        return Sides(largest, {f"At {size:,}": run for size, run in smaller})

    work = work.format(f"{sizes[-1]:,}")
    return Row(name, work, "µs", 1.5, prepare, acm.NEEDS, lower_is_better=True)


def beside_connections(rig: Rig, size: int, kind: str, count: int) -> Run:
    pair = api.connect(api.start(rig, core=1), api.start(rig, core=0), size)

    def run() -> float:
        address = api.listen(pair.server)
        work = ["--count", count, "--transport", "sockets"]
        result = pair.client.weftd.ask("bench", kind, address, *work)["result"]
        pair.expect_open()
        return seconds(result["elapsed"]) / int(result["count"])

    return run


def query(rig: Rig, size: int) -> Run:
    """The SA sets the rate, so the cost is the processor time of the whole daemon."""
    lids, window = range(2, 49_000), 20
    flags = ("--simulate-subnet", lids.stop, "--set", f"sa.depth={DEPTH}")
    weftd, server = rig.stack.enter_context(acm.weftd(rig, *flags))
    control = api.Api(weftd)
    clients = server.clients(math.ceil((size + DEPTH) / window), len(lids), lids, window)

    def run() -> float:
        weftd.ask("path", "flush")
        before = weftd.processor_seconds()
        with server.expecting(queries=len(lids) + 1), rig.client.running(clients) as pid:
            wait_until(lambda: control.port().queue_length >= 0.9 * size, "the queue to fill")
            number_in(rig.client.processes.wait(pid), r"(\d+) per second")
        return (weftd.processor_seconds() - before) / len(lids)

    return run


def resolve(weftd: api.Api, destinations: list[str], traffic_class: int) -> None:
    request = sa_pb2.ResolvePathsRequest(destinations=destinations, traffic_class=traffic_class)
    responses = weftd.sa.ResolvePaths(request, PATIENCE_SECONDS)
    expect(sum(len(response.results) for response in responses) == HOSTS, "results are missing")


def with_paths(rig: Rig, size: int) -> api.Api:
    settings = (f"path_cache.max_paths={size}", "path_cache.max_age=never", f"sa.depth={DEPTH}")
    weftd = api.start(rig, "--simulate-subnet", HOSTS, *(f"--set={each}" for each in settings))
    for traffic_class in range(size // HOSTS):
        resolve(weftd, [f"[1-{HOSTS}]"], traffic_class)
    expect(weftd.port().cache.path_count == size, "the cache did not fill")
    return weftd


def path_lookup(rig: Rig, size: int) -> Run:
    weftd, calls = with_paths(rig, size), 20
    lids = [str(lid) for lid in random.Random(0).sample(range(1, HOSTS + 1), HOSTS)]
    classes = itertools.cycle(range(size // HOSTS))

    def run() -> float:
        before = weftd.port().cache.counters.hits
        times = timed(partial(resolve, weftd, lids, next(classes)) for _ in range(calls))
        expect(weftd.port().cache.counters.hits - before == calls * HOSTS, "some were not cached")
        return mean(times) / HOSTS

    return run


def path_page(rig: Rig, size: int) -> Run:
    weftd, request = with_paths(rig, size), sa_pb2.ListPathsRequest()

    def page() -> None:
        response = weftd.sa.ListPaths(request, PATIENCE_SECONDS)
        expect(len(response.paths) == 100, "a page was not full")
        request.page_token = response.next_page_token

    return lambda: mean(timed([page] * 1000))


def history_get(rig: Rig, size: int) -> Run:
    get, rng = history.filled(rig, size).api.get, random.Random(0)
    return lambda: mean(
        timed(partial(get, f"{history.RUN}-{rng.randint(1, size)}") for _ in range(1000))
    )


def history_page(rig: Rig, size: int, only_failures: bool = False) -> Run:
    states = [connection_pb2.CONNECTION_STATE_FAILED] if only_failures else []
    request = connection_pb2.ListConnectionsRequest(states=states)
    page = partial(history.filled(rig, size).api.page, request)
    return lambda: mean(timed([page] * 200))


def history_insert(rig: Rig, size: int) -> Run:
    """By the daemon's own timing of its commits."""
    full = history.filled(rig, size)
    writing = partial(full.api.weftd.metric, 'weft_store_write_seconds_sum{kind="connections"}')

    def run() -> float:
        before, added = writing(), full.churn(2000)
        # Failures are spared for longer, and the oldest row that counts may be one.
        oldest_closed = "SELECT position FROM connections WHERE state != ? ORDER BY 1 LIMIT 1"
        (oldest,) = full.query(oldest_closed, connection_pb2.CONNECTION_STATE_FAILED)
        expect(full.newest() - oldest + 1 in (size - 1, size), "the history was not pruned")
        return (writing() - before) / added

    return run


ROWS = [
    row(
        "scale-round-trip",
        "A round trip beside {} connections; TCP",
        FEW,
        partial(beside_connections, kind="latency", count=20_000),
    ),
    row(
        "scale-connect",
        "Connect, echo and close beside {} connections; TCP",
        FEW,
        partial(beside_connections, kind="connect", count=2000),
    ),
    row("scale-query", "Processor time of an SA query with {} waiting; simulated", FEW, query),
    row("scale-path-lookup", "A lookup by `ResolvePaths` among {} paths", MANY, path_lookup),
    row("scale-path-page", "A page of `ListPaths` among {} paths", MANY, path_page),
    row("scale-history-get", "`GetConnection` among {} history rows", MANY, history_get),
    row("scale-history-page", "A page of `ListConnections` among {} rows", MANY, history_page),
    row(
        "scale-history-failures",
        "A page of the 100 failures among {} rows",
        MANY,
        partial(history_page, only_failures=True),
    ),
    row("scale-history-insert", "Adding a row and pruning one, of {}", MANY, history_insert),
]
