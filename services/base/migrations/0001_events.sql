-- A released migration never changes, comments included: the database holds its checksum.
-- Later ones only add, so that an older weftd can still use the file after a rollback. One that
-- cannot keep that promise sets user_version to its own number, and older versions then refuse.
PRAGMA user_version = 1;

CREATE TABLE meta (
    key TEXT PRIMARY KEY,
    value ANY NOT NULL
) STRICT;

-- How many times a daemon has started on this file.
INSERT INTO meta (key, value) VALUES ('run', 0);

CREATE TABLE events (
    -- Has no gaps, so a watcher can count what was pruned.
    sequence INTEGER PRIMARY KEY AUTOINCREMENT,
    -- Nanoseconds since the Unix epoch.
    time INTEGER NOT NULL,
    -- A weft.v1.Severity.
    severity INTEGER NOT NULL,
    kind TEXT NOT NULL,
    subject TEXT NOT NULL,
    message TEXT NOT NULL
) STRICT;

CREATE INDEX events_by_subject ON events (subject, sequence);
