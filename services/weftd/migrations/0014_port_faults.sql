-- The kernel's id of the last boot in which the port worked.
ALTER TABLE working_ports ADD COLUMN boot_id TEXT NOT NULL DEFAULT '';

-- What the ports' fault counters have risen by in the last hour.
CREATE TABLE port_faults (
    boot_id TEXT NOT NULL,
    port TEXT NOT NULL,
    counter TEXT NOT NULL,
    -- Unless the counter is the port's own.
    interface TEXT,
    -- Of the node's uptime, which no change of the clock moves.
    minute INTEGER NOT NULL,
    amount INTEGER NOT NULL
) STRICT;
