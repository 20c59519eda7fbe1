"""Where a daemon is. The rules are weftctl's, in services/client."""

import ipaddress
import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

DEFAULT_PORT = 7460
SYSTEM_SOCKET = Path("/run/weft/weftd.sock")
HOST_NAME = re.compile(r"(?!\d+$)\w[\w.-]{0,252}", re.ASCII)


@dataclass(frozen=True)
class Unix:
    path: Path
    # The user who must own the socket and its folder, if any must.
    owner: int | None = None

    def __str__(self) -> str:
        return f"unix:{self.path}"

    def target(self) -> str:
        return "unix:" + quote(os.fsencode(self.path))


@dataclass(frozen=True)
class Tcp:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def target(self) -> str:
        return "dns:///" + quote(str(self))


def defaults() -> list[Unix]:
    """The user's own socket, and then the system's."""
    uid, folder = os.geteuid(), Path(os.environ.get("XDG_RUNTIME_DIR", ""))
    own = folder / "weft" if folder.is_absolute() else Path(f"/tmp/weft-{uid}")
    if uid == 0 or own == SYSTEM_SOCKET.parent:
        return [Unix(SYSTEM_SOCKET)]
    return [Unix(own / "weftd.sock", owner=uid), Unix(SYSTEM_SOCKET)]


def parse(text: str) -> Unix | Tcp:
    text = text.strip()
    if found := re.fullmatch(r"unix:(?://(?=/))?(.+)", text, re.DOTALL):
        return Unix(Path(found[1]))
    if is_ipv6(text):
        return Tcp(text, DEFAULT_PORT)
    found = re.fullmatch(r"(?:\[(?P<ip>.*)\]|(?P<name>[^:]*))(?::(?P<port>[^/\s]+))?", text)
    if not found or not (is_ipv6(found["ip"] or "") or HOST_NAME.fullmatch(found["name"] or "")):
        raise ValueError(f"{text!r}: expected unix:PATH, HOST, HOST:PORT or [IPV6]:PORT")
    port = found["port"] or str(DEFAULT_PORT)
    if not re.fullmatch(r"\+?0*[0-9]{1,5}", port) or int(port) > 65535:
        raise ValueError(f"{text!r}: the port must be a number up to 65535")
    return Tcp(found["ip"] or found["name"], int(port))


def is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return not re.search(r"\s", text)
