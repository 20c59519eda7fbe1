CREATE TABLE incidents (
    id INTEGER PRIMARY KEY,
    is_open INTEGER NOT NULL,
    -- When the fault was last seen, in nanoseconds since the Unix epoch.
    last_seen INTEGER NOT NULL,
    -- A weft.v1.Incident.
    record BLOB NOT NULL
) STRICT;

CREATE TABLE marks (
    node TEXT PRIMARY KEY,
    reason TEXT NOT NULL
) STRICT;
