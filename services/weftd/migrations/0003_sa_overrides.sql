-- SA settings made through the API, which beat the configured ones.
CREATE TABLE sa_overrides (
    -- DEVICE:N, or empty for the whole node.
    port TEXT NOT NULL,
    -- depth, timeout or retries. A weftd leaves alone the rows that it cannot read.
    setting TEXT NOT NULL,
    -- As it would be written in the configuration file.
    value TEXT NOT NULL,
    -- Nanoseconds since the Unix epoch, or NULL if it lasts until it is removed.
    expire_time INTEGER,
    PRIMARY KEY (port, setting)
) STRICT;
