"""A daemon's gRPC API, for work in which starting weftctl would take longer than the call."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import grpc
import weft
from weft.v1 import connection_pb2, sa_pb2

from .hosts import PATIENCE_SECONDS, Failure
from .rows import Rig
from .weftd import Daemon, daemon

# How many connections are set up at a time.
WAVE = 100


class Api:
    def __init__(self, weftd: Daemon) -> None:
        self.weftd = weftd
        try:
            client = weft.connect(f"unix:{weftd.socket}", timeout=PATIENCE_SECONDS)
        except weft.UnreachableError as error:
            raise Failure(str(error)) from None
        weftd.rig.stack.callback(client.close)
        self.connections, self.sa = client.connections, client.sa

    def port(self) -> sa_pb2.SaPort:
        return self.sa.ListSaPorts(sa_pb2.ListSaPortsRequest(), PATIENCE_SECONDS).ports[0]

    def get(self, connection: str) -> connection_pb2.Connection:
        request = connection_pb2.GetConnectionRequest(id=connection)
        found = self.connections.GetConnection(request, PATIENCE_SECONDS).connection
        expect(found.id == connection, f"asked for {connection}, and got {found.id}")
        return found

    def page(self, request: connection_pb2.ListConnectionsRequest) -> None:
        """Goes on to the next page at each call, and from the last to the first."""
        page = self.connections.ListConnections(request, PATIENCE_SECONDS)
        expect(len(page.connections) == 100 or not page.next_page_token, "a page was not full")
        expect(len(page.connections) > 0, "a page was empty")
        request.page_token = page.next_page_token


def start(rig: Rig, *flags: object, core: int | None = None) -> Api:
    """A daemon that lasts until the row is done."""
    return Api(rig.stack.enter_context(daemon(rig, rig.client, *flags, core=core)))


def listen(weftd: Daemon) -> str:
    """Gives the address of a new listener that echoes."""
    port = next(weftd.rig.ports)
    address = f"{weftd.host.address}:{port}"
    weftd.ask("listener", "create", f"echo-{port}", address, "--echo")
    return address


@dataclass(frozen=True)
class Pair:
    client: Api
    server: Daemon
    # The client's ids.
    connections: list[str]

    def expect_open(self) -> None:
        """One of each wave. A connection that has ended can still be looked up, and is no load."""
        states = {self.client.get(each).state for each in self.connections[::WAVE]}
        expect(states == {connection_pb2.CONNECTION_STATE_ESTABLISHED}, "connections have ended")


def connect(client: Api, server: Api, count: int) -> Pair:
    request = connection_pb2.CreateConnectionRequest(address=listen(server.weftd))
    create, ids = client.connections.CreateConnection, list[str]()
    while len(ids) < count:
        wave = [create.future(request, PATIENCE_SECONDS) for _ in range(WAVE)]
        ids += [call.result().connection.id for call in wave]
    return Pair(client, server.weftd, ids)


def timed(calls: Iterable[Callable[[], object]]) -> list[float]:
    """The seconds that each took."""
    times = []
    for call in calls:
        began = time.perf_counter()
        try:
            call()
        except grpc.RpcError as error:
            raise Failure(str(error)) from None
        times.append(time.perf_counter() - began)
    return times


def expect(holds: bool, failure: str) -> None:
    if not holds:
        raise Failure(failure)
