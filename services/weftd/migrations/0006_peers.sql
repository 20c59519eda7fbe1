-- Peers that were created. Learned ones are not kept.
CREATE TABLE peers (
    name TEXT PRIMARY KEY,
    -- Of the call that created it, or empty.
    request_id TEXT NOT NULL,
    -- The weft.v1.Peer that a call with a request_id asked for, which a retry must repeat.
    requested BLOB NOT NULL,
    -- A weft.v1.Peer, with its host name looked up.
    record BLOB NOT NULL
) STRICT;

CREATE INDEX peers_by_request_id ON peers (request_id);
