"""A daemon with a history of any size."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass

from weft.v1 import connection_pb2

from . import api
from .hosts import wait_until
from .rows import Rig

# The rows' ids are RUN-1 and up, as if from before the daemon's first run.
RUN = 0
# The failures among the rows, which are spread evenly.
FAILURES = 100


@dataclass(frozen=True)
class History:
    api: api.Api
    size: int

    def query(self, sql: str, *values: object) -> list[int]:
        with closing(sqlite3.connect(self.api.weftd.socket.with_name("weft.db"))) as file, file:
            return list(file.execute(sql, values).fetchone() or ())

    def newest(self) -> int:
        return self.query("SELECT coalesce(max(position), 0) FROM connections")[0]

    def churn(self, count: int) -> int:
        """Ends about so many connections to itself, and gives how many rows that added."""
        before, address = self.newest(), api.listen(self.api.weftd)
        self.api.weftd.ask("bench", "connect", address, "--count", count, "--duration", "1m")
        # Each has two ends, and the warm-up has a tenth as many.
        added = 2 * (count + count // 10)
        wait_until(lambda: self.newest() >= before + added, "the history to be written")
        return self.newest() - before


def filled(rig: Rig, size: int) -> History:
    """Copies a real row, since making a million connections would take minutes."""
    history = History(api.start(rig, "--set", f"history.max_connections={size}"), size)
    history.churn(10)
    real = history.newest()
    # In protobuf the last value of a field wins, and the id is field 1.
    history.query(
        """WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < ?1)
        INSERT INTO connections
            (run, sequence, state, transport, direction, listener, peer_ip, record)
        SELECT ?2, n, iif(n % ?3, state, ?4), transport, direction, listener, peer_ip,
            CAST(record || char(10, length(?2 || '-' || n)) || ?2 || '-' || n AS BLOB)
        FROM (SELECT * FROM connections LIMIT 1), numbers""",
        size,
        RUN,
        size // FAILURES,
        connection_pb2.CONNECTION_STATE_FAILED,
    )
    history.query("DELETE FROM connections WHERE position <= ?", real)
    history.query("PRAGMA wal_checkpoint(TRUNCATE)")
    return history
