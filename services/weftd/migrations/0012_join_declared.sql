-- What the configuration file declares joins what was created through the API. A record's `source`
-- says which it is. For a declared listener, `requested` is the weft.v1.Listener as the file has it.
INSERT OR IGNORE INTO listeners (name, request_id, requested, record)
SELECT name, '', requested, record FROM declared_listeners;

INSERT OR IGNORE INTO peers (name, request_id, requested, record)
SELECT name, '', x'', record FROM declared_peers;

DROP VIEW all_listeners;
DROP VIEW all_peers;
DROP TABLE declared_listeners;
DROP TABLE declared_peers;

-- 1 for a listener that has left the file, and is kept only for what the API overrode in it. That
-- applies again when the name returns, since the file may only have been read half written.
ALTER TABLE listeners ADD COLUMN is_absent INTEGER NOT NULL DEFAULT 0;

-- A weftd from before this migration cannot read these tables, and says so.
PRAGMA user_version = 12;
