-- What the configuration file declared when it was last applied. These have tables of their own, so
-- that an older weftd does not take them for ones that were created through the API.
CREATE TABLE declared_listeners (
    name TEXT PRIMARY KEY,
    -- A weft.v1.Listener, as the file has it.
    requested BLOB NOT NULL,
    -- The same, with its times and with what was overridden through the API.
    record BLOB NOT NULL
) STRICT;

CREATE TABLE declared_peers (
    name TEXT PRIMARY KEY,
    -- A weft.v1.Peer, whose address may name a host.
    record BLOB NOT NULL
) STRICT;

-- An older weftd can create one under a declared name, which it then keeps.
CREATE VIEW all_listeners AS
SELECT name, request_id, requested, record FROM listeners
UNION ALL
SELECT name, '', requested, record FROM declared_listeners WHERE name NOT IN (SELECT name FROM listeners);

CREATE VIEW all_peers AS
SELECT name, request_id, requested, record FROM peers
UNION ALL
SELECT name, '', x'', record FROM declared_peers WHERE name NOT IN (SELECT name FROM peers);
