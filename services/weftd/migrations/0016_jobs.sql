-- Other programs' use of RDMA. A live job has one row, which is replaced when the job changes.
CREATE TABLE jobs (
    id TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    user TEXT NOT NULL,
    uid INTEGER,
    start_time INTEGER NOT NULL,
    -- NULL while it is live.
    end_time INTEGER,
    has_failed INTEGER NOT NULL,
    save_time INTEGER NOT NULL,
    -- Of the node. A job that was live under another has ended.
    boot_id TEXT NOT NULL,
    -- Its processes' ids and its queue pairs' numbers, each between spaces.
    pids TEXT NOT NULL,
    queue_pairs TEXT NOT NULL,
    -- A weft.v1.Job as a list has it, and the whole of it.
    summary BLOB NOT NULL,
    record BLOB NOT NULL
) STRICT;

CREATE INDEX jobs_by_start ON jobs (start_time, id);
CREATE INDEX jobs_by_end ON jobs (end_time);
