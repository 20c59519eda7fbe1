"""The control plane under load: 10,000 connections, and a storm of path queries."""

import itertools
import os
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import quantiles

from weft.v1 import connection_pb2, sa_pb2

from . import api
from .api import Pair, expect, timed
from .hosts import PATIENCE_SECONDS, wait_until
from .rows import Rig, Row, Run, Sides

HOSTS = 49_000
STORMERS = 8
CALLS = 1000
# About what one change adds to the database's log.
COMMIT_BYTES = 40 << 10


@contextmanager
def storm(weftd: api.Api) -> Iterator[None]:
    """Callers that keep the simulated SA's queue from ever emptying."""
    resolve = weftd.weftd.weftctl("path", "resolve", f"1-{HOSTS}", "--no-cache", "--summary")
    with ExitStack() as callers:
        wait_until(lambda: weftd.port().queue_length == 0, "the last storm to end")
        for _ in range(STORMERS):
            callers.enter_context(weftd.weftd.host.running(resolve))
        # Each call keeps 64 queries with the port.
        wait_until(lambda: weftd.port().queue_length > 64 * (STORMERS - 1), "the storm")
        before = weftd.port().counters.answered
        yield
        port = weftd.port()
        expect(port.queue_length > 0 and port.counters.answered > before, "the storm died down")


def row(name: str, call: str, once: Callable[[Pair], object], on_disk: bool = False) -> Row:
    def prepare(rig: Rig) -> Sides:
        pair = api.connect(api.start(rig, "--simulate-subnet", HOSTS), api.start(rig), 10_000)

        def p99_ms(work: Callable[[], object]) -> float:
            with storm(pair.client):
                times = timed([work] * CALLS)
            pair.expect_open()
            return 1e3 * quantiles(times, n=100)[-1]

        floors: dict[str, Run] = {}
        if on_disk:
            file = rig.stack.enter_context((rig.scratch / "floor").open("wb", buffering=0))
            floors["a bare `fsync`"] = partial(p99_ms, partial(overwrite, file.fileno()))
        return Sides(partial(p99_ms, partial(once, pair)), {}, floors)

    work = f"p99 of {call}, with 10,000 connections and a simulated path storm"
    return Row(name, work, "ms", 10, prepare, lower_is_better=True, absolute=True)


def overwrite(file: int) -> None:
    os.pwrite(file, bytes(COMMIT_BYTES), 0)
    os.fsync(file)


def get(pair: Pair) -> None:
    pair.client.get(random.choice(pair.connections))


def page(request: connection_pb2.ListConnectionsRequest, pair: Pair) -> None:
    pair.client.page(request)


def update(values: Iterator[int], pair: Pair) -> None:
    retries = next(values)
    request = sa_pb2.UpdateSaSettingsRequest(settings=sa_pb2.SaSettings(retries=retries))
    effective = pair.client.sa.UpdateSaSettings(request, PATIENCE_SECONDS).effective
    expect(effective.settings.retries == retries, "the setting did not change")


ROWS = [
    row("load-get", "`GetConnection`", get),
    row(
        "load-list",
        "a page of `ListConnections`",
        partial(page, connection_pb2.ListConnectionsRequest()),
    ),
    row(
        "load-update",
        "`UpdateSaSettings`",
        partial(update, itertools.cycle(range(2, 16))),
        on_disk=True,
    ),
]
