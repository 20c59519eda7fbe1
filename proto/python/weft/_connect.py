"""Opens a channel to a daemon."""

import os

import grpc

from . import _server, _tls
from ._daemon import Daemon
from ._server import Tcp, Unix

OPTIONS = {
    # A page of long allow-lists, rails or grants is over gRPC's usual 4 MiB.
    "grpc.max_receive_message_length": 64 << 20,
    # A watch may be quiet for days, so only pings detect a daemon that has gone.
    "grpc.keepalive_time_ms": 15_000,
    "grpc.keepalive_timeout_ms": 30_000,
    "grpc.http2.max_pings_without_data": 0,
    # weftctl ignores http_proxy too.
    "grpc.enable_http_proxy": 0,
    # Otherwise a new channel would inherit an older one's back-off.
    "grpc.use_local_subchannel_pool": 1,
}
HEALTH_CHECK = "/grpc.health.v1.Health/Check"


class UnreachableError(ConnectionError):
    """No daemon answered. The message has each address that was tried, and why it failed."""


def connect(
    server: str | None = None,
    *,
    ca: _tls.File | None = None,
    cert: _tls.File | None = None,
    key: _tls.File | None = None,
    server_name: str | None = None,
    timeout: float = 10,
) -> Daemon:
    """Connects to a daemon as weftctl does.

    `server` is `unix:PATH`, `HOST`, `HOST:PORT` or `[IPV6]:PORT`. Without one, the user's own
    socket is tried, and then the system's. On TCP, the PEM files `ca`, `cert` and `key` turn on
    TLS, and the daemon's certificate must have `server_name`, or else its host. These five default
    to WEFT_SERVER, WEFT_CA, WEFT_CERT, WEFT_KEY and WEFT_SERVER_NAME. `timeout` is the seconds to
    wait for each address, and does not apply to later calls.

    Raises ValueError for a bad argument, OSError for an unreadable file, and UnreachableError.
    """
    server = os.environ.get("WEFT_SERVER") if server is None else server
    failures = []
    for address in _server.defaults() if server is None else [_server.parse(server)]:
        credentials = None
        if isinstance(address, Tcp):
            credentials = _tls.credentials(
                os.environ.get("WEFT_CA") if ca is None else ca,
                os.environ.get("WEFT_CERT") if cert is None else cert,
                os.environ.get("WEFT_KEY") if key is None else key,
            )
        try:
            name = server_name or os.environ.get("WEFT_SERVER_NAME")
            return Daemon(probed(open_channel(address, credentials, name), timeout))
        except OSError as error:
            failures.append(f"{address}: {error.strerror or error}")
    raise UnreachableError("cannot reach weftd: " + "; ".join(failures))


def open_channel(
    address: Unix | Tcp, credentials: grpc.ChannelCredentials | None, server_name: str | None
) -> grpc.Channel:
    if isinstance(address, Tcp) and credentials is not None:
        name = server_name or address.host.partition("%")[0]
        # The name would also be the authority, in which an IPv6 address needs brackets.
        authority = ("grpc.default_authority", f"[{name}]" if ":" in name else name)
        options = [*OPTIONS.items(), ("grpc.ssl_target_name_override", name), authority]
        return grpc.secure_channel(address.target(), credentials, options)
    if isinstance(address, Unix) and address.owner is not None:
        # Anyone can make a folder in /tmp, and impersonate another user's daemon.
        for path in (address.path.parent, address.path):
            if (owner := path.lstat().st_uid) != address.owner:
                raise PermissionError(f"not trusted, as user {owner} owns {path}")
    # grpcio would send a socket's percent-encoded path as the authority, which weftd refuses.
    options = [*OPTIONS.items(), ("grpc.default_authority", "localhost")]
    return grpc.insecure_channel(address.target(), options)


def probed(channel: grpc.Channel, timeout: float) -> grpc.Channel:
    """The channel, once the daemon has answered on it. Even a denial is an answer."""
    # grpcio says why it cannot connect only when a call fails.
    check: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(HEALTH_CHECK)
    try:
        check(b"", timeout=timeout)
    except grpc.RpcError as error:
        if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            channel.close()
            if "Failed to create security handshaker" in str(error.details()):
                raise ValueError("key is not the key of cert, or a PEM file is damaged") from None
            raise ConnectionError(error.details()) from None
    return channel
