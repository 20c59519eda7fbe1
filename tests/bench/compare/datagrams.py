"""Messages in datagrams, against libfabric."""

from .rows import Row

ROWS: list[Row] = []
