-- Each port's path cache, for a warm start. Deleting any row is safe.
CREATE TABLE path_snapshots (
    -- DEVICE:N.
    port TEXT NOT NULL,
    -- 1 for the simulated subnet, whose port could share its name with a real one.
    simulated INTEGER NOT NULL,
    -- Numbers a port's rows from 0. Each is written in a transaction of its own.
    batch INTEGER NOT NULL,
    -- Nanoseconds since the Unix epoch.
    save_time INTEGER NOT NULL,
    -- A protobuf message: Batch, in src/store/paths.rs.
    record BLOB NOT NULL,
    PRIMARY KEY (port, simulated, batch)
) STRICT;
