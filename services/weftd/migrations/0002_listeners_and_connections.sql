CREATE TABLE listeners (
    name TEXT PRIMARY KEY,
    -- Of the call that created it, or empty.
    request_id TEXT NOT NULL,
    -- A weft.v1.Listener, with the bound address and the bindings that it was created with.
    record BLOB NOT NULL
) STRICT;

-- Connections that have ended. The columns beside the record are what lists filter by.
CREATE TABLE connections (
    -- The order in which they ended, which is the order in which they are pruned.
    position INTEGER PRIMARY KEY,
    -- The two parts of the id.
    run INTEGER NOT NULL,
    sequence INTEGER NOT NULL,
    -- A weft.v1.ConnectionState, Transport and Direction.
    state INTEGER NOT NULL,
    transport INTEGER NOT NULL,
    direction INTEGER NOT NULL,
    listener TEXT NOT NULL,
    peer_ip TEXT NOT NULL,
    -- A weft.v1.Connection.
    record BLOB NOT NULL
) STRICT;

CREATE UNIQUE INDEX connections_by_id ON connections (run, sequence);
CREATE INDEX connections_by_listener ON connections (listener, run, sequence);
CREATE INDEX connections_by_peer ON connections (peer_ip, run, sequence);
