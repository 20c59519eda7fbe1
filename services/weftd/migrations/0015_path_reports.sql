-- The tests that weftd ran by itself, when a connection failed or a job stalled.
CREATE TABLE path_reports (
    sequence INTEGER PRIMARY KEY,
    -- When the test began, in nanoseconds since 1970.
    time INTEGER NOT NULL,
    -- The IP address or GID that was tested.
    address TEXT NOT NULL,
    -- This node's port, if the test was for one.
    port TEXT NOT NULL,
    -- A weft.v1.PathReport.
    record BLOB NOT NULL
) STRICT;

CREATE INDEX path_reports_by_time ON path_reports (time);
