"""A client of weftd and weft-fleet. The messages are in `weft.v1`."""

from ._connect import UnreachableError, connect
from ._daemon import Daemon

__all__ = ["Daemon", "UnreachableError", "connect"]
